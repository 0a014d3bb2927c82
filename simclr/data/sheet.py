"""A picture of augmented pairs, made by training's own reader and augmentation."""

import torch
from PIL import Image
from torchvision.utils import make_grid

from simclr.config import Config
from simclr.data.augment import augment
from simclr.data.loader import ViewReader
from simclr.data.order import Order
from simclr.data.sources import Source

PAIRS, PAIRS_IN_A_ROW, GAP = 24, 4, 4
MIN_SIDE = 96


def pair_sheet(source: Source, config: Config) -> Image.Image:
    """The first images of the first epoch, which are the same for any batch size."""
    count, size = min(PAIRS, len(source)), config.model.image_size
    order = Order(config.seed, len(source), count)
    views, _ = ViewReader(source, order, config.augment, size, torch.float32)((0, range(count)))
    images = augment(
        views.crops, views.distortions, config.augment, mean=[0] * 3, std=[1] * 3
    ).permute(0, 2, 3, 1)
    pixels = (images * 255).round().clamp(0, 255).byte()
    zoom = -(-MIN_SIDE // size)
    pixels = pixels.repeat_interleave(zoom, 1).repeat_interleave(zoom, 2)
    pairs = torch.cat([pixels[0::2], pixels[1::2]], dim=2).permute(0, 3, 1, 2)
    grid = make_grid(pairs, PAIRS_IN_A_ROW, GAP, pad_value=255)
    return Image.fromarray(grid.permute(1, 2, 0).numpy())
