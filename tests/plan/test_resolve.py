"""What wins among the recipe, the rules, the stored settings and the command."""

import shutil
import time
from pathlib import Path

import pytest
from tiny import ADAPT, SETTINGS, last_checkpoint, saved_steps, series

import simclr
from simclr.cli import main
from simclr.data import loader

WITHOUT_LENGTH = [setting for setting in SETTINGS if not setting.startswith("train.steps")]


def stored(run):
    return last_checkpoint(run)["settings"]


@pytest.mark.parametrize(
    "auto",
    ["train.epochs=auto", "model.trained_blocks=auto", "data.bands=null", "train.precision=auto"],
)
def test_a_command_that_states_auto_continues(pictures, unbroken, auto):
    command = [*WITHOUT_LENGTH, f"data.root={pictures}", f"model.init={unbroken}", auto]
    run = simclr.train(*command, "train.stop_at_step=1")
    assert simclr.train(*command, "train.stop_at_step=2") == run
    assert saved_steps(run) == [1, 2]
    assert "auto" not in (stored(run)["train.epochs"], stored(run)["model.trained_blocks"])


def test_a_branch_with_another_recipe_takes_its_method_and_keeps_the_rest(pictures):
    own = {"seed": 7, "data.folders": "nothing", "augment.upright": False, "log.every": 3}
    quick = ["device=cpu", "eval.every=0", "train.stop_at_step=1"]
    source = simclr.train(
        *(f"{key}={value}" for key, value in own.items()),
        *("recipe=demo", f"data.root={pictures}", "model.depth=1", *quick),
    )
    model = ["model.depth=1", "model.width=96", "model.heads=3", "model.image_size=28"]
    branch = stored(simclr.train(f"resume={source}", "recipe=cifar10_cpu", *model, *quick))
    assert branch.items() >= own.items()
    assert (branch["augment.min_crop_area"], branch["augment.hue"]) == (0.3, 0.1)
    assert stored(source)["augment.hue"] == 0


@pytest.mark.parametrize("stop", [1, 2])
def test_a_run_continues_with_another_crop_and_its_backbone_is_not_called_damaged(
    train, stop, capsys
):
    train("run", "train.steps=2", f"train.stop_at_step={stop}")
    for _ in range(2):
        run = train("run", "train.steps=2", "eval.crop_fraction=0.5")
    assert "damaged" not in capsys.readouterr().err and not list(run.rglob("*.damaged"))
    assert stored(run)["eval.crop_fraction"] == (0.5 if stop == 1 else "whole")


def lines_of_the_plan(output):
    labels = ("chosen", "advice", "bands", "model", "run folder")
    return sorted(line for line in output.splitlines() if line.startswith(labels))


@pytest.mark.parametrize("more", ["model.depth=1", "model.init=start", "resume=start"])
def test_inspect_prints_the_plan_that_train_runs(pictures, unbroken, more, capsys):
    shutil.copytree(unbroken, "start")
    command = [f"data.root={pictures}/val", "device=cpu", "eval.every=0", "train.steps=30", more]
    assert main(["inspect", *command, "data.workers=0"]) == 0
    shown = lines_of_the_plan(capsys.readouterr().out)
    assert not Path("runs").exists()
    run = simclr.train(*command, "train.stop_at_step=0")
    assert lines_of_the_plan(capsys.readouterr().out) == shown
    assert f"at {stored(run)['model.image_size']} px" in "".join(shown) and str(run) in shown[-1]


def test_a_fine_tuning_follows_its_stored_settings_and_refuses_others(unbroken, capsys):
    command = [f"weights={unbroken}", "device=cpu", "protocol=finetune", "run_dir=tuned"]
    first = simclr.evaluate(*command, "train.steps=2", "optim.lr=0.02", "out=first.json")
    assert simclr.evaluate(*command, "out=again.json") == first
    with pytest.raises(simclr.Error, match=r"optim.lr=0.5 \(stored: 0.02\)"):
        simclr.evaluate(*command, "optim.lr=0.5")
    with pytest.raises(simclr.Error, match="another command's"):
        simclr.train("run_dir=tuned")


def test_a_hang_is_an_error_that_the_calling_program_survives(train, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(simclr.Error, match="No progress for 2"):
        patch.setattr(loader, "cut_views", lambda *_, **__: time.sleep(600))
        train("run", *ADAPT[1:], "launch.timeout=2")
    assert len(series(train("run", *ADAPT[1:]))) == 20


def test_a_hang_in_loading_does_not_make_the_checkpoint_look_damaged(train, monkeypatch):
    train("run", "train.stop_at_step=1")
    with monkeypatch.context() as patch, pytest.raises(simclr.Error, match="No progress for 2"):
        patch.setattr("torch.load", lambda *_, **__: time.sleep(600))
        train("run", "launch.timeout=2")
    assert saved_steps("run") == [1]
