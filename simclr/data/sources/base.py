"""A source lists the images under a root, and reads them. The manifest decides all else."""

import os
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from simclr.config.schema import DataConfig
from simclr.data.images.decode import Stored
from simclr.data.images.picture import Array
from simclr.data.labels.names import is_image

Tree = dict[str, list[str]]  # These are the images in each folder, which is "" or ends in a slash.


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

    def only(self, rows: list[int]) -> "Listing":
        columns: dict[str, Any] = {
            name: [column[row] for row in rows]
            for name in ("names", "labels", "splits", "groups", "possible_labels")
            if (column := getattr(self, name))
        }
        locators = None if self.locators is None else self.locators[rows]
        return replace(self, **columns, locators=locators)


@dataclass
class Files:
    """Files in folders, by their paths below the root. What the folders mean is still open."""

    read: Callable[[str], bytes]
    kind: str = "files"
    images: Tree = field(default_factory=lambda: defaultdict(list))
    others: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # by extension
    notes: list[str] = field(default_factory=list)

    def add(self, folder: str, name: str) -> None:
        if is_image(name):
            self.images[folder].append(name)
        else:
            self.others[os.path.splitext(name)[1].lower()].append(folder + name)

    def all_notes(self) -> list[str]:
        counts = {kind or "without extension": len(paths) for kind, paths in self.others.items()}
        return self.notes + passed_over(counts)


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


def numbered_names(container: str, count: int) -> list[str]:
    return [f"{container}/{number}" if container else str(number) for number in range(count)]


def consecutive_locators(counts: list[int]) -> Array:
    """For containers of so many images each, which are read by their position."""
    locators = np.zeros((sum(counts), 4), np.int64)
    locators[:, 0] = np.repeat(np.arange(len(counts)), counts)
    locators[:, 1] = np.concatenate([np.arange(count) for count in counts])
    return locators
