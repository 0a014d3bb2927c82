"""This rank's rows of each step's batch, on the device. The step number is the only state."""

import functools
import itertools
import os
import shutil
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from simclr.config import AugmentConfig
from simclr.data import distortions
from simclr.data.decode import UnreadableImage
from simclr.data.order import Order
from simclr.data.randomness import Stream, random_bits, view_uniforms
from simclr.data.reading import Failure, read
from simclr.data.sources import Source
from simclr.data.views import CROP_UNIFORMS, cut_views
from simclr.data.workers import read_ahead
from simclr.distributed.backend import Backend
from simclr.errors import RunError

# A batch of 4096 is 1.2 GB, so workers deliver it in chunks, and only so many wait.
CHUNK_BYTES = 8 * 2**20
PREFETCH_BYTES = 512 * 2**20
SHARED_MEMORY = "/dev/shm"
MAX_REPLACEMENTS = 100


class Views(NamedTuple):
    """Rows 2i and 2i + 1 are the two views of image i."""

    crops: Tensor  # (2n, H, W, 3) uint8
    distortions: Tensor  # (2n, COLUMNS)

    def split(self, images: int) -> list["Views"]:
        pieces = zip(self.crops.split(2 * images), self.distortions.split(2 * images), strict=True)
        return [Views(*piece) for piece in pieces]


class Examples(NamedTuple):
    crops: Tensor  # (n, H, W, 3) uint8
    distortions: Tensor
    labels: Tensor


@dataclass
class ViewReader:
    source: Source
    order: Order
    config: AugmentConfig
    size: int
    dtype: torch.dtype
    labelled: bool = False  # one view of each image with its label, and not two views

    def __call__(self, task: tuple[int, range]) -> tuple[Any, list[Failure]]:
        """Views, or Examples, and the images that had to be replaced."""
        (step, rows), count = task, 1 if self.labelled else 2
        seed, epoch, indices = self.order.seed, self.order.epoch(step), self.order.indices(*task)
        crops = torch.empty(len(rows), count, self.size, self.size, 3, dtype=torch.uint8)
        for_crops = view_uniforms(seed, Stream.CROP, epoch, indices, CROP_UNIFORMS)[:, :count]
        failures: list[Failure] = []
        used = [
            self._cut(index, epoch, uniforms, out, failures)
            for index, uniforms, out in zip(
                indices.tolist(), for_crops.tolist(), crops, strict=True
            )
        ]
        draws = view_uniforms(seed, Stream.DISTORT, epoch, indices, distortions.DISTORT_UNIFORMS)
        choices = distortions.draw(self.config, draws[:, :count].reshape(count * len(rows), -1))
        views = Views(
            crops.flatten(0, 1), torch.from_numpy(distortions.pack(choices)).to(self.dtype)
        )
        if self.labelled and self.source.labels is not None:
            return Examples(*views, torch.from_numpy(self.source.labels[used]).long()), failures
        return views, failures

    def _cut(
        self,
        index: int,
        epoch: int,
        uniforms: list[list[float]],
        out: Tensor,
        failures: list[Failure],
    ) -> int:
        """Returns the image that it used. A replacement is the same on every layout."""
        area = self.config.min_crop_area
        cut = functools.partial(cut_views, min_area=area, uniforms=uniforms, out=out)
        candidate = index
        for attempt in range(MAX_REPLACEMENTS):
            try:
                read(self.source, candidate, cut, retry=attempt < 10)
                return candidate
            except UnreadableImage as error:
                failures.append((self.source.name(candidate), str(error)))
            bits = random_bits(self.order.seed, Stream.REPLACEMENT, epoch, index, attempt)
            candidate = int(bits[0]) % len(self.source)
        raise RunError(
            f"{MAX_REPLACEMENTS} images in a row were unreadable, such as "
            f"{': '.join(failures[-1])}. If their disk has gone, mount it and start again."
        )


class Loader:
    def __init__(self, reader: ViewReader, workers: int, backend: Backend) -> None:
        self.reader, self._workers, self._backend = reader, workers, backend
        local = reader.order.batch_size // backend.world_size
        rows = range(backend.rank * local, (backend.rank + 1) * local)
        image_bytes = 2 * 3 * reader.size**2
        length = max(1, min(local, CHUNK_BYTES // image_bytes))
        self._chunks = [rows[start : start + length] for start in range(0, local, length)]
        chunk_bytes = length * image_bytes
        self._ahead = min(2 * max(len(self._chunks), workers), PREFETCH_BYTES // chunk_bytes)
        if workers:
            # Unless they are pinned, the chunks of a batch stay there until all have come.
            held = len(self._chunks) if not backend.pins_memory else 1
            chunks = max(self._ahead, workers) + held
            _check_shared_memory(chunks * chunk_bytes * backend.placement.local_size)

    def batches(self, steps: range) -> Generator[tuple[Any, list[Failure]], None, None]:
        tasks = ((step, chunk) for step in steps for chunk in self._chunks)
        chunks = read_ahead(
            self.reader, tasks, self._workers, self._ahead, self._backend.pins_memory
        )
        with closing(chunks):
            for _ in steps:
                yield self._join(itertools.islice(chunks, len(self._chunks)))

    def _join(self, chunks: Iterable[tuple[Any, list[Failure]]]) -> tuple[Any, list[Failure]]:
        parts, failures = [], []
        for views, failed in chunks:
            parts.append(self._backend.upload(views))
            failures += [(name, reason) for name, reason in failed]
        return type(parts[0])(*map(torch.cat, zip(*parts, strict=True))), failures


def _check_shared_memory(needed: int) -> None:
    if os.path.isdir(SHARED_MEMORY) and (free := shutil.disk_usage(SHARED_MEMORY).free) < needed:
        raise RunError(
            f"The loader workers need {needed / 2**20:,.1f} MiB of shared memory, and "
            f"{SHARED_MEMORY} has {free / 2**20:,.1f} MiB free. Enlarge it (with Docker, "
            "--shm-size), or set data.workers=0."
        )
