"""What the trainer needs from a kind of hardware. A new kind is one subclass of `Backend`."""

import os
import socket
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from simclr.distributed.collectives import Collectives, Tree, map_tensors
from simclr.distributed.host import HostChannel
from simclr.distributed.launch.placement import Placement
from simclr.errors import SettingsError

Function = TypeVar("Function", bound=Callable[..., Any])

CPU = torch.device("cpu")
HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

CPU_SCORING_BYTES = 64 * 2**20  # On a CPU, larger passes are no faster.

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def dtype_of(precision: str) -> torch.dtype:
    """Return the dtype of the weights. The half precisions apply only inside autocast."""
    return torch.float64 if precision == "fp64" else torch.float32


class Compilations(NamedTuple):
    graphs: int
    fallbacks: list[str]  # These operations ran on the CPU instead.


class Backend(Collectives):
    """One rank's device. Its collectives carry a step's tensors, and `host` carries the rest.

    The defaults are those of a CPU.
    """

    default_precision = "fp32"
    precisions: tuple[str, ...] = ("bf16", "fp16", "fp32", "fp64")
    # This names the AdamW implementation in torch that never waits for this device.
    adamw_flavour = "fused"
    compiles_by_default = False
    always_compiles = False
    checkpoints_activations = True  # torch.utils.checkpoint works on it.
    pins_memory = False
    peak_flops: float | None = None  # This is one device's, in half precision.
    # Whether its runtime finds the ranks by itself, so that no launcher may start them.
    starts_own_ranks = False
    rank_0_may_move = False  # Whether rank 0 may be on another host in the next job.

    def __init__(self, placement: Placement, host: HostChannel, device: torch.device = CPU) -> None:
        """A subclass takes only the first two arguments, and finds its device."""
        self.placement = placement
        self.host = host
        self.device = device
        self.rank = placement.rank
        self.world_size = placement.world_size
        # The rank is kept in tensors: as a constant, it would make XLA replicas' graphs differ.
        self.is_rank = (torch.arange(self.world_size) == self.rank).to(device)
        self.rank_on_device = torch.tensor([self.rank]).to(device)
        self.eager_device = device  # Work with changing shapes, such as a probe, runs there.
        # An accelerator works through a queue while the host goes on, so reading a value stalls.
        self.is_asynchronous = device.type != "cpu"
        self.cpus = cpu_share(host)
        name = socket.gethostname()
        self.ranks_on_host = host.all_gather_objects(name).count(name)
        self.warnings: list[str] = []  # They concern this hardware, and all ranks have the same.

    # Starting a job

    @classmethod
    def count_processes(cls) -> int:
        """Return how many processes this host's devices need. Raise SettingsError without any."""
        return 1

    @classmethod
    def run_ranks(cls, process: Placement, rank: Callable[[Placement], None]) -> None:
        """Call `rank` for each rank of a process that the launcher has started."""
        rank(process)

    @abstractmethod
    def connect(self, store: dist.Store) -> None:
        """Join the devices of all ranks. It is not called for a single rank."""

    def in_use(self) -> AbstractContextManager[Any]:
        """Wraps a job, so that the calling program gets its settings of the device back."""
        return nullcontext()

    # Gradients

    @torch.no_grad()
    def share_weights(self, module: nn.Module) -> None:
        """Give all ranks rank 0's weights."""
        if self.world_size > 1:
            tensors = [*module.parameters(), *module.buffers()]
            for own, first in zip(tensors, self.broadcast(tensors), strict=True):
                own.copy_(first)

    @abstractmethod
    def replicate(self, module: nn.Module) -> nn.Module:
        """Share the weights, and return the module to call inside `accumulate`."""

    def accumulate(self, replica: nn.Module, last: bool) -> AbstractContextManager[Any]:
        """Wraps a forward and backward pass. Gradients are averaged over ranks after the last."""
        return nullcontext()

    def finish_gradients(self, parameters: Iterable[nn.Parameter]) -> None:
        """Average the gradients over ranks, unless the last backward pass has done so."""

    def start_averaging(self, parameters: Iterable[nn.Parameter]) -> Callable[[], None]:
        """Start averaging an unreplicated module's gradients. Call the result before using them."""
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if self.world_size == 1 or not gradients:
            return lambda: None
        joined = torch.cat([gradient.flatten() for gradient in gradients])
        finish_sum = self.start_sum(joined.div_(self.world_size))

        def finish() -> None:
            means = finish_sum().split([gradient.numel() for gradient in gradients])
            torch._foreach_copy_(gradients, list(map(Tensor.view_as, means, gradients)))

        return finish

    def start_sum(self, tensor: Tensor) -> Callable[[], Tensor]:
        """A sum over ranks that may run beside later work, and may overwrite `tensor`."""
        total = self.sum_tensor(tensor)
        return lambda: total

    # For devices that record operations until `flush`

    def separate(self, slices: Tree) -> Tree:
        """Make the slices of a tensor into tensors of their own."""
        return slices

    def compilations(self) -> Compilations:
        return Compilations(0, [])

    # Precision, compilation and randomness

    def resolve_precision(self, wanted: str) -> str:
        if wanted not in ("auto", *self.precisions):
            raise SettingsError(
                f"This device does not support train.precision={wanted}. "
                f"Use one of {', '.join(self.precisions)}."
            )
        return self.default_precision if wanted == "auto" else wanted

    def choose_default_precision(self, parameters: int, of_earlier_job: str | None) -> None:
        """A job that trains calls this first, with its network's size."""

    def autocast(self, precision: str) -> AbstractContextManager[Any]:
        if precision not in HALF_DTYPES:
            return nullcontext()
        return torch.autocast(self.device.type, HALF_DTYPES[precision])

    def tf32(self, allowed: bool) -> AbstractContextManager[Any]:
        """Whether fp32 matrix products in here may round their inputs to 10 bits."""
        return nullcontext()

    def tune(self, network: nn.Module) -> None:
        """Choose faster kernels for a network that will not be compiled."""

    @property
    def compiler_problem(self) -> str | None:
        """Why a trial compilation failed on some rank, or None. All ranks must read this."""
        return None

    def compile(self, function: Function) -> Function:
        # Each micro-batch size and patch count needs a graph with gradients and one without.
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
        # Eager random numbers give both passes of gradient caching the same dropout masks.
        compiled: Any = torch.compile(function, dynamic=False, options={"fallback_random": True})
        return compiled  # type: ignore[no-any-return]

    def seed_dropout(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    # Moving data

    def adopt_thread(self) -> None:
        """Call it first in any other thread that pins or uploads tensors."""

    def start_upload(self, tree: Tree) -> Callable[[], Tree]:
        """Start an upload from any thread. The computing thread calls the result for the copy."""
        copies = map_tensors(lambda tensor: tensor.to(self.device, non_blocking=True), tree)
        return lambda: copies

    def upload(self, tree: Tree) -> Tree:
        return self.start_upload(tree)()

    def start_download(self, tree: Tree) -> Callable[[], Tree]:
        """Call the result later for a CPU copy, without waiting for work queued in between."""
        return lambda: map_tensors(Tensor.cpu, tree)

    # Resources

    def describe(self) -> str:
        return self.device.type

    def memory(self) -> int:
        """Return this rank's budget in bytes, based on total memory, since free memory varies."""
        # The other half is left for the system, the loader and the allocator's overhead.
        return host_memory() // self.ranks_on_host // 2

    def scoring_memory(self) -> int:
        """The bytes for one pass without a graph, beside a run's weights and optimizer."""
        return self.memory() // 4 if self.is_asynchronous else CPU_SCORING_BYTES

    def threads(self) -> int:
        if "OMP_NUM_THREADS" in os.environ:
            return torch.get_num_threads()
        # An accelerator's host only queues work, and leaves its CPUs to the loader's workers.
        return self.cpus if self.device.type == "cpu" else 1

    def workers(self, wanted: int | str) -> int:
        return wanted if isinstance(wanted, int) else self.default_workers()

    def default_workers(self) -> int:
        # Decoding is a small part of a CPU's step, and a busy worker stalls a whole thread pool.
        return self.cpus // 4

    def close(self) -> None:
        """Shut down cleanly. It is not called after a failure."""
        self.host.barrier()


def cpu_share(host: HostChannel) -> int:
    """Each CPU is split between the ranks that may run on it, whether they are pinned or not."""
    affinity = getattr(os, "sched_getaffinity", lambda _: range(os.cpu_count() or 1))
    name = socket.gethostname()
    mine = sorted(affinity(0))
    ranks = host.all_gather_objects((name, mine))
    neighbours = [set(cpus) for their_host, cpus in ranks if their_host == name]
    share = sum(1 / sum(cpu in cpus for cpus in neighbours) for cpu in mine)
    return max(1, int(min(share, _cpu_quota() / len(neighbours)) + 1e-6))


def host_memory() -> int:
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for folder in _cgroups("memory"):
        limits += _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes")
    return min(limits)


def _cpu_quota() -> float:
    quota = float("inf")
    for folder in _cgroups("cpu"):
        old_style = _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        for numbers in (_numbers(folder / "cpu.max"), old_style):
            if len(numbers) == 2:  # With no limit, only the period is a number.
                quota = min(quota, numbers[0] / numbers[1])
    return quota


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in versions 1 and 2: any may hold the limit."""
    for line in _read(OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (CGROUP_ROOT / controllers / group for group in (own, *own.parents))


def _numbers(path: Path) -> list[int]:
    return [int(word) for word in _read(path).split() if word.isdigit()]


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
