"""From a stored image to upright RGB pixels."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import ExifTags, Image, ImageOps

from simclr.data.sources import Source
from simclr.errors import RunError


@contextmanager
def opened(source: Source, index: int) -> Iterator[Image.Image]:
    try:
        with source.open(index) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise RunError(
            f"Cannot read {source.name(index)}: {error}. Replace it with a readable image."
        ) from None


def upright_size(image: Image.Image) -> tuple[int, int]:
    """(width, height) once decoded, from the header alone."""
    # Pillow's TIFF reader reports the upright size by itself.
    turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation, 1) > 4
    return (image.height, image.width) if turned else image.size


def decode(image: Image.Image, spare_factor: float = 1) -> Image.Image:
    """A JPEG may come back smaller, by up to `spare_factor`, which saves most of its decoding."""
    if spare_factor >= 2:
        width, height = (math.ceil(side / spare_factor) for side in image.size)
        image.draft(None, (width, height))
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode in ("I", "F") or image.mode.startswith("I;"):
        raise ValueError("it has more than 8 bits a channel")  # convert() would clip it to white
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
