"""Each view's augmentation parameters, drawn on the host and packed for the device."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from simclr.config.schema import AugmentConfig

AUGMENT_UNIFORMS = 13
BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)  # torchvision's numbering

# The columns of a packed view.
FLIP, HUE_SHIFT, GREY, SIGMA = range(4)
BLENDS_BEFORE_HUE, BLENDS_AFTER_HUE = slice(4, 13), slice(13, 22)
COLUMNS = 22
# Other bands than RGB have no hue and no grey. These two take the place of the blends.
BAND_CONTRAST, BAND_GAINS = 4, slice(5, None)


@dataclass
class AugmentParameters:
    """Each array has one row for each view."""

    flip: NDArray[np.bool_]
    jitters: NDArray[np.bool_]
    factors: NDArray[np.float64]  # (views, 4): 1, 1, 1 and 0 where there is no jitter
    order: NDArray[np.int64]  # (views, 4): the jitters, first to last
    grey: NDArray[np.bool_]
    sigma: NDArray[np.float64]  # 0 where there is no blur


def draw(config: AugmentConfig, uniforms: NDArray[np.float64]) -> AugmentParameters:
    """Turn (views, AUGMENT_UNIFORMS) random numbers in [0, 1) into augmentation parameters."""
    flip, jitter, grey, blur, sigma = uniforms[:, :5].T
    neutral = np.array([1, 1, 1, 0])
    strength = np.array([config.brightness, config.contrast, config.saturation, config.hue])
    low = np.maximum(neutral - strength, [0, 0, 0, -0.5])
    high = neutral + strength
    factors = low + (high - low) * uniforms[:, 5:9]
    # A hue of 0 goes last, so that the device can skip it and the blends after it.
    order = np.argsort(uniforms[:, 9:13] + [0, 0, 0, config.hue == 0], axis=1)
    sigma = config.min_blur_sigma + (config.max_blur_sigma - config.min_blur_sigma) * sigma
    return AugmentParameters(
        flip=flip < config.flip_p,
        jitters=jitter < config.jitter_p,
        factors=np.where(jitter[:, None] < config.jitter_p, factors, neutral),
        order=order,
        grey=grey < config.grey_p,
        sigma=np.where(blur < config.blur_p, sigma, 0),
    )


def pack(drawn: AugmentParameters) -> NDArray[np.float64]:
    """Pack the parameters into one array of shape (views, COLUMNS).

    Brightness, contrast and saturation all have the form `a * pixel + b * grey + c * mean grey`.
    Three such blends, the hue shift and three more, padded with identities, thus give each view
    its own order of the four jitters while the device runs one fixed program.
    """
    count = len(drawn.order)
    views = np.arange(count)
    blends = np.tile([1.0, 0.0, 0.0], (count, 6, 1))
    place = np.argsort(drawn.order, axis=1)
    for jitter in (BRIGHTNESS, CONTRAST, SATURATION):
        factor = drawn.factors[:, jitter]
        slot = place[:, jitter] + 2 * (place[:, jitter] > place[:, HUE])
        of_grey = (jitter == SATURATION) * (1 - factor)
        of_mean = (jitter == CONTRAST) * (1 - factor)
        blends[views, slot] = np.column_stack([factor, of_grey, of_mean])
    singles = [drawn.flip, drawn.factors[:, HUE], drawn.grey, drawn.sigma]
    return np.column_stack([*singles, blends.reshape(count, -1)])


def pack_for_bands(
    drawn: AugmentParameters, config: AugmentConfig, uniforms: NDArray[np.float64]
) -> NDArray[np.float64]:
    """`uniforms` has a number for each view and band. Brightness is a gain that all bands share."""
    spread = np.where(drawn.jitters, config.band_gain, 0)[:, None]
    gains = drawn.factors[:, [BRIGHTNESS]] * (1 + spread * (2 * uniforms - 1))
    unused = np.zeros(len(gains))
    contrast = drawn.factors[:, CONTRAST]
    return np.column_stack([drawn.flip, unused, unused, drawn.sigma, contrast, gains])
