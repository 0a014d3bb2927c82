"""`simclr compare`: runs and downloaded models side by side, with their starts and raw pixels."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from simclr import log
from simclr.commands.context import Context, command
from simclr.config.commands import CompareConfig
from simclr.config.settings import Settings, flatten, shapes_run
from simclr.data.collection import Splits
from simclr.errors import SettingsError
from simclr.evaluation.baselines import baseline_features
from simclr.evaluation.features import Extractor
from simclr.evaluation.predictions import Features, Predictions
from simclr.evaluation.protocols import check_any_read
from simclr.evaluation.splits import (
    Folds,
    at_most,
    labelled_images,
    labelled_place,
    required_splits,
    with_fewer_labels,
)
from simclr.files import write_json
from simclr.reporting.verdict import describe_p, outcome
from simclr.runs.weights import Weights

FORMAT = 1
MAX_REFERENCES, MAX_QUERIES = 50_000, 10_000  # All their features are held in memory.
# With fewer labels than these in both splits, the two are pooled and cross-validated.
FEW_REFERENCES, FEW_QUERIES = 1_000, 200
SETTINGS_BESIDE_SCORES = 3  # More, as between two recipes, get a table of their own.


@dataclass
class Row:
    name: str
    kind: str  # This is "weights", "start" or "baseline".
    knn: Predictions
    linear: Predictions
    image_size: int | None = None
    start: "Row | None" = None
    settings: Settings = field(default_factory=dict)  # Here a run differs from the other runs.


@command
def compare(context: Context) -> dict[str, Any]:
    config = context.settings(CompareConfig)
    out = Path(config.out or "comparison.json")
    if context.backend.host.from_first_rank(out.is_dir):
        raise SettingsError(f"out={out} is a folder. Name a .json file.")
    if config.data.root is None and not any(each.config for each in context.all_weights):
        raise SettingsError("Say which labelled images to compare on, with data.root=FOLDER.")
    splits = context.open_images(config.data)
    folds = _folds(splits, config)
    log.row("scoring", folds.describe())
    scorer = _Scorer(context, config, folds)
    rows = scorer.all_rows()
    result = {
        "format": FORMAT,
        "data": labelled_place(splits),
        "method": folds.describe(),
        "rows": [_as_json(row) for row in rows],
        "skipped": scorer.failures,
    }
    context.backend.host.from_first_rank(lambda: write_json(out, result))
    log.info("", f"Top-1 accuracy and its 95% interval: {folds.describe()}.", "", *_table(rows))
    if scorer.failures:
        log.warning(f"Left out unreadable images, which {out} lists.")
    log.info("", f"Wrote {out}")
    return result


def _folds(splits: Splits, config: CompareConfig) -> Folds:
    seed = config.seed
    required_splits(splits, seed)
    train, val = labelled_images(splits)
    if train and val and (len(train) >= FEW_REFERENCES or len(val) >= FEW_QUERIES):
        references = with_fewer_labels(train, config.label_fraction, seed)
        references = at_most(references, MAX_REFERENCES, seed)
        return Folds.of_split(references, at_most(val, MAX_QUERIES, seed))
    parts = [at_most(part, MAX_QUERIES, seed) for part in (train, val) if part]
    return Folds.crossed(parts, seed, config.label_fraction)


class _Scorer:
    def __init__(self, context: Context, config: CompareConfig, folds: Folds) -> None:
        self._context = context
        self._config = config
        self._folds = folds
        # Runs often share a start, which may also be one of the weights. Each is scored once.
        self._known: dict[str, tuple[Predictions, Predictions]] = {}
        self.failures: dict[str, str] = {}

    def all_rows(self) -> list[Row]:
        context = self._context
        differences = _differences(context.all_weights)
        rows = []
        starts: dict[str, Row] = {}
        for weights in context.all_weights:
            row = self._row(weights.source, "weights", weights)
            row.settings = differences.get(weights.source, {})
            rows.append(row)
            start = weights.start(context.backend.host)
            if start and _identity(start) in starts:
                row.start = starts[_identity(start)]
                row.start.name = row.start.name.removesuffix(" and others") + " and others"
            elif start:
                row.start = self._row(f"start of {weights.source}", "start", start)
                starts[_identity(start)] = row.start
            elif weights.config:
                origin = weights.config.model.init or "which its run folder keeps"
                log.warning(
                    f"The start of {weights.source}, {origin}, can no longer be read, "
                    "so it has no row."
                )
        log.row("scoring", "raw pixels and colour statistics")
        widest = max(context.all_weights, key=lambda each: each.spec.model_input.channels)
        baselines = baseline_features(self._folds, self._extractor(widest))
        plain = [
            Row(name, "baseline", *self._predictions(each)) for name, each in baselines.items()
        ]
        return [*rows, *starts.values(), *plain]

    def _row(self, name: str, kind: str, weights: Weights) -> Row:
        identity = _identity(weights)
        if identity not in self._known:
            log.row("scoring", name)
            extractor = self._extractor(weights)
            features = Features.of(self._folds, extractor)
            self.failures |= extractor.failures
            if not features.rows.isfinite().all():
                log.warning(f"Some features of {name} are not finite. They count as wrong.")
            self._known[identity] = self._predictions(features)
        return Row(name, kind, *self._known[identity], weights.spec.model_input.size)

    def _extractor(self, weights: Weights) -> Extractor:
        extractor = self._context.extractor(weights.backbone(), weights.spec)
        extractor.allows_non_finite = True  # One diverged run must not cost a sweep its table.
        return extractor

    def _predictions(self, features: Features) -> tuple[Predictions, Predictions]:
        by_knn = features.by_knn(self._config.knn)
        check_any_read(len(by_knn), self._folds.parts[-1])
        return by_knn, features.by_linear_probe(self._config.seed)


def _identity(weights: Weights) -> str:
    return f"{weights.checksum()} {weights.spec}"


def _differences(all_weights: list[Weights]) -> dict[str, Settings]:
    """For each run, its values of the keys that shape a run and in which the runs differ."""
    runs = {
        each.source: flatten(each.config) | {"step": each.run["step"]}
        for each in all_weights
        if each.run
    }
    first = next(iter(runs.values()), {})
    keys = [key for key in first if any(run[key] != first[key] for run in runs.values())]
    if all(run["step"] == run["train.steps"] for run in runs.values()):
        keys = [key for key in keys if key != "step"]  # It would say the same twice.
    if all(run["train.steps"] for run in runs.values()):
        keys = [key for key in keys if key != "train.epochs"]  # The steps win over the epochs.
    shaping = list(filter(shapes_run, keys))
    return {source: {key: run[key] for key in shaping} for source, run in runs.items()}


def _against_start(row: Row, method: str) -> dict[str, Any]:
    """`method` is "knn" or "linear"."""
    if row.start is None:
        return {}
    own: Predictions = getattr(row, method)
    start: Predictions = getattr(row.start, method)
    p_value = own.p_value(start)
    return {"verdict": outcome(own.top1, start.top1, p_value), "p_value": p_value}


def _as_json(row: Row) -> dict[str, Any]:
    def score(method: str) -> dict[str, Any]:
        predictions: Predictions = getattr(row, method)
        low, high = predictions.interval()
        return {"top1": predictions.top1, "low": low, "high": high} | _against_start(row, method)

    return {
        "name": row.name,
        "kind": row.kind,
        **score("knn"),
        "linear": score("linear"),
        "images": len(row.knn),
        "image_size": row.image_size,
        "start": row.start and row.start.name,
        "settings": row.settings,
    }


def _table(rows: list[Row]) -> list[str]:
    runs = [row for row in rows if row.settings]
    keys = list(runs[0].settings) if runs else []
    fits_beside = len(keys) <= SETTINGS_BESIDE_SCORES

    def cell(predictions: Predictions) -> str:
        low, high = predictions.interval()
        return f"{predictions.top1:6.1%} ({100 * low:.1f}-{100 * high:.1f})"

    def cells(row: Row) -> list[str]:
        test = _against_start(row, "knn")
        settings = row.settings if fits_beside else {}
        return [
            row.name,
            str(row.image_size or ""),
            cell(row.knn),
            cell(row.linear),
            f"{test['verdict']}, {describe_p(test['p_value'])}" if test else "",
            " ".join(f"{key}={value}" for key, value in settings.items()),
        ]

    header = ["", "px", " kNN", " linear probe", "kNN against its start", "settings that differ"]
    scores = _aligned([header, *map(cells, rows)])
    if fits_beside:
        return scores
    header = ["settings that differ", *(run.name for run in runs)]
    values = [[key, *(str(run.settings[key]) for run in runs)] for key in keys]
    return [*scores, "", *_aligned([header, *values])]


def _aligned(lines: list[list[str]]) -> list[str]:
    """Lay out a header and its rows, without the columns that are empty."""
    columns = [column for column in zip(*lines, strict=True) if any(column[1:])]
    padded = [[text.ljust(max(map(len, column))) for text in column] for column in columns]
    return ["  ".join(line).rstrip() for line in zip(*padded, strict=True)]
