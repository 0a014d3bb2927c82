"""An opened image, and the two ways to see it: as 8-bit RGB, or as chosen bands in floats."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from simclr.config.schema import DataConfig
from simclr.errors import RunError

Array = NDArray[Any]

TO_UPRIGHT = {  # for each value of the orientation tag
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
INTEGER_WHITES = [2**bits - 1 for bits in (8, 10, 12, 14, 16)]
FIRST_FRAME = "cut to the first frame"


class UnreadableImage(ValueError):
    """An image cannot be decoded. The message gives the reason, without the image's name."""


class Bands(NamedTuple):
    """Which bands of an image a model takes, counted from 1, and how they are scaled to 0..1."""

    numbers: list[int]
    # This is for samples of more than 8 bits. Without it, each image's depth is guessed.
    value_range: list[float] | None = None


class Meaning(Enum):
    """What a file says about its bands."""

    COLOUR = auto()  # The first is grey, or the first three are red, green and blue.
    BANDS = auto()  # They are bands, but not which.
    PAGES = auto()  # They are pages, which may be bands or frames.
    FRAMES = auto()  # They are slices, or moments in time.


class Box(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int


class Layout(NamedTuple):
    """What a file's header says of its parts."""

    size: tuple[int, int]
    frames: int = 1
    pages: Meaning | None = None  # Its frames are grey pages, which could also be bands.
    pixel_size: float | None = None
    is_scene: bool = False  # It is georeferenced.
    is_large: bool = False  # It is a slide or a large scene.


class Picture(ABC):
    """An image whose upright size is known, and whose pixels are decoded on request."""

    size: tuple[int, int]
    format: str | None  # The kind of file, in Pillow's words, or None for an array.
    bands: int  # Alpha is not counted.
    frames: int = 1
    alpha_may_be_a_band: bool = False
    meaning: Meaning = Meaning.COLOUR
    dtype: np.dtype[Any]

    @abstractmethod
    def decode(self, spare_factor: float = 1) -> Image.Image:
        """8-bit RGB. A JPEG may come back smaller, by up to `spare_factor`, which saves work."""

    def values(self, numbers: Sequence[int]) -> Array:
        """These bands as they are stored, in floats of shape (H, W, bands). NaN is no data."""
        return np.asarray(self.decode(), np.float32)[..., positions(numbers, self.bands)]

    def scaled(self, bands: Bands) -> NDArray[np.float32]:
        """These bands from 0 to 1, as (H, W, bands)."""
        return np.asarray(self.values(bands.numbers) / 255, np.float32)

    @abstractmethod
    def rules(self) -> list[str]:
        """What reading does to this image beyond decoding it, in words for `simclr inspect`."""

    def in_memory(self, config: DataConfig) -> "ArrayPicture":
        """Decoded and upright, so that it outlives its file."""
        return ArrayPicture.of(np.asarray(self.decode()), config, meaning=Meaning.COLOUR)

    @property
    def is_deep(self) -> bool:
        return bool(self.dtype != np.uint8)

    @property
    def is_grey_or_rgb(self) -> bool:
        if self.meaning is Meaning.BANDS:
            return self.bands in (1, 3)
        return self.meaning is Meaning.COLOUR


class PillowPicture(Picture):
    """An image of 8 bits in an everyday format."""

    def __init__(self, image: Image.Image, orientation: int = 1) -> None:
        self._image = image
        self._orientation = orientation
        self.size = _upright_size(image.size, orientation)
        self.format = image.format
        self.dtype = np.dtype(np.uint8)
        self.bands = 1 if image.mode in ("1", "L", "LA") else 3

    def decode(self, spare_factor: float = 1) -> Image.Image:
        image = self._image
        with decoding():
            if spare_factor >= 2:
                width, height = (math.ceil(side / spare_factor) for side in image.size)
                image.draft(None, (width, height))
            image.load()
            image = _as_rgb(image)
        if self._orientation in TO_UPRIGHT:
            return image.transpose(TO_UPRIGHT[self._orientation])
        return image

    def rules(self) -> list[str]:
        image = self._image
        with decoding():
            applies = {
                "turned upright": self._orientation in TO_UPRIGHT,
                "laid over white": image.has_transparency_data,
                "converted to RGB": image.mode in ("P", "PA", "CMYK", "YCbCr", "LAB"),
                FIRST_FRAME: getattr(image, "is_animated", False),
            }
        return [rule for rule in applies if applies[rule]]


@dataclass
class ArrayPicture(Picture):
    """An image that may have any number of bands, of any depth."""

    read: Callable[[], Array]  # It returns (H, W, samples), with any alpha last.
    shape: tuple[int, int, int]
    dtype: np.dtype[Any]
    config: DataConfig
    format: str | None = None
    meaning: Meaning = Meaning.BANDS
    has_alpha: bool = False
    orientation: int = 1
    no_data: float | None = None
    white_is_zero: bool = False
    frames: int = 1
    read_first_page: Callable[[], Array] | None = None  # It spares reading a whole stack.
    applied: list[str] = field(default_factory=list)  # These are the rules that `read` follows.

    def __post_init__(self) -> None:
        height, width, samples = self.shape
        check_size(width, height, self.config)
        self.size = _upright_size((width, height), self.orientation)
        self.bands = samples - self.has_alpha
        self.alpha_may_be_a_band = self.has_alpha and self.format == "TIFF"
        self._samples: Array | None = None

    @classmethod
    def of(cls, samples: Array, config: DataConfig, **more: Any) -> "ArrayPicture":
        stacked = np.atleast_3d(samples)
        height, width, count = stacked.shape
        return cls(lambda: stacked, (height, width, count), stacked.dtype, config, **more)

    def samples(self) -> Array:
        """All that is stored, upright."""
        if self._samples is None:
            height, width, count = self.shape
            check_size(width, height, self.config, count)
            with decoding():
                self._samples = upright(self.read().reshape(self.shape), self.orientation)
        return self._samples

    def in_memory(self, config: DataConfig) -> "ArrayPicture":
        return self.cropped(Box(0, 0, *self.size))

    def cropped(self, box: Box, step: int = 1) -> "ArrayPicture":
        samples = self.samples()[box.top : box.bottom : step, box.left : box.right : step]
        first_page = self.read_first_page and (lambda: samples[..., :1])
        changes: Any = {"shape": samples.shape, "orientation": 1, "read_first_page": first_page}
        return replace(self, read=lambda: samples, frames=1, **changes)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def decode(self, spare_factor: float = 1) -> Image.Image:
        if self.read_first_page:
            with decoding():
                colours = upright(np.atleast_3d(self.read_first_page()), self.orientation)
        elif self.bands in (1, 3) or self.meaning is Meaning.COLOUR:
            colours = self.samples()[..., : 3 if self.bands >= 3 else 1]
        else:
            raise UnreadableImage(
                f"it has {self.bands} bands, where grey or RGB is expected. "
                "Choose some, as in data.bands=[4,3,2]"
            )
        if self.is_deep:
            values = self._without_no_data(colours, np.float64)
            low, high = self._black_and_white(values, self.config.value_range)
            levels = np.rint(((values - low) * (255 / (high - low))).clip(0, 255))
            colours = np.nan_to_num(255 - levels if self.white_is_zero else levels).astype(np.uint8)
        elif self.no_data is not None:
            has_data = ~self._is_missing(colours)
            colours = has_data * (255 - colours if self.white_is_zero else colours)
        elif self.white_is_zero:
            colours = 255 - colours
        if self.has_alpha:
            colours = np.dstack([colours, np.rint(255 * self._opacity()).astype(np.uint8)])
        return _as_rgb(Image.fromarray(colours[..., 0] if colours.shape[2] == 1 else colours))

    def values(self, numbers: Sequence[int]) -> Array:
        count = self.bands + self._uses_alpha_as_a_band(numbers)
        chosen = self.samples()[..., positions(numbers, count)]
        return self._without_no_data(chosen, np.promote_types(self.dtype, np.float32))

    def scaled(self, bands: Bands) -> NDArray[np.float32]:
        values = self.values(bands.numbers)
        low, high = self._black_and_white(values, bands.value_range)
        values -= low
        with np.errstate(over="ignore"):
            values /= high - low
        values.clip(0, 1, out=values)
        if self.white_is_zero:
            values = 1 - values
        values[np.isnan(values)] = 0
        if self.has_alpha and not self._uses_alpha_as_a_band(bands.numbers):
            values = 1 - self._opacity()[..., None] * (1 - values)
        return np.ascontiguousarray(values, np.float32)

    def rules(self) -> list[str]:
        applies = {
            "turned upright": self.orientation in TO_UPRIGHT,
            "laid over white": self.has_alpha,
            "inverted, since zero is white": self.white_is_zero,
            FIRST_FRAME: self.frames > 1,
        }
        return [*self.applied, *(rule for rule in applies if applies[rule])]

    def _black_and_white(self, values: Array, stated: list[float] | None) -> Sequence[float]:
        """Without a stated range, they are guessed from this image alone."""
        if not self.is_deep:
            return 0.0, 255.0
        if stated:
            return stated
        finite = values[np.isfinite(values)]
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 1)
        for white in [1] if self.dtype.kind in "fb" else INTEGER_WHITES:
            if low >= 0 and high <= white:
                return 0, white
        return low, high if high > low else low + 1

    def _uses_alpha_as_a_band(self, numbers: Sequence[int]) -> bool:
        return self.alpha_may_be_a_band and max(numbers) == self.bands + 1

    def _opacity(self) -> Array:
        opaque = 1 if self.dtype.kind == "f" else np.iinfo(self.dtype).max
        return np.asarray(np.nan_to_num(self.samples()[..., -1] / opaque).clip(0, 1))

    def _without_no_data(self, samples: Array, dtype: Any) -> Array:
        values = samples.astype(dtype)
        if self.no_data is not None:
            values[self._is_missing(samples)] = np.nan
        return values

    def _is_missing(self, samples: Array) -> Array:
        with np.errstate(over="ignore"):
            is_marked: Array = samples == self.no_data
        if self.is_deep or not self.is_grey_or_rgb:
            return is_marked
        # In 8-bit RGB, one saturated colour is no gap, so all of a pixel's must be marked.
        return np.broadcast_to(is_marked.all(2, keepdims=True), samples.shape)


