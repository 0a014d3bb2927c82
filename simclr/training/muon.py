"""Muon (Jordan and others, 2024): orthogonalised momentum for matrices, and AdamW for the rest.

timm's Muon gives the same update, but always works in bf16, and cannot skip a step on the device.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from simclr.distributed.backends.base import Backend
from simclr.distributed.backends.onednn import add_product, matmul

MOMENTUM = 0.9
# The cost of orthogonalising grows with the square of a matrix's shorter side: a projector's
# 4096 x 4096 takes ten times the arithmetic of all of ViT-S. So beyond MAX_SIDE, each strip of rows
# is orthogonalised alone. That affects projectors of width 2,048 or more, and no ViT up to ViT-G.
MAX_SIDE, STRIP_ROWS = 2047, 256
# Five Newton-Schulz steps, by Jiacheng You, that bring all but the least singular values near 1.
POLYNOMIALS = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)


class Stack(NamedTuple):
    """The matrices of one shape in one parameter group."""

    matrices: list[Any]
    group: dict[str, Any]


class Muon(torch.optim.AdamW):
    """Every rank keeps the whole state, so a checkpoint fits any number of ranks."""

    def __init__(
        self, parameters: list[Any], lr: float, in_bf16: bool, backend: Backend, **options: Any
    ) -> None:
        super().__init__(parameters, lr, betas=(0.9, 0.95), eps=1e-7, **options)
        self._in_bf16 = in_bf16
        self._backend = backend

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        hidden = {}  # Hiding the matrices' gradients makes AdamW's step skip them.
        for stacks in self._stacks_by_size():
            momenta = [self._advance_momentum(stack.matrices) for stack in stacks]
            directions = self._directions(momenta)
            for stack, direction in zip(stacks, directions, strict=True):
                self._descend(stack, direction)
                for matrix in stack.matrices:
                    hidden[matrix] = matrix.grad
                    matrix.grad = None
        super().step()
        for matrix, gradient in hidden.items():
            matrix.grad = gradient

    def _stacks_by_size(self) -> list[list[Stack]]:
        """Group the stacks of one shape or its transpose, which are orthogonalised together."""
        by_size = defaultdict(list)
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None and _is_matrix(parameter):
                    by_shape[parameter.shape].append(parameter)
            for matrices in by_shape.values():
                by_size[_sides(matrices[0])].append(Stack(matrices, group))
        return list(by_size.values())

    def _advance_momentum(self, matrices: list[Any]) -> Tensor:
        """Update the matrices' momentum, and return it as (count, rows, columns)."""
        for matrix in matrices:
            if not self.state[matrix]:
                self.state[matrix]["momentum_buffer"] = torch.zeros_like(matrix)
        kept = [self.state[matrix]["momentum_buffer"] for matrix in matrices]
        before = torch.stack(kept)
        momentum = before.lerp(torch.stack([matrix.grad for matrix in matrices]), 1 - MOMENTUM)
        momentum = self._unless_skipped(momentum, before)
        torch._foreach_copy_(kept, momentum.unbind())
        return momentum.flatten(2)

    def _directions(self, momenta: list[Tensor]) -> list[Tensor]:
        wide = torch.cat([each.mT if _is_tall(each) else each for each in momenta])
        count, rows, columns = wide.shape
        if rows > MAX_SIDE:  # Pad the last strip with rows of zeros, which stay zeros.
            wide = functional.pad(wide, (0, 0, 0, -rows % STRIP_ROWS)).view(-1, STRIP_ROWS, columns)
        wide = self._orthogonalise_together(wide).reshape(count, -1, columns)[:, :rows]
        parts = wide.split([len(each) for each in momenta])
        return [
            (part.mT if _is_tall(momentum) else part).contiguous().to(momentum.dtype)
            for part, momentum in zip(parts, momenta, strict=True)
        ]

    def _orthogonalise_together(self, wide: Tensor) -> Tensor:
        """Rank i mod world_size does matrix i, and shares the result.

        Ranks that run out of matrices repeat the last, so that all run the same graph.
        """
        backend = self._backend
        count = len(wide)
        dtype = torch.bfloat16 if self._in_bf16 else wide.dtype
        if backend.world_size == 1 or count == 1:
            return orthogonalise(wide, dtype)
        numbers = torch.arange(count, device=wide.device)
        own = (numbers[:: backend.world_size] + backend.rank_on_device).clamp_max(count - 1)
        results = orthogonalise(wide.index_select(0, own), dtype)
        if backend.world_size <= 2 * count:
            return backend.stack_tensor(results).transpose(0, 1).flatten(0, 1)[:count]
        # Most ranks would only send repeats. A sum to which they add zeros moves fewer bytes.
        is_own = numbers % backend.world_size == backend.rank_on_device
        return backend.sum_tensor(torch.where(is_own[:, None, None], results, 0))

    def _descend(self, stack: Stack, direction: Tensor) -> None:
        weights = torch.stack(stack.matrices)
        # Scale the update to the size of AdamW's, so that the two can share a learning rate.
        change = direction.mul_(0.2 * max(direction.shape[1:]) ** 0.5).view_as(weights)
        change.add_(weights, alpha=stack.group["weight_decay"]).mul_(stack.group["lr"])
        torch._foreach_sub_(stack.matrices, self._unless_skipped(change, 0).unbind())

    def _unless_skipped(self, value: Tensor, otherwise: Tensor | int) -> Tensor:
        skip = getattr(self, "found_inf", None)  # Fused AdamW reads the same flag.
        return value if skip is None else torch.where(skip > 0, otherwise, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # AdamW's own method would look for a "step" in each state, and Muon's states have none.
        torch.optim.Optimizer.__setstate__(self, state)


def orthogonalise(wide: Tensor, dtype: torch.dtype) -> Tensor:
    """Bring the singular values near 1 and keep the singular vectors, working in `dtype`.

    It takes (count, rows, columns), returns `dtype`, and is cheapest with rows <= columns.
    """
    wide = (wide / torch.linalg.matrix_norm(wide, keepdim=True).clamp_min(1e-7)).to(dtype)
    for a, b, c in POLYNOMIALS:
        gram = matmul(wide, wide.mT)
        polynomial = add_product(gram, gram, gram, beta=b, alpha=c)
        wide = add_product(wide, polynomial, wide, beta=a, alpha=1)
    return wide


def _is_matrix(parameter: Tensor) -> bool:
    if parameter.ndim < 2 or parameter.shape[1] == 1:  # It is a bias or a depthwise kernel.
        return False
    short, long = _sides(parameter)
    return short >= 4 and long <= 128 * short


def _sides(parameter: Tensor) -> tuple[int, ...]:
    """Return the shorter and the longer side of the parameter, flattened to a matrix."""
    return tuple(sorted([len(parameter), parameter.numel() // len(parameter)]))


def _is_tall(matrices: Tensor) -> bool:
    return matrices.shape[1] > matrices.shape[2]
