"""Windows of a TIFF file of any size. Only the strips or tiles that a window touches are read."""

import itertools
import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, NamedTuple

import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC

from simclr.config.schema import DataConfig
from simclr.data.images import tiff as whole
from simclr.data.images.picture import (
    Array,
    ArrayPicture,
    Box,
    Layout,
    Meaning,
    UnreadableImage,
    decoding,
)

# Tiles that people have cut themselves are rarely larger. With overviews, half of it is a scene.
LARGE_SIDE = 1024
MICRONS = {"nm": 1e-3, "mm": 1e3, "cm": 1e4}  # All other units are spellings of a micron.
METRES_A_DEGREE, METRES_A_FOOT = 111_320, 0.3048
GEOGRAPHIC, FEET = 2, (9002, 9003)  # These are values of GeoTIFF's keys.
PIXEL_SCALE, TIEPOINTS, TRANSFORMATION = 33550, 33922, 34264
KEYS, DOUBLE_PARAMS, ASCII_PARAMS = 34735, 34736, 34737
GEO_TAGS = (PIXEL_SCALE, TIEPOINTS, TRANSFORMATION, KEYS, DOUBLE_PARAMS, ASCII_PARAMS)


class Plane(NamedTuple):
    """A page, without its file. It is cut into segments, which are strips or tiles."""

    page: Any  # This has the shape, and decodes.
    offsets: Array
    counts: Array

    @property
    def segment_shape(self) -> tuple[int, int]:
        page = self.page
        if page.is_tiled:
            return page.tilelength, page.tilewidth
        return min(page.rowsperstrip, page.imagelength), page.imagewidth

    @property
    def grid(self) -> tuple[int, int, int]:
        """How many segments there are: by separate sample, down, and across."""
        tall, wide = self.segment_shape
        separate, _, height, width, _ = self.page.shaped
        return separate, math.ceil(height / tall), math.ceil(width / wide)

    def stored(self, file: IO[bytes], number: int) -> bytes:
        file.seek(self.offsets[number])
        return file.read(self.counts[number])

    def decoded(self, file: IO[bytes], number: int) -> Array:
        """(height, width, samples)"""
        page = self.page
        if not self.counts[number]:  # A sparse file leaves out the segments that have no data.
            shape = *self.segment_shape, page.shaped[-1]
            return np.broadcast_to(np.array(page.nodata, page.dtype), shape)
        segment, *_ = page.decode(self.stored(file, number), number, jpegtables=page.jpegtables)
        return np.asarray(segment[0])

    def window(self, file: IO[bytes], box: Box, decoded: Callable[[int], Array]) -> Array:
        """(height, width, samples). `decoded` gives a segment by its number."""
        left, top, right, bottom = box
        separate, _, height, width, interleaved = self.page.shaped
        out = np.empty((separate, bottom - top, right - left, interleaved), self.page.dtype)
        if self.page.is_final:  # It is uncompressed, and one strip may hold all of it.
            stored = out.dtype.newbyteorder(self.page.parent.byteorder)
            for sample, row in itertools.product(range(separate), range(top, bottom)):
                pixel = (sample * height + row) * width + left
                file.seek(self.offsets[0] + pixel * interleaved * out.itemsize)
                values = np.frombuffer(file.read(out[0, 0].nbytes), stored)
                out[sample, row - top] = values.reshape(out.shape[2:])
            return np.concatenate(out, axis=2)
        tall, wide = self.segment_shape
        _, down, across = self.grid
        rows = range(top // tall, math.ceil(bottom / tall))
        columns = range(left // wide, math.ceil(right / wide))
        for sample, row, column in itertools.product(range(separate), rows, columns):
            segment = decoded((sample * down + row) * across + column)
            y, y_in_segment = _overlap(top, bottom, row * tall, tall)
            x, x_in_segment = _overlap(left, right, column * wide, wide)
            out[sample, y, x] = segment[y_in_segment, x_in_segment]
        return out[0] if separate == 1 else np.concatenate(out, axis=2)


def _overlap(start: int, end: int, segment_start: int, length: int) -> tuple[slice, slice]:
    """Where a window and a segment overlap along one axis, as seen from each."""
    first = max(start, segment_start)
    last = min(end, segment_start + length)
    return slice(first - start, last - start), slice(first - segment_start, last - segment_start)


class Level(NamedTuple):
    """One resolution of a pyramid."""

    planes: list[list[Plane]]  # These are by frame, and then by channel.

    @property
    def size(self) -> tuple[int, int]:
        page = self.planes[0][0].page
        return page.imagewidth, page.imagelength


class Windows:
    """All that a file's header says. It holds no handle, so many of these may be kept."""

    def __init__(self, tiff: Any, file: IO[bytes]) -> None:
        first = tiff.series[0]
        self.page = page = first.keyframe
        # Further series of the same shape, such as a microscope's other positions, add frames.
        alike = [n for n in tiff.series if (n.shape, n.dtype) == (first.shape, first.dtype)]
        pyramids = [each.levels for each in alike if not each.keyframe.is_mask]
        self.levels = [
            Level([frame for series in of_all for frame in _planes(series)])
            for of_all in zip(*pyramids, strict=False)
        ]
        frames = self.levels[0].planes
        is_scene = bool(page.is_geotiff)
        self.is_slide = page.is_svs or (len(self.levels) > 1 and not is_scene)
        self.geo_tags = {code: page.tags[code].value for code in GEO_TAGS if code in page.tags}
        self.geo_keys = page.geotiff_tags or {}
        self._tags = whole.tags_of(page)
        self._palette = whole.palette_of(tiff)
        pages = None
        if frames[1:] and page.samplesperpixel == len(frames[0]) == 1 and self._palette is None:
            pages = Meaning.FRAMES if set(first.axes) & set("ZT") else Meaning.PAGES
        size = self.levels[0].size
        least_side = LARGE_SIDE / 2 if is_scene and self.levels[1:] else LARGE_SIDE
        is_large = page.is_svs or ((is_scene or self.is_slide) and max(size) > least_side)
        self.layout = Layout(size, len(frames), pages, self._pixel_size(tiff), is_scene, is_large)
        self._has_alpha = whole.has_alpha(page, lambda: self._some_pixels(file))
        planes = [plane for level in self.levels for own in level.planes for plane in own]
        self.nbytes = 30_000 + sum(500 + 100 * len(plane.offsets) for plane in planes)

    def level_for(self, scale: float) -> Level:
        """The coarsest level in which a pixel spans at most so many full ones."""
        least_width = 0.99 * self.layout.size[0] / max(1, scale)  # Their sizes are rounded.
        fine_enough = (level for level in self.levels if level.size[0] >= least_width)
        return min(fine_enough, key=lambda level: level.size)

    def planes_of(self, level: Level, frame: int) -> list[Plane]:
        """Without a frame, which is -1, any grey pages are bands."""
        if frame < 0 and self.layout.pages:
            return [plane for (plane,) in level.planes]
        return level.planes[max(0, frame)]

    def picture(self, of_planes: list[Array], config: DataConfig) -> ArrayPicture:
        samples = np.concatenate(of_planes, axis=2) if of_planes[1:] else of_planes[0]
        if self._palette is not None:
            return ArrayPicture.of(self._palette[samples[..., 0].astype(np.intp)], config)
        has_alpha = self._has_alpha
        meaning = whole.meaning_of(self.page, samples.shape[2] - has_alpha)
        samples = whole.widened(samples, self.page)
        return ArrayPicture.of(samples, config, meaning=meaning, has_alpha=has_alpha, **self._tags)

    def _some_pixels(self, file: IO[bytes]) -> Array:
        """From all over the image, as (1, pixels, samples)."""
        plane = self.levels[-1].planes[0][0]
        width, height = self.levels[-1].size
        found = [np.empty((1, 0, self.page.samplesperpixel), self.page.dtype)]
        for left, top in itertools.product(*(range(0, n, 1 + n // 6) for n in (width, height))):
            box = Box(left, top, min(width, left + 256), top + 1)
            with suppress(UnreadableImage), decoding():
                found.append(plane.window(file, box, lambda number: plane.decoded(file, number)))
        return np.concatenate(found, axis=1)

    def _pixel_size(self, tiff: Any) -> float | None:
        """In metres for a scene, and else in microns."""
        if keys := self.geo_keys:
            is_in_degrees = keys.get("GTModelTypeGeoKey") == GEOGRAPHIC
            unit = METRES_A_FOOT if keys.get("ProjLinearUnitsGeoKey") in FEET else 1
            steps = keys.get("ModelPixelScale", [0])[:1]
            steps = [row[0] for row in keys.get("ModelTransformation", [])[:2]] or steps
            return math.hypot(*steps) * (METRES_A_DEGREE if is_in_degrees else unit) or None
        description = self.page.description
        if found := re.search(r'(?:MPP = |PhysicalSizeX=")([\d.eE+-]+)', description):
            unit_name = re.search(r'PhysicalSizeXUnit="(\w+)"', description)
            return float(found[1]) * MICRONS.get(unit_name[1] if unit_name else "", 1)
        with suppress(ZeroDivisionError):
            if name := (tiff.imagej_metadata or {}).get("unit"):
                return float(MICRONS.get(name, 1) / self.page.resolution[0])
            if self.page.resolutionunit == tifffile.RESUNIT.CENTIMETER:
                return float(MICRONS["cm"] / self.page.resolution[0])
        return None


def windows_of(file: IO[bytes]) -> Windows | None:
    """None stands for a file that only the whole-file reader understands."""
    tiff: Any = tifffile.TiffFile(file)
    page = tiff.pages.first
    is_jpeg = page.photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG
    is_plain = is_jpeg or page.photometric in whole.PLAIN_MODELS
    is_flat = page.imagedepth == 1 and not whole.has_rows_as_pages(tiff.series[0])
    is_upright = page.tags.valueof("Orientation", 1) == 1
    return Windows(tiff, file) if is_plain and is_flat and is_upright else None


def _planes(series: Any) -> list[list[Plane]]:
    whole.require_one_file(series)
    page = series.keyframe
    assert page.decode  # tifffile makes its decoder now, for which it may look into the file.
    count = series.size // page.size
    if series.dataoffset is not None:  # ImageJ describes only the first page of a large stack.
        starts = series.dataoffset + page.nbytes * np.arange(count)
        planes = [Plane(page, np.array([start]), np.array([page.nbytes])) for start in starts]
    else:
        planes = [Plane(page, np.array(n.dataoffsets), np.array(n.databytecounts)) for n in series]
    # The first axes run across pages, and the others lie within one.
    across_pages = np.cumprod([1, *series.shape]).tolist().index(count)
    numbers = np.arange(count).reshape(series.shape[:across_pages])
    if (channels := series.axes.find("C", 0, across_pages)) < 0:
        return [[plane] for plane in planes]
    by_frame = np.moveaxis(numbers, channels, -1).reshape(-1, series.shape[channels])
    return [[planes[number] for number in frame] for frame in by_frame]
