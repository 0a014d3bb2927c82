"""Features that need no model: raw pixels and colour statistics. A backbone should beat both."""

import functools

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from simclr.data.augment import to_unit_range
from simclr.data.images.picture import Array, Picture
from simclr.data.preprocessing import Preprocessing
from simclr.evaluation.features import Extractor
from simclr.evaluation.predictions import Features, all_encoded, encoded
from simclr.evaluation.splits import Folds

SIDE = 32  # Colours are counted at this size. For raw pixels it is halved.
BINS = 8


def baseline_features(folds: Folds, extractor: Extractor) -> dict[str, Features]:
    """`extractor` lends its workers. Both baselines are centred, which makes them far stronger."""
    both = all_encoded(folds, _describer(extractor))
    centred = both.rows - both.rows.mean(0)
    pixels, colours = centred.tensor_split([extractor.preprocessing.channels * (SIDE // 2) ** 2], 1)
    colours = colours / colours.square().mean(0).sqrt().clamp_min(1e-3)
    return {
        name: Features.held(folds, both._replace(rows=rows), extractor.backend)
        for name, rows in {"raw pixels": pixels, "colour statistics": colours}.items()
    }


def references_without_copies(folds: Folds, extractor: Extractor) -> Array:
    """For a classifier that trains on the images themselves, in the first fold."""
    references, queries = folds.folds[0]
    describe = functools.partial(encoded, folds, _describer(extractor))
    asked = torch.cat([some.checksums for some in describe(queries)])
    copies = [some.positions[torch.isin(some.checksums, asked)] for some in describe(references)]
    return np.setdiff1d(references, torch.cat(copies))


def _describer(extractor: Extractor) -> Extractor:
    own = extractor.preprocessing
    describer = _Describer(**vars(extractor))
    describer.preprocessing = _WholeImage(SIDE, 1, own.mean, own.std, bands=own.bands)
    return describer


class _WholeImage(Preprocessing):
    def view(self, picture: Picture) -> Tensor:
        if self.bands:
            whole = Preprocessing(
                self.size, 1, self.mean, self.std, "bilinear", "squash", self.bands
            )
            return whole.view(picture)
        image = picture.decode(spare_factor=min(picture.size) / self.size)
        resized = image.resize((self.size, self.size), Image.Resampling.BILINEAR)
        return torch.from_numpy(np.array(resized))


class _Describer(Extractor):
    def embed(self, crops: Tensor) -> Tensor:
        """The pixels, and then each channel's mean, standard deviation and histogram."""
        images = to_unit_range(crops, torch.float64 if self.precision == "fp64" else torch.float32)
        values = images.flatten(2)
        bins = (values * BINS).long().clamp_max(BINS - 1)
        counts = values.new_zeros(*values.shape[:2], BINS)
        counts.scatter_add_(2, bins, torch.ones_like(values))
        # The square root keeps one crowded bin from outweighing the others.
        histograms = (counts / SIDE**2).sqrt().flatten(1)
        pixels = functional.avg_pool2d(images, 2).flatten(1)
        return torch.cat([pixels, values.mean(2), values.std(2), histograms], dim=1)
