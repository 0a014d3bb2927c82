"""The backend on torch_xla: a replica for each TPU core, or for each of XLA's CPU devices."""

import dataclasses
import logging
import os
import socket
from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.backends
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as xla_metrics
import torch_xla.runtime as xr
from torch import Tensor, nn
from torch_xla._internal import pjrt, tpu

from simclr.distributed.backends.base import Backend, Compilations, Function
from simclr.distributed.backends.peak_flops import peak_flops
from simclr.distributed.collectives import Tree, map_tensors
from simclr.distributed.host import HostChannel
from simclr.distributed.launch.network import LOOPBACK, own_addresses
from simclr.distributed.launch.placement import Placement
from simclr.errors import SettingsError
from simclr.files import user_cache

# A host may have 60 CPUs for each chip, but each worker costs memory, and 16 can feed any chip.
MAX_WORKERS = 16
# torch_xla emulates a gather with pinned layouts by an all-reduce of world_size times its data.
# Pinning guards against replicas whose graphs differ, which ours never do, and one graph cannot
# mix pinned and unpinned collectives.
UNPINNED = {"pin_layout": False}


def _find_place(process: Placement) -> Placement:
    """Rank 0 may be on any host, so its address travels in an all-reduce."""
    rank = xr.global_ordinal()
    world_size = xr.world_size()
    local_size = xr.local_device_count()
    numbers = [0] * 5
    fd = None
    if rank == 0 and world_size > 1:
        own = LOOPBACK if local_size == world_size else own_addresses()[0]
        listener = socket.create_server((own, 0))
        numbers = [*socket.inet_aton(own), listener.getsockname()[1]]
        fd = listener.detach()
    total = xm.all_reduce("sum", torch.tensor(numbers, dtype=torch.int32).to(torch_xla.device()))
    torch_xla.sync()
    *address, port = total.cpu().tolist()
    return dataclasses.replace(
        process,
        rank=rank,
        world_size=world_size,
        local_rank=xr.local_ordinal(),
        local_size=local_size,
        address=socket.inet_ntoa(bytes(address)),
        port=port,
        listen_fd=fd,
    )


class XlaBackend(Backend):
    """Operations are only recorded until `flush`. All replicas must record the same graphs."""

    precisions = ("bf16", "fp32", "fp64")
    adamw_flavour = "capturable"
    always_compiles = True
    checkpoints_activations = False
    starts_own_ranks = True

    def __init__(self, placement: Placement, host: HostChannel) -> None:
        super().__init__(placement, host, torch_xla.device())
        self.eager_device = torch.device("cpu")
        self._on_tpu = xr.device_type() == "TPU"
        self.default_precision = "bf16" if self._on_tpu else "fp32"
        self.peak_flops = peak_flops(xm.xla_device_kind())
        self.rank_0_may_move = placement.local_size < placement.world_size
        self._groups = self._replicas_in_rank_order()

    @classmethod
    def count_processes(cls) -> int:
        """Return one process for each chip of this host. XLA's CPU devices all share one."""
        if xr.device_type() != "TPU":
            return 1
        if not tpu.num_available_chips():
            raise SettingsError(
                "device=xla, but this host has no TPU. Set PJRT_DEVICE=CPU to use XLA on the CPU."
            )
        if not torch_xla._found_libtpu:
            raise SettingsError(
                'libtpu is not installed. Run pip install ".[tpu]" in the checkout.'
            )
        return int(tpu.num_local_processes())

    @classmethod
    def run_ranks(cls, process: Placement, rank: Callable[[Placement], None]) -> None:
        """Call `rank` in a thread for each of this process's replicas.

        This is what `torch_xla.launch` runs in each of its processes. We start those ourselves,
        since its pool neither passes signals on nor ends when one replica fails.
        """
        # Without this, a TPU multiplies fp32 matrices in bf16, including those of the loss.
        logging.getLogger("torch_xla.backends").setLevel(logging.ERROR)
        torch_xla.backends.set_mat_mul_precision("highest")
        if xr.device_type() == "TPU" and "XLA_PERSISTENT_CACHE_PATH" not in os.environ:
            # Each process gets a folder, or they would write the same files at the same time.
            xr.initialize_cache(str(user_cache() / "xla" / str(process.local_rank)))
        pjrt._run_thread_per_device(
            process.local_rank,
            process.local_size,
            lambda: rank(_find_place(process)),
            pjrt.initialize_multiprocess,
        )

    def connect(self, store: dist.Store) -> None:
        """XLA's runtime has joined the devices already."""

    def _replicas_in_rank_order(self) -> list[list[int]]:
        """List XLA's replica numbers in rank order, since a gather follows its group's order."""
        if self.world_size == 1:
            return []
        ranks = xm.all_gather(self.rank_on_device.int(), **UNPINNED)
        self.flush()
        return [ranks.cpu().argsort().tolist()]

    def sum_tensor(self, tensor: Tensor) -> Tensor:
        total: Tensor = xm.all_reduce("sum", tensor, **UNPINNED)
        return total

    def stack_tensor(self, tensor: Tensor) -> Tensor:
        if self.world_size == 1:
            return tensor[None]
        stacked: Tensor = xm.all_gather(tensor[None], groups=self._groups, **UNPINNED)
        return stacked

    def own_part_of_sum(self, stacked: Tensor) -> Tensor:
        part: Tensor = xm.reduce_scatter(
            "sum", stacked, 1.0, 0, self.world_size, self._groups, **UNPINNED
        )
        return part[0]

    def replicate(self, module: nn.Module) -> nn.Module:
        self.share_weights(module)
        return module

    def finish_gradients(self, parameters: Iterable[nn.Parameter]) -> None:
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if not gradients:
            return
        # A list is reduced in place, but in such a way that later views of an accumulated
        # gradient would still show this replica's own values. A copy reaches them too.
        means = [gradient.clone() for gradient in gradients]
        xm.all_reduce("sum", means, scale=1 / self.world_size, **UNPINNED)
        for gradient, mean in zip(gradients, means, strict=True):
            gradient.copy_(mean)

    def start_averaging(self, parameters: Iterable[nn.Parameter]) -> Callable[[], None]:
        return lambda: self.finish_gradients(parameters)

    def flush(self) -> None:
        torch_xla.sync()

    def separate(self, slices: Tree) -> Tree:
        # Slices would carry their offsets into their graphs, and each would compile its own.
        copies = map_tensors(torch.clone, slices)
        self.flush()
        return copies

    def compile(self, function: Function) -> Function:
        return function

    def seed_dropout(self, seed: int) -> None:
        xm.set_rng_state(seed % 2**31, str(self.device))

    def start_upload(self, tree: Tree) -> Callable[[], Tree]:
        # Unlike `to`, this starts the transfer now, while the device is busy with the step before.
        sent = map_tensors(lambda tensor: xm.send_cpu_data_to_device(tensor, self.device)[0], tree)
        return lambda: sent

    def compilations(self) -> Compilations:
        graphs = xla_metrics.metric_data("CompileTime")
        return Compilations(graphs[0] if graphs else 0, sorted(xla_metrics.executed_fallback_ops()))

    def describe(self) -> str:
        return f"xla ({xr.device_type()}, torch_xla {torch_xla.__version__})"

    def memory(self) -> int:
        if not self._on_tpu:
            return super().memory()
        # Use a third: a TPU pads its tensors and keeps attention matrices that the plan omits.
        return int(xm.get_memory_info(self.device)["bytes_limit"]) // 3

    def default_workers(self) -> int:
        if not self._on_tpu:
            return super().default_workers()
        return min(max(1, self.cpus - 1), MAX_WORKERS)
