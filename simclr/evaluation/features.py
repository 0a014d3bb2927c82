"""A model's outputs for many images, computed by all ranks together."""

import functools
import math
import mmap
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from simclr.config.settings import Settings
from simclr.data.collection import Collection, Failure
from simclr.data.images.picture import Array
from simclr.data.preprocessing import Preprocessing
from simclr.data.workers import check_shared_memory, read_ahead
from simclr.distributed.backends.base import Backend, dtype_of
from simclr.errors import RunError
from simclr.files import checksum
from simclr.model.backbone import evaluating, output_sizes
from simclr.model.encoder import Encoder
from simclr.reporting.progress import Progress

# A pass without a graph holds about this many tensors as large as a layer's largest output.
LIVE_OUTPUTS = 4
MAX_BATCH = 256
ROWS_AT_ONCE = 64


class Encoded(NamedTuple):
    """Each tensor has an entry for every image that could be read."""

    rows: Tensor
    positions: Tensor
    checksums: Tensor  # These are of the pixels that the model has seen.

    @classmethod
    def join(cls, parts: Iterable[Sequence[Tensor]]) -> "Encoded":
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def only(self, chosen: Tensor) -> "Encoded":
        return Encoded(*(each[chosen] for each in self))


class OnDisk(NamedTuple):
    """As `Encoded`, with rows in fp32 that are mapped from a file. Only rank 0 has their values."""

    rows: Array
    positions: Array
    checksums: Array
    mapping: mmap.mmap | None = None

    def read(self, indices: Array, columns: slice) -> Array:
        """Copy some rows. The pages that they lie on do not stay in this process's memory."""
        copy = np.empty((len(indices), self.rows[:, columns].shape[1]), self.rows.dtype)
        for start in range(0, len(indices), ROWS_AT_ONCE):
            some = slice(start, start + ROWS_AT_ONCE)
            copy[some] = self.rows[indices[some], columns]
            if self.mapping:
                self.mapping.madvise(mmap.MADV_DONTNEED)
        return copy


@torch.no_grad()
def scoring_batch(
    model: nn.Module, preprocessing: Preprocessing, wanted: int | str, backend: Backend
) -> int:
    """The images of one pass: as many as the memory of every rank allows, unless `wanted` says."""
    if isinstance(wanted, int):
        return min(wanted, MAX_BATCH)
    image = next(model.parameters()).new_zeros(1, *preprocessing.shape)
    with output_sizes(model) as outputs:
        model(image)
    fits = backend.scoring_memory() // (LIVE_OUTPUTS * max(image.nbytes, *outputs))
    return max(1, min(MAX_BATCH, *backend.host.all_gather_objects(fits)))


