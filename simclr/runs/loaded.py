"""What `simclr.load` returns: a backbone for a program's own images."""

import itertools
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from simclr.config.schema import DataConfig
from simclr.data.images.decode import opened
from simclr.data.images.objects import as_stored, is_one_image
from simclr.data.images.picture import UnreadableImage
from simclr.errors import RunError
from simclr.model.backbone import evaluating
from simclr.model.encoder import patch_features
from simclr.runs.weights import find_weights

BATCH = 64


class Backbone:
    """`model` is the timm module, on the CPU. Move it, and `embed` runs where it is."""

    model: nn.Module

    def __init__(self, location: str | os.PathLike[str], image_size: int | None = None) -> None:
        path = os.path.expanduser(os.fspath(location))
        weights = find_weights("weights", path).at_size(image_size)
        self.model = weights.backbone().float().eval()
        self._model_input = weights.spec.model_input
        self._reading = weights.config.data if weights.config else DataConfig()

    def transform(self, image: Any) -> Tensor:
        """A Pillow image, array, tensor or path as the (channels, H, W) that `model` takes."""
        stored = as_stored(image)
        try:
            with opened(stored, self._reading) as picture:
                view = self._model_input.view(picture)
        except UnreadableImage as error:
            name = stored if isinstance(stored, str) else "an image"
            raise RunError(f"Cannot read {name}: {error}.") from None
        return self._model_input.normalised(view[None])[0]

    @torch.no_grad()
    def embed(self, images: Iterable[Any], patches: bool = False) -> NDArray[np.float32]:
        """Features of shape (N, D), or with `patches` (N, rows, columns, D)."""
        is_single = is_one_image(images)
        if isinstance(images, np.ndarray | Tensor) and images.ndim == 3:
            # Such an array is many grey images, unless it starts or ends in colours.
            is_single = 3 in (images.shape[0], images.shape[-1])
        remaining = iter([images] if is_single else images)
        weight = next(self.model.parameters())
        parts = []
        with evaluating(self.model):
            while some := list(itertools.islice(remaining, BATCH)):
                batch = torch.stack([self.transform(image) for image in some]).to(weight)
                features = patch_features(self.model, batch) if patches else self.model(batch)
                parts.append(features.float().cpu())
        if not parts:
            raise RunError("There are no images to embed.")
        features = torch.cat(parts)
        if not features.isfinite().all():
            raise RunError(
                f"Some features are not finite in {weight.dtype}. If that is half precision, call "
                "`.model.float()`. Otherwise the weights are broken, as after a run that diverged."
            )
        return features.numpy()
