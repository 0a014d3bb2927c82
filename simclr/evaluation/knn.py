"""Weighted kNN accuracy of the backbone's features, on a seeded subset, to watch a run learn."""

import functools
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from simclr.data.decode import opened
from simclr.data.order import permute
from simclr.data.randomness import Stream
from simclr.data.sources import Source
from simclr.data.views import centre_view
from simclr.data.workers import read_ahead
from simclr.distributed.backend import Backend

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
        return permute(np.arange(min(len(source), most)), len(source), seed, Stream.EVALUATION)

    if val is not None and set(val.classes) & set(train.classes):
        return subset(train, sample(train, MAX_REFERENCES)), subset(val, sample(val, MAX_QUERIES))
    indices = sample(train, MAX_REFERENCES + MAX_QUERIES)
    queries = max(1, len(indices) // 5)
    return subset(train, indices[queries:]), subset(train, indices[:queries])


@dataclass
class KnnMonitor:
    references: Subset
    queries: Subset
    embed: Callable[[Tensor], Tensor]  # (n, H, W, 3) uint8 -> (n, D), both on the CPU
    size: int
    crop_fraction: float
    batch_size: int
    workers: int
    backend: Backend

    def accuracy(self) -> float:
        references, queries = self._features(self.references), self._features(self.queries)
        host = self.backend.host
        mine = slice(host.rank, None, host.world_size)
        predicted = predict(references, self.references.labels, queries[mine])
        correct = host.all_reduce((predicted == self.queries.labels[mine]).sum())
        return int(correct) / len(queries)

    def _features(self, subset: Subset) -> Tensor:
        """(len(subset), D), on every rank."""
        host, count = self.backend.host, len(subset.indices)
        # Padded with repeats, so that all ranks run equally many batches of one shape.
        rounds = -(-count // (host.world_size * self.batch_size))
        mine = np.resize(subset.indices, (host.world_size, rounds, self.batch_size))[host.rank]
        read = functools.partial(_centre_views, subset.source, self.size, self.crop_fraction)
        with closing(read_ahead(read, mine, self.workers, 2 * self.workers, False)) as batches:
            features = []
            for batch in batches:
                host.raise_if_stopped()
                features.append(self.embed(batch))
        return host.all_gather(torch.cat(features)).flatten(0, 1)[:count]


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


def _centre_views(
    source: Source, size: int, crop_fraction: float, indices: NDArray[np.int64]
) -> Tensor:
    views = []
    for index in indices.tolist():
        with opened(source, index) as image:
            views.append(centre_view(image, size, crop_fraction))
    return torch.stack(views)
