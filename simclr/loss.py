"""NT-Xent: each view must pick out its partners among the views of the global batch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from simclr.distributed.backends.base import Backend
from simclr.distributed.backends.onednn import matmul

TILE_ROWS = 256


class Contrast(NamedTuple):
    loss: Tensor
    pair_accuracy: Tensor  # This is the share of partners that are nearer than every negative.


def global_nt_xent(
    embeddings: Tensor, temperature: float, backend: Backend, views: int = 2
) -> Contrast:
    """Contrast this rank's (images * views, D) embeddings with all ranks'.

    The views of an image are neighbouring rows, and are each other's partners. Each partner
    competes with the views of the other images alone, so that partners never push each other away.

    The mean of the ranks' losses is the loss of the whole batch, so averaging their gradients
    gives its gradient.
    """
    rows = _unit_rows(embeddings)
    columns = backend.gather_with_gradients(rows)
    positions = torch.arange(len(columns), device=rows.device).view(backend.world_size, -1)
    own_column = (positions * backend.is_rank[:, None]).sum(0)
    with backend.tf32(False):
        return Contrast(*_InTiles.apply(rows / temperature, columns, own_column, views))


def nt_xent_of_views(view_a: Tensor, view_b: Tensor, temperature: float) -> Tensor:
    if view_a.ndim != 2 or view_a.shape != view_b.shape or not len(view_a):
        shapes = f"{tuple(view_a.shape)} and {tuple(view_b.shape)}"
        raise ValueError(f"The views must both have the shape (N, D) with N > 0, not {shapes}.")
    if not temperature > 0:
        raise ValueError(f"The temperature must be above 0, not {temperature}.")
    with torch.autocast(view_a.device.type, enabled=False):
        rows = _unit_rows(torch.stack([view_a, view_b], dim=1).flatten(0, 1))
        own_column = torch.arange(len(rows), device=rows.device)
        loss: Tensor = _InTiles.apply(rows / temperature, rows, own_column, 2)[0]
        return loss


def _unit_rows(embeddings: Tensor) -> Tensor:
    at_least_fp32 = torch.promote_types(embeddings.dtype, torch.float32)
    rows = embeddings.to(at_least_fp32)
    norms = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    # Dividing a zero row by a tiny floor instead would give it a gradient that overflows fp16.
    return rows / torch.where(norms > 0, norms, 1.0)


def _partner_columns(own_column: Tensor, views: int) -> Tensor:
    """(rows,) -> (rows, views - 1): the columns of the other views of each row's image."""
    view = own_column[:, None] % views
    others = (view + torch.arange(1, views, device=view.device)) % views
    return own_column[:, None] - view + others


class _InTiles(torch.autograd.Function):
    """Computes the loss and the pair accuracy, in memory that is linear in the batch.

    It works on a tile of rows at a time. The forward pass computes each tile's share of the
    gradients straight away, so no logits are kept or computed twice.
    """

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, columns: Tensor, own_column: Tensor, views: int
    ) -> tuple[Tensor, ...]:
        partner_columns = _partner_columns(own_column, views)
        # Allocate the results first: allocating them between tiles would fragment a CPU's heap.
        losses = rows.new_empty(partner_columns.shape)
        found = rows.new_empty(partner_columns.shape)
        row_grads = torch.zeros_like(rows)
        column_grads = columns.new_zeros(columns.T.shape)
        for start in range(0, len(rows), TILE_ROWS):
            tile = slice(start, start + TILE_ROWS)
            partners = partner_columns[tile]
            logits = matmul(rows[tile], columns.T).scatter_(1, own_column[tile, None], -torch.inf)
            positive = logits.gather(1, partners)
            rival = logits.scatter_(1, partners, -torch.inf).amax(1, keepdim=True)
            # Each partner has a softmax of its own, shifted by its largest logit. The negatives
            # are exponentiated only once, and `rescale` brings them to each partner's shift.
            top = torch.maximum(positive, rival)
            shift = top.amin(1, keepdim=True)
            rescale = (shift - top).exp()
            weights = logits.sub_(shift).exp_()
            negatives = weights.sum(1, keepdim=True) * rescale
            total = negatives + (positive - top).exp()
            losses[tile] = total.log() + (top - positive)
            found[tile] = (positive > rival).to(top)
            if any(ctx.needs_input_grad):
                # `weights` becomes the partners' mean of (softmax - target), times `divisor`.
                # Dividing is left to the tensors of width D, which are narrower and so cheaper.
                first = total[:, :1]
                divisor = first / (rescale * first / total).mean(1, keepdim=True)
                weights.scatter_(1, partners, -negatives * (divisor / total) / (views - 1))
                row_grads[tile] = matmul(weights, columns) / divisor
                column_grads += matmul((rows[tile] / divisor).T, weights)
        ctx.save_for_backward(row_grads, column_grads.T)
        accuracy = found.mean()
        ctx.mark_non_differentiable(accuracy)
        return losses.mean(), accuracy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        row_grads, column_grads = ctx.saved_tensors
        scale = gradient / len(row_grads)
        return row_grads * scale, column_grads * scale, None, None
