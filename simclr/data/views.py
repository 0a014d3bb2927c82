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

from simclr.data.augment import normalise, to_unit_range
from simclr.data.images.picture import Bands, Picture

CROP_ATTEMPTS = 10
CROP_UNIFORMS = 2 + 2 * CROP_ATTEMPTS
MAX_ASPECT = 4 / 3
MAX_RESIZED_ASPECT = 100  # Of a longer image, only the part that the crop shows is resized.

Areas = tuple[float, float]  # The least and the largest share of an image in a view.


class Box(NamedTuple):
    left: int
    top: int
    width: int
    height: int


def random_box(width: int, height: int, areas: Areas, uniforms: Sequence[float]) -> Box:
    """A box distributed as torchvision's RandomResizedCrop draws them."""
    least, largest = areas
    across, down = uniforms[:2]
    for area_draw, aspect_draw in zip(uniforms[2::2], uniforms[3::2], strict=True):
        area = width * height * (least + (largest - least) * area_draw)
        aspect = MAX_ASPECT ** (2 * aspect_draw - 1)
        w = round(math.sqrt(area * aspect))
        h = round(math.sqrt(area / aspect))
        if 0 < w <= width and 0 < h <= height:
            return Box(int(across * (width - w + 1)), int(down * (height - h + 1)), w, h)
    w = min(width, round(height * MAX_ASPECT))
    h = min(height, round(width * MAX_ASPECT))
    return Box((width - w) // 2, (height - h) // 2, w, h)


def cut_views(
    picture: Picture,
    areas: Sequence[Areas],
    uniforms: Sequence[Sequence[float]],
    out: Sequence[Tensor],
    bands: Bands | None = None,
) -> None:
    """Fill each (size, size, channels) view in `out` with a crop, from its areas and uniforms."""
    width, height = picture.size
    boxes = [random_box(width, height, *each) for each in zip(areas, uniforms, strict=True)]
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


@dataclass(frozen=True)
class ModelInput:
    """The images that a model takes, and how they are cropped outside training, as in timm."""

    size: int
    crop_fraction: float
    mean: list[float]
    std: list[float]
    interpolation: str = "bicubic"
    crop_mode: str = "center"
    bands: Bands | None = None  # None is 8-bit RGB.

    @property
    def dtype(self) -> torch.dtype:
        """Of views on their way to the device. Floats run from 0 to 1."""
        return torch.float32 if self.bands else torch.uint8

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.size, self.size

    def black(self, images: int) -> Tensor:
        """Until augmentation, a view has its channels last."""
        return torch.zeros(images, self.size, self.size, self.channels, dtype=self.dtype)

    def view(self, picture: Picture) -> Tensor:
        """Resize and centre-crop the picture, to a (size, size, channels) tensor."""
        if self.bands is None:
            return torch.from_numpy(np.array(self._centre(picture.decode())))
        planes = map(Image.fromarray, np.moveaxis(picture.scaled(self.bands), 2, 0))
        centres = [np.asarray(self._centre(plane)) for plane in planes]
        return torch.from_numpy(np.dstack(centres)).clamp_(0, 1)

    def normalised(self, views: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """From views with their channels last to what the model takes."""
        return normalise(to_unit_range(views, dtype), self.mean, self.std)

    def shown(self, views: Tensor) -> Tensor:
        """Views with their channels last, as 8-bit RGB for people: the first three, stretched."""
        if self.bands is None:
            return views
        channels = [each % self.channels for each in range(3)]
        normalised = (views - torch.tensor(self.mean)) / torch.tensor(self.std)
        return stretched(normalised[..., channels])

    def _centre(self, image: Image.Image) -> Image.Image:
        size = self.size
        width = height = short_side = math.floor(size / self.crop_fraction)
        if self.crop_mode != "squash":
            width, height = (int(short_side * side / min(image.size)) for side in image.size)
        left = round((width - size) / 2)
        top = round((height - size) / 2)
        method = Image.Resampling[self.interpolation.upper()]
        if max(width, height) > MAX_RESIZED_ASPECT * short_side:
            across = image.width / width
            down = image.height / height
            right = min(image.width, (left + size) * across)
            bottom = min(image.height, (top + size) * down)
            return image.resize((size, size), method, (left * across, top * down, right, bottom))
        return image.resize((width, height), method).crop((left, top, left + size, top + size))


def stretched(normalised: Tensor) -> Tensor:
    """As bytes, from black at 2.5 standard deviations below the mean to white as far above."""
    return (255 * (normalised / 5 + 0.5)).round().clamp(0, 255).byte()


class Crops(NamedTuple):
    """An image's views of one size."""

    number: int
    size: int
    max_area: float = 1.0


@dataclass(frozen=True)
class ViewSpec:
    """The random views that training takes of each image: large ones, then any small ones."""

    large: int
    model_input: ModelInput
    patches: int = 0  # How many patches a large view has, or 0 if none are ever dropped.
    small: Crops | None = None

    @property
    def by_size(self) -> list[Crops]:
        large = Crops(self.large, self.model_input.size)
        return [large, self.small] if self.small else [large]

    @property
    def count(self) -> int:
        return sum(crops.number for crops in self.by_size)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """For each size, the shape of one image's views, with their channels last."""
        channels = self.model_input.channels
        return [(crops.number, crops.size, crops.size, channels) for crops in self.by_size]

    @property
    def values(self) -> int:
        """How many pixel values all views of one image hold."""
        return sum(map(math.prod, self.shapes))

    @property
    def bytes(self) -> int:
        return self.values * self.model_input.dtype.itemsize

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
