"""What a run measures of its features, and of its start's: their richness, and their scores."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional

from simclr.config.schema import KnnConfig
from simclr.data.collection import Splits
from simclr.errors import UnclearLabels
from simclr.evaluation.baselines import baseline_features
from simclr.evaluation.features import Encoded, Extractor
from simclr.evaluation.predictions import Features, all_encoded
from simclr.evaluation.scores import Predictions, paired_tests
from simclr.evaluation.splits import Folds
from simclr.model.readout import Readout, WithReadout

MAX_QUERIES, MAX_FOR_RANK, MAX_FOR_SELECTION = 5_000, 2_048, 2_000
MAX_IN_REPORT = 600
BASELINE_METRICS = {"raw pixels": "pixels", "colour statistics": "colours"}

StartModel = Callable[[], nn.Module | None]  # It builds the run's start, or None if that is gone.


@dataclass
class Scores:
    metrics: dict[str, float]
    features: Features | None = None
    predictions: dict[str, Predictions] = field(default_factory=dict)  # by "knn" and "linear"

    def add(self, method: str, predictions: Predictions) -> None:
        self.predictions[method] = predictions
        self.metrics |= _metrics_of(method, predictions)


class ScoredImages:
    """The images on which a run measures its features."""

    def __init__(self, splits: Splits, max_images: int, seed: int) -> None:
        self.folds = None
        with suppress(UnclearLabels):
            self.folds = Folds.of(splits, seed, 1, max_images, min(max_images, MAX_QUERIES))
        self.for_selection = self.folds and self.folds.within_references(MAX_FOR_SELECTION)
        self.for_rank = splits["train"].sample(min(max_images, MAX_FOR_RANK), seed)
        # Where the first pass is over training images, and enough of them, it gives the rank too.
        self.shares_images = (
            self.folds is not None
            and splits["train"].labels is not None
            and len(self.folds.passes[0]) >= len(self.for_rank)
        )

    def sizes(self) -> list[int]:
        """Return the number of images in each of the extractor's passes for one score."""
        sizes = list(map(len, self.folds.passes)) if self.folds else []
        return sizes if self.shares_images else [*sizes, len(self.for_rank)]


