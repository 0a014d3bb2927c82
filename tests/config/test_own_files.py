"""Settings in a user's own files, in each way that Hydra's documentation describes."""

import re
from pathlib import Path

import pytest
import yaml
from tiny import SETTINGS, assert_bit_identical, saved_steps

import simclr
from simclr.cli import main
from simclr.config.compose import compose_request
from simclr.files import write_atomically

OWN = "data:\n  root: ${oc.env:DATA}/a,b (1)\noptim:\n  lr: 3e-4\n  name: muon\n"
GLOBAL = "# @package _global_\n"


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.mark.parametrize(
    ("files", "typed"),
    [
        ({"c/mine.yaml": OWN}, "--config-dir=c --config-name=mine recipe=folder"),
        ({"c/config.yaml": f"recipe: folder\n{OWN}"}, "--config-path=c"),
        (
            {"c/mine.yaml": f"defaults: [train, override recipe: folder, _self_]\n{OWN}"},
            "--config-path=c --config-name=mine.yaml",
        ),
        (
            {"c/recipe/mine.yaml": f"{GLOBAL}defaults: [folder, _self_]\nrecipe: mine\n{OWN}"},
            "--config-dir=c recipe=mine",
        ),
        (
            {"c/experiment/a.yaml": f"{GLOBAL}defaults: [override /recipe: folder]\n{OWN}"},
            "--config-dir=c +experiment=a",
        ),
        (
            {"c/experiment/a.yaml": GLOBAL + OWN},
            "hydra.searchpath=[file://c] +experiment=a recipe=folder",
        ),
    ],
)
def test_a_files_keys_count_as_typed_even_where_they_equal_the_recipes(files, typed, monkeypatch):
    monkeypatch.setenv("DATA", "/data")
    write(files)
    ours = compose_request([*typed.split(), "seed=4"])
    plain = [
        "data.root=/data/a,b (1)",
        "optim.lr=3e-4",
        "optim.name=muon",
        "recipe=folder",
        "seed=4",
    ]
    expected = compose_request(plain)
    assert (ours.settings, ours.overrides) == (expected.settings, expected.overrides)


def test_interpolations_see_the_recipe_the_command_line_and_a_files_own_keys():
    text = "paths: {top: /t}\nrun_dir: ${paths.top}/${seed}-${train.batch_size}\nseed: 1\n"
    write({"c/config.yaml": text + "data: {root: x, val_root: '${data.root}/val'}"})
    settings = compose_request(["--config-path=c", "seed=2", "data.root=café"]).settings
    assert (settings["run_dir"], settings["data.val_root"]) == ("/t/2-384", "café/val")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optim: {lrr: 1}", "no key optim.lrr. Did you mean optim.lr"),
        ("opt: {lr: 1}\nloss: {temperature: '${optim.lr}'}", "no key opt.lr"),
        ("data: /mine\nrun_dir: ${data.root}", "no key data"),
        ("train: {epochs: 5}\ntrain.epochs: 7", "both nested and with dots"),
        ("lr: 1", "Did you mean optim.lr"),
        ("optim: {lr: fast}", "optim.lr is not valid"),
        ("seed: ${oc.env:NOT_SET_ANYWHERE}", "seed in your config files has no value"),
        ("seed: ???", "seed in your config files has no value"),
        ("seed: [", "Hydra cannot compose config"),
        ("recipe: foldr", "Did you mean folder"),
        ("hydra: {run: {dir: there}}", "Set run_dir"),
    ],
)
def test_a_mistake_in_a_file_is_named(text, message):
    write({"c/config.yaml": text})
    with pytest.raises(simclr.Error, match=message):
        compose_request(["--config-path=c"])


def test_a_typed_recipe_wins_over_a_files():
    write({"c/config.yaml": "recipe: folder"})
    assert compose_request(["--config-path=c", "recipe=demo"]).settings["recipe"] == "demo"


def test_a_runs_config_starts_another_and_an_edit_is_never_ignored(unbroken):
    assert main(["train", "--config-path", str(unbroken), "device=cpu", "data.workers=0"]) == 0
    (again,) = Path("runs").iterdir()
    assert_bit_identical(again, unbroken)

    config = yaml.safe_load((unbroken / "config.yaml").read_text())
    config["train"]["stop_at_step"] = 1
    write({"c/config.yaml": yaml.safe_dump(config | {"run_dir": "fixed"})})
    simclr.train("--config-path=c")
    write({"c/config.yaml": yaml.safe_dump(config | {"run_dir": "fixed", "seed": 9})})
    with pytest.raises(simclr.Error, match=r"seed=9 \(stored: 3\)"):
        simclr.train("--config-path=c")


def test_a_sweep_outlives_a_failing_job_and_ends_with_a_table(pictures, capsys):
    typed = [*SETTINGS, "train.steps=2", "eval.every=2", f"data.root=absent,{pictures}"]
    assert main(["train", "-m", *typed, "optim.lr=0.1,0.2"]) == 1
    said = capsys.readouterr()
    assert f"job        4 of 4: optim.lr=0.2 data.root={pictures}" in said.out
    assert re.search(r"runs/demo-\w+ +16 .*optim.lr=0.2\n", said.out) and "raw pixels" in said.out
    assert "2 of 4 jobs failed" in said.err
    assert [saved_steps(folder) for folder in Path("runs").glob("demo-*")] == [[2], [2]]


def test_two_writes_into_one_folder_do_not_share_a_temporary_file():
    """Parallel jobs of a sweep may end at the same moment."""
    with write_atomically(Path("one")) as one, write_atomically(Path("other")) as other:
        one.write(b"1")
        other.write(b"2")
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"one": "1", "other": "2"}
