"""Loads this rank's rows of each batch onto the device. The step number is the only state."""

import functools
import itertools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from simclr.config.schema import AugmentConfig
from simclr.data.augment_parameters import AUGMENT_UNIFORMS, draw, pack, pack_for_bands
from simclr.data.collection import Collection, Failure
from simclr.data.images.picture import Picture, UnreadableImage
from simclr.data.order import Order, Stream, random_bits, view_uniforms
from simclr.data.views import CROP_UNIFORMS, ViewSpec, cut_views, reorient
from simclr.data.workers import check_shared_memory, read_ahead
from simclr.distributed.backends.base import Backend
from simclr.distributed.collectives import map_tensors
from simclr.errors import RunError

# A batch of 4096 is 1.2 GB, so workers deliver it in chunks, and prefetching is limited.
CHUNK_BYTES = 8 * 2**20
PREFETCH_BYTES = 512 * 2**20
MAX_REPLACEMENTS = 100


class Batch(NamedTuple):
    """Each tensor has a row for each large view, or for each small one, image after image."""

    crops: Tensor  # (views, H, W, channels), of the model input's dtype
    augmentations: Tensor  # (views, COLUMNS): each view's augmentation parameters
    patches: Tensor | None = None  # (views, patches): shuffled, so that the first few can be kept
    labels: Tensor | None = None  # (views,)
    small_crops: Tensor | None = None
    small_augmentations: Tensor | None = None

    def by_size(self) -> list[tuple[Tensor, Tensor]]:
        """The crops and augmentations of the large views, and of any small ones."""
        sizes = [(self.crops, self.augmentations)]
        if self.small_crops is not None and self.small_augmentations is not None:
            sizes.append((self.small_crops, self.small_augmentations))
        return sizes

    def split(self, images: int, large_views: int) -> list["Batch"]:
        total = len(self.crops) // large_views

        def rows_from(first_image: int, tensor: Tensor) -> Tensor:
            each = len(tensor) // total
            return tensor[each * first_image : each * (first_image + images)]

        starts = range(0, total, images)
        return [map_tensors(functools.partial(rows_from, start), self) for start in starts]


CROP_FIELDS = ("crops", "small_crops")


@dataclass
class ViewReader:
    images: Collection
    order: Order
    config: AugmentConfig
    views: ViewSpec
    dtype: torch.dtype
    labelled: bool = False

    def __call__(self, task: tuple[int, Sequence[int]]) -> tuple[Batch, list[Failure]]:
        """Read the task's rows of its step's batch, and list the images that had to be replaced."""
        out = torch.empty(len(task[1]), self.views.values, dtype=self.views.preprocessing.dtype)
        columns, failures = self.read_into(out, *task)
        crops = dict(zip(CROP_FIELDS, self.views.unpack(out), strict=False))
        fields = {name: each.flatten(0, 1) for name, each in crops.items()}
        return Batch(**fields, **columns), failures

    def read_into(
        self, out: Tensor, step: int, rows: Sequence[int]
    ) -> tuple[dict[str, Tensor], list[Failure]]:
        """Write each image's crops into a row of `out`, and return the batch's other fields."""
        views = self.views
        epoch = self.order.epoch(step)
        indices = self.order.indices(step, rows)

        def uniforms(stream: Stream, count: int) -> NDArray[np.float64]:
            return view_uniforms(self.order.seed, stream, epoch, indices, views.count, count)

        by_image = [list(itertools.chain(*sizes)) for sizes in zip(*views.unpack(out), strict=True)]
        for_crops = uniforms(Stream.CROP, CROP_UNIFORMS).tolist()
        failures: list[Failure] = []
        # A tile's label holds only where the tile lies.
        shifts = (2 * uniforms(Stream.SHIFT, 1)[:, 0, 0] - 1) * (not self.labelled)
        used = [
            self._cut(*image, epoch, failures)
            for image in zip(indices.tolist(), shifts.tolist(), for_crops, by_image, strict=True)
        ]
        if not self.config.upright:
            turns = uniforms(Stream.ORIENTATION, 1).ravel().tolist()
            reorient(list(itertools.chain(*by_image)), turns)
        draws = uniforms(Stream.AUGMENT, AUGMENT_UNIFORMS)
        drawn = draw(self.config, draws.reshape(-1, AUGMENT_UNIFORMS))
        if (channels := views.preprocessing.channels) == 3:
            packed = pack(drawn)
        else:
            gains = uniforms(Stream.BAND_GAIN, channels).reshape(-1, channels)
            packed = pack_for_bands(drawn, self.config, gains)
        parameters = torch.from_numpy(packed).to(self.dtype).unflatten(0, (-1, views.count))
        columns = {"augmentations": parameters[:, : views.large].flatten(0, 1)}
        if views.small:
            columns["small_augmentations"] = parameters[:, views.large :].flatten(0, 1)
        if views.patches:
            shuffled = uniforms(Stream.PATCHES, views.patches)[:, : views.large].argsort()
            columns["patches"] = torch.from_numpy(shuffled).flatten(0, 1)
        if self.labelled and self.images.labels is not None:
            labels = self.images.labels[used].repeat(views.large)
            columns["labels"] = torch.from_numpy(labels).long()
        return columns, failures

    def _cut(
        self,
        index: int,
        shift: float,
        uniforms: list[list[float]],
        out: list[Tensor],
        epoch: int,
        failures: list[Failure],
    ) -> int:
        """Crop the image into `out`, or a replacement if it is unreadable. Return the index used.

        The replacement does not depend on how the batch is split between ranks and workers.
        """
        areas = self.views.areas(self.config.min_crop_area)
        bands = self.views.preprocessing.bands

        def cut(picture: Picture) -> None:
            cut_views(picture, areas, uniforms, out, bands, self.config.keep_aspect)

        candidate = index
        for attempt in range(MAX_REPLACEMENTS):
            try:
                self.images.read(candidate, cut, retry=attempt < 10, shift=shift)
                return candidate
            except UnreadableImage as error:
                failures.append((self.images.name(candidate), str(error)))
            bits = random_bits(self.order.seed, Stream.REPLACEMENT, epoch, index, attempt)
            candidate = int(bits[0]) % len(self.images)
        raise RunError(
            f"{MAX_REPLACEMENTS} images in a row were unreadable, such as "
            f"{': '.join(failures[-1])}. If their disk has gone, mount it and start again."
        )


