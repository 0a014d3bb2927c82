"""Pages that need no other file, and their pictures as data URLs."""

import base64
import dataclasses
import io
import math
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

import jinja2
import matplotlib
import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor
from torchvision.utils import make_grid

from simclr.config.schema import Config
from simclr.data.augment import augment
from simclr.data.collection import Collection
from simclr.data.images.picture import Bands, Picture
from simclr.data.loader import ViewReader
from simclr.data.order import Order
from simclr.data.preprocessing import Preprocessing, stretched
from simclr.data.views import ViewSpec
from simclr.model.spec import ModelSpec
from simclr.reporting.measures import measure_in
from simclr.reporting.metrics import Line

CURVES = {
    "Loss against chance": ("loss", "chance_loss"),
    "kNN against the start": ("knn_{}", "start_knn_{}"),
    "Effective rank": ("effective_rank",),
    "Learning rate": ("lr",),
    "Images per second": ("images_per_second",),
}
MAP_COLOURS = 10
MAP_CELLS = (16, 12)  # across and down
CELL, FRAME = 56, 4  # in pixels

PAIRS, PAIRS_IN_A_ROW, GAP = 24, 4, 4
MIN_SIDE = 96
BAND_SHEET_IMAGES, BANDS_IN_A_ROW = 4, 16


def page(template: str, content: dict[str, Any]) -> str:
    text = resources.files("simclr.reporting").joinpath(template).read_text("utf-8")
    return str(jinja2.Template(text, autoescape=True).render(content))


def data_url(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=90)
    return _as_url(buffer, "jpeg")


