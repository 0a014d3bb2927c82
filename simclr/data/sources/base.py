"""A source lists the images under a root, and reads them. The manifest decides all else."""

import os
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from simclr.config.schema import DataConfig
from simclr.data.images.decode import Stored
from simclr.data.images.picture import Array
from simclr.data.labels.names import is_image

Tree = dict[str, list[str]]  # These are the images in each folder, which is "" or ends in a slash.


class Mark(NamedTuple):
    """What one line of a table says of a part of a file."""

    line: int
    place: list[float]  # These are the left, top, right, bottom and frame. Any may be NaN.
    label: str
    split: str
    group: str


@dataclass
class Listing:
    """What the data says of its images, with an entry for each. An empty text says nothing."""

    names: list[str]
    labels: list[str] | None = None
    splits: list[str] | None = None  # These are words such as train, Valid, x_test or mask.
    notes: list[str] = field(default_factory=list)  # They go into the start-up line.
    kind: str = "files"  # This names the source that reads the images.
    # A container is a shard, an array or the like. Its number here changes with its content.
    containers: dict[str, int] = field(default_factory=dict)
    # Each image has four integers: its container's position, and three for the source's own use.
    locators: Array | None = None
    details: dict[str, Any] = field(default_factory=dict)  # The source needs these to read.
    groups: list[str] | None = None
    possible_labels: list[str] | None = None  # Each counts only if another split has that class.
    marks: dict[str, list[Mark]] = field(default_factory=dict)  # These are by the file's name.
    places: Array | None = None  # Each image has a box and a frame, which the manifest explains.

    def only(self, rows: list[int]) -> "Listing":
        columns: dict[str, Any] = {
            name: [column[row] for row in rows]
            for name in ("names", "labels", "splits", "groups", "possible_labels")
            if (column := getattr(self, name))
        }
        for name in ("locators", "places"):
            if (array := getattr(self, name)) is not None:
                columns[name] = array[rows]
        return replace(self, **columns)


@dataclass
class Files:
    """Files in folders, by their paths below the root. What the folders mean is still open."""

    read: Callable[[str], bytes]
    kind: str = "files"
    images: Tree = field(default_factory=lambda: defaultdict(list))
    others: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # by extension

    def add(self, folder: str, name: str) -> None:
        if is_image(name):
            self.images[folder].append(name)
        else:
            self.others[os.path.splitext(name)[1].lower()].append(folder + name)

    def notes(self) -> list[str]:
        counts = {kind or "without extension": len(paths) for kind, paths in self.others.items()}
        return passed_over(counts)


class Source(ABC):
    """A kind of data that `data.root` can name. Add each new subclass to `roots.SOURCES`."""

    kind: ClassVar[str]
    extensions: ClassVar[tuple[str, ...]] = ()
    is_in_memory = False

    def __init__(self, root: Path, containers: list[str], details: dict[str, Any]) -> None:
        """Every rank opens the source, with what this job's listing or an earlier one has found."""
        self.root = root
        self.folder = root if root.is_dir() else root.parent
        self.containers = containers
        self.details = details

    @classmethod
    def recognises(cls, root: Path) -> bool:
        return root.suffix.lower() in cls.extensions

    @classmethod
    @abstractmethod
    def scan(cls, root: Path, config: DataConfig) -> Listing | Files:
        """List the images. Only rank 0 does this."""

    @abstractmethod
    def read(self, name: str, locator: list[int]) -> Stored: ...


def passed_over(counts: Mapping[str, int]) -> list[str]:
    """A note that counts files by their kind, unless there are none."""
    ranked = (+Counter(counts)).most_common()  # The plus drops counts of zero.
    kinds = [f"{count:,} {kind}" for kind, count in ranked[:8]]
    if rest := sum(count for _, count in ranked[8:]):
        kinds.append(f"{rest:,} others")
    return [f"passed over {', '.join(kinds)}"] if kinds else []


def numbered_listing(kind: str, splits: dict[str, str], labels: dict[str, list[str]]) -> Listing:
    """For images that are read by their position. `splits` and `labels` are by container."""
    counts = {container: len(own) for container, own in labels.items()}
    locators = np.zeros((sum(counts.values()), 4), np.int64)
    locators[:, 0] = np.repeat(np.arange(len(counts)), list(counts.values()))
    locators[:, 1] = np.concatenate([np.arange(count) for count in counts.values()])
    return Listing(
        [f"{name}/{n}" if name else str(n) for name in counts for n in range(counts[name])],
        [label for own in labels.values() for label in own],
        [splits[name] for name in counts for _ in range(counts[name])],
        kind=kind,
        containers=counts,
        locators=locators,
    )
