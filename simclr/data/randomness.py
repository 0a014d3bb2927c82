"""Random numbers without state: each is a hash of the counters that name it."""

from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike, NDArray


class Stream(IntEnum):
    """What the numbers are for. Stored runs depend on these values."""

    ORDER = 1
    CROP = 2
    DISTORT = 3
    DROPOUT = 4
    EVALUATION = 5
    REPLACEMENT = 6
    PATCHES = 7


def random_bits(*counters: ArrayLike) -> NDArray[np.uint64]:
    """64 bits for each element of the broadcast counters, by chaining SplitMix64's mixer."""
    state = np.zeros(1, np.uint64)
    for counter in counters:
        state = (state ^ np.asarray(counter).astype(np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return state


def view_uniforms(
    seed: int, stream: Stream, epoch: int, indices: NDArray[np.int64], count: int
) -> NDArray[np.float64]:
    """(images, 2 views, count) numbers in [0, 1). Asking for more leaves the first unchanged."""
    views = np.arange(2)[:, None]
    bits = random_bits(seed, stream, epoch, indices[:, None, None], views, np.arange(count))
    return (bits >> np.uint64(11)) / 2.0**53
