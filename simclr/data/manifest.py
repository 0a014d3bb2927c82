"""The manifest has a row for each image. Every image's split, label and group are decided here.

A source lists the images, with any words that mark their splits and labels. For files in folders,
labels/layout.py takes those words from the folders' names. `_splits` then has the rules.
"""

import dataclasses
import functools
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import Any

import numpy as np
import torch

from simclr.config.schema import DataConfig
from simclr.data.images.picture import Array, Box
from simclr.data.labels import layout
from simclr.data.labels.classes import numbered, numbered_labels, spellings
from simclr.data.labels.names import UNLABELLED, without_spelling
from simclr.data.roots import path_of, scan
from simclr.data.sources.base import Listing
from simclr.data.tiles import WHOLE_FILE
from simclr.errors import UnclearLabels

# Manifests store positions in these two.
ROOTS = ("root", "val_root")
SPLITS = ("train", "val", "test", "other", "mask")  # The last two neither train nor score.
TRAIN, VAL, TEST, OTHER, MASK = range(len(SPLITS))


@dataclass(frozen=True)
class Manifest:
    """Its columns are arrays, since a forked worker would slowly copy a list of objects.

    It holds no absolute root, so it stays true when the images move.
    """

    roots: dict[str, dict[str, Any]]  # Each has its listing's kind, containers, details and notes.
    classes: list[str]
    name_bytes: Array
    name_ends: Array
    root_numbers: Array
    splits: Array
    labels: Array  # These are positions in `classes`, or -1.
    locators: Array | None
    label_type: str = "classes"  # With "tags" or "numbers", `classes` holds their distinct values.
    groups: Array | None = None  # These are positions in `group_names`, or -1.
    group_names: list[str] = field(default_factory=list)
    in_both_roots: int = 0  # So many of the images in data.val_root are training images too.
    # A row may be a part of its file. Without these two, each row is a whole file.
    boxes: Array | None = None  # Left, top, right and bottom are all 0 for a whole file.
    frames: Array | None = None  # It is -1 outside a stack.
    # A run adds these two: (row, checksum) for some images, and the rows that have left the data.
    fingerprint: Array | None = None
    removed: set[int] = field(default_factory=set)

    def name(self, row: int) -> str:
        """What to call the image, relative to its root."""
        start = self.name_ends[row - 1] if row else 0
        return os.fsdecode(self.name_bytes[start : self.name_ends[row]].tobytes())

    def part(self, row: int) -> tuple[Box, int] | None:
        if self.boxes is None or self.frames is None or not self.boxes[row, 2]:
            return None
        return Box(*self.boxes[row].tolist()), int(self.frames[row])

    def label(self, row: int) -> str:
        return self.classes[self.labels[row]] if self.labels[row] >= 0 else ""

    def group(self, row: int) -> str:
        number = -1 if self.groups is None else self.groups[row]
        return self.group_names[number] if number >= 0 else ""

    def rows(self, every_split: bool = False) -> dict[str, Array]:
        """The rows that train and that score ("val"). `every_split` adds "test" and "other"."""
        scored = _scored_split(self.splits, self.labels >= 0)
        chosen = {"train": self.splits == TRAIN, "val": self.splits == scored}
        if every_split:
            chosen["test"] = np.isin(self.splits, (VAL, TEST)) & ~chosen["val"]
            chosen["other"] = self.splits == OTHER
        return {split: np.flatnonzero(mask) for split, mask in chosen.items() if mask.any()}

    def as_stored(self) -> dict[str, Any]:
        """Plain data with tensors, which can be saved, and sent to other ranks."""
        return {
            name: torch.from_numpy(value) if isinstance(value, np.ndarray) else value
            for name, value in (vars(self) | {"removed": sorted(self.removed)}).items()
        }

    @classmethod
    def of_stored(cls, stored: dict[str, Any]) -> "Manifest":
        fields: dict[str, Any] = {
            name: value.numpy() if isinstance(value, torch.Tensor) else value
            for name, value in stored.items()
            if name != "format"
        }
        fields["removed"] = set(stored.get("removed", ()))
        return cls(**fields)


def build_manifest(config: DataConfig) -> Manifest:
    own = scan(path_of(config, "root"), config, "root")
    splits = _splits(own, config)
    if TRAIN not in splits:  # The user has pointed at held-out images alone, and so means those.
        own.notes.append(f"it has no training split, so its {SPLITS[splits.min()]} images train")
        splits[splits == splits.min()] = TRAIN
    if config.val_root is None or own.kind == "noise":
        return join({"root": own}, splits, config)

    # data.val_root gives its own held-out split if it has one, and otherwise all its images.
    others = scan(path_of(config, "val_root"), config, "val_root")
    other_splits = _splits(others, config)
    has_label = np.array(others.labels or [""] * len(other_splits), bool)
    scored = _scored_split(other_splits, has_label) if {VAL, TEST} & {*other_splits} else TRAIN
    rows = np.flatnonzero(other_splits == scored).tolist()
    if left := len(other_splits) - len(rows):
        others.notes.append(
            f"passed over {left:,} images that are not in its {SPLITS[scored]} split"
        )
    others = others.only(rows)
    # A file that lies in both roots is scored, so no score may learn from its label.
    is_shared = _is_in_both(own, others, config)
    in_both = np.flatnonzero(is_shared & (splits == TRAIN))
    if len(in_both):
        own.notes.append(f"{len(in_both):,} are in data.val_root too, so no score learns from them")
    for labels in filter(None, (own.labels, own.possible_labels)):
        for row in in_both:
            labels[row] = ""
    splits[splits == VAL] = TEST
    kept = np.flatnonzero(~is_shared | (splits == TRAIN))
    splits = np.append(splits[kept], np.full(len(rows), VAL, np.uint8))
    manifest = join({"root": own.only(kept.tolist()), "val_root": others}, splits, config)
    return dataclasses.replace(manifest, in_both_roots=len(in_both))


