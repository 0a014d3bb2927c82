"""Each augmentation against torchvision's, and the rates at which they are drawn."""

import itertools

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as vision

from simclr.config.schema import IMAGENET_MEAN, IMAGENET_STD, AugmentConfig, DataConfig
from simclr.data import augment_parameters
from simclr.data.augment import augment, blur_radius
from simclr.data.images.decode import opened
from simclr.data.order import Stream, view_uniforms
from simclr.data.views import CROP_UNIFORMS, cut_views, random_box

JITTERS = [
    vision.adjust_brightness,
    vision.adjust_contrast,
    vision.adjust_saturation,
    vision.adjust_hue,
]
OFF = {"flip_p": 0, "jitter_p": 0, "grey_p": 0, "blur_p": 0}
NO_JITTER = OFF | {"jitter_p": 1, "brightness": 0, "contrast": 0, "saturation": 0, "hue": 0}


def uniforms(stream, images, count):
    return view_uniforms(0, stream, 0, np.arange(images), 2, count).reshape(-1, count)


def drawn(config, images):
    return augment_parameters.draw(
        config, uniforms(Stream.AUGMENT, images, augment_parameters.AUGMENT_UNIFORMS)
    )


def with_torchvision(crop, choices, view, config):
    image = crop.permute(2, 0, 1) / 255
    if choices.flip[view]:
        image = vision.horizontal_flip(image)
    for jitter in choices.order[view]:
        image = JITTERS[jitter](image, float(choices.factors[view, jitter]))
    if choices.grey[view]:
        image = vision.rgb_to_grayscale(image, 3)
    if sigma := float(choices.sigma[view]):
        image = vision.gaussian_blur(image, 2 * blur_radius(config, len(crop)) + 1, sigma)
    return vision.normalize(image, IMAGENET_MEAN, IMAGENET_STD)


@pytest.mark.parametrize(
    "settings",
    [
        OFF,
        OFF | {"flip_p": 0.5},
        NO_JITTER | {"brightness": 0.8},
        NO_JITTER | {"contrast": 0.8},
        NO_JITTER | {"saturation": 1.5},
        NO_JITTER | {"hue": 0.5},
        OFF | {"grey_p": 0.5},
        OFF | {"blur_p": 0.5},
        {"hue": 0},
        {},
    ],
    ids=str,
)
def test_matches_torchvision_to_1e_4_after_normalisation(settings):
    config = AugmentConfig(**settings)
    generator = torch.Generator().manual_seed(0)
    crops = torch.randint(256, (200, 12, 12, 3), generator=generator, dtype=torch.uint8)
    crops[:, 0, :3] = torch.tensor([[0, 0, 0], [255, 255, 255], [90, 90, 30]])  # hue's ties
    choices = drawn(config, 100)
    ours = augment(crops, torch.from_numpy(augment_parameters.pack(choices)).float(), config)
    theirs = [with_torchvision(crop, choices, view, config) for view, crop in enumerate(crops)]
    torch.testing.assert_close(ours, torch.stack(theirs), rtol=0, atol=1e-4)


def test_rates_and_ranges_match_the_config():
    config = AugmentConfig(flip_p=0.4, jitter_p=0.7, grey_p=0.15, blur_p=0.55, contrast=0.3)
    choices = drawn(config, 50_000)
    jittered, blurred = choices.factors[:, 0] != 1, choices.sigma > 0
    happened = np.stack([choices.flip, jittered, choices.grey, blurred])
    np.testing.assert_allclose(happened.mean(1), [0.4, 0.7, 0.15, 0.55], atol=0.006)  # 4 sigma
    quantiles = np.quantile(choices.factors[jittered], [0, 0.5, 1], axis=0)
    expected = [[0.6, 0.7, 0.6, -0.1], [1, 1, 1, 0], [1.4, 1.3, 1.4, 0.1]]
    np.testing.assert_allclose(quantiles, expected, atol=0.006)
    sigmas = np.quantile(choices.sigma[blurred], [0, 0.5, 1])
    np.testing.assert_allclose(sigmas, [0.1, 1.05, 2], atol=0.02)
    orders, counts = np.unique(choices.order, axis=0, return_counts=True)
    assert list(map(tuple, orders)) == list(itertools.permutations(range(4)))
    np.testing.assert_allclose(counts / counts.sum(), 1 / 24, atol=0.003)
    # No choice tells anything about another, in the same view or in its partner.
    both_views = np.concatenate([happened[:, 0::2], happened[:, 1::2]])
    np.testing.assert_allclose(np.corrcoef(both_views), np.eye(8), atol=0.02)


@pytest.mark.parametrize(("width", "height"), [(200, 150), (40, 400)])
def test_boxes_are_distributed_as_torchvisions(width, height):
    rows = uniforms(Stream.CROP, 3000, CROP_UNIFORMS).tolist()
    ours = np.array([random_box(width, height, (0.08, 1), row) for row in rows])
    torch.manual_seed(0)
    blank, draw = torch.empty(3, height, width), v2.RandomResizedCrop.get_params
    theirs = np.array([draw(blank, (0.08, 1), (3 / 4, 4 / 3)) for _ in rows])[:, [1, 0, 3, 2]]
    grid = np.arange(401)[:, None, None]
    gap = np.abs((ours <= grid).mean(1) - (theirs <= grid).mean(1)).max()
    assert gap < 0.04  # Kolmogorov-Smirnov at p = 0.0001


@pytest.mark.parametrize(("name", "mean_error"), [("a.png", 0), ("a.jpg", 3)])
@pytest.mark.parametrize("orientation", [1, 6])
def test_crops_match_torchvisions(name, mean_error, orientation):
    """Exactly, but for a large JPEG, which is decoded at a lower scale: 3 levels of 255."""
    coarse = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(coarse).resize((640, 480), Image.Resampling.BICUBIC).save(name, exif=exif)
    with Image.open(name) as image:
        upright = vision.pil_to_tensor(image.rotate(-90 * (orientation == 6), expand=True))
    rows, ours = uniforms(Stream.CROP, 3, CROP_UNIFORMS), torch.empty(6, 48, 48, 3).byte()
    with opened(name, DataConfig()) as picture:
        cut_views(picture, [(0.3, 1)] * len(rows), rows.tolist(), ours)
    for row, crop in zip(rows, ours, strict=True):
        box = random_box(upright.shape[2], upright.shape[1], (0.3, 1), row)
        theirs = vision.resized_crop(upright, box.top, box.left, box.height, box.width, [48, 48])
        assert (crop.permute(2, 0, 1).float() - theirs).abs().mean() <= mean_error
