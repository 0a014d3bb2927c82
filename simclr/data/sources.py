"""Collections of images that can be read in any order."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from simclr.config import DataConfig
from simclr.data.decode import Stored


@dataclass
class Names:
    """Many strings in two arrays, since a forked worker would slowly copy a list of them."""

    content: NDArray[np.uint8]
    starts: NDArray[np.int64]

    @classmethod
    def of(cls, names: Iterable[str]) -> "Names":
        content = bytearray()
        ends = (content.extend(os.fsencode(name)) or len(content) for name in names)  # type: ignore[func-returns-value]
        starts = np.append(0, np.fromiter(ends, np.int64))
        return cls(np.frombuffer(content, np.uint8), starts)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, index: int) -> str:
        return os.fsdecode(self.content[self.starts[index] : self.starts[index + 1]].tobytes())

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))


@dataclass
class Source(ABC):
    config: DataConfig
    labels: NDArray[np.int32] | None  # positions in `classes`, or -1 for none
    classes: list[str]

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, index: int) -> str:
        """What to call this image, relative to the root."""

    @abstractmethod
    def stored(self, index: int) -> Stored: ...


@dataclass
class FileSource(Source):
    root: Path
    names: Names

    def __len__(self) -> int:
        return len(self.names)

    def name(self, index: int) -> str:
        return self.names[index]

    def stored(self, index: int) -> str:
        return os.path.join(self.root, self.names[index])


@dataclass
class ShardSource(Source):
    shards: list[Path]
    names: Names
    places: NDArray[np.int64]  # (N, 3): shard, offset, size

    def __len__(self) -> int:
        return len(self.names)

    def name(self, index: int) -> str:
        return self.names[index]

    def stored(self, index: int) -> bytes:
        shard, offset, size = self.places[index].tolist()
        with open(self.shards[shard], "rb", buffering=0) as file:
            return os.pread(file.fileno(), size, offset)


@dataclass
class ArraySource(Source):
    part: str
    pixels: NDArray[Any]  # (N, H, W) or (N, H, W, 3)

    def __len__(self) -> int:
        return len(self.pixels)

    def name(self, index: int) -> str:
        return f"{self.part}/{index}" if self.part else str(index)

    def stored(self, index: int) -> NDArray[Any]:
        return np.asarray(self.pixels[index])


@dataclass
class Subset(Source):
    source: Source
    indices: NDArray[np.int64]

    @classmethod
    def of(
        cls, source: Source, indices: NDArray[np.int64], classes: list[str] | None = None
    ) -> "Subset":
        """Its labels are matched by name to `classes`, and are -1 where those lack the name."""
        classes, labels = classes or source.classes, None
        if source.labels is not None:
            number = {name: position for position, name in enumerate(classes)}
            by_name = np.array([*(number.get(name, -1) for name in source.classes), -1], np.int32)
            labels = by_name[source.labels[indices]]
        return cls(source.config, labels, classes, source, indices)

    def __len__(self) -> int:
        return len(self.indices)

    def name(self, index: int) -> str:
        return self.source.name(int(self.indices[index]))

    def stored(self, index: int) -> Stored:
        return self.source.stored(int(self.indices[index]))

    def labels_at(self, positions: torch.Tensor) -> torch.Tensor:
        assert self.labels is not None
        return torch.from_numpy(self.labels[positions.numpy()]).long()
