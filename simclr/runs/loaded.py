"""What `simclr.load` returns: a backbone for a program's own images."""

import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from simclr.config.commands import FeaturesConfig
from simclr.config.schema import DataConfig
from simclr.config.settings import Settings, unflatten
from simclr.data.bands import RGB, has_plain_range
from simclr.data.images.decode import opened
from simclr.data.images.objects import as_stored, has_bands_first, is_one_image
from simclr.data.images.picture import Meaning, Picture, UnreadableImage
from simclr.errors import RunError, SettingsError
from simclr.model.backbone import evaluating
from simclr.model.encoder import patch_features
from simclr.model.readout import with_readout
from simclr.runs.weights import find_weights

BATCH = 64
RGBA = 4  # A last axis of at most this length holds channels, since no image is so narrow.


class Backbone:
    """`model` is the timm module, on the CPU. Move it, and `embed` runs where it is."""

    model: nn.Module

    def __init__(self, location: str | os.PathLike[str], settings: Settings) -> None:
        path = os.path.expanduser(os.fspath(location))
        unflatten(settings, FeaturesConfig)
        weights = find_weights("weights", path).prepared(settings)
        self.model = weights.backbone().float().eval()
        self._spec = weights.spec
        self._weights = replace(weights, tensors={})
        stored = weights.config.data if weights.config else DataConfig()
        value_range = settings["data.value_range"] or stored.value_range
        self._reading = replace(stored, bands=settings["data.bands"], value_range=value_range)

    def transform(self, image: Any) -> Tensor:
        """A Pillow image, array, tensor or path as the (channels, H, W) that `model` takes."""
        preprocessing = self._spec.preprocessing
        bands = preprocessing.bands
        has_range = (bands and bands.value_range) or self._reading.value_range
        with self._opened(image) as picture:
            if not (has_range or has_plain_range(picture)):
                raise SettingsError(
                    f"These weights record no black and white for {picture.dtype} values. Give "
                    "them to simclr.load, as in value_range=(0, 255) or value_range=(0, 4095)."
                )
            if self._needs_a_choice(picture):
                raise SettingsError(
                    f"These weights take red, green and blue, and an image has {picture.bands} "
                    "bands or pages. Give simclr.load three, as in bands=(1, 2, 3), or one."
                )
            return preprocessing.normalised(preprocessing.view(picture)[None])[0]

    def patch_box(self, image: Any) -> list[float]:
        """What the patches cover: left, top, right and bottom, in the upright image's pixels."""
        with self._opened(image) as picture:
            return self._spec.patch_box(picture.size)

    @contextmanager
    def _opened(self, image: Any) -> Iterator[Picture]:
        stored = as_stored(image)
        try:
            with opened(stored, self._reading) as picture:
                yield picture
        except UnreadableImage as error:
            name = stored if isinstance(stored, str) else "an image"
            raise RunError(f"Cannot read {name}: {error}.") from None

    def _needs_a_choice(self, picture: Picture) -> bool:
        preprocessing = self._spec.preprocessing
        if preprocessing.bands is None or preprocessing.takes_rgb:
            return picture.meaning is Meaning.BANDS and not picture.is_grey_or_rgb
        would_mix = picture.meaning is Meaning.FRAMES and preprocessing.bands.numbers == RGB
        return would_mix and self._reading.bands is None

    def _is_one_image(self, images: Any) -> bool:
        """An array with three axes is one image with bands, or else many grey images."""
        if not (isinstance(images, np.ndarray | Tensor) and images.ndim == 3):
            return is_one_image(images)
        first, second, third = images.shape
        bands = self._spec.preprocessing.bands
        takes_no_grey = bands and (len(bands.numbers) == 2 or max(bands.numbers) > 3)
        if third <= RGBA or takes_no_grey or max(self._reading.bands or [1]) != 1:
            return True
        if first in (3, RGBA) or not has_bands_first(first, second, third):
            raise SettingsError(
                f"The shape {(first, second, third)} may be one image or {first} grey ones. "
                "Pass [array] for one, or list(array) for several."
            )
        return False

    @torch.no_grad()
    def embed(
        self, images: Iterable[Any], patches: bool = False, features: str = "auto"
    ) -> NDArray[np.float32]:
        """Features of shape (N, D), or with `patches` (N, rows, columns, D).

        They are the readout's if the weights have one. With `features="backbone"` they are timm's.
        """
        unflatten({"features": features}, FeaturesConfig)
        embedder = with_readout(self.model, self._weights.readout_for(features))
        remaining = iter([images] if self._is_one_image(images) else images)
        weight = next(self.model.parameters())
        parts = []
        with evaluating(self.model):
            while some := list(itertools.islice(remaining, BATCH)):
                batch = torch.stack([self.transform(image) for image in some]).to(weight)
                rows = patch_features(self.model, batch) if patches else embedder(batch)
                parts.append(rows.float().cpu())
        if not parts:
            raise RunError("There are no images to embed.")
        rows = torch.cat(parts)
        if not rows.isfinite().all():
            raise RunError(
                f"Some features are not finite in {weight.dtype}. If that is half precision, call "
                "`.model.float()`. Otherwise the weights are broken, as after a run that diverged."
            )
        return rows.numpy()
