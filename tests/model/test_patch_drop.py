"""The options that change the maths. test_same_run.py holds them to the promises."""

import on_ranks
import pytest
import timm
import torch
from reference import first_batch, tiny_config
from tiny import FAST, last_checkpoint

import simclr
from simclr.errors import SettingsError
from simclr.model.encoder import Encoder

SMALL = ["model.depth=1", "model.width=24", "model.image_size=32"]
BRIEF = ["projector.hidden_dim=8", "train.batch_size=12", "eval.every=0", "log.report=false"]


def test_each_view_has_its_own_order_of_patches_in_any_batch(pictures):
    config = tiny_config(pictures, *FAST)
    orders = first_batch(config, range(12)).patches
    assert torch.equal(orders.sort().values, torch.arange(9).expand(24, -1))
    assert len(orders.unique(dim=0)) == 24
    assert torch.equal(first_batch(config, range(5, 8)).patches, orders[10:16])


def test_a_fast_run_ends_with_all_patches_and_a_backbone_for_plain_timm(train, monkeypatch):
    kept, forward = [], Encoder.forward

    def watched(encoder, images, patches=None):
        if torch.is_grad_enabled() and len(images) > 2:  # not what plans the memory
            kept.append(9 if patches is None else patches.shape[1])
        return forward(encoder, images, patches)

    monkeypatch.setattr(Encoder, "forward", watched)
    run = train("run", *FAST, "train.steps=16")
    assert kept == [5] * 8 + [7] * 6 + [9] * 2
    plain = timm.create_model(f"local-dir:{run}/backbone", pretrained=True)
    assert torch.equal(plain.pos_embed, last_checkpoint(run)["model"]["backbone.pos_embed"].float())


@pytest.mark.parametrize(
    ("model", "dropped"),
    [
        (on_ranks.RESNET, 0),
        (["model.name=cait_xxs24_224", *SMALL], 0),
        (["model.name=vit_small_patch16_dinov3", *SMALL], 0),
        (["model.name=vit_base_patch16_siglip_224", *SMALL], 0.5),
    ],
)
def test_other_backbones_train_with_the_default_recipe(pictures, model, dropped, capsys):
    run = simclr.train(*model, *BRIEF, f"data.root={pictures}", "train.steps=2")
    assert last_checkpoint(run)["settings"]["model.patch_drop"] == dropped
    assert ("trains on all patches" in capsys.readouterr().out) == (not dropped)


def test_typing_what_a_backbone_cannot_do_is_refused(train):
    with pytest.raises(SettingsError, match="No patches can be dropped"):
        train("run", *on_ranks.RESNET, "model.patch_drop=0.5")


def test_a_branch_into_a_faster_recipe_keeps_its_optimizer(pictures):
    common = [f"data.root={pictures}", *SMALL, *BRIEF]
    first = simclr.train(*common, "recipe=imagenet_vit_s16", "train.steps=1")
    branch = simclr.train(*common, "recipe=folder", "train.steps=2", f"resume={first}")
    settings = last_checkpoint(branch)["settings"]
    assert (settings["optim.name"], settings["optim.lr"]) == ("adamw", 3.2e-3)
    assert settings["model.patch_drop"] == 0.5
