"""The report's pictures, as data URLs."""

import base64
import io
import math
from collections.abc import Callable, Sequence

import matplotlib
import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.utils import make_grid

from simclr.config.schema import Config
from simclr.data.augment import augment
from simclr.data.images.decode import Picture
from simclr.data.loader import ViewReader
from simclr.data.order import Order
from simclr.data.sources.base import Source
from simclr.data.views import ViewSpec
from simclr.model.spec import ModelSpec
from simclr.reporting.metrics import Line

CURVES = {
    "Loss against chance": ("loss", "chance_loss"),
    "kNN against the start": ("knn_top1", "start_knn_top1"),
    "Effective rank": ("effective_rank",),
    "Learning rate": ("lr",),
    "Images per second": ("images_per_second",),
}
MAP_COLOURS = 10
MAP_CELLS = (16, 12)  # across and down
CELL, FRAME = 56, 4  # in pixels

PAIRS, PAIRS_IN_A_ROW, GAP = 24, 4, 4
MIN_SIDE = 96


def data_url(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def curves(lines: Sequence[Line]) -> dict[str, str]:
    drawn = {}
    for title, names in CURVES.items():
        points = [line for line in lines if line.get(names[0]) is not None]
        if points:
            figure = Figure((2.9, 2.2), layout="constrained")
            axes = figure.subplots()
            styles = ("C0.-" if len(points) < 20 else "C0-"), "k--"
            for name, style in zip(names, styles, strict=False):
                pairs = np.array([(line["step"], line.get(name)) for line in points], float)
                axes.plot(*pairs.T, style)
            axes.set_xlabel("step")
            axes.spines[["top", "right"]].set_visible(False)
            drawn[title] = _figure_url(figure)
    return drawn


def thumbnail(picture: Picture) -> Image.Image:
    image = picture.decode(spare_factor=min(picture.size) / MIN_SIDE)
    return ImageOps.fit(image, (MIN_SIDE, MIN_SIDE), Image.Resampling.BICUBIC)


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


def _figure_url(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=140)
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def pair_sheet(source: Source, config: Config) -> Image.Image:
    """Draw pairs of views of the run's first images, which are the same for any batch size."""
    count = min(PAIRS, len(source))
    model_input = ModelSpec.of_run(config).model_input
    order = Order(config.seed, len(source), count)
    reader = ViewReader(source, order, config.augment, ViewSpec(2, model_input), torch.float32)
    batch, _ = reader((0, range(count)))
    mean, std = [0] * model_input.channels, [1] * model_input.channels
    images = augment(batch.crops, batch.augmentations, config.augment, mean, std)
    images = images.permute(0, 2, 3, 1)
    pixels = (images * 255).round().clamp(0, 255).byte()
    zoom = math.ceil(MIN_SIDE / model_input.size)
    pixels = pixels.repeat_interleave(zoom, 1).repeat_interleave(zoom, 2)
    pairs = torch.cat([pixels[0::2], pixels[1::2]], dim=2).permute(0, 3, 1, 2)
    grid = make_grid(pairs, PAIRS_IN_A_ROW, GAP, pad_value=255)
    return Image.fromarray(grid.permute(1, 2, 0).numpy())
