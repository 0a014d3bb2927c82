"""Some rows of a manifest, opened for reading from a disk that may fail."""

import dataclasses
import functools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from simclr import log
from simclr.config.schema import DataConfig
from simclr.data.images.decode import Stored, opened
from simclr.data.images.parts import in_parts
from simclr.data.images.picture import Array, Picture, UnreadableImage, decoding
from simclr.data.labels.classes import tags_of
from simclr.data.manifest import MASK, ROOTS, SPLITS, Manifest
from simclr.data.order import Stream, permute
from simclr.data.roots import open_source, path_of
from simclr.data.sources.base import Source
from simclr.data.sources.builtin import DESCRIPTIONS
from simclr.data.tiles import shifted, side_of_tiles
from simclr.data.workers import read_ahead
from simclr.distributed.launch.watchdog import heartbeat
from simclr.errors import SettingsError

T = TypeVar("T")
Failure = tuple[str, str]  # These are an image's name, and the reason.

CHUNK = 32
RETRY_SECONDS = (0.02, 0.2)


@dataclass(frozen=True)
class Collection:
    """Usually a split, or a part of one. An image's index is its position in `rows`."""

    manifest: Manifest
    config: DataConfig
    sources: list[Source]  # There is one for each of the manifest's roots.
    rows: Array
    labels: Array | None  # These are positions in `classes`, or -1.
    classes: list[str]

    def __len__(self) -> int:
        return len(self.rows)

    def name(self, index: int) -> str:
        """A tile's name ends in its box, as in scene.tif#0,0,256,256, and then in any frame."""
        return self.manifest.name(self.rows[index]) + self._fragment(index)

    def _fragment(self, index: int) -> str:
        if (part := self.manifest.part(self.rows[index])) is None:
            return ""
        box, frame = part
        return f"#{','.join(map(str, box))}" + f"#{frame}" * (frame >= 0)

    @property
    def source(self) -> Source:
        """That of the first image. A split has only one."""
        return self.sources[int(self.manifest.root_numbers[self.rows[0]])]

    def path(self, index: int) -> str:
        """That of the image's file, relative to data.root even if it is in data.val_root."""
        row = self.rows[index]
        way = self._way_to_val_root if self.manifest.root_numbers[row] else ""
        return os.path.join(way, self.manifest.name(row))

    def title(self, index: int) -> str:
        """As `name`, with that path. Where names recur in several shards, it has its shard too."""
        row = self.rows[index]
        shard = ""
        if self._has_twins and self.manifest.locators is not None:
            containers = self.sources[self.manifest.root_numbers[row]].containers or [""]
            shard = containers[self.manifest.locators[row, 0]]
        return os.path.join(shard, self.path(index)) + self._fragment(index)

    @functools.cached_property
    def _has_twins(self) -> bool:
        if all(source.kind != "shards" for source in self.sources):
            return False
        return len({(self.path(n), self._fragment(n)) for n in range(len(self))}) < len(self)

    def places(self) -> Array | None:
        """Each image's left, top, right, bottom and frame, if any image is a part of a file."""
        manifest = self.manifest
        if manifest.boxes is None or manifest.frames is None:
            return None
        places = np.column_stack([manifest.boxes[self.rows], manifest.frames[self.rows].clip(0)])
        whole = np.flatnonzero(places[:, 2] == 0)
        for position, size in self.read_each(lambda picture: picture.size, whole)[0].items():
            places[whole[position], 2:4] = size
        return places

    @functools.cached_property
    def _way_to_val_root(self) -> str:
        root = self.sources[0].folder if self.config.root else Path()
        other = self.sources[1].folder
        return "" if other.samefile(root) else os.path.relpath(other, root)

    @property
    def has_label(self) -> Array:
        return np.zeros(len(self), bool) if self.labels is None else self.labels >= 0

    @property
    def groups(self) -> Array:
        """An image without a group has a number of its own."""
        own = len(self.manifest.group_names) + np.arange(len(self))
        if self.manifest.groups is None:
            return own
        given = self.manifest.groups[self.rows]
        return np.where(given >= 0, given, own)

    def subset(self, indices: Array) -> "Collection":
        labels = None if self.labels is None else self.labels[indices]
        return dataclasses.replace(self, rows=self.rows[indices], labels=labels)

    def sample(self, most: int, seed: int) -> "Collection":
        first = np.arange(min(len(self), most))
        return self.subset(permute(first, len(self), seed, Stream.EVALUATION))

    def labelled(self) -> "Collection | None":
        return None if self.labels is None else self.subset(np.flatnonzero(self.has_label))

    def with_classes(self, classes: list[str]) -> "Collection":
        """Match the labels to these classes by name. One without a match becomes -1."""
        assert self.labels is not None
        labels = renumbered(self.labels, self.classes, classes)
        return dataclasses.replace(self, labels=labels, classes=classes)

    def require_classes(self, purpose: str) -> None:
        if self.manifest.label_type != "classes":
            raise SettingsError(
                f"{purpose} needs one class for each image, and these labels are "
                f"{self.manifest.label_type}. data.label_type=classes takes each value for a class."
            )

    def stored(self, index: int) -> Stored:
        row = self.rows[index]
        if row in self.manifest.removed:
            raise UnreadableImage("it was removed from the data after this run began")
        locators = self.manifest.locators
        name = self.manifest.name(row)
        locator = [] if locators is None else locators[row].tolist()
        return self.sources[int(self.manifest.root_numbers[row])].read(name, locator)

    @contextmanager
    def _opened(self, index: int, shift: float) -> Iterator[Picture]:
        row = self.rows[index]
        if (part := self.manifest.part(row)) is None:
            with opened(self.stored(index), self.config) as picture:
                yield picture
            return
        box, frame = part
        root = self.manifest.roots[ROOTS[self.manifest.root_numbers[row]]]
        scale = (box.right - box.left) / side_of_tiles(self.config) if self.config.pixel_size else 1
        with in_parts(self.stored(index), self.config) as parts:
            moved = shifted(box, shift * root["details"]["may_shift"], parts.layout.size)
            try:
                with decoding():
                    picture = parts.read(moved, frame, scale)
            except UnreadableImage:  # Only the neighbour may be damaged.
                picture = parts.read(box, frame, scale)
        yield picture

    def read(
        self, index: int, use: Callable[[Picture], T], retry: bool = True, shift: float = 0
    ) -> T:
        """Return `use(picture)`, or raise UnreadableImage. For `shift`, see `tiles.shifted`."""
        pauses = list(RETRY_SECONDS) if retry else []
        while True:
            try:
                with self._opened(index, shift) as picture:
                    return use(picture)
            except (OSError, UnreadableImage) as error:
                cause = error if isinstance(error, OSError) else error.__cause__
                # Only an operating-system error may be temporary, so a decoder's is not retried.
                if not (pauses and getattr(cause, "errno", None)):
                    raise UnreadableImage(getattr(cause, "strerror", None) or str(error)) from None
            time.sleep(pauses.pop(0))

    def read_each(
        self, use: Callable[[Picture], T], indices: Iterable[int]
    ) -> tuple[dict[int, T], list[Failure]]:
        """Return the results by position in `indices`, and the images that could not be read."""
        results = {}
        failures = []
        for position, index in enumerate(indices):
            try:
                results[position] = self.read(index, use)
            except UnreadableImage as error:
                failures.append((self.name(index), str(error)))
        return results, failures

    def read_in_workers(
        self, use: Callable[[Picture], T], workers: int
    ) -> Iterator[tuple[dict[int, T], list[Failure]]]:
        """Yield all images' results by index, with the failures, a few images at a time."""
        starts = range(0, len(self), CHUNK)
        tasks = (range(start, min(start + CHUNK, len(self))) for start in starts)
        read = functools.partial(self.read_each, use)
        with closing(read_ahead(read, tasks, workers, 2 * workers)) as chunks:
            for start, (results, failures) in zip(starts, chunks, strict=True):
                heartbeat()
                yield {start + position: each for position, each in results.items()}, failures

    def read_all(self, use: Callable[[Picture], T]) -> list[T]:
        """The results of the readable images, for a small sample that rank 0 measures alone."""
        results: list[T] = []
        for index in range(len(self)):
            heartbeat()
            results += self.read_each(use, [index])[0].values()
        return results


