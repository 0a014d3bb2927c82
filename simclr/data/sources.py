"""Collections of images, opened from an index."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image


@dataclass
class Source(ABC):
    labels: NDArray[np.int32] | None  # positions in `classes`
    classes: list[str]

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, index: int) -> str:
        """What to call this image in a message."""

    @abstractmethod
    def open(self, index: int) -> Image.Image:
        """The image as it is stored, with its pixels not yet decoded."""


@dataclass
class FileSource(Source):
    root: Path
    # Two arrays, since a forked worker would slowly copy a list of strings.
    path_bytes: NDArray[np.uint8]
    path_starts: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.path_starts) - 1

    def name(self, index: int) -> str:
        start, stop = self.path_starts[index : index + 2]
        return os.path.join(self.root, os.fsdecode(self.path_bytes[start:stop].tobytes()))

    def open(self, index: int) -> Image.Image:
        return Image.open(self.name(index))


@dataclass
class ArraySource(Source):
    pixels: NDArray[np.uint8]  # (N, H, W) or (N, H, W, 3)

    def __len__(self) -> int:
        return len(self.pixels)

    def name(self, index: int) -> str:
        return f"image {index} of the array"

    def open(self, index: int) -> Image.Image:
        return Image.fromarray(self.pixels[index])
