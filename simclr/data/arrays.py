"""Images and labels in an .npz file."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simclr.errors import SettingsError

# For each split, the names that its images and labels commonly have.
NAMES = {
    "train": {"train_images": "train_labels", "images": "labels", "x_train": "y_train"},
    "val": {"val_images": "val_labels", "test_images": "test_labels", "x_test": "y_test"},
}


def split_arrays(path: Path) -> dict[str, str]:
    """The array of each split."""
    with _open(path) as archive:
        present = list(archive)
    if len(present) == 1:
        return {"train": present[0]}
    found = {split: [name for name in names if name in present] for split, names in NAMES.items()}
    if not found["train"]:
        raise SettingsError(
            f"{path} holds the arrays {', '.join(present)}. "
            f"Name the images {' or '.join(NAMES['train'])}."
        )
    return {split: names[0] for split, names in found.items() if names}


def read_pixels(path: Path, name: str) -> NDArray[np.uint8]:
    pixels = _read(path, name)
    if pixels is None:
        raise SettingsError(f"{path} has no array named {name}.")
    if pixels.ndim == 4 and pixels.shape[1] in (1, 3) and pixels.shape[3] > 4:
        pixels = pixels.transpose(0, 2, 3, 1)
    if pixels.ndim == 4 and pixels.shape[3] == 1:
        pixels = pixels[..., 0]
    if pixels.dtype != np.uint8 or pixels.ndim < 3 or pixels.shape[3:] not in ((), (3,)):
        raise SettingsError(
            f"The array {name} in {path} is {pixels.dtype} of shape {pixels.shape}. "
            "Save images as uint8, of shape (N, H, W) or (N, H, W, 3)."
        )
    return np.ascontiguousarray(pixels)


def read_class_names(path: Path, images_name: str, count: int) -> list[str] | None:
    name = (NAMES["train"] | NAMES["val"]).get(images_name, "")
    labels = _read(path, name)
    if labels is None:
        return None
    if labels.shape not in ((count,), (count, 1)):
        raise SettingsError(
            f"The array {name} in {path} has shape {labels.shape}, but there are {count} images. "
            "Save one label for each, or none."
        )
    return [str(label) for label in labels.ravel().tolist()]


def _open(path: Path) -> Any:
    if not zipfile.is_zipfile(path):
        raise SettingsError(f"{path} is not a readable .npz file. Write it with numpy.savez.")
    return np.load(path, allow_pickle=False)


def _read(path: Path, name: str) -> NDArray[Any] | None:
    with _open(path) as archive:
        try:
            return np.asarray(archive[name]) if name in archive else None
        except (ValueError, zipfile.BadZipFile) as error:
            raise SettingsError(
                f"Cannot read the array {name} in {path}: {error}. Save it again as plain numbers."
            ) from None
