"""Each image's nearest others by a backbone's features, and which of them show the same picture.

No threshold on features tells a copy from a likeness for every backbone. So features only propose
pairs, and pixels decide: a copy's fine detail lines up with some crop or turn of its original.
"""

import functools
from collections.abc import Iterator

import numpy as np
import torch
from PIL import Image
from scipy.fft import dctn
from torch import Tensor
from torch.nn import functional

from simclr.data.images.picture import Array, Bands, Picture
from simclr.evaluation.knn import REFERENCES_AT_ONCE, Neighbours

SIDE = 32  # Each image is kept as a grey square of this size, and compared at half of it.
CROP_SIDES = range(22, SIDE + 1)  # A copy keeps about 70% or more of each side.
SAME_PICTURE = 0.8  # The correlation of their detail is at least this.
WAVES = 16
QUERIES_IN_MEMORY = 8192
PAIRS_AT_ONCE = 128


def sketch(bands: Bands | None, picture: Picture) -> Array:
    if bands:
        grey = Image.fromarray(picture.scaled(bands).mean(2))
    else:
        grey = picture.decode(spare_factor=min(picture.size) / (2 * SIDE)).convert("F")
    values = np.asarray(grey.resize((SIDE, SIDE), Image.Resampling.BILINEAR))
    if values.std() <= 1e-5 * abs(values.mean()):  # A blank image has only its level to compare.
        return np.full(values.shape, values.mean(), np.float16)
    return np.asarray((values - values.mean()) / values.std(), np.float16)


def spectrum(sketch: Array) -> Array:
    """A description that no flip or quarter turn changes: the strengths of the coarser waves."""
    strengths = np.abs(dctn(sketch.astype(np.float32))[:WAVES, :WAVES])
    return np.asarray(np.sqrt(strengths + strengths.T)[np.triu_indices(WAVES)], np.float16)


def nearest(queries: Array, references: Array, count: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Cosines and positions, for one block of queries at a time. Both arrays may lie on disk.

    Features are centred first: all of a briefly trained backbone's point much the same way.
    """
    centre = torch.from_numpy(np.nan_to_num(references.mean(0, np.float64))).float()
    for first in range(0, len(queries), QUERIES_IN_MEMORY):
        found = Neighbours(torch.tensor(queries[first : first + QUERIES_IN_MEMORY]) - centre, count)
        for start in range(0, len(references), REFERENCES_AT_ONCE):
            block = torch.tensor(references[start : start + REFERENCES_AT_ONCE]) - centre
            found.add(block, torch.arange(start, start + len(block)))
        yield found.nearest()


def match(ones: Array, others: Array) -> Tensor:
    """For pairs of sketches, the best correlation of either with a crop or a turn of the other."""
    scores = torch.empty(len(ones))
    for start in range(0, len(ones), PAIRS_AT_ONCE):
        rows = slice(start, start + PAIRS_AT_ONCE)
        one = torch.tensor(ones[rows]).float()
        other = torch.tensor(others[rows]).float()
        are_equal = (one == other).flatten(1).all(1).float()
        found = [are_equal, _within(one, other), _within(other, one), _turned(one, other)]
        scores[rows] = torch.stack(found).amax(0)
    return scores


def _turned(ones: Tensor, others: Tensor) -> Tensor:
    turns = [each.rot90(n, (1, 2)) for each in (others, others.flip(2)) for n in range(4)]
    return (_detail(ones) * _detail(torch.stack(turns))).sum(-1).amax(0)


def _detail(sketches: Tensor) -> Tensor:
    (full,) = _croppers(SIDE)
    return functional.normalize((full @ _centred(sketches) @ full.T).flatten(-2), dim=-1)


def _centred(sketches: Tensor) -> Tensor:
    """Without this, rounding would give a blank image a detail that all blank images share."""
    return sketches - sketches[..., :1, :1]


def _within(parts: Tensor, wholes: Tensor) -> Tensor:
    wanted = _detail(parts)
    best = torch.zeros(len(parts))
    for side in CROP_SIDES:
        croppers = _croppers(side)
        stacked = croppers.flatten(0, 1)
        # This holds every crop of that side, as (pairs, down, rows, across, columns).
        crops = (stacked @ _centred(wholes) @ stacked.T).view(
            len(parts), *croppers.shape[:2], *croppers.shape[:2]
        )
        products = (crops * wanted.view(len(parts), 1, crops.shape[2], 1, -1)).sum((2, 4))
        lengths = crops.square().sum((2, 4)).sqrt().clamp_min(1e-6)
        best = torch.maximum(best, (products / lengths).amax((1, 2)))
    return best


@functools.cache
def _croppers(side: int) -> Tensor:
    """For each offset, the matrix that crops an axis, halves the full size and keeps its detail."""
    matrices = []
    for offset in range(SIDE - side + 1):
        crop = torch.eye(SIDE)[offset : offset + side]
        half = functional.interpolate(
            crop[None, None], (SIDE // 2, SIDE), mode="bilinear", antialias=True
        )
        # Differences drop the horizons and the bright centres that distinct images share.
        matrices.append(half[0, 0].diff(dim=0))
    return torch.stack(matrices)
