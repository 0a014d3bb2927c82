"""Writes timm's plain ViT as a folder that Hugging Face's transformers loads as its own."""

import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from PIL import Image
from torch import Tensor

from simclr.data.preprocessing import Preprocessing
from simclr.errors import SettingsError
from simclr.files import write_json
from simclr.model.spec import ModelSpec
from simclr.model.structured_start import can_be_structured

# These patterns apply in order to the name of each tensor.
RENAMED = {
    r"^patch_embed\.proj": "embeddings.patch_embeddings.projection",
    r"^pos_embed": "embeddings.position_embeddings",
    r"^cls_token": "embeddings.cls_token",
    r"^reg_token": "embeddings.register_tokens",
    r"^norm\.": "layernorm.",
    r"^blocks\.": "encoder.layer.",
    r"attn\.proj": "attention.output.dense",
    r"ls(\d)\.gamma": r"layer_scale\1.lambda1",
}
RENAMED_IN_VIT = {
    r"\.norm1": ".layernorm_before",
    r"\.norm2": ".layernorm_after",
    r"mlp\.fc1": "intermediate.dense",
    r"mlp\.fc2": "output.dense",
}
CLASSES = {
    "vit": "ViTModel",
    "dinov2": "Dinov2Model",
    "dinov2_with_registers": "Dinov2WithRegistersModel",
}


def write_transformers_files(model: Any, spec: ModelSpec, folder: Path) -> None:
    """The features are then the first token of `last_hidden_state`."""
    preprocessing = spec.preprocessing
    if preprocessing.bands:
        raise SettingsError(
            "transformers' processors read only 8-bit RGB, and these weights take other bands or "
            "a range of values. Use format=onnx, which keeps both."
        )
    is_plain = can_be_structured(model) and model.global_pool == "token"
    if not is_plain or type(model.blocks[0].mlp).__name__ != "Mlp":
        raise SettingsError(
            "format=transformers needs a plain ViT or DINOv2 with a class token. "
            "Use format=timm, which transformers' AutoModel loads too."
        )
    tensors = dict(model.state_dict())
    width = model.embed_dim
    kind = "dinov2" if "blocks.0.ls1.gamma" in tensors else "vit"
    config = {
        "hidden_size": width,
        "num_hidden_layers": len(model.blocks),
        "num_attention_heads": model.blocks[0].attn.num_heads,
        "image_size": preprocessing.size,
        "patch_size": model.patch_embed.patch_size[0],
        "qkv_bias": model.blocks[0].attn.qkv.bias is not None,
        "layer_norm_eps": model.norm.eps,
        "hidden_act": "gelu",
    }
    hidden = model.blocks[0].mlp.fc1.out_features
    if model.no_embed_class:  # There transformers adds a position to the class token.
        tensors["pos_embed"] = torch.cat([torch.zeros(1, 1, width), tensors["pos_embed"]], dim=1)
    if "reg_token" in tensors:
        kind = "dinov2_with_registers"
        config["num_register_tokens"] = model.num_reg_tokens
    if kind == "vit":
        config["intermediate_size"] = hidden
        # transformers would otherwise draw a random pooler.
        tensors["pooler.dense.weight"] = torch.eye(width)
        tensors["pooler.dense.bias"] = torch.zeros(width)
    else:
        config["mlp_ratio"] = hidden // width
        tensors["embeddings.mask_token"] = torch.zeros(1, width)
    renamed = _renamed(tensors, RENAMED | RENAMED_IN_VIT if kind == "vit" else RENAMED)
    safetensors.torch.save_file(renamed, folder / "model.safetensors", {"format": "pt"})
    processor = _processor(preprocessing)
    if not (preprocessing.is_whole or preprocessing.rounds_down):
        # Only timm's own processor crops just where timm does.
        processor = {"image_processor_type": "TimmWrapperImageProcessor"}
        config |= processor | {"pretrained_cfg": spec.description()["pretrained_cfg"]}
    write_json(folder / "preprocessor_config.json", processor)
    config |= {"model_type": kind, "architectures": [CLASSES[kind]]}
    write_json(folder / "config.json", config)


def _renamed(tensors: dict[str, Tensor], patterns: dict[str, str]) -> dict[str, Tensor]:
    theirs = {}
    for name, tensor in tensors.items():
        for pattern, replacement in patterns.items():
            name = re.sub(pattern, replacement, name)
        if "attn.qkv" in name:
            for part, third in zip(("query", "key", "value"), tensor.chunk(3), strict=True):
                theirs[name.replace("attn.qkv", f"attention.attention.{part}")] = third.clone()
        else:
            theirs[name] = tensor.contiguous()
    return theirs


def _processor(preprocessing: Preprocessing) -> dict[str, Any]:
    """DINOv2's own kind of processor, which can both resize and crop."""
    side = preprocessing.resized_side
    square = {"height": side, "width": side}
    return {
        "image_processor_type": "BitImageProcessor",
        "do_convert_rgb": True,
        "do_resize": True,
        "size": square if preprocessing.crop_mode == "squash" else {"shortest_edge": side},
        "resample": int(Image.Resampling[preprocessing.interpolation.upper()]),
        "do_center_crop": True,
        "crop_size": {"height": preprocessing.size, "width": preprocessing.size},
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": preprocessing.mean,
        "image_std": preprocessing.std,
    }
