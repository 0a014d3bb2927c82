"""Unreadable files, small folders and too little shared memory."""

import errno
import itertools
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from tiny import SETTINGS, assert_bit_identical, last_checkpoint, series

import simclr
from simclr.cli import main
from simclr.errors import RunError
from simclr.reporting.tables import SkippedFile


def test_the_messy_folder_trains_and_each_bad_file_is_listed_once(messy, capsys):
    small = [setting for setting in SETTINGS if setting.startswith(("model", "projector"))]
    typed = [f"data.root={messy / 'images'}", "device=cpu", "eval.every=0", *small]
    simclr.train(*typed, "train.stop_at_step=2")
    run = simclr.train(*typed, "train.stop_at_step=4", "data.workers=1")
    header, *rows = (line.split("\t") for line in (run / "skipped.tsv").read_text().splitlines())
    assert header == ["path", "reason"] and len(rows) == 4
    assert dict(rows)["broken/dangling.jpg"] == "No such file or directory"
    assert "truncated" in dict(rows)["broken/truncated.jpg"]
    said = capsys.readouterr().out
    assert said.count("train.batch_size=48: 49 images") == 1 and "passed over 1 .txt" in said
    assert last_checkpoint(run)["settings"]["optim.lr"] == 0.00011  # 3e-4 * (48 / 384) ** 0.5


def test_evaluation_leaves_unreadable_images_out(train, pictures):
    shutil.copytree(pictures, "copy")
    Path("copy/val/red/00.png").write_text("no picture")
    run = train("run", "data.root=copy", "train.steps=1", "eval.every=1")
    assert "val/red/00.png" in (run / "skipped.tsv").read_text()
    assert series(run, "knn_top1")[0] in [correct / 11 for correct in range(1, 12)]


def test_a_wholly_unreadable_validation_split_stops_eval_but_not_training(train, pictures, capsys):
    shutil.copytree(pictures, "copy")
    for path in Path("copy/val").rglob("*.png"):
        path.write_bytes(b"")
    run = train("run", "data.root=copy", "train.steps=1", "eval.every=1")
    assert series(run, "knn_top1") == {} and series(run, "missing_queries") == {0: 12, 1: 12}
    assert "12 images could not be read or scored" in (run / "train.log").read_text()
    assert main(["eval", "weights=run", "device=cpu", "data.max_skipped=1"]) == 1
    assert "No image is readable" in capsys.readouterr().err


def test_a_read_that_fails_once_is_tried_again(train, unbroken, monkeypatch):
    calls, plain = itertools.count(), open

    def flaky(path, *arguments, **options):
        if str(path).endswith(".png") and not options and next(calls) % 30 == 0:
            raise OSError(errno.ESTALE, "Stale file handle")
        return plain(path, *arguments, **options)

    monkeypatch.setattr("builtins.open", flaky)
    assert_bit_identical(train("run"), unbroken)
    assert not Path("run/skipped.tsv").exists()


@pytest.mark.parametrize(
    ("broken", "message"), [("0?.png", "more than data.max_skipped"), ("*.png", "in a row")]
)
def test_too_many_unreadable_files_stop_the_run(train, pictures, unbroken, broken, message):
    shutil.copytree(pictures, "copy")
    train("run", "data.root=copy", "train.stop_at_step=4")
    for path in Path("copy").rglob(broken):
        path.write_bytes(b"")
    with pytest.raises(RunError, match=message):
        train("run", "data.root=copy", "data.workers=1")
    assert_bit_identical(train("run"), unbroken)


def test_names_stay_text_in_the_table():
    failures = [("=1+1.png", "why"), ("tab\there\n.png", "why"), ("\udce9.png", "why")]
    assert SkippedFile(Path("skipped.tsv")).add(failures) == failures
    assert SkippedFile(Path("skipped.tsv")).add(failures) == []
    assert b"\n./=1+1.png\t" in Path("skipped.tsv").read_bytes()


def test_too_little_shared_memory_is_reported_at_the_start(train, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10_000))
    with pytest.raises(RunError, match="--shm-size"):
        train("run", "data.workers=2")
    assert not Path("run").exists()


def test_the_workers_of_evaluation_need_shared_memory_too(train, unbroken, monkeypatch, capsys):
    slots = 5 * 12 * 2 * 16 * 16 * 3  # four batches wait, and one is being copied out
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=slots))
    train("without", "data.workers=2", "train.steps=1")
    with pytest.raises(RunError, match="--shm-size"):
        train("run", "data.workers=2", "eval.every=5")
    assert not Path("run").exists()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10_000))
    assert main(["embed", f"weights={unbroken}", "device=cpu", "data.workers=1"]) == 1
    assert "--shm-size" in capsys.readouterr().err
