"""Weighted k-nearest neighbours, over references that arrive in chunks and are not kept."""

import torch
from torch import Tensor
from torch.nn import functional

QUERIES_AT_ONCE = 1024
REFERENCES_AT_ONCE = 4096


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

    def votes(self, classes: int, temperature: float) -> Tensor:
        """Return each class's weighted vote, as a (queries, classes) tensor on the CPU."""
        self._merge()
        weights = (self._similarity / temperature).softmax(dim=1)  # exp alone would overflow
        return weights.new_zeros(len(weights), classes).scatter_add_(1, self._labels, weights).cpu()

    def _merge(self) -> None:
        if not self._waiting:
            return
        references, labels = map(torch.cat, zip(*self._waiting, strict=True))
        references = functional.normalize(references.to(self._queries), dim=1)
        labels = labels.to(self._labels)
        self._waiting = []
        similarities, nearest = [], []
        kept = (self._queries, self._similarity, self._labels)
        chunks = (column.split(QUERIES_AT_ONCE) for column in kept)
        for queries, best, their_labels in zip(*chunks, strict=True):
            candidates = torch.cat([best, queries @ references.T], dim=1)
            best, places = candidates.topk(min(self._count, candidates.shape[1]))
            similarities.append(best)
            choices = torch.cat([their_labels, labels.expand(len(queries), -1)], dim=1)
            nearest.append(choices.gather(1, places))
        self._similarity, self._labels = torch.cat(similarities), torch.cat(nearest)


def hits(scores: Tensor, labels: Tensor) -> Tensor:
    """Whether each label is the best guess, and among the best five. -inf is no guess."""
    best, guesses = scores.topk(min(5, scores.shape[1]))
    in_top5 = ((guesses == labels[:, None]) & (best > -torch.inf)).any(1)
    return torch.stack([scores.argmax(1) == labels, in_top5], dim=1)


def count_correct(scores: Tensor, labels: Tensor) -> Tensor:
    """Count top-1 hits, top-5 hits and images."""
    return torch.tensor([*hits(scores, labels).sum(0).tolist(), len(labels)])
