"""What recipe=folder chooses for a new run, and what it says of the time that it will take."""

import re

import numpy as np
import pytest
from tiny import last_checkpoint

import simclr
from simclr.cli import main
from simclr.config.compose import compose_request
from simclr.config.schema import Config
from simclr.config.settings import flatten, unflatten
from simclr.training import fitting

NARROW = ["model.depth=1", "projector.hidden_dim=8", "eval.every=0", "log.report=false"]


def chosen(*typed, images=8000, side=64, cores=None):
    request = compose_request(["data.root=images", *typed])
    config = unflatten(request.settings, Config)
    return flatten(fitting.fit(config, request.typed, images, side, cores)[0])


def choices_in(output):
    return [line for line in output.splitlines() if line.startswith(("chosen", "advice"))]


@pytest.mark.parametrize("minutes", [[], ["train.minutes=1"], ["train.minutes=1000"]])
def test_it_never_enlarges_and_takes_whole_patches(minutes):
    for side in [*range(2, 300), 4000]:
        settings = chosen(*minutes, side=side, cores=2)
        size = settings["model.image_size"]
        assert size <= min(side, 224) and size % settings["model.patch_size"] == 0
        assert minutes or size >= min(side, 224) * 0.85 - 1


@pytest.mark.parametrize("images", [500, 50_000, 2_000_000])
@pytest.mark.parametrize("minutes", [[], ["train.minutes=5"]])
def test_large_photos_on_a_gpu_get_a_full_sized_vit(images, minutes):
    settings = chosen(*minutes, images=images, side=375)
    assert settings["model.name"] in ("vit_small_patch16_224", "vit_base_patch16_224")
    shape = [settings[f"model.{key}"] for key in ("image_size", "patch_size", "depth", "width")]
    assert shape == [224, 16, None, None]
    assert settings["train.batch_size"] % 384 == 0


def test_the_cores_choose_the_model_only_with_a_time_budget():
    assert chosen(cores=None) == chosen(cores=1) == chosen(cores=70)
    few, many = (chosen("train.minutes=10", cores=each) for each in (1, 28))
    assert few["model.width"] < many["model.width"]


def test_fewer_images_get_more_epochs_and_a_batch_that_they_fill():
    few, many = chosen(images=100), chosen(images=100_000)
    assert few["train.epochs"] > many["train.epochs"] == 300
    assert (few["train.batch_size"], many["train.batch_size"]) == (96, 384)


def test_every_typed_key_wins():
    typed = """
        model.image_size=224 model.patch_size=14 model.depth=5 train.batch_size=10 optim.lr=0.5
        views.large=3 loss.temperature=0.7 augment.upright=false augment.hue=0.3 augment.blur_p=1
    """.split()  # noqa: SIM905
    wanted = compose_request(typed).overrides
    assert chosen(*typed, "train.minutes=5", cores=1).items() >= wanted.items()


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("model.name=vit_base_patch16_224", {"image_size": 48, "patch_size": None, "depth": None}),
        ("model.name=test_resnet", {"image_size": 60, "patch_size": None, "width": None}),
        ("model.name=test_vit3 model.image_size=160", {"image_size": 160, "patch_size": None}),
        ("model.width=48", {"name": "vit_small_patch16_224", "heads": None, "image_size": 56}),
        ("model.image_size=98", {"patch_size": 14}),
        ("model.image_size=202", {"patch_size": None}),
        ("model.patch_size=7", {"image_size": 28}),
        ("model.timm_arguments={patch_size:10}", {"image_size": 60, "patch_size": None}),
    ],
)
def test_the_choices_suit_what_is_typed(typed, expected):
    on_a_budget = typed == "model.patch_size=7"
    settings = chosen(*typed.split(), "train.minutes=1", side=60, cores=1 if on_a_budget else None)
    assert {key: settings[f"model.{key}"] for key in expected} == expected


def test_another_optimizer_does_not_get_muons_learning_rate():
    assert chosen("optim.name=adamw")["optim.lr"] == 3e-4 != chosen()["optim.lr"]


def test_inspect_shows_the_choices_that_a_run_prints_and_keeps(pictures, capsys, monkeypatch):
    typed = [f"data.root={pictures}", "device=cpu", *NARROW]
    assert main(["inspect", *typed]) == 0
    shown = choices_in(capsys.readouterr().out)
    run = simclr.train(*typed, "train.stop_at_step=1")
    assert choices_in(capsys.readouterr().out) == shown
    assert "model.init=facebook/dinov2-small" in shown[-1]
    stored = last_checkpoint(run)["settings"]
    assert 20 <= stored["model.image_size"] < 40
    assert any(f"model.image_size={stored['model.image_size']} " in line for line in shown)

    monkeypatch.delattr(fitting, "fit")  # A run that has begun chooses nothing again.
    assert simclr.train(*typed, "train.stop_at_step=2") == run
    assert last_checkpoint(run)["settings"] == stored | {"train.stop_at_step": 2}


def test_a_long_run_gets_an_estimate_and_advice_before_its_first_step(capsys):
    np.savez("few.npz", images=np.random.default_rng(0).integers(0, 256, (16, 32, 32, 3), "uint8"))
    simclr.train("data.root=few.npz", *NARROW, f"train.steps={10**9}", "train.stop_at_step=0")
    said = capsys.readouterr()
    assert re.search(r"estimate +roughly [\d,]+ days, at \S+ s a step", said.out)
    assert "add train.minutes=60, which also chooses a smaller model" in said.err
