"""A file that is read in parts: as tiles, as frames, or as tiles of frames."""

import functools
import io
import math
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any, TypeVar

import numpy as np

from simclr.config.schema import DataConfig
from simclr.data.images import volumes
from simclr.data.images.decode import HEAD_BYTES, TIFF_MAGIC, Stored, is_dicom, opened
from simclr.data.images.picture import (
    Array,
    ArrayPicture,
    Box,
    Layout,
    Picture,
    UnreadableImage,
    check_size,
    decoding,
)
from simclr.data.images.windows import Plane, Windows, windows_of
from simclr.distributed.launch.watchdog import heartbeat
from simclr.files import checksum

T = TypeVar("T")

CACHE_BYTES = 64 * 2**20
# To tell whether a tile is empty, up to so many pixels along its side are looked at.
SAMPLES_A_SIDE, MAX_SAMPLES = 16, 2**24
MAX_DECODED = 2**27  # No more pixels are decoded for that. The sizes of segments tell the rest.
TISSUE_SHARE = 0.05  # Less than this is dust on the glass.
PIXELS_AT_ONCE = 2**22


class _Cache(threading.local):
    """It keeps what was used last, up to CACHE_BYTES, and always the very last."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}
        self._bytes = 0

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if key in self._values:
            self._values[key] = value = self._values.pop(key)
            return value  # type: ignore[no-any-return]
        self._values[key] = value = make()
        self._bytes += getattr(value, "nbytes", 1000)
        while self._bytes > CACHE_BYTES and len(self._values) > 1:
            self._bytes -= getattr(self._values.pop(next(iter(self._values))), "nbytes", 1000)
        return value


_headers, _pixels = _Cache(), _Cache()


@contextmanager
def in_parts(stored: Stored, config: DataConfig) -> Iterator["Parts"]:
    """The file is open only in this block. All in it raises UnreadableImage for a damaged one."""
    with ExitStack() as stack, decoding():
        if isinstance(stored, str):
            file: IO[bytes] = stack.enter_context(open(stored, "rb"))
            status = os.fstat(file.fileno())
            key: Hashable = stored, status.st_ino, status.st_size, status.st_mtime_ns
        else:
            content = stored if isinstance(stored, bytes) else stored.tobytes()
            # Closing it frees the content, to which a cached header still refers.
            file = stack.enter_context(io.BytesIO(content if isinstance(stored, bytes) else b""))
            key = len(content), checksum([content])
        yield Parts(stored, file, key, config)


class Parts:
    """A TIFF file is read by windows. Of any other, a whole frame is decoded, and kept a while."""

    def __init__(self, stored: Stored, file: IO[bytes], key: Hashable, config: DataConfig) -> None:
        self._stored = stored
        self._file = file
        self._key = key
        self._config = config
        self._head = file.read(HEAD_BYTES)
        file.seek(0)
        self.windows: Windows | None = None
        if self._head[:4] in TIFF_MAGIC:
            self.windows = _headers.get(key, lambda: windows_of(file))

    @functools.cached_property
    def layout(self) -> Layout:
        if self.windows:
            return self.windows.layout
        if is_dicom(self._head):
            return volumes.layout_of_dicom(self._file)
        with opened(self._stored, self._config) as picture:
            return Layout(picture.size, picture.frames)

    def read(self, box: Box, frame: int, scale: float = 1, step: int = 1) -> Picture:
        """A pixel of the result spans at most `scale` full ones, or `step` times as many."""
        if self.windows is None:
            whole = _pixels.get((self._key, frame), lambda: self._decoded(frame))
            return whole.cropped(box, step)
        level = self.windows.level_for(scale)
        factors = 2 * [own / full for own, full in zip(level.size, self.layout.size, strict=True)]
        left, top, right, bottom = (
            round(n * factor) for n, factor in zip(box, factors, strict=True)
        )
        check_size((right - left) // step, (bottom - top) // step, self._config)
        # Bands of rows keep a small copy of a huge level from needing all of it in memory.
        rows = step * math.ceil(PIXELS_AT_ONCE / step / max(1, right - left))
        bands = [Box(left, n, right, min(bottom, n + rows)) for n in range(top, bottom, rows)]
        of_planes = [
            np.concatenate([self._window(plane, band, step) for band in bands])
            for plane in self.windows.planes_of(level, frame)
        ]
        return self.windows.picture(of_planes, self._config)

    def small_copy(self, frame: int, scale: float) -> Picture:
        """Of the whole frame, with a pixel for about so many full ones along each side."""
        width, height = self.layout.size
        own = width / self.windows.level_for(scale).size[0] if self.windows else 1
        return self.read(Box(0, 0, width, height), frame, scale, max(1, round(scale / own)))

    def are_filled(self, boxes: Array, frame: int) -> Array:
        """For each box, whether it holds any data, or in a slide any tissue."""
        windows = self.windows
        with suppress(UnreadableImage), decoding():  # Reading will tell which tiles are damaged.
            if windows and (windows.is_slide or self.layout.is_scene or windows.page.nodata):
                return self._are_filled(windows, boxes, frame)
        return np.ones(len(boxes), bool)

    def _are_filled(self, windows: Windows, boxes: Array, frame: int) -> Array:
        size = np.array(self.layout.size)
        side = boxes[0, 2] - boxes[0, 0]
        plane = windows.planes_of(windows.levels[0], frame)[0]
        segments = self._filled_segments(windows, plane)
        may_be_filled = _shares(segments, boxes / np.tile(plane.segment_shape[::-1], 2)) > 0
        scale = max(side / SAMPLES_A_SIDE, math.sqrt(size.prod() / MAX_SAMPLES))
        if math.prod(windows.level_for(scale).size) > MAX_DECODED:
            return np.asarray(may_be_filled)
        small = self.small_copy(frame, scale)
        shares = _shares(_has_content(small, windows), boxes * np.tile(small.size / size, 2))
        if windows.is_slide and small.bands >= 3:
            return np.asarray(shares > TISSUE_SHARE)
        # A small copy loses small islands of data, so the tiles in doubt are read.
        is_filled = (shares > 0) & may_be_filled
        for number in np.flatnonzero(may_be_filled & ~is_filled)[: MAX_DECODED // side**2]:
            is_filled[number] = _has_content(self.read(Box(*boxes[number]), frame), windows).any()
        return np.asarray(is_filled)

    def _filled_segments(self, windows: Windows, plane: Plane) -> Array:
        """An empty segment is left out of the file, or else it is the one that compresses best."""
        is_filled = plane.counts > 0
        is_compressed = plane.page.compression > 1
        if is_compressed and is_filled.any():
            least = np.flatnonzero(plane.counts == plane.counts[is_filled].min())
            first = windows.picture([plane.decoded(self._file, least[0])], self._config)
            if not _has_content(first, windows).any():
                empty = plane.stored(self._file, least[0])
                is_filled[least] = [plane.stored(self._file, n) != empty for n in least.tolist()]
        if len(is_filled) != math.prod(plane.grid):
            return np.ones(plane.grid[1:], bool)
        return np.asarray(is_filled.reshape(plane.grid).any(0))

    def _window(self, plane: Plane, box: Box, step: int) -> Array:
        def decoded(number: int) -> Array:
            key = self._key, plane.page.offset, plane.offsets[number], number
            return _pixels.get(key, lambda: plane.decoded(self._file, number))

        if step == 1:
            return plane.window(self._file, box, decoded)
        heartbeat()
        return plane.window(self._file, box, decoded)[::step, ::step].copy()

    def _decoded(self, frame: int) -> ArrayPicture:
        with opened(self._stored, self._config, max(0, frame)) as picture:
            return picture.in_memory(self._config)


def _has_content(picture: Picture, windows: Windows) -> Array:
    values = picture.values(range(1, picture.bands + 1))
    if isinstance(picture, ArrayPicture) and picture.has_alpha:
        values *= picture.samples()[..., -1:] > 0
    if windows.is_slide and picture.bands >= 3 and not picture.is_deep:
        # Glass is pale and grey, and what the scanner has left out is black.
        brightest = values[..., :3].max(2)
        is_coloured = brightest - values[..., :3].min(2) > 12
        return np.asarray(is_coloured | ((brightest > 10) & (brightest < 170)))
    # Many scenes mark their gaps with zeros, and do not say so.
    return np.asarray((np.nan_to_num(values) != 0).any(2))


def _shares(mask: Array, boxes: Array) -> Array:
    """The mean of the mask over each box, from a summed-area table."""
    sums = np.pad(mask, ((1, 0), (1, 0))).cumsum(0, np.int32).cumsum(1, np.int32)
    limits = mask.shape[::-1]
    left, top = np.minimum(np.floor(boxes[:, :2]), np.subtract(limits, 1)).astype(int).T
    right, bottom = np.minimum(np.ceil(boxes[:, 2:]), limits).astype(int).T
    totals = sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
    return np.asarray(totals / ((right - left) * (bottom - top)))
