"""Which labelled images a score learns from (references), and which it is asked about (queries).

1. If both splits have labels, the training split gives the references and the other the queries.
2. Otherwise the one labelled split is cross-validated, and each group stays within one fold.
"""

import dataclasses
import functools
import math
import sys
import warnings
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from simclr.data.collection import Collection, Splits, joined
from simclr.data.images.picture import Array
from simclr.data.labels.classes import tags_of
from simclr.data.manifest import TRAIN
from simclr.data.order import Stream, permute
from simclr.errors import UnclearLabels

FOLDS = 5
MAX_CROSS_VALIDATED = 50_000  # With more labels than this, one fold is queries enough.
NO_LABELS = (
    "A score needs labels of two classes, with more than one image or group in a class. Point "
    "data.root or data.val_root at class folders, or at a list with a label column."
)
ONE_GROUP = (
    "Most classes have all their images in one group, so nothing is left to learn them from. If "
    "that column holds no patients or the like, add data.group_column=none."
)


class Fold(NamedTuple):
    references: Array
    queries: Array


@dataclass(frozen=True)
class Labels:
    """What is known of some labelled images, which the folds refer to by position."""

    numbers: Array  # These are positions in `classes`.
    groups: Array
    classes: list[str]
    type: str = "classes"

    @classmethod
    def of(cls, images: Collection) -> "Labels":
        assert images.labels is not None
        numbers = images.labels.astype(np.int64)
        return cls(numbers, images.groups, images.classes, images.manifest.label_type)

    @functools.cached_property
    def values(self) -> Array | None:
        """A row for each of `classes`, with its number or with a 1 for each of its tags."""
        if self.type == "numbers":
            return np.array(self.classes, float)[:, None]
        if self.type == "tags":
            own = list(map(tags_of, self.classes))
            return np.array([[tag in each for tag in self.tags] for each in own], float)
        return None

    @functools.cached_property
    def tags(self) -> list[str]:
        return sorted(set(tags_of("|".join(self.classes))))

    def crossed(self, among: Array, seed: int) -> list[Fold]:
        """Folds with about equal shares of each class, or none if there are too few images."""
        from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold  # Slow to import.

        strata = self.numbers[among] * (self.type == "classes")
        distinct, groups = np.unique(self.groups[among], return_inverse=True)
        count = min(FOLDS, len(distinct), np.bincount(strata, minlength=1).max())
        if count < 2:
            return []
        # The splitters follow the order of the groups, so shuffling that makes the folds random.
        groups = permute(groups, len(distinct), seed, Stream.EVALUATION, FOLDS)
        order = np.argsort(groups, kind="stable")
        splitter = StratifiedGroupKFold if len(distinct) < len(among) else StratifiedKFold
        with warnings.catch_warnings(action="ignore"):  # A class may have fewer images than folds.
            found = list(splitter(count).split(order, strata[order], groups[order]))
        return [Fold(among[order[one]], among[order[other]]) for one, other in found if len(other)]

    def share(self, among: Array, fraction: float, seed: int, spare: int = 0) -> Array:
        """A seeded `fraction` of each class: at least one image, and never the last `spare`."""
        strata = self.numbers[among] * (self.type == "classes")
        shuffled = permute(np.arange(len(among)), len(among), seed, Stream.EVALUATION, spare)
        by_class = shuffled[np.argsort(strata[shuffled], kind="stable")]
        is_chosen = np.zeros(len(among), bool)
        for members in np.split(by_class, np.cumsum(np.bincount(strata))[:-1]):
            count = min(max(1, math.floor(fraction * len(members) + 0.5)), len(members) - spare)
            is_chosen[members[:count]] = True
        return np.asarray(among[is_chosen])


