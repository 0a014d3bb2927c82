"""The predictions of `simclr eval` on a validation split, for which no rank holds all features."""

import torch
from torch import Tensor

from simclr.config.schema import KnnConfig
from simclr.data.collection import Collection
from simclr.errors import RunError
from simclr.evaluation.features import Extractor
from simclr.evaluation.knn import Neighbours, ranked
from simclr.evaluation.predictions import Predictions
from simclr.evaluation.probe import Probe, held_out_fifth, probe_progress


def check_any_read(count: int, images: Collection) -> None:
    if not count:
        first = images.name(0)
        raise RunError(f"No image is readable, such as {first}. `simclr inspect` says why.")


def by_knn(extractor: Extractor, train: Collection, val: Collection, knn: KnnConfig) -> Predictions:
    queries, targets, images = _own_share(extractor, val)
    neighbours = Neighbours(queries.to(extractor.backend.eager_device), knn.neighbours)
    for rows, positions in extractor.stream(train):
        neighbours.add(rows, train.labels_at(positions))
    found = neighbours.ranked(targets, len(train.classes), knn.temperature)
    return Predictions.of([(images, targets, found)], extractor.backend.host)


def by_linear_probe(
    extractor: Extractor, train: Collection, val: Collection, seed: int
) -> tuple[Predictions, float]:
    """Also return the probe's C, which is chosen on a fifth of the training images."""
    host = extractor.backend.host
    rows, labels, positions = _own_share(extractor, train)
    check_any_read(sum(host.all_gather_objects(len(rows))), train)
    with probe_progress() as progress:
        probe = Probe(rows, labels, len(train.classes), extractor.backend, progress)
        strength = probe.choose_and_fit(held_out_fifth(positions, seed))
    queries, targets, images = _own_share(extractor, val)
    return Predictions.of([(images, targets, probe.ranked(queries, targets))], host), strength


def by_classifier(extractor: Extractor, val: Collection) -> Predictions:
    logits, targets, images = _own_share(extractor, val)
    return Predictions.of([(images, targets, ranked(logits, targets))], extractor.backend.host)


def _own_share(extractor: Extractor, images: Collection) -> tuple[Tensor, Tensor, Tensor]:
    """Return the features, labels and positions of this rank's share of the images."""
    host = extractor.backend.host
    parts = []
    for rows, positions in extractor.stream(images):
        own = positions % host.world_size == host.rank
        parts.append((rows[own], positions[own]))
    rows, positions = map(torch.cat, zip(*parts, strict=True))
    return rows, images.labels_at(positions), positions
