"""`simclr eval`: how good a backbone is, by kNN, a linear probe or fine-tuning."""

import dataclasses
import functools
import os
import zlib
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import nn

from simclr.commands._shared import Setup, command
from simclr.config.rules import Role
from simclr.config.schema import EvalCommandConfig
from simclr.config.settings import ALL_SETTINGS, flatten, role_of, shapes_run
from simclr.data.sources.base import Source, Subset
from simclr.data.sources.changes import content_checksum
from simclr.data.views import ViewSpec
from simclr.errors import SettingsError
from simclr.evaluation.answers import Features
from simclr.evaluation.protocols import check_any_read, classifier_counts, knn_counts, probe_counts
from simclr.evaluation.splits import (
    Folds,
    labelled_images,
    labelled_place,
    required_splits,
    with_fewer_labels,
)
from simclr.files import write_json
from simclr.model.backbone import classifier_of
from simclr.model.encoder import PatchDrop
from simclr.reporting.log import Log
from simclr.runs.folder import RunFolder
from simclr.runs.object_storage import run_folder_at
from simclr.runs.recorder import FinalModel, Recorder
from simclr.runs.resuming import run_hash
from simclr.runs.weights import Weights
from simclr.training.build import build_training
from simclr.training.loop import BaseRecorder, Loop
from simclr.training.objectives import Classification
from simclr.training.optimizer import check_optimizer, parameter_groups
from simclr.training.scaling import Devices, scale
from simclr.training.step import Checkpoint, Task

FORMAT = 1
# A classifier's folder is named after its settings. The first release named it after these keys,
# and so any other key counts only where it differs from its default.
FIRST_KEYS = """
    data.builtin data.value_range data.max_pixels seed augment.min_crop_area augment.flip_p
    augment.jitter_p augment.brightness augment.contrast augment.saturation augment.hue
    augment.grey_p augment.blur_p augment.min_blur_sigma augment.max_blur_sigma optim.name optim.lr
    optim.weight_decay optim.warmup optim.clip_grad_norm train.precision train.batch_size
    train.epochs train.steps protocol preset label_fraction layer_decay
""".split()  # noqa: SIM905


@command
def evaluate(setup: Setup) -> dict[str, Any]:
    config = setup.settings(EvalCommandConfig)
    weights = setup.weights
    log = setup.log
    if config.preset and config.protocol != "linear":
        raise SettingsError(f"preset={config.preset} belongs to protocol=linear. Add that.")
    out = Path(config.out or _default_out(config, weights, setup.request.overrides))
    if setup.backend.host.from_first_rank(out.is_dir):
        raise SettingsError(f"out={out} is a folder. Name a .json file.")
    sources = setup.open_images(config.data)
    folds = _folds(sources, config, log)
    score = functools.partial(_score, setup, config, folds, labelled_place(sources))
    result: dict[str, Any] = {
        "format": FORMAT,
        "protocol": config.protocol,
        "weights": weights.source,
    }
    result |= {"weights_checksum": weights.checksum(), **score(weights)}
    if config.baseline:
        for name, baseline in _baselines(setup).items():
            result[name] = score(baseline, f"-{name}")

    def finish() -> None:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_json(out, result, f".{out.name}")
        if result["skipped"]:
            log.warning(f"Left out unreadable images, which {out} lists.")
        log.row(config.protocol, _summary(result))
        for name in ("start", "untrained"):
            if name in result:
                log.row(name, _summary(result[name]))
        if "start" in result and result["top1"] < result["start"]["top1"]:
            lost = round((result["start"]["top1"] - result["top1"]) * result["images"])
            # `simclr compare` scores frozen features, and so says nothing of a fine-tuning.
            test = "" if _trains(config) else " `simclr compare` tests whether that is chance."
            log.warning(
                f"The run scores below the weights that it started from, by {lost:,} of "
                f"{result['images']:,} images.{test}"
            )
        log.info(f"Wrote {out}")

    setup.backend.host.from_first_rank(finish)
    return result


def _baselines(setup: Setup) -> dict[str, Weights]:
    weights = setup.weights
    baselines = {"untrained": weights.untrained()}
    model = weights.config.model if weights.config else None
    if not (model and (model.init or model.structured_start)):
        return baselines
    if start := weights.start(setup.backend.host):
        return {"start": start} | baselines
    if setup.log.is_first:
        origin = model.init or "which its run folder keeps"
        setup.log.warning(f"The run's start, {origin}, can no longer be read.")
    return baselines


def _summary(result: Any) -> str:
    return f"top-1 {result['top1']:.2%}, top-5 {result['top5']:.2%}, on {result['images']:,} images"