@dataclass(frozen=True)
class Folds:
    images: Collection
    labels: Labels
    folds: list[Fold]  # No image is a query twice.
    seed: int = 0

    @classmethod
    def of(
        cls,
        splits: Splits,
        seed: int,
        label_fraction: float = 1,
        most_references: int = sys.maxsize,
        most_queries: int = sys.maxsize,
        in_one_fold: bool = False,
    ) -> "Folds":
        """Raise UnclearLabels if these images allow no score. All commands make the same folds."""
        parts = [part for part in labelled_images(splits) if part]
        if not parts or len(parts[-1].classes) < 2:
            raise UnclearLabels(NO_LABELS)
        in_one_fold |= len(parts[0]) > MAX_CROSS_VALIDATED
        if len(parts) == 1 and not in_one_fold and len(parts[0]) > most_queries:
            parts = [parts[0].sample(most_queries, seed)]
        images = joined(parts).with_classes(parts[-1].classes)
        labels = Labels.of(images)
        numbers = np.arange(len(images))
        if len(parts) == 2:
            folds = [Fold(*np.split(numbers, [len(parts[0])]))]
        elif in_one_fold and images.manifest.groups is None:
            queries = labels.share(numbers, 1 / FOLDS, seed, spare=1)
            folds = [Fold(np.setdiff1d(numbers, queries), queries)]
        else:
            folds = labels.crossed(numbers, seed)[: 1 if in_one_fold else None]
        if not folds or not len(folds[0].queries):
            raise UnclearLabels(NO_LABELS)
        if len(parts) == 1 and images.manifest.groups is not None and labels.type == "classes":
            known = [np.isin(labels.numbers[asked], labels.numbers[own]) for own, asked in folds]
            if np.concatenate(known).mean() < 0.5:
                raise UnclearLabels(ONE_GROUP)
        folds = [
            Fold(
                at_most(labels.share(references, label_fraction, seed), most_references, seed),
                at_most(queries, most_queries, seed),
            )
            for references, queries in folds
        ]
        return cls(images, labels, folds, seed)

    @property
    def passes(self) -> list[Array]:
        """The images that need features, in one part for each pass over them."""
        return list(self.folds[0]) if len(self.folds) == 1 else [np.arange(len(self.images))]

    @functools.cached_property
    def held_out(self) -> list[Array]:
        """For each fold, those of its references on which a classifier's settings are chosen."""
        inner = (self.labels.crossed(fold.references, self.seed) for fold in self.folds)
        return [found[0].queries if found else np.zeros(0, np.int64) for found in inner]

    def within_references(self, most: int) -> "Folds | None":
        """Folds that can choose among models, since they have none of the queries."""
        if len(self.folds) > 1:
            return None
        folds = self.labels.crossed(at_most(self.folds[0].references, most, self.seed), self.seed)
        return dataclasses.replace(self, folds=folds) if folds else None

    def shared_groups(self) -> int:
        """How many groups lie on both sides of the user's own split."""
        references, queries = self.folds[0]
        return len(np.intersect1d(self.labels.groups[references], self.labels.groups[queries]))

    def trained_queries(self) -> int:
        """How many of the queries a run on these images trains on, without their labels."""
        manifest = self.images.manifest
        queries = np.concatenate([fold.queries for fold in self.folds])
        count = (manifest.splits[self.images.rows[queries]] == TRAIN).sum() + manifest.in_both_roots
        return min(int(count), len(queries))

    def describe(self) -> str:
        references, queries = self.folds[0]
        if len(self.folds) > 1:
            way = "" if self.images.manifest.groups is None else " by group"
            return f"{len(self.folds)}-fold cross-validation{way} on {len(self.images):,} images"
        return f"{len(queries):,} held-out images, learning from {len(references):,} labels"


def labelled_images(splits: Splits) -> tuple[Collection | None, Collection | None]:
    """The labelled images of both splits. The classes of the second start with the first's."""
    train = splits["train"].labelled()
    val = splits["val"].labelled() if "val" in splits else None
    if train is None or val is None:
        return train, val
    if len(np.unique(np.asarray(train.labels))) < 2 <= len(np.unique(np.asarray(val.labels))):
        return None, val  # Sound parts alone, as for finding defects, teach no classes.
    if set(val.classes) & set(train.classes) or val.manifest.label_type != "classes":
        return train, val.with_classes(list(dict.fromkeys(train.classes + val.classes)))
    if val.config.val_root:  # Beside labels that the user points to, folders are days or cameras.
        return None, val
    raise UnclearLabels(
        f"The splits have no class in common: one has {train.classes[0]}, and the other "
        f"{val.classes[0]}. Name the classes alike, or give the labelled images as data.val_root."
    )


def labelled_place(folds: Folds) -> str:
    """What to call the data that a score is measured on."""
    data = folds.images.config
    is_elsewhere = folds.images.manifest.root_numbers[folds.images.rows[-1]]
    return (data.val_root if is_elsewhere else data.root) or data.builtin


def at_most(numbers: Array, most: int, seed: int) -> Array:
    if len(numbers) <= most:
        return numbers
    return np.asarray(numbers[permute(np.arange(most), len(numbers), seed, Stream.EVALUATION)])
