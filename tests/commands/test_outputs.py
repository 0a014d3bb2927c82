"""What commands leave behind and say, when the place, the disk or the names are against them."""

import csv
import errno
import os
import resource
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import timm
from PIL import Image
from tiny import overrides

from simclr.cli import main
from simclr.commands import export
from simclr.data import loader
from simclr.distributed.launch import rank
from simclr.errors import Interrupted
from simclr.evaluation.features import Extractor

NOT_UTF_8 = os.fsdecode(b"caf\xe9")


def writing(command, weights, pictures, out):
    return {
        "train": ["train", *overrides(pictures, out, "train.steps=1")],
        "pack": ["pack", f"data.root={pictures}", f"out={out}", "data.workers=1"],
        "inspect": ["inspect", f"data.root={pictures}", f"out={out}", "data.workers=0"],
        "embed": ["embed", f"weights={weights}", f"out={out}.npz", "device=cpu"],
        "eval": ["eval", f"weights={weights}", f"out={out}.json", "device=cpu"],
        "export": ["export", f"weights={weights}", f"out={out}", "onnx=false"],
    }[command]


@contextmanager
def file_size_limit(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("command", ["train", "pack", "inspect", "embed", "export"])
def test_a_file_size_limit_is_named(command, unbroken, pictures, capsys):
    with file_size_limit(4500):
        code = main(writing(command, unbroken, pictures, "out"))
    assert code == 1 and "ulimit -f" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["train", "pack", "embed", "export"])
def test_a_full_disk_gets_advice_that_the_command_can_take(
    command, unbroken, pictures, monkeypatch, capsys
):
    def full(descriptor):
        if os.fstat(descriptor).st_size > 1000:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert main(writing(command, unbroken, pictures, "out")) == 1
    said = capsys.readouterr().err
    assert "disk is full" in said and ("checkpoint.keep" in said) == (command == "train")


@pytest.mark.parametrize("command", ["train", "pack", "inspect", "embed", "eval", "export"])
def test_a_name_that_is_not_utf_8_works_or_is_refused_first(command, unbroken, pictures, capsys):
    code = main(writing(command, unbroken, pictures, NOT_UTF_8))
    if command == "export":  # timm could not load it.
        assert code == 2 and "UTF-8" in capsys.readouterr().err and not os.listdir()
    else:
        assert code == 0 and any(name.startswith(NOT_UTF_8) for name in os.listdir())


@pytest.mark.parametrize("exists", [False, True])
def test_nothing_of_a_killed_export_reaches_the_next(unbroken, exists):
    leftover = Path("out" if exists else "", ".x1y2.partial/files")
    leftover.mkdir(parents=True)
    (leftover / "model.onnx").write_text("of other weights")
    assert main(["export", f"weights={unbroken}", "out=out", "onnx=false"]) == 0
    assert sorted(map(str, Path("out").glob("[!.]*"))) == [
        *(f"out/{name}" for name in ("README.md", "config.json", "model.safetensors")),
        "out/readout.safetensors",
    ]


@pytest.mark.parametrize(("name", "code"), [("notes.txt", 0), ("README.md", 2)])
def test_a_file_that_appears_in_out_meanwhile_is_kept(unbroken, monkeypatch, name, code):
    def card(*_):
        Path("out").mkdir()
        Path("out", name).write_text("mine")
        return "the card"

    monkeypatch.setattr(export, "_model_card", card)
    assert main(["export", f"weights={unbroken}", "out=out", "onnx=false"]) == code
    assert Path("out", name).read_text() == "mine"


def test_an_empty_folder_is_filled_in_place_also_through_a_link(unbroken):
    """A mount point cannot be replaced, and holds lost+found."""
    Path("disk/lost+found").mkdir(parents=True)
    Path("out").symlink_to("disk")
    inode = os.stat("disk").st_ino
    assert main(["export", f"weights={unbroken}", "out=out", "onnx=false"]) == 0
    assert Path("out").is_symlink() and os.stat("disk").st_ino == inode
    timm.create_model("local-dir:disk", pretrained=True)


def test_the_card_says_what_the_model_is_and_what_it_was_trained_and_scored_on(train, pictures):
    shutil.copytree(pictures / "val", "checked")
    train("run", "data.builtin=cifar10", "data.val_root=checked", "eval.every=1", "train.steps=1")
    assert main(["eval", "weights=run", "device=cpu"]) == 0
    assert main(["export", "weights=run", "onnx=false"]) == 0
    card = Path("exported/README.md").read_text()
    assert "# VisionTransformer backbone for 16 px in patches of 8, with " in card
    assert f"trained on: {pictures.name}" in card and "cifar10" not in card
    assert "knn balanced accuracy on checked:" in card and "that was scored on: checked\n" in card


@pytest.mark.parametrize(
    ("typed", "requeues"),
    [("embed", False), ("eval", False), ("eval protocol=finetune train.steps=1", True)],
)
def test_only_a_command_that_keeps_its_progress_requeues(
    unbroken, monkeypatch, capsys, typed, requeues
):
    def stopped(*_):
        raise Interrupted(signal.SIGUSR1)

    asked = []
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr(rank, "requeue_if_due", asked.append)
    monkeypatch.setattr(Extractor, "embed", stopped)
    assert main([*typed.split(), f"weights={unbroken}", "device=cpu"]) == 75
    assert bool(asked) == requeues != ("longer --time" in capsys.readouterr().err)


def test_a_bug_of_ours_is_not_blamed_on_the_image(train, monkeypatch):
    monkeypatch.setattr(loader, "cut_views", lambda *_, **__: {}["a bug"])
    with pytest.raises(KeyError, match="a bug"):
        train("run")
    assert not Path("run/skipped.tsv").exists()


def test_names_neither_steer_the_terminal_nor_add_lines(train, pictures, capsys):
    shutil.copytree(pictures / "train", "odd")
    Path("odd/red").rename("odd/red\x1b[2J\nforged")
    names = ["green/a\rb.png", "green/c\x1b]0;title\x07\nforged.png"]
    for name in names:
        Path("odd", name).touch()
    run = train("run", "data.root=odd", "train.steps=12")
    assert main(["inspect", "data.root=odd", "data.workers=0"]) == 0
    assert main(["inspect", "data.root=odd/red\x1b[2J\nforge"]) == 2
    for text in (*capsys.readouterr(), (run / "train.log").read_bytes().decode()):
        assert "\\nforged" in text and "\nforge" not in text
        assert text.replace("\n", "").isprintable()
    with open(run / "skipped.tsv", newline="") as file:
        assert sorted(row[0] for row in csv.reader(file, csv.excel_tab)) == [*names, "path"]


@pytest.mark.parametrize("size", [(2_000_000, 1), (1, 10_000)])
def test_a_very_long_image_is_embedded(unbroken, size):
    Path("long").mkdir()
    Image.new("RGB", size, "teal").save("long/line.png")
    Image.new("RGB", (9, 9), "teal").save("long/square.png")
    assert main(["embed", f"weights={unbroken}", "data.root=long", "device=cpu"]) == 0
    line, square = np.load("embeddings.npz")["embeddings"]
    np.testing.assert_array_equal(line, square)
