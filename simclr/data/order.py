"""Which images a step sees: a function of the seed and the step alone."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from simclr.data.randomness import Stream, random_bits

FEISTEL_ROUNDS = 8


@dataclass(frozen=True)
class Order:
    seed: int
    images: int
    batch_size: int

    @property
    def steps_per_epoch(self) -> int:
        # The remainder sits the epoch out. Filling up from the next epoch could put an image
        # into a batch twice, as its own negative.
        return self.images // self.batch_size

    def epoch(self, step: int) -> int:
        return step // self.steps_per_epoch

    def indices(self, step: int, rows: range) -> NDArray[np.int64]:
        """The images in these rows of the global batch that follows `step` earlier ones."""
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
        left, right = values[outside] >> half_bits, values[outside] & mask
        for round_key in round_keys:
            left, right = right, left ^ (random_bits(right ^ round_key) & mask)
        values[outside] = (left << half_bits) | right
        outside = values >= size
    return values.astype(np.int64)
