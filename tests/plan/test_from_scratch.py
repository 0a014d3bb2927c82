"""What recipe=folder chooses for a new run, and what it says of the time that it will take."""

import re

import numpy as np
import pytest
from rules import planned

import simclr
from simclr.config.compose import compose_request
from simclr.plan.from_scratch import view_size

NARROW = ["model.depth=1", "projector.hidden_dim=8", "eval.every=0", "log.report=false"]


def chosen(*overrides, images=8000, side=64, cores=None):
    device = "cpu" if cores or "train.minutes" not in "".join(overrides) else "cuda"
    facts = {"images": images, "side": side, "cores": cores or 1, "device": device}
    return planned("data.root=images", *overrides, **facts)


@pytest.mark.parametrize(("minutes", "most"), [("null", 224), (1, 32), (100, 64), (1000, 128)])
def test_a_view_is_the_largest_that_enlarges_nothing_in_whole_patches(minutes, most):
    for side in [*range(2, 300), 4000]:
        facts = {"images": 8000, "side": side, "cores": 2}
        settings = planned("data.root=x", f"train.minutes={minutes}", rules=[view_size], **facts)
        size, patch = settings["model.image_size"], settings["model.patch_size"]
        assert size % patch == 0 and size <= min(side, most) < size + patch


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


def test_a_long_run_gets_an_estimate_and_advice_before_its_first_step(capsys):
    np.savez("few.npz", images=np.random.default_rng(0).integers(0, 256, (16, 32, 32, 3), "uint8"))
    simclr.train("data.root=few.npz", *NARROW, f"train.steps={10**9}", "train.stop_at_step=0")
    said = capsys.readouterr()
    assert re.search(r"estimate +roughly [\d,]+ days, at \S+ s a step", said.out)
    assert "add train.minutes=60, which also chooses a smaller model" in said.err
