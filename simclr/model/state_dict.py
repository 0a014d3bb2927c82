"""Fits stored tensors to a model with fewer blocks, other channels or another image size."""

import math
import re
from typing import Any

import timm
from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn

from simclr.errors import SettingsError
from simclr.model.spec import ModelSpec

Tensors = dict[str, Tensor]

BLOCK = re.compile(r"blocks\.(\d+)\.")


def layer_names(layers: str | list[str] | None) -> list[str]:
    return [layers] if isinstance(layers, str) else list(layers or [])


def count_blocks(tensors: Tensors) -> int:
    """Count a ViT's blocks. Other backbones have none."""
    return max((int(block[1]) + 1 for name in tensors if (block := BLOCK.match(name))), default=0)


def first_blocks(tensors: Tensors, depth: int) -> Tensors:
    """The last norm stays, and then follows the last block that is kept."""
    later = {name for name in tensors if (block := BLOCK.match(name)) and int(block[1]) >= depth}
    return {name: value for name, value in tensors.items() if name not in later}


def with_channels(spec: ModelSpec, tensors: Tensors, channels: int) -> Tensors:
    """Fit an RGB model's first layer to another number of channels, keeping its features.

    Further channels start with no weight. Fewer stand in for the missing ones, as grey does.
    """
    rgb = spec.preprocessing
    tensors = dict(tensors)
    defaults = timm.models.get_pretrained_cfg(spec.architecture)
    for layer in layer_names(defaults.first_conv if defaults else None):
        old = tensors[f"{layer}.weight"]
        new = old.new_zeros(len(old), channels, *old.shape[2:])
        for colour in range(3):
            fed = colour % channels  # This channel has been normalised with its own mean and std.
            new[:, fed] += old[:, colour] * (rgb.std[fed] / rgb.std[colour])
            shift = (rgb.mean[fed] - rgb.mean[colour]) / rgb.std[colour]
            if (bias := tensors.get(f"{layer}.bias")) is not None:
                tensors[f"{layer}.bias"] = bias + shift * old[:, colour].sum((1, 2))
        tensors[f"{layer}.weight"] = new
    return tensors


def load_weights(
    model: nn.Module, tensors: Tensors, source: str, antialias: bool, new: set[str] | None = None
) -> None:
    """Load `tensors`. All must fit except the `new` ones. Position embeddings are resampled."""
    wanted = {name: value for name, value in model.state_dict().items() if name not in (new or ())}
    if "pos_embed" in tensors and "pos_embed" in wanted:
        tensors = tensors | {"pos_embed": _resampled(tensors["pos_embed"], model, antialias)}
    shared = [name for name in wanted if name in tensors]
    problems = {
        "missing": sorted(wanted.keys() - tensors.keys()),
        "left over": sorted(tensors.keys() - wanted.keys()),
        "of another shape": [name for name in shared if tensors[name].shape != wanted[name].shape],
    }
    counts = [
        f"{len(names)} are {kind} (such as {names[0]})" for kind, names in problems.items() if names
    ]
    if counts:
        raise SettingsError(
            f"{source} fits only in part: of the model's {len(wanted)} tensors, "
            f"{', '.join(counts)}. Remove the model.* settings that differ from these weights."
        )
    model.load_state_dict(tensors, strict=False)


def _resampled(positions: Tensor, model: Any, antialias: bool) -> Tensor:
    """Positions that form no square grid stay as they are, and then fail to fit."""
    if positions.ndim != 3 or positions.shape[1] == model.pos_embed.shape[1]:
        return positions
    side = math.isqrt(model.patch_embed.num_patches)
    prefix = model.pos_embed.shape[1] - side**2
    patches = positions.shape[1] - prefix
    if patches < 0 or math.isqrt(patches) ** 2 != patches:
        return positions
    resampled: Tensor = resample_abs_pos_embed(
        positions, [side, side], num_prefix_tokens=prefix, antialias=antialias
    )
    return resampled
