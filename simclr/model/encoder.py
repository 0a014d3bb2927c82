"""A timm model's forward pass, with patch dropping and small views, and no needless work."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from timm.layers import Attention, PatchEmbed
from timm.models.eva import Eva
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from simclr.errors import SettingsError

# The schedule is cut into equal parts, and each applies this fraction of model.patch_drop. Each
# distinct value is another shape to compile.
STAGES = (1, 1, 1, 1, 0.5, 0.5, 0.5, 0)


class Tokens(NamedTuple):
    """What passes from one block to the next."""

    values: Tensor  # (views, prefix + patches, D)
    rope: Tensor | None = None  # These are an EVA's rotary positions, which all views share.


class Encoder(nn.Module):
    """Computes the same output as `model`, which is left as is so that timm loads its weights.

    The first `frozen_blocks` can run apart, in `through_frozen_blocks`, so that their output
    can be kept and used again. A plain ViT also takes images of the `smaller_sizes`.
    With `adds_mean_patch`, the mean of the last block's patches follows the model's output.
    """

    def __init__(
        self,
        model: Any,
        frozen_blocks: int = 0,
        smaller_sizes: Sequence[int] = (),
        adds_mean_patch: bool = False,
    ) -> None:
        super().__init__()
        self.model = model
        self._frozen_blocks = frozen_blocks
        self._adds_mean_patch = adds_mean_patch
        self._cuts_last_block = (
            is_vit(model) and _reads_only_the_class_token(model) and not adds_mean_patch
        )
        self._smaller_sizes = tuple(smaller_sizes)
        for size in smaller_sizes:
            resampling = _position_resampling(model, size)
            self.register_buffer(f"resampling_to_{size}", resampling, persistent=False)

    def forward(
        self,
        inputs: Tensor | Tokens,
        patches: Tensor | None = None,
        small: Tensor | Tokens | None = None,
    ) -> Tensor:
        """Take images, or their tokens after the frozen blocks.

        If `patches`, of shape (views, kept), is given, a ViT sees only those patches of `inputs`.
        The features of `small` views follow the others. DDP needs both sizes in one call.
        """
        features = self._of_one_size(inputs, patches)
        if small is None:
            return features
        return torch.cat([features, self._of_one_size(small, None)])

    def _of_one_size(self, inputs: Tensor | Tokens, patches: Tensor | None) -> Tensor:
        vit = self.model
        if not isinstance(inputs, Tokens):
            needs_tokens = self._cuts_last_block or self._smaller_sizes or self._adds_mean_patch
            if patches is None and not needs_tokens:
                return vit(inputs)  # type: ignore[no-any-return]
            inputs = self.through_frozen_blocks(inputs, patches)
        values, rope = inputs
        options: dict[str, Any] = {} if rope is None else {"rope": rope}
        for number in range(self._frozen_blocks, len(vit.blocks)):
            block = vit.blocks[number]
            if self._cuts_last_block and block is vit.blocks[-1]:
                values = _class_token_after(block, values)
            elif vit.grad_checkpointing:
                values = checkpoint(block, values, use_reentrant=False, **options)
            else:
                values = block(values, **options)
        values = vit.norm(values)
        features: Tensor = vit.forward_head(values)
        if self._adds_mean_patch:
            return torch.cat([features, values[:, vit.num_prefix_tokens :].mean(1)], dim=1)
        return features

    def through_frozen_blocks(self, images: Tensor, patches: Tensor | None = None) -> Tokens:
        vit = self.model
        if (size := images.shape[-1]) in self._smaller_sizes:
            embedded: Any = _embed_small(vit, images, getattr(self, f"resampling_to_{size}"))
        else:
            embedded = vit._pos_embed(vit.patch_embed(images))
        if is_vit(vit):
            embedded = vit.patch_drop(_keeping(patches, embedded, vit.num_prefix_tokens)), None
        values, rope = embedded
        options = {} if rope is None else {"rope": rope}
        values = vit.norm_pre(values)
        for number in range(self._frozen_blocks):
            values = vit.blocks[number](values, **options)
        return Tokens(values, rope)


def _position_resampling(vit: Any, size: int) -> Tensor:
    """The matrix that takes a ViT's position embeddings to the tokens of a smaller image.

    It holds timm's bicubic resampling, which XLA would otherwise leave to the CPU at every step.
    """
    embedding = vit.patch_embed
    side = size // embedding.patch_size[0]
    one_hot = torch.eye(embedding.num_patches, dtype=torch.float64)
    grids = one_hot.view(-1, 1, *embedding.grid_size)
    resampled = functional.interpolate(grids, side, mode="bicubic", antialias=True)
    of_patches = resampled.flatten(1).T
    prefix = vit.num_prefix_tokens
    of_prefix = torch.eye(prefix, 0 if vit.no_embed_class else prefix, dtype=torch.float64)
    matrix: Tensor = torch.block_diag(of_prefix, of_patches)
    return matrix.to(embedding.proj.weight)


def _embed_small(vit: Any, images: Tensor, resampling: Tensor) -> Tensor:
    patches = vit.patch_embed.norm(vit.patch_embed.proj(images).flatten(2).mT)
    prefix = [each for each in (vit.cls_token, vit.reg_token) if each is not None]
    tokens = torch.cat([*(each.expand(len(images), -1, -1) for each in prefix), patches], dim=1)
    if vit.pos_embed is not None:
        # Autocast makes the product half precision, but the residual stream must stay in full.
        tokens = tokens + (resampling @ vit.pos_embed).to(vit.pos_embed.dtype)
    return vit.pos_drop(tokens)  # type: ignore[no-any-return]


def _keeping(patches: Tensor | None, tokens: Tensor, prefix: int) -> Tensor:
    if patches is None:
        return tokens
    rest = tokens[:, prefix:]
    kept = rest.gather(1, patches[:, :, None].expand(-1, -1, rest.shape[2]))
    return torch.cat([tokens[:, :prefix], kept], dim=1)


def frozen_blocks_of(model: Any) -> int:
    """Count the frozen blocks that an Encoder can run apart."""
    if not has_plain_blocks(model):
        return 0
    trains = [any(each.requires_grad for each in block.parameters()) for block in model.blocks]
    return trains.index(True) if any(trains) else 0


def has_plain_blocks(model: Any) -> bool:
    """An Encoder can run these one by one: a ViT's, or an EVA's as in DINOv3."""
    return is_vit(model) or (type(model) is Eva and not model.rope_mixed)


def takes_smaller_sizes(model: Any) -> bool:
    return is_vit(model) and type(model.patch_embed) is PatchEmbed


def is_vit(model: nn.Module) -> bool:
    """Check the exact type, as the code below does, because a subclass may compute anything."""
    return type(model) is VisionTransformer


def _reads_only_the_class_token(vit: Any) -> bool:
    block = vit.blocks[-1]
    if vit.global_pool != "token" or vit.attn_pool is not None or type(block) is not Block:
        return False
    attention = block.attn
    parts = {name for name, part in attention.named_children() if type(part) is not nn.Identity}
    return (
        type(attention) is Attention
        and parts == {"qkv", "attn_drop", "proj", "proj_drop"}
        and not attention.attn_drop.p
    )


def _class_token_after(block: Any, tokens: Tensor) -> Tensor:
    """(views, T, D) -> (views, 1, D): the first row of the block's output."""
    attended = _attend_from_first(block.attn, block.norm1(tokens))
    token: Tensor = tokens[:, :1] + block.drop_path1(block.ls1(attended))
    return token + block.drop_path2(block.ls2(block.mlp(block.norm2(token))))  # type: ignore[no-any-return]


