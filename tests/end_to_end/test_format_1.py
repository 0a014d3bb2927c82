"""Runs that were stored in format 1 continue from the same command, on each kind of source."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from processes import module
from tiny import REPOSITORY, series

from simclr.cli import main
from simclr.config.commands import SCHEMAS
from simclr.config.settings import flatten
from simclr.runs.checkpoints import load_checkpoint

STORED = REPOSITORY / "tests/fixtures/format-1-sources"
COMMANDS = json.loads((STORED / "commands.json").read_text())


@pytest.fixture(autouse=True)
def _work_in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize("name", COMMANDS)
def test_the_same_command_continues_with_the_same_losses(name, capsys, monkeypatch):
    # The stored scores are of the backbone's own features.
    monkeypatch.setattr("simclr.runs.ending.fit_readout", lambda *_: None)
    if name == "parquet":
        module("pyarrow")
    stored = COMMANDS[name]
    folder = Path(stored["folder"])
    logged = (folder / "metrics.jsonl").read_text()
    assert main(stored["command"].split()) == 0
    # The lines hold timings, so a run that began again would not write the same ones.
    assert (folder / "metrics.jsonl").read_text().startswith(logged)
    assert list(series(folder).values()) == pytest.approx(stored["losses"], rel=1e-10)
    if name != "adapt":  # Only its training images have labels, which are now cross-validated.
        assert list(series(folder, "knn_top1").values())[-1:] == stored["knn_top1"]
    assert "have changed" not in capsys.readouterr().out

    assert main(stored["command"].split()) == 0
    assert len(list(Path("runs").iterdir())) == len(COMMANDS)


@pytest.mark.parametrize("name", ["folder", "list"])
def test_its_fingerprint_still_notices_another_image(name, capsys):
    shutil.copy("pictures/train/a/0.png", "pictures/test/b/9.png")
    assert main(COMMANDS[name]["command"].split()) == 2
    assert "test/b/9.png" in capsys.readouterr().err


def test_every_stored_checkpoint_opens_with_every_key():
    """A key without a line in migrate.ADDED_KEYS would get today's value."""
    paths = list(STORED.parent.rglob("step-*.pt"))
    assert len(paths) >= 20
    for path in paths:
        settings = load_checkpoint(path)["settings"]
        schema = SCHEMAS["train" if "recipe" in settings else "eval"]
        assert settings.keys() == flatten(schema()).keys(), path


def test_another_setting_does_not_find_a_stored_fine_tuning():
    assert main([*COMMANDS["finetune"]["command"].split(), "optim.lr=0.002"]) == 0
    assert len(list(Path().glob("runs/finetune-*"))) == 2
