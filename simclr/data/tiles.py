"""Which files are cut into tiles or frames, and the rows that a listing then has."""

import math
import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from simclr.config.schema import DataConfig
from simclr.data.images.decode import Stored
from simclr.data.images.parts import Parts, in_parts
from simclr.data.images.picture import Array, Box, Layout, Meaning, UnreadableImage
from simclr.data.labels.layout import HELD_OUT, split_named
from simclr.data.labels.names import ALWAYS_IN_PARTS, MAY_HAVE_PARTS, is_image
from simclr.data.labels.table import refuse_slips
from simclr.data.sources.base import Listing, Mark, Source
from simclr.distributed.launch.watchdog import heartbeat
from simclr.errors import SettingsError, UnclearLabels

DEFAULT_SIDE = 256
# Opening a million small files would take minutes. So if a sample of so many has no parts, only
# those of at least this size are opened.
SAMPLED_FILES, LARGE_BYTES = 500, 2**22
MAX_ROWS = 20_000_000
NO_FRAME = -1
WHOLE_FILE = [0, 0, 0, 0, NO_FRAME]  # This is the box and the frame of a file that is not cut.


class Grid(NamedTuple):
    """A file's tiles. The last of a row or a column moves back, so that it is whole too."""

    size: tuple[int, int]
    side: int
    frames: list[int]

    def starts(self, axis: int) -> Array:
        length = self.size[axis]
        return np.arange(0, length, self.side).clip(max=max(0, length - self.side))

    @property
    def shape(self) -> tuple[int, int, int]:
        across, down = (math.ceil(length / self.side) for length in self.size)
        return len(self.frames), down, across

    def boxes(self) -> Array:
        """Those of one frame, row by row."""
        corners = np.stack(np.meshgrid(self.starts(0), self.starts(1)), axis=-1).reshape(-1, 2)
        return np.hstack([corners, np.minimum(corners + self.side, self.size)])


def side_of_tiles(config: DataConfig) -> int:
    return config.tile if isinstance(config.tile, int) else DEFAULT_SIDE


def shifted(box: Box, shift: float, size: tuple[int, int]) -> Box:
    """A shift from -1 to 0 moves a tile across, and one from 0 to 1 down, by up to half its side.

    A move in both directions would have twice as many of the file's own tiles decoded.
    """
    if not shift:
        return box
    axis = int(shift > 0)
    start, end = box[axis], box[axis + 2]
    distance = min(max(round((abs(shift) - 0.5) * (end - start)), -start), size[axis] - end)
    return Box(*(edge + distance * (place % 2 == axis) for place, edge in enumerate(box)))


def cut_into_parts(listing: Listing, source: Source, config: DataConfig, is_val: bool) -> Listing:
    """Of a file with labelled boxes, data.val_root takes only the tiles in those."""

    def stored(row: int) -> Stored:
        heartbeat()
        locator = [] if listing.locators is None else listing.locators[row].tolist()
        return source.read(listing.names[row], locator)

    grids = _grids(listing, stored, config)
    whole = (name for row, name in enumerate(listing.names) if row not in grids)
    uncut = [listing.marks[name] for name in whole if name in listing.marks]
    several = [
        (own[0].line, own[-1].line) for own in uncut if len({n.label for n in own} - {""}) > 1
    ]
    refuse_slips(several, len(listing.names), config, "the list")
    if any(not math.isnan(own[0].place[0]) for own in uncut):
        listing.notes.append("a box labels its whole file, unless data.tile cuts it into tiles")
    if not grids:
        return listing
    count = sum(math.prod(grid.shape) for grid in grids.values())
    if count > MAX_ROWS:
        raise SettingsError(
            f"These files make {count:,} tiles, and the limit is {MAX_ROWS:,}. Raise data.tile or "
            "data.pixel_size, or take fewer files."
        )
    # Where all files have one id, as after some anonymisers, it tells nothing.
    ids = {mark.group for own in listing.marks.values() for mark in own}.union(listing.groups or [])
    has_ids = len(ids - {""}) > 1

    def with_group(mark: Mark, name: str) -> Mark:
        """A score keeps a file's parts on one side. Of a single file, it can keep each box's."""
        of_box = f"{name}, line {mark.line}" if mark.line else ""
        own = name if listing.names[1:] else of_box
        return mark if has_ids and mark.group else mark._replace(group=own)

    places = []
    marks: list[Mark] = []
    empty = 0
    columns = (listing.labels, listing.splits, listing.groups)
    for row, name in enumerate(listing.names):
        of_file = Mark(0, [], *(own[row] if own else "" for own in columns))
        if row not in grids:
            places.append(np.array([[row, *WHOLE_FILE]]))
            marks.append(with_group(of_file, name))
            continue
        with in_parts(stored(row), config) as parts:
            own_places, is_kept = _places(grids[row], parts)
        empty += np.sum(~is_kept)
        own_marks, owners = _marks(grids[row], name, of_file, listing.marks.get(name, []))
        own_marks = [with_group(mark, name) for mark in own_marks]
        if is_val and own_marks[1:]:
            is_kept &= owners > 0
        places.append(np.insert(own_places[is_kept], 0, row, axis=1))
        marks += [own_marks[owner] for owner in owners[is_kept]]
    every = np.concatenate(places)
    if not len(every):
        raise SettingsError(
            f"All {count:,} tiles are empty. Check the files, such as {listing.names[0]}."
        )
    groups = [] if config.group_column == "none" else [mark.group for mark in marks]
    holds_out = any(split_named(n.split) in HELD_OUT for own in listing.marks.values() for n in own)
    return replace(
        listing.only(every[:, 0].tolist()),
        places=every[:, 1:],
        labels=[mark.label for mark in marks],
        splits=[mark.split for mark in marks],
        groups=groups or None,
        details=listing.details | {"may_shift": not holds_out},
        notes=[*_notes(list(grids.values()), empty), *listing.notes],
    )