def _attend_from_first(attention: Any, tokens: Tensor) -> Tensor:
    """Attend from the first token only, without computing any token's key or value.

    The key matrix is applied to the query, and the value matrix to the tokens' weighted mean.
    The key's bias adds the same to all scores, which the softmax ignores.
    """
    heads = attention.num_heads
    bias = attention.qkv.bias
    to_query, to_key, to_value = attention.qkv.weight.chunk(3)
    query_bias, _, value_bias = (None, None, 0) if bias is None else bias.chunk(3)
    query = functional.linear(tokens[:, 0], to_query, query_bias) * attention.scale
    by_head = query.unflatten(1, (heads, -1))
    probes = torch.einsum("nhd,hdD->nhD", by_head, to_key.unflatten(0, (heads, -1)))
    means = (probes @ tokens.mT).softmax(dim=2) @ tokens  # (views, heads, D)
    values = torch.einsum("nhD,hdD->nhd", means, to_value.unflatten(0, (heads, -1)))
    output: Tensor = attention.proj_drop(attention.proj(values.flatten(1) + value_bias))
    return output[:, None]


@dataclass(frozen=True)
class PatchDrop:
    """How many of its patches a view keeps: few at first, and all in the end, as in later use."""

    share: float = 0
    patches: int = 0  # How many a view has, or 0 if none are ever dropped.

    @classmethod
    def of(cls, backbone: Any, share: float, size: int) -> "PatchDrop":
        return cls(share, patches_in(backbone, size) if share else 0)

    def kept(self, step: int, steps: int) -> int | None:
        """Return how many patches a view keeps at this step, or None if it keeps all."""
        return self._kept_in(STAGES[len(STAGES) * step // steps])

    def counts(self) -> set[int | None]:
        return set(map(self._kept_in, STAGES))

    def _kept_in(self, stage: float) -> int | None:
        dropped = math.floor(stage * self.share * self.patches)
        return self.patches - dropped if dropped else None


def patches_in(vit: Any, size: int) -> int:
    return int(size // vit.patch_embed.patch_size[0]) ** 2


def patch_features(model: Any, images: Tensor) -> Tensor:
    """The last layer's features for each patch, as (n, rows, columns, D)."""
    if not hasattr(model, "forward_intermediates"):
        raise SettingsError(f"timm's {type(model).__name__} gives no features for patches.")
    (grid,) = model.forward_intermediates(images, indices=1, norm=True, intermediates_only=True)
    return torch.permute(grid, (0, 2, 3, 1))
