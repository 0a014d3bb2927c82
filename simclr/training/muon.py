"""Muon (Jordan and others, 2024): momentum, orthogonalised, for the matrices. AdamW for the rest.

timm's gives the same update, but always works in bf16, and cannot skip a step on the device.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from simclr.distributed.onednn import matmul

MOMENTUM = 0.9
# Five Newton-Schulz steps, by Jiacheng You, that bring all but the least singular values near 1.
POLYNOMIALS = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)


class Muon(torch.optim.AdamW):
    def __init__(self, parameters: list[Any], lr: float, in_bf16: bool, **options: Any) -> None:
        super().__init__(parameters, lr, betas=(0.9, 0.95), eps=1e-7, **options)
        self._in_bf16 = in_bf16

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        hidden = {}  # from AdamW, which passes over what has no gradient
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None and self._is_for_muon(parameter):
                    by_shape[parameter.shape].append(parameter)
            for matrices in by_shape.values():
                self._update(matrices, group)
                for matrix in matrices:
                    hidden[matrix], matrix.grad = matrix.grad, None
        super().step()
        for matrix, gradient in hidden.items():
            matrix.grad = gradient

    def _is_for_muon(self, parameter: Tensor) -> bool:
        if state := self.state.get(parameter):
            return "momentum_buffer" in state
        if parameter.ndim < 2 or parameter.shape[1] == 1:  # a bias, or a depthwise convolution
            return False
        short, long = sorted(parameter.flatten(1).shape)
        return short >= 4 and long <= 128 * short

    def _update(self, matrices: list[Any], group: dict[str, Any]) -> None:
        for matrix in matrices:
            if not self.state[matrix]:
                self.state[matrix]["momentum_buffer"] = torch.zeros_like(matrix)
        kept = [self.state[matrix]["momentum_buffer"] for matrix in matrices]
        gradient, before = torch.stack([m.grad for m in matrices]), torch.stack(kept)
        momentum = before.lerp(gradient, 1 - MOMENTUM)
        flat = momentum.flatten(2)
        update = orthogonalise(flat, torch.bfloat16 if self._in_bf16 else flat.dtype)
        # To the size of AdamW's update, so that the two can share a learning rate.
        update.mul_(0.2 * max(flat.shape[1:]) ** 0.5)
        change = update.view_as(momentum).add_(torch.stack(matrices), alpha=group["weight_decay"])
        change = change.mul_(group["lr"])
        if (skip := getattr(self, "found_inf", None)) is not None:  # as fused AdamW reads it
            momentum, change = torch.where(skip > 0, before, momentum), change.where(skip == 0, 0)
        torch._foreach_copy_(kept, momentum.unbind())
        torch._foreach_sub_(matrices, change.unbind())

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also takes timm's state, which older checkpoints hold."""
        for own in state["state"].values():
            own.pop("use_muon", None)
        torch.optim.Optimizer.__setstate__(self, state)  # AdamW's would look for a step in each


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """(count, rows, columns): the same singular vectors, with singular values near 1."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT.contiguous() if is_tall else matrices
    wide = (wide / torch.linalg.matrix_norm(wide, keepdim=True).clamp_min(1e-7)).to(dtype)
    for a, b, c in POLYNOMIALS:
        gram = matmul(wide, wide.mT)
        wide = matmul(matmul(gram, gram).mul_(c).add_(gram, alpha=b), wide).add_(wide, alpha=a)
    return (wide.mT if is_tall else wide).to(matrices.dtype).contiguous()
