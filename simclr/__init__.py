"""SimCLR for Vision Transformers. Only the names here are public; every submodule is internal."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

__all__ = ["nt_xent", "read_image", "train"]

# The imports are inside the functions so that `--help` and a mistyped key do not wait for torch.


def train(*overrides: str) -> Path:
    """Run `simclr train` with these overrides, and return the run folder."""
    from simclr.commands import start
    from simclr.config.compose import compose_request

    return Path(start("train", compose_request(overrides)))


def nt_xent(view_a: Tensor, view_b: Tensor, temperature: float = 0.1) -> Tensor:
    """The SimCLR loss of two (N, D) batches, where row i of each shows the same image."""
    from simclr.loss import nt_xent_of_views

    return nt_xent_of_views(view_a, view_b, temperature)


def read_image(path: str | os.PathLike[str], bands: Sequence[int] | None = None) -> Image:
    """The image as upright 8-bit RGB. Raises ValueError if it is unreadable.

    `bands` are the three to show as red, green and blue, or one for grey, counted from 1.
    """
    import PIL.Image

    from simclr.config.schema import DataConfig
    from simclr.data.images.decode import opened
    from simclr.data.images.picture import Bands, UnreadableImage

    if bands is not None and (len(bands) not in (1, 3) or min(bands) < 1):
        raise ValueError(f"bands={bands} must be one or three numbers, counted from 1.")
    try:
        with opened(os.fspath(path), DataConfig()) as picture:
            if bands is None:
                image = picture.decode().copy()
            else:
                scaled = picture.scaled(Bands([*bands, *bands, *bands][:3]))
                image = PIL.Image.fromarray((255 * scaled).round().astype("uint8"))
    except UnreadableImage as error:
        raise ValueError(f"Cannot read {os.fspath(path)}: {error}") from error
    image.info.clear()  # an orientation tag would have it turned a second time
    return image
