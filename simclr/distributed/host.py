"""The host channel: decisions and objects between ranks, without touching the device."""

import io
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from simclr.distributed.collectives import Collectives
from simclr.errors import ReportedElsewhere

T = TypeVar("T")

# Ranks wait here while one of them scans a large folder, which no short limit would allow.
PATIENCE = timedelta(days=7)


class HostChannel(Collectives):
    """A gloo group of its own, over CPU tensors. Without a store, it is a single process."""

    def __init__(self, store: dist.Store | None = None, rank: int = 0, world_size: int = 1) -> None:
        self.rank, self.world_size = rank, world_size
        self._store = store
        self._group: Any = None
        if store is not None and world_size > 1:
            prefixed = dist.PrefixStore("host", store)
            self._group = dist.ProcessGroupGloo(prefixed, rank, world_size, PATIENCE)

    def stack_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._group is None:
            return tensor[None]
        stacked = tensor.new_empty(self.world_size, *tensor.shape)
        self._group.allgather([list(stacked)], [tensor.contiguous()]).wait()
        return stacked

    def barrier(self) -> None:
        self.sum_tensor(torch.zeros(1))

    def broadcast_object(self, value: T, root: int = 0) -> T:
        """Root's value on every rank. It may hold what `torch.load(weights_only=True)` reads."""
        if self._group is None:
            return value
        payload = _encode(value if self.rank == root else None)
        size = self.broadcast(torch.tensor(len(payload)), root)
        if self.rank != root:
            payload = torch.empty(int(size), dtype=torch.uint8)
        self._group.broadcast(payload, root).wait()
        return value if self.rank == root else cast(T, _decode(payload))

    def all_gather_objects(self, value: T) -> list[T]:
        if self._group is None:
            return [value]
        payload = _encode(value)
        sizes = self.stack_tensor(torch.tensor(len(payload))).tolist()
        padded = torch.nn.functional.pad(payload, (0, max(sizes) - len(payload)))
        rows = self.stack_tensor(padded)
        return [_decode(row[:size]) for row, size in zip(rows, sizes, strict=True)]

    def from_first_rank(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone, and give every rank its result. All fail if it does."""
        result = None
        if self.rank == 0:
            try:
                result = work()
            except Exception:
                self.is_first_to_fail()
                self.broadcast_object((False, None))
                raise
        succeeded, result = self.broadcast_object((True, result))
        if not succeeded:
            raise ReportedElsewhere("Rank 0 failed.")
        return cast(T, result)

    def is_first_to_fail(self) -> bool:
        """True on one rank only, so that the user reads the cause and not its echoes."""
        if self._store is None:
            return True
        try:
            return int(self._store.compare_set("failed", "", str(self.rank))) == self.rank
        except dist.DistError:  # the store has ended with the process that held it
            return self.rank == 0


def _encode(value: Any) -> torch.Tensor:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)


def _decode(payload: torch.Tensor) -> Any:
    return torch.load(io.BytesIO(payload.numpy().data), weights_only=True)
