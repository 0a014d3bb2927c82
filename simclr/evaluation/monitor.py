"""What a run measures of its features, and of its start's: effective rank, spread and kNN."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from simclr.config.schema import KnnConfig
from simclr.data.collection import Splits
from simclr.evaluation.baselines import baseline_features
from simclr.evaluation.features import Extractor
from simclr.evaluation.predictions import Features, Predictions
from simclr.evaluation.splits import Folds, at_most, labelled_images, labelled_splits

MAX_QUERIES, MAX_FOR_RANK = 5_000, 2_048
MAX_IN_REPORT = 600
BASELINE_METRICS = {"raw pixels": "pixels_knn_top1", "colour statistics": "colours_knn_top1"}

StartModel = Callable[[], nn.Module | None]  # It builds the run's start, or None if that is gone.


class Scores(NamedTuple):
    metrics: dict[str, float]
    predictions: Predictions | None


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
        self.splits = splits
        self.extractor = extractor
        self.start_model = start_model
        self._folds = _folds(splits, max_images, seed)
        self._for_rank = splits["train"].sample(min(max_images, MAX_FOR_RANK), seed)
        # Where the references are training images, and enough of them, they give the rank too.
        self._shares_images = (
            self._folds is not None
            and len(self._folds.folds) == 1
            and len(self._folds.parts[0]) >= len(self._for_rank)
        )
        self._start: Scores | None = None
        self._baselines: dict[str, float] = {}

    def sizes(self) -> list[int]:
        """Return the number of images in each of the extractor's passes for one score."""
        sizes = [len(part) for part in self._folds.parts] if self._folds else []
        return sizes if self._shares_images else [*sizes, len(self._for_rank)]

    def measure(self, step: int) -> dict[str, float]:
        """The metrics of the extractor's model, which has had `step` steps, beside its start's."""
        start = self._score_start(step)
        now = self._score(self.extractor) if step or start is None else start
        metrics = now.metrics | self._baselines
        if start:
            metrics |= {f"start_{name}": value for name, value in start.metrics.items()}
        if now.predictions is not None:
            metrics["knn_images"] = len(now.predictions)
        if now.predictions is not None and start and start.predictions is not None:
            metrics["knn_p_value"] = now.predictions.p_value(start.predictions)
        return metrics

    def _score_start(self, step: int) -> Scores | None:
        if self._folds and not self._baselines:
            for name, features in baseline_features(self._folds, self.extractor).items():
                self._baselines[BASELINE_METRICS[name]] = features.by_knn(KnnConfig()).top1
        if self._start is None and step == 0:
            self._start = self._score(self.extractor)
        elif self._start is None and (model := self.start_model()) is not None:
            self._start = self._score(self.extractor.with_model(model))
        return self._start

    def _score(self, extractor: Extractor) -> Scores:
        features = Features.of(self._folds, extractor) if self._folds else None
        if features and self._shares_images:
            first = slice(len(self._for_rank))
            metrics = richness(features.rows[first][features.readable[first]])
        else:
            metrics = richness(extractor.features(self._for_rank)[0])
        predictions = features.by_knn(KnnConfig()) if features else None
        if predictions is not None:
            metrics["knn_top1"] = predictions.top1
        return Scores(metrics, predictions)


def _folds(splits: Splits, max_images: int, seed: int) -> Folds | None:
    if (found := labelled_splits(splits, seed)) is None:
        return None
    train, val = labelled_images(splits)
    most_queries = min(max_images, MAX_QUERIES)
    if train is None and val is not None:  # Such labels are few, so each should be a query.
        return Folds.crossed([at_most(val, most_queries, seed)], seed)
    references, queries = found
    return Folds.of_split(references.sample(max_images, seed), queries.sample(most_queries, seed))


def richness(features: Tensor) -> dict[str, float]:
    """RankMe, and the spread of the features' directions: 0 if all agree, and at most 1."""
    if not len(features) or not features.isfinite().all():
        return {"effective_rank": math.nan, "feature_spread": math.nan}
    singular = torch.linalg.svdvals(features.double())
    entropy = torch.special.entr(singular / singular.sum().clamp_min(1e-30)).sum()
    spread = functional.normalize(features.double(), dim=1).var(0, correction=0).sum().sqrt()
    return {"effective_rank": entropy.exp().item(), "feature_spread": spread.item()}
