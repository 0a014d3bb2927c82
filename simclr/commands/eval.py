"""`simclr eval`: how good a backbone is, by kNN, a linear probe or fine-tuning."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from simclr import log
from simclr.commands.context import Context, command
from simclr.commands.fine_tuning import train_classifier
from simclr.config.commands import EvalCommandConfig
from simclr.config.settings import Settings, shapes_run
from simclr.errors import RunError, SettingsError
from simclr.evaluation.baselines import references_without_copies
from simclr.evaluation.monitor import caveats
from simclr.evaluation.predictions import Features
from simclr.evaluation.scores import SAME_IMAGES
from simclr.evaluation.splits import Folds, labelled_place
from simclr.files import write_json
from simclr.reporting.measures import NAMES, describe_caveats, describe_recall, measure_in, shown
from simclr.runs.locate import run_hash, with_the_crop
from simclr.runs.outputs import is_result
from simclr.runs.weights import Weights

FORMAT = 1


@command
def evaluate(context: Context) -> dict[str, Any]:
    config = context.settings(EvalCommandConfig)
    weights = context.weights
    if config.preset and config.protocol != "linear":
        raise SettingsError(f"preset={config.preset} belongs to protocol=linear. Add that key too.")
    own = _naming(context.request.overrides)
    out = context.output(
        _default_out(config, weights, own),
        {"{out}": is_result("protocol", "weights", "weights_checksum")},
        has_this_default=lambda overrides: _naming(overrides) == own,
    )
    open_images = context.open_images_to_train_on if config.trains else context.open_images
    splits = open_images(config.data)
    folds = Folds.of(splits, config.seed, config.label_fraction, in_one_fold=config.trains)
    log.row("scoring", folds.describe())
    if splits["train"].classes and "val" in splits and len(folds.folds) == 1:
        _warn_of_unknown_classes(folds, splits["train"].classes)
    result: dict[str, Any] = {
        "format": FORMAT,
        "protocol": config.protocol,
        "weights": weights.source,
        "weights_checksum": weights.checksum(),
        **_score(context, config, folds, weights),
    }
    if config.baseline:
        for name, baseline in _baselines(context).items():
            result[name] = _score(context, config, folds, baseline, f"-{name}")
    context.backend.host.from_first_rank(lambda: write_json(out, result))
    if result["skipped"]:
        log.warning(f"Left out unreadable images, which {out} lists.")
    log.row(config.protocol, _summary(result))
    for name in ("probe", "start", "untrained"):
        if name in result:
            log.row(name, _summary(result[name]))
    log.info(*describe_recall(result), *describe_caveats(result["caveats"]))
    measure = measure_in(result, "") or ""
    if "start" in result and result[measure] < result["start"][measure]:
        # `simclr compare` scores frozen features, and so says nothing of a fine-tuning.
        test = "" if config.trains else " `simclr compare` tests whether that is chance."
        log.warning(f"The run scores below the weights that it started from.{test}")
    log.info(f"Wrote {out}")
    return result


def _baselines(context: Context) -> dict[str, Weights]:
    weights = context.weights
    baselines = {"untrained": weights.untrained()}
    model = weights.config.model if weights.config else None
    if not (model and (model.init or model.structured_start)):
        return baselines
    if start := weights.start(context.backend.host):
        return {"start": start} | baselines
    log.warning(f"The run's start, {model.init or 'in start/'}, can no longer be read.")
    return baselines


def _summary(result: Any) -> str:
    measure = measure_in(result, "") or ""
    score, low, high = (shown(measure, result[measure + n]) for n in ("", "_low", "_high"))
    plain = f", top-1 {result['top1']:.2%}, top-5 {result['top5']:.2%}" if "top1" in result else ""
    return f"{NAMES[measure]} {score} ({low} to {high}){plain}, on {result['images']:,} images"


def _naming(overrides: Settings) -> Settings:
    named = with_the_crop(overrides)
    return {key: value for key, value in named.items() if shapes_run(key) and key != "baseline"}


def _default_out(config: EvalCommandConfig, weights: Weights, overrides: Settings) -> Path:
    """Name the result after the overrides, so that different evaluations do not collide."""
    folder = weights.run and weights.run["folder"]
    plain = ["protocol", "weights"] if folder == weights.source else ["protocol"]
    others = {key: overrides[key] for key in overrides if key not in plain}
    suffix = f"-{run_hash(others)}" if others else ""
    name = f"eval-{config.protocol}{suffix}.json"
    return Path(folder, name) if folder and os.access(folder, os.W_OK) else Path(name)


def _warn_of_unknown_classes(folds: Folds, known: list[str]) -> None:
    if folds.labels.type == "classes" and (unknown := set(folds.labels.classes) - set(known)):
        log.warning(
            f"{len(unknown)} validation classes, such as {min(unknown)}, are not among the "
            "training classes. Their images count as wrong."
        )


def _score(
    context: Context, config: EvalCommandConfig, folds: Folds, weights: Weights, suffix: str = ""
) -> dict[str, Any]:
    spec = weights.spec
    extractor = context.extractor(weights.embedder(), spec)
    references = folds.folds[0].references
    beside: dict[str, Any] = {}
    if config.trains:
        folds.images.require_classes(f"protocol={config.protocol}")
        kept = references_without_copies(folds, extractor)
        if not len(kept):
            raise RunError(SAME_IMAGES)
        # Classes that only the queries have come last, and get no output.
        known = folds.labels.classes[: folds.labels.numbers[kept].max() + 1]
        images = folds.images.subset(kept).with_classes(known)
        model, spec, settings, probe = train_classifier(
            context, config, weights, folds, images, suffix
        )
        beside = {"probe": probe.summary()} if probe else {}
        extractor = context.extractor(model, spec)
        found = Features.of(folds, extractor).as_logits()
        found = dataclasses.replace(found, copies=len(references) - len(kept))
    elif config.protocol == "knn":
        found = Features.of(folds, extractor).by_knn(config.knn)
        settings = dataclasses.asdict(config.knn)
    else:
        features = Features.of(folds, extractor)
        found = features.by_linear_probe()
        settings = {"C": features.strengths[0]} if len(features.strengths) == 1 else {}
    found.require_any()
    if len(folds.folds) > 1:
        settings["folds"] = len(folds.folds)
    if bands := spec.preprocessing.bands:
        settings |= {"bands": bands.numbers, "value_range": bands.value_range}
    if weights.readout and not config.preset:
        settings["features"] = "readout"
    if config.model.image_size:
        settings["image_size"] = config.model.image_size
    if config.eval.crop_fraction:
        settings["crop_fraction"] = config.eval.crop_fraction
    settings |= {
        "data": labelled_place(folds),
        "label_fraction": config.label_fraction,
        "training_images": len(references),
        "seed": config.seed,
        "precision": extractor.precision,
    }
    said = caveats(folds, found, context.has_trained_on(config.data))
    beside |= {"settings": settings, "caveats": said, "skipped": extractor.failures}
    return found.summary() | beside
