"""Saving that pauses training only for a copy."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from simclr.distributed.collectives import map_tensors
from simclr.training.checkpoints import Checkpoint


class BackgroundSaver:
    """One save at a time. A failed one raises in the next call to any method."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._writing: Future[None] | None = None
        # Kept between saves: touching fresh memory takes several times as long as the copy.
        self._buffers: list[Tensor] = []

    def reserve(self, state: Checkpoint) -> None:
        """Get the buffers ready in the background, so that the first save is as quick."""

        def allocate() -> None:
            map_tensors(lambda tensor: self._buffers.append(_like(tensor).zero_()), state)

        if not self._buffers and not self.is_busy():
            self._writing = self._thread.submit(allocate)

    def save(self, state: Checkpoint, write: Callable[[Checkpoint], None]) -> None:
        self.wait()
        spare, self._buffers = iter(self._buffers), []

        def copy(tensor: Tensor) -> Tensor:
            buffer = next(spare, None)
            if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
                buffer = _like(tensor)
            self._buffers.append(buffer)
            return buffer.copy_(tensor.detach())

        self._writing = self._thread.submit(write, map_tensors(copy, state))

    def is_busy(self) -> bool:
        if self._writing is not None and self._writing.done():
            self.wait()
        return self._writing is not None

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def close(self) -> None:
        """Lets a save that is under way end, but leaves room for the error that brought us here."""
        self._thread.shutdown()


def _like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype)