def positions(numbers: Sequence[int], count: int) -> list[int]:
    """Where these bands lie among so many. Grey serves as red, green and blue."""
    if count == 1 and len(numbers) in (1, 3) and max(numbers) <= 3:
        return [0] * len(numbers)
    if max(numbers) > count:
        raise UnreadableImage(f"it has {count} bands, and so no band {max(numbers)}")
    return [number - 1 for number in numbers]


def check_size(width: int, height: int, config: DataConfig, bands: int = 1) -> None:
    """Four bands count as one pixel, as in RGBA."""
    if width * height * math.ceil(bands / 4) > config.max_pixels:
        many = f" in {bands} bands" if bands > 4 else ""
        raise UnreadableImage(
            f"{width} by {height} pixels{many} is more than data.max_pixels={config.max_pixels}"
        )


@contextmanager
def decoding() -> Iterator[None]:
    """Raise a decoder's errors as UnreadableImage."""
    try:
        yield
    except (UnreadableImage, MemoryError, RunError):
        raise
    except Exception as error:  # Decoders raise many kinds of error on damaged data.
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise UnreadableImage(reason) from error


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _upright_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    return (size[1], size[0]) if orientation in (5, 6, 7, 8) else size


def upright(pixels: Array, orientation: int) -> Array:
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return pixels[:, ::-1] if orientation in (2, 3, 6, 7) else pixels
