"""A model's predictions, and the statistics that tell a real difference from chance."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from simclr.config.schema import KnnConfig
from simclr.distributed.backends.base import Backend
from simclr.distributed.host import HostChannel
from simclr.evaluation.features import Extractor
from simclr.evaluation.knn import Neighbours
from simclr.evaluation.probe import Probe, held_out_fifth, probe_progress
from simclr.evaluation.splits import Folds


@dataclass(frozen=True)
class Predictions:
    """Each tensor has an entry for every query that could be read."""

    images: Tensor  # These are the queries' numbers, in ascending order.
    targets: Tensor  # -1 is a class that the references lack.
    predictions: Tensor  # -1 is no prediction.
    in_top5: Tensor

    @classmethod
    def of(cls, parts: list[tuple[Tensor, Tensor, Tensor]], host: HostChannel) -> "Predictions":
        """Join all ranks' parts. Each holds some images, their targets and their `knn.ranked`."""
        own = [torch.column_stack(part) for part in parts] or [torch.zeros(0, 4, dtype=torch.int64)]
        rows = torch.cat(host.all_gather_objects(torch.cat(own)))
        return cls(*rows[rows[:, 0].argsort()].unbind(1))

    def __len__(self) -> int:
        return len(self.images)

    @property
    def is_correct(self) -> Tensor:
        return (self.predictions == self.targets) & (self.targets >= 0)

    @property
    def top1(self) -> float:
        return int(self.is_correct.sum()) / len(self) if len(self) else math.nan

    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval of `top1`, which holds for few images and near 100% too."""
        test = _binomial_test(int(self.is_correct.sum()), len(self))
        low, high = test.proportion_ci(method="wilson")
        return float(low), float(high)

    def p_value(self, other: "Predictions") -> float:
        """McNemar's exact test: how often two equally good models would differ by this much.

        Only the images that one gets right and the other wrong tell the two apart.
        """
        ours = self.is_correct[torch.isin(self.images, other.images)]
        theirs = other.is_correct[torch.isin(other.images, self.images)]
        differing = int((ours != theirs).sum())
        gained = int((ours & ~theirs).sum())
        return float(_binomial_test(gained, differing).pvalue) if differing else 1.0


def _binomial_test(successes: int, trials: int) -> Any:
    from scipy.stats import binomtest  # Importing it takes a second, which most commands can spare.

    return binomtest(successes, trials)


@dataclass(frozen=True)
class Features:
    """A model's features of all images of the folds. Each rank holds all, and scores its share."""

    folds: Folds
    rows: Tensor  # An unreadable image has a row of zeros.
    readable: Tensor
    backend: Backend

    @classmethod
    def of(cls, folds: Folds, extractor: Extractor) -> "Features":
        rows = []
        readable = []
        for part in folds.parts:
            found, positions = extractor.features(part)
            rows.append(found.new_zeros(len(part), found.shape[1]).index_copy_(0, positions, found))
            readable.append(torch.zeros(len(part), dtype=torch.bool).index_fill_(0, positions, 1))
        return cls(folds, torch.cat(rows), torch.cat(readable), extractor.backend)

    def by_knn(self, config: KnnConfig) -> Predictions:
        labels = self.folds.labels
        parts = []
        for references, queries in self._usable_folds():
            own = self._share(queries)
            neighbours = Neighbours(self.rows[own].to(self.backend.eager_device), config.neighbours)
            for some in references.split(1024):
                neighbours.add(self.rows[some], labels[some])
            ranked = neighbours.ranked(labels[own], self.folds.classes, config.temperature)
            parts.append((own, labels[own], ranked))
        return Predictions.of(parts, self.backend.host)

    def by_linear_probe(self, seed: int) -> Predictions:
        labels = self.folds.labels
        parts = []
        folds = self._usable_folds()
        with probe_progress(len(folds)) as progress:
            for references, queries in folds:
                own = self._share(references)
                rows = self.rows[own].nan_to_num(0, 0, 0)
                probe = Probe(rows, labels[own], self.folds.classes, self.backend, progress)
                probe.choose_and_fit(held_out_fifth(own, seed))
                own = self._share(queries)
                parts.append((own, labels[own], probe.ranked(self.rows[own], labels[own])))
        return Predictions.of(parts, self.backend.host)

    def _usable_folds(self) -> list[tuple[Tensor, Tensor]]:
        folds = [
            (references[self.readable[references]], queries[self.readable[queries]])
            for references, queries in self.folds.folds
        ]
        return [fold for fold in folds if all(map(len, fold))]

    def _share(self, numbers: Tensor) -> Tensor:
        return numbers[self.backend.rank :: self.backend.world_size]
