"""The backend for CPUs, on torch.distributed's gloo and DDP. CUDA's builds on it."""

import ctypes
import functools
import inspect
import platform
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from timm.layers import Attention, PatchEmbed
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from simclr.distributed.backends import onednn
from simclr.distributed.backends.base import Backend
from simclr.distributed.host import PATIENCE

# Newer torch renames both, and warns about the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_SYNC_BUFFERS = next(
    name
    for name in ("forward_sync_buffers", "broadcast_buffers")
    if name in inspect.signature(DistributedDataParallel).parameters
)

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
FEW_BYTES = 2**16  # Below this, a second round of messages costs more than the bytes that it saves.
MIN_PARAMETERS_FOR_BF16 = 10_000_000  # A smaller network spends too little of its time multiplying.
FEW_PATCHES = 64  # Up to this many, plain attention is faster than the fused kernel.
FEW_PATCHES_IN_BF16 = 256  # On AMD's processors, only plain attention gains from bf16.


class CpuBackend(Backend):
    """The CPU backend, and the base of CUDA's. A single process has no process group at all."""

    def connect(self, store: dist.Store) -> None:
        on_gpu = self.device.type == "cuda"
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=dist.PrefixStore("device", store),
            rank=self.rank,
            world_size=self.world_size,
            timeout=PATIENCE,
            device_id=self.device if on_gpu else None,
        )

    def stack_tensor(self, tensor: Tensor) -> Tensor:
        if self.world_size == 1:
            return tensor[None]
        stacked = tensor.new_empty(self.world_size, *tensor.shape)
        _all_gather(stacked, tensor[None].contiguous())
        return stacked

    def own_part_of_sum(self, stacked: Tensor) -> Tensor:
        return _reduce_scatter_in_rank_order(stacked)

    def sum_tensor(self, tensor: Tensor) -> Tensor:
        """Each rank adds up one part, and so sends under twice the tensor among any number."""
        if self.world_size <= 2 or self.world_size * tensor.nbytes < FEW_BYTES:
            return super().sum_tensor(tensor)
        count = tensor.numel()
        padded = functional.pad(tensor.reshape(-1), (0, -count % self.world_size))
        own = _reduce_scatter_in_rank_order(padded.view(self.world_size, -1))
        return self.stack_tensor(own).flatten()[:count].view_as(tensor)

    def replicate(self, module: nn.Module) -> nn.Module:
        if self.world_size == 1:
            return module
        # Buffers need no broadcast: synchronised BatchNorm keeps them equal.
        options: dict[str, Any] = {_SYNC_BUFFERS: False}
        replica = DistributedDataParallel(module, gradient_as_bucket_view=True, **options)
        # DDP waits for the device to time every 100th step. Only its first ten are unavoidable.
        replica._set_ddp_runtime_logging_sample_rate(2**31 - 1)
        if self.device.type == "cpu" and self.world_size > 2:
            replica.register_comm_hook(self, _average_in_rank_order)
        return replica

    def choose_default_precision(self, parameters: int, of_earlier_job: str | None) -> None:
        """A run that began in fp32 stays in it, so that it continues exactly."""
        if self.device.type == "cpu":
            is_faster = parameters >= MIN_PARAMETERS_FOR_BF16 and multiplies_bf16()
            may_change = of_earlier_job != "fp32" and all(self.host.all_gather_objects(is_faster))
            self.default_precision = "bf16" if may_change else "fp32"

    def tune(self, network: nn.Module) -> None:
        if self.device.type == "cpu":
            tune_for_cpu(network, self.default_precision)

    def accumulate(self, replica: nn.Module, last: bool) -> AbstractContextManager[Any]:
        if isinstance(replica, DistributedDataParallel) and not last:
            return replica.no_sync()
        return nullcontext()

    def close(self) -> None:
        super().close()
        if self.world_size > 1:
            dist.destroy_process_group()


def multiplies_bf16() -> bool:
    """Every CPU with AMX has these instructions too."""
    return torch.cpu._is_avx512_bf16_supported()


def _reduce_scatter_in_rank_order(stacked: Tensor) -> Tensor:
    """Each rank gets only the terms of its own part, and adds them up."""
    terms = stacked.new_empty(stacked.shape)
    dist.all_to_all_single(terms, stacked.contiguous())
    return functools.reduce(torch.add, terms.unbind())


def _average_in_rank_order(
    backend: Backend, bucket: dist.GradBucket
) -> torch.futures.Future[Tensor]:
    """Average a bucket in rank order, which keeps a resumed run bit-identical.

    DDP rearranges its buckets after a process's first step, which would change the order of
    gloo's additions.
    """
    done: torch.futures.Future[Tensor] = torch.futures.Future()
    done.set_result(bucket.buffer().copy_(backend.all_reduce(bucket.buffer(), "mean")))
    return done


def tune_for_cpu(network: nn.Module, precision: str = "fp32") -> None:
    _keep_freed_memory()
    modules = list(network.modules())
    patches = [each.num_patches for each in modules if isinstance(each, PatchEmbed)]
    few = FEW_PATCHES
    if precision == "bf16" and onednn.mkl_is_slow():
        few = FEW_PATCHES_IN_BF16
    if any(count and count <= few for count in patches):
        for attention in (each for each in modules if isinstance(each, Attention)):
            attention.fused_attn = False  # type: ignore[misc]
    if onednn.mkl_is_slow():
        for linear in (each for each in modules if type(each) is nn.Linear):
            linear.__class__ = onednn.Linear


def _keep_freed_memory() -> None:
    """Stop glibc from returning a step's memory to the system and faulting it in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 * 2**20)  # It accepts no more.
        libc.mallopt(M_TRIM_THRESHOLD, 2**30)
