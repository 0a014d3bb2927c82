"""NT-Xent: each view must pick out its partner among all other views of the global batch."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from simclr.distributed.backend import Backend


class Contrast(NamedTuple):
    loss: Tensor
    pair_accuracy: Tensor  # the share of views whose partner is their nearest


def global_nt_xent(embeddings: Tensor, temperature: float, backend: Backend) -> Contrast:
    """This rank's (2n, D) rows against all ranks' columns. Rows 2i and 2i + 1 are partners.

    The mean of the ranks' losses is the loss of the whole batch, so averaging their gradients
    gives its gradient.
    """
    rows = _unit_rows(embeddings)
    columns = backend.gather_with_gradients(rows)
    positions = torch.arange(len(columns), device=rows.device).view(backend.world_size, -1)
    return _contrast(rows, columns, (positions * backend.is_rank[:, None]).sum(0), temperature)


def nt_xent_of_views(view_a: Tensor, view_b: Tensor, temperature: float) -> Tensor:
    if view_a.ndim != 2 or view_a.shape != view_b.shape or not len(view_a):
        shapes = f"{tuple(view_a.shape)} and {tuple(view_b.shape)}"
        raise ValueError(f"The views must both have the shape (N, D) with N > 0, not {shapes}.")
    if not temperature > 0:
        raise ValueError(f"The temperature must be above 0, not {temperature}.")
    with torch.autocast(view_a.device.type, enabled=False):
        rows = _unit_rows(torch.stack([view_a, view_b], dim=1).flatten(0, 1))
        return _contrast(rows, rows, torch.arange(len(rows), device=rows.device), temperature).loss


def _unit_rows(embeddings: Tensor) -> Tensor:
    at_least_fp32 = torch.promote_types(embeddings.dtype, torch.float32)
    rows = embeddings.to(at_least_fp32)
    norms = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    # Dividing a zero row by a tiny floor instead would give it a gradient that overflows fp16.
    return rows / torch.where(norms > 0, norms, 1.0)


def _contrast(rows: Tensor, columns: Tensor, own_column: Tensor, temperature: float) -> Contrast:
    logits = (rows / temperature) @ columns.T  # (2n, 2N)
    logits = logits.scatter(1, own_column[:, None], -torch.inf)
    partner = own_column ^ 1
    found = logits.detach().argmax(dim=1) == partner
    return Contrast(functional.cross_entropy(logits, partner), found.to(rows.dtype).mean())
