"""TIFF, as tifffile parses it: which of a file's axes are bands, and what its values mean."""

import io
import logging
import math
from collections.abc import Callable
from typing import IO, Any

import numpy as np
import tifffile
from PIL import Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from simclr.config.schema import DataConfig
from simclr.data.images.picture import (
    FIRST_FRAME,
    Array,
    ArrayPicture,
    Meaning,
    Picture,
    PillowPicture,
    UnreadableImage,
    check_size,
)

PLAIN_MODELS = PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE
TAG_ANY_BAND_AS_ALPHA = ("tifffile", "InsightToolkit")

# tifffile would remark on an odd tag at every read, in every epoch.
logging.getLogger("tifffile").setLevel(logging.CRITICAL)


def open_tiff(file: IO[bytes], config: DataConfig) -> Picture:
    tiff: Any = tifffile.TiffFile(file)
    if not tiff.pages:
        raise UnreadableImage("the TIFF file holds no image, or is cut short")
    page = tiff.pages.first
    check_size(page.imagewidth, page.imagelength, config, page.samplesperpixel)
    tags = tags_of(page)
    if (palette := palette_of(tiff)) is not None:
        rgb = palette[_samples_of(page)[..., 0].astype(np.intp)]
        applied = ["converted to RGB"]
        return ArrayPicture.of(rgb, config, applied=applied, **tags | {"no_data": None})
    is_alpha = has_alpha(page, lambda: _samples_of(page))
    is_premultiplied = page.extrasamples == (EXTRASAMPLE.ASSOCALPHA,) and page.dtype == np.uint8
    if page.photometric not in PLAIN_MODELS or (is_alpha and is_premultiplied):
        # tifffile converts no colour model, such as CMYK. Pillow does, and turns the image upright.
        file.seek(0)
        return PillowPicture(Image.open(file, formats=["TIFF"]))
    return ArrayPicture(
        **(_bands_across_pages(tiff, config) or _bands_of_first_page(tiff, is_alpha)),
        dtype=np.dtype(np.uint8) if page.bitspersample < 8 else page.dtype,
        config=config,
        **tags,
    )


def tags_of(page: Any) -> dict[str, Any]:
    """What its values mean, as fields of an ArrayPicture."""
    marked = page.tags.valueof("GDAL_NODATA")
    return {
        "format": "TIFF",
        "orientation": int(page.tags.valueof("Orientation", 1)),
        "no_data": float(marked.replace(",", ".")) if marked else None,
        "white_is_zero": page.tags.valueof("PhotometricInterpretation") == PHOTOMETRIC.MINISWHITE,
    }


def palette_of(tiff: Any) -> Array | None:
    page = tiff.pages.first
    # The palette of ImageJ's channels only tints them on the screen.
    if page.photometric != PHOTOMETRIC.PALETTE or "C" in tiff.series[0].axes:
        return None
    # A palette has 16 bits, but some programs fill only the lower 8.
    colours: Array = (page.colormap.T >> (8 if page.colormap.max() > 255 else 0)).astype(np.uint8)
    colours[np.arange(len(colours)) == tags_of(page)["no_data"]] = 0
    return colours


def _samples_of(page: Any) -> Array:
    """(H, W, samples), whether they are interleaved or planar."""
    planes, _, height, width, interleaved = page.shaped
    samples: Array = page.asarray(maxworkers=1).reshape(page.shaped)[:, 0]
    return np.moveaxis(samples, 0, -1).reshape(height, width, planes * interleaved)


def widened(samples: Array, page: Any) -> Array:
    """Samples of fewer than 8 bits are stretched to 8."""
    if page.bitspersample < 8:
        return np.asarray(np.rint(samples * (255 / (2**page.bitspersample - 1))), np.uint8)
    return samples


def has_alpha(page: Any, read_some: Callable[[], Array]) -> bool:
    """Some writers tag any extra band as alpha. Real alpha is mostly opaque or clear."""
    if page.samplesperpixel == 1 or not any(page.extrasamples[-1:]):
        return False
    if not (page.software.startswith(TAG_ANY_BAND_AS_ALPHA) or page.is_geotiff):
        return True
    band = widened(read_some(), page)[..., -1]
    is_opaque = band == (1 if band.dtype.kind == "f" else np.iinfo(band.dtype).max)
    return bool(is_opaque.any() and (is_opaque | (band == 0)).mean() >= 0.5)


def meaning_of(page: Any, bands: int) -> Meaning:
    is_rgb = page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
    return Meaning.COLOUR if is_rgb or bands == 1 else Meaning.BANDS


def _bands_of_first_page(tiff: Any, has_alpha: bool) -> dict[str, Any]:
    page = tiff.pages.first
    count = page.samplesperpixel
    has_frames = math.prod(tiff.series[0].shape) > page.imagelength * page.imagewidth * count
    return {
        "read": lambda: widened(_samples_of(page), page),
        "shape": (page.imagelength, page.imagewidth, count),
        "meaning": meaning_of(page, count - has_alpha),
        "has_alpha": has_alpha,
        "applied": [FIRST_FRAME] if has_frames else [],
    }


