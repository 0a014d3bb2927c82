"""Run a reading function ahead of its consumer, in worker processes, keeping the order."""

import gc
import multiprocessing
import os
import shutil
import threading
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from multiprocessing.context import ForkContext, ForkProcess
from multiprocessing.popen_fork import Popen
from multiprocessing.synchronize import Barrier
from typing import Any, Generic, TypeVar

from torch.utils.data import DataLoader, Dataset

from simclr.distributed.host import HostChannel
from simclr.distributed.launch.signals import withheld_from_new_processes
from simclr.errors import RunError

Task = TypeVar("Task")
Result = TypeVar("Result")

SHARED_MEMORY = "/dev/shm"
SECONDS_TO_WAKE = 2  # A forked process that is not stuck needs a few milliseconds.

# XLA's replicas may be threads of one process. From Python 3.12 on, filelock, which torch
# imports, refuses a fork while another thread is forking.
_forking = threading.Lock()


def read_ahead(
    read: Callable[[Task], Result], tasks: Iterable[Task], workers: int, ahead: int
) -> Generator[Result, None, None]:
    """Yield `read(task)` for each task, with at most `max(ahead, workers)` begun beyond it."""
    with _forking, warnings.catch_warnings(), withheld_from_new_processes(), _heap_frozen():
        # The user chose the number of workers, so torch's warning about it is not needed.
        warnings.filterwarnings("ignore", "This DataLoader will create")
        # joblib's processes have a start method of its own, which cannot start torch's workers.
        forks = workers > 0 and multiprocessing.get_start_method() in ("fork", "loky")
        loader = DataLoader(
            _Reader(read),
            batch_size=None,
            sampler=tasks,
            collate_fn=_as_it_is,
            num_workers=workers,
            prefetch_factor=max(1, ahead // workers) if workers else None,
            worker_init_fn=None if forks else _exit_with_parent,
            multiprocessing_context=_CheckedForks() if forks else None,
        )
        results = iter(loader)
    try:
        for result in results:
            if isinstance(result, Exception):
                raise result
            yield result
    finally:
        del results  # This ends the workers now, even if a traceback keeps this frame.


def check_shared_memory(needed: int, host: HostChannel) -> None:
    """Fail if the host lacks the `needed` bytes for all its workers. All ranks must call it."""
    free = shutil.disk_usage(SHARED_MEMORY).free if os.path.isdir(SHARED_MEMORY) else needed
    if free < needed:
        raise RunError(
            f"The workers that read images need {needed / 2**20:,.1f} MiB of shared memory, and "
            f"{SHARED_MEMORY} has {free / 2**20:,.1f} MiB free. Enlarge it (with Docker, "
            "--shm-size), or lower data.workers: data.workers=0 needs none."
        )
    host.barrier()  # Every rank must measure the free space before any rank allocates.


class _CheckedFork(ForkProcess):
    """A process that is forked again if it does not wake.

    A child inherits each lock that another thread holds at that moment, and nothing releases it.
    Python 3.11 waits for one before `fork` returns, and gloo's threads take that lock just after
    a collective. So a worker would now and then hang for ever.
    """

    awake: Barrier

    @staticmethod
    def _Popen(process: Any) -> Popen:
        """multiprocessing calls this to fork."""
        seconds = SECONDS_TO_WAKE
        while True:
            process.awake = ForkContext().Barrier(2, timeout=seconds)
            child = Popen(process)
            try:
                process.awake.wait()
                return child
            except threading.BrokenBarrierError:
                child.kill()
                child.wait()
                child.close()
                seconds *= 2  # The host may only be busy.

    def run(self) -> None:
        # This comes first, because the barrier would wait for ever for a parent that was killed.
        _exit_with_parent()
        self.awake.wait()
        super().run()


class _CheckedForks(ForkContext):
    Process = _CheckedFork


@contextmanager
def _heap_frozen() -> Iterator[None]:
    """Keep the garbage collector of a worker forked in this block off its parent's objects.

    It would otherwise copy the whole heap by touching it, and could free a dead CUDA tensor or
    compiled kernel, which crashes a forked process.
    """
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _as_it_is(result: Result) -> Result:
    return result


class _Reader(Dataset[Any], Generic[Task, Result]):
    def __init__(self, read: Callable[[Task], Result]) -> None:
        self.read = read

    def __getitem__(self, task: Task) -> Result | Exception:
        try:
            return self.read(task)
        except (RunError, OSError) as error:
            return error  # If raised, the DataLoader would turn it into the text of a traceback.


def _exit_with_parent(_worker: int = 0) -> None:
    def wait_and_exit() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=wait_and_exit, daemon=True).start()
