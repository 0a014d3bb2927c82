"""`simclr compare`: runs and downloaded models side by side, with their starts and raw pixels."""

from dataclasses import dataclass, field
from typing import Any

from simclr import log
from simclr.commands.context import Context, command
from simclr.config.commands import CompareConfig
from simclr.config.settings import Settings, flatten, shapes_run
from simclr.errors import SettingsError
from simclr.evaluation.baselines import baseline_features
from simclr.evaluation.features import Extractor
from simclr.evaluation.monitor import caveats
from simclr.evaluation.predictions import Features, all_encoded
from simclr.evaluation.scores import Predictions, paired_tests
from simclr.evaluation.splits import Folds, labelled_place
from simclr.files import write_json
from simclr.model.timm_folder import checksum_of_tensors
from simclr.reporting.measures import (
    METHODS,
    NAMES,
    describe_caveats,
    describe_p,
    describe_recall,
    shown,
)
from simclr.reporting.tables import aligned
from simclr.reporting.verdict import outcome
from simclr.runs.outputs import is_result
from simclr.runs.weights import Weights, download_of

FORMAT = 1
MAX_REFERENCES, MAX_QUERIES = 50_000, 10_000  # All their features are held in memory.
SETTINGS_BESIDE_SCORES = 3  # More, as between two recipes, get a table of their own.
DIFFERING = "settings that differ"


@dataclass
class Row:
    name: str
    kind: str  # This is "weights", "start", "download" or "baseline".
    predictions: dict[str, Predictions]  # These are by "knn" and by "linear".
    image_size: int | None = None
    features: str | None = None  # This is "readout" or "backbone".
    start: "Row | None" = None
    settings: Settings = field(default_factory=dict)  # Here a run differs from the other runs.


@command
def compare(context: Context) -> dict[str, Any]:
    config = context.settings(CompareConfig)
    out = context.output("comparison.json", {"{out}": is_result("data", "method")})
    if config.data.root is None and not any(each.config for each in context.all_weights):
        raise SettingsError("Say which labelled images to compare on, with data.root=FOLDER.")
    splits = context.open_images(config.data)
    folds = Folds.of(splits, config.seed, config.label_fraction, MAX_REFERENCES, MAX_QUERIES)
    log.row("scoring", folds.describe())
    scorer = _Scorer(context, config, folds)
    rows = scorer.all_rows()
    first = rows[0].predictions["knn"]
    result: dict[str, Any] = {
        "format": FORMAT,
        "data": labelled_place(folds),
        "method": folds.describe(),
        "rows": [_as_json(row) for row in rows],
        "caveats": caveats(folds, first, context.has_trained_on(config.data)),
        "skipped": scorer.failures,
    }
    context.backend.host.from_first_rank(lambda: write_json(out, result))
    title = f"{NAMES[first.measure].capitalize()} and its 95% interval: {folds.describe()}."
    log.info("", title, "", *_table(result["rows"], first.measure), "")
    log.info(*describe_recall(result["rows"][0]), *describe_caveats(result["caveats"]))
    if scorer.failures:
        log.warning(f"Left out unreadable images, which {out} lists.")
    log.info(f"Wrote {out}")
    return result


