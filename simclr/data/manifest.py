"""The manifest has a row for each image. Every image's split, label and group are decided here.

A source lists the images, with any words that mark their splits and labels. For files in folders,
labels/layout.py takes those words from the folders' names. `_splits` then has the rules.
"""

import dataclasses
import functools
import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import compress, repeat
from pathlib import Path
from typing import Any

import numpy as np
import torch

from simclr.config.compose import PYTHON
from simclr.config.schema import DataConfig
from simclr.data.images.picture import Array
from simclr.data.labels import layout
from simclr.data.labels.metadata import listing_of
from simclr.data.labels.names import IMAGE_EXTENSIONS
from simclr.data.sources import arrays, builtin, folder, parquet, python, shards, table, zipped
from simclr.data.sources.base import Files, Listing, Source
from simclr.errors import SettingsError, nearest

# A root is listed by the first of these that recognises it.
SOURCES: tuple[type[Source], ...] = (
    builtin.NoiseSource,
    python.PythonSource,
    folder.FolderSource,
    arrays.ArraySource,
    shards.ShardSource,
    table.TableSource,
    zipped.ZipSource,
    parquet.ParquetSource,
)
# Manifests store positions in these two.
ROOTS = ("root", "val_root")
SPLITS = ("train", "val", "test", "unmarked")
TRAIN, VAL, TEST, UNMARKED = range(len(SPLITS))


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
    groups: Array | None = None  # The images of a group share a number. -1 is none.
    # A row may be a part of its file. Without these two, each row is a whole file.
    boxes: Array | None = None  # (left, top, right, bottom)
    frames: Array | None = None
    # A run adds these two: (row, checksum) for some images, and the rows that have left the data.
    fingerprint: Array | None = None
    removed: set[int] = field(default_factory=set)

    def name(self, row: int) -> str:
        """What to call the image, relative to its root."""
        start = self.name_ends[row - 1] if row else 0
        return os.fsdecode(self.name_bytes[start : self.name_ends[row]].tobytes())

    def rows(self, every_split: bool = False) -> dict[str, Array]:
        """The rows that train, those that score ("val"), and with `every_split` all the "other"."""
        held_out = _held_out(self.splits, otherwise=TEST)
        chosen = {"train": self.splits == TRAIN, "val": self.splits == held_out}
        if every_split:
            chosen["other"] = ~(chosen["train"] | chosen["val"])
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
        return cls(**fields | {"removed": set(stored.get("removed", ()))})


def build_manifest(config: DataConfig) -> Manifest:
    listings = {"root": _scan(config, "root")}
    splits = _splits(listings["root"], config)
    if TRAIN not in splits:  # The user has pointed at held-out images alone, and so means those.
        listings["root"].notes.append("all count as train, though they are marked as held out")
        splits[:] = TRAIN
    if config.val_root is not None and listings["root"].kind != "noise":
        # It takes the place of any held-out split in data.root, and gives its own if it has one.
        others = _scan(config, "val_root")
        other_splits = _splits(others, config)
        is_scored = other_splits == _held_out(other_splits, otherwise=TRAIN)
        is_kept = splits != _held_out(splits, otherwise=-1)
        if not is_kept.all():
            listings["root"].notes.append("passed over val beside the splits")
        listings = {"root": _only(listings["root"], is_kept), "val_root": _only(others, is_scored)}
        splits = np.append(splits[is_kept], np.full(is_scored.sum(), VAL, np.uint8))
        _unlabel_overlap(listings, config)
    names = listings["root"].names
    listings["root"].notes += layout.held_out_note(list(compress(names, splits == TRAIN)))
    return join(listings, splits)


def _splits(listing: Listing, config: DataConfig) -> Array:
    """Each image's split, as a position in SPLITS."""

    @functools.cache
    def number(mark: str) -> int:
        return SPLITS.index(layout.split_of_path(mark) or "unmarked")

    # 1. An image is in the split that its folder, column or array names. Without any, all train.
    splits = np.full(len(listing.names), TRAIN, np.uint8)
    if listing.splits:
        splits[:] = list(map(number, listing.splits))
    # 2. A container such as test-000.tar holds its images out, whatever else marks them.
    if listing.locators is not None and config.folders != "nothing":
        of_container = np.array(list(map(number, listing.containers)))[listing.locators[:, 0]]
        is_held_out = np.isin(of_container, (VAL, TEST))
        splits[is_held_out] = of_container[is_held_out]
    # 3. If none is marked for training, the unmarked ones train.
    if TRAIN not in splits:
        splits[splits == UNMARKED] = TRAIN
    return splits


def _held_out(splits: Array, otherwise: int) -> int:
    """A validation split is preferred to a test split."""
    return next((split for split in (VAL, TEST) if split in splits), otherwise)