class Loader:
    """Workers write their crops into a few slots of shared memory, which are used again and again.

    New shared memory for each chunk would cost a third as much as making the chunk. For an
    accelerator, a feeder thread joins and uploads the next batch while the step before runs.
    """

    def __init__(
        self, reader: ViewReader, workers: int, backend: Backend, other_shared_memory: int = 0
    ) -> None:
        self._repeats = reader.images.source.kind == "noise"
        workers = 0 if self._repeats else workers
        self.reader = reader
        self._workers = workers
        self._backend = backend
        local = reader.order.batch_size // backend.world_size
        self._rows = range(backend.rank * local, (backend.rank + 1) * local)
        image_bytes = reader.views.bytes
        length = max(1, min(local, CHUNK_BYTES // image_bytes))
        self._chunks = [self._rows[start : start + length] for start in range(0, local, length)]
        chunk_bytes = length * image_bytes
        self._ahead = min(2 * max(len(self._chunks), workers), PREFETCH_BYTES // chunk_bytes)
        # One extra slot holds the chunk that is being copied out.
        slots = 1 + (max(self._ahead, workers) if workers else 0)
        dtype = reader.views.preprocessing.dtype
        self._slots = torch.empty(slots, length, reader.views.values, dtype=dtype)
        shared = self._slots.nbytes * backend.ranks_on_host if workers else 0
        check_shared_memory(shared + other_shared_memory, backend.host)
        if workers:
            self._slots.share_memory_()

    def batches(self, steps: range) -> Generator[tuple[Batch, list[Failure]], None, None]:
        if steps and self._repeats:
            batch, failures = self.reader((0, self._rows))
            yield from itertools.repeat((self._backend.upload(batch), failures), len(steps))
            return
        free = deque(range(len(self._slots)))
        tasks = ((free.popleft(), step, rows) for step in steps for rows in self._chunks)
        fill = functools.partial(_fill_slot, self.reader, self._slots)
        with closing(read_ahead(fill, tasks, self._workers, self._ahead)) as chunks:
            abandoned = threading.Event()
            send = functools.partial(self._send_batch, chunks, free, abandoned)
            if not self._backend.is_asynchronous:  # A feeder would take a CPU from the step.
                for _ in steps:
                    receive, failures = send()
                    yield receive(), failures
                return
            with ThreadPoolExecutor(1, "feeder", self._backend.adopt_thread) as feeder:
                try:
                    coming = None
                    for step in steps:
                        # This thread fetches the first batch, so that it forks the workers.
                        receive, failures = coming.result() if coming else send()
                        coming = feeder.submit(send) if step != steps[-1] else None
                        yield receive(), failures
                finally:
                    abandoned.set()

    def _send_batch(
        self, chunks: Iterator[Any], free: deque[int], abandoned: threading.Event
    ) -> tuple[Callable[[], Batch], list[Failure]]:
        """Join the next batch's chunks, and start its upload. The function returned awaits it."""
        views = self.reader.views
        pin = self._backend.pins_memory
        dtype = self._slots.dtype
        by_size = [_empty_crops((len(self._rows), *shape), dtype, pin) for shape in views.shapes]
        parts = []
        failures = []
        for start in range(0, len(self._rows), len(self._chunks[0])):
            if abandoned.is_set():
                raise CancelledError
            slot, columns, failed = next(chunks)
            for crops, filled in zip(by_size, views.unpack(self._slots[slot]), strict=True):
                place = crops[start : start + len(filled)]
                # NumPy copies here, because torch would start a thread pool for this thread.
                np.copyto(place.numpy(), filled[: len(place)].numpy())
            free.append(slot)
            parts.append(columns)
            failures += failed
        batch = {name: each.flatten(0, 1) for name, each in zip(CROP_FIELDS, by_size, strict=False)}
        for name in parts[0]:
            column = torch.from_numpy(np.concatenate([part[name] for part in parts]))
            batch[name] = column.pin_memory() if pin else column
        return self._backend.start_upload(Batch(**batch)), failures


def _empty_crops(shape: tuple[int, ...], dtype: torch.dtype, pinned: bool) -> Tensor:
    if pinned:
        return torch.empty(shape, dtype=dtype, pin_memory=True)
    # NumPy asks for huge pages, which are far quicker to fault in.
    return torch.from_numpy(np.empty(shape, np.uint8 if dtype == torch.uint8 else np.float32))


def _fill_slot(reader: ViewReader, slots: Tensor, task: tuple[int, int, range]) -> tuple[Any, ...]:
    slot, step, rows = task
    columns, failures = reader.read_into(slots[slot, : len(rows)], step, rows)
    # Arrays travel inside the message, whereas each tensor would need shared memory and a socket.
    return slot, {name: each.numpy() for name, each in columns.items()}, failures
