"""The backbone as a folder that plain timm loads."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import timm
from torch import Tensor

from simclr.config import ModelConfig
from simclr.data.augment import MEAN, STD
from simclr.durable import write_atomically
from simclr.model.backbone import architecture, timm_arguments

FORMAT = 1


def export_backbone(
    weights: Mapping[str, Tensor], config: ModelConfig, crop_fraction: float, folder: Path
) -> None:
    defaults = timm.models.get_pretrained_cfg(architecture(config))
    description = {
        "architecture": architecture(config),
        "num_classes": 0,
        "model_args": timm_arguments(config),
        "pretrained_cfg": {
            "input_size": [3, config.image_size, config.image_size],
            "fixed_input_size": "img_size" in timm_arguments(config),
            "interpolation": "bicubic",
            "crop_pct": crop_fraction,
            "crop_mode": "center",
            "mean": MEAN,
            "std": STD,
            "num_classes": 0,
            "first_conv": defaults.first_conv if defaults else None,
            "classifier": defaults.classifier if defaults else None,
        },
    }
    tensors = {
        name: (value.float() if value.is_floating_point() else value).contiguous().clone()
        for name, value in weights.items()
    }
    files = {
        "model.safetensors": safetensors.torch.save(tensors, {"simclr_format": str(FORMAT)}),
        "config.json": json.dumps(description, indent=2).encode() + b"\n",
    }
    partial = folder.with_name(f".{folder.name}.partial")
    partial.mkdir(exist_ok=True)
    for name, content in files.items():
        with write_atomically(partial / name) as file:
            file.write(content)
    shutil.rmtree(folder, ignore_errors=True)
    partial.rename(folder)


def loading_line(folder: Path) -> str:
    name = json.dumps(f"local-dir:{folder}", ensure_ascii=False)
    return f"timm.create_model({name}, pretrained=True)"
