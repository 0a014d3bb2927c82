"""The readout: a linear map from several blocks of a backbone to the features that we deliver."""

import math
from typing import Any

import torch
from timm.models import Eva, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

# It holds "blocks", counted from 0, the "mean" of what it reads, and the map's "weight".
Readout = dict[str, Tensor]

READ_BLOCKS = 4


def blocks_to_read(backbone: Any) -> list[int]:
    """Evenly spread blocks of a ViT with a class token. Other backbones are read at their end."""
    if not isinstance(backbone, VisionTransformer | Eva) or backbone.cls_token is None:
        return []
    depth = len(backbone.blocks)
    return sorted({math.ceil(depth * (part + 1) / READ_BLOCKS) - 1 for part in range(READ_BLOCKS)})


def last_class_token(backbone: Any) -> slice:
    """Where it lies in the output of `Pooling`. Without blocks to read, all of that stands in."""
    if not blocks_to_read(backbone):
        return slice(None)
    return slice(-2 * backbone.embed_dim, -backbone.embed_dim)


class Pooling(nn.Module):
    """What a readout reads: the class token and the mean patch after each of some blocks."""

    def __init__(self, backbone: Any, blocks: list[int]) -> None:
        super().__init__()
        self.backbone = backbone
        self._blocks = blocks

    def forward(self, images: Tensor) -> Tensor:
        return self.with_own_features(images)[0]

    def with_own_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """In a fine-tuning, only what the readout reads gives the backbone gradients."""
        if not self._blocks:
            tokens = self.backbone.forward_features(images)
            pooled = self.backbone.forward_head(tokens, pre_logits=True)
            return pooled, self.backbone.forward_head(tokens.detach())
        tokens, layers = self.backbone.forward_intermediates(
            images, self._blocks, return_prefix_tokens=True, norm=True, output_fmt="NLC"
        )
        parts = [part for patches, prefix in layers for part in (prefix[:, 0], patches.mean(1))]
        return torch.cat(parts, dim=1), self.backbone.forward_head(tokens.detach())


class WithReadout(nn.Module):
    """With `adds_own_features`, the backbone's own features follow the readout's in each row."""

    def __init__(
        self, backbone: nn.Module, readout: Readout, adds_own_features: bool = False
    ) -> None:
        super().__init__()
        self.pooling = Pooling(backbone, readout["blocks"].tolist())
        like = next(backbone.parameters())
        dtype = torch.promote_types(like.dtype, torch.float32)
        self.weight = nn.Buffer(readout["weight"].to(like.device, dtype))
        self.mean = nn.Buffer(readout["mean"].to(like.device, dtype))
        self.bias = nn.Buffer(readout.get("bias", torch.zeros(())).to(like.device, dtype))
        self._adds_own_features = adds_own_features

    def forward(self, images: Tensor) -> Tensor:
        pooled, own = self.pooling.with_own_features(images)
        # The map magnifies small differences, which half precision would round away.
        with torch.autocast(pooled.device.type, enabled=False):
            features = functional.linear(pooled.to(self.mean) - self.mean, self.weight) + self.bias
        if self._adds_own_features:
            return torch.cat([features, own.to(features)], dim=1)
        return features


def with_readout(
    backbone: nn.Module, readout: Readout | None, adds_own_features: bool = False
) -> nn.Module:
    return WithReadout(backbone, readout, adds_own_features) if readout else backbone
