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

    def hits(self, labels: Tensor, classes: int, temperature: float) -> Tensor:
        """The `hits` of each class's weighted vote, given the queries' own labels."""
        return hits_in_chunks(
            lambda rows: self.votes(rows, classes, temperature).log_(), labels, classes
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


def hits(scores: Tensor, labels: Tensor) -> Tensor:
    """Whether each label is the best guess, and among the best five. -inf and NaN are no guess."""
    best, guesses = scores.topk(min(5, scores.shape[1]))
    in_top5 = ((guesses == labels[:, None]) & (best > -torch.inf)).any(1)
    is_hit = torch.stack([scores.argmax(1) == labels, in_top5], dim=1)
    return is_hit & ~scores.isnan().any(1, keepdim=True)


def hits_in_chunks(scores_of: Callable[[slice], Tensor], labels: Tensor, classes: int) -> Tensor:
    """`hits`, without ever holding the scores of all queries for all classes."""
    length = max(1, SCORES_AT_ONCE // classes)
    is_hit = torch.empty(len(labels), 2, dtype=torch.bool)
    for start in range(0, len(labels), length):
        rows = slice(start, start + length)
        is_hit[rows] = hits(scores_of(rows), labels[rows])
    return is_hit


def count_hits(is_hit: Tensor) -> Tensor:
    """Count top-1 hits, top-5 hits and images."""
    return torch.tensor([*is_hit.sum(0).tolist(), len(is_hit)])
