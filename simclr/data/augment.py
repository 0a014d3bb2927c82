"""The augmentations that run on the device: flip, colour, grey, blur and normalisation.

Every view has its own parameters, and on an accelerator nothing branches on them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from simclr.config.schema import IMAGENET_MEAN, IMAGENET_STD, AugmentConfig
from simclr.data import augment_parameters as column

CACHED_PIXELS = 2**16
# A band's gain pivots on black, or on so many standard deviations below its mean if that is nearer.
# A gain from a distant zero, as of kelvins, would drown the differences between images.
MAX_PIVOT = 3.0
Needed = Callable[[Tensor], bool]  # It says whether to run a stage, from each view's amount of it.


def augment(
    crops: Tensor,
    packed: Tensor,
    config: AugmentConfig,
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
    needed: Needed = lambda _: True,
) -> Tensor:
    """From (views, H, W, C) and each view's parameters to (views, C, H, W), in `packed`'s dtype."""
    per_view = packed[:, :, None, None, None]
    images = to_unit_range(crops, packed.dtype)
    if config.flip_p and needed(flip := per_view[:, column.FLIP]):
        images = torch.where(flip > 0, images.flip(-1), images)
    if len(mean) == 3:
        images = _distort_colours(images, per_view, config, needed)
    elif config.jitter_p:
        images = _distort_bands(images, per_view, mean, std)
    if config.blur_p and needed(sigma := packed[:, column.SIGMA]):
        images = _blur(images, sigma, blur_radius(config, images.shape[-1]))
    return normalise(images, mean, std)


def _distort_bands(
    images: Tensor, per_view: Tensor, mean: Sequence[float], std: Sequence[float]
) -> Tensor:
    centres = images.mean((2, 3), keepdim=True)
    images = centres + per_view[:, column.BAND_CONTRAST] * (images - centres)
    gains = per_view[:, column.BAND_GAINS, 0]
    pivots = [max(0, mean[c] - MAX_PIVOT * std[c]) for c in range(len(mean))]
    bands = [pivot + gains[:, c] * (images[:, c] - pivot) for c, pivot in enumerate(pivots)]
    return torch.stack(bands, dim=1)


def _distort_colours(
    images: Tensor, per_view: Tensor, config: AugmentConfig, needed: Needed
) -> Tensor:
    if config.jitter_p:
        images = _blend(images, per_view[:, column.BLENDS_BEFORE_HUE], needed)
    if config.jitter_p and config.hue:
        if needed(turns := per_view[:, column.HUE_SHIFT]):
            images = _shift_hue(images, turns)
        images = _blend(images, per_view[:, column.BLENDS_AFTER_HUE], needed)
    if config.grey_p and needed(greyness := per_view[:, column.GREY]):
        images = torch.lerp(images, _grey(images), greyness)
    return images


def augment_sparingly(crops: Tensor, packed: Tensor, **options: Any) -> Tensor:
    """Run `augment` on a CPU, in chunks that fit its cache, skipping stages that do nothing."""
    views = max(1, CACHED_PIXELS // crops.shape[1] ** 2)
    chunks = zip(crops.split(views), packed.split(views), strict=True)
    return torch.cat([augment(*chunk, **options, needed=_any) for chunk in chunks])


def _any(amounts: Tensor) -> bool:
    return bool(amounts.any())


def to_unit_range(crops: Tensor, dtype: torch.dtype) -> Tensor:
    images = crops.permute(0, 3, 1, 2).contiguous()
    return images.to(dtype, copy=True) if crops.is_floating_point() else images.to(dtype).div_(255)


def normalise(images: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    # Plain numbers are used, because a tensor of constants would be uploaded on each step.
    return torch.stack([(images[:, c] - mean[c]) / std[c] for c in range(len(mean))], dim=1)


def blur_radius(config: AugmentConfig, size: int) -> int:
    return min(math.ceil(3 * config.max_blur_sigma), size - 1)


def _grey(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    return torch.mul(red, 0.2989).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def _blend(images: Tensor, weights: Tensor, needed: Needed) -> Tensor:
    for slot in weights.split(3, dim=1):
        of_pixel, of_grey, of_mean = slot.unbind(1)
        if needed(of_pixel - 1):  # Where `of_pixel` is 1, the other two weights are 0.
            grey = _grey(images)
            offset = of_grey * grey + of_mean * grey.mean((2, 3), keepdim=True)
            images = images.mul_(of_pixel).add_(offset).clamp_(0, 1)
    return images


def _shift_hue(images: Tensor, turns: Tensor) -> Tensor:
    """Turn the hue, keeping HSV's saturation and value."""
    red, green, blue = images.split(1, dim=1)
    value = red.maximum(green).maximum(blue)
    chroma = value - red.minimum(green).minimum(blue)
    green_or_blue = torch.where(green == value, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(red == value, green - blue, green_or_blue) / chroma.clamp_min(1e-12)
    shifted = []
    # Red, green and blue peak at 0, 2 and 4 sixths of the circle, and fade between 1 and 2 away.
    for peak in (0, 2, 4):
        away = sixths + (6 * turns - peak)
        away = (away - 6 * torch.round(away / 6)).abs_()
        shifted.append(value - chroma * (away - 1).clamp_(0, 1))
    return torch.cat(shifted, dim=1)


def _blur(images: Tensor, sigma: Tensor, radius: int) -> Tensor:
    taps = torch.arange(-radius, radius + 1, dtype=sigma.dtype, device=sigma.device)
    # As sigma goes to 0, a kernel becomes the identity.
    kernels = torch.softmax(-0.5 * (taps / sigma[:, None].clamp_min(1e-3)) ** 2, dim=1)
    kernels = kernels[:, None].expand(-1, images.shape[1], -1).flatten(0, 1)
    planes = functional.pad(images, [radius] * 4, mode="reflect").flatten(0, 1)[None]
    planes = functional.conv2d(planes, kernels[:, None, None, :], groups=len(kernels))
    planes = functional.conv2d(planes, kernels[:, None, :, None], groups=len(kernels))
    return planes.reshape(images.shape)
