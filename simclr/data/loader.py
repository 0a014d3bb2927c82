"""This rank's rows of each step's batch, on the device. The step number is the only state."""

import itertools
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from simclr.config import AugmentConfig
from simclr.data import distortions
from simclr.data.decode import opened
from simclr.data.order import Order
from simclr.data.randomness import Stream, view_uniforms
from simclr.data.sources import Source
from simclr.data.views import CROP_UNIFORMS, cut_views
from simclr.data.workers import read_ahead
from simclr.distributed.backend import Backend

# A batch of 4096 is 1.2 GB, so workers deliver it in chunks, and only so many wait.
CHUNK_BYTES = 8 * 2**20
PREFETCH_BYTES = 512 * 2**20


class Views(NamedTuple):
    """Rows 2i and 2i + 1 are the two views of image i."""

    crops: Tensor  # (2n, H, W, 3) uint8
    distortions: Tensor  # (2n, COLUMNS)

    def split(self, images: int) -> list["Views"]:
        pieces = zip(self.crops.split(2 * images), self.distortions.split(2 * images), strict=True)
        return [Views(*piece) for piece in pieces]


@dataclass
class ViewReader:
    source: Source
    order: Order
    config: AugmentConfig
    size: int
    dtype: torch.dtype

    def __call__(self, task: tuple[int, range]) -> Views:
        step, rows = task
        seed, epoch, indices = self.order.seed, self.order.epoch(step), self.order.indices(*task)
        crops = torch.empty(len(rows), 2, self.size, self.size, 3, dtype=torch.uint8)
        for_crops = view_uniforms(seed, Stream.CROP, epoch, indices, CROP_UNIFORMS)
        for index, uniforms, out in zip(indices.tolist(), for_crops.tolist(), crops, strict=True):
            with opened(self.source, index) as image:
                cut_views(image, self.config.min_crop_area, uniforms, out)
        draws = view_uniforms(seed, Stream.DISTORT, epoch, indices, distortions.DISTORT_UNIFORMS)
        packed = distortions.pack(distortions.draw(self.config, draws.reshape(2 * len(rows), -1)))
        return Views(crops.flatten(0, 1), torch.from_numpy(packed).to(self.dtype))


def load_batches(
    reader: ViewReader, steps: range, workers: int, backend: Backend
) -> Generator[Views, None, None]:
    local = reader.order.batch_size // backend.world_size
    rows = range(backend.rank * local, (backend.rank + 1) * local)
    image_bytes = 2 * 3 * reader.size**2
    length = max(1, min(local, CHUNK_BYTES // image_bytes))
    chunks = [rows[start : start + length] for start in range(0, local, length)]
    ahead = min(2 * max(len(chunks), workers), PREFETCH_BYTES // (length * image_bytes))
    tasks = ((step, chunk) for step in steps for chunk in chunks)
    with closing(read_ahead(reader, tasks, workers, ahead, backend.pins_memory)) as delivered:
        for _ in steps:
            parts = [backend.upload(part) for part in itertools.islice(delivered, len(chunks))]
            yield Views(*map(torch.cat, zip(*parts, strict=True)))
