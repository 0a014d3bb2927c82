"""More than two views of an image, and small ones. test_same_run.py has them on several ranks."""

import math
from unittest.mock import patch

import numpy as np
import on_ranks
import pytest
import torch
from reference import first_batch, flops_per_image, task_of, tiny_config
from tiny import ADAPT, MULTI_CROP, assert_same_losses, series

import simclr
from simclr.data.images.picture import PillowPicture
from simclr.data.views import CROP_UNIFORMS, random_box
from simclr.errors import SettingsError


def test_more_views_leave_the_first_two_as_they_were_and_need_one_decode(pictures):
    common = ["model.image_size=24", "augment.upright=false", "model.patch_drop=0.5"]
    two = first_batch(tiny_config(pictures, *common), range(12))
    with patch.object(
        PillowPicture, "decode", autospec=True, side_effect=PillowPicture.decode
    ) as decode:
        five = first_batch(tiny_config(pictures, *common, *MULTI_CROP), range(12))
    assert decode.call_count == 12
    for name in ("crops", "augmentations", "patches"):
        first_two = getattr(five, name).unflatten(0, (12, 3))[:, :2].flatten(0, 1)
        assert torch.equal(first_two, getattr(two, name))
    assert five.small_crops.shape == (24, 16, 16, 3)
    assert len(five.small_crops.unique(dim=0)) == 24


def test_small_views_show_a_small_share_of_the_image(pictures):
    views = task_of(tiny_config(pictures, *MULTI_CROP)).views
    areas = views.areas(0.25)
    assert areas == [(0.25, 1)] * 3 + [(0.1, 0.4)] * 2
    rows = np.random.default_rng(0).random((500, CROP_UNIFORMS))
    boxes = [random_box(1000, 1000, areas[-1], row) for row in rows]
    shares = [box.width * box.height / 1e6 for box in boxes]
    assert (min(shares), max(shares)) == pytest.approx((0.1, 0.4), abs=0.005)


@pytest.mark.parametrize(("size", "patch_size", "small"), [(224, 16, 96), (32, 4, 12), (16, 8, 8)])
def test_small_views_are_whole_patches_by_default(pictures, size, patch_size, small):
    typed = [f"model.image_size={size}", f"model.patch_size={patch_size}", "views.small=1"]
    assert task_of(tiny_config(pictures, *typed)).views.small.size == small


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        (["views.small_size=12"], "Use views.small_size=8 or views.small_size=16"),
        (["views.small_size=24"], "Use views.small_size=8 or views.small_size=16"),
        (["views.large_size=32"], "Use views.large_size=16 or views.large_size=24"),
        (["model.image_size=8"], "Use views.small=0"),
        (on_ranks.RESNET, "needs timm's plain VisionTransformer"),
    ],
)
def test_impossible_small_views_are_refused_with_a_cure(train, typed, said):
    with pytest.raises(SettingsError, match=said):
        train("run", *MULTI_CROP, *typed)


def test_a_model_trains_on_views_below_its_own_size_and_keeps_that(pictures, train):
    typed = ["model.image_size=32", "views.large_size=24", "model.patch_drop=0.5"]
    ours = first_batch(tiny_config(pictures, *typed), range(12))
    of_that_size = first_batch(tiny_config(pictures, *typed, "model.image_size=24"), range(12))
    assert torch.equal(ours.crops, of_that_size.crops) and ours.crops.shape[1] == 24
    assert torch.equal(ours.patches, of_that_size.patches)
    run = train("whole", *typed)
    assert_same_losses(train("in-pieces", *typed, "train.micro_batch_size=5"), run)
    assert simclr.load(run).model.patch_embed.img_size == (32, 32)


def test_flops_count_each_view_at_its_size(pictures):
    def flops(*typed):
        return flops_per_image(task_of(tiny_config(pictures, *typed)))

    three_large = 3 * flops("model.image_size=24") // 2
    two_small = flops("model.image_size=16")
    resampling = 2 * 3 * (2 * 5 * 10 * 16)  # Two views, and three products of 5 x 10 by 10 x 16.
    assert flops(*MULTI_CROP) == three_large + two_small + resampling


def test_frozen_blocks_serve_both_sizes_in_any_micro_batch(train, unbroken):
    typed = [*ADAPT, *MULTI_CROP, f"model.init={unbroken}"]
    whole = train("whole", *typed)
    assert_same_losses(train("pieces", *typed, "train.micro_batch_size=5"), whole)
    assert series(whole, "chance_loss")[1] == pytest.approx(math.log(1 + 5 * 11))
    assert "views      3 of 24 px and 2 of 16 px" in (whole / "train.log").read_text()
