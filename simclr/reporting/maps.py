"""From the predictions for tiles and frames to an answer for each file, and to its class map."""

import io
import itertools
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from xml.sax.saxutils import escape

import matplotlib
import numpy as np
import tifffile
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from simclr.data.collection import Collection
from simclr.data.images.parts import in_parts
from simclr.data.images.picture import Array, UnreadableImage
from simclr.data.images.windows import KEYS, PIXEL_SCALE, TIEPOINTS, TRANSFORMATION, Windows
from simclr.data.preprocessing import Preprocessing
from simclr.distributed.launch.watchdog import heartbeat
from simclr.files import write_output
from simclr.reporting.tables import as_path, as_text, writing_csv

SIDE = 900  # The small copy of a file has about so many pixels along its longer side.
IN_LEGEND = 20
PIXEL_IS_POINT = 2


def write_answers(images: Collection, guesses: Array, classes: list[str], path: Path) -> None:
    """A file's answer is the commonest label of its parts. A guess of -1 stands for none."""
    with writing_csv(path, ["path", "label", "share", "parts"]) as table:
        for name, indices in _by_file(images).items():
            own = guesses[indices]
            if len(votes := np.bincount(own[own >= 0])):
                label = as_text(str(classes[votes.argmax()]))
                share = round(float(votes.max() / votes.sum()), 4)
                table.writerow([as_path(name), label, share, int(votes.sum())])


def _by_file(images: Collection) -> dict[str, Array]:
    paths = list(map(images.path, range(len(images))))
    order = sorted(range(len(paths)), key=paths.__getitem__)
    return {name: np.array([*own]) for name, own in itertools.groupby(order, paths.__getitem__)}


class Map(NamedTuple):
    """The tiles of one frame of one file."""

    name: str  # The map's files have this name, and an ending each.
    indices: Array
    frame: int


def maps_of(images: Collection) -> Iterator[Map]:
    manifest = images.manifest
    assert manifest.boxes is not None and manifest.frames is not None
    files = _by_file(images)
    shared = os.path.commonpath([os.path.dirname(os.path.abspath(name)) for name in files])
    for path, indices in files.items():
        frames = manifest.frames[images.rows[indices]]
        name = os.path.relpath(path, shared)
        for frame in np.unique(frames).tolist():
            own = indices[frames == frame]
            if manifest.boxes[images.rows[own], :2].any():
                yield Map(name if frame < 0 else f"{name}.frame{frame}", own, frame)


def write_map(
    images: Collection,
    one: Map,
    guesses: Array,
    classes: list[str],
    preprocessing: Preprocessing,
    folder: Path,
) -> None:
    """As a picture, and as a GeoTIFF for a georeferenced scene or else as GeoJSON."""
    heartbeat()
    assert images.manifest.boxes is not None
    indices = one.indices[guesses[one.indices] >= 0]
    if not len(indices):
        return
    boxes = images.manifest.boxes[images.rows[indices]]
    side = int((boxes[0, 2:] - boxes[0, :2]).max())
    backdrop = None
    with in_parts(images.stored(indices[0]), images.config) as parts:
        size = parts.layout.size
        with suppress(UnreadableImage):  # A damaged tile must not cost the map.
            backdrop = preprocessing.show(parts.small_copy(one.frame, max(size) / SIDE))
    # A last tile has moved back from its cell, and so its corner is rounded up.
    columns, rows = np.ceil(boxes[:, :2] / side).astype(int).T
    cells = np.full(np.ceil(np.divide(size[::-1], side)).astype(int), -1)
    cells[rows, columns] = guesses[indices]
    with write_output(folder / f"{one.name}.png") as file:
        _figure(cells, side, size, backdrop, classes).savefig(
            file, format="png", bbox_inches="tight"
        )
    if parts.windows and parts.layout.is_scene:
        with write_output(folder / f"{one.name}.tif") as file:
            file.write(_geotiff(cells, side, parts.windows, classes))
    else:
        with write_output(folder / f"{one.name}.geojson") as file:
            file.write(json.dumps(_geojson(cells, side, size, classes)).encode())


