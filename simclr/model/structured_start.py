"""A start for a ViT that has the structure which it would otherwise spend its first steps finding.

Only values change, so timm loads the backbone as any other. No step depends on the signs of
eigenvectors, which differ between machines.
"""

from typing import Any

import torch
from timm.layers import Attention, PatchEmbed
from torch import Tensor, nn
from torch.nn import functional

from simclr.data.collection import Collection
from simclr.errors import RunError
from simclr.model.backbone import seeded
from simclr.model.encoder import is_vit
from simclr.model.spec import ModelSpec

# A floor is added to each variance of the patches, so that whitening does not blow up their noise.
# Most of a patch's directions hold nothing else, so in noisy images it follows their median.
VARIANCE_FLOOR, FLOOR_OVER_NOISE = 0.05, 10
MAX_WHITENED = 4096  # A patch of more values, as of a hyperspectral image, would take too long.
WHITENING_IMAGES = 256
QUERY_KEY_CORRELATION = 0.8
VALUE_OUTPUT_GAIN = 0.4


def can_be_structured(model: Any) -> bool:
    return (
        is_vit(model)
        and type(model.patch_embed) is PatchEmbed
        and all(type(getattr(block, "attn", None)) is Attention for block in model.blocks)
    )


def structure_for(vit: Any, images: Collection, spec: ModelSpec, seed: int) -> dict[str, Tensor]:
    """Give the ViT its start for these images, and return its state."""
    preprocessing = spec.preprocessing
    sample = images.sample(WHITENING_IMAGES, seed)
    if not (views := sample.read_all(preprocessing.view)):
        raise RunError(f"None of {len(sample):,} images could be read. `simclr inspect` says why.")
    structure(vit, preprocessing.normalised(torch.stack(views), torch.float64), seed)
    return dict(vit.state_dict())


@torch.no_grad()
def structure(vit: Any, images: Tensor, seed: int) -> None:
    """`images` is a normalised sample of those that the ViT will train on, as (n, C, H, W)."""
    with seeded(seed):
        if vit.patch_embed.proj.weight[0].numel() <= MAX_WHITENED:
            _whiten_patches(vit.patch_embed.proj, images)
        for block in vit.blocks:
            _mimic_attention(block.attn)
    if vit.pos_embed is not None:
        positions = _sines_and_cosines(vit.patch_embed.grid_size[0], vit.embed_dim)
        vit.pos_embed[0, -len(positions) :] = positions


def _whiten_patches(projection: Any, images: Tensor) -> None:
    """Most of a patch's variance is its mean colour. Whitening gives edges and textures a say."""
    side = projection.kernel_size
    patches = functional.unfold(images.double(), side, stride=side).mT.flatten(0, 1)
    variances, directions = torch.linalg.eigh(patches.T.cov(correction=0))
    floor = (FLOOR_OVER_NOISE * variances.median()).clamp_min(VARIANCE_FLOOR)
    whitening = directions * (variances + floor).rsqrt() @ directions.T
    weight = _orthogonal(projection.out_channels, len(whitening)) @ whitening
    # Tokens get a variance of 1, unless the images are all but blank.
    variance = (patches @ weight.T).var(0, correction=0).mean()
    weight /= variance.clamp_min(1e-3).sqrt()
    projection.weight.copy_(weight.view_as(projection.weight))
    if projection.bias is not None:
        projection.bias.copy_(-weight @ patches.mean(0))


def _mimic_attention(attention: Any) -> None:
    """Mimetic initialisation (Trockman and Kolter, 2023).

    As in trained ViTs, a token attends to those that are like it, and subtracts what it finds.
    """
    to_query, to_key, to_value = attention.qkv.weight.chunk(3)
    query, other, value = (_orthogonal(*to_query.shape) for _ in range(3))
    to_query.copy_(query)
    to_key.copy_(QUERY_KEY_CORRELATION * query + (1 - QUERY_KEY_CORRELATION**2) ** 0.5 * other)
    to_value.copy_(VALUE_OUTPUT_GAIN**0.5 * value)
    attention.proj.weight.copy_(-to_value.T)


def _sines_and_cosines(side: int, width: int) -> Tensor:
    """Positions on a square grid, as (side * side, width). Their waves are all of use on it."""
    waves = width // 4
    # The shortest wave spans four patches, and the longest four times the grid.
    frequencies = torch.pi / 2 / side ** torch.linspace(0, 1, waves, dtype=torch.float64)
    cells = torch.cartesian_prod(torch.arange(side), torch.arange(side))
    angles = (cells[:, :, None] * frequencies).flatten(1)
    return functional.pad(torch.cat([angles.sin(), angles.cos()], dim=1), (0, width % 4))


def _orthogonal(rows: int, columns: int) -> Tensor:
    return nn.init.orthogonal_(torch.empty(rows, columns, dtype=torch.float64))
