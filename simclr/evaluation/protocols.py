"""The scores of `simclr eval` on a validation split, for which no rank holds all features.

Each rank takes its share of the images, and the counts are those of all ranks.
"""

from typing import Any

import torch
from torch import Tensor

from simclr.config.schema import KnnConfig
from simclr.data.sources.base import Subset
from simclr.errors import RunError
from simclr.evaluation.features import Extractor
from simclr.evaluation.knn import Neighbours, count_hits, hits
from simclr.evaluation.probe import Probe, fitting, held_out_fifth
from simclr.reporting.log import Log


def own_share(extractor: Extractor, images: Subset) -> tuple[Tensor, Tensor, Tensor]:
    """Return the features, labels and positions of this rank's share of the images."""
    host = extractor.backend.host
    parts = []
    for rows, positions in extractor.stream(images):
        own = positions % host.world_size == host.rank
        parts.append((rows[own], positions[own]))
    rows, positions = map(torch.cat, zip(*parts, strict=True))
    return rows, images.labels_at(positions), positions


def check_any_read(count: int, images: Subset) -> None:
    if not count:
        raise RunError(
            f"No image is readable, such as {images.name(0)}. `simclr inspect` says why."
        )


def knn_counts(extractor: Extractor, train: Subset, val: Subset, config: KnnConfig) -> Tensor:
    queries, labels, _ = own_share(extractor, val)
    neighbours = Neighbours(queries.to(extractor.backend.eager_device), config.neighbours)
    for rows, positions in extractor.stream(train):
        neighbours.add(rows, train.labels_at(positions))
    is_hit = neighbours.hits(labels, len(train.classes), config.temperature)
    return extractor.backend.host.all_reduce(count_hits(is_hit))


def probe_counts(
    extractor: Extractor, train: Subset, val: Subset, seed: int, log: Log
) -> tuple[Tensor, dict[str, Any]]:
    """Logistic regression, with its regularisation chosen on a fifth of the training images."""
    rows, labels, positions = own_share(extractor, train)
    check_any_read(int(extractor.backend.host.all_reduce(torch.tensor(len(rows)))), train)
    with fitting(log) as progress:
        probe = Probe(rows, labels, len(train.classes), extractor.backend, progress)
        strength = probe.choose_and_fit(held_out_fifth(positions, seed))
    queries, truth, _ = own_share(extractor, val)
    counts = extractor.backend.host.all_reduce(count_hits(probe.hits(queries, truth)))
    return counts, {"C": strength}


def classifier_counts(extractor: Extractor, val: Subset) -> Tensor:
    """Every rank sees all scores here, a batch at a time."""
    batches = extractor.stream(val)
    return count_hits(torch.cat([hits(scores, val.labels_at(at)) for scores, at in batches]))
