"""What makes training faster on a CPU, with the same result up to rounding."""

import ctypes
import platform

from timm.layers import Attention, PatchEmbed
from torch import nn

from simclr.distributed import onednn

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
FEW_PATCHES = 64  # up to here, plain attention beats the fused kernel


def tune(network: nn.Module) -> None:
    _keep_freed_memory()
    modules = list(network.modules())
    patches = [each.num_patches for each in modules if isinstance(each, PatchEmbed)]
    if any(count and count <= FEW_PATCHES for count in patches):
        for attention in (each for each in modules if isinstance(each, Attention)):
            attention.fused_attn = False  # type: ignore[misc]
    if onednn.mkl_is_slow():
        for linear in (each for each in modules if type(each) is nn.Linear):
            linear.__class__ = onednn.Linear


def _keep_freed_memory() -> None:
    """glibc would hand a step's memory back to the system, and fault it in again for the next."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 * 2**20)  # the most that it accepts
        libc.mallopt(M_TRIM_THRESHOLD, 2**30)
