"""From features and folds to predictions: by kNN, by a linear probe, or by a constant guess."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from simclr.config.schema import KnnConfig
from simclr.data.images.picture import Array
from simclr.distributed.backends.base import Backend
from simclr.evaluation.features import Encoded, Extractor
from simclr.evaluation.knn import REFERENCES_AT_ONCE, Neighbours, ranked, ranked_in_chunks
from simclr.evaluation.probe import Probe, probe_progress
from simclr.evaluation.scores import UNSTEADINESS, Predictions
from simclr.evaluation.splits import Folds

# It takes a fold's number, its references in chunks, and this rank's share of its queries.
Classifier = Callable[[int, Iterator[Encoded], Encoded], Tensor]


def encoded(folds: Folds, extractor: Extractor, numbers: Array) -> Iterator[Encoded]:
    """These of the folds' images, with their positions among all of those."""
    for some in extractor.stream(folds.images.subset(numbers)):
        yield some._replace(positions=torch.from_numpy(numbers)[some.positions])


def all_encoded(folds: Folds, extractor: Extractor) -> Encoded:
    return Encoded.join(some for part in folds.passes for some in encoded(folds, extractor, part))


@dataclass
class Features:
    """A model's features of the folds' images. Each rank predicts for its share of the queries."""

    folds: Folds
    stream: Callable[[Array], Iterable[Encoded]]  # It yields those images that it can read.
    backend: Backend
    strengths: list[float] = field(default_factory=list)  # The probe's C in each fold.
    probe: Probe | None = None  # This is the last fold's.

    @classmethod
    def of(cls, folds: Folds, extractor: Extractor) -> "Features":
        """One fold needs no features twice, so they are not kept, and may be too many to hold."""
        if len(folds.folds) == 1:
            return cls(folds, functools.partial(encoded, folds, extractor), extractor.backend)
        return cls.held(folds, all_encoded(folds, extractor), extractor.backend)

    @classmethod
    def held(cls, folds: Folds, every: Encoded, backend: Backend) -> "Features":
        def stream(numbers: Array) -> Iterator[Encoded]:
            wanted = torch.from_numpy(np.isin(every.positions, numbers)).nonzero()[:, 0]
            return map(every.only, wanted.split(REFERENCES_AT_ONCE))

        return cls(folds, stream, backend)

    def by_knn(self, config: KnnConfig) -> Predictions:
        def classify(_: int, references: Iterator[Encoded], queries: Encoded) -> Tensor:
            neighbours = Neighbours(queries.rows.to(self.backend.eager_device), config.neighbours)
            for some in references:
                neighbours.add(some.rows, self._targets(some))
            if (values := self._values) is not None:
                return neighbours.mean(values, config.temperature)
            return neighbours.ranked(self._targets(queries), self._classes, config.temperature)

        return self._predict(classify)

    def by_linear_probe(self, is_quiet: bool = False) -> Predictions:
        """If `is_quiet`, it shows its progress only when it is slow."""

        def classify(fold: int, references: Iterator[Encoded], queries: Encoded) -> Tensor:
            own = Encoded.join(map(self._share, references))
            targets = self._targets(own)
            values = self._values
            truth = targets if values is None else values[targets]
            # The features of a run that diverged must not overflow when they are squared.
            rows = own.rows.nan_to_num(0, 0, 0).clamp(-1e15, 1e15)
            self.probe = probe = Probe(rows, truth, self._classes, self.backend, progress)
            is_held_out = torch.from_numpy(np.isin(own.positions, self.folds.held_out[fold]))
            held_out = own.only(is_held_out)

            def outputs(images: Encoded) -> Tensor:
                if values is not None:
                    return probe.predict(images.rows)
                return ranked_in_chunks(
                    lambda some: probe.predict(images.rows[some]),
                    self._targets(images),
                    self._classes,
                )

            def score() -> float:
                return self._gather([(held_out.positions, outputs(held_out))]).score()

            self.strengths.append(probe.choose_and_fit(is_held_out, score))
            return outputs(queries)

        with probe_progress(len(self.folds.folds), is_quiet) as progress:
            return replace(self._predict(classify), unsteadiness=UNSTEADINESS["linear"])

    def by_constant_guess(self) -> Predictions:
        """The commonest class of all references, or the mean of their values."""
        numbers = self.folds.labels.numbers[np.concatenate([n for n, _ in self.folds.folds])]
        shares = torch.from_numpy(np.bincount(numbers, minlength=self._classes) / len(numbers))

        def classify(_: int, __: Iterator[Encoded], queries: Encoded) -> Tensor:
            if self._values is not None:
                return (shares @ self._values).expand(len(queries.rows), -1)
            targets = self._targets(queries)
            return ranked_in_chunks(
                lambda some: shares.log().expand(len(targets[some]), -1), targets, self._classes
            )

        return self._predict(classify, needs_references=False)

    def as_logits(self) -> Predictions:
        """For a model that is a classifier already."""
        return self._predict(
            lambda _, __, queries: ranked(queries.rows, self._targets(queries)),
            needs_references=False,
        )

    def _predict(self, classify: Classifier, needs_references: bool = True) -> Predictions:
        parts = []
        copies = 0
        for number, fold in enumerate(self.folds.folds):
            asked = [(self._share(some), some.checksums) for some in self.stream(fold.queries)]
            queries = Encoded.join(own for own, _ in asked)
            checksums = torch.cat([of_all_ranks for _, of_all_ranks in asked]).unique()

            def references(numbers: Array, of_queries: Tensor = checksums) -> Iterator[Encoded]:
                """No query is among its own references, under whatever name."""
                nonlocal copies
                for some in self.stream(numbers):
                    is_copy = torch.isin(some.checksums, of_queries)
                    copies += int(is_copy.sum())
                    if not is_copy.all():
                        yield some.only(~is_copy)

            usable = references(fold.references)
            first = next(usable, None) if needs_references and len(checksums) else None
            if first is not None:
                usable = itertools.chain([first], usable)
            if first is not None or not needs_references:
                parts.append((queries.positions, classify(number, usable, queries)))
        return self._gather(parts, copies)

    def _gather(self, parts: list[tuple[Tensor, Tensor]], copies: int = 0) -> Predictions:
        """Join the positions and outputs of all ranks."""
        of_ranks = self.backend.host.all_gather_objects(parts)
        found = list(itertools.chain(*of_ranks)) or [(torch.zeros(0).long(), torch.zeros(0, 4))]
        images, outputs = (torch.cat(column).numpy() for column in zip(*found, strict=True))
        order = images.argsort()
        references = len(self.folds.folds[0].references)
        labels = self.folds.labels
        return Predictions(labels, images[order], outputs[order], references, copies=copies)

    def _share(self, some: Encoded) -> Encoded:
        return some.only(some.positions % self.backend.world_size == self.backend.rank)

    def _targets(self, some: Encoded) -> Tensor:
        return torch.from_numpy(self.folds.labels.numbers)[some.positions]

    @property
    def _classes(self) -> int:
        return len(self.folds.labels.classes)

    @property
    def _values(self) -> Tensor | None:
        values = self.folds.labels.values
        return None if values is None else torch.from_numpy(values)
