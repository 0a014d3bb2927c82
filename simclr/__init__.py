"""SimCLR for Vision Transformers. Only the names here are public; every submodule is internal."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from simclr.errors import RunError as Error
from simclr.version import __version__

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

    from simclr.runs.loaded import Backbone

__all__ = ["Error", "__version__", "compare", "evaluate", "load", "nt_xent", "read_image", "train"]

# The imports are inside the functions so that `--help` and a mistyped key do not wait for torch.


def train(*overrides: str, data: Any = None) -> Path:
    """Run `simclr train` with these overrides, and return the run folder.

    `data` takes the place of data.root: a map-style data set, an array of images, a pair of images
    and labels, or a mapping of "train" and "val" to those.
    """
    from simclr.commands import call

    return Path(call("train", overrides, data))


def evaluate(*overrides: str, data: Any = None) -> dict[str, Any]:
    """Run `simclr eval`, and return what its JSON file holds. `data` is as for `train`."""
    from simclr.commands import call

    return dict(call("eval", overrides, data))


def compare(*overrides: str, data: Any = None) -> dict[str, Any]:
    """Run `simclr compare`, and return what its JSON file holds. `data` is as for `train`."""
    from simclr.commands import call

    return dict(call("compare", overrides, data))


def load(
    weights: str | os.PathLike[str],
    image_size: int | None = None,
    *,
    crop_fraction: float | str | None = None,
    bands: Sequence[int] | None = None,
    value_range: Sequence[float] | None = None,
) -> Backbone:
    """A backbone with `.model`, `.transform(image)` and `.embed(images)`, from any `weights`.

    The other arguments are the commands' keys of the same names. None keeps what the weights have.
    """
    from simclr.runs.loaded import Backbone

    settings = {
        "model.image_size": image_size,
        "eval.crop_fraction": crop_fraction,
        "data.bands": None if bands is None else list(map(int, bands)),
        "data.value_range": None if value_range is None else list(map(float, value_range)),
    }
    return Backbone(weights, settings)


def nt_xent(view_a: Tensor, view_b: Tensor, temperature: float = 0.1) -> Tensor:
    """The SimCLR loss of two (N, D) batches, where row i of each shows the same image."""
    from simclr.loss import nt_xent_of_views

    return nt_xent_of_views(view_a, view_b, temperature)


def read_image(path: str | os.PathLike[str], bands: Sequence[int] | None = None) -> Image:
    """The image as upright 8-bit RGB.

    `bands` are the three to show as red, green and blue, or one for grey, counted from 1.
    """
    import PIL.Image

    from simclr.config.schema import DataConfig
    from simclr.data.images.decode import opened
    from simclr.data.images.picture import Bands, UnreadableImage

    if bands is not None and (len(bands) not in (1, 3) or min(bands) < 1):
        raise Error(f"bands={bands} must be one or three numbers, counted from 1.")
    try:
        with opened(os.fspath(path), DataConfig()) as picture:
            if bands is None:
                image = picture.decode().copy()
            else:
                scaled = picture.scaled(Bands([*bands, *bands, *bands][:3]))
                image = PIL.Image.fromarray((255 * scaled).round().astype("uint8"))
    except UnreadableImage as error:
        raise Error(f"Cannot read {os.fspath(path)}: {error}") from error
    image.info.clear()  # An orientation tag would have it turned a second time.
    return image
