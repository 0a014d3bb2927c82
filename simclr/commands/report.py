"""`simclr report`: a page that shows what a run did, and what its backbone makes of some images."""

import functools
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from timm.models import Beit, Eva, VisionTransformer
from torch import Tensor

from simclr import log
from simclr.commands.context import Context, command
from simclr.config.commands import ReportConfig
from simclr.config.settings import as_yaml
from simclr.data.collection import Collection, Splits
from simclr.errors import RunError
from simclr.evaluation.features import Extractor
from simclr.evaluation.monitor import MAX_IN_REPORT, Monitor
from simclr.evaluation.scores import Predictions
from simclr.files import is_url, write_text
from simclr.model.readout import Readout, with_readout
from simclr.reporting import figures
from simclr.reporting.measures import describe_result, measure_in, shown
from simclr.reporting.metrics import Line
from simclr.reporting.tables import SkippedFile
from simclr.reporting.verdict import score_at, verdict
from simclr.runs.ending import download_features
from simclr.runs.outputs import is_report
from simclr.runs.weights import Weights

SHOWN = 6  # The report shows this many images as examples.
NEAREST = 5  # Each example comes with this many nearest neighbours.
CLASSES_IN_MATRIX, MISTAKES = 20, 18
BESIDE_A_RESULT = ("start", "untrained")


@command
def report(context: Context) -> None:
    config = context.settings(ReportConfig)
    weights = context.weights
    folder = weights.run and weights.run["folder"]
    place = folder if folder and not is_url(folder) else ""
    out = context.output(
        Path(place, "report.html"),
        {"{out}": is_report},
        has_this_default=lambda other: not place or Path(other["weights"]).is_relative_to(place),
    )
    splits = context.open_images(config.data)
    trained = context.trained(weights)
    extractor = context.extractor(trained.backbone(), weights.spec)
    extractor.allows_non_finite = True  # The curves show how such a run went wrong.
    start = weights.start(context.backend.host)
    most, seed = MAX_IN_REPORT, 0
    if weights.config:
        most, seed = weights.config.eval.max_images, weights.config.seed
    monitor = Monitor(splits, extractor, start.backbone if start else lambda: None, most, seed)
    score = _new_score(context, monitor, trained, start)
    write_report(weights, start, splits, extractor, trained.readout, monitor, out, score)
    log.info(f"Wrote {out}")


def _new_score(
    context: Context, monitor: Monitor, weights: Weights, start: Weights | None
) -> Line | None:
    """Score the weights against their start, unless the run has done so on the same images."""
    if not (weights.run and weights.config):
        return None
    step = weights.run["step"]

    def has_one() -> bool:
        own = score_at(weights.folder.metrics(), step) if weights.folder else None
        return own is not None and ("p_value" if monitor.folds else "start_effective_rank") in own

    overrides = context.request.overrides
    changes = [key for key in overrides if key.startswith(("data.", "model.", "eval.", "features"))]
    if set(changes) <= {"data.workers"} and context.backend.host.from_first_rank(has_one):
        return None
    of_download = download_features(weights.config, monitor)
    metrics = monitor.judge(step, weights.readout, start.readout if start else None, of_download)
    line: Line = {name: each if math.isfinite(each) else None for name, each in metrics.items()}
    if "data.root" in overrides:  # The run has trained on other images than these.
        line.pop("trained_queries", None)
    return {"step": step} | line


def write_report(
    weights: Weights,
    start: Weights | None,
    splits: Splits,
    extractor: Extractor,
    readout: Readout | None,
    monitor: Monitor | None,
    out: Path,
    new_score: Line | None = None,
) -> None:
    """All ranks compute the features, and rank 0 makes the page.

    `extractor` has the trained backbone, and `readout` is its own.
    """
    folds = monitor and monitor.folds
    predictions = monitor.predictions(readout) if monitor and folds else None
    # Labels colour the map, so where only the validation images have any, those are shown.
    mapped = folds.images if folds and splits["train"].labels is None else splits["train"]
    most = min(MAX_IN_REPORT, weights.config.eval.max_images) if weights.config else MAX_IN_REPORT
    images = mapped.sample(most, seed=0)
    before = extractor.with_model((start or weights.untrained()).backbone())
    features = {}
    before_name = "Before training" if start else "Untrained"
    after = extractor.with_model(with_readout(extractor.model, readout))
    for name, each in {before_name: before, "After": after}.items():
        rows, positions, _ = each.features(images)
        features[name] = dict(zip(positions.tolist(), rows, strict=True))
    readable = sorted(set.intersection(*map(set, features.values())))
    if not readable:
        raise RunError("None of the report's images is readable. `simclr inspect` says why.")
    stacked = {name: torch.stack([rows[n] for n in readable]) for name, rows in features.items()}

    def write() -> None:
        content = _about_the_run(weights, splits["train"], extractor.failures, new_score)
        content |= _about_the_features(weights, images.subset(np.array(readable)), stacked)
        if folds and predictions and predictions.labels.type == "classes":
            content |= _about_the_mistakes(weights, folds.images, predictions)
        write_text(out, figures.page("report.html", content))

    extractor.backend.host.from_first_rank(write)


