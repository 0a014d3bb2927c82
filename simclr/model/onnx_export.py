"""Writes a model as one ONNX file that takes pixels, with all of its preprocessing inside."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import PIL
import torch
from torch import Tensor, nn

from simclr.data.augment import normalise
from simclr.data.preprocessing import Preprocessing
from simclr.errors import SettingsError
from simclr.model.encoder import patch_features
from simclr.model.head import Head, logits
from simclr.model.readout import Readout, with_readout
from simclr.model.spec import ModelSpec

RESIZES_TALL_IMAGES_DOWN_FIRST = int(PIL.__version__.partition(".")[0]) >= 13
FIXED_POINT = 2**22  # Pillow resizes 8-bit images with weights that have 22 bits after the point.


def write_onnx(
    model: nn.Module,
    readout: Readout | None,
    head: Head | None,
    spec: ModelSpec,
    classes: list[str] | None,
    path: Path,
) -> None:
    preprocessing = spec.preprocessing
    if preprocessing.interpolation not in ("bilinear", "bicubic"):
        raise SettingsError(
            f"These weights resize by {preprocessing.interpolation}, which the ONNX file cannot "
            "do. Export with format=timm onnx=false."
        )
    bands = preprocessing.bands
    # The exporter would take a size of 1, or two equal sizes, for fixed.
    shape = 2, 7, 5, max(3, *bands.numbers) if bands else 3
    dtype = torch.float32 if bands and bands.value_range else torch.uint8
    example = torch.zeros(shape, dtype=dtype)
    graph = _FromPixels(model, readout, head, preprocessing, bool(classes)).eval()
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The exporter warns about its own internals.
        program = torch.onnx.export(
            graph,
            (example,),
            input_names=["pixels"],
            output_names=list(graph(example)),
            dynamic_shapes=(dict(enumerate(["images", "height", "width", "channels"])),),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    metadata = program.model.metadata_props
    metadata["config"] = json.dumps(spec.description())
    if classes:
        metadata["classes"] = json.dumps(classes)
    program.save(path, external_data=False)


class _FromPixels(nn.Module):
    """It repeats `Preprocessing.view` in tensors, since the image's size is only known later."""

    def __init__(
        self,
        model: Any,
        readout: Readout | None,
        head: Head | None,
        preprocessing: Preprocessing,
        classifies: bool,
    ) -> None:
        super().__init__()
        self.model = model
        self.embedder = with_readout(model, readout)
        self._preprocessing = preprocessing
        self._classifies = classifies
        self._head = head if readout else None

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        views = self._resized(self._scaled(pixels)).float()
        images = normalise(views, self._preprocessing.mean, self._preprocessing.std)
        patches = {}
        if hasattr(self.model, "forward_intermediates"):
            patches["patches"] = patch_features(self.model, images)
        if not self._classifies:
            return {"features": self.embedder(images), **patches}
        if self._head:
            features = self.embedder(images)
            scores = logits(self._head, features)
        else:
            tokens = self.model.forward_features(images)
            features = self.model.forward_head(tokens, pre_logits=True)
            scores = self.model.forward_head(tokens)
        return {"features": features, **patches, "probabilities": scores.softmax(1)}

    def _scaled(self, pixels: Tensor) -> Tensor:
        """(n, bands, H, W) in float64, from 0 to 255 for RGB weights and else from 0 to 1."""
        bands = self._preprocessing.bands
        channels = torch.scalar_tensor(pixels.shape[3], dtype=torch.int64)
        positions = torch.tensor(bands.numbers if bands else [1, 2, 3]) - 1
        if bands is None:  # An index past the end makes the runtime refuse other bands than RGB.
            positions = torch.where(channels == 3, positions, channels)
        if bands is None or (len(bands.numbers) == 3 and max(bands.numbers) <= 3):
            positions = torch.where(channels == 1, 0, positions)
        values = pixels.index_select(3, positions).permute(0, 3, 1, 2)
        if bands is None:
            return values.double()
        low, high = bands.value_range or (0, 255)
        scaled = ((values.float() - low) / (high - low)).clamp(0, 1)
        return torch.where(values.float().isnan(), 0, scaled).double()

    def _resized(self, values: Tensor) -> Tensor:
        preprocessing = self._preprocessing
        sides = torch.stack([torch.scalar_tensor(n, dtype=torch.float64) for n in values.shape[2:]])
        resized = torch.full_like(sides, preprocessing.resized_side)
        if preprocessing.crop_mode != "squash":
            resized = (resized * sides / sides.min()).floor()
        down, across = (self._weights(values.shape[2 + n], sides[n], resized[n]) for n in (0, 1))
        if preprocessing.bands:
            return (down @ (values @ across.T)).clamp(0, 1)
        # Pillow rounds after each pass, so their order shows in the last bit.
        views = _as_bytes(down @ _as_bytes(values @ across.T))
        if RESIZES_TALL_IMAGES_DOWN_FIRST:
            lost_rows, lost_columns = sides - resized
            is_tall = (lost_rows > 0) & (lost_rows > 2 * lost_columns)
            views = torch.where(is_tall, _as_bytes(_as_bytes(down @ values) @ across.T), views)
        return views / 255

    def _weights(self, count: int, side: Tensor, resized: Tensor) -> Tensor:
        """How much each pixel along a side adds to each pixel of the view, by Pillow's filters."""
        preprocessing = self._preprocessing
        positions = torch.arange(count).double()
        margin = (resized - preprocessing.size) / 2
        start = margin.floor() if preprocessing.rounds_down else margin.float().round().double()
        targets = start + torch.arange(preprocessing.size).double()[:, None]
        scale = side / resized
        distances = (positions + 0.5 - (targets + 0.5) * scale).abs() / scale.clamp_min(1)
        weights: Tensor = (1 - distances).clamp_min(0)
        if preprocessing.interpolation == "bicubic":
            near = (1.5 * distances - 2.5) * distances * distances + 1
            far = -0.5 * (((distances - 5) * distances + 8) * distances - 4)
            weights = near * (distances < 1) + far * ((distances >= 1) & (distances < 2))
        weights = weights / weights.sum(1, keepdim=True).clamp_min(1e-9)
        weights = weights * ((targets >= 0) & (targets < resized))  # Beyond the image is black.
        if preprocessing.bands:
            return weights
        return weights.sign() * (weights.abs() * FIXED_POINT + 0.5).floor() / FIXED_POINT


def _as_bytes(values: Tensor) -> Tensor:
    return (values + 0.5).floor().clamp(0, 255)
