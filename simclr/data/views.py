"""The part of augmentation that runs on the host: decode an image once, then cut uint8 crops."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from simclr.data.images.decode import Picture

CROP_ATTEMPTS = 10
CROP_UNIFORMS = 2 + 2 * CROP_ATTEMPTS
MAX_ASPECT = 4 / 3


class Box(NamedTuple):
    left: int
    top: int
    width: int
    height: int


def random_box(width: int, height: int, min_area: float, uniforms: Sequence[float]) -> Box:
    """A box distributed as torchvision's RandomResizedCrop draws them."""
    across, down = uniforms[:2]
    for area_draw, aspect_draw in zip(uniforms[2::2], uniforms[3::2], strict=True):
        area = width * height * (min_area + (1 - min_area) * area_draw)
        aspect = MAX_ASPECT ** (2 * aspect_draw - 1)
        w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < w <= width and 0 < h <= height:
            return Box(int(across * (width - w + 1)), int(down * (height - h + 1)), w, h)
    w, h = min(width, round(height * MAX_ASPECT)), min(height, round(width * MAX_ASPECT))
    return Box((width - w) // 2, (height - h) // 2, w, h)


def cut_views(
    picture: Picture, min_area: float, uniforms: Sequence[Sequence[float]], out: Tensor
) -> None:
    """Fill `out`, (views, size, size, 3), with a random crop for each row of uniforms."""
    size = out.shape[1]
    width, height = picture.size
    boxes = [random_box(width, height, min_area, row) for row in uniforms]
    decoded = picture.decode(spare_factor=min(min(box.width, box.height) for box in boxes) / size)
    # The channels stay last in memory, because interpolate's fast uint8 path needs that.
    pixels = torch.from_numpy(np.array(decoded))[None].permute(0, 3, 1, 2)
    for view, box in zip(out.permute(0, 3, 1, 2).split(1), boxes, strict=True):
        rows = _scaled(box.top, box.height, decoded.height / height)
        columns = _scaled(box.left, box.width, decoded.width / width)
        crop = pixels[:, :, rows, columns]
        view.copy_(functional.interpolate(crop, size, mode="bilinear", antialias=True))


def reorient(views: Tensor, uniforms: Sequence[float]) -> None:
    """Turn and flip each of (views, size, size, 3) in place, into one of its eight orientations."""
    for view, uniform in zip(views, uniforms, strict=True):
        flipped, quarter_turns = divmod(int(8 * uniform), 4)
        if flipped or quarter_turns:
            # Pillow moves whole pixels, which is several times as fast as torch's strided copy.
            image = Image.fromarray(view.numpy()).rotate(90 * quarter_turns)
            if flipped:
                image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
            np.copyto(view.numpy(), np.asarray(image))


@dataclass(frozen=True)
class ModelInput:
    """The images that a model takes, and how they are cropped outside training, as in timm."""

    size: int
    crop_fraction: float
    mean: list[float]
    std: list[float]
    interpolation: str = "bicubic"
    crop_mode: str = "center"

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.size, self.size

    @property
    def crop_shape(self) -> tuple[int, int, int]:
        """Until augmentation, a view has its channels last."""
        return self.size, self.size, self.channels

    def view(self, picture: Picture) -> Tensor:
        """Resize and centre-crop the picture, to a (size, size, 3) uint8 tensor."""
        image = picture.decode()
        size = self.size
        width = height = short_side = math.floor(size / self.crop_fraction)
        if self.crop_mode != "squash":
            width, height = (int(short_side * side / min(image.size)) for side in image.size)
        left, top = round((width - size) / 2), round((height - size) / 2)
        resized = image.resize((width, height), Image.Resampling[self.interpolation.upper()])
        return torch.from_numpy(np.array(resized.crop((left, top, left + size, top + size))))


@dataclass(frozen=True)
class ViewSpec:
    """The random views that training takes of each image."""

    count: int
    model_input: ModelInput
    patches: int = 0  # How many patches a view has, or 0 if none are ever dropped.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.count, *self.model_input.crop_shape


def _scaled(start: int, length: int, scale: float) -> slice:
    return slice(round(start * scale), round((start + length) * scale))