def _as_url(buffer: io.BytesIO, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def curves(lines: Sequence[Line]) -> dict[str, str]:
    drawn = {}
    measure = next(filter(None, map(measure_in, reversed(lines))), None)
    for title, patterns in CURVES.items():
        names = [pattern.format(measure) for pattern in patterns]
        points = [line for line in lines if line.get(names[0]) is not None]
        if points:
            figure = Figure((2.9, 2.2), layout="constrained")
            axes = figure.subplots()
            styles = ("C0.-" if len(points) < 20 else "C0-"), "k--"
            for name, style in zip(names, styles, strict=False):
                pairs = np.array([(line["step"], line.get(name)) for line in points], float)
                axes.plot(*pairs.T, style)
            axes.set_xlabel("step")
            if names[0].startswith("knn") and measure != "r2":  # The verdict has per cent too.
                axes.yaxis.set_major_formatter(PercentFormatter(1))
            axes.spines[["top", "right"]].set_visible(False)
            buffer = io.BytesIO()
            figure.savefig(buffer, format="png", dpi=140)
            drawn[title] = _as_url(buffer, "png")
    return drawn


def _small(preprocessing: Preprocessing) -> Preprocessing:
    return dataclasses.replace(preprocessing, size=MIN_SIDE).cropping("whole")


def thumbnail(preprocessing: Preprocessing, picture: Picture) -> Image.Image:
    if preprocessing.bands:
        view = _small(preprocessing).view(picture)
        return Image.fromarray(preprocessing.shown(view).numpy())
    image = picture.decode(spare_factor=min(picture.size) / MIN_SIDE)
    return image.resize((MIN_SIDE, MIN_SIDE), Image.Resampling.BICUBIC)


def feature_map(
    features: Tensor, labels: list[int] | None, thumbnail_of: Callable[[int], Image.Image]
) -> str:
    """A grid over the first two principal components. A cell shows an image that falls in it."""
    centred = torch.nn.functional.normalize(features.double().nan_to_num(0, 0, 0), dim=1)
    centred -= centred.mean(0)
    components = centred @ torch.linalg.svd(centred, False).Vh[:2].T
    points = torch.nn.functional.pad(components, (0, 2))[:, :2]  # One image has only one.
    points -= points.amin(0)
    places = points / points.amax(0).clamp_min(1e-12) * (torch.tensor(MAP_CELLS) - 1)
    cells = places.round()
    # The image nearest to a cell's centre comes last, and so it stands for the cell.
    order = (places - cells).norm(dim=1).argsort(descending=True).tolist()
    chosen = {tuple(cells[position].int().tolist()): position for position in order}
    page = Image.new("RGB", (MAP_CELLS[0] * CELL, MAP_CELLS[1] * CELL), "white")
    side = CELL - 2 * (FRAME + 1)
    for (column, row), position in chosen.items():
        colour = _colour(labels[position]) if labels else "white"
        framed = ImageOps.expand(thumbnail_of(position).resize((side, side)), FRAME, colour)
        page.paste(framed, (column * CELL, row * CELL))
    return data_url(page)


def legend(classes: list[str]) -> list[tuple[str, str]]:
    """Return each class's name and colour, for the page to show as text."""
    names = classes[:MAP_COLOURS] + ["others"] * (len(classes) > MAP_COLOURS)
    return [(name, _colour(label)) for label, name in enumerate(names)]


def heat_over(view: Tensor, heat: Tensor) -> str:
    image = Image.fromarray(view.numpy()).resize((128, 128), Image.Resampling.BICUBIC)
    colours = matplotlib.colormaps["inferno"]((heat / heat.max()).numpy(), bytes=True)[..., :3]
    overlay = Image.fromarray(colours).resize(image.size, Image.Resampling.BILINEAR)
    return data_url(Image.blend(image, overlay, 0.6))


def _colour(label: int) -> str:
    return matplotlib.colors.to_hex(f"C{label}") if 0 <= label < MAP_COLOURS else "#dddddd"


def pair_sheet(collection: Collection, config: Config, bands: Bands | None) -> Image.Image:
    """Draw pairs of views of the run's first images, which are the same for any batch size."""
    count = min(PAIRS, len(collection))
    preprocessing = ModelSpec.of_run(config).but(bands=bands).preprocessing
    order = Order(config.seed, len(collection), count)
    views = ViewSpec(2, preprocessing, large_size=config.views.large_size)
    reader = ViewReader(collection, order, config.augment, views, torch.float32)
    batch, _ = reader((0, range(count)))
    if bands:
        images = augment(
            batch.crops, batch.augmentations, config.augment, preprocessing.mean, preprocessing.std
        )
        pixels = stretched(images[:, [each % preprocessing.channels for each in range(3)]])
    else:
        images = augment(batch.crops, batch.augmentations, config.augment, [0] * 3, [1] * 3)
        pixels = (images * 255).round().clamp(0, 255).byte()
    zoom = math.ceil(MIN_SIDE / pixels.shape[-1])
    pixels = pixels.repeat_interleave(zoom, 2).repeat_interleave(zoom, 3)
    return _sheet(torch.cat([pixels[0::2], pixels[1::2]], dim=3), PAIRS_IN_A_ROW)


def band_sheet(collection: Collection, preprocessing: Preprocessing) -> Image.Image | None:
    """Draw each band of a few images in grey, with its number. An image's bands form a row."""
    assert preprocessing.bands is not None
    positions = np.linspace(0, len(collection) - 1, BAND_SHEET_IMAGES).round().astype(int)
    views, _ = collection.read_each(_small(preprocessing).view, sorted(set(positions.tolist())))
    if not views:
        return None
    normalised = preprocessing.normalised(torch.stack([*views.values()]))
    across = min(preprocessing.channels, BANDS_IN_A_ROW)
    sheet = _sheet(stretched(normalised).flatten(0, 1)[:, None], across)
    draw = ImageDraw.Draw(sheet)
    for cell, number in enumerate(preprocessing.bands.numbers * len(views)):
        row, column = divmod(cell, across)
        corner = (GAP + 2 + column * (MIN_SIDE + GAP), GAP + row * (MIN_SIDE + GAP))
        draw.text(corner, str(number), "yellow", stroke_width=1, stroke_fill="black")
    return sheet


def _sheet(cells: Tensor, across: int) -> Image.Image:
    grid = make_grid(cells, across, GAP, pad_value=255)
    return Image.fromarray(grid.permute(1, 2, 0).numpy())
