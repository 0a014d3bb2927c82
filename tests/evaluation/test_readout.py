"""The readout: its closed form, where it is stored, and who uses it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from tiny import ADAPT, SETTINGS, last_checkpoint, metrics, overrides, readout_of

import simclr
from simclr.cli import main
from simclr.evaluation.closed_form import Sums
from simclr.model.readout import Pooling, blocks_to_read, last_class_token
from simclr.plan.image_size_and_depth import Scores
from simclr.training.step import Learner

WITHOUT_LENGTH = [each for each in SETTINGS if not each.startswith("train.steps")]


def solved(pairs, chunk, own=None):
    sums = Sums()
    for some in pairs.split(chunk):
        sums.add(some)
    return sums.solve(own)


@pytest.fixture
def pairs():
    """Two views share four directions. Twelve others are far stronger, and differ between them."""
    generator = torch.Generator().manual_seed(0)
    shared = torch.randn(6000, 1, 4, generator=generator).expand(-1, 2, -1)
    apart = 5 * torch.randn(6000, 2, 12, generator=generator)
    mixing = torch.linalg.qr(torch.randn(16, 16, generator=generator)).Q
    return 3 + torch.cat([shared, apart], dim=2) @ mixing


def test_the_closed_form_brings_two_views_together(pairs):
    def likeness(features):
        return torch.cosine_similarity(*(features - features.mean((0, 1))).unbind(1)).mean()

    readout = solved(pairs, 600)
    features = (pairs - readout["mean"]) @ readout["weight"].T
    assert likeness(pairs) < 0.1 < 0.3 < likeness(features)
    assert features.mean((0, 1)).abs().max() < 1e-3


def test_the_sums_give_one_readout_in_any_order_and_chunks(pairs):
    torch.testing.assert_close(solved(pairs.flip(0), 7), solved(pairs, 600))


@pytest.mark.parametrize(("offset", "share"), [(0, 2 / 3), (100, 0)])
def test_own_features_count_as_far_as_they_tell_images_apart(pairs, offset, share):
    """A download gives nearly one vector for all images of a kind that it does not know."""
    pairs = pairs - 3 + offset

    def power(readout):
        return ((pairs - readout["mean"]) @ readout["weight"].T).square().sum()

    fitted = solved(pairs, 600)
    joined = solved(pairs, 600, own=slice(4, 8))
    assert len(joined["weight"]) == len(fitted["weight"]) + 4
    assert 1 - power(fitted) / power(joined) == pytest.approx(share, abs=0.01)


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "resnet10t"])
def test_the_own_features_are_those_that_timm_gives(name):
    model = timm.create_model(name, num_classes=0).eval()
    image = torch.randn(1, 3, 224, 224)
    pooled = Pooling(model, blocks_to_read(model))(image)
    torch.testing.assert_close(pooled[:, last_class_token(model)], model(image))


def test_blank_images_have_a_finite_readout_and_broken_features_have_none(pairs):
    for blank in (torch.ones(9, 2, 5), torch.zeros(9, 2, 5)):
        assert all(each.isfinite().all() for each in solved(blank, 4, slice(None)).values())
    pairs[3, 0, 0] = torch.inf
    assert solved(pairs, 50) is None


@pytest.mark.parametrize(
    ("name", "arguments", "blocks"),
    [
        ("vit_tiny_patch16_224", {}, [2, 5, 8, 11]),
        ("vit_tiny_patch16_224", {"depth": 2}, [0, 1]),
        ("vit_small_patch16_dinov3", {"depth": 8}, [1, 3, 5, 7]),
        ("vit_tiny_patch16_224", {"global_pool": "map", "class_token": False}, []),
        ("resnet18", {}, []),
    ],
)
def test_which_blocks_are_read(name, arguments, blocks):
    with torch.device("meta"):
        assert blocks_to_read(timm.create_model(name, **arguments)) == blocks


def test_labels_have_no_say_in_it(pictures, unbroken, train):
    unlabelled = train("unlabelled", f"data.root={pictures}/train", "data.folders=nothing")
    torch.testing.assert_close(readout_of(unlabelled), readout_of(unbroken), rtol=0, atol=0)


def test_every_way_to_the_features_takes_the_readout_unless_told_otherwise(pictures, unbroken):
    root = pictures / "val"

    def embedded(weights, *more):
        assert main(["embed", f"weights={weights}", f"data.root={root}", "out=e.npz", *more]) == 0
        return dict(np.load("e.npz"))

    found = embedded(unbroken, "patches=true")
    paths = [root / name for name in found["paths"]]
    backbone = simclr.load(unbroken)
    batch = torch.stack(list(map(backbone.transform, paths)))
    model = timm.create_model(f"local-dir:{unbroken}/backbone", pretrained=True).eval()
    readout = safetensors.torch.load_file(unbroken / "backbone/readout.safetensors")
    with torch.no_grad():
        tokens = model.patch_embed(batch)
        tokens = torch.cat([model.cls_token.expand(12, -1, -1), tokens], 1) + model.pos_embed
        parts = []
        for block in model.blocks:
            tokens = block(tokens)
            parts += [model.norm(tokens)[:, 0], model.norm(tokens)[:, 1:].mean(1)]
        by_hand = (torch.cat(parts, 1) - readout["mean"]) @ readout["weight"].T
        plain = model(batch)
    assert main(["export", f"weights={unbroken}", "out=exported", "onnx=false"]) == 0
    for features in (
        found["embeddings"],
        backbone.embed(paths),
        embedded("exported")["embeddings"],
    ):
        np.testing.assert_allclose(features, by_hand, atol=1e-4)
    timms = embedded(unbroken, "features=backbone", "patches=true")
    for features in (timms["embeddings"], backbone.embed(paths, features="backbone")):
        np.testing.assert_allclose(features, plain, atol=1e-5)
    assert np.array_equal(timms["patches"], found["patches"])


def test_a_readout_that_is_asked_for_or_lost_is_never_silently_absent(train, unbroken, capsys):
    unfinished = train("unfinished", "train.stop_at_step=1")
    assert main(["embed", f"weights={unfinished}", "features=readout"]) == 2
    assert "train.steps=0" in capsys.readouterr().err
    shutil.copytree(unbroken, "run")
    Path("run/backbone/readout.safetensors").unlink()
    with pytest.raises(simclr.Error, match=r"readout\.safetensors"):
        simclr.load("run/backbone")
    torch.testing.assert_close(readout_of(train("run")), readout_of(unbroken), rtol=0, atol=0)


def test_no_steps_give_the_first_blocks_of_a_download_a_readout(unbroken, train):
    typed = [f"model.init={unbroken}", "train.steps=0", "model.depth=1", "eval.every=auto"]
    run = train("run", *typed, "log.report=true", "train.readout_keeps_own=true")
    source, kept = (simclr.load(each).model.state_dict() for each in (unbroken, run))
    assert kept.keys() == {name for name in source if not name.startswith("blocks.1.")}
    assert all(torch.equal(kept[name], source[name]) for name in kept)
    assert readout_of(run)["blocks"].tolist() == [0]
    assert readout_of(run)["weight"].shape == (32 + 16, 32)
    (score,) = metrics(run)
    assert score["knn_top1"] == simclr.evaluate(f"weights={run}", "train.precision=fp64")["top1"]
    log = (run / "train.log").read_text()
    assert "With its readout, at 16 px" in log and "with the readout: kNN" in log
    assert "its start" not in log and "micro-batch" not in log
    with pytest.raises(simclr.Error, match="exceeds the 2 blocks"):
        train("deeper", f"model.init={unbroken}", "model.depth=3")
    with pytest.raises(simclr.Error, match="fits a readout to pretrained weights"):
        train("random", "train.steps=0")


def test_a_run_whose_gradients_did_not_pay_delivers_its_start(arrays, monkeypatch):
    source = simclr.train(*overrides(arrays, "source", "train.steps=1"))
    step = Learner.step

    def wrecking(learner, batch, done, lr):
        learner.task.backbone.patch_embed.proj.weight.data[:, :, 1:] = 0
        return step(learner, batch, done, lr)

    monkeypatch.setattr(Learner, "step", wrecking)
    typed = [*WITHOUT_LENGTH, *ADAPT, f"model.init={source}", f"data.root={arrays}"]
    typed += ["eval.every=100", "train.batch_size=300", "log.report=true"]
    simclr.train(*typed, "run_dir=run", "train.stop_at_step=1")
    run = simclr.train("run_dir=run", "device=cpu")
    stated = simclr.train(*typed, "run_dir=stated", "train.epochs=6")

    def is_wrecked(weights):
        return not simclr.load(weights).model.patch_embed.proj.weight[:, :, 1:].any()

    (checkpoint,) = run.glob("checkpoints/step-*12.pt")
    assert not any(map(is_wrecked, [run, run / "backbone", stated / "start"]))
    assert all(map(is_wrecked, [checkpoint, stated, stated / "backbone"]))
    torch.testing.assert_close(readout_of(run), readout_of(stated, "start"), rtol=0, atol=0)
    for text in ((run / "train.log").read_text(), (run / "report.html").read_text()):
        assert "The training did not pay." in text and "delivers its start" in text
    assert "use weights=stated/start" in (stated / "train.log").read_text()

    score = metrics(run)[-1]
    assert main(["compare", "weights=run", "seed=3", "train.precision=fp64", "out=c.json"]) == 0
    rows = {row["name"]: row["top1"] for row in json.loads(Path("c.json").read_text())["rows"]}
    assert rows["run"] == score["start_knn_top1"] > score["knn_top1"] == rows[str(checkpoint)]
    assert rows[str(source)] == score["download_knn_top1"]
    shutil.rmtree(run / "backbone")
    assert not is_wrecked(simclr.train("run_dir=run", "device=cpu") / "backbone")
    assert last_checkpoint(run)["step"] == 12


@pytest.fixture(scope="module")
def download(pictures, tmp_path_factory):
    """Three blocks, for a central crop of 160 px."""
    shape = ["model.depth=3", "model.image_size=160", "model.patch_size=16", "train.steps=1"]
    shape.append("eval.crop_fraction=0.8")
    folder = tmp_path_factory.mktemp("download")
    return simclr.train(*overrides(pictures, folder, *shape, "train.readout_images=8"))


@pytest.mark.parametrize(
    ("scores", "stated", "expected"),
    [
        # In turn: the uncut and the cut backbone, then both sizes with readouts, and the download.
        ([0.6, 0.6, 0.8, 0.7, 0.7], [], (160, 80, 2)),
        ([0.6, 0.6, 0.7, 0.8, 0.7], [], (112, 80, 2)),
        ([0.6, 0.6, 0.7, 0.6, 0.8], [], (160, None, 3)),
        ([0.8, 0.6], [], (160, None, 3)),
        ([0.8, 0.6], ["model.depth=3"], (160, None, 3)),
        ([0.6, 0.6], ["views.small=1", "views.small_size=96"], (160, None, 2)),
        ([0.6, 0.6, 0.8, 0.7, 0.7], ["model.trained_blocks=1"], (160, 80, 2)),
        ([0.6, 0.6], ["model.image_size=32"], (32, None, 2)),
        ([], ["data.folders=nothing"], (160, None, 3)),
    ],
)
def test_labels_choose_the_size_and_the_depth(
    scores, stated, expected, download, pictures, monkeypatch
):
    remaining = list(scores)
    chooser = "simclr.plan.image_size_and_depth"
    monkeypatch.setattr(f"{chooser}._scores", lambda *_: Scores(*[remaining.pop(0)] * 2))
    monkeypatch.setattr(f"{chooser}.time_an_image", lambda *_: 0.01)
    monkeypatch.setattr(f"{chooser}.AMPLE_STEPS", 10**6)
    monkeypatch.setattr("simclr.plan.duration.MAX_TIMING_SECONDS", 0.01)
    typed = [f"model.init={download}", f"data.root={pictures}", "train.minutes=10", "device=cpu"]
    typed += ["train.stop_at_step=0", "eval.every=0", "data.workers=0"]
    settings = last_checkpoint(simclr.train(*typed, *stated))["settings"]
    chosen = settings["model.image_size"], settings["views.large_size"], settings["model.depth"]
    assert chosen == expected and not remaining
    assert settings["train.readout_keeps_own"] == (settings["model.depth"] == 3)
    is_at_home = scores == [0.8, 0.6]
    assert settings["eval.crop_fraction"] == (0.8 if is_at_home else "whole")
