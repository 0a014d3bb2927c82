"""The batch, the learning rate and the length that a new run gets, as tables."""

import re

import pytest
import rules
from manual import arguments_of_simclr, shell_lines, words
from tiny import REPOSITORY, last_checkpoint

import simclr
from simclr.config.compose import compose_request
from simclr.config.schema import Config
from simclr.config.settings import unflatten
from simclr.plan.facts import Facts
from simclr.plan.resolve import RunPlan
from simclr.plan.schedule import ADAPT_BATCH, scale_to_devices

(ON_A_CLUSTER,) = [
    arguments_of_simclr(words(line))[1:]
    for line in shell_lines(REPOSITORY / "README.md")
    if line.startswith("sbatch")
]


def planned(*overrides, images=8000, device="cuda", count=1):
    settings = rules.planned(*overrides, images=images, device=device, ranks=count)
    return settings["train.batch_size"], settings["optim.lr"], settings["train.epochs"]


def table_of_the_manual():
    page = (REPOSITORY / "docs/hardware.md").read_text().replace(",", "")
    rows = re.findall(r"^\| (\d+) (GPU|CPU).*? \| (\d+) \| (\d+) \| (\S+) \| (\d+) \|", page, re.M)
    return {
        ("cuda" if kind == "GPU" else "cpu", int(count)): (int(batch), float(lr), int(epochs))
        for count, kind, batch, _, lr, epochs in rows
    }


ON_EUROSAT = {
    ("cpu", 1): (48, 5e-5, 2),
    ("cpu", 7): (56, 5.4e-5, 2),
    ("cuda", 1): (64, 5.8e-5, 16),
    ("cuda", 4): (256, 1.2e-4, 65),
    ("cuda", 8): (512, 1.6e-4, 100),
    ("cuda", 16): (1024, 2.3e-4, 100),
    ("cuda", 32): (1536, 2.8e-4, 100),
    ("cuda", 64): (2048, 3.3e-4, 100),
}


@pytest.mark.parametrize(("device", "count"), ON_EUROSAT)
def test_the_readmes_command_on_8000_images(device, count):
    assert planned(*ON_A_CLUSTER, device=device, count=count) == ON_EUROSAT[device, count]


def test_the_manual_shows_that_table():
    assert table_of_the_manual() == ON_EUROSAT


@pytest.mark.parametrize("recipe", ["adapt", "folder", "demo", "imagenet_vit_b16"])
def test_any_number_of_gpus_gets_a_batch_that_keeps_each_busy(recipe):
    config = unflatten(compose_request([f"recipe={recipe}"]).settings, Config)
    for images in (300, 8000, 1_281_167):
        for count in [*range(1, 41), 100, 256]:
            plan = RunPlan(config).derive([scale_to_devices], Facts(images, "cuda", count))
            batch = plan.config.train.batch_size
            assert batch % count == 0 and batch <= images
            assert batch // count >= min(32, images // count)


@pytest.mark.parametrize("count", [1, 8, 64, 128])
def test_the_published_recipe_stays_as_it_was_published(count):
    config = unflatten(compose_request(["recipe=imagenet_vit_b16"]).settings, Config)
    published = config.train.batch_size, config.optim.lr, config.train.epochs
    assert planned("recipe=imagenet_vit_b16", images=1_281_167, count=count) == published


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("recipe=adapt train.batch_size=32 optim.lr=1e-5 train.epochs=3", (32, 1e-5, 3)),
        ("recipe=adapt optim.lr=1e-5", (48, 1e-5, 2)),
        ("recipe=adapt train.batch_size=768", (768, 2e-4, 9)),
        ("recipe=adapt train.batch_size=768 train.epochs=auto", (768, 2e-4, 9)),
        ("recipe=adapt train.batch_size=16", (16, 5e-5, 2)),
        ("recipe=demo train.batch_size=768", (768, 5e-3, 6)),
    ],
)
def test_what_is_typed_stays_and_adapt_follows_it(typed, expected):
    assert planned(*typed.split(), device="cpu") == expected
    assert compose_request(["recipe=adapt"]).settings["train.batch_size"] == ADAPT_BATCH


@pytest.mark.parametrize(("images", "epochs"), [(1000, 6), (10_000, 2), (1_000_000, 1)])
def test_more_images_get_fewer_epochs(images, epochs):
    assert planned("recipe=adapt", images=images, device="cpu") == (48, 5e-5, epochs)


@pytest.mark.parametrize(("images", "batch"), [(384, 384), (255, 240), (48, 48), (47, 32), (3, 3)])
def test_the_batch_and_the_rate_shrink_for_few_images(images, batch):
    expected = batch, 1e-3 * (batch / 384), 250
    assert planned("recipe=cifar10", images=images, device="cpu") == expected


def test_a_collection_that_is_too_small_for_the_devices_is_called_so(pictures, capfd):
    assert planned("recipe=adapt", images=300, count=16)[0] == 288
    command = [f"data.root={pictures}/val", "recipe=demo", "device=cpu", "eval.every=0"]
    with pytest.raises(simclr.Error, match=r"Use train.batch_size=12 or less"):
        simclr.train(*command, "train.batch_size=256", "launch.nproc=2")
    said = capfd.readouterr().err
    assert "12 images are too few for 2 devices" in said and "1 would be about as fast" in said


@pytest.mark.parametrize(("images", "blocks"), [(1_000, 4), (10_000, 7), (1_000_000, 9)])
def test_the_trained_blocks_follow_the_number_of_images(images, blocks):
    assert rules.planned("recipe=adapt", images=images)["model.trained_blocks"] == blocks
    with pytest.raises(simclr.Error, match="exceeds the model's 12 blocks"):
        rules.planned("recipe=adapt", "model.trained_blocks=13", images=images)


def test_the_choices_are_printed_and_stored_and_hold_on_other_hardware(arrays, capfd):
    typed = [f"data.root={arrays}", "recipe=demo", "device=cpu", "model.depth=1"]
    typed += ["eval.every=0", "data.workers=0"]
    run = simclr.train(*typed, "launch.nproc=5", "train.stop_at_step=1")
    said = capfd.readouterr().out
    assert "train.batch_size=50: 5 processes can share it evenly" in said
    assert "optim.lr=0.0051: it grows with the square root of the batch" in said

    assert simclr.train(*typed, "train.stop_at_step=2") == run
    assert "chosen" not in capfd.readouterr().out
    stored = last_checkpoint(run)["settings"]
    assert (stored["train.batch_size"], stored["optim.lr"]) == (50, 0.0051)
