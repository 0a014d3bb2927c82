"""Turns a ViT, DINOv2 or DINOv3 in the format of Hugging Face's transformers into timm's model."""

import math
import re
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from simclr.config.schema import IMAGENET_MEAN, IMAGENET_STD
from simclr.data.preprocessing import Preprocessing
from simclr.errors import SettingsError
from simclr.model.spec import ModelSpec

# For each `model_type`, this is timm's architecture, with a place for its size.
ARCHITECTURES = {
    "vit": "vit_{}_patch16_224",
    "dinov2": "vit_{}_patch14_dinov2",
    "dinov2_with_registers": "vit_{}_patch14_reg4_dinov2",
    "dinov3_vit": "vit_{}_patch16_dinov3_qkvb",
}
SIZES = {384: "small", 768: "base", 1024: "large"}

# These patterns apply in order to the name of each tensor.
RENAMED = {
    r"^embeddings\.patch_embeddings(\.projection)?": "patch_embed.proj",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.register_tokens": "reg_token",
    r"^embeddings\.": "",
    r"^layernorm\.": "norm.",
    r"^(encoder\.|model\.)?layer\.": "blocks.",
    r"attention\.attention\.([qkv])[a-z]+|attention\.([qkv])_proj": r"attn.\1\2",
    r"attention\.(output\.dense|o_proj)": "attn.proj",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"intermediate\.dense|mlp\.(weights_in|up_proj)": "mlp.fc1",
    r"output\.dense|mlp\.(weights_out|down_proj)": "mlp.fc2",
}
NOT_OF_THE_BACKBONE = ("classifier.", "pooler.", "decoder.", "embeddings.mask_token")


def spec_of(config: dict[str, Any], processor: dict[str, Any]) -> ModelSpec:
    """Build the spec from config.json and preprocessor_config.json. Features are class tokens."""
    check_supported(config)
    kind = config["model_type"]
    width = config["hidden_size"]
    architecture = ARCHITECTURES[kind].format(SIZES.get(width, "base"))
    preprocessing = _preprocessing(config, processor)
    arguments = {
        "patch_size": config["patch_size"],
        "depth": config["num_hidden_layers"],
        "embed_dim": width,
        "num_heads": config["num_attention_heads"],
        "img_size": preprocessing.size,
    }
    hidden = config.get("intermediate_size", 4 * width)
    if kind.startswith("dinov2"):
        hidden = int(width * config["mlp_ratio"])
    if config.get("use_swiglu_ffn"):
        architecture = ARCHITECTURES[kind].format("giant")
        # The gate and the value share one matrix. Each has two thirds of the usual rows, in eights.
        hidden = 2 * 8 * math.ceil(int(hidden * 2 / 3) / 8)
    if config.get("use_gated_mlp"):
        architecture = ARCHITECTURES[kind].format("small_plus")
    if hidden != 4 * width or config.get("use_swiglu_ffn"):
        arguments["mlp_ratio"] = (hidden + 0.5) / width  # timm rounds the product down.
    if not config.get("qkv_bias", config.get("query_bias", True)):
        arguments["qkv_bias"] = False
    if kind == "dinov2_with_registers":
        arguments["reg_tokens"] = config["num_register_tokens"]
    if kind == "dinov3_vit":
        arguments["num_reg_tokens"] = config["num_register_tokens"]
        arguments["rope_temperature"] = config["rope_theta"]
        arguments["global_pool"] = "token"
    return ModelSpec(architecture, arguments, preprocessing)


