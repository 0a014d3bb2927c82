"""What users see of a command: its run folder, its settings and its first losses in float64.

tests/fixtures/pinned.json holds them. Only the public interface is used, so the code is free to
move. After a change that is meant to alter a row, run this file as a program to write them again.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import yaml
from tiny import REPOSITORY, make_pictures, series

import simclr

FIXTURES = REPOSITORY / "tests/fixtures"
PINNED = FIXTURES / "pinned.json"
BRIEF = """
    device=cpu data.workers=0 train.precision=fp64 log.every=1 eval.every=0 log.report=false
    train.stop_at_step=3
"""
NARROW = "model.depth=1 projector.hidden_dim=16"
SMALL = f"{NARROW} model.image_size=32 model.width=24 model.heads=2 data.root=pictures"
COMMANDS = [
    "",
    "seed=1 train.epochs=auto",
    "recipe=demo data.root=pictures train.batch_size=20",
    "recipe=cifar10_cpu data.root=pictures",
    f"recipe=cifar10 {SMALL}",
    f"recipe=imagenet_vit_b16 {SMALL}",
    f"recipe=imagenet_vit_s16 {SMALL} train.batch_size=10 optim.lr=1e-4",
    f"recipe=imagenet_vit_b16_fast {SMALL} train.steps=4",
    f"data.root=pictures {NARROW}",
    f"data.root=pictures/train data.val_root=pictures/val augment.upright=false {NARROW}",
    f"data.root=pictures optim.name=adamw train.batch_size=8 model.image_size=28 {NARROW}",
    "data.root=pictures model.name=test_resnet projector.hidden_dim=16",
    f"data.root=pictures model.patch_size=7 views.small=2 {NARROW}",
    f"data.root=large.npy {NARROW} model.width=24 model.heads=2",
    f"data.root=tiles.npy {NARROW}",
    f"data.root=tiles.npy data.bands=[4,3,2] data.value_range=null {NARROW}",
    f"data.root=tiles.npy data.bands=all data.value_range=[0,9000] {NARROW}",
    "data.root=pictures model.init=exported",
    "data.root=pictures model.init=exported model.image_size=28 train.batch_size=10",
    "data.root=pictures model.init=exported model.trained_blocks=auto train.epochs=auto",
    "data.root=pictures model.init=exported model.trained_blocks=null optim.lr=1e-3",
    "data.root=pictures model.init=exported recipe=folder projector.hidden_dim=16",
    "data.root=tiles.npy model.init=exported",
    "data.root=tiles.npy model.init=exported data.bands=[2]",
    "resume=source train.epochs=5",
    "resume=source data.root=tiles.npy data.bands=null optim.lr=0.01 train.stop_at_step=3",
]


def make_inputs():
    make_pictures(Path("pictures"))
    shutil.copytree(FIXTURES / "released/exported", "exported")
    shutil.copy(FIXTURES / "format-1-bands/tiles.npy", ".")
    np.save("large.npy", np.random.default_rng(0).integers(0, 256, (5, 130, 130, 3), np.uint8))
    source = f"{BRIEF} recipe=demo data.root=pictures {NARROW} run_dir=source train.stop_at_step=1"
    simclr.train(*source.split())


def seen(command):
    folder = simclr.train(*BRIEF.split(), *command.split())
    text = (folder / "config.yaml").read_text().replace(os.getcwd(), ".")
    settings = {}
    for name, value in yaml.safe_load(text).items():
        is_group = isinstance(value, dict)
        settings |= {f"{name}.{key}": value[key] for key in value} if is_group else {name: value}
    return str(folder), settings, list(series(folder).values())


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pinned")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        make_inputs()
    return folder


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_keeps_its_folder_settings_and_losses(command, inputs, monkeypatch):
    monkeypatch.chdir(inputs)
    pinned = json.loads(PINNED.read_text())
    expected = pinned[command]
    folder, settings, losses = seen(command)
    assert folder == expected["folder"]
    assert settings.items() >= (pinned[""]["settings"] | expected["settings"]).items()
    # Fresh weights are drawn in fp32, with last bits that depend on the CPU.
    assert losses and losses == pytest.approx(expected["losses"], rel=1e-4)


if __name__ == "__main__":
    rows = {}
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        make_inputs()
        for each in COMMANDS:
            name, values, curve = seen(each)
            # The first row has every setting, and the others have those that differ from it.
            first = rows[""]["settings"] if each else {}
            values = {key: value for key, value in values.items() if first.get(key, ...) != value}
            rows[each] = {"folder": name, "settings": values, "losses": curve}
    lines = [f"{json.dumps(each)}: {json.dumps(row)}" for each, row in rows.items()]
    PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