def _splits(listing: Listing, config: DataConfig) -> Array:
    """Each image's split, as a position in SPLITS."""

    @functools.cache
    def number(mark: str) -> int:
        if not mark or UNLABELLED.search(mark):
            return TRAIN
        return SPLITS.index(layout.split_of_path(mark) or ("mask" if mark == "mask" else "other"))

    # 1. An image is in the split that its folder, column or array names. Without any, it trains.
    marks = listing.splits or [""] * len(listing.names)
    # 2. A container such as test-000.tar holds its images out, whatever else marks them.
    is_listed = "root" in listing.details  # A list that names such images has the last word.
    if listing.locators is not None and config.folders != "nothing" and not is_listed:
        of_container = list(map(layout.split_of_path, listing.containers))
        named = map(of_container.__getitem__, listing.locators[:, 0].tolist())
        marks = [
            n if n in layout.HELD_OUT else own or n for own, n in zip(marks, named, strict=True)
        ]
    # 3. A path such as test/1.jpg holds its image out, unless something else marks that.
    if config.folders == "auto" and config.split_column != "none" and not all(marks):
        by_path = layout.held_out_by_path(listing.names)
        marks = [own or named for own, named in zip(marks, by_path, strict=True)]
    splits = np.fromiter(map(number, marks), np.uint8)
    # 4. If none is marked for training, the images beside the held-out splits train.
    if TRAIN not in splits:
        splits[splits == OTHER] = TRAIN
    return splits


def _scored_split(splits: Array, has_label: Array) -> int:
    """A split with labels is preferred to one without, and then validation to test."""
    among = (splits[has_label], splits)
    return next((split for some in among for split in (VAL, TEST) if split in some), VAL)


def join(listings: dict[str, Listing], splits: Array, config: DataConfig) -> Manifest:
    counts = [len(listing.names) for listing in listings.values()]

    def texts(column: str) -> list[str]:
        own = (getattr(listing, column) for listing in listings.values())
        return list(chain(*(each or repeat("", n) for each, n in zip(own, counts, strict=True))))

    def arrays(column: str, blank: list[int]) -> Array | None:
        own = [getattr(listing, column) for listing in listings.values()]
        if all(each is None for each in own):
            return None
        pairs = zip(own, counts, strict=True)
        return np.concatenate([np.tile(blank, (n, 1)) if a is None else a for a, n in pairs])

    labels = texts("labels")
    if any(labels) and any(listing.possible_labels for listing in listings.values()):
        known = set(map(without_spelling, set(labels)))
        possible = texts("possible_labels")
        fitting = {each for each in set(possible) if without_spelling(each) in known}
        pairs = zip(labels, possible, strict=True)
        labels = [own or (each if each in fitting else "") for own, each in pairs]
    label_type, classes, numbers = numbered_labels(labels, splits, config.label_type)
    groups = texts("groups")
    group_names, group_numbers = numbered(groups, spellings(Counter(filter(None, groups))))
    if config.group_column not in (None, "none") and not group_names:
        raise UnclearLabels(
            f"data.group_column={config.group_column} gives no groups here. Add that column to "
            "the manifest.csv that `simclr inspect` writes, and name it as data.root."
        )
    name_bytes = bytearray()
    name_ends = np.empty(len(splits), np.int64)
    for row, name in enumerate(texts("names")):
        name_bytes += os.fsencode(name)
        name_ends[row] = len(name_bytes)
    places = arrays("places", WHOLE_FILE)
    kept = ("kind", "containers", "details", "notes")
    return Manifest(
        {key: {name: getattr(listings[key], name) for name in kept} for key in listings},
        classes,
        np.frombuffer(name_bytes, np.uint8),
        name_ends,
        np.repeat(np.arange(len(counts), dtype=np.uint8), counts),
        splits,
        numbers,
        arrays("locators", [0] * 4),
        label_type,
        # Where all files have one id, as after some anonymisers, it tells nothing.
        groups=group_numbers if group_names[1:] else None,
        group_names=group_names if group_names[1:] else [],
        boxes=None if places is None else places[:, :4].copy(),
        frames=None if places is None else places[:, 4].copy(),
    )


def _is_in_both(own: Listing, others: Listing, config: DataConfig) -> Array:
    """For each image of data.root, whether data.val_root has the same part of the same path."""
    if not own.kind == others.kind == "files":
        return np.zeros(len(own.names), bool)

    def paths(key: str, listing: Listing) -> Iterator[tuple[Any, ...]]:
        root = path_of(config, key).resolve()
        folder = root if root.is_dir() else root.parent
        for row, name in enumerate(listing.names):
            place = WHOLE_FILE if listing.places is None else listing.places[row].tolist()
            yield os.path.normpath(os.path.join(folder, name)), *place

    return np.fromiter(map(set(paths("val_root", others)).__contains__, paths("root", own)), bool)
