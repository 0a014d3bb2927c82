"""`simclr eval`: how good a backbone is, by kNN, a linear probe or fine-tuning."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from simclr.config import EvaluateConfig, shapes_run, unflatten
from simclr.data.sources import Subset
from simclr.durable import write_json
from simclr.errors import SettingsError
from simclr.evaluation.protocols import check_any_read, classifier_counts, knn_counts, probe_counts
from simclr.evaluation.splits import labelled_splits, with_fewer_labels
from simclr.training.naming import run_hash
from simclr.training.weights import Weights
from simclr.using.setup import Setup, command
from simclr.using.supervised import train_classifier

FORMAT = 1


@command
def evaluate(setup: Setup) -> None:
    config = unflatten(setup.request.settings, EvaluateConfig)
    weights, log = setup.weights, setup.log
    if config.preset and config.protocol != "linear":
        raise SettingsError(f"preset={config.preset} belongs to protocol=linear. Add that.")
    out = Path(config.out or _default_out(config, weights, setup.request.overrides))
    if setup.backend.host.from_first_rank(out.is_dir):
        raise SettingsError(f"out={out} is a folder. Name a .json file.")
    train, val = _splits(setup, config)
    result = {"format": FORMAT, "protocol": config.protocol, "weights": weights.source}
    result |= {"weights_checksum": weights.checksum(), **_score(setup, config, weights, train, val)}
    if config.baseline:
        result["untrained"] = _score(setup, config, weights.untrained(), train, val, "-untrained")

    def finish() -> None:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_json(out, result, f".{out.name}")
        if result["skipped"]:
            log.warning(f"Left out unreadable images, which {out} lists.")
        log.info(f"{config.protocol:<11}{_summary(result)}")
        if config.baseline:
            log.info(f"{'untrained':<11}{_summary(result['untrained'])}")
        log.info(f"Wrote {out}")

    setup.backend.host.from_first_rank(finish)


def _summary(result: Any) -> str:
    return f"top-1 {result['top1']:.2%}, top-5 {result['top5']:.2%}, on {result['images']:,} images"


def _default_out(config: EvaluateConfig, weights: Weights, typed: dict[str, Any]) -> Path:
    """Another question gets another file."""
    folder = weights.run and weights.run["folder"]
    plain = ("protocol", "baseline", *["weights"] * (folder == weights.source))
    others = {key: value for key, value in typed.items() if shapes_run(key) and key not in plain}
    name = f"eval-{config.protocol}{f'-{run_hash(others)}' if others else ''}.json"
    return Path(folder, name) if folder and os.access(folder, os.W_OK) else Path(name)


def _splits(setup: Setup, config: EvaluateConfig) -> tuple[Subset, Subset]:
    sources = setup.open_images(config.data)
    splits = labelled_splits(sources["train"], sources.get("val"), config.seed)
    if splits is None:
        raise SettingsError(
            "Evaluation needs labels, and more than one image a class. Point data.root at class "
            "folders, or at a list with a label column."
        )
    train, val = splits
    if val.source is not sources.get("val"):
        setup.log.info(f"With no labelled validation split, {len(val):,} images are held out.")
    elif (unknown := set(val.source.classes) - set(train.classes)) and setup.log.is_first:
        setup.log.warning(
            f"{len(unknown)} validation classes, such as {min(unknown)}, are not among the "
            "training classes. Their images count as wrong."
        )
    return with_fewer_labels(train, config.label_fraction, config.seed), val


def _score(
    setup: Setup,
    config: EvaluateConfig,
    weights: Weights,
    train: Subset,
    val: Subset,
    tag: str = "",
) -> dict[str, Any]:
    settings: dict[str, Any]
    if config.protocol == "finetune" or config.preset:
        model, settings = train_classifier(setup, config, weights, train, tag)
        extractor = setup.extractor(model, config.train, config.data)
        counts = classifier_counts(extractor, val)
    else:
        extractor = setup.extractor(weights.backbone(), config.train, config.data)
        if config.protocol == "knn":
            counts = knn_counts(extractor, train, val, config.knn)
            settings = dataclasses.asdict(config.knn)
        else:
            counts, settings = probe_counts(extractor, train, val, config.seed)
    top1, top5, images = counts.tolist()
    check_any_read(images, val)
    settings |= {
        "data": config.data.root or config.data.builtin,
        "label_fraction": config.label_fraction,
        "training_images": len(train),
        "seed": config.seed,
        "precision": extractor.precision,
    }
    scores = {"top1": top1 / images, "top5": top5 / images, "images": images}
    return scores | {"settings": settings, "skipped": extractor.failures}
