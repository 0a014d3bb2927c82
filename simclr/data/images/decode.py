"""From a stored image to upright 8-bit RGB: the one reader of training and evaluation."""

import functools
import io
import math
import os
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from simclr.config.schema import DataConfig

Stored = str | bytes | NDArray[Any]  # a path, a file's content, or samples

TAG = ExifTags.Base
TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
HEIC_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

INTEGER_DEPTHS = (8, 10, 12, 14, 16)


class UnreadableImage(ValueError):
    """An image cannot be decoded. The message gives the reason, without the image's name."""


class Picture:
    """An image whose upright size is known, and whose pixels are decoded on request."""

    def __init__(self, image: Image.Image, orientation: int = 1) -> None:
        self._image = image
        self._turn = TO_UPRIGHT.get(orientation)
        self.size = (image.height, image.width) if self._turn and orientation > 4 else image.size

    def decode(self, spare_factor: float = 1) -> Image.Image:
        """A JPEG may come back smaller, by up to `spare_factor`, which saves most of the work."""
        image = self._image
        with _blaming_the_image():
            if spare_factor >= 2:
                width, height = (math.ceil(side / spare_factor) for side in image.size)
                image.draft(None, (width, height))
            image.load()
            if image.has_transparency_data:
                white = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(white, image.convert("RGBA"))
            if image.mode != "RGB":
                image = image.convert("RGB")
        return image if self._turn is None else image.transpose(self._turn)


@contextmanager
def opened(stored: Stored, config: DataConfig) -> Iterator[Picture]:
    """Open an image. This and `Picture.decode` raise UnreadableImage; other errors stay bugs."""
    with ExitStack() as stack:
        with _blaming_the_image():
            if isinstance(stored, np.ndarray):
                picture = Picture(Image.fromarray(to_8_bits(stored, config.value_range)))
            else:
                file = io.BytesIO(stored) if isinstance(stored, bytes) else open(stored, "rb")  # noqa: SIM115
                stack.enter_context(file)
                stack.enter_context(_without_pixel_limit())
                picture = _open_file(file, config)
        yield picture


@contextmanager
def _blaming_the_image() -> Iterator[None]:
    try:
        yield
    except (UnreadableImage, MemoryError):
        raise
    except Exception as error:  # Decoders raise many kinds of error on damaged data.
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise UnreadableImage(reason) from error


def _open_file(file: IO[bytes], config: DataConfig) -> Picture:
    try:
        image = Image.open(file, formats=_formats())
    except UnidentifiedImageError:
        file.seek(0)
        head = file.read(12)
        if head[:4] in TIFF_MAGIC:
            return _open_scientific_tiff(file, config)
        if head[4:8] == b"ftyp" and head[8:] in HEIC_BRANDS and "HEIF" not in _formats():
            raise UnreadableImage('HEIC needs the extra: pip install ".[heic]"') from None
        raise UnreadableImage("not an image of a known format" if head else "empty file") from None
    _check_size(image.width, image.height, config)
    tags = getattr(image, "tag_v2", {})
    if tags and not _pillow_reads_tiff_right(tags):
        return _open_scientific_tiff(file, config)

    if image.mode in ("I", "F") or image.mode.startswith("I;"):
        samples = np.asarray(image)
        flat = to_8_bits(samples, config.value_range)
        if "transparency" in image.info:
            flat = np.where(samples == image.info["transparency"], np.uint8(255), flat)
        if tags.get(TAG.PhotometricInterpretation) == 0:  # white is zero
            flat = 255 - flat
        return Picture(Image.fromarray(flat), _orientation(image))
    if (colours := _read_16_bit_colours(image, file)) is not None:
        return Picture(_from_samples(colours, config), _orientation(image))
    return Picture(image, _orientation(image))


def _orientation(image: Image.Image) -> int:
    if image.format != "TIFF":  # Pillow turns a TIFF upright by itself.
        # An image with damaged EXIF data is still usable.
        with suppress(SyntaxError, TypeError, ValueError):
            return int(image.getexif().get(TAG.Orientation, 1))
    return 1


def _check_size(width: int, height: int, config: DataConfig) -> None:
    if width * height > config.max_pixels:
        raise UnreadableImage(
            f"{width} by {height} pixels is more than data.max_pixels={config.max_pixels}"
        )


