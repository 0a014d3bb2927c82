"""Images as Python programs hold them: Pillow's, arrays, tensors, paths and bytes."""

import os
from collections.abc import Mapping

import numpy as np
import torch
from PIL import ExifTags, Image, ImageFile

from simclr.data.images.decode import Stored, orientation_of
from simclr.data.images.picture import PillowPicture, upright
from simclr.errors import SettingsError

# A TIFF tag and a tag's value. tifffile has names for both, but is slow to import.
GDAL_NO_DATA = 42113
WHITE_IS_ZERO = 0


def is_one_image(value: object) -> bool:
    if isinstance(value, np.ndarray | torch.Tensor):
        return value.ndim in (2, 3)
    if isinstance(value, Mapping):  # This is an image that Hugging Face has not decoded.
        return value.keys() == {"bytes", "path"}
    return isinstance(value, Image.Image | bytes | str | os.PathLike)


def as_stored(image: object) -> Stored:
    if not is_one_image(image):
        shape = f" of shape {tuple(image.shape)}" if hasattr(image, "shape") else ""
        raise SettingsError(
            f"Expected a Pillow image, an array, a tensor or a path, not {type(image).__name__}"
            f"{shape}. An array has the shape (H, W), (H, W, bands) or (bands, H, W)."
        )
    if isinstance(image, Mapping):
        image = image["bytes"] or image["path"]
    if isinstance(image, bytes):
        return image
    if isinstance(image, str | os.PathLike):
        return os.fsdecode(image)
    if isinstance(image, ImageFile.ImageFile) and image.fp and _pillow_would_misread(image):
        image.fp.seek(0)
        return image.fp.read()
    if isinstance(image, Image.Image):
        image.load()  # As Pillow loads a TIFF, it turns it upright and drops the tag.
        if image.mode[0] in "IF":  # Those two are deep.
            return upright(np.asarray(image), orientation_of(image))
        return np.asarray(PillowPicture(image, orientation_of(image)).decode())
    if isinstance(image, torch.Tensor):
        image = (image.float() if image.dtype == torch.bfloat16 else image).numpy(force=True)
    pixels = np.asarray(image)
    if pixels.ndim == 3 and has_bands_first(*pixels.shape):
        return pixels.transpose(1, 2, 0)
    return pixels


def _pillow_would_misread(image: ImageFile.ImageFile) -> bool:
    """It cuts deep colours to 8 bits, ignores no-data, and inverts no deep grey."""
    if not image.tile or image.tell():  # The program has chosen a frame, or may have drawn on it.
        return False
    tags = getattr(image, "tag_v2", {})
    if GDAL_NO_DATA in tags:
        return True
    if image.mode[0] in "IF":
        return tags.get(ExifTags.Base.PhotometricInterpretation) == WHITE_IS_ZERO
    return image.format in ("PNG", "TIFF") and ";16" in str(image.tile[0][3])


def has_bands_first(first: int, second: int, third: int) -> bool:
    if first in (1, 3) and third > 4:
        return True
    if third in (1, 3) or first == second:
        return False
    return second == third or first < third
