"""Matrix products through oneDNN, on the CPUs where that is twice as fast as torch's own."""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

MIN_NUMBERS = 4096  # With fewer, oneDNN takes longer to set up than it saves.


@functools.cache
def mkl_is_slow() -> bool:
    """torch multiplies with MKL, which leaves AVX-512 unused on AMD's processors."""
    cpus = Path("/proc/cpuinfo")
    return (
        torch.backends.cpu.get_cpu_capability() == "AVX512"
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and cpus.exists()
        and "AuthenticAMD" in cpus.read_text()
    )


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, for two matrices or two stacks of them, on any device. It has no gradient."""
    if not _suits(left):
        return left @ right
    if left.ndim == 3:
        return torch.stack([matmul(*pair) for pair in zip(left, right, strict=True)])
    # oneDNN copies a first operand that is not contiguous, so put the smaller one first.
    if not left.is_contiguous() and right.shape[1] < len(left):
        return _linear(right.T, left).T
    return _linear(left, right.T)


def add_product(base: Tensor, left: Tensor, right: Tensor, beta: float, alpha: float) -> Tensor:
    """`beta * base + alpha * left @ right`, for stacks of matrices. It has no gradient."""
    if not _suits(left):
        return torch.baddbmm(base, left, right, beta=beta, alpha=alpha)
    return matmul(left, right).mul_(alpha).add_(base, alpha=beta)


def _suits(left: Tensor) -> bool:
    return (
        left.is_cpu
        and left.dtype == torch.float32
        and not (torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"))
        and left.numel() >= MIN_NUMBERS
        and mkl_is_slow()
    )


def _linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return product


class Linear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        if not _suits(inputs):
            return super().forward(inputs)
        outputs: Tensor = _Product.apply(inputs.flatten(0, -2), self.weight, self.bias)
        return outputs.view(*inputs.shape[:-1], -1)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return _linear(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        needs = ctx.needs_input_grad
        return (
            matmul(gradient, weight) if needs[0] else None,
            matmul(gradient.T, rows) if needs[1] else None,
            gradient.sum(0) if needs[2] else None,
        )
