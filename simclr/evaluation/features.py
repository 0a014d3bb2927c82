"""A backbone's features of many images, computed by all ranks together."""

import functools
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from simclr.data.decode import Picture
from simclr.data.reading import Failure, read_each
from simclr.data.sources import Source
from simclr.data.workers import read_ahead
from simclr.distributed.backend import Backend


class Features(NamedTuple):
    rows: Tensor  # (n, D), on the CPU
    positions: Tensor  # (n,): which of the images asked for these are
    failures: list[Failure]  # the others


@dataclass
class Extractor:
    prepare: Callable[[Picture], Tensor]  # to (size, size, 3) uint8
    embed: Callable[[Tensor], Tensor]  # a batch of those to (n, D), both on the CPU
    size: int
    batch_size: int
    workers: int
    backend: Backend

    def features(self, source: Source, indices: NDArray[np.int64]) -> Features:
        """The same on every rank."""
        rows, positions, failures = zip(*self.stream(source, indices), strict=True)
        return Features(
            torch.cat(rows), torch.cat(positions), [f for part in failures for f in part]
        )

    def stream(self, source: Source, indices: NDArray[np.int64]) -> Generator[Features, None, None]:
        """In order, a batch from each rank at a time."""
        host, batch = self.backend.host, self.batch_size
        starts = range(host.rank * batch, len(indices) + host.rank * batch, host.world_size * batch)
        tasks = (indices[start : start + batch].tolist() for start in starts)
        read = functools.partial(
            _read_batch, source, self.prepare, (batch, self.size, self.size, 3)
        )
        with closing(read_ahead(read, tasks, self.workers, 2 * self.workers, False)) as batches:
            for start, (crops, readable, failures) in zip(starts, batches, strict=True):
                host.raise_if_stopped()
                own = self.embed(crops)[readable], readable + start, [tuple(f) for f in failures]
                rows, positions, failed = zip(*host.all_gather_objects(own), strict=True)
                yield Features(
                    torch.cat(rows), torch.cat(positions), [f for part in failed for f in part]
                )


def _read_batch(
    source: Source, prepare: Callable[[Picture], Tensor], shape: tuple[int, ...], indices: list[int]
) -> tuple[Tensor, Tensor, list[Failure]]:
    """Padded with black, so that all ranks run equally many batches of one shape."""
    views, failures = read_each(source, prepare, indices)
    crops = torch.zeros(shape, dtype=torch.uint8)
    for position, view in views.items():
        crops[position] = view
    return crops, torch.tensor(list(views), dtype=torch.int64), failures