def _bands_across_pages(tiff: Any, config: DataConfig) -> dict[str, Any] | None:
    first = tiff.pages.first
    series = tiff.series[0]
    if first.samplesperpixel > 1 or first.bitspersample < 8:
        return None
    require_one_file(series)
    axes, shape = _squeezed(series)
    if has_rows_as_pages(series):
        axes = axes[:-3] + "YXC"
    if "C" in axes and "Y" in axes and "X" in axes:
        check_size(first.imagewidth, first.imagelength, config, series.size // first.size)
        return _bands_of_series(series, axes, shape)
    # Overviews and masks are no bands.
    alike = [page for page in tiff.pages if (page.shape, page.dtype) == (first.shape, first.dtype)]
    pages = [page.aspage() for page in alike if not page.aspage().is_mask]
    if len(pages) < 2:
        return None
    return {
        "read": lambda: np.concatenate([_samples_of(page) for page in pages], axis=2),
        "read_first_page": lambda: _samples_of(first),
        "shape": (first.imagelength, first.imagewidth, len(pages)),
        "meaning": Meaning.FRAMES if "Z" in axes or "T" in axes else Meaning.PAGES,
    }


def require_one_file(series: Any) -> None:
    if series.is_multifile or any(page is None for page in series):
        raise UnreadableImage("its pages lie in several files. Save them in one")


def has_rows_as_pages(series: Any) -> bool:
    """Told nothing, tifffile stores an (H, W, bands) array as H pages."""
    axes, shape = _squeezed(series)
    if series.kind != "shaped" or not axes.endswith("QYX"):
        return False
    height, width, bands = shape[-3:]
    return bands <= min(height, width) / 2 or height == width != bands


def _squeezed(series: Any) -> tuple[str, list[int]]:
    """The letters and the lengths of the axes that are longer than 1."""
    axes = "".join(axis for axis, n in zip(series.axes, series.shape, strict=True) if n > 1)
    return axes, [n for n in series.shape if n > 1]


def _bands_of_series(series: Any, axes: str, shape: list[int]) -> dict[str, Any]:
    """Of slices and moments, the first is read."""
    kept = [axis for axis in axes if axis in "YXC"]
    first_frame = tuple(slice(None) if axis in kept else 0 for axis in axes)

    def read() -> Array:
        samples = series.asarray(maxworkers=1).reshape(shape)[first_frame]
        return np.transpose(samples, [kept.index(axis) for axis in "YXC"])

    return {
        "read": read,
        "shape": tuple(shape[axes.index(axis)] for axis in "YXC"),
        "applied": [FIRST_FRAME] if len(kept) < len(axes) else [],
    }


def as_tiff(picture: ArrayPicture, size: tuple[int, int]) -> bytes:
    """A file with all of the picture's bands and their values, scaled down to `size` if need be."""
    samples = picture.samples()
    if size != picture.size:
        samples = _resized(samples, size, picture.no_data)
    if samples.dtype == bool:  # TIFF would store single bits, which are read as 0 and 255.
        samples = samples.astype(np.float32)
    grey = "miniswhite" if picture.white_is_zero else "minisblack"
    is_rgb = picture.meaning is Meaning.COLOUR and picture.bands >= 3
    options: dict[str, Any] = {"photometric": "rgb" if is_rgb else grey, "metadata": None}
    if picture.read_first_page:
        samples = np.moveaxis(samples, 2, 0)
        options["metadata"] = {"axes": "ZYX" if picture.meaning is Meaning.FRAMES else "QYX"}
    elif samples.shape[2] == 1:
        samples = samples[..., 0]
    else:
        extra = ["unspecified"] * (picture.bands - (3 if is_rgb else 1))
        options["extrasamples"] = [*extra, "unassalpha"] if picture.has_alpha else extra
        options["planarconfig"] = "contig"
    if picture.no_data is not None:
        options["extratags"] = [("GDAL_NODATA", "s", 0, f"{picture.no_data:.17g}", True)]
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, samples, software="simclr-vit", **options)
    return buffer.getvalue()


def _resized(samples: Array, size: tuple[int, int], no_data: float | None) -> Array:
    """A pixel that any missing value reaches is missing too."""
    values = samples.astype(np.float32)
    if no_data is not None:
        values[samples == no_data] = np.nan
    planes = map(Image.fromarray, np.moveaxis(values, 2, 0))
    small = np.dstack(
        [np.asarray(plane.resize(size, Image.Resampling.BILINEAR)) for plane in planes]
    )
    if samples.dtype.kind in "fb":
        return small
    return np.asarray(np.rint(np.nan_to_num(small, nan=no_data or 0)), samples.dtype)
