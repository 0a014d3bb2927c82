"""SimCLR in closed form, which fits a readout without labels and without gradients.

A linear map can meet SimCLR's aim directly: it shrinks the directions in which two views of one
image differ. That is linear discriminant analysis, with each image as a class of its own.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from simclr.config.schema import Config
from simclr.data.augment import augment, augment_sparingly
from simclr.data.collection import Collection
from simclr.data.loader import ViewReader
from simclr.data.order import Order
from simclr.data.views import ViewSpec
from simclr.data.workers import read_ahead
from simclr.distributed.backends.base import dtype_of
from simclr.evaluation.features import Extractor
from simclr.model.readout import Pooling, Readout, blocks_to_read, last_class_token
from simclr.reporting.progress import Progress

MAX_WIDTH = 768  # A readout keeps at most so many principal components.
# This share of the mean variance between views is added in every direction. Few images need more.
SHRINKAGE, SHRINKAGE_OVER_IMAGES = 0.03, 20
# Before they are centred, the backbone's own features get this times the squared length of the
# fitted ones.
OWN_WEIGHT = 2
POWER_ITERATIONS = 3
BATCHES_AT_ONCE = 8  # Adding to the large sums is slow, so one addition takes several batches.
TINY_VARIANCE = 1e-6  # Of standardised features, anything less is rounding.


def fit_readout(extractor: Extractor, images: Collection, config: Config) -> Readout | None:
    """All ranks call it together. Features that are not finite have no readout."""
    blocks = blocks_to_read(extractor.model)
    pooling = replace(extractor, model=Pooling(extractor.model, blocks))
    host = extractor.backend.host
    sums = Sums()
    batches = _pairs_of_views(pooling, images, config)
    while some := list(itertools.islice(batches, BATCHES_AT_ONCE)):
        if host.rank == 0:
            sums.add(torch.cat(some))
    own = last_class_token(extractor.model) if config.train.readout_keeps_own else None
    fitted = host.from_first_rank(lambda: sums.solve(own))
    return fitted and fitted | {"blocks": torch.tensor(blocks, dtype=torch.int64)}


def _pairs_of_views(extractor: Extractor, images: Collection, config: Config) -> Iterator[Tensor]:
    """Yield all ranks' features of a seeded sample, as (images, 2, D), a few images at a time."""
    host = extractor.backend.host
    preprocessing = extractor.preprocessing
    count = min(len(images), config.train.readout_images)
    # Augmenting more views at once than a step does could be very slow on XLA.
    of_a_step = config.train.batch_size // host.world_size
    batch = max(1, min(of_a_step, extractor.batch_for(2 * count) // 2))
    order = Order(config.seed, len(images), batch_size=len(images))
    views = ViewSpec(2, preprocessing)
    reader = ViewReader(images, order, config.augment, views, dtype_of(extractor.precision))
    program: Callable[..., Tensor] = (
        augment if extractor.backend.is_asynchronous else augment_sparingly
    )
    augmented = partial(
        program, config=config.augment, mean=preprocessing.mean, std=preprocessing.std
    )
    starts = range(host.rank * batch, count + host.rank * batch, host.world_size * batch)
    # The last image fills any gap, so that all ranks run equally many batches of one shape.
    tasks = ((0, [min(start + row, count - 1) for row in range(batch)]) for start in starts)
    with (
        closing(read_ahead(reader, tasks, extractor.workers, 2 * extractor.workers)) as batches,
        Progress("readout", count, only_if_slow=True) as progress,
    ):
        for start, (views_of_batch, _) in zip(starts, batches, strict=True):
            host.raise_if_stopped()
            crops, parameters = extractor.backend.upload(views_of_batch).by_size()[0]
            seen = augmented(crops, parameters)
            own = extractor.outputs(seen).unflatten(0, (batch, 2))[: max(0, count - start)]
            yield torch.cat(host.all_gather_objects(own))
            progress.add(host.world_size * batch)


class Sums:
    """All that the closed form needs to know of the images. Its size is independent of them."""

    def __init__(self) -> None:
        self._images = 0

    def add(self, pairs: Tensor) -> None:
        first, second = pairs.double().unbind(1)
        if not self._images:
            self._total = first.new_zeros(first.shape[1])
            self._between_images = self._total.outer(self._total)
            self._between_views = self._total.outer(self._total)
        middles = (first + second) / 2
        offsets = (first - second) / 2
        self._images += len(pairs)
        self._total += middles.sum(0)
        self._between_images.addmm_(middles.T, middles)
        self._between_views.addmm_(offsets.T, offsets)

    def solve(self, own: slice | None = None) -> Readout | None:
        """`own` says where the backbone's own features lie, if the readout should keep them."""
        mean = self._total / self._images
        between_views = self._between_views / self._images
        covariance = self._between_images / self._images - mean.outer(mean) + between_views
        if not covariance.isfinite().all():
            return None
        variances = covariance.diag()
        scale = torch.where(variances > 1e-10, variances, 1).rsqrt()
        width = min(MAX_WIDTH, len(mean), self._images * 3 // 2)
        axes = scale[:, None] * _principal_subspace(covariance * scale.outer(scale), width)
        variances, directions = torch.linalg.eigh(axes.T @ between_views @ axes)
        shrinkage = SHRINKAGE + SHRINKAGE_OVER_IMAGES / self._images
        shrunk = variances + shrinkage * variances.mean() + TINY_VARIANCE
        whitening = directions * shrunk.rsqrt() @ directions.T
        weight = axes @ whitening
        if own:
            weight = torch.cat([weight, _map_to_own(own, weight, covariance, mean)], dim=1)
        # A probe scales each feature to the same variance, which would undo the weighting. After
        # a random rotation, they all have about the same already.
        weight = weight @ _orthonormal(_noise(weight.shape[1], weight.shape[1]))
        return {"weight": weight.T.float().contiguous(), "mean": mean.float()}


def _map_to_own(own: slice, fitted: Tensor, covariance: Tensor, mean: Tensor) -> Tensor:
    """On everyday photos, a download's own features beat the fitted ones, and spread widely.

    On images that it does not know, they are nearly constant, and so count for little once centred.
    """
    # These are mean squared lengths.
    of_fitted = (covariance @ fitted * fitted).sum()
    of_own = (covariance.diag() + mean.square())[own].sum()
    scale = (OWN_WEIGHT * of_fitted.clamp_min(0) / (of_own + TINY_VARIANCE)).sqrt()
    return scale * torch.eye(len(mean), dtype=mean.dtype)[:, own]


def _principal_subspace(covariance: Tensor, width: int) -> Tensor:
    """Power iteration is faster than eigenvectors, and has no signs that differ by machine."""
    basis = _noise(len(covariance), width)
    for _ in range(POWER_ITERATIONS):
        basis = _orthonormal(covariance @ basis + TINY_VARIANCE * basis)
    return basis


def _orthonormal(columns: Tensor) -> Tensor:
    basis, triangle = torch.linalg.qr(columns)
    return torch.mul(basis, triangle.diag().sign())


def _noise(rows: int, columns: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(rows, columns, generator=generator, dtype=torch.float64)
