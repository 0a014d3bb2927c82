"""The host channel: decisions and objects between ranks, without touching the device."""

import io
import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from simclr.distributed.collectives import Collectives
from simclr.distributed.launch import signals
from simclr.distributed.launch.watchdog import Watchdog
from simclr.errors import Interrupted, ReportedElsewhere

T = TypeVar("T")

# This disables torch's timeout: ranks may wait long for a scan, and the watchdog ends real hangs.
PATIENCE = timedelta(days=7)

_muting = threading.Lock()


class HostChannel(Collectives):
    """A gloo group of its own, over CPU tensors. Without a store, it is a single process."""

    def __init__(
        self,
        store: dist.Store | None = None,
        rank: int = 0,
        world_size: int = 1,
        watchdog: Watchdog | None = None,
    ) -> None:
        self.rank = rank
        self.world_size = world_size
        self.watchdog = watchdog or Watchdog()
        self._store = store
        self._group: Any = None
        if store is not None and world_size > 1:
            prefixed = dist.PrefixStore("host", store)
            self._group = dist.ProcessGroupGloo(prefixed, rank, world_size, PATIENCE)

    def stack_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.start_stacking(tensor)()

    def start_stacking(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Start an all-gather without blocking. Calling the result waits for the other ranks."""
        if self._group is None:
            return lambda: tensor[None]
        stacked = tensor.new_empty(self.world_size, *tensor.shape)
        work = self._group.allgather([list(stacked)], [tensor.contiguous()])

        def finish() -> torch.Tensor:
            work.wait()
            return stacked

        return finish

    def barrier(self) -> None:
        self.sum_tensor(torch.zeros(1))

    def broadcast_object(self, value: T) -> T:
        """Rank 0's value on every rank. It may hold what `torch.load(weights_only=True)` reads."""
        if self._group is None:
            return value
        payload = _encode(value if self.rank == 0 else None)
        size = self.broadcast(torch.tensor(len(payload)))
        if self.rank != 0:
            payload = torch.empty(int(size), dtype=torch.uint8)
        self._group.broadcast(payload, 0).wait()
        return value if self.rank == 0 else cast(T, _decode(payload))

    def all_gather_objects(self, value: T) -> list[T]:
        if self._group is None:
            return [value]
        payload = _encode(value)
        sizes = self.stack_tensor(torch.tensor(len(payload))).tolist()
        padded = torch.nn.functional.pad(payload, (0, max(sizes) - len(payload)))
        rows = self.stack_tensor(padded)
        return [_decode(row[:size]) for row, size in zip(rows, sizes, strict=True)]

    def start_poll(self, *flags: bool) -> Callable[[], list[int]]:
        """Start a poll. Its result lists any rank's stop signal, then whether any set each flag."""
        signals.reclaim()
        stacked = self.start_stacking(torch.tensor([signals.received(), *flags]))

        def finish() -> list[int]:
            agreed: list[int] = stacked().amax(0).tolist()
            self.watchdog.beat()
            return agreed

        return finish

    def raise_if_stopped(self) -> None:
        """Raise Interrupted if any rank got a stop signal. Call it between units of work."""
        (stop_signal,) = self.start_poll()()
        if stop_signal:
            raise Interrupted(stop_signal)

    def from_first_rank(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone, and give every rank its result. All fail if it does."""
        outcome: dict[str, Any] = {}
        try:
            if self.rank == 0:
                outcome = {"result": work()}
        except Interrupted as interruption:
            outcome = {"signal": interruption.signal_number}
        except Exception:
            self.is_first_to_fail()
            self.broadcast_object(outcome)
            raise
        # The other ranks may wait without limit, because rank 0's watchdog covers the work.
        with self.watchdog.allowing(math.inf if self.rank else 0):
            outcome = self.broadcast_object(outcome)
        if "signal" in outcome:
            raise Interrupted(outcome["signal"])
        if "result" not in outcome:
            raise ReportedElsewhere("Rank 0 failed.")
        return cast(T, outcome["result"])

    def is_first_to_fail(self) -> bool:
        """Return True on one rank only, so that the user sees the cause and no follow-on errors."""
        if self._store is None:
            return True
        try:
            with _muted():  # torch prints a C++ stack trace when the store is gone.
                return int(self._store.compare_set("failed", "", str(self.rank))) == self.rank
        except dist.DistError:  # The store has ended with the process that held it.
            return self.rank == 0


@contextmanager
def _muted() -> Iterator[None]:
    with _muting, open(os.devnull, "w") as nowhere:
        stderr = os.dup(2)
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)


def _encode(value: Any) -> torch.Tensor:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)


def _decode(payload: torch.Tensor) -> Any:
    return torch.load(io.BytesIO(payload.numpy().data), weights_only=True)
