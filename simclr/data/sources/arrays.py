"""Images and labels in NumPy's .npz and .npy files."""

import zipfile
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from simclr.config.schema import DataConfig
from simclr.data.images.objects import has_bands_first
from simclr.data.images.picture import Array
from simclr.data.labels.classes import labels_of_indicators
from simclr.data.labels.names import label_of
from simclr.data.sources.base import Listing, Source, numbered_listing
from simclr.errors import SettingsError
from simclr.files import checksum

# For each split, these are the common names of its images and its labels, in any letter case.
NAMES = {
    "train": {"train_images": "train_labels", "images": "labels", "x_train": "y_train", "x": "y"},
    "val": {
        "val_images": "val_labels",
        "valid_images": "valid_labels",
        "x_val": "y_val",
        "x_valid": "y_valid",
    },
    "test": {"test_images": "test_labels", "x_test": "y_test"},
}


class ArraySource(Source):
    kind = "array"
    extensions = (".npz", ".npy")

    def __init__(self, root: Path, containers: list[str], details: dict[str, Any]) -> None:
        super().__init__(root, containers, details)
        self.arrays = [_read_pixels(root, name) for name in containers]
        self.is_in_memory = not isinstance(self.arrays[0], np.memmap)

    @classmethod
    def scan(cls, root: Path, config: DataConfig) -> Listing:
        splits = _image_arrays(root)
        labels = {}
        notes = []
        checksums = {}
        for array in splits:
            pixels = _read_pixels(root, array)
            own_labels, said = _read_labels(root, array, len(pixels))
            labels[array] = own_labels or [""] * len(pixels)
            notes += said
            if pixels.shape[3:] not in ((), (3,)):
                _, height, width, bands = pixels.shape
                notes.append(f"each is {width}x{height} px in {bands} bands")
            # A mapped array may be larger than memory, so only some of its images count.
            sample = np.ascontiguousarray(pixels[:: max(1, len(pixels) // 256)])
            checksums[array] = checksum([sample], start=len(pixels))
        listing = numbered_listing(cls.kind, splits, labels)
        return replace(listing, notes=list(dict.fromkeys(notes)), containers=checksums)

    def read(self, name: str, locator: list[int]) -> Array:
        return np.asarray(self.arrays[locator[0]][locator[1]])


def _image_arrays(path: Path) -> dict[str, str]:
    """Each image array's split, by the array's name. The array in an .npy file is named ""."""
    if path.suffix.lower() == ".npy":
        return {"": "train"}
    with _open(path) as archive:
        present = list(archive)
    if len(present) == 1:
        return {present[0]: "train"}
    spelt = {name.lower(): name for name in present}
    found = {split: [spelt[each] for each in NAMES[split] if each in spelt] for split in NAMES}
    if not found["train"]:
        raise SettingsError(
            f"{path} holds the arrays {', '.join(present)}. "
            f"Name the images {' or '.join(NAMES['train'])}."
        )
    return {names[0]: split for split, names in found.items() if names}


def _read_pixels(path: Path, name: str) -> Array:
    pixels = _read(path, name)
    shape = pixels.shape
    if pixels.ndim == 3 and shape[2] in (3, 4):
        raise SettingsError(
            f"{path} has the shape {shape}, which looks like one image. Save it as array[None]. "
            "If these are grey images of that width, save them as array[..., None]."
        )
    if pixels.ndim == 4 and has_bands_first(*shape[1:]):
        pixels = pixels.transpose(0, 2, 3, 1)
    if pixels.ndim == 4 and pixels.shape[3] == 1:
        pixels = pixels[..., 0]
    if pixels.ndim not in (3, 4) or not pixels.size or pixels.dtype.kind not in "buif":
        raise SettingsError(
            f"The images in {path} are {pixels.dtype} of shape {shape}. "
            "Save them as numbers of shape (N, H, W) or (N, H, W, bands)."
        )
    return pixels


def _read_labels(path: Path, images_name: str, count: int) -> tuple[list[str] | None, list[str]]:
    """The labels, and a note if they cannot be used."""
    wanted = (NAMES["train"] | NAMES["val"] | NAMES["test"]).get(images_name.lower())
    if wanted is None:
        return None, []
    with _open(path) as archive:
        name = next((each for each in archive if each.lower() == wanted), None)
    if name is None:
        return None, []
    try:
        labels = _read(path, name)
    except SettingsError:
        return None, [f"passed over {name}, which cannot be read as plain values"]
    if labels.shape[:1] != (count,):
        raise SettingsError(
            f"The array {name} in {path} has shape {labels.shape}, but there are {count} images. "
            "Save one label for each, or none."
        )
    if labels.ndim == 2 and labels.shape[1] > 1 and np.isin(labels, (0, 1)).all():
        return labels_of_indicators(list(map(str, range(labels.shape[1]))), labels == 1), []
    if labels.size != count:
        return None, [f"passed over {name}, which has {labels.size // count} values for each image"]
    return [label_of(str(label)) for label in labels.ravel().tolist()], []


def _open(path: Path) -> Any:
    if not zipfile.is_zipfile(path):
        raise SettingsError(f"{path} is not a readable .npz file. Write it with numpy.savez.")
    return np.load(path, allow_pickle=False)


def _read(path: Path, name: str) -> Array:
    try:
        if not name:
            return np.lib.format.open_memmap(path, mode="r")
        with _open(path) as archive:
            return np.asarray(archive[name])
    except KeyError:
        raise SettingsError(f"{path} has no array named {name}.") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise SettingsError(
            f"Cannot read {path}: {error}. Save its arrays again, as plain numbers."
        ) from None