def join(listings: dict[str, Listing], splits: Array) -> Manifest:
    counts = [len(listing.names) for listing in listings.values()]

    def texts(column: str) -> Iterator[str]:
        for listing, count in zip(listings.values(), counts, strict=True):
            yield from getattr(listing, column) or repeat("", count)

    classes, labels = _numbered(list(texts("labels")))
    for split in range(len(SPLITS)):
        if len(np.setdiff1d(labels[splits == split], [-1])) < 2:  # One class tells nothing apart.
            labels[splits == split] = -1
    has_groups = any(listing.groups for listing in listings.values())
    locators = None
    if any(listing.containers for listing in listings.values()):
        parts = [
            np.zeros((count, 4), np.int64) if listing.locators is None else listing.locators
            for listing, count in zip(listings.values(), counts, strict=True)
        ]
        locators = np.concatenate(parts)
    name_bytes = bytearray()
    name_ends = np.empty(len(splits), np.int64)
    for row, name in enumerate(texts("names")):
        name_bytes += os.fsencode(name)
        name_ends[row] = len(name_bytes)
    kept = ("kind", "containers", "details", "notes")
    return Manifest(
        {key: {name: getattr(listings[key], name) for name in kept} for key in listings},
        classes,
        np.frombuffer(name_bytes, np.uint8),
        name_ends,
        np.repeat(np.arange(len(counts), dtype=np.uint8), counts),
        splits,
        labels,
        locators,
        _numbered(list(texts("groups")))[1] if has_groups else None,
    )


def _numbered(texts: list[str]) -> tuple[list[str], Array]:
    """The distinct texts in order, and each text's position among them. "" gets -1."""
    spelt = {text: unicodedata.normalize("NFC", text) for text in set(texts) - {""}}
    distinct = sorted(set(spelt.values()))
    position = {text: number for number, text in enumerate(distinct)}
    numbers = {text: position[spelt[text]] for text in spelt} | {"": -1}
    return distinct, np.fromiter(map(numbers.__getitem__, texts), np.int32)


def _only(listing: Listing, is_kept: Array) -> Listing:
    kept: dict[str, Any] = {
        column: list(compress(getattr(listing, column) or [], is_kept))
        for column in ("names", "labels", "groups")
    }
    locators = None if listing.locators is None else listing.locators[is_kept]
    return dataclasses.replace(listing, **kept, locators=locators)


def _unlabel_overlap(listings: dict[str, Listing], config: DataConfig) -> None:
    """data.val_root may lie inside data.root, and an image must not be its own reference."""
    if any(listing.kind != "files" for listing in listings.values()):
        return

    def paths(key: str) -> Iterator[str]:
        root = path_of(config, key).resolve()
        place = root if root.is_dir() else root.parent
        return (os.path.normpath(os.path.join(place, name)) for name in listings[key].names)

    own = listings["root"]
    scored = set(paths("val_root"))
    shared = [row for row, path in enumerate(paths("root")) if path in scored]
    if shared:
        own.notes.append(f"{len(shared):,} of them are in data.val_root too, and are no references")
    if own.labels:
        for row in shared:
            own.labels[row] = ""


def _scan(config: DataConfig, key: str) -> Listing:
    root = path_of(config, key)
    source = next((source for source in SOURCES if source.recognises(root)), None)
    if source is None:
        extensions = ", ".join(each for source in SOURCES for each in source.extensions)
        raise SettingsError(f"data.{key}={root} must be a folder, or a file with {extensions}.")
    found = source.scan(root, config)
    listing = listing_of(found, config) if isinstance(found, Files) else found
    if not listing.names:
        raise SettingsError(
            f"There are no images in {'; '.join([str(root), *listing.notes])}. Point data.{key} "
            f"at {', '.join(IMAGE_EXTENSIONS)} files, or check that the disk is mounted."
        )
    return listing


def path_of(config: DataConfig, key: str) -> Path:
    """Where data.root or data.val_root is now."""
    root = Path(getattr(config, key) or builtin.builtin_path(config.builtin))
    is_no_path = builtin.is_synthetic(str(root)) or str(root).startswith(PYTHON)
    if root.exists() or is_no_path or shards.is_pattern(root):
        return root
    if root.is_symlink():
        target = os.readlink(root)
        raise SettingsError(f"data.{key}={root} links to {target}, which does not exist.")
    parent = next(each for each in root.absolute().parents if each.exists())
    missing = root.absolute().relative_to(parent).parts[0]
    can_list = os.access(parent, os.R_OK) and parent.is_dir()
    hint = nearest(missing, os.listdir(parent)) if can_list else ""
    raise SettingsError(f"data.{key}={root} does not exist: {parent} has no {missing}.{hint}")
