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
from simclr.evaluation.features import Extractor
from simclr.evaluation.predictions import Features, all_encoded
from simclr.evaluation.scores import Predictions, paired_tests
from simclr.evaluation.splits import Folds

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


class Monitor:
    """The start is scored again by each job, so a checkpoint needs to hold nothing of it."""

    def __init__(
        self,
        splits: Splits,
        extractor: Extractor,
        start_model: StartModel,
        max_images: int,
        seed: int,
    ) -> None:
        self.extractor = extractor
        self.start_model = start_model
        self.folds = None
        with suppress(UnclearLabels):
            self.folds = Folds.of(splits, seed, 1, max_images, min(max_images, MAX_QUERIES))
        self._for_selection = self.folds and self.folds.within_references(MAX_FOR_SELECTION)
        self._for_rank = splits["train"].sample(min(max_images, MAX_FOR_RANK), seed)
        # Where the first pass is over training images, and enough of them, it gives the rank too.
        self._shares_images = (
            self.folds is not None
            and splits["train"].labels is not None
            and len(self.folds.passes[0]) >= len(self._for_rank)
        )
        self._start: Scores | None = None
        self._baselines: dict[str, float] = {}
        self._latest: Scores | None = None

    def sizes(self) -> list[int]:
        """Return the number of images in each of the extractor's passes for one score."""
        sizes = list(map(len, self.folds.passes)) if self.folds else []
        return sizes if self._shares_images else [*sizes, len(self._for_rank)]

    def measure(self, step: int, for_verdict: bool) -> dict[str, float]:
        """The metrics of the extractor's model, which has had `step` steps, beside its start's."""
        start = self._score_start(step)
        self._latest = now = self._score(self.extractor) if step or start is None else start
        for scores in (now, start) if for_verdict else ():
            if scores and scores.features and "linear" not in scores.predictions:
                scores.add("linear", scores.features.by_linear_probe())
        metrics = now.metrics | self._baselines
        if start:
            metrics |= {f"start_{name}": value for name, value in start.metrics.items()}
        if self.folds:
            metrics["knn_images"] = len(now.predictions["knn"])
            metrics |= caveats(self.folds, now.predictions["knn"], is_trained_on=True)
        if self.folds and start:
            tests = paired_tests(now.predictions, start.predictions)
            metrics |= {f"{method}_p_value": tests[method] for method in now.predictions}
            metrics |= {"p_value": tests["both"]} if for_verdict else {}
        return metrics

    def predictions(self) -> Predictions | None:
        """By kNN, of the weights that were scored last, or else of the extractor's."""
        return (self._latest or self._score(self.extractor)).predictions.get("knn")

    def _score_start(self, step: int) -> Scores | None:
        if self.folds and not self._baselines:
            for name, features in baseline_features(self.folds, self.extractor).items():
                predictions = features.by_knn(KnnConfig())
                self._baselines |= _metrics_of(f"{BASELINE_METRICS[name]}_knn", predictions)
            self._baselines |= _metrics_of("constant", features.by_constant_guess())
        if self._start is None and step == 0:
            self._start = self._score(self.extractor)
        elif self._start is None and (model := self.start_model()) is not None:
            self._start = self._score(self.extractor.with_model(model))
        return self._start

    def _score(self, extractor: Extractor) -> Scores:
        if self.folds is None:
            return Scores(richness(extractor.features(self._for_rank).rows))
        every = all_encoded(self.folds, extractor)
        if self._shares_images:  # The images come in order of class, so take them from all over.
            rows = every.rows[torch.isin(every.positions, torch.from_numpy(self.folds.passes[0]))]
            rows = rows[torch.linspace(0, len(rows) - 1, min(len(rows), MAX_FOR_RANK)).long()]
        else:
            rows = extractor.features(self._for_rank).rows
        features = Features.held(self.folds, every, extractor.backend)
        scores = Scores(richness(rows), features)
        scores.add("knn", features.by_knn(KnnConfig()))
        if self._for_selection:
            among_references = Features.held(self._for_selection, every, extractor.backend)
            scores.metrics["selection_score"] = among_references.by_knn(KnnConfig()).score()
        return scores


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
