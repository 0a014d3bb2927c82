"""data.root=synthetic: noise in place of images, to measure a device without the loader."""

import os
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from simclr.data.sources import Source

IMAGES, SIDE = 1_281_167, 64  # as many as ImageNet has, so that its schedules apply


def is_synthetic(root: str | None) -> bool:
    return root == "synthetic" and not os.path.lexists(root)


@dataclass
class Noise(Source):
    def __len__(self) -> int:
        return IMAGES

    def name(self, index: int) -> str:
        return str(index)

    def stored(self, index: int) -> NDArray[np.uint8]:
        return np.random.default_rng(index).integers(0, 256, (SIDE, SIDE, 3), np.uint8)