def _grids(
    listing: Listing, stored: Callable[[int], Stored], config: DataConfig
) -> dict[int, Grid]:
    """By row, for the files that have several parts."""
    names = listing.names
    is_asked = config.tile != "auto" or config.pixel_size is not None
    if config.tile == "none" or listing.kind == "noise":
        return {}
    layouts: dict[int, Layout] = {}

    def look_at(rows: list[int]) -> dict[int, Grid]:
        for row in sorted(set(rows) - layouts.keys()):
            with suppress(OSError, UnreadableImage), in_parts(stored(row), config) as parts:
                layouts[row] = parts.layout  # An unreadable file stays whole, and is skipped later.
        are_bands = _pages_are_bands(list(layouts.values()), config)
        grids = {}
        for row, layout in layouts.items():
            is_stack = layout.frames > 1 and layout.pages not in are_bands
            is_tiled = is_asked or layout.is_large or math.prod(layout.size) > config.max_pixels
            side = _side(layout, names[row], config) if is_tiled else max(layout.size)
            grid = Grid(layout.size, side, list(range(layout.frames)) if is_stack else [NO_FRAME])
            if math.prod(grid.shape) > 1:
                grids[row] = grid
        return grids

    def is_likely(row: int) -> bool:
        if names[row].lower().endswith(ALWAYS_IN_PARTS):
            return True
        with suppress(OSError):
            return listing.kind == "files" and os.path.getsize(str(stored(row))) >= LARGE_BYTES
        return False

    rows = [
        row
        for row, name in enumerate(names)
        if is_asked or name.lower().endswith(MAY_HAVE_PARTS) or not is_image(name)
    ]
    sample = rows[:: 1 + len(rows) // SAMPLED_FILES] + list(filter(is_likely, rows))
    return look_at(rows) if is_asked or look_at(sample) else {}


def _pages_are_bands(layouts: list[Layout], config: DataConfig) -> list[Meaning]:
    """The kinds of grey pages that are one image's bands. Others are a stack of images."""
    if config.bands:
        takes_several = config.bands == "all" or max(config.bands) > 1
        return [Meaning.PAGES, Meaning.FRAMES] * takes_several
    # Pages of no stated meaning are bands if nearly all files have equally many.
    counts = Counter(layout.frames for layout in layouts if layout.pages is Meaning.PAGES)
    return [Meaning.PAGES] * (max(counts.values(), default=0) >= max(2, 0.9 * len(layouts)))


def _side(layout: Layout, name: str, config: DataConfig) -> int:
    """In the file's full pixels."""
    if config.pixel_size is None:
        return side_of_tiles(config)
    if layout.pixel_size is None:
        raise SettingsError(f"{name} does not record its pixels' size. Add data.pixel_size=null.")
    return max(1, round(side_of_tiles(config) * config.pixel_size / layout.pixel_size))


def _places(grid: Grid, parts: Parts) -> tuple[Array, Array]:
    """Each tile's box and frame, and whether it holds anything."""
    boxes = grid.boxes()
    places = np.concatenate([np.insert(boxes, 4, frame, axis=1) for frame in grid.frames])
    if len(boxes) == 1:
        return places, np.ones(len(places), bool)
    return places, np.concatenate([parts.are_filled(boxes, frame) for frame in grid.frames])


def _marks(grid: Grid, name: str, of_file: Mark, marks: list[Mark]) -> tuple[list[Mark], Array]:
    """What is known of a file's tiles, and for each tile the position of its own mark.

    A tile takes the mark of a box that holds its centre. Of several, that is the one most like it.
    """
    owners = np.zeros(grid.shape, np.int64)
    if not marks:
        return [of_file], owners.ravel()
    splits = {mark.split for mark in marks}
    # A label or a held-out split wins a tie, so such marks come first.
    marks = sorted(marks, key=lambda n: (split_named(n.split) not in HELD_OUT, not n.label))
    marks = [Mark(0, [], "", min(splits) if len(splits) == 1 else "", ""), *marks]
    split = "" if any(splits) else of_file.split
    marks = [n._replace(split=n.split or split, group=n.group or of_file.group) for n in marks]
    claims = [_claim(mark, grid, name) for mark in marks[1:]]
    best = np.zeros(grid.shape)
    for number, (tiles, likeness) in enumerate(claims, 1):
        owners[tiles] = np.where(likeness > best[tiles], number, owners[tiles])
        best[tiles] = np.maximum(likeness, best[tiles])
    for mark, (tiles, likeness) in zip(marks[1:], claims, strict=True):
        for rival in np.unique(owners[tiles][np.isclose(best[tiles], likeness)]):
            if mark.label and marks[rival].label not in ("", mark.label):
                raise UnclearLabels(
                    f"Lines {marks[rival].line} and {mark.line} give one tile of {name} different "
                    "labels. Mend them, or lower data.tile to the size of the boxes."
                )
    return marks, owners.ravel()


def _claim(mark: Mark, grid: Grid, name: str) -> tuple[tuple[slice, slice, slice], Array]:
    """A mark's tiles, and for each the intersection with its box over their union."""
    (left, top, right, bottom), frames = _parsed(mark, grid, name)
    rows, down = _covered(grid.starts(1), min(grid.side, grid.size[1]), top, bottom)
    columns, across = _covered(grid.starts(0), min(grid.side, grid.size[0]), left, right)
    shared = np.outer(down, across)
    union = (right - left) * (bottom - top) + grid.side**2 - shared
    return (frames, rows, columns), shared / union


def _parsed(mark: Mark, grid: Grid, name: str) -> tuple[list[float], slice]:
    """A mark without a box is for a whole frame, and one without a frame is for all of them."""
    *box, frame = mark.place
    width, height = grid.size
    if not np.isnan(box).all():
        left, top, right, bottom = box
        is_inside = max(0, left) < min(right, width) and max(0, top) < min(bottom, height)
        if not is_inside or not np.isfinite(box).all() or max(right, bottom) <= 1:
            raise UnclearLabels(
                f"The box in line {mark.line} is no part of {name}, which has {width} by {height} "
                "pixels. Give its left, top, right and bottom in pixels, from the top left."
            )
    if not (math.isnan(frame) or frame in range(len(grid.frames))):
        raise UnclearLabels(
            f"Line {mark.line} names frame {frame:g} of {name}, which has {len(grid.frames)}. "
            "Count frames from 0."
        )
    frames = slice(None) if math.isnan(frame) else slice(int(frame), int(frame) + 1)
    return [0, 0, width, height] if np.isnan(box).all() else box, frames


def _covered(starts: Array, side: int, low: float, high: float) -> tuple[slice, Array]:
    """Along one axis, the tiles whose centres a box holds or else the nearest, and the overlaps."""
    centres = starts + side / 2
    first, last = np.searchsorted(centres, [low, high])
    if first == last:
        first = np.abs(centres - (low + high) / 2).argmin()
        last = first + 1
    own = starts[first:last]
    return slice(first, last), np.minimum(own + side, high) - np.maximum(own, low)


def _notes(grids: list[Grid], empty: int) -> list[str]:
    sides = sorted(grid.side for grid in grids if grid.shape[1:] != (1, 1))
    tiled = len(sides)
    stacks = sum(len(grid.frames) > 1 for grid in grids)
    size = " to ".join(map(str, dict.fromkeys(sides[:1] + sides[-1:])))
    notes = {
        f"cut {tiled:,} file{'s' * (tiled > 1)} into tiles of {size} px (data.tile)": tiled,
        f"took each frame of {stacks:,} stack{'s' * (stacks > 1)} as an image": stacks,
        f"left out {empty:,} empty tiles": empty,
    }
    return [note for note in notes if notes[note]]