Splits = dict[str, Collection]  # It has "train", and perhaps "val", "test" and "other".


def open_splits(manifest: Manifest, config: DataConfig, every_split: bool = False) -> Splits:
    sources = [open_source(path_of(config, key), root) for key, root in manifest.roots.items()]
    splits = {}
    for split, rows in manifest.rows(every_split).items():
        labels = manifest.labels[rows]
        classes = [manifest.classes[number] for number in np.setdiff1d(labels, [-1])]
        own = renumbered(labels, manifest.classes, classes) if classes else None
        splits[split] = Collection(manifest, config, sources, rows, own, classes)
    return splits


def joined(parts: Iterable[Collection]) -> Collection:
    """One after the other, with all classes of their manifest."""
    first, *others = parts
    rows = np.concatenate([part.rows for part in (first, *others)])
    labels = first.manifest.labels[rows]
    found = labels if (labels >= 0).any() else None
    return dataclasses.replace(first, rows=rows, labels=found, classes=first.manifest.classes)


def renumbered(labels: Array, classes: list[str], new_classes: list[str]) -> Array:
    number = {name: position for position, name in enumerate(new_classes)}
    return np.array([*(number.get(name, -1) for name in classes), -1], np.int32).take(labels)


def describe_splits(splits: Splits, label: str = "images", purpose: str = "train") -> None:
    for line in split_lines(splits, purpose):
        log.row(label, line)


def split_lines(splits: Splits, purpose: str = "train") -> list[str]:
    """A line for each split: what was found, and what was concluded from it.

    A command that learns nothing from the split "train" gives it another name, as `purpose`.
    """
    manifest = splits["train"].manifest
    notes = {key: list(root["notes"]) for key, root in manifest.roots.items()}
    is_left = np.ones(len(manifest.splits), bool)
    for images in splits.values():
        is_left[images.rows] = False
    for number, name in enumerate(SPLITS):
        if len(left := np.flatnonzero(is_left & (manifest.splits == number))):
            kind = "masks" if number == MASK else f"{name} images"
            example = manifest.name(left[0])
            notes["root"].append(f"passed over {len(left):,} {kind}, such as {example}")
    lines = []
    for split, images in splits.items():
        key = ROOTS[manifest.root_numbers[images.rows[0]]]
        place = getattr(images.config, key) or DESCRIPTIONS[images.config.builtin]
        name = purpose if split == "train" else split
        found = f"{len(images):,} {name} ({_describe_labels(images)}) in {place}"
        said = notes.pop(key, [])
        if images.labels is not None and (unlabelled := (images.labels < 0).sum()):
            said.insert(0, f"{unlabelled:,} have no label")
        if manifest.groups is not None:
            said.insert(0, f"{len(np.setdiff1d(manifest.groups[images.rows], [-1])):,} groups")
        lines.append("; ".join([found, *said]))
    return lines


def _describe_labels(images: Collection) -> str:
    if not images.classes:
        return "no labels"
    if images.manifest.label_type == "tags":
        return f"{len(set(tags_of('|'.join(images.classes)))):,} tags"
    if images.manifest.label_type == "classes":
        return f"{len(images.classes):,} classes"
    return "numbers"