def _colours(count: int) -> Array:
    """(count, 3) in bytes."""
    palette = matplotlib.colormaps["tab10" if count <= 10 else "tab20"]
    return np.asarray(palette(np.arange(count) % palette.N, bytes=True))[:, :3]


def _figure(
    cells: Array, side: int, size: tuple[int, int], backdrop: Array | None, classes: list[str]
) -> Figure:
    width, height = size
    colours = _colours(len(classes))
    figure = Figure((10, 10))
    axes = figure.subplots()
    if backdrop is not None:
        # In grey, it leaves each class the hue that the legend shows.
        axes.imshow(backdrop.mean(2), "gray", vmin=0, vmax=255, extent=(0, width, height, 0))
    overlay = np.dstack([colours[cells], 170 * (cells >= 0)]).astype(np.uint8)
    covered = 0, side * cells.shape[1], side * cells.shape[0], 0
    axes.imshow(overlay, extent=covered, interpolation="nearest")
    axes.set(xlim=(0, width), ylim=(height, 0))
    counts = np.bincount(cells[cells >= 0])
    shown = [number for number in np.argsort(-counts)[:IN_LEGEND] if counts[number]]
    keys = [Patch(color=colours[number] / 255) for number in shown]
    names = [f"{counts[number] / counts.sum():.0%} {classes[number]}" for number in shown]
    legend = axes.legend(keys, names, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _geotiff(cells: Array, side: int, scene: Windows, classes: list[str]) -> bytes:
    """A pixel for each tile, whose value is the class's position. The scene's tags are scaled."""
    tags: dict[Any, Any] = dict(scene.geo_tags)
    # Where coordinates name a pixel's centre, a larger pixel's centre lies further on.
    offset = (side - 1) / 2 * (scene.geo_keys.get("GTRasterTypeGeoKey") == PIXEL_IS_POINT)
    if PIXEL_SCALE in tags:
        tags[PIXEL_SCALE] = np.multiply(tags[PIXEL_SCALE], [side, side, 1])
    if TIEPOINTS in tags:
        points = np.reshape(tags[TIEPOINTS], (-1, 6))
        tags[TIEPOINTS] = np.hstack([(points[:, :2] - offset) / side, points[:, 2:]]).ravel()
    if TRANSFORMATION in tags:
        to_scene = [[side, 0, 0, offset], [0, side, 0, offset], [0, 0, 1, 0], [0, 0, 0, 1]]
        tags[TRANSFORMATION] = (np.reshape(tags[TRANSFORMATION], (4, 4)) @ to_scene).ravel()
    dtype = np.min_scalar_type(len(classes))
    no_data = np.iinfo(dtype).max
    # GDAL escapes the text of an item twice.
    names = escape(escape(json.dumps(classes)))
    tags["GDAL_METADATA"] = f'<GDALMetadata><Item name="classes">{names}</Item></GDALMetadata>'
    tags["GDAL_NODATA"] = str(no_data)
    extra: Any = [
        (code, "s", 0, own)
        if isinstance(own, str)
        else (code, "H" if code == KEYS else "d", np.size(own), own)
        for code, own in tags.items()
    ]
    palette = 257 * _colours(no_data + 1).T.astype(np.uint16)
    buffer = io.BytesIO()
    values = np.where(cells < 0, no_data, cells).astype(dtype)
    tifffile.imwrite(buffer, values, colormap=palette, extratags=extra, metadata=None)
    return buffer.getvalue()


def _geojson(cells: Array, side: int, size: tuple[int, int], classes: list[str]) -> dict[str, Any]:
    """In the file's full pixels, with the properties that QuPath reads."""
    colours = _colours(len(classes)).tolist()
    features = []
    for row, column in np.argwhere(cells >= 0).tolist():
        left, top = column * side, row * side
        right, bottom = min(left + side, size[0]), min(top + side, size[1])
        ring = [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]
        guess = cells[row, column]
        classification = {"name": classes[guess], "color": colours[guess]}
        features.append(
            {
                "type": "Feature",
                "geometry": {"type": "Polygon", "coordinates": [ring]},
                "properties": {"objectType": "detection", "classification": classification},
            }
        )
    return {"type": "FeatureCollection", "features": features}
