"""Which run a command means: continuing, branching and starting afresh."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny import SETTINGS, assert_bit_identical, last_checkpoint, saved_steps, series

import simclr
from simclr.cli import main
from simclr.data.images.picture import PillowPicture
from simclr.errors import RunError, SettingsError


@pytest.fixture
def short(pictures):
    return [*SETTINGS, f"data.root={pictures}", "train.steps=3"]


def test_only_typed_keys_that_shape_the_run_name_its_folder(short, capsys):
    first = simclr.train(*short, "train.stop_at_step=1")
    assert first.parent == Path("runs") and first.name.startswith("demo-")
    same = ["optim.lr=3e-3", "train.micro_batch_size=5", "log.every=3", "data.workers=1"]
    assert simclr.train(*short, *same) == first
    assert list(series(first)) == [1, 3]
    assert simclr.train(*short) == first
    assert "already finished" in capsys.readouterr().out

    assert simclr.train(*short, "optim.lr=0.001") != first
    assert "Starting afresh" not in capsys.readouterr().out
    assert simclr.train(*short, "train.steps=4") != first
    said = capsys.readouterr().out
    assert f"beside {first}: train.steps=4 (stored: 3)" in said
    assert f"resume={first}/checkpoints/step-00000003.pt" in said
    assert os.listdir() == ["runs"]


def test_a_run_keeps_its_stored_settings(train, unbroken):
    train("run", "train.stop_at_step=9")
    assert_bit_identical(simclr.train("run_dir=run", "device=cpu"), unbroken)


def test_resuming_decodes_no_image_that_it_skips(train, monkeypatch):
    train("run", "train.stop_at_step=18")
    decoded, decode = [], PillowPicture.decode

    def counting(*args, **keywords):
        decoded.append(1)
        return decode(*args, **keywords)

    monkeypatch.setattr(PillowPicture, "decode", counting)
    train("run", "train.stop_at_step=19")
    assert len(decoded) == 12


def test_the_same_layout_keeps_its_micro_batch_and_threads(train, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    train("run", "train.stop_at_step=1", "train.micro_batch_size=5")
    before = last_checkpoint("run")["layout"]
    monkeypatch.setattr(
        "simclr.distributed.backends.base.cpu_share", lambda _: before["threads"] + 1
    )
    assert last_checkpoint(train("run", "train.stop_at_step=2"))["layout"] == before


def test_a_contradiction_is_refused_with_both_values(train):
    train("run", "train.stop_at_step=1")
    with pytest.raises(SettingsError, match=r"optim.lr=0.5 \(stored: 0.003\).*resume=run/check"):
        train("run", "optim.lr=0.5")
    assert saved_steps("run") == [1]


def test_data_may_move_and_grow(train, pictures, unbroken, capsys):
    train("run", "train.stop_at_step=6")
    shutil.copytree(pictures, "moved")
    shutil.copy("moved/train/red/00.png", "moved/train/green/0-new.png")
    assert_bit_identical(train("run", "data.root=moved"), unbroken)
    assert "Ignoring 1 images that were added" in capsys.readouterr().out


def test_other_data_is_refused(train, pictures):
    train("run", "train.stop_at_step=1")
    shutil.copytree(pictures, "less", ignore=shutil.ignore_patterns("1?.png"))
    with pytest.raises(SettingsError, match="20 of this run's images are gone"):
        train("run", "data.root=less")
    np.savez("a.npz", np.zeros((12, 8, 8), np.uint8))
    train("arrays", "data.root=a.npz", "train.stop_at_step=1")
    np.savez("a.npz", np.ones((12, 8, 8), np.uint8))
    with pytest.raises(SettingsError, match="not the ones that this run started with"):
        train("arrays", "data.root=a.npz")


def test_a_branch_keeps_weights_optimizer_and_step(train, unbroken):
    source = train("source", "train.stop_at_step=8") / "checkpoints/step-00000008.pt"
    branch = simclr.train(f"resume={source}", "device=cpu", "train.stop_at_step=10")
    shutil.rmtree("source")
    assert simclr.train(f"resume={source}", "device=cpu") == branch
    assert series(branch) == {step: loss for step, loss in series(unbroken).items() if step > 8}


def test_a_branch_extends_a_finished_run(unbroken):
    typed = [f"resume={unbroken}", "device=cpu"]
    longer = simclr.train(*typed, "train.epochs=6", "optim.weight_decay=0")
    assert list(series(longer)) == [21, 22, 23, 24]
    assert last_checkpoint(longer)["optimizer"]["param_groups"][0]["weight_decay"] == 0
    with pytest.raises(SettingsError, match="Raise train"):
        simclr.train(*typed)
    with pytest.raises(SettingsError, match=r"model.depth=3 \(stored: 2\)"):
        simclr.train(*typed, "model.depth=3")
    with pytest.raises(SettingsError, match="holds a run already"):
        simclr.train(*typed, f"run_dir={longer}", "resume=another.pt")


def test_resume_never_takes_a_numbered_folder(short):
    folders = [simclr.train(*short, "run_dir=run", "resume=never") for _ in range(3)]
    assert [folder.name for folder in folders] == ["run", "run-2", "run-3"]


def test_a_restarted_job_continues_its_own_run_whatever_resume_says(short, monkeypatch):
    def job(name, restarts, *more):
        variables = {"TORCHELASTIC_RUN_ID": name, "TORCHELASTIC_RESTART_COUNT": restarts}
        for key, value in ({"RANK": "0", "WORLD_SIZE": "1"} | variables).items():
            monkeypatch.setenv(key, value)
        return simclr.train(*short, "run_dir=run", "resume=never", *more).name

    assert [job(name, "0", "train.stop_at_step=1") for name in "abc"] == ["run", "run-2", "run-3"]
    assert job("b", "1") == "run-2"
    assert saved_steps("run-2") == [1, 3]


@pytest.mark.parametrize("more", [[], ["run_dir=runs/sweep"]])
def test_each_job_of_a_sweep_has_a_folder_and_continues_in_it(short, more):
    sweep = ["train", "-m", *short, "seed=1,2", "train.micro_batch_size=4,6", *more]
    assert main([*sweep, "train.stop_at_step=1"]) == 0
    assert main(sweep) == 0
    assert [saved_steps(folder) for folder in Path("runs").iterdir()] == [[1, 3]] * 4
    assert os.listdir() == ["runs"]


def test_nothing_overwrites_a_result_or_a_strangers_files(train):
    shutil.rmtree(train("run", "train.steps=1") / "checkpoints")
    Path("theirs").mkdir()
    Path("theirs/config.yaml").write_text("precious")
    for folder in ("run", "theirs"):
        with pytest.raises(SettingsError, match="would overwrite"):
            train(folder)


def test_steps_after_the_checkpoint_are_not_logged_twice(train):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = train("run", "checkpoint.every=5", "eval.every=5", "train.stop_at_step=12")
    (run / "checkpoints/step-00000012.pt").unlink()
    with open(run / "metrics.jsonl", "a") as file:
        file.write('{"step": 13, "lo')
    train("run", "checkpoint.every=5", "eval.every=5")
    assert list(series(run)) == list(range(1, 21))
    assert list(series(run, "knn_top1")) == [0, 5, 10, 15, 20]
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == list(range(1, 21))
    assert saved_steps(run) == [10, 15, 20]


def test_a_checkpoint_from_a_newer_version_is_refused(train):
    path = train("run", "train.stop_at_step=1") / "checkpoints/step-00000001.pt"
    torch.save(last_checkpoint("run") | {"format": 99}, path)
    with pytest.raises(RunError, match="Upgrade"):
        train("run")
