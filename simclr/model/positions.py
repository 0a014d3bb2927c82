"""Fixed sine-cosine positions, which spare a ViT from learning where its patches lie."""

from typing import Any

import torch
from timm.layers import build_sincos2d_pos_embed

from simclr.model.encoder import is_vit

# The usual 10,000 and 1 gained nothing: most of their waves are flat across a grid of patches, and
# drown what an untrained patch embedding gives.
TEMPERATURE, AMPLITUDE = 10, 0.3


def can_fix_positions(model: Any) -> bool:
    return is_vit(model) and model.pos_embed is not None and model.embed_dim % 4 == 0


@torch.no_grad()
def fix_positions(vit: Any) -> None:
    """They go into the table that timm would learn, so plain timm loads them."""
    table = build_sincos2d_pos_embed(vit.patch_embed.grid_size, vit.embed_dim, TEMPERATURE)
    vit.pos_embed.zero_().requires_grad_(False)
    vit.pos_embed[0, -len(table) :] = AMPLITUDE * table
