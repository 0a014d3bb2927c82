"""The backends on torch.distributed: gloo for CPUs, NCCL for CUDA, and DDP for gradients."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from simclr.distributed import cpu_tuning
from simclr.distributed.backend import Backend
from simclr.distributed.collectives import Tree, map_tensors
from simclr.distributed.host import PATIENCE, HostChannel
from simclr.distributed.peak_flops import peak_flops
from simclr.distributed.placement import Placement

# Newer torch renames all three, and warns about the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
_SYNC_BUFFERS = next(
    name
    for name in ("forward_sync_buffers", "broadcast_buffers")
    if name in inspect.signature(DistributedDataParallel).parameters
)


class TorchBackend(Backend):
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

    def replicate(self, module: nn.Module) -> nn.Module:
        if self.world_size == 1:
            return module
        # Buffers need no broadcast: synchronised BatchNorm keeps them equal.
        options: dict[str, Any] = {_SYNC_BUFFERS: False}
        replica = DistributedDataParallel(module, gradient_as_bucket_view=True, **options)
        if self.device.type == "cpu" and self.world_size > 2:
            replica.register_comm_hook(self, _average_in_rank_order)
        return replica

    def tune(self, network: nn.Module) -> None:
        if self.device.type == "cpu":
            cpu_tuning.tune(network)

    def accumulate(self, replica: nn.Module, last: bool) -> AbstractContextManager[Any]:
        if isinstance(replica, DistributedDataParallel) and not last:
            return replica.no_sync()
        return nullcontext()

    def close(self) -> None:
        super().close()
        if self.world_size > 1:
            dist.destroy_process_group()


def _average_in_rank_order(
    backend: Backend, bucket: dist.GradBucket
) -> torch.futures.Future[Tensor]:
    """Keeps a resumed run bit-identical: DDP rearranges its buckets after a process's first step,
    which would change the order of gloo's additions.
    """
    done: torch.futures.Future[Tensor] = torch.futures.Future()
    done.set_result(bucket.buffer().copy_(backend.all_reduce(bucket.buffer(), "mean")))
    return done


class CudaBackend(TorchBackend):
    pins_memory = True

    def __init__(self, placement: Placement, host: HostChannel, device: torch.device) -> None:
        torch.cuda.set_device(device)
        _allow_tf32(False)  # fp32 means fp32, unless a step in half precision says otherwise
        self._properties = torch.cuda.get_device_properties(device)
        self.default_precision = "bf16" if self._properties.major >= 8 else "fp16"
        self.compiles_by_default = self._properties.major >= 8  # what Triton supports
        self.peak_flops = peak_flops(self._properties.name)
        super().__init__(placement, host, device)

    def sum_tensor(self, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        if self.world_size > 1:
            dist.all_reduce(total)
        return total

    def own_part_of_sum(self, stacked: Tensor) -> Tensor:
        part = stacked.new_empty(1, *stacked.shape[1:])
        _reduce_scatter(part, stacked.contiguous())
        return part[0]

    @contextmanager
    def tf32(self, allowed: bool) -> Iterator[None]:
        before = torch.backends.cuda.matmul.allow_tf32
        _allow_tf32(allowed)
        try:
            yield
        finally:
            _allow_tf32(before)

    def seed_dropout(self, seed: int) -> None:
        torch.cuda.manual_seed(seed)

    def upload(self, tree: Tree) -> Tree:
        """On a stream of its own, so that a pinned batch arrives while the step before runs."""
        computing = torch.cuda.current_stream()
        with torch.cuda.stream(self._copying):
            copies = super().upload(tree)
        computing.wait_stream(self._copying)
        # Or the next copy could get this memory while a step still reads it.
        map_tensors(lambda copy: copy.record_stream(computing), copies)
        return copies

    @functools.cached_property
    def _copying(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()

    def start_download(self, tree: Tree) -> Callable[[], Tree]:
        copy = map_tensors(lambda tensor: tensor.to("cpu", non_blocking=True), tree)
        copied = torch.cuda.current_stream().record_event()

        def finish() -> Tree:
            copied.synchronize()
            return copy

        return finish

    def describe(self) -> str:
        return f"cuda ({self._properties.name}, CUDA {torch.version.cuda})"

    def memory(self) -> int:
        return int(self._properties.total_memory * 0.85)

    def default_threads(self) -> int:
        return 1

    def default_workers(self) -> int:
        return max(1, self.cpus - 1)


def _allow_tf32(allowed: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed
