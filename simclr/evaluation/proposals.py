"""Which images are worth labelling next: a varied set, of those that a classifier doubts."""

import math
import warnings

import numpy as np
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.preprocessing import normalize

from simclr.data.images.picture import Array

PROPOSALS = 100
COMPONENTS = 128


def weighted_clusters(rows: Array, doubts: Array) -> list[Array]:
    """k-means, in which an image weighs as much as it is doubted. The weightiest come first.

    Each cluster lists its rows from the centre outwards, so its first is the one to label.
    """
    count = min(PROPOSALS, math.ceil(len(rows) / 2))
    if count < 2:
        return [np.arange(len(rows))][:count]
    with warnings.catch_warnings(action="ignore"):  # Equal images may leave clusters empty.
        reduced = normalize(PCA(min(COMPONENTS, *rows.shape), random_state=0).fit_transform(rows))
        found = KMeans(count, n_init=1, random_state=0).fit(reduced, sample_weight=doubts + 1e-9)
    distances = np.linalg.norm(reduced - found.cluster_centers_[found.labels_], axis=1)
    inner_first = distances.argsort(kind="stable")
    members = [inner_first[found.labels_[inner_first] == n] for n in np.unique(found.labels_)]
    return sorted(members, key=lambda own: -doubts[own].sum())
