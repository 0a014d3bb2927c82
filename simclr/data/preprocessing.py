"""How an image becomes a model's input. It is stored with the weights, and needs no other image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from simclr.data.augment import normalise, to_unit_range
from simclr.data.images.picture import Array, Bands, Picture
from simclr.errors import SettingsError

MAX_RESIZED_ASPECT = 100  # Of a longer image, only the part that the crop shows is enlarged.
FILTER_REACH = 5  # No filter looks further than so many pixels when it enlarges.
MAX_REDUCTION = 1000  # Pillow's filters are too coarse for more, so it first averages blocks.


@dataclass(frozen=True)
class Preprocessing:
    """The bands and their range, then timm's resizing, crop and normalisation."""

    size: int
    crop_fraction: float
    mean: list[float]
    std: list[float]
    interpolation: str = "bicubic"
    crop_mode: str = "center"  # "squash" resizes to a square, whatever the image's shape.
    bands: Bands | None = None  # None is 8-bit RGB.
    # Where a crop cannot lie just in the centre, transformers rounds down, and timm to even.
    rounds_down: bool = False
    # Weights for 8-bit RGB may be given a range and no bands. Only deep grey and RGB then use it.
    has_only_a_range: bool = False
    # These are data.tile and data.pixel_size, where someone has stated them.
    tiling: dict[str, Any] = field(default_factory=dict)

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

    @property
    def resized_side(self) -> int:
        """The image's shorter side before the crop."""
        return math.floor(self.size / self.crop_fraction)

    @property
    def is_whole(self) -> bool:
        return self.crop_mode == "squash" and self.resized_side == self.size

    @property
    def takes_rgb(self) -> bool:
        """Whether nobody has chosen bands for these weights."""
        return self.bands is None or self.has_only_a_range

    def cropping(self, fraction: float | str) -> "Preprocessing":
        """With this value of eval.crop_fraction."""
        if isinstance(fraction, str):
            return replace(self, crop_fraction=1.0, crop_mode="squash", rounds_down=False)
        return replace(self, crop_fraction=float(fraction), crop_mode="center", rounds_down=False)

    def reading(
        self, wanted: Sequence[int] | str | None, value_range: Sequence[float] | None
    ) -> "Preprocessing":
        """With these values of data.bands and data.value_range. RGB weights take three bands."""
        if not (wanted or value_range):
            return self
        own = self.bands or Bands([1, 2, 3])
        every = range(1, self.channels + 1)
        numbers = list(every if isinstance(wanted, str) else wanted or own.numbers)
        if self.channels == 3:
            numbers = (3 * numbers)[:3]
        if len(numbers) != self.channels:
            raise SettingsError(
                f"The weights take {self.channels} bands, and data.bands gives {len(numbers)}. "
                f"List {self.channels}, or leave it out."
            )
        bands = Bands(numbers, list(value_range or ()) or own.value_range)
        return replace(self, bands=bands, has_only_a_range=not (wanted or self.bands))

    def cutting(self, tile: int | str | None, pixel_size: float | None) -> "Preprocessing":
        """With these values of data.tile and data.pixel_size."""
        stated = {"tile": tile, "pixel_size": pixel_size}
        tiling = {key: value for key, value in stated.items() if value not in (None, "auto")}
        return replace(self, tiling=self.tiling | tiling)

    def describe_crop(self) -> str:
        if self.is_whole:
            return "the whole image"
        sides = "each side" if self.crop_mode == "squash" else "the shorter side"
        return f"the central {self.crop_fraction:.1%} of {sides}"

    def black(self, images: int) -> Tensor:
        """Until augmentation, a view has its channels last."""
        return torch.zeros(images, self.size, self.size, self.channels, dtype=self.dtype)

    def view(self, picture: Picture) -> Tensor:
        """Resize and crop the picture, to a (size, size, channels) tensor."""
        if self.bands is None:
            return self._in_8_bits(picture)
        if self.has_only_a_range and not (picture.is_deep and picture.is_grey_or_rgb):
            return self._in_8_bits(picture) / 255
        planes = map(Image.fromarray, np.moveaxis(picture.scaled(self.bands), 2, 0))
        squares = [np.asarray(self._square(plane)) for plane in planes]
        return torch.from_numpy(np.dstack(squares)).clamp_(0, 1)

    def box(self, image_size: tuple[int, int]) -> tuple[float, float, float, float]:
        """What a view shows of an image: left, top, right and bottom, in the image's pixels."""
        (width, height), (left, top) = self._layout(image_size)
        return (
            left * image_size[0] / width,
            top * image_size[1] / height,
            (left + self.size) * image_size[0] / width,
            (top + self.size) * image_size[1] / height,
        )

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

    def show(self, picture: Picture) -> Array:
        """The whole picture, as `shown` has it."""
        if self.bands is None or (self.has_only_a_range and not picture.is_deep):
            return np.asarray(picture.decode())
        return self.shown(torch.from_numpy(picture.scaled(self.bands))).numpy()

    def _in_8_bits(self, picture: Picture) -> Tensor:
        return torch.from_numpy(np.array(self._square(picture.decode())))

    def _layout(self, image_size: tuple[int, int]) -> tuple[list[int], list[int]]:
        """The resized image's width and height, and the crop's left and top in it."""
        sides = [self.resized_side] * 2
        if self.crop_mode != "squash":
            sides = [int(self.resized_side * side / min(image_size)) for side in image_size]
        margins = [(side - self.size) / 2 for side in sides]
        return sides, [math.floor(each) if self.rounds_down else round(each) for each in margins]

    def _square(self, image: Image.Image) -> Image.Image:
        size = self.size
        (width, height), (left, top) = self._layout(image.size)
        method = Image.Resampling[self.interpolation.upper()]
        if width > image.width and max(width, height) > MAX_RESIZED_ASPECT * self.resized_side:
            return _enlarged(image, self.box(image.size), size, method)
        resized = image.resize((width, height), method, reducing_gap=MAX_REDUCTION)
        return resized.crop((left, top, left + size, top + size))


def _enlarged(
    image: Image.Image, box: Sequence[float], size: int, method: Image.Resampling
) -> Image.Image:
    """Across and then down, as Pillow enlarges a whole image. The order shows, since it clips."""
    start = np.maximum(np.floor(box[:2]) - FILTER_REACH, 0)
    end = np.minimum(np.ceil(box[2:]) + FILTER_REACH, image.size)
    part = image.crop((*start, *end))
    left, top, right, bottom = np.subtract(box, [*start, *start])
    wide = part.resize((size, part.height), method, (left, 0, right, part.height))
    return wide.resize((size, size), method, (0, top, size, bottom))


def stretched(normalised: Tensor) -> Tensor:
    """As bytes, from black at 2.5 standard deviations below the mean to white as far above."""
    return (255 * (normalised / 5 + 0.5)).round().clamp(0, 255).byte()
