"""The backend for NVIDIA's GPUs: NCCL, a stream for uploads, TF32 and Triton."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from simclr.distributed.backends.cpu import CpuBackend
from simclr.distributed.backends.gpus import claim_gpu
from simclr.distributed.backends.peak_flops import peak_flops
from simclr.distributed.collectives import Tree, map_tensors
from simclr.distributed.host import HostChannel
from simclr.distributed.launch import signals
from simclr.distributed.launch.placement import Placement
from simclr.errors import SettingsError

# Newer torch renames it, and warns about the old name.
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

# A core decodes some 300 photos a second, and a GPU trains on thousands.
MIN_CPUS, MAX_WORKERS = 4, 32


class CudaBackend(CpuBackend):
    pins_memory = True

    def __init__(self, placement: Placement, host: HostChannel) -> None:
        device, troubles = claim_gpu(placement, host)
        torch.cuda.set_device(device)
        super().__init__(placement, host, device)
        self._properties = torch.cuda.get_device_properties(device)
        self._copying = torch.cuda.Stream()
        self.default_precision = "bf16" if self._properties.major >= 8 else "fp16"
        self.compiles_by_default = self._properties.major >= 8  # Triton supports no older GPU.
        self.peak_flops = peak_flops(self._properties.name)
        self.warnings += troubles
        fewest = min(host.all_gather_objects(self.cpus))
        if fewest < MIN_CPUS:
            self.warnings.append(
                f"A rank has only {fewest} of the CPUs, so its GPU may wait for images. Give it "
                f"{MIN_CPUS} at least, and 16 for an H100: with --cpus-per-task under Slurm, or "
                "--bind-to none under mpirun."
            )

    @classmethod
    def count_processes(cls) -> int:
        if gpus := torch.cuda.device_count():
            return gpus
        cause = (
            "torch sees no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES"
            if torch.backends.cuda.is_built()
            else f"torch {torch.__version__} was built without CUDA. Install a CUDA build"
        )
        raise SettingsError(f"device=cuda, but {cause}, or use device=cpu.")

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with (
            _keeping_tf32_settings(),
            torch.random.fork_rng([self.device]),
            warnings.catch_warnings(),
        ):
            _allow_tf32(False)  # TF32 stays off unless a half-precision step turns it on.
            warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # Inductor's advice
            yield

    def sum_tensor(self, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        if self.world_size > 1:
            dist.all_reduce(total)
        return total

    def start_sum(self, tensor: Tensor) -> Callable[[], Tensor]:
        work: Any = dist.all_reduce(tensor, async_op=True)

        def finish() -> Tensor:
            work.wait()  # The stream waits, and the host goes on.
            return tensor

        return finish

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

    @functools.cached_property
    def compiler_problem(self) -> str | None:
        problems = self.host.all_gather_objects(self._try_compiling())
        return next(filter(None, problems), None)

    def _try_compiling(self) -> str | None:
        """Compile a tiny function in this process, and return the error's text if that fails.

        The cache is off, because another host may have filled it. A real compilation makes LLVM
        take over the signals now, and not during the minutes that a model takes to compile.
        """
        try:
            with (
                signals.withheld_from_new_processes(),
                torch.compiler.config.patch(force_disable_caches=True),  # type: ignore[attr-defined]
                warnings.catch_warnings(action="ignore"),
            ):
                doubled = torch.compile(_doubled, options={"compile_threads": 1})
                doubled(torch.ones(2, device=self.device))
        except Exception as error:  # The C compiler, Python.h or Triton may be missing.
            return str(error).strip().partition("\n")[0][:200].rstrip(".")
        finally:
            signals.reclaim()
        return None

    def seed_dropout(self, seed: int) -> None:
        torch.cuda.manual_seed(seed)

    def adopt_thread(self) -> None:
        torch.cuda.set_device(self.device)  # A new thread starts on GPU 0.

    def start_upload(self, tree: Tree) -> Callable[[], Tree]:
        """Upload on a separate stream, so that a pinned batch arrives during the previous step."""
        with torch.cuda.stream(self._copying):
            copies = super().start_upload(tree)()
            copied = self._copying.record_event()

        def finish() -> Tree:
            computing = torch.cuda.current_stream()
            computing.wait_event(copied)
            # Without this, the next copy could reuse the memory while a step still reads it.
            map_tensors(lambda copy: copy.record_stream(computing), copies)
            return copies

        return finish

    def start_download(self, tree: Tree) -> Callable[[], Tree]:
        copy = map_tensors(lambda tensor: tensor.to("cpu", non_blocking=True), tree)
        copied = torch.cuda.current_stream().record_event()

        def finish() -> Tree:
            copied.synchronize()
            return copy

        return finish

    def describe(self) -> str:
        return f"{self.device} ({self._properties.name}, CUDA {torch.version.cuda})"

    def memory(self) -> int:
        # The rest is for CUDA's context, NCCL's buffers and the allocator's slack.
        return int(self._properties.total_memory * 0.85)

    def default_workers(self) -> int:
        return min(max(1, self.cpus - 1), MAX_WORKERS)


def _doubled(tensor: Tensor) -> Tensor:
    return tensor * 2


def _allow_tf32(allowed: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed


@contextmanager
def _keeping_tf32_settings() -> Iterator[None]:
    """torch has an old and a new set of switches, and a program may have used either.

    Setting an old one sets new ones too, so the new ones are put back last.
    """
    backends: Any = torch.backends
    new = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul
    with ExitStack() as stack:
        for switch in new:
            stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        # An old one refuses to be read once a new one contradicts it.
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        with suppress(RuntimeError):
            stack.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
        yield
