"""Proves an export on image files, as its own library loads it and prepares them."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
import timm
import torch
from PIL import Image
from torch import Tensor, nn

from simclr.config.schema import DataConfig
from simclr.data.images.decode import opened
from simclr.data.images.picture import Array, Bands
from simclr.errors import RunError
from simclr.model.spec import ModelSpec

TOLERANCE = 1e-4  # This is relative to the largest feature, or absolute if that is below 1.
# One file is enlarged and two are reduced. Their centre crops have odd margins as well as even.
SHAPES = ((0.6, 0.9), (2.3, 1.4), (1.15, 1.57))


def check_export(
    library: str, folder: Path, model: nn.Module, spec: ModelSpec, classes: list[str] | None
) -> str:
    """Raise unless the export gives what `model` gives. Return a line that says how close it is."""
    preprocessing = spec.preprocessing
    with tempfile.TemporaryDirectory() as scratch:
        paths = [Path(scratch, f"{number}.tif") for number in range(len(SHAPES))]
        views = []
        for path, shape in zip(paths, SHAPES, strict=True):
            sides = [round(each * preprocessing.size) for each in shape]
            pixels = _pixels(sides, preprocessing.bands)
            colours = "minisblack" if preprocessing.bands else "rgb"
            tifffile.imwrite(path, pixels, photometric=colours, planarconfig="contig")
            with opened(str(path), DataConfig()) as picture:
                views.append(preprocessing.view(picture))
        expected = model(preprocessing.normalised(torch.stack(views)))
        through = {"timm": _by_timm, "transformers": _by_transformers, "onnx": _by_onnx}[library]
        actual = through(folder, paths)
    if classes and library == "onnx":
        expected = expected.softmax(1)
    difference = float((actual - expected).abs().max())
    if not difference <= TOLERANCE * max(1.0, float(expected.abs().max())):
        raise RunError(
            f"The {library} export's features are off by {difference:.2g}, so nothing was written. "
            "Try another format, or upgrade that library."
        )
    return f"loaded again: from image files, its features are off by {difference:.1g} at most"


def _pixels(sides: list[int], bands: Bands | None) -> Array:
    """Noise, in which any shift shows. It keeps clear of black and white, where libraries clip."""
    count = max(3, *bands.numbers) if bands else 3
    shares = np.random.default_rng(0).uniform(0.2, 0.8, (*sides, count))
    if bands and bands.value_range:
        low, high = bands.value_range
        return np.asarray(low + shares * (high - low), np.float32)
    return np.asarray(255 * shares, np.uint8)


def _by_timm(folder: Path, paths: list[Path]) -> Tensor:
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    description = json.loads((folder / "config.json").read_bytes())

    def read(path: Path) -> Any:
        if "bands" not in description:
            return Image.fromarray(tifffile.imread(path))
        # timm knows no bands, so they are chosen and scaled as the manual shows.
        low, high = description["value_range"] or (0, 255)
        values = tifffile.imread(path)[..., np.array(description["bands"]) - 1]
        return torch.tensor(((values - low) / (high - low)).clip(0, 1)).permute(2, 0, 1)

    outputs: Tensor = model(torch.stack([prepare(read(path)) for path in paths]).float())
    return outputs


def _by_transformers(folder: Path, paths: list[Path]) -> Tensor:
    import transformers

    try:
        # Its other backend rounds differently as it resizes, by one level of 255.
        processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
        model = transformers.AutoModel.from_pretrained(folder).eval()
    except (RuntimeError, ValueError, TypeError) as error:
        raise RunError(
            f"transformers cannot load this model, so nothing was kept: {error}. "
            "Upgrade transformers, or use format=timm."
        ) from None
    images = [Image.fromarray(tifffile.imread(path)) for path in paths]
    features: Tensor = model(**processor(images, return_tensors="pt")).last_hidden_state[:, 0]
    return features


def _by_onnx(folder: Path, paths: list[Path]) -> Tensor:
    import onnxruntime

    session = onnxruntime.InferenceSession(
        folder / "model.onnx", providers=["CPUExecutionProvider"]
    )
    last = session.get_outputs()[-1].name
    name = last if last == "probabilities" else "features"
    outputs = [session.run([name], {"pixels": tifffile.imread(path)[None]})[0] for path in paths]
    return torch.from_numpy(np.concatenate(outputs))