def _read_16_bit_colours(image: Any, file: IO[bytes]) -> NDArray[np.uint16] | None:
    """Return the samples of a 16-bit colour image, or None for any other image.

    Pillow keeps only the high bytes. Decoding again in the other byte order gives the low ones.
    """

    def raw_mode(tile: Any) -> str:
        return str(tile.args[0] if isinstance(tile.args, tuple) else tile.args)

    if image.format not in ("PNG", "TIFF") or not re.match("RGBA?;16", raw_mode(image.tile[0])):
        return None
    layout, order = raw_mode(image.tile[0]).split(";16")
    is_big = order == "B" or (order == "N" and sys.byteorder == "big")
    swapped = f"{layout};16{'L' if is_big else 'B'}"
    again: Any = Image.open(file, formats=[image.format])
    again.tile = [
        tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
        for tile in again.tile
    ]
    return np.asarray(np.asarray(image, np.uint16) << 8 | np.asarray(again), np.uint16)


def _pillow_reads_tiff_right(tags: Any) -> bool:
    description = str(tags.get(TAG.ImageDescription, ""))
    channels = re.search(r'^ImageJ=.*\nchannels=(\d+)|<OME.*?SizeC="(\d+)"', description, re.DOTALL)
    samples = tags.get(TAG.SamplesPerPixel, 1)
    if channels and int(channels[1] or channels[2]) > samples:
        raise UnreadableImage(
            f"its {channels[1] or channels[2]} channels lie on separate pages: save it as RGB"
        )
    # tifffile writes an (H, W, C) array of many channels as H pages, each W by C.
    if shape := re.match(r'\{"shape": \[(?:\d+, )*(\d+), (\d+), (\d+)\]', description):
        *sides, last = map(int, shape.groups())
        if samples == 1 and 1 < last <= min(sides) / 2:
            raise UnreadableImage(f"it has {last} channels: save it as grey or RGB")
    bits = max(tags.get(TAG.BitsPerSample, (1,)))
    kind = max(tags.get(TAG.SampleFormat, (1,)))
    # Pillow would drop channels that have no stated meaning.
    if 0 in tags.get(TAG.ExtraSamples, ()):
        return False
    if samples > 1:
        return bool(bits <= 8 or tags.get(TAG.PlanarConfiguration, 1) == 1)
    # Pillow reads uint32 as signed, and int8 as unsigned.
    return (bits, kind) not in ((32, 1), (8, 2))


def _open_scientific_tiff(file: IO[bytes], config: DataConfig) -> Picture:
    import tifffile

    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first
        _check_size(page.imagewidth, page.imagelength, config)
        count = page.samplesperpixel
        has_alpha = any(page.extrasamples)
        if count - has_alpha not in (1, 3):
            raise UnreadableImage(f"it has {count} channels: save it as grey or RGB")
        samples = page.asarray()
        if page.axes.startswith("S"):
            samples = np.moveaxis(samples, 0, -1)
        return Picture(_from_samples(samples, config), int(page.tags.valueof("Orientation", 1)))


def _from_samples(samples: NDArray[Any], config: DataConfig) -> Image.Image:
    if samples.ndim == 2 or samples.shape[2] == 3:
        return Image.fromarray(to_8_bits(samples, config.value_range))
    opaque = 1 if samples.dtype.kind == "f" else np.iinfo(samples.dtype).max
    colours = to_8_bits(samples[..., :-1], config.value_range)
    return Image.fromarray(np.dstack([colours, to_8_bits(samples[..., -1], (0, opaque))]))


@functools.cache
def _formats() -> list[str]:
    """List the allowed formats, because some of Pillow's other formats run external programs."""
    with suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.init()
    wanted = ("JPEG", "PNG", "TIFF", "WEBP", "AVIF", "BMP", "GIF", "HEIF")
    return [name for name in wanted if name in Image.OPEN]


_pillow_settings = threading.RLock()


@contextmanager
def _without_pixel_limit() -> Iterator[None]:
    """Lifts Pillow's own pixel limit, which is global and below a modern photo's size."""
    with _pillow_settings:
        before = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = before


def _new_lock() -> None:
    global _pillow_settings
    _pillow_settings = threading.RLock()


# A forked child needs a new lock, because another rank's thread may hold the old one.
os.register_at_fork(after_in_child=_new_lock)


def to_8_bits(samples: NDArray[Any], value_range: Sequence[float] | None) -> NDArray[np.uint8]:
    if samples.dtype == np.uint8:
        return samples
    low, high = value_range or _guess_range(samples)
    scaled = (samples.astype(np.float64) - low) * (255 / (high - low))
    return np.asarray(np.rint(np.nan_to_num(scaled, nan=0).clip(0, 255)), np.uint8)


def _guess_range(samples: NDArray[Any]) -> tuple[float, float]:
    is_float = samples.dtype.kind in "fb"
    finite = samples[np.isfinite(samples)] if is_float else samples
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 1)
    for white in [1] if is_float else [2**depth - 1 for depth in INTEGER_DEPTHS]:
        if low >= 0 and high <= white:
            return 0, white
    return low, high if high > low else low + 1
