"""Random numbers without state, and the order of the images that follows from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike, NDArray

FEISTEL_ROUNDS = 8


class Stream(IntEnum):
    """What the numbers are for. Stored runs depend on these values."""

    ORDER = 1
    CROP = 2
    AUGMENT = 3
    DROPOUT = 4
    EVALUATION = 5
    REPLACEMENT = 6
    PATCHES = 7
    ORIENTATION = 8
    BAND_GAIN = 9
    SHIFT = 10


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
    seed: int, stream: Stream, epoch: int, indices: NDArray[np.int64], views: int, count: int
) -> NDArray[np.float64]:
    """(images, views, count) numbers in [0, 1). Asking for more leaves the first unchanged."""
    view_numbers = np.arange(views)[:, None]
    bits = random_bits(seed, stream, epoch, indices[:, None, None], view_numbers, np.arange(count))
    return (bits >> np.uint64(11)) / 2.0**53


@dataclass(frozen=True)
class Order:
    seed: int
    images: int
    batch_size: int

    @property
    def steps_per_epoch(self) -> int:
        # Images that do not fill a last batch are skipped for this epoch. Filling it from the next
        # epoch could put an image into a batch twice, as its own negative.
        return self.images // self.batch_size

    def epoch(self, step: int) -> int:
        return step // self.steps_per_epoch

    def indices(self, step: int, rows: Sequence[int]) -> NDArray[np.int64]:
        """Return the image indices in these rows of the global batch of `step`, counted from 0."""
        positions = step % self.steps_per_epoch * self.batch_size + np.array(rows)
        return permute(positions, self.images, self.seed, Stream.ORDER, self.epoch(step))


def permute(positions: NDArray[np.int64], size: int, *key: int) -> NDArray[np.int64]:
    """The values at `positions` of a random permutation of range(size), which is never built.

    A Feistel network permutes the next power of four. Applying it again to the values that
    land outside the range keeps it one-to-one inside.
    """
    half_bits = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
    mask = np.uint64(2 ** int(half_bits) - 1)
    round_keys = random_bits(*key, np.arange(FEISTEL_ROUNDS))
    values = positions.astype(np.uint64)
    outside = np.ones(len(values), bool)
    while outside.any():
        left = values[outside] >> half_bits
        right = values[outside] & mask
        for round_key in round_keys:
            left, right = right, left ^ (random_bits(right ^ round_key) & mask)
        values[outside] = (left << half_bits) | right
        outside = values >= size
    return values.astype(np.int64)
