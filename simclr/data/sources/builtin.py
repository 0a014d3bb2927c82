"""The images that need no files of the user's: the bundled ones, CIFAR-10, and noise."""

import os
import tarfile
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from torchvision.datasets.utils import download_url

from simclr.config.schema import DataConfig
from simclr.data.sources.base import Listing, Source
from simclr.errors import RunError
from simclr.files import SAMPLE, user_cache, write_atomically

# This is the binary version, because torchvision's CIFAR10 class would unpickle its files.
CIFAR10_URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
CIFAR10_MD5 = "c32a1d4ab5d03f1284b67883e8d87530"

BUNDLED = {"sample": SAMPLE, "eurosat": SAMPLE.with_name("eurosat.zip")}
DESCRIPTIONS = {
    "sample": "the bundled sample",
    "eurosat": "the bundled part of EuroSAT",
    "cifar10": "CIFAR-10",
}

# The noise source has as many images as ImageNet, so that ImageNet's schedules apply.
IMAGES, SIDE = 1_281_167, 64


def builtin_path(name: str) -> Path:
    if name in BUNDLED:
        return BUNDLED[name]
    path = user_cache() / "cifar10" / "cifar10.npz"
    if not path.exists():
        with FileLock(path.with_name(".lock")):  # Only one of the host's ranks should download.
            if not path.exists():
                _fetch_cifar10(path)
    return path


def _fetch_cifar10(path: Path) -> None:
    archive_path = path.with_name("cifar-10-binary.tar.gz")
    try:
        download_url(CIFAR10_URL, path.parent, archive_path.name, CIFAR10_MD5)
    except (OSError, RuntimeError) as error:
        raise RunError(
            f"Cannot download CIFAR-10: {error}. Fetch {CIFAR10_URL} elsewhere and save it as "
            f"{archive_path}, or set data.root to a folder that holds train/ and val/."
        ) from None
    arrays = {}
    batches = {"train": [f"data_batch_{number}" for number in range(1, 6)], "val": ["test_batch"]}
    with tarfile.open(archive_path) as archive:
        for split, names in batches.items():
            files = [archive.extractfile(f"cifar-10-batches-bin/{name}.bin") for name in names]
            content = b"".join(file.read() for file in files if file)
            records = np.frombuffer(content, np.uint8).reshape(-1, 1 + 3 * 32 * 32)
            arrays[f"{split}_labels"] = records[:, 0]
            arrays[f"{split}_images"] = records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    with write_atomically(path) as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]


def is_synthetic(root: str | None) -> bool:
    return root == "synthetic" and not os.path.lexists(root)


class NoiseSource(Source):
    kind = "noise"

    @classmethod
    def recognises(cls, root: Path) -> bool:
        return is_synthetic(str(root))

    @classmethod
    def scan(cls, root: Path, config: DataConfig) -> Listing:
        notes = ["one batch of noise, since there is no folder called synthetic"]
        return Listing(list(map(str, range(IMAGES))), notes=notes, kind=cls.kind)

    def read(self, name: str, locator: list[int]) -> NDArray[np.uint8]:
        return np.random.default_rng(int(name)).integers(0, 256, (SIDE, SIDE, 3), np.uint8)
