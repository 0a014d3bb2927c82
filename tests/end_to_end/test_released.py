"""Today's code gives the numbers, names and files that the first release gave.

Everything that is expected here was written by that release: see tests/fixtures/README.md.
"""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from tiny import REPOSITORY, last_checkpoint, series

from simclr.cli import main

FIXTURES = REPOSITORY / "tests/fixtures"
RELEASED = FIXTURES / "released"
ON_THE_IMAGES = "device=cpu data.workers=0 data.root=images.npz train.precision=fp64"


def read_json(path):
    return json.loads(Path(path).read_text())


CURVES = read_json(RELEASED / "curves.json")
NAMES = read_json(RELEASED / "names.json")


@pytest.fixture(autouse=True)
def _copy_the_inputs(tmp_path, monkeypatch):
    """Default names depend on the paths as they were typed, so the commands use relative ones."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(RELEASED / "images.npz", "images.npz")
    shutil.copytree(RELEASED / "exported", "exported")
    shutil.copytree(FIXTURES / "format-1/pictures", "pictures")
    shutil.copytree(FIXTURES / "format-1/stopped", "pretrained")


def run(command):
    assert main(command.split()) == 0


def assert_follows(curve, tolerance):
    for name in ("loss", "grad_norm"):
        expected = dict(enumerate(curve[name], start=1))
        actual = series(curve["folder"], name)
        assert actual == pytest.approx(expected, abs=tolerance, rel=tolerance), name


def assert_same_timm_folder(folder, expected):
    assert read_json(f"{folder}/config.json") == read_json(expected / "config.json")
    ours, theirs = (
        timm.create_model(f"local-dir:{path}", pretrained=True).state_dict()
        for path in (folder, expected)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)


def assert_holds_the_released_result(actual, expected):
    """A result has gained keys since, but each that it had is the same."""
    for key, value in expected.items():
        if key in ("start", "untrained"):
            assert_holds_the_released_result(actual[key], value)
        elif key == "settings":  # The probe's C is now chosen on other images.
            assert actual[key] | {"C": None} == value | {"C": None}
        else:
            assert actual[key] == value, key


def assert_same_embeddings(path):
    with np.load(path) as ours, np.load(RELEASED / "embeddings.npz") as theirs:
        assert ours.files == [*theirs.files, "labels"]
        np.testing.assert_array_equal(ours["paths"], theirs["paths"], strict=True)
        assert ours["embeddings"].dtype == theirs["embeddings"].dtype
        np.testing.assert_allclose(ours["embeddings"], theirs["embeddings"], rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", CURVES)
def test_the_loss_and_gradient_norm_follow_the_released_curves(name):
    # Fresh weights are drawn in fp32, with last bits that depend on the CPU, so these are stored.
    curve = CURVES[name]
    shutil.copytree(RELEASED / "step-0" / name, curve["folder"])
    run(curve["command"])
    assert_follows(curve, 1e-12)


def test_a_seed_draws_the_released_weights():
    curve = CURVES["adamw"]
    # The command leaves this key to the demo recipe, which had timm's start in that release.
    run(f"{curve['command']} model.structured_start=false train.stop_at_step=0 run_dir=new")
    ours, theirs = last_checkpoint("new"), last_checkpoint(RELEASED / "step-0/adamw")
    torch.testing.assert_close(ours["model"], theirs["model"], rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", NAMES)
def test_a_command_keeps_its_default_names(name):
    run(NAMES[name]["command"])
    written = [*Path().glob("runs/*"), *Path().rglob("eval-*.json")]
    expected = NAMES[name]["paths"]
    if name in ("finetune", "preset"):  # A new classifier's folder has another hash.
        written = [re.sub(r"^(runs/\w+)-.*", r"\1", str(path)) for path in written]
        expected = [re.sub(r"^(runs/\w+)-.*", r"\1", path) for path in expected]
    assert sorted(map(str, written)) == expected


def test_a_stopped_fine_tuning_continues_to_the_released_classifier_and_result():
    curve = CURVES["finetune"]
    folder = Path(shutil.copytree(RELEASED / "stopped-finetune", curve["folder"]))
    logged = (folder / "metrics.jsonl").read_text()
    run(curve["command"])
    # The lines hold timings, so a run that began again would not write the same ones.
    assert (folder / "metrics.jsonl").read_text().startswith(logged)
    assert_follows(curve, 1e-12)
    assert_same_timm_folder(folder / "classifier", RELEASED / "classifier")
    [result] = RELEASED.glob("eval-finetune-*.json")
    expected = read_json(result)
    # The release did not have these keys.
    expected["settings"]["augment"] |= {"keep_aspect": True, "upright": True, "band_gain": 0.1}
    assert_holds_the_released_result(read_json(f"pretrained/{result.name}"), expected)


def test_a_later_key_names_a_fine_tuning_only_where_it_is_set():
    curve = CURVES["finetune"]
    shutil.copytree(RELEASED / "stopped-finetune", curve["folder"])
    turned = f"{curve['command']} augment.upright=false"
    assert main(f"{turned} run_dir={curve['folder']}".split()) == 2
    run(turned)
    assert len(list(Path("runs").iterdir())) == 2


@pytest.mark.parametrize(("protocol", "more"), [("knn", ""), ("linear", "baseline=true")])
def test_frozen_features_get_the_released_result(protocol, more):
    run(f"eval protocol={protocol} weights=pretrained {ON_THE_IMAGES} {more}")
    [result] = RELEASED.glob(f"eval-{protocol}-*.json")
    assert_holds_the_released_result(read_json(f"pretrained/{result.name}"), read_json(result))


def test_an_export_is_the_released_one_and_quotes_the_released_results():
    def scores(folder):
        return [line for line in (folder / "README.md").read_text().splitlines() if "top-1" in line]

    for result in RELEASED.glob("eval-*.json"):
        shutil.copy(result, "pretrained")
    run("export weights=pretrained onnx=false out=again")
    assert_same_timm_folder("again", RELEASED / "exported")
    assert scores(Path("again")) == scores(RELEASED / "exported")


@pytest.mark.parametrize("weights", ["pretrained", "exported"])
def test_a_run_and_its_exported_folder_give_the_released_embeddings(weights):
    run(f"embed weights={weights} {ON_THE_IMAGES}")
    assert_same_embeddings("embeddings.npz")


def test_a_classifier_folder_is_exported_whole_and_opens_as_a_backbone():
    shutil.copytree(RELEASED / "classifier", "classifier")
    run("export weights=classifier onnx=false out=again")
    assert_same_timm_folder("again", RELEASED / "classifier")
    run(f"embed weights=classifier {ON_THE_IMAGES}")
    classifier = timm.create_model("local-dir:classifier", pretrained=True)
    assert np.load("embeddings.npz")["embeddings"].shape[1] == classifier.num_features
