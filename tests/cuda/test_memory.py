"""`train.micro_batch_size=auto` against the peak of torch's allocator, with models of full size."""

import numpy as np
import pytest
import timm
import torch
from gpus import REAL_GPUS, needs_the_stand_in, watch

FAST = "recipe=imagenet_vit_b16_fast"
CASES = {
    "default": "data.root=images.npy",
    "several passes": f"{FAST} train.batch_size=2048",
    "checkpointed": f"{FAST} train.batch_size=768 train.activation_checkpointing=true",
    "multi-crop": "data.root=images.npy views.small=6",
    "fp32": "recipe=cifar10 train.precision=fp32 train.batch_size=768",
}
ADAPT = "model.init=start.pth model.name=vit_small_patch14_dinov2 train.batch_size=6000"


@pytest.fixture(scope="module")
def on_one(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peaks")
    np.save(folder / "images.npy", np.zeros((384, 16, 16, 3), np.uint8))
    start = timm.create_model("vit_small_patch14_dinov2", img_size=224)
    torch.save(start.state_dict(), folder / "start.pth")
    return watch("peaks", 1, "h100", folder, cases=CASES | {"adapt": ADAPT})[0]


def assert_close_above(shapes):
    assert list(shapes)[-1] == "None"  # whole images
    for shape in shapes.values():
        assert shape["peak"] <= shape["plan"] <= 1.15 * shape["peak"], shapes


@pytest.mark.parametrize("case", CASES)
def test_each_shapes_plan_is_at_most_15_percent_above_its_peak(on_one, case):
    assert len(on_one[case]) == 3
    assert_close_above(on_one[case])


def test_the_plan_holds_with_frozen_blocks_whose_output_waits_for_a_second_pass(on_one):
    assert_close_above(on_one["adapt"])
    assert on_one["adapt"]["None"]["micro-batch"] < 6000


def test_fewer_patches_get_larger_micro_batches(on_one):
    sizes = [shape["micro-batch"] for shape in on_one["several passes"].values()]
    assert sizes[0] > sizes[2] and (REAL_GPUS or sizes == [683, 512, 512])


@needs_the_stand_in
def test_an_h100_takes_its_eighth_of_vit_bs_batch_in_one_pass(tmp_path):
    cases = {"published": "recipe=imagenet_vit_b16 train.batch_size=1024"}
    shapes = watch("peaks", 2, "h100", tmp_path, cases=cases)[0]["published"]
    assert shapes["None"]["micro-batch"] == 4096 // 8
    assert_close_above(shapes)
