"""`simclr eval`: how good a backbone is, by kNN, a linear probe or fine-tuning."""

import dataclasses
import functools
import os
from pathlib import Path
from typing import Any

from simclr import log
from simclr.commands.classifier import train_classifier
from simclr.commands.context import Context, command
from simclr.config.commands import EvalCommandConfig
from simclr.config.settings import Settings, shapes_run
from simclr.data.collection import Splits
from simclr.errors import SettingsError
from simclr.evaluation import protocols
from simclr.evaluation.predictions import Features
from simclr.evaluation.splits import (
    Folds,
    labelled_images,
    labelled_place,
    required_splits,
    with_fewer_labels,
)
from simclr.files import write_json
from simclr.runs.locate import run_hash
from simclr.runs.weights import Weights

FORMAT = 1


@command
def evaluate(context: Context) -> dict[str, Any]:
    config = context.settings(EvalCommandConfig)
    weights = context.weights
    if config.preset and config.protocol != "linear":
        raise SettingsError(f"preset={config.preset} belongs to protocol=linear. Add that.")
    out = Path(config.out or _default_out(config, weights, context.request.overrides))
    if context.backend.host.from_first_rank(out.is_dir):
        raise SettingsError(f"out={out} is a folder. Name a .json file.")
    splits = context.open_images(config.data)
    score = functools.partial(
        _score, context, config, _folds(splits, config), labelled_place(splits)
    )
    result: dict[str, Any] = {
        "format": FORMAT,
        "protocol": config.protocol,
        "weights": weights.source,
        "weights_checksum": weights.checksum(),
        **score(weights),
    }
    if config.baseline:
        for name, baseline in _baselines(context).items():
            result[name] = score(baseline, f"-{name}")
    context.backend.host.from_first_rank(lambda: write_json(out, result))
    if result["skipped"]:
        log.warning(f"Left out unreadable images, which {out} lists.")
    log.row(config.protocol, _summary(result))
    for name in ("start", "untrained"):
        if name in result:
            log.row(name, _summary(result[name]))
    if "start" in result and result["top1"] < result["start"]["top1"]:
        lost = round((result["start"]["top1"] - result["top1"]) * result["images"])
        # `simclr compare` scores frozen features, and so says nothing of a fine-tuning.
        test = "" if config.trains else " `simclr compare` tests whether that is chance."
        log.warning(
            f"The run scores below the weights that it started from, by {lost:,} of "
            f"{result['images']:,} images.{test}"
        )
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
    origin = model.init or "which its run folder keeps"
    log.warning(f"The run's start, {origin}, can no longer be read.")
    return baselines


def _summary(result: Any) -> str:
    return f"top-1 {result['top1']:.2%}, top-5 {result['top5']:.2%}, on {result['images']:,} images"


def _default_out(config: EvalCommandConfig, weights: Weights, overrides: Settings) -> Path:
    """Name the result after the overrides, so that different evaluations do not collide."""
    folder = weights.run and weights.run["folder"]
    plain = ["protocol", "baseline"]
    if folder == weights.source:
        plain.append("weights")
    others = {key: overrides[key] for key in overrides if shapes_run(key) and key not in plain}
    suffix = f"-{run_hash(others)}" if others else ""
    name = f"eval-{config.protocol}{suffix}.json"
    return Path(folder, name) if folder and os.access(folder, os.W_OK) else Path(name)


def _folds(splits: Splits, config: EvalCommandConfig) -> Folds:
    references, queries = required_splits(splits, config.seed)
    train, val = labelled_images(splits)
    if train is None and val is not None and not config.trains:
        folds = Folds.crossed([val], config.seed, config.label_fraction)
        log.info(f"Only the validation split has labels, so this is a {folds.describe()}.")
        return folds
    if train is None or val is None:
        log.info(f"With labels in one split only, {len(queries):,} images are held out.")
    elif unknown := set(splits["val"].classes) - set(train.classes):
        log.warning(
            f"{len(unknown)} validation classes, such as {min(unknown)}, are not among the "
            "training classes. Their images count as wrong."
        )
    references = with_fewer_labels(references, config.label_fraction, config.seed)
    return Folds.of_split(references, queries)


def _score(
    context: Context,
    config: EvalCommandConfig,
    folds: Folds,
    place: str,
    weights: Weights,
    suffix: str = "",
) -> dict[str, Any]:
    train = folds.parts[0]
    val = folds.parts[-1]
    is_knn = config.protocol == "knn"
    settings: dict[str, Any] = dataclasses.asdict(config.knn) if is_knn else {}
    spec = weights.spec
    if config.trains:
        model, spec, settings = train_classifier(context, config, weights, train, suffix)
    else:
        model = weights.backbone()
    extractor = context.extractor(model, spec)
    if config.trains:
        found = protocols.by_classifier(extractor, val)
    elif len(folds.folds) > 1:
        features = Features.of(folds, extractor)
        found = features.by_knn(config.knn) if is_knn else features.by_linear_probe(config.seed)
        settings["folds"] = len(folds.folds)
    elif is_knn:
        found = protocols.by_knn(extractor, train, val, config.knn)
    else:
        found, settings["C"] = protocols.by_linear_probe(extractor, train, val, config.seed)
    protocols.check_any_read(len(found), val)
    if bands := spec.model_input.bands:
        settings |= {"bands": bands.numbers, "value_range": bands.value_range}
    if config.model.image_size:
        settings["image_size"] = config.model.image_size
    settings |= {
        "data": place,
        "label_fraction": config.label_fraction,
        "training_images": len(folds.folds[0][0]),
        "seed": config.seed,
        "precision": extractor.precision,
    }
    top5 = int(found.in_top5.sum()) / len(found)
    scores = {"top1": found.top1, "top5": top5, "images": len(found)}
    return scores | {"settings": settings, "skipped": extractor.failures}
