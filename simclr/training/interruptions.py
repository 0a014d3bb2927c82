"""When training pauses: how the ranks agree on it without waiting, and how often it may."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from simclr.distributed.backends.base import Backend
from simclr.distributed.host import HostChannel

AUTO_STEPS = 1000


class Flags(NamedTuple):
    """What the ranks must all act on together. Each field holds the maximum over all ranks."""

    stop_signal: int = 0
    time_to_save: int = 0
    any_unreadable: int = 0


class FlagExchange:
    """All ranks see the same flags at the same step, and so they stop and save together.

    Accelerators read a step's flags after the next step, so no host waits for another. CPUs read
    them at once: their ranks have just synchronised in the step, and another may take long.
    """

    def __init__(self, backend: Backend) -> None:
        self._host = backend.host
        self._reads_late = backend.is_asynchronous and backend.world_size > 1
        self._unread: Callable[[], list[int]] | None = None

    def exchange(self, time_to_save: bool, any_unreadable: bool) -> Flags:
        read = self._host.start_poll(time_to_save, any_unreadable)
        if not self._reads_late:
            return Flags(*read())
        earlier = self._unread
        self._unread = read
        return Flags(*earlier()) if earlier else Flags()

    def catch_up(self, flags: Flags) -> Flags:
        """Merge this step's flags into `flags`. Call it at a pause, where ranks wait anyway."""
        latest, self._unread = self._unread, None
        return Flags(*map(max, flags, latest())) if latest else flags


class Interval:
    """Says when a periodic task is due. "auto" skips a turn that would exceed its share of time.

    No step count suits all: 1,000 steps may take a day on a CPU, and half a minute on 64 GPUs.
    """

    def __init__(
        self, every: int | str, share: float, host: HostChannel, auto_steps: int | None = None
    ) -> None:
        self._is_auto = every == "auto"
        self._steps = (auto_steps or AUTO_STEPS) if self._is_auto else int(every)
        self._share = share
        self._host = host
        self._not_before = 0.0

    def is_due(self, step: int) -> bool:
        """All ranks ask together, and rank 0's clock decides."""
        if not self._steps or step % self._steps:
            return False
        if not self._is_auto:
            return True
        return self._host.broadcast_object(time.monotonic() >= self._not_before)

    def turns(self, steps: range, seconds: float, seconds_each: float) -> int:
        """Foresee how often the task is due between these steps, which take `seconds` in all."""
        if not self._steps:
            return 0
        turns = (steps.stop - 1) // self._steps - steps.start // self._steps
        if not self._is_auto:
            return turns
        return min(turns, int(seconds * self._share / (1 - self._share) / seconds_each))

    @contextmanager
    def timed(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._not_before = began + (time.monotonic() - began) / self._share
