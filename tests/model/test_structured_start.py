"""The start that is not plain noise. test_same_run.py holds it to the promises."""

import json
import shutil

import on_ranks
import pytest
import timm
import torch
from tiny import STRUCTURED, last_checkpoint, series
from torch.nn import functional

import simclr
from simclr.cli import main
from simclr.errors import SettingsError
from simclr.model.structured_start import structure


def smooth_images():
    coarse = torch.randn(200, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    return 3 * functional.interpolate(coarse, 16, mode="bilinear") + 1


def structured(images, seed=0, **more):
    shape = {"img_size": 16, "patch_size": 2, "embed_dim": 64, "depth": 1, "num_heads": 2}
    vit = timm.create_model("vit_tiny_patch16_224", num_classes=0, **shape | more)
    structure(vit, images, seed)
    return vit.requires_grad_(False)


def test_tokens_are_centred_and_far_whiter_than_the_patches():
    def spread(rows):
        variances = torch.linalg.eigvalsh(rows.T.cov()).flip(0)
        return variances[0] / variances[8]

    # As in photos, most directions of a patch hold next to nothing.
    coarse = torch.randn(200, 3, 3, 3, generator=torch.Generator().manual_seed(0))
    images = 3 * functional.interpolate(coarse, 16, mode="bicubic") + 1
    tokens = structured(images, patch_size=4).patch_embed(images).flatten(0, 1)
    assert tokens.mean(0).abs().max() < 1e-4
    assert tokens.var(0).mean() == pytest.approx(1, abs=1e-3)
    assert spread(functional.unfold(images, 4, stride=4).mT.flatten(0, 1)) > 10
    assert spread(tokens) < 1.1


def test_whitening_keeps_a_faint_pattern_above_the_noise():
    images = torch.randn(200, 9, 16, 16, generator=torch.Generator().manual_seed(0))
    images[::2, 7] += 2 * (torch.arange(16) // 2 % 2 * 2 - 1)
    tokens = structured(images, in_chans=9).patch_embed(images).flatten(0, 1)
    variances = torch.linalg.eigvalsh(tokens.T.cov()).flip(0)
    assert variances[0] > 4 * variances[1]


def test_a_token_attends_to_itself_and_subtracts_what_it_finds():
    attention = structured(smooth_images()).blocks[0].attn
    tokens = torch.randn(1, 8, 64, generator=torch.Generator().manual_seed(0))
    assert functional.cosine_similarity(attention(tokens), tokens, dim=2).max() < -0.8


@pytest.mark.parametrize("more", [{}, {"no_embed_class": True}, {"embed_dim": 66}])
def test_a_position_is_most_like_its_neighbours(more):
    positions = structured(smooth_images(), **more).pos_embed[0, -64:]
    nearest = torch.cdist(positions, positions)[3 * 8 + 5].topk(5, largest=False).indices
    assert {divmod(int(each), 8) for each in nearest} == {(3, 5), (2, 5), (4, 5), (3, 4), (3, 6)}


def test_blank_images_give_finite_weights():
    vit = structured(torch.ones(2, 3, 16, 16))
    assert all(each.isfinite().all() for each in vit.parameters())


def test_the_run_is_judged_against_the_start_that_it_had(train):
    typed = [STRUCTURED, "eval.every=10"]
    began = last_checkpoint(train("run", *typed, "train.stop_at_step=0"))["model"]
    run = train("run", *typed)
    start = timm.create_model(f"local-dir:{run / 'start'}", pretrained=True)
    torch.testing.assert_close(start.pos_embed.double(), began["backbone.pos_embed"])
    assert start.pos_embed.std() > 0.3
    ranks = series(run, "start_effective_rank")
    assert ranks[20] == pytest.approx(series(run, "effective_rank")[0], rel=1e-6)

    assert main(["eval", "weights=run", "baseline=true", "out=knn.json"]) == 0
    with open("knn.json") as file:
        assert {"start", "untrained"} <= json.load(file).keys()
    shutil.rmtree(run / "start")
    assert main(["compare", "weights=run", "out=compared.json"]) == 0


def test_it_is_refused_where_it_has_no_place(train, unbroken):
    for other in (on_ranks.RESNET, [f"model.init={unbroken}"]):
        with pytest.raises(SettingsError, match="structured_start=true needs"):
            train("run", STRUCTURED, *other)


def test_a_recipe_does_not_overwrite_initial_weights_with_it(pictures, unbroken):
    typed = ["recipe=folder", f"data.root={pictures}", f"model.init={unbroken}", "eval.every=0"]
    began = last_checkpoint(simclr.train(*typed, "projector.hidden_dim=8", "train.stop_at_step=0"))
    name = "backbone.patch_embed.proj.weight"
    torch.testing.assert_close(
        began["model"][name], last_checkpoint(unbroken)["model"][name].float()
    )
    assert not began["settings"]["model.structured_start"]