def check_supported(config: dict[str, Any]) -> None:
    """Refuse a model whose tensors might fit timm's, which would then compute something else."""
    kind = config["model_type"]
    if kind not in ARCHITECTURES:
        raise SettingsError(
            f"Its model_type is {kind}, and only {', '.join(ARCHITECTURES)} are read in the "
            "transformers format. Use timm's copy of these weights."
        )
    # timm's ViT always has an epsilon of 1e-6. Any smaller one moves the features by about 5e-5.
    epsilon = config.get("layer_norm_eps", 1e-6)
    activation = "silu" if config.get("use_gated_mlp") else "gelu"
    matches = {
        "layer_norm_eps": epsilon == 1e-5 if kind == "dinov3_vit" else epsilon <= 1e-6,
        "hidden_act": config.get("hidden_act", "gelu") == activation,
        "num_channels": config.get("num_channels", 3) == 3,
        "image_size": isinstance(config["image_size"], int),
    }
    if config.get("use_swiglu_ffn"):  # transformers then ignores hidden_act.
        del matches["hidden_act"]
    if others := [f"{key}={config.get(key)}" for key, same in matches.items() if not same]:
        raise SettingsError(f"timm has no {kind} with {', '.join(others)}. Use other weights.")


def tensors_of(config: dict[str, Any], theirs: dict[str, Tensor]) -> dict[str, Tensor]:
    kind = config["model_type"]
    tensors = {}
    for name, tensor in theirs.items():
        name = name.removeprefix(f"{kind}.")  # A model with a head nests its backbone.
        if name.startswith(NOT_OF_THE_BACKBONE) or not tensor.numel():
            continue
        for pattern, ours in RENAMED.items():
            name = re.sub(pattern, ours, name)
        tensors[name] = tensor.float()
    if kind == "dinov3_vit":
        tensors = {_in_dinov3(name, config): tensor for name, tensor in tensors.items()}
    if kind == "dinov2_with_registers":  # Here timm's positions cover the patches alone.
        tensors["cls_token"] = tensors["cls_token"] + tensors["pos_embed"][:, :1]
        tensors["pos_embed"] = tensors["pos_embed"][:, 1:]
    for name in [name for name in tensors if ".attn.q." in name]:
        parts = [tensors.pop(name.replace(".q.", f".{part}.")) for part in "qkv"]
        tensors[name.replace(".q.", ".qkv.")] = torch.cat(parts)
    return tensors


def _in_dinov3(name: str, config: dict[str, Any]) -> str:
    """timm builds DINOv3 as an EVA, which has some names of its own."""
    name = re.sub(r"ls(\d)\.gamma", r"gamma_\1", name)
    name = re.sub(r"attn\.([qv])\.bias", r"attn.\1_bias", name)
    if config.get("use_gated_mlp"):
        name = name.replace("mlp.fc1", "mlp.fc1_x").replace("mlp.gate_proj", "mlp.fc1_g")
    return name


def _preprocessing(config: dict[str, Any], processor: dict[str, Any]) -> Preprocessing:
    """Without a processor, a model takes whole images, normalised as in its makers' releases."""
    if "pretrained_cfg" in config:  # An export of ours leaves a centre crop to timm's processor.
        return ModelSpec.of_description(config | {"architecture": ""}).preprocessing
    is_vit = config["model_type"] == "vit"
    mean = processor.get("image_mean", [0.5] * 3 if is_vit else IMAGENET_MEAN)
    std = processor.get("image_std", [0.5] * 3 if is_vit else IMAGENET_STD)
    if not processor.get("do_normalize", True):
        mean = [0.0] * 3
        std = [1.0] * 3
    factor = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    white = 255 * factor
    crops = bool(processor.get("do_center_crop"))
    # DINOv2's config gives the 518 px of its position embeddings, but its processor gives 224.
    resized = processor.get("size", config["image_size"] if is_vit else 224)
    size = _side(processor["crop_size"] if crops else resized)
    # Older processors give one number, which is the shorter side if they go on to crop.
    keeps_aspect = crops if isinstance(resized, int) else "shortest_edge" in resized
    interpolation = Image.Resampling(processor.get("resample", Image.Resampling.BILINEAR))
    return Preprocessing(
        size,
        size / _side(resized),
        [each / white for each in mean],
        [each / white for each in std],
        interpolation.name.lower(),
        "center" if keeps_aspect else "squash",
        rounds_down=crops,
    )


def _side(size: int | dict[str, int]) -> int:
    return size if isinstance(size, int) else size.get("shortest_edge") or size["height"]
