"""Run a reading function ahead of its consumer, in worker processes, keeping the order."""

import multiprocessing
import os
import threading
import warnings
from collections.abc import Callable, Generator, Iterable
from typing import Any, Generic, TypeVar

from torch.utils.data import DataLoader, Dataset

from simclr.distributed.signals import withheld_from_new_processes
from simclr.errors import RunError

Task = TypeVar("Task")
Result = TypeVar("Result")


def read_ahead(
    read: Callable[[Task], Result], tasks: Iterable[Task], workers: int, ahead: int
) -> Generator[Result, None, None]:
    """Yield `read(task)` for each task, with at most `max(ahead, workers)` begun beyond it."""
    with warnings.catch_warnings(), withheld_from_new_processes():
        warnings.filterwarnings("ignore", "This DataLoader will create")  # the user's choice
        loader = DataLoader(
            _Reader(read),
            batch_size=None,
            sampler=tasks,
            num_workers=workers,
            prefetch_factor=max(1, ahead // workers) if workers else None,
            worker_init_fn=_exit_with_parent,
        )
        results = iter(loader)
    try:
        for result in results:
            if isinstance(result, str):
                raise RunError(result)
            yield result
    finally:
        del results  # ends the workers now, even if a traceback keeps this frame


class _Reader(Dataset[Any], Generic[Task, Result]):
    def __init__(self, read: Callable[[Task], Result]) -> None:
        self.read = read

    def __getitem__(self, task: Task) -> Result | str:
        try:
            return self.read(task)
        except RunError as error:
            return str(error)  # if raised, the DataLoader would wrap it in a traceback


def _exit_with_parent(_worker: int) -> None:
    def wait_and_exit() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=wait_and_exit, daemon=True).start()