@dataclass
class Extractor:
    model: nn.Module  # It is on the device.
    preprocessing: Preprocessing
    precision: str
    batch_size: int
    workers: int
    backend: Backend
    # Outside a training run, it shows its progress, and stops when many images are unreadable.
    is_standalone: bool = False
    # What judges a model counts such features against it. Anything else must not pass them on.
    allows_non_finite: bool = True
    failures: dict[str, str] = field(default_factory=dict)  # It says why images were left out.

    @classmethod
    def of(
        cls, model: nn.Module, preprocessing: Preprocessing, settings: Settings, backend: Backend
    ) -> "Extractor":
        """Move the model to the device, and work as a command's settings say."""
        precision = backend.resolve_precision(settings["train.precision"])
        batch = scoring_batch(model, preprocessing, settings["train.micro_batch_size"], backend)
        workers = backend.workers(settings["data.workers"])
        return cls(model, preprocessing, precision, batch, workers, backend).with_model(model)

    def with_model(
        self, model: nn.Module, preprocessing: Preprocessing | None = None
    ) -> "Extractor":
        """Move another model to the device, and extract with that. It may take another input."""
        changes: dict[str, Any] = {}
        if preprocessing:
            batch_size = scoring_batch(model, preprocessing, "auto", self.backend)
            changes = {"preprocessing": preprocessing, "batch_size": batch_size}
        model.to(self.backend.device, dtype_of(self.precision))
        self.backend.tune(model)
        self.backend.flush()
        return replace(self, model=model, **changes)

    def embed(self, crops: Tensor) -> Tensor:
        """(n, H, W, channels) to (n, D), from and to the CPU."""
        dtype = dtype_of(self.precision)
        return self.outputs(self.preprocessing.normalised(self.backend.upload(crops), dtype))

    @torch.no_grad()
    def outputs(self, images: Tensor) -> Tensor:
        """From the model's input on the device, to (n, D) on the CPU."""
        with evaluating(self.model), self.backend.autocast(self.precision):
            features: Tensor = Encoder(self.model)(images)
        features = features.to(images.dtype, copy=True)
        self.backend.flush()
        return features.cpu()

    def shared_memory(self, images: int) -> int:
        """The bytes that the workers of this host's ranks hold while they read so many images."""
        if not self.workers:
            return 0
        batch = self.batch_for(images)
        batches = math.ceil(images / (batch * self.backend.world_size))
        # Two batches wait for each worker, one is being encoded, and the next has just arrived.
        held = min(batches, 2 * self.workers + 2)
        return self.backend.ranks_on_host * held * batch * self.preprocessing.black(1).nbytes

    def batch_for(self, images: int) -> int:
        """Spread the images evenly over ranks and passes, unless each new shape must compile."""
        if self.backend.always_compiles or not images:
            return self.batch_size
        own = math.ceil(images / self.backend.world_size)
        return math.ceil(own / math.ceil(own / self.batch_size))

    def features(self, collection: Collection) -> Encoded:
        return Encoded.join(self.stream(collection))

    def features_on_disk(self, collection: Collection, file: IO[bytes] | None) -> OnDisk:
        # Small arrays that are kept between large temporary ones would split the heap.
        of_images = np.full(len(collection), -1)
        for rows, places, checksums in self.stream(collection):
            of_images[places.numpy()] = checksums
            if file:
                file.write(rows.float().numpy().tobytes())
        positions = np.flatnonzero(of_images >= 0)
        if not len(positions):
            raise RunError("No image is readable. `simclr inspect` says why.")
        if file is None:
            return OnDisk(np.empty((len(positions), 0)), positions, of_images[positions])
        file.flush()
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapped = np.frombuffer(mapping, np.float32).reshape(len(positions), -1)
        return OnDisk(mapped, positions, of_images[positions], mapping)

    def stream(self, collection: Collection) -> Generator[Encoded, None, None]:
        """The images come in order, and every rank gets all of them."""
        host = self.backend.host
        batch = self.batch_for(len(collection))
        everything = range(len(collection))
        starts = [start + host.rank * batch for start in everything[:: host.world_size * batch]]
        tasks = (list(everything[start : start + batch]) for start in starts)
        if self.is_standalone:  # A training run has already checked this, along with its loader.
            check_shared_memory(self.shared_memory(len(collection)), host)
        lost = 0
        read = functools.partial(_read_batch, collection, self.preprocessing, batch)
        with (
            closing(read_ahead(read, tasks, self.workers, 2 * self.workers)) as batches,
            Progress("features", len(collection), only_if_slow=not self.is_standalone) as progress,
        ):
            for start, (crops, readable, checksums, failures) in zip(starts, batches, strict=True):
                host.raise_if_stopped()
                own = self.embed(crops)[readable], readable + start, checksums
                parts, failed = zip(*host.all_gather_objects((own, failures)), strict=True)
                self.failures |= {name: reason for theirs in failed for name, reason in theirs}
                lost += sum(map(len, failed))
                if self.is_standalone and collection.config.skips_too_many(lost, len(collection)):
                    example = ": ".join(self.failures.popitem())
                    raise RunError(
                        f"{lost:,} of {len(collection):,} images were unreadable, which is more "
                        f"than data.max_skipped allows, such as {example}. "
                        "Check that their disk is still there, or raise that key."
                    )
                progress.add(host.world_size * batch)
                found = Encoded.join(parts)
                if not self.allows_non_finite:
                    self._check_finite(found, collection)
                yield found

    def _check_finite(self, found: Encoded, collection: Collection) -> None:
        if bad := found.positions[~found.rows.float().isfinite().all(1)].tolist():
            cure = "The weights are broken, as after a run that diverged."
            if self.precision == "fp16":
                cure = "Add train.precision=fp32, since fp16 overflows at 65,504."
            raise RunError(f"The features of {collection.name(bad[0])} are not finite. {cure}")


def _read_batch(
    collection: Collection, preprocessing: Preprocessing, batch: int, indices: list[int]
) -> tuple[Tensor, Tensor, Tensor, list[Failure]]:
    """Read a batch, padded with black so that all ranks run equally many batches of one shape."""
    views, failures = collection.read_each(preprocessing.view, indices)
    crops = preprocessing.black(batch)
    for position, view in views.items():
        crops[position] = view
    readable = torch.tensor(list(views), dtype=torch.int64)
    checksums = readable.new_tensor([checksum([crops[position].numpy()]) for position in views])
    return crops, readable, checksums, failures
