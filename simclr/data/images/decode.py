"""Opening a stored image, whatever its format: the one reader of training and evaluation."""

import functools
import io
import os
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from simclr.config.schema import DataConfig
from simclr.data.images.picture import (
    Array,
    ArrayPicture,
    Meaning,
    Picture,
    PillowPicture,
    UnreadableImage,
    check_size,
    decoding,
)
from simclr.data.images.tiff import open_tiff
from simclr.data.images.volumes import is_nifti, open_dicom, open_nifti
from simclr.files import checksum

Stored = str | bytes | Array  # It is a path, a file's content, or samples.

CHECKED_BYTES = 2**15  # A file's checksum covers so many at its start, its middle and its end.
HEAD_BYTES = 132
TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
HEIC_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
PNG_DEPTH = 24  # This byte of a PNG file holds the bits of a sample.


@contextmanager
def opened(stored: Stored, config: DataConfig, frame: int = 0) -> Iterator[Picture]:
    """Open an image. This and its methods raise UnreadableImage; other errors stay bugs."""
    with ExitStack() as stack:
        with decoding():
            if isinstance(stored, np.ndarray):
                picture: Picture = ArrayPicture.of(stored, config)
            else:
                file = io.BytesIO(stored) if isinstance(stored, bytes) else open(stored, "rb")  # noqa: SIM115
                stack.enter_context(file)
                stack.enter_context(_with_our_limits())
                picture = _open_file(file, config, frame)
        yield picture


def checksum_of_image(stored: Stored) -> int:
    if not isinstance(stored, str):
        return checksum([stored if isinstance(stored, bytes) else stored.tobytes()])
    with open(stored, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        starts = (0, max(0, size - CHECKED_BYTES) // 2, max(0, size - CHECKED_BYTES))
        parts = [os.pread(file.fileno(), CHECKED_BYTES, start) for start in starts]
    return checksum(parts, start=size % 2**32)


def is_dicom(head: bytes) -> bool:
    """Without its preamble, a file starts with one of the first tags of group 2 or 8."""
    return head[128:132] == b"DICM" or re.match(rb"[\x02\x08]\0[\0-\x18]\0", head) is not None


def _open_file(file: IO[bytes], config: DataConfig, frame: int) -> Picture:
    head = file.read(HEAD_BYTES)
    file.seek(0)
    if is_dicom(head):
        return open_dicom(file, config, frame)
    if is_nifti(head):
        return open_nifti(file, config, frame)
    if head[:4] in TIFF_MAGIC:
        return open_tiff(file, config)
    try:
        image = Image.open(file, formats=_formats())
    except UnidentifiedImageError:
        if head[4:8] == b"ftyp" and head[8:12] in HEIC_BRANDS and "HEIF" not in _formats():
            raise UnreadableImage('HEIC needs the extra: pip install ".[heic]"') from None
        raise UnreadableImage("not an image of a known format" if head else "empty file") from None
    check_size(image.width, image.height, config)
    if image.format == "PNG" and head[PNG_DEPTH] == 16:
        return _open_deep_png(file, orientation_of(image), config)
    return PillowPicture(image, orientation_of(image))


def orientation_of(image: Image.Image) -> int:
    # An image with damaged EXIF data is still usable.
    with suppress(SyntaxError, TypeError, ValueError):
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def _open_deep_png(file: IO[bytes], orientation: int, config: DataConfig) -> Picture:
    """Pillow would keep only the high bytes of colours."""
    import imagecodecs

    file.seek(0)
    samples = np.atleast_3d(imagecodecs.png_decode(file.read()))
    has_alpha = samples.shape[2] in (2, 4)
    return ArrayPicture.of(
        samples,
        config,
        format="PNG",
        meaning=Meaning.COLOUR,
        has_alpha=has_alpha,
        orientation=orientation,
    )


@functools.cache
def _formats() -> list[str]:
    """List the allowed formats, because some of Pillow's other formats run external programs."""
    with suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.init()
    wanted = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "HEIF")
    return [name for name in wanted if name in Image.OPEN]


_pillow_settings = threading.RLock()


@contextmanager
def _with_our_limits() -> Iterator[None]:
    """Pillow's own limits are global, and too low for large photos and an editor's metadata."""
    with _pillow_settings:
        pixels = Image.MAX_IMAGE_PIXELS
        chunk = PngImagePlugin.MAX_TEXT_CHUNK
        Image.MAX_IMAGE_PIXELS = None
        PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # 64 MiB for all chunks
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = pixels
            PngImagePlugin.MAX_TEXT_CHUNK = chunk


def _new_lock() -> None:
    global _pillow_settings
    _pillow_settings = threading.RLock()


# A forked child needs a new lock, because another rank's thread may hold the old one.
os.register_at_fork(after_in_child=_new_lock)