def _about_the_run(
    weights: Weights, collection: Collection, failures: dict[str, str], new_score: Line | None
) -> dict[str, Any]:
    folder = weights.folder
    config = weights.config
    run = weights.run
    lines = folder.metrics() if folder else []
    if folder and "skipped.tsv" in folder.names():
        failures = SkippedFile(folder.fetch("skipped.tsv")).reasons | failures
    bands = weights.spec.preprocessing.bands
    progress = ""
    said = ["These weights come without a run's metrics. `simclr compare` scores them."]
    if config and run:
        progress = f", weights of step {run['step']:,} of {run['total_steps']:,}"
        # The verdict names the run, by its URL if it has one, and never by one of its checkpoints.
        location = run["folder"] if weights.source.endswith(".pt") else weights.source
        score = new_score or score_at(lines, run["step"])
        said = verdict(lines, score, config, location or weights.source, weights.is_start)
    return {
        "title": weights.source,
        "subtitle": f"{weights.spec.architecture}, {len(collection):,} images{progress}",
        "verdict": said,
        "results": [
            (name, describe_result(result), [_score_of(result.get(n)) for n in BESIDE_A_RESULT])
            for name, result in weights.eval_results().items()
        ],
        "curves": figures.curves(lines),
        "pairs": config and figures.data_url(figures.pair_sheet(collection, config, bands)),
        "skipped": list(failures.items()),
        "settings": as_yaml(config) if config else json.dumps(weights.spec.description(), indent=2),
    }


def _score_of(result: dict[str, Any] | None) -> str:
    measure = measure_in(result or {}, "")
    return shown(measure, result[measure]) if result and measure else ""


def _about_the_mistakes(
    weights: Weights, images: Collection, predictions: Predictions
) -> dict[str, Any]:
    from sklearn.metrics import confusion_matrix

    targets = predictions.targets
    guesses = predictions.guesses
    recall = predictions.summary()["recall"]
    worst = sorted(np.unique(targets), key=lambda number: recall[images.classes[number]])
    chosen = sorted(worst[:CLASSES_IN_MATRIX])
    # The last column counts the guesses of any class that is not shown.
    shown_guesses = np.where(np.isin(guesses, chosen), guesses, -1)
    matrix = confusion_matrix(targets, shown_guesses, labels=[*chosen, -1])[:-1]
    names = [images.classes[number] for number in chosen]
    wrong = np.flatnonzero((guesses != targets) & (guesses >= 0))
    surest = wrong[np.argsort(-predictions.outputs[wrong, 2], kind="stable")[:MISTAKES]]
    draw = functools.partial(figures.thumbnail, weights.spec.preprocessing)
    return {
        "confusion": list(zip(names, matrix.tolist(), map(recall.get, names), strict=True)),
        "has_other_classes": matrix[:, -1].any(),
        "mistakes": [
            (
                images.name(predictions.images[row]),
                figures.data_url(images.read(predictions.images[row], draw)),
                images.classes[targets[row]],
                images.classes[guesses[row]],
            )
            for row in surest
        ],
    }


def _about_the_features(
    weights: Weights, images: Collection, features: dict[str, Tensor]
) -> dict[str, Any]:
    preprocessing = weights.spec.preprocessing

    @functools.cache
    def thumbnail(position: int) -> Image.Image:
        return images.read(position, functools.partial(figures.thumbnail, preprocessing))

    def picture(position: int) -> tuple[str, str]:
        return images.name(position), figures.data_url(thumbnail(position))

    def nearest(rows: Tensor, position: int) -> list[tuple[str, str]]:
        order = torch.cosine_similarity(rows[position][None], rows).argsort(descending=True)
        return [picture(other) for other in order[order != position][:NEAREST].tolist()]

    chosen = range(min(SHOWN, len(images)))
    views = torch.stack([images.read(n, preprocessing.view) for n in chosen])
    has_classes = images.labels is not None and images.manifest.label_type == "classes"
    labels = np.asarray(images.labels).tolist() if has_classes else None
    return {
        "sampled": len(images),
        "neighbours": [
            [[picture(n)], *(nearest(rows, n) for rows in features.values())] for n in chosen
        ],
        "maps": {
            name: figures.feature_map(rows, labels, thumbnail) for name, rows in features.items()
        },
        "legend": figures.legend(images.classes if has_classes else []),
        "attention": [
            (
                images.name(n),
                figures.data_url(Image.fromarray(preprocessing.shown(views[n]).numpy())),
                figures.heat_over(preprocessing.shown(views[n]), heat),
            )
            for n, heat in enumerate(_attention(weights, views))
        ],
    }


@torch.no_grad()
def _attention(weights: Weights, views: Tensor) -> list[Tensor]:
    """Return an attention map for each view, or none unless the model is a class-token ViT."""
    model: Any = weights.backbone().float().eval()
    # Others, such as XCiT and CaiT, have a class token too, but not in their last block.
    if not isinstance(model, VisionTransformer | Eva | Beit) or model.cls_token is None:
        return []
    maps: list[Tensor] = []
    attention = getattr(model.blocks[-1], "attn", None)
    if attention is None or not hasattr(attention, "attn_drop"):
        return []
    attention.fused_attn = False  # The fused kernel never materialises the attention weights.
    attention.attn_drop.register_forward_hook(lambda _, __, output: maps.append(output))
    model(weights.spec.preprocessing.normalised(views))
    of_patches = maps[0][:, :, 0, model.num_prefix_tokens :].mean(1)
    return list(of_patches.nan_to_num().unflatten(1, (math.isqrt(of_patches.shape[1]), -1)))