def _default_out(config: EvalCommandConfig, weights: Weights, typed: dict[str, Any]) -> Path:
    """Name the result after the typed settings, so that different evaluations do not collide."""
    folder = weights.run and weights.run["folder"]
    plain = ["protocol", "baseline"]
    if folder == weights.source:
        plain.append("weights")
    others = {key: value for key, value in typed.items() if shapes_run(key) and key not in plain}
    suffix = f"-{run_hash(others)}" if others else ""
    name = f"eval-{config.protocol}{suffix}.json"
    return Path(folder, name) if folder and os.access(folder, os.W_OK) else Path(name)


def _folds(sources: dict[str, Source], config: EvalCommandConfig, log: Log) -> Folds:
    references, queries = required_splits(sources, config.seed)
    train, val = labelled_images(sources)
    if train is None and val is not None and not _trains(config):
        folds = Folds.crossed([val], config.seed, config.label_fraction)
        log.info(f"Only the validation split has labels, so this is a {folds.describe()}.")
        return folds
    if train is None or val is None:
        log.info(f"With labels in one split only, {len(queries):,} images are held out.")
    elif (unknown := set(val.source.classes) - set(train.classes)) and log.is_first:
        log.warning(
            f"{len(unknown)} validation classes, such as {min(unknown)}, are not among the "
            "training classes. Their images count as wrong."
        )
    references = with_fewer_labels(references, config.label_fraction, config.seed)
    return Folds.of_split(references, queries)


def _trains(config: EvalCommandConfig) -> bool:
    return config.protocol == "finetune" or config.preset is not None


def _score(
    setup: Setup,
    config: EvalCommandConfig,
    folds: Folds,
    place: str,
    weights: Weights,
    tag: str = "",
) -> dict[str, Any]:
    train = folds.parts[0]
    val = folds.parts[-1]
    settings: dict[str, Any] = {}
    if _trains(config):
        config = _fitted(setup, config, len(train))
        if _began_with_8_bits(setup, config, weights, train, tag):
            weights = dataclasses.replace(weights, spec=weights.spec.reading(None))
        model, settings = train_classifier(setup, config, weights, train, tag)
    else:
        model = weights.backbone()
    extractor = setup.extractor(model, weights.spec, config.train, config.data)
    if _trains(config):
        counts = classifier_counts(extractor, val)
    elif len(folds.folds) > 1:
        counts = _cross_validated(Features.of(folds, extractor), config, setup)
        settings["folds"] = len(folds.folds)
    elif config.protocol == "knn":
        counts = knn_counts(extractor, train, val, config.knn)
    else:
        counts, settings = probe_counts(extractor, train, val, config.seed, setup.log)
    if config.protocol == "knn":
        settings |= dataclasses.asdict(config.knn)
    if bands := weights.spec.model_input.bands:
        settings |= {"bands": bands.numbers, "value_range": bands.value_range}
    if config.model.image_size:
        settings["image_size"] = config.model.image_size
    top1, top5, images = counts.tolist()
    check_any_read(images, val)
    settings |= {
        "data": place,
        "label_fraction": config.label_fraction,
        "training_images": len(folds.folds[0][0]),
        "seed": config.seed,
        "precision": extractor.precision,
    }
    scores = {"top1": top1 / images, "top5": top5 / images, "images": images}
    return scores | {"settings": settings, "skipped": extractor.failures}


def _cross_validated(features: Features, config: EvalCommandConfig, setup: Setup) -> torch.Tensor:
    if config.protocol == "knn":
        answers = features.by_knn(config.knn)
    else:
        answers = features.by_linear_probe(config.seed, setup.log)
    return torch.stack([answers.right.sum(), answers.in_top5.sum(), answers.asked.sum()])


def _fitted(setup: Setup, config: EvalCommandConfig, images: int) -> EvalCommandConfig:
    if config.train.stop_at_step is not None:
        raise SettingsError("A score needs the whole schedule. Drop train.stop_at_step.")
    check_optimizer(config.optim)
    return scale(config, setup.request.typed, images, Devices(setup.backend.world_size), setup.log)


def _began_with_8_bits(
    setup: Setup, config: EvalCommandConfig, weights: Weights, images: Subset, tag: str
) -> bool:
    """A classifier from before there were bands goes on with the pixels that it began with."""
    if not weights.spec.model_input.bands:
        return False
    identity = _identity(config, weights, images)
    del identity["the bands"]
    location = (config.run_dir or _first_location(config, identity)) + tag
    record = setup.backend.host.from_first_rank(lambda: run_folder_at(location).record())
    return record.get("classifier") == identity and "pixels" not in record


