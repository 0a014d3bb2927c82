"""What saves time or memory without changing the result."""

import copy
import itertools

import numpy as np
import on_ranks
import pytest
import timm
import torch
from reference import largest_error, outcome
from tiny import assert_same_losses
from torch.utils.flop_counter import FlopCounterMode

from simclr.config.schema import IMAGENET_MEAN, IMAGENET_STD, AugmentConfig
from simclr.data import augment_parameters
from simclr.data.augment import augment, augment_sparingly
from simclr.distributed.backends import cpu, onednn
from simclr.errors import SettingsError
from simclr.model.encoder import Encoder

SMALL = {"img_size": 24, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2}
VIT = "vit_tiny_patch16_224"


def small(name=VIT, **arguments):
    torch.manual_seed(0)
    model = timm.create_model(name, **{"num_classes": 0} | SMALL | arguments).double()
    for parameter in model.parameters():  # timm's start has zero biases and near-even attention
        parameter.data += 0.3 * torch.randn_like(parameter)
    return model


def run(model, forward, views=5):
    """The output with all gradients, and the arithmetic that they took."""
    torch.manual_seed(1)
    model.zero_grad()
    images = torch.randn(views, 3, 24, 24).to(next(model.parameters()))
    with FlopCounterMode(display=False) as counter:
        output = forward(images)
        output.backward(torch.randn(output.shape).to(output))
    return outcome(model, output), counter.get_total_flops()


@pytest.mark.parametrize(
    ("name", "arguments", "saves"),
    [
        (VIT, {}, True),
        (VIT, {"depth": 1, "qkv_bias": False}, True),
        (VIT, {"num_classes": 3, "drop_path_rate": 0.5}, True),
        ("vit_small_patch14_reg4_dinov2", {}, True),  # registers and LayerScale
        ("vit_base_patch16_clip_224", {}, True),  # a norm before the blocks
        ("deit3_small_patch16_224", {}, True),
        (VIT, {"global_pool": "avg"}, False),
        (VIT, {"qk_norm": True}, False),
        (VIT, {"scale_attn_norm": True}, False),
        (VIT, {"attn_drop_rate": 0.2}, False),
        ("vit_base_patch16_siglip_224", {}, False),
        ("vit_base_patch16_rpn_224", {"class_token": True, "global_pool": "token"}, False),
        ("deit_tiny_distilled_patch16_224", {}, False),
        ("eva02_tiny_patch14_224", {}, False),
    ],
)
def test_the_encoder_gives_timms_output_and_gradients(name, arguments, saves):
    model = small(name, **arguments)
    (ours, our_flops), (timms, timms_flops) = run(model, Encoder(model)), run(model, model)
    assert largest_error(ours, timms) < 1e-11
    assert our_flops < 0.8 * timms_flops if saves else our_flops == timms_flops


@pytest.mark.parametrize("arguments", [{}, {"reg_tokens": 2}, {"global_pool": "avg"}])
def test_dropped_patches_are_those_that_timm_would_drop(arguments):
    model = small(**arguments)
    patches = torch.rand(5, 9).argsort()[:, :4]
    ours, _ = run(model, lambda images: Encoder(model)(images, patches))
    prefix = torch.arange(model.num_prefix_tokens).expand(5, -1)
    kept = torch.cat([prefix, patches + model.num_prefix_tokens], dim=1)
    model.patch_drop.register_forward_hook(lambda _, __, x: x[torch.arange(5)[:, None], kept])
    assert largest_error(ours, run(model, model)[0]) < 1e-11


@pytest.fixture
def with_onednn(monkeypatch):
    if not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(onednn, "mkl_is_slow", lambda: True)


def test_the_cpus_kernels_give_the_same_gradients(with_onednn):
    exact = small(qkv_bias=False)
    tuned = copy.deepcopy(exact).float()
    cpu.tune_for_cpu(tuned)
    assert "Product" in repr(
        tuned.blocks[0].mlp.fc1(torch.ones(256, 16)).grad_fn.next_functions[0][0]
    )
    assert tuned.state_dict().keys() == exact.state_dict().keys()
    expected, _ = run(exact, exact, views=70)
    torch.testing.assert_close(
        run(tuned, tuned, views=70)[0], expected, rtol=1e-4, atol=1e-4, check_dtype=False
    )


@pytest.mark.parametrize("shape", [(70, 90, 20), (90, 70, 100), (2, 70, 90, 20)])
def test_the_cpus_product_takes_any_layout(with_onednn, shape):
    *stack, rows, inner, columns = shape
    left, right = torch.randn(*stack, rows, inner), torch.randn(*stack, inner, columns)
    for pair in itertools.product(*((each, each.mT.contiguous().mT) for each in (left, right))):
        torch.testing.assert_close(onednn.matmul(*pair), left @ right, rtol=0, atol=1e-4)


@pytest.mark.parametrize("size", [8, 192])  # all views at once, and each alone
def test_a_cpu_skips_only_the_stages_that_change_nothing(size):
    config, generator = AugmentConfig(), np.random.default_rng(0)
    draws = augment_parameters.draw(
        config, generator.random((16, augment_parameters.AUGMENT_UNIFORMS))
    )
    crops = torch.from_numpy(generator.integers(0, 256, (16, size, size, 3), np.uint8))
    packed = torch.from_numpy(augment_parameters.pack(draws))
    sparing = augment_sparingly(crops, packed, config=config, mean=IMAGENET_MEAN, std=IMAGENET_STD)
    torch.testing.assert_close(sparing, augment(crops, packed, config), rtol=0, atol=1e-12)


def test_activation_checkpointing_runs_blocks_again_for_the_same_run(train, unbroken):
    model = small(depth=3, drop_path_rate=0.5)
    plain, plain_flops = run(model, Encoder(model))
    model.set_grad_checkpointing()
    again, flops = run(model, Encoder(model))
    assert largest_error(again, plain) == 0 and flops > plain_flops
    assert_same_losses(train("run", "train.activation_checkpointing=true"), unbroken)
    with pytest.raises(SettingsError, match="needs timm's VisionTransformer"):
        train("other", "train.activation_checkpointing=true", *on_ranks.RESNET)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        (VIT, {}),
        (VIT, {"global_pool": "avg", "class_token": False}),
        (VIT, {"pos_embed": "none"}),
        (VIT, {"reg_tokens": 2, "dynamic_img_size": True}),
        ("vit_small_patch14_reg4_dinov2", {}),  # Its prefix tokens have no positions.
        ("vit_base_patch16_clip_224", {}),
    ],
)
def test_small_views_get_the_features_that_timm_gives_at_their_size(name, arguments):
    model = small(name, **arguments)
    timms = small(name, **arguments | {"dynamic_img_size": True})
    large_views, small_views = (
        torch.randn(2, 3, 24, 24).double(),
        torch.randn(5, 3, 16, 16).double(),
    )
    ours = Encoder(model, smaller_sizes=[16])(large_views, None, small_views)
    expected = torch.cat([timms(large_views), timms(small_views)])
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-5)  # timm resamples in fp32.
