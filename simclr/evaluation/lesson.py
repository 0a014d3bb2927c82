"""A collection's features, and which of its images teach a classifier with or without a label."""

import functools
from dataclasses import dataclass, replace

import numpy as np
import torch

from simclr.data.collection import Collection
from simclr.data.images.picture import Array
from simclr.evaluation import self_training
from simclr.evaluation.features import OnDisk
from simclr.evaluation.proposals import weighted_clusters
from simclr.evaluation.splits import Labels, at_most
from simclr.model.head import Head, logits

MAX_IMAGES = 20_000  # Of either kind. A linear classifier gains nothing from more.


@dataclass(frozen=True)
class Lesson:
    images: Collection  # These are the readable ones, with the classes that are taught.
    found: OnDisk
    labelled: Array  # This and the next two hold indices of images.
    unlabelled: Array
    tested: Array
    columns: tuple[int | None, ...] = (None,)  # This slice of a row is the features.

    @classmethod
    def of(cls, images: Collection, found: OnDisk, is_held_out: Array | None = None) -> "Lesson":
        """Images that are held out teach nothing. Those with a label test the classifier."""
        held = np.zeros(len(images), bool) if is_held_out is None else is_held_out
        held = held[found.positions]
        images = images.subset(found.positions)
        has_label = images.has_label
        tested = np.flatnonzero(has_label & held)
        # Of several copies only the first counts, or a score would ask about an image that taught.
        listed = np.append(tested, np.flatnonzero(has_label & ~held))
        firsts = listed[np.unique(found.checksums[listed], return_index=True)[1]]
        labelled = np.setdiff1d(firsts, tested)
        if images.labels is not None:
            by_class = [labelled[images.labels[labelled] == n] for n in range(len(images.classes))]
            most = MAX_IMAGES // len(by_class) if len(labelled) > MAX_IMAGES else MAX_IMAGES
            labelled = np.sort(np.concatenate([at_most(own, max(1, most), 0) for own in by_class]))
            taught = [name for name, own in zip(images.classes, by_class, strict=True) if len(own)]
            images = images.with_classes(list(dict.fromkeys(taught + images.classes)))
        is_known = np.isin(found.checksums, found.checksums[has_label | held])
        unlabelled = at_most(np.flatnonzero(~is_known), MAX_IMAGES, seed=0)
        return cls(images, found, labelled, np.sort(unlabelled), tested)

    @functools.cached_property
    def labels(self) -> Labels | None:
        """Of the images that teach, unless they have fewer than two classes."""
        if self.images.labels is None:
            return None
        labels = Labels.of(self.images.subset(self.labelled))
        taught = labels.classes[: labels.numbers.max(initial=0) + 1]
        return replace(labels, classes=taught) if taught[1:] else None

    def features(self, indices: Array) -> Array:
        return self.found.read(indices, slice(*self.columns))

    def scores_of(self, references: Array, queries: Array) -> Array:
        """Both are positions among the labelled images."""
        features = torch.from_numpy(self.features(self.labelled[queries]))
        return logits(self.head_of(references), features).numpy()

    def head_of(self, references: Array) -> Head:
        assert self.labels is not None
        return self_training.fit_head(
            self.features(self.labelled[references]),
            self.labels.numbers[references],
            len(self.labels.classes),
            self.features(self.unlabelled),
        )

    def fit(self, held_out: Array | None = None) -> tuple[Head, Array]:
        """Return a calibrated head, and each labelled image's logits from a fold without it."""
        assert self.labels is not None
        if held_out is None:
            held_out = self_training.held_out_scores(self.labels, self.scores_of)
        factor = self_training.calibration(held_out, self.labels.numbers)
        head = self.head_of(np.arange(len(self.labelled)))
        return {name: factor * tensor for name, tensor in head.items()}, factor * held_out

    def clusters(self, head: Head | None) -> list[Array]:
        """Of the unlabelled images. The first of each is worth labelling next."""
        rows = self.features(self.unlabelled)
        doubts = np.ones(len(rows))
        if head:
            probabilities = logits(head, torch.from_numpy(rows)).softmax(1).numpy()
            doubts = 1 - self_training.lead_over_runner_up(probabilities)
        return [self.unlabelled[members] for members in weighted_clusters(rows, doubts)]

    def familiarity(self) -> Head:
        sample = np.sort(at_most(np.append(self.labelled, self.unlabelled), MAX_IMAGES, seed=0))
        return self_training.fit_familiarity(
            self.features(sample), self.images.subset(sample).groups
        )
