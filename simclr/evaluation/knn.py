"""Weighted k-nearest neighbours, over references that arrive in chunks and are not kept."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

QUERIES_AT_ONCE = 1024
REFERENCES_AT_ONCE = 4096
SCORES_AT_ONCE = 2**22  # Each query has one for each class.


class Neighbours:
    """Each query's nearest references so far, by cosine similarity."""

    def __init__(self, queries: Tensor, count: int) -> None:
        self._count = count
        at_least_fp32 = torch.promote_types(queries.dtype, torch.float32)
        self._queries = functional.normalize(queries.to(at_least_fp32), dim=1)
        self._similarity = self._queries.new_empty(len(queries), 0)
        self._labels = self._similarity.long()
        self._waiting: list[tuple[Tensor, Tensor]] = []

    def add(self, references: Tensor, labels: Tensor) -> None:
        self._waiting.append((references, labels))
        if sum(len(labels) for _, labels in self._waiting) >= REFERENCES_AT_ONCE:
            self._merge()

    def ranked(self, targets: Tensor, classes: int, temperature: float) -> Tensor:
        return ranked_in_chunks(
            lambda rows: self.votes(rows, classes, temperature).log_(), targets, classes
        )

    def nearest(self) -> tuple[Tensor, Tensor]:
        """Each query's cosines and the labels that came with them, nearest first."""
        self._merge()
        return self._similarity, self._labels

    def votes(self, rows: slice, classes: int, temperature: float) -> Tensor:
        """For these queries, each class's share of the weighted vote."""
        self._merge()
        # exp alone would overflow.
        weights = (self._similarity[rows] / temperature).softmax(dim=1)
        votes = weights.new_zeros(len(weights), classes)
        return votes.scatter_add_(1, self._labels[rows], weights).cpu()

    def mean(self, values: Tensor, temperature: float) -> Tensor:
        """For each query, the weighted mean of its neighbours' rows in `values`."""
        similarity, labels = (each.cpu() for each in self.nearest())
        weights = (similarity.double() / temperature).softmax(dim=1)
        return functional.embedding_bag(labels, values, mode="sum", per_sample_weights=weights)

    def _merge(self) -> None:
        if not self._waiting:
            return
        references, labels = map(torch.cat, zip(*self._waiting, strict=True))
        references = functional.normalize(references.to(self._queries), dim=1)
        labels = labels.to(self._labels)
        self._waiting = []
        # The results get their place first. Small ones between large temporaries would split the
        # heap, which then grows with every chunk.
        count = min(self._count, self._similarity.shape[1] + len(references))
        similarity = self._similarity.new_empty(len(self._queries), count)
        nearest = self._labels.new_empty(len(self._queries), count)
        for start in range(0, len(self._queries), QUERIES_AT_ONCE):
            rows = slice(start, start + QUERIES_AT_ONCE)
            new = self._queries[rows] @ references.T
            similarity[rows], places = torch.cat([self._similarity[rows], new], dim=1).topk(count)
            choices = torch.cat([self._labels[rows], labels.expand(len(new), -1)], dim=1)
            nearest[rows] = choices.gather(1, places)
        self._similarity = similarity
        self._labels = nearest


def ranked(scores: Tensor, targets: Tensor) -> Tensor:
    """For each row, the best class, whether the target is among the best five, the best class's
    probability, and the last class's.

    A class with a score of -inf is out of the running, and a row with NaN predicts -1.
    """
    best, classes = scores.topk(min(5, scores.shape[1]))
    is_valid = ~scores.isnan().any(1)
    in_top5 = ((classes == targets[:, None]) & (best > -torch.inf)).any(1) & is_valid
    probabilities = scores.double().softmax(1).nan_to_num()
    guesses = scores.argmax(1).where(is_valid, -1)
    return torch.column_stack([guesses, in_top5, probabilities.amax(1), probabilities[:, -1]])


def ranked_in_chunks(scores_of: Callable[[slice], Tensor], targets: Tensor, classes: int) -> Tensor:
    """`ranked`, without ever holding the scores of all queries for all classes."""
    length = max(1, SCORES_AT_ONCE // classes)
    results = torch.empty(len(targets), 4, dtype=torch.float64)
    for start in range(0, len(targets), length):
        rows = slice(start, start + length)
        results[rows] = ranked(scores_of(rows), targets[rows])
    return results
