"""SimCLR for Vision Transformers. Only the names here are public; every submodule is internal."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["nt_xent", "train"]

# The imports are inside the functions so that `--help` and a mistyped key do not wait for torch.


def train(*overrides: str) -> Path:
    """Run `simclr train` with these overrides, and return the run folder."""
    from simclr.overrides import compose_request
    from simclr.training.start import start

    return Path(start(compose_request(overrides)))


def nt_xent(view_a: Tensor, view_b: Tensor, temperature: float = 0.1) -> Tensor:
    """The SimCLR loss of two (N, D) batches, where row i of each shows the same image."""
    from simclr.loss import nt_xent_of_views

    return nt_xent_of_views(view_a, view_b, temperature)
