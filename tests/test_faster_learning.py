"""The options that change the maths. test_same_run.py holds them to the promises."""

import math
from pathlib import Path

import on_ranks
import pytest
import timm
import torch
import yaml
from reference import first_batch, tiny_config
from tiny import FAST, last_checkpoint, series, single_process

import simclr
from simclr.errors import SettingsError
from simclr.loss import global_nt_xent
from simclr.model.encoder import Encoder
from simclr.training.weights import find_weights


def test_the_decoupled_loss_follows_its_paper():
    rows = torch.randn(300, 5, dtype=torch.float64, requires_grad=True)
    scores = (torch.cosine_similarity(rows[:, None], rows[None], dim=2) / 0.2).exp()
    image, view = torch.arange(300) // 2, torch.arange(300)
    negatives = (scores * (image[:, None] != image)).sum(1)
    paper = -(scores[view, view ^ 1] / negatives).log().mean()
    ours = global_nt_xent(rows, 0.2, single_process(), decoupled=True).loss
    outcomes = [(loss, torch.autograd.grad(loss, rows)) for loss in (ours, paper)]
    torch.testing.assert_close(*outcomes, rtol=0, atol=1e-12)


def test_each_view_has_its_own_order_of_patches_in_any_batch(pictures):
    config = tiny_config(pictures, *FAST)
    orders = first_batch(config, range(12)).patches
    assert torch.equal(orders.sort().values, torch.arange(9).expand(24, -1))
    assert len(orders.unique(dim=0)) == 24
    assert torch.equal(first_batch(config, range(5, 8)).patches, orders[10:16])


def test_a_fast_run_ends_with_all_patches_and_a_backbone_for_plain_timm(train, monkeypatch):
    kept, forward = [], Encoder.forward

    def watched(encoder, images, patches=None):
        if torch.is_grad_enabled() and len(images) > 1:
            kept.append(9 if patches is None else patches.shape[1])
        return forward(encoder, images, patches)

    monkeypatch.setattr(Encoder, "forward", watched)
    start = last_checkpoint(train("run", *FAST, "train.steps=16", "train.stop_at_step=0"))["model"]
    run = train("run", *FAST, "train.steps=16")
    assert kept == [5] * 8 + [7] * 6 + [9] * 2
    assert series(run, "chance_loss")[1] == pytest.approx(math.log(22))

    table = timm.create_model(f"local-dir:{run}/backbone", pretrained=True).pos_embed
    assert torch.equal(table, start["backbone.pos_embed"].float())
    assert not table[0, 0].any() and len(table[0].unique(dim=0)) == 10
    # The baseline of `simclr eval` and of the report is where the run began.
    for name, value in find_weights("weights", str(run)).untrained().tensors.items():
        assert torch.equal(value, start[f"backbone.{name}"].float())


def test_initial_weights_keep_their_positions(pictures, unbroken):
    typed = [f"model.init={unbroken}", f"data.root={pictures}", "projector.hidden_dim=8"]
    run = simclr.train(*typed, "run_dir=run", "train.stop_at_step=0", "eval.every=0")
    ours, theirs = (
        last_checkpoint(each)["model"]["backbone.pos_embed"] for each in (run, unbroken)
    )
    assert torch.equal(ours, theirs.float())


def test_other_backbones_train_without_a_recipes_vit_settings(pictures, train):
    typed = [*on_ranks.RESNET, f"data.root={pictures}", "projector.hidden_dim=8", "run_dir=resnet"]
    simclr.train(*typed, "train.steps=2", "eval.every=0", "log.report=false")
    model = yaml.safe_load(Path("resnet/config.yaml").read_text())["model"]
    assert (model["patch_drop"], model["positions"]) == (0, "learned")
    for setting in ("model.patch_drop=0.5", "model.positions=sincos"):
        with pytest.raises(SettingsError, match=f"{setting} needs timm's VisionTransformer"):
            train("refused", *on_ranks.RESNET, setting)


def test_a_branch_into_a_faster_recipe_keeps_its_optimizer(pictures):
    common = [f"data.root={pictures}", "model.depth=1", "model.width=12", "model.image_size=32"]
    common += ["projector.hidden_dim=8", "train.batch_size=12", "eval.every=0", "log.report=false"]
    first = simclr.train(*common, "recipe=imagenet_vit_s16", "train.steps=1")
    branch = simclr.train(*common, "recipe=folder", "train.steps=2", f"resume={first}")
    settings = last_checkpoint(branch)["settings"]
    assert (settings["optim.name"], settings["model.positions"]) == ("adamw", "learned")
    assert settings["loss.decoupled"]
