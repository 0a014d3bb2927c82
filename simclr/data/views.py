"""The part of augmentation that runs on the host: decode an image once, then cut its crops."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from simclr.data.images.picture import Bands, Picture
from simclr.data.preprocessing import Preprocessing

CROP_ATTEMPTS = 10
CROP_UNIFORMS = 2 + 2 * CROP_ATTEMPTS
MAX_ASPECT = 4 / 3

Areas = tuple[float, float]  # The least and the largest share of an image in a view.


class CropBox(NamedTuple):
    left: int
    top: int
    width: int
    height: int


def random_box(
    width: int, height: int, areas: Areas, uniforms: Sequence[float], keep_aspect: bool = True
) -> CropBox:
    """With `keep_aspect`, the box is distributed as torchvision's RandomResizedCrop draws them.

    Those seldom reach the ends of a long image. Otherwise boxes are as much longer as the image is.
    """
    shape = width / height
    stretch = 1 if keep_aspect else shape / min(max(shape, 1 / MAX_ASPECT), MAX_ASPECT)
    least, largest = areas
    across, down = uniforms[:2]
    for area_draw, aspect_draw in zip(uniforms[2::2], uniforms[3::2], strict=True):
        area = width * height * (least + (largest - least) * area_draw)
        aspect = stretch * MAX_ASPECT ** (2 * aspect_draw - 1)
        w = round(math.sqrt(area * aspect))
        h = round(math.sqrt(area / aspect))
        if 0 < w <= width and 0 < h <= height:
            return CropBox(int(across * (width - w + 1)), int(down * (height - h + 1)), w, h)
    w = min(width, round(height * MAX_ASPECT * stretch))
    h = min(height, round(width * MAX_ASPECT / stretch))
    return CropBox((width - w) // 2, (height - h) // 2, w, h)


def cut_views(
    picture: Picture,
    areas: Sequence[Areas],
    uniforms: Sequence[Sequence[float]],
    out: Sequence[Tensor],
    bands: Bands | None = None,
    keep_aspect: bool = True,
) -> None:
    """Fill each (size, size, channels) view in `out` with a crop, from its areas and uniforms."""
    width, height = picture.size
    drawn = zip(areas, uniforms, strict=True)
    boxes = [random_box(width, height, *each, keep_aspect) for each in drawn]
    # For small images, indexing costs as much as resizing, and NumPy's is much the cheaper.
    views = [view.numpy() for view in out]
    spare = (min(box.width, box.height) / len(view) for view, box in zip(views, boxes, strict=True))
    decoded = picture.scaled(bands) if bands else np.array(picture.decode(min(spare)))
    # The channels stay last in memory, because interpolate's fast uint8 path needs that.
    pixels = decoded[None].transpose(0, 3, 1, 2)
    for view, box in zip(views, boxes, strict=True):
        rows = _scaled(box.top, box.height, decoded.shape[0] / height)
        columns = _scaled(box.left, box.width, decoded.shape[1] / width)
        crop = torch.from_numpy(pixels[:, :, rows, columns])
        resized = functional.interpolate(crop, len(view), mode="bilinear", antialias=True)
        view[:] = resized.numpy()[0].transpose(1, 2, 0)


def reorient(views: Sequence[Tensor], uniforms: Sequence[float]) -> None:
    """Turn and flip each (size, size, channels) view in place, into one of eight orientations."""
    for view, uniform in zip(views, uniforms, strict=True):
        flipped, quarter_turns = divmod(int(8 * uniform), 4)
        if view.is_floating_point():
            turned = view.rot90(quarter_turns).clone()
            view.copy_(turned.flip(0) if flipped else turned)
        elif flipped or quarter_turns:
            # Pillow moves whole pixels, which is several times as fast as torch's strided copy.
            image = Image.fromarray(view.numpy()).rotate(90 * quarter_turns)
            if flipped:
                image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
            np.copyto(view.numpy(), np.asarray(image))


class Crops(NamedTuple):
    """An image's views of one size."""

    number: int
    size: int
    max_area: float = 1.0


@dataclass(frozen=True)
class ViewSpec:
    """The random views that training takes of each image: large ones, then any small ones."""

    large: int
    preprocessing: Preprocessing
    patches: int = 0  # How many patches a large view has, or 0 if none are ever dropped.
    small: Crops | None = None
    large_size: int | None = None  # Without it, they have the size of the model's input.

    @property
    def by_size(self) -> list[Crops]:
        large = Crops(self.large, self.large_size or self.preprocessing.size)
        return [large, self.small] if self.small else [large]

    @property
    def count(self) -> int:
        return sum(crops.number for crops in self.by_size)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """For each size, the shape of one image's views, with their channels last."""
        channels = self.preprocessing.channels
        return [(crops.number, crops.size, crops.size, channels) for crops in self.by_size]

    @property
    def values(self) -> int:
        """How many pixel values all views of one image hold."""
        return sum(map(math.prod, self.shapes))

    @property
    def in_whole_inputs(self) -> float:
        """How many of the model's inputs have as many pixels as all views of one image."""
        return self.values / math.prod(self.preprocessing.shape)

    @property
    def bytes(self) -> int:
        return self.values * self.preprocessing.dtype.itemsize

    def areas(self, min_area: float) -> list[Areas]:
        """For each view. A small view's range is the large views', scaled down."""
        return [
            (min_area * crops.max_area, crops.max_area)
            for crops in self.by_size
            for _ in range(crops.number)
        ]

    def unpack(self, rows: Tensor) -> list[Tensor]:
        """See (images, values) as one (images, views, H, W, channels) for each size."""
        parts = rows.split(list(map(math.prod, self.shapes)), dim=1)
        return [part.unflatten(1, shape) for part, shape in zip(parts, self.shapes, strict=True)]


def _scaled(start: int, length: int, scale: float) -> slice:
    return slice(round(start * scale), round((start + length) * scale))
