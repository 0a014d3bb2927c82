"""No command writes over an input, stored work, or a file that is not its own earlier output."""

import json
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from processes import module

import simclr
from simclr.cli import main
from simclr.reporting.tables import writing_csv

# For each command: its keys, its out, and a file that it writes there.
COMMANDS = [
    ("embed", "a.npz", "a.npz"),
    ("embed", "a.npz", "a.skipped.tsv"),
    ("embed patches=true", "a.parquet", "a.parquet"),
    ("predict data.val_root=pictures/val", "a.csv", "a.csv"),
    ("eval", "a.json", "a.json"),
    ("compare", "a.json", "a.json"),
    ("report", "a.html", "a.html"),
    ("neighbours", "site", "site/index.html"),
    ("neighbours", "site", "site/duplicates.csv"),
    ("inspect", "site", "site/skipped.tsv"),
    ("inspect", "site", "site/pairs.png"),
]


@pytest.fixture(autouse=True)
def _copy_the_inputs(tmp_path, monkeypatch, unbroken, pictures):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(unbroken, "run", ignore=shutil.ignore_patterns("eval-*"))  # of other tests
    shutil.copytree(pictures, "pictures")


def code(command, *more):
    name, *keys = command.split()
    weights = [] if name in ("inspect", "pack") else ["weights=run"]
    images = [] if name == "export" else ["data.root=pictures", "data.workers=0"]
    return main(
        [name, *weights * (not any("weights=" in key for key in keys)), *images, *keys, *more]
    )


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(command, said, capsys):
    before = contents()
    assert code(command) == 2
    assert said in capsys.readouterr().err and contents() == before


@pytest.mark.parametrize(("command", "out", "file"), COMMANDS)
def test_a_command_replaces_its_own_output_and_no_other_file(command, out, file, capsys):
    if "parquet" in out:
        module("pyarrow")
    Path("pictures/train/red/broken.png").write_text("no picture")
    for _ in range(2):
        assert code(command, f"out={out}") == 0 and Path(file).exists()
    Path(file).write_text("<!doctype html>\npath,label,confidence\n")
    assert_refused(f"{command} out={out}", f"{file} is a file that this command has not", capsys)


def test_a_users_own_embeddings_are_kept_though_they_look_like_ours(capsys):
    np.savez("embeddings.npz", embeddings=np.ones((2, 8), np.float32), paths=["a.png", "b.png"])
    assert_refused("embed", "embeddings.npz is a file that this command has not", capsys)


def test_predictions_that_were_corrected_are_kept(capsys):
    command = "predict data.val_root=pictures/val"
    assert code(command) == 0
    table = Path("predictions.csv")
    table.write_bytes(table.read_bytes().replace(b'"red"', b'"green"', 1))
    assert_refused(command, "edited since", capsys)


def test_a_new_run_keeps_a_users_report(train):
    Path("mine").mkdir()
    Path("mine/report.html").write_text("mine")
    with pytest.raises(simclr.Error, match="would overwrite"):
        train("mine", "log.report=true")
    assert Path("mine/report.html").read_text() == "mine"


@pytest.mark.parametrize("way", ["images.npz", "pictures/../images.npz", "soft.npz", "hard.npz"])
def test_an_input_is_kept_by_whatever_name(way, capsys):
    np.savez("images.npz", images=np.zeros((3, 8, 8), np.uint8))
    os.symlink("images.npz", "soft.npz")
    os.link("images.npz", "hard.npz")
    assert_refused(f"embed data.root=images.npz out={way}", "which this command reads", capsys)


def test_an_earlier_output_is_kept_once_it_is_an_input(capsys):
    assert code("predict data.val_root=pictures/val data.root=. out=../labels.csv") == 0
    os.rename("../labels.csv", "predictions.csv")
    for command in ("predict", "predict out=predictions.csv", "eval out=predictions.csv"):
        assert_refused(f"{command} data.val_root=predictions.csv", "command reads", capsys)
    assert code("inspect") == 0
    manifest = Path("inspection/manifest.csv")
    written = manifest.stat().st_ino
    assert code(f"inspect data.root={manifest}") == 0 and manifest.stat().st_ino == written


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("report out=run/checkpoints/step-00000020.pt", "stored in"),
        ("report out=link/page.html", "stored in"),
        ("eval out=run/backbone/new.json", "stored in"),
        ("eval out=run/run.json", "stored in"),
        ("inspect out=run", "stored in"),
        ("export out=run/start", "stored in"),
        ("embed out=shards/a.npz", "stored in"),
        ("embed out=pictures/train/a.npz", "lies in pictures"),
        ("neighbours out=pictures", "lies in pictures"),
        ("pack out=pictures/shards", "lies in pictures"),
        ("eval weights=copy out=copy/a.json", "lies in copy"),
    ],
)
def test_nothing_is_written_into_inputs_or_stored_work(command, said, capsys):
    os.symlink("run/checkpoints", "link")
    shutil.copytree("run/backbone", "copy")
    if "out=shards" in command:
        assert code("pack out=shards") == 0
    assert_refused(command, said, capsys)


def test_results_may_lie_in_a_run_and_under_their_default_names_among_the_images():
    assert code("embed out=run/features.npz") == 0
    os.chdir("pictures")
    assert code("embed weights=../run data.root=.") == 0


def test_an_export_may_lie_among_the_runs_images(train):
    train("here", "data.root=pictures", "train.steps=1")
    assert code("export weights=here out=pictures/exported onnx=false") == 0


def test_two_writers_of_one_file_leave_one_whole():
    both_are_writing = threading.Barrier(2)

    def write(label, rows):
        with writing_csv(Path("a.csv"), ["label"]) as table:
            table.writerows([[label]] * rows)
            both_are_writing.wait()
            table.writerows([[label]] * rows)

    threads = [threading.Thread(target=write, args=each) for each in (("a", 9000), ("b", 10))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert Path("a.csv").read_text().split()[1:] in (['"a"'] * 18000, ['"b"'] * 20)


def test_each_job_of_a_sweep_keeps_its_result():
    assert code("embed -m weights=run eval.crop_fraction=whole,0.5,0.7") == 0
    found = [np.load(f"embeddings{n}.npz")["embeddings"].tobytes() for n in ("", "-2", "-3")]
    assert len(set(found)) == 3
    assert code("eval -m weights=run,run/backbone out=a.json") == 0
    results = [json.loads(Path(name).read_text()) for name in ("a.json", "a-2.json")]
    assert [result["weights"] for result in results] == ["run", "run/backbone"]
    assert code("eval -m knn.neighbours=1,3 baseline=false,true") == 0
    assert len(list(Path("run").glob("eval-knn-*.json"))) == 4
    assert code("embed -m out=b.npz,c.npz") == 0 and Path("c.npz").exists()
