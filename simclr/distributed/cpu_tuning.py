"""What makes training faster on a CPU, with the same result up to rounding."""

import ctypes
import functools
import platform
from pathlib import Path
from typing import Any

import torch
from timm.layers import Attention, PatchEmbed
from torch import Tensor, nn

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
FEW_PATCHES = 64  # up to here, plain attention beats the fused kernel
MIN_NUMBERS = 4096  # below that, oneDNN takes longer to set up than it saves


def tune(network: nn.Module) -> None:
    _keep_freed_memory()
    modules = list(network.modules())
    if any(
        isinstance(each, PatchEmbed) and 0 < (each.num_patches or 0) <= FEW_PATCHES
        for each in modules
    ):
        for attention in (each for each in modules if isinstance(each, Attention)):
            attention.fused_attn = False  # type: ignore[misc]
    if mkl_is_slow():
        for linear in (each for each in modules if type(each) is nn.Linear):
            linear.__class__ = _OneDnnLinear


def _keep_freed_memory() -> None:
    """glibc would hand a step's memory back to the system, and fault it in again for the next."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 * 2**20)  # the most that it accepts
        libc.mallopt(M_TRIM_THRESHOLD, 2**30)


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
    if not _suits_onednn(left):
        return left @ right
    if left.ndim == 3:
        return torch.stack([matmul(*pair) for pair in zip(left, right, strict=True)])
    if not left.is_contiguous() and right.shape[1] < len(left):  # it copies the first, if need be
        return _linear(right.T, left).T
    return _linear(left, right.T)


def _suits_onednn(left: Tensor) -> bool:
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


class _OneDnnLinear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        if not _suits_onednn(inputs):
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
        (rows, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        return (
            matmul(gradient, weight) if needs[0] else None,
            matmul(gradient.T, rows) if needs[1] else None,
            gradient.sum(0) if needs[2] else None,
        )