class Monitor(ScoredImages):
    """The start is scored again by each job, so a checkpoint needs to hold nothing of it."""

    def __init__(
        self,
        splits: Splits,
        extractor: Extractor,
        start_model: StartModel,
        max_images: int,
        seed: int,
    ) -> None:
        super().__init__(splits, max_images, seed)
        self.extractor = extractor
        self.start_model = start_model
        self._start: Scores | None = None
        self._baselines: dict[str, float] = {}
        self._latest: Scores | None = None

    def measure(self, step: int) -> dict[str, float]:
        """The metrics of the extractor's backbone after `step` steps, beside those of its start."""
        self._start = self._start or self._score_start(step)
        now = self._score(self.extractor) if step or self._start is None else self._start
        return self._side_by_side(now, self._start)

    def judge(
        self,
        step: int,
        readout: Readout | None,
        start_readout: Readout | None,
        of_download: Encoded | None,
    ) -> dict[str, float]:
        """The metrics for a verdict: by the probe as well, with readouts, and with the download."""
        start = self._score_start(step, start_readout)
        now = self._score(self.extractor, readout) if step or start is None else start
        download = self._with_knn(Scores({}), of_download) if of_download else None
        for scores in (now, start, download):
            if scores and scores.features and "linear" not in scores.predictions:
                scores.add("linear", scores.features.by_linear_probe(is_quiet=True))
        metrics = self._side_by_side(now, start)
        if download:
            metrics |= _prefixed("download_", download.metrics | _tests(now, download))
        if download and start:
            metrics |= _prefixed("start_download_", _tests(start, download))
        return metrics

    def predictions(self, readout: Readout | None) -> Predictions | None:
        """By kNN, of the weights that were scored last, or else of the extractor's."""
        return (self._latest or self._score(self.extractor, readout)).predictions.get("knn")

    def _side_by_side(self, now: Scores, start: Scores | None) -> dict[str, float]:
        self._latest = now
        metrics = now.metrics | _prefixed("start_", start.metrics if start else {})
        if self.folds is None:
            return metrics
        self._baselines = self._baselines or self._score_baselines(self.folds)
        metrics |= self._baselines | {"knn_images": len(now.predictions["knn"])}
        metrics |= caveats(self.folds, now.predictions["knn"], is_trained_on=True)
        return metrics | (_tests(now, start) if start else {})

    def _score_baselines(self, folds: Folds) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for name, features in baseline_features(folds, self.extractor).items():
            metrics |= _metrics_of(f"{BASELINE_METRICS[name]}_knn", features.by_knn(KnnConfig()))
        return metrics | _metrics_of("constant", features.by_constant_guess())

    def _score_start(self, step: int, readout: Readout | None = None) -> Scores | None:
        if step == 0:
            return self._score(self.extractor, readout)
        model = self.start_model()
        return None if model is None else self._score(self.extractor.with_model(model), readout)

    def _score(self, extractor: Extractor, readout: Readout | None = None) -> Scores:
        """The rank and the selection score are the backbone's own, since a readout hides harm."""
        if self.folds is None:
            return Scores(richness(extractor.features(self.for_rank).rows))
        if readout:
            both = WithReadout(extractor.model, readout, adds_own_features=True)
            every = all_encoded(self.folds, extractor.with_model(both))
            parts = every.rows.tensor_split([len(readout["weight"])], dim=1)
            every, own = (every._replace(rows=rows) for rows in parts)
        else:
            every = own = all_encoded(self.folds, extractor)
        if self.shares_images:  # The images come in order of class, so take them from all over.
            rows = own.rows[torch.isin(own.positions, torch.from_numpy(self.folds.passes[0]))]
            rows = rows[torch.linspace(0, len(rows) - 1, min(len(rows), MAX_FOR_RANK)).long()]
        else:
            rows = extractor.features(self.for_rank).rows
        scores = Scores(richness(rows))
        if self.for_selection:
            among_references = Features.held(self.for_selection, own, extractor.backend)
            scores.metrics["selection_score"] = among_references.by_knn(KnnConfig()).score()
        return self._with_knn(scores, every)

    def _with_knn(self, scores: Scores, every: Encoded) -> Scores:
        assert self.folds is not None
        scores.features = Features.held(self.folds, every, self.extractor.backend)
        scores.add("knn", scores.features.by_knn(KnnConfig()))
        return scores


def _tests(ours: Scores, theirs: Scores) -> dict[str, float]:
    tests = paired_tests(ours.predictions, theirs.predictions)
    metrics = {f"{method}_p_value": tests[method] for method in ours.predictions}
    return metrics | ({"p_value": tests["both"]} if "linear" in ours.predictions else {})


def _prefixed(prefix: str, metrics: dict[str, float]) -> dict[str, float]:
    return {prefix + name: value for name, value in metrics.items()}


def _metrics_of(prefix: str, predictions: Predictions) -> dict[str, float]:
    if not len(predictions):
        return {}
    metrics = {f"{prefix}_{predictions.measure}": predictions.score()}
    if predictions.labels.type == "classes":
        metrics[f"{prefix}_top1"] = predictions.score("top1")
    return metrics


def caveats(folds: Folds, predictions: Predictions, is_trained_on: bool) -> dict[str, int]:
    """The counts of all that a reader of a score should know. `verdict.CAVEATS` words them."""
    counts = {
        "shared_groups": folds.shared_groups(),
        "copied_references": predictions.copies,
        "trained_queries": folds.trained_queries() if is_trained_on else 0,
        "missing_queries": sum(len(fold.queries) for fold in folds.folds) - len(predictions),
    }
    return {name: count for name, count in counts.items() if count}


def richness(features: Tensor) -> dict[str, float]:
    """RankMe, and the spread of the features' directions: 0 if all agree, and at most 1."""
    if not len(features) or not features.isfinite().all():
        return {"effective_rank": math.nan, "feature_spread": math.nan}
    singular = torch.linalg.svdvals(features.double())
    entropy = torch.special.entr(singular / singular.sum().clamp_min(1e-30)).sum()
    spread = functional.normalize(features.double(), dim=1).var(0, correction=0).sum().sqrt()
    return {"effective_rank": entropy.exp().item(), "feature_spread": spread.item()}