class _Scorer:
    def __init__(self, context: Context, config: CompareConfig, folds: Folds) -> None:
        self._context = context
        self._config = config
        self._folds = folds
        # Runs often share a start, which may also be one of the weights. Each is scored once.
        self._known: dict[str, dict[str, Predictions]] = {}
        self.failures: dict[str, str] = {}

    def all_rows(self) -> list[Row]:
        context = self._context
        host = context.backend.host
        undelivered = [context.trained(each) for each in context.all_weights if each.is_start]
        all_weights = [*context.all_weights, *undelivered]
        differences = _differences(context.all_weights)
        rows = []
        starts: dict[str, Row] = {}
        for weights in all_weights:
            row = self._row(weights.source, "weights", weights)
            row.settings = differences.get(weights.source, {})
            rows.append(row)
            start = weights.start(host)
            if start and _identity(start) in starts:
                row.start = starts[_identity(start)]
                row.start.name = row.start.name.removesuffix(" and others") + " and others"
            elif start:
                row.start = self._row(f"start of {weights.source}", "start", start)
                starts[_identity(start)] = row.start
            elif weights.config:
                origin = weights.config.model.init or "in start/"
                log.warning(
                    f"The start of {weights.source}, {origin}, can no longer be read, "
                    "so it has no row."
                )
        downloads = []
        run_by_init = {each.config.model.init: each.config for each in all_weights if each.config}
        for run in run_by_init.values():
            download = download_of(run, host)
            if download and _identity(download) not in self._known:
                downloads.append(self._row(download.source, "download", download))
        log.row("scoring", "raw pixels and colour statistics")
        widest = max(context.all_weights, key=lambda each: each.spec.preprocessing.channels)
        baselines = baseline_features(self._folds, self._extractor(widest))
        plain = [Row(name, "baseline", self._predictions(each)) for name, each in baselines.items()]
        constant = baselines["raw pixels"].by_constant_guess()
        plain.append(Row("constant guess", "baseline", dict.fromkeys(METHODS, constant)))
        return [*rows, *starts.values(), *downloads, *plain]

    def _row(self, name: str, kind: str, weights: Weights) -> Row:
        identity = _identity(weights)
        if identity not in self._known:
            log.row("scoring", name)
            extractor = self._extractor(weights)
            every = all_encoded(self._folds, extractor)
            self.failures |= extractor.failures
            if not every.rows.isfinite().all():
                log.warning(f"Some features of {name} are not finite. They count as wrong.")
            features = Features.held(self._folds, every, extractor.backend)
            self._known[identity] = self._predictions(features)
        used = "readout" if weights.readout else "backbone"
        return Row(name, kind, self._known[identity], weights.spec.preprocessing.size, used)

    def _extractor(self, weights: Weights) -> Extractor:
        extractor = self._context.extractor(weights.embedder(), weights.spec)
        extractor.allows_non_finite = True  # One diverged run must not cost a sweep its table.
        return extractor

    def _predictions(self, features: Features) -> dict[str, Predictions]:
        by_knn = features.by_knn(self._config.knn).require_any()
        return {"knn": by_knn, "linear": features.by_linear_probe()}


def _identity(weights: Weights) -> str:
    return f"{weights.checksum()} {checksum_of_tensors(weights.readout or {})} {weights.spec}"


def _differences(all_weights: list[Weights]) -> dict[str, Settings]:
    """For each run, its values of the keys that shape a run and in which the runs differ."""
    runs = {
        each.source: flatten(each.config) | {"step": each.run["step"]}
        for each in all_weights
        if each.run
    }
    first = next(iter(runs.values()), {})
    shaping = filter(shapes_run, first)
    keys = [key for key in shaping if any(run[key] != first[key] for run in runs.values())]
    if all(run["step"] == run["train.steps"] for run in runs.values()):
        keys = [key for key in keys if key != "step"]  # It would say the same twice.
    if all(run["train.steps"] for run in runs.values()):
        keys = [key for key in keys if key != "train.epochs"]  # The steps win over the epochs.
    return {source: {key: run[key] for key in keys} for source, run in runs.items()}


def _as_json(row: Row) -> dict[str, Any]:
    knn, linear = (row.predictions[method].summary() for method in METHODS)
    if row.start:
        start = row.start.predictions
        gains = {name: row.predictions[name].score() - start[name].score() for name in METHODS}
        tests = paired_tests(row.predictions, start)
        knn |= {"verdict": outcome(gains, tests), "p_value": tests["both"]}
        alone = outcome({"both": gains["linear"]}, {"both": tests["linear"]})
        linear |= {"verdict": alone, "p_value": tests["linear"]}
    return {
        "name": row.name,
        "kind": row.kind,
        **knn,
        "linear": linear,
        "image_size": row.image_size,
        "features": row.features,
        "start": row.start and row.start.name,
        "settings": row.settings,
    }


def _table(rows: list[dict[str, Any]], measure: str) -> list[str]:
    runs = [row for row in rows if row["settings"]]
    keys = list(runs[0]["settings"]) if runs else []
    fits_beside = len(keys) <= SETTINGS_BESIDE_SCORES

    def cell(scores: dict[str, Any]) -> str:
        score, low, high = (shown(measure, scores[measure + n]) for n in ("", "_low", "_high"))
        return f"{score:>6} ({low.rstrip('%')} to {high.rstrip('%')})"

    def cells(row: dict[str, Any]) -> list[str]:
        settings = row["settings"] if fits_beside else {}
        return [
            row["name"],
            str(row["image_size"] or ""),
            row["features"] or "",
            cell(row),
            cell(row["linear"]),
            f"{row['verdict']}, {describe_p(row['p_value'])}" if "verdict" in row else "",
            " ".join(f"{key}={value}" for key, value in settings.items()),
        ]

    header = ["", "px", "features", " kNN", " linear probe", "against its start", DIFFERING]
    scores = aligned([header, *map(cells, rows)])
    if fits_beside:
        return scores
    header = [DIFFERING, *(run["name"] for run in runs)]
    values = [[key, *(str(run["settings"][key]) for run in runs)] for key in keys]
    return [*scores, "", *aligned([header, *values])]