def train_classifier(
    setup: Setup, config: EvalCommandConfig, weights: Weights, images: Subset, tag: str
) -> tuple[nn.Module, dict[str, Any]]:
    """Return the trained model and its settings. Repeating the command resumes the training."""
    backend = setup.backend
    log = setup.log
    identity = _identity(config, weights, images)
    pixels = backend.host.from_first_rank(
        lambda: content_checksum(images, backend.host.working_alone)
    )
    location = backend.host.from_first_rank(lambda: _location(config, identity, pixels, tag))
    folder = run_folder_at(location) if backend.rank == 0 else None
    checkpoint = backend.host.from_first_rank(lambda: _open(folder, identity, pixels, setup))

    model = _model(config, weights, images)
    objective = Classification(len(images.classes))
    groups = parameter_groups(model, config)
    views = ViewSpec(1, weights.spec.model_input)
    task = Task(model, model, objective, views, groups, PatchDrop())
    training = build_training(task, config, {"train": images}, backend, checkpoint)
    schedule = training.schedule
    log.row(
        "training",
        f"steps {training.first_step:,} to {schedule.steps:,} "
        f"on {len(images):,} images, in {location}",
    )

    saved_step = training.first_step if checkpoint else None
    final = FinalModel("classifier", weights.spec, classes=images.classes)
    recorder = Recorder(folder, config, final, saved_step, log) if folder else BaseRecorder()
    with closing(recorder):
        Loop(training, recorder, log, is_saved=checkpoint is not None).run()
    settings: dict[str, Any] = {
        "preset": config.preset,
        "steps": schedule.steps,
        "batch_size": config.train.batch_size,
    }
    if config.protocol == "finetune":
        settings["layer_decay"] = config.layer_decay
    parts = {
        "optim": dataclasses.asdict(config.optim),
        "augment": dataclasses.asdict(config.augment),
    }
    return model, settings | parts | {"classifier": f"{location}/classifier"}


def _identity(config: EvalCommandConfig, weights: Weights, images: Subset) -> dict[str, Any]:
    defaults = flatten(EvalCommandConfig())
    checksum = zlib.crc32(images.labels_at(torch.arange(len(images))).numpy().tobytes())
    for position in range(len(images)):
        checksum = zlib.crc32(os.fsencode(images.name(position)), checksum)
    # The weights and the images are identified by checksums, so their paths may change.
    shaping = {
        key: value
        for key, value in flatten(config).items()
        if (key in FIRST_KEYS or value != defaults[key])
        and shapes_run(key)
        and role_of(key) is not Role.SHAPES_SCORE
        and not ALL_SETTINGS[key].is_path
    }
    if bands := weights.spec.model_input.bands:
        shaping["the bands"] = list(bands)
    return shaping | {"the weights": weights.checksum(), "the images": checksum}


def _location(config: EvalCommandConfig, identity: dict[str, Any], pixels: int, tag: str) -> str:
    """The first release left the pixels out of the name, so only a second set of them adds any."""
    if config.run_dir:
        return config.run_dir + tag
    first = _first_location(config, identity)
    is_taken = run_folder_at(first + tag).record().get("pixels", pixels) != pixels
    return f"{first}-{pixels:08x}{tag}" if is_taken else first + tag


def _first_location(config: EvalCommandConfig, identity: dict[str, Any]) -> str:
    return f"runs/{config.protocol}-{run_hash(identity)}"


def _open(
    folder: RunFolder | None, identity: dict[str, Any], pixels: int, setup: Setup
) -> Checkpoint | None:
    assert folder is not None
    record = folder.record()
    stored = record.get("classifier", {})
    changed = [key for key in stored | identity if stored and stored.get(key) != identity.get(key)]
    if record.get("pixels", pixels) != pixels:
        changed.append("the content of the images")
    if (record and not stored) or folder.would_overwrite() or (changed and folder.checkpoints()):
        reason = f"differs in {', '.join(changed)}" if changed else "is something else"
        raise SettingsError(f"The run in {folder.location} {reason}. Choose another run_dir.")
    setup.stack.callback(folder.release)
    folder.claim(setup.log)
    if folder.checkpoints():
        return folder.load_newest(setup.log)
    folder.begin({"classifier": identity, "pixels": pixels}, {})
    return None


def _model(config: EvalCommandConfig, weights: Weights, images: Subset) -> Any:
    model: Any = weights.spec.build(config.seed, len(images.classes))
    head = {id(parameter) for parameter in classifier_of(model).parameters()}
    new = {name for name, parameter in model.named_parameters() if id(parameter) in head}
    weights.load_into(model, new)
    if config.protocol == "linear":
        model.eval()  # A frozen backbone keeps the statistics of its BatchNorm too.
        if isinstance(getattr(model, "norm", None), nn.LayerNorm):
            model.norm.reset_parameters()  # The published protocol does this too.
    return model
