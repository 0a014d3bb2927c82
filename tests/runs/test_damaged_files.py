"""A damaged file never passes for a whole one."""

import os
import random
import shutil
from pathlib import Path

import pytest
import torch
from tiny import REPOSITORY, overrides, series, sources

import simclr
from simclr.cli import main
from simclr.data.images.picture import UnreadableImage
from simclr.errors import DamagedFile, RunError
from simclr.reporting import metrics
from simclr.runs.checkpoints import load_checkpoint, load_verified, save_sealed
from simclr.runs.folder import RunFolder

SHORT = ["train.steps=4", "checkpoint.every=2", "model.structured_start=true"]
MODEL_FILES = ["backbone/model.safetensors", "backbone/config.json"]


def flip(path, rng):
    content = bytearray(path.read_bytes())
    content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
    path.write_bytes(content)


def cut(path, rng):
    os.truncate(path, rng.randrange(path.stat().st_size))


def empty(path, _):
    os.truncate(path, 0)


def remove(path, _):
    path.unlink()


def flip_at(path, offset):
    content = bytearray(Path(path).read_bytes())
    content[offset] ^= 1
    Path(path).write_bytes(content)


@pytest.fixture(scope="module")
def runs(pictures, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    simclr.train(*overrides(pictures, folder / "stopped", *SHORT, "train.stop_at_step=3"))
    (folder / "stopped/skipped.tsv").write_text("path\treason\ntrain/red/00.png\tempty file\n")
    shutil.copytree(folder / "stopped", folder / "finished")
    simclr.train(*overrides(pictures, folder / "finished", *SHORT))
    return folder


@pytest.mark.parametrize("state", ["stopped", "finished"])
@pytest.mark.parametrize("damage", [flip, cut, empty, remove])
def test_whichever_file_is_damaged_the_result_is_the_same_or_a_refusal_names_it(
    runs, train, state, damage
):
    rng = random.Random(f"{state} {damage.__name__}")
    files = sorted(path for path in (runs / state).rglob("[!.]*") if path.is_file())
    assert len(files) >= 11
    refused = set()
    for path in (each.relative_to(runs / state) for each in files):
        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree(runs / state, "run")
        damage("run" / path, rng)
        try:
            train("run", *SHORT)
        except RunError as error:
            assert path.name in str(error)
            refused.add(path.name)
            continue
        for name in MODEL_FILES:
            assert Path("run", name).read_bytes() == (runs / "finished" / name).read_bytes(), path
    assert refused <= {"index.pt", "run.json"}


def test_no_flipped_bit_anywhere_in_a_sealed_file_loads_as_other_content():
    content, path = {"weights": torch.arange(5.0), "step": 3}, Path("small.pt")
    save_sealed(content, path)
    whole = path.read_bytes()
    torch.testing.assert_close(torch.load(path, weights_only=True), content | {"format": 2})
    for offset in range(len(whole) - 21):  # The last bytes are the seal, and hold no content.
        changed = whole[offset] ^ 1 << offset % 8
        path.write_bytes(whole[:offset] + bytes([changed]) + whole[offset + 1 :])
        with pytest.raises(DamagedFile):
            load_verified(path)


def test_a_released_checkpoint_with_a_member_marked_as_a_folder_is_refused():
    path = REPOSITORY / "tests/fixtures/format-1/stopped/checkpoints/step-00000003.pt"
    content = bytearray(path.read_bytes())
    entry = content.rindex(b"PK\1\2", 0, content.rindex(b"/data/0"))
    content[entry + 38] ^= 0x10
    Path("marked.pt").write_bytes(content)
    with pytest.raises(DamagedFile):
        load_checkpoint(Path("marked.pt"))


def test_a_flipped_weight_in_a_backbone_folder_is_refused(runs, capsys):
    shutil.copytree(runs / "finished/backbone", "backbone")
    flip_at("backbone/model.safetensors", -7)
    assert main(["export", "weights=backbone", "onnx=false"]) == 2
    assert "model.safetensors is damaged" in capsys.readouterr().err


def test_a_finished_run_gets_its_missing_report_and_keeps_other_files(runs, train, capsys):
    shutil.copytree(runs / "finished", "run")
    Path("run/backbone/notes.txt").write_text("mine")
    assert (train("run", *SHORT, "log.report=true") / "report.html").exists()
    assert Path("run/backbone/notes.txt").read_text() == "mine"
    train("run", *SHORT, "log.report=true")
    assert "already finished" in capsys.readouterr().out


def test_weights_and_branches_fall_back_too_and_rename_nothing(runs, capsys):
    shutil.copytree(runs / "stopped", "source")
    newest = "source/checkpoints/step-00000003.pt"
    flip_at(newest, 5000)
    assert main(["export", "weights=source", "onnx=false"]) == 0
    assert "steps: 2 of 4" in Path("exported/README.md").read_text()
    assert list(series(simclr.train("resume=source", "device=cpu"))) == [3, 4]
    assert capsys.readouterr().err.count("step-00000003.pt is damaged") == 2
    assert main(["export", f"weights={newest}", "out=other"]) == 1 and os.path.exists(newest)


@pytest.mark.parametrize("bad", [b"\n", b"\xff{\n", b"[1]\n", b'{"step": "1"}\n', b'{"step": 9}\n'])
def test_a_bad_line_of_metrics_costs_no_other(runs, train, bad):
    shutil.copytree(runs / "stopped", "run")
    first, *others = Path("run/metrics.jsonl").read_bytes().splitlines(keepends=True)
    Path("run/metrics.jsonl").write_bytes(b"".join([first, bad, *others]))
    lines = RunFolder(train("run", *SHORT)).metrics()
    losses = {line["step"]: line["loss"] for line in lines if "loss" in line}
    assert losses == series(runs / "finished")


def test_a_long_history_keeps_every_score_its_last_lines_and_an_even_spread():
    history = metrics.History()
    for step in range(1, 200_001):
        history.add({"step": step, "loss": 1.0})
        if step % 777 == 0:
            history.add({"step": step, "effective_rank": 1.0})
    steps = [line["step"] for line in history.lines if "loss" in line]
    assert len(history.lines) - len(steps) == 200_000 // 777
    assert steps[0] == 1 and steps[-50:] == list(range(199_951, 200_001)) and len(steps) < 5000
    assert torch.tensor(steps).diff().max() <= 128


@pytest.mark.parametrize("content", ["", "model: {depth: [", "just words", "\0"])
def test_damage_in_another_run_does_not_stop_a_new_one(runs, train, content):
    shutil.copytree(runs / "stopped", "run")
    for name in ("config.yaml", "run.json"):
        Path("run", name).write_text(content)
    assert train("run", "resume=never", "train.stop_at_step=0").name == "run-2"


def test_a_damaged_shard_is_found_skipped_and_mended(pictures, train, capsys):
    pack = ["pack", f"data.root={pictures}/train", "out=shards", "images_per_shard=30"]
    pack.append("data.workers=0")
    assert main(pack) == 0
    shard, other = sorted(Path("shards").glob("*.tar"))
    whole, written = shard.read_bytes(), other.stat().st_mtime_ns
    source = sources("shards")["train"]
    _, offset, size = source.manifest.locators[4, :3].tolist()
    flip_at(shard, offset + size - 1)  # Pillow does not check the last bytes of a PNG.
    with pytest.raises(UnreadableImage, match="damaged in shard-000000"):
        source.stored(4)
    run = train("run", "data.root=shards", "train.steps=8")
    assert "green/04.png\tit is damaged" in (run / "skipped.tsv").read_text()
    assert main(["inspect", "data.root=shards", "data.workers=0"]) == 0
    assert "1 of 2 shards are whole" in capsys.readouterr().out
    assert main(pack) == 0
    assert shard.read_bytes() == whole and other.stat().st_mtime_ns == written

    index = Path(f"{shard}.json")
    index.write_text(index.read_text().replace('"green"', '"grden"', 1))
    with pytest.raises(DamagedFile, match=r"shard-000000.tar.json is damaged"):
        sources("shards")
    assert main(pack) == 0 and sources("shards")["train"].classes == ["green", "red"]

    cut(Path("shards/pack.json"), random.Random(0))
    assert main(pack) == 1 and "shards/pack.json is damaged" in capsys.readouterr().err
