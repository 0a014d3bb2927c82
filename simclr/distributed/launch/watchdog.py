"""Ends a job that has stopped making progress, which no collective's own timeout covers."""

import faulthandler
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import NoReturn

from simclr.distributed.launch import signals
from simclr.errors import Interrupted, RunError

TICK_SECONDS = 0.5
# A shorter start-up is allowed to finish after a stop signal, so that it leaves a checkpoint.
START_UP_SECONDS = 5


class _Stalled(BaseException):
    """It is no Exception, so the code that it interrupts cannot take it for its own failure."""


class Watchdog:
    def __init__(self, timeout: float = math.inf, rank: int = 0) -> None:
        self._rank = rank
        self._limit = timeout
        self._quiet = 0.0
        self._can_raise = False
        self.first_heartbeat = 0.0

    @contextmanager
    def watching(self, is_only_rank: bool) -> Iterator[None]:
        """The only rank may be part of a user's program, which should get an error and live on."""
        ended = threading.Event()
        with ExitStack() as stack:
            if is_only_rank and threading.current_thread() is threading.main_thread():
                self._can_raise = True
                before = signal.signal(signal.SIGALRM, self._raise) or signal.SIG_DFL
                stack.callback(signal.signal, signal.SIGALRM, before)
            stack.callback(_current.reset, _current.set(self))
            stack.callback(ended.set)
            threading.Thread(target=self._watch, args=(ended,), daemon=True).start()
            try:
                yield
            except _Stalled as stalled:
                raise RunError(str(stalled)) from None

    def beat(self) -> None:
        self._quiet = 0

    @contextmanager
    def allowing(self, seconds: float) -> Iterator[None]:
        """Allow the work in this block to go without a beat for `seconds`, if that is longer."""
        before = self._limit
        self._limit = max(self._limit, seconds)
        try:
            yield
        finally:
            self.beat()
            self._limit = before

    def _watch(self, ended: threading.Event) -> None:
        # Count ticks instead of reading a clock, so that time spent suspended does not count.
        while not ended.wait(TICK_SECONDS):
            self._quiet += TICK_SECONDS
            if self._quiet > self._limit and self._can_raise:
                # A thread that is stuck inside a library never sees this signal, so a second
                # timeout ends the process. A notebook's kernel is never ended.
                self._can_raise = "ipykernel" in sys.modules
                self.beat()
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGALRM)
            elif self._quiet > self._limit:
                try:
                    os.write(2, f"error: [rank {self._rank}] {self._complaint()}\n".encode())
                    faulthandler.dump_traceback(2)
                finally:
                    os._exit(1)

    def _raise(self, *_: object) -> NoReturn:
        faulthandler.dump_traceback(2)
        raise _Stalled(self._complaint())

    def _complaint(self) -> str:
        return (
            f"No progress for {self._limit:g} seconds. The stacks show what each thread is doing. "
            "If the work is only slow, raise launch.timeout."
        )


_current: ContextVar[Watchdog | None] = ContextVar("watchdog", default=None)


def heartbeat() -> None:
    """Call it often in long work on rank 0 alone. It calms the watchdog, and heeds a stop."""
    if (watchdog := _current.get()) is None:
        return
    watchdog.beat()
    watchdog.first_heartbeat = watchdog.first_heartbeat or time.monotonic()
    if signals.received() and time.monotonic() - watchdog.first_heartbeat > START_UP_SECONDS:
        raise Interrupted(signals.received())
