"""Which labelled images a score learns from, and which it is asked about. All of it is seeded."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from simclr.data.collection import Collection, Splits
from simclr.data.order import Stream, permute
from simclr.errors import SettingsError

HELD_OUT_SHARE = 0.2
FOLDS = 5
NO_LABELS = (
    "A score needs labels, and more than one image a class. Point data.root or data.val_root at "
    "class folders, or at a list with a label column."
)


@dataclass(frozen=True)
class Folds:
    """Labelled images, numbered through all parts in turn. No image is a query twice."""

    parts: list[Collection]
    folds: list[tuple[Tensor, Tensor]]  # These are the numbers of references and of queries.

    @classmethod
    def of_split(cls, references: Collection, queries: Collection) -> "Folds":
        numbers = torch.arange(len(references) + len(queries))
        return cls(
            [references, queries], [(numbers[: len(references)], numbers[len(references) :])]
        )

    @classmethod
    def crossed(cls, parts: list[Collection], seed: int, label_fraction: float = 1) -> "Folds":
        """Cross-validation, in which each class is spread evenly over the folds."""
        labels = cls(parts, []).labels.numpy()
        fold_of = np.empty(len(labels), np.int64)
        fold_of[_shuffled_by_class(labels, seed, FOLDS)] = np.arange(len(labels)) % FOLDS
        folds = []
        for fold in np.unique(fold_of):
            others = np.flatnonzero((fold_of != fold) & (labels >= 0))
            references = others[_share_of_each_class(labels[others], label_fraction, seed, spare=0)]
            folds.append((torch.tensor(references), torch.tensor(np.flatnonzero(fold_of == fold))))
        return cls(parts, folds)

    @property
    def labels(self) -> Tensor:
        return torch.cat([part.labels_at(torch.arange(len(part))) for part in self.parts])

    @property
    def classes(self) -> int:
        return len(self.parts[0].classes)

    def describe(self) -> str:
        references, queries = self.folds[0]
        if len(self.folds) == 1:
            return f"{len(queries):,} validation images, learning from {len(references):,} labels"
        images = sum(map(len, self.parts))
        return f"{len(self.folds)}-fold cross-validation on {images:,} labelled images"


def labelled_images(splits: Splits) -> tuple[Collection | None, Collection | None]:
    """The labelled images of the training and of the validation split, with the same classes."""
    train = splits["train"].labelled()
    val = splits["val"].labelled() if "val" in splits else None
    if train is None or val is None:
        return train, val
    if set(val.classes) & set(train.classes):
        return train, val.with_classes(train.classes)
    # Beside labels that the user has pointed to, data.root's folders are days or cameras.
    return (None, val) if val.config.val_root else (train, None)


def labelled_place(splits: Splits) -> str:
    """What to call the data that a score is measured on."""
    data = splits["train"].config
    if data.val_root and labelled_images(splits)[1] is not None:
        return data.val_root
    return data.root or data.builtin


def labelled_splits(splits: Splits, seed: int) -> tuple[Collection, Collection] | None:
    """References and queries. If only one split has labels, a fifth of each class is held out."""
    train, val = labelled_images(splits)
    if train and val:
        return train, val
    labelled = train or val
    if labelled is None:
        return None
    assert labelled.labels is not None
    held_out = _share_of_each_class(labelled.labels, HELD_OUT_SHARE, seed, spare=1)
    if not held_out.any():  # Every class has only one image.
        return None
    kept = np.flatnonzero(~held_out)
    left_out = np.flatnonzero(held_out)
    return labelled.subset(kept), labelled.subset(left_out)


def required_splits(splits: Splits, seed: int) -> tuple[Collection, Collection]:
    if (found := labelled_splits(splits, seed)) is None:
        raise SettingsError(NO_LABELS)
    return found


def with_fewer_labels(images: Collection, fraction: float, seed: int) -> Collection:
    """Keep `fraction` of each class, and at least one image of each."""
    assert images.labels is not None
    chosen = _share_of_each_class(images.labels, fraction, seed, spare=0)
    return images.subset(np.flatnonzero(chosen))


def at_most(images: Collection, most: int, seed: int) -> Collection:
    """A sample only if there are too many, so that all commands make the same folds of a few."""
    return images if len(images) <= most else images.sample(most, seed)


def _shuffled_by_class(labels: NDArray[np.integer], seed: int, purpose: int) -> NDArray[np.int64]:
    shuffled = permute(np.arange(len(labels)), len(labels), seed, Stream.EVALUATION, purpose)
    return shuffled[np.argsort(labels[shuffled], kind="stable")]


def _share_of_each_class(
    labels: NDArray[np.integer], share: float, seed: int, spare: int
) -> NDArray[np.bool_]:
    by_class = _shuffled_by_class(labels, seed, spare)
    chosen = np.zeros(len(labels), bool)
    for members in np.split(by_class, np.cumsum(np.bincount(labels))[:-1]):
        count = min(max(1, math.floor(share * len(members) + 0.5)), len(members) - spare)
        chosen[members[:count]] = True
    return chosen
