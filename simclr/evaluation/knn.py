"""Weighted kNN accuracy of the backbone's features, on a seeded subset, to watch a run learn."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from simclr.data.order import permute
from simclr.data.randomness import Stream
from simclr.data.reading import Failure
from simclr.data.sources import Source
from simclr.evaluation.features import Extractor

MAX_REFERENCES, MAX_QUERIES = 20_000, 5_000
NEIGHBOURS, TEMPERATURE = 20, 0.07


@dataclass
class Subset:
    source: Source
    indices: NDArray[np.int64]
    labels: Tensor  # numbered as the training split's classes


def choose_subsets(train: Source, val: Source | None, seed: int) -> tuple[Subset, Subset] | None:
    """References and queries. Without labelled validation images, both are training images."""
    if train.labels is None:
        return None

    def subset(source: Source, indices: NDArray[np.int64]) -> Subset:
        assert source.labels is not None
        number = {name: position for position, name in enumerate(train.classes)}
        by_name = torch.tensor([number.get(name, -1) for name in source.classes])
        return Subset(source, indices, by_name[source.labels[indices]])

    def sample(source: Source, most: int) -> NDArray[np.int64]:
        assert source.labels is not None
        labelled = np.flatnonzero(source.labels >= 0)
        positions = np.arange(min(len(labelled), most))
        return labelled[permute(positions, len(labelled), seed, Stream.EVALUATION)]

    if val is not None and set(val.classes) & set(train.classes):
        return subset(train, sample(train, MAX_REFERENCES)), subset(val, sample(val, MAX_QUERIES))
    indices = sample(train, MAX_REFERENCES + MAX_QUERIES)
    queries = max(1, len(indices) // 5)
    return subset(train, indices[queries:]), subset(train, indices[:queries])


@dataclass
class KnnMonitor:
    references: Subset
    queries: Subset
    extractor: Extractor

    def accuracy(self) -> tuple[float, list[Failure]]:
        """Unreadable images are left out, and returned."""
        references, queries = (
            self.extractor.features(subset.source, subset.indices)
            for subset in (self.references, self.queries)
        )
        failures = references.failures + queries.failures
        if not len(references.rows) or not len(queries.rows):
            return math.nan, failures
        host = self.extractor.backend.host
        mine = slice(host.rank, None, host.world_size)
        labels = self.references.labels[references.positions]
        predicted = predict(references.rows, labels, queries.rows[mine])
        correct = host.all_reduce((predicted == self.queries.labels[queries.positions][mine]).sum())
        return int(correct) / len(queries.rows), failures


def predict(references: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
    """Each query's class, by a vote of its nearest references, weighted by cosine similarity."""
    references, classes = functional.normalize(references, dim=1), int(labels.max()) + 1
    predictions = []
    for piece in functional.normalize(queries, dim=1).split(512):
        similarity, nearest = (piece @ references.T).topk(min(NEIGHBOURS, len(references)))
        weights = (similarity / TEMPERATURE).softmax(dim=1)
        votes = weights.new_zeros(len(piece), classes).scatter_add_(1, labels[nearest], weights)
        predictions.append(votes.argmax(dim=1))
    return torch.cat(predictions)
