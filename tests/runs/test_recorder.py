"""What a run leaves for its user."""

import math
import shutil
import sys

import on_ranks
import pytest
import timm
import torch
from reference import tiny_config
from tiny import (
    REPOSITORY,
    assert_bit_identical,
    command,
    last_checkpoint,
    metrics,
    names_and_labels,
    series,
    single_process,
    sources,
)

import simclr
from simclr.config.settings import with_settings
from simclr.data.images.decode import opened
from simclr.evaluation.features import Extractor
from simclr.model.backbone import Network
from simclr.model.spec import ModelSpec
from simclr.runs.weights import backbone_of

PLAIN_TIMM = """
import sys, timm, torch
from PIL import Image

for name in sys.argv[2:]:
    model = timm.create_model(f"local-dir:{name}/backbone", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    torch.save(model(prepare(Image.open(sys.argv[1]))[None]), f"{name}.pt")
assert "simclr" not in sys.modules
"""


def test_plain_timm_gives_the_trainers_features(train, pictures, tmp_path):
    models = {"vit": ["model.heads=4"], "resnet": on_ranks.RESNET}
    picture = pictures / "val/red/00.png"
    for name, model in models.items():
        train(name, *model, "train.steps=3", "eval.crop_fraction=0.8")
    result = command([sys.executable, "-c", PLAIN_TIMM, picture, *models], tmp_path)
    assert result.returncode == 0, result.stderr
    for name, model in models.items():
        config = tiny_config(pictures, *model)
        backbone = Network(config.model, config.projector, 0).double().backbone
        backbone.load_state_dict(backbone_of(last_checkpoint(name)["model"]))
        preprocessing = ModelSpec.of_run(
            with_settings(config, {"eval.crop_fraction": 0.8})
        ).preprocessing
        extractor = Extractor(backbone, preprocessing, "fp64", 1, 0, single_process())
        with opened(str(picture), config.data) as image:
            ours = extractor.embed(preprocessing.view(image)[None])
        theirs = torch.load(f"{name}.pt", weights_only=True)
        torch.testing.assert_close(theirs, ours.float(), rtol=0, atol=1e-5)
        exported = timm.create_model(f"local-dir:{name}/backbone", pretrained=True)
        timm.models.load_checkpoint(exported, f"{name}/backbone/model.safetensors", strict=True)


def test_the_run_folder(unbroken):
    # Other tests may have evaluated this run already.
    assert {path.name for path in unbroken.iterdir() if not path.match("eval-*.json")} == {
        *("backbone", "checkpoints", "config.yaml", "index.pt", "metrics.jsonl"),
        *(".lock", "run.json", "tensorboard", "train.log"),
    }
    line = metrics(unbroken)[0]
    assert line.keys() >= {"loss", "grad_norm", "images_per_second", "pair_accuracy", "data_wait"}
    assert (line["step"], line["chance_loss"], line["lr"]) == (1, math.log(23), 0.003 / 5)
    log = (unbroken / "train.log").read_text()
    for text in ("50 train (2 classes) in", "micro-batch 12", "step 20/20", "timm.create_model("):
        assert text in log
    names = last_checkpoint(unbroken)["model"]
    assert not [name for name in names if "module." in name or "_orig_mod." in name]


def test_evaluation_does_not_change_the_run(train):
    watched = train("watched", *on_ranks.EXACT)
    assert list(series(watched, "knn_top1")) == [0, 6, 12, 18, 20]
    assert series(watched) == series(train("plain", *on_ranks.EXACT, "eval.every=0"))


def test_a_missing_backbone_is_exported_again(unbroken):
    shutil.copytree(unbroken, "run", ignore=shutil.ignore_patterns("backbone"))
    run = simclr.train("run_dir=run", "device=cpu")
    weights = "backbone/model.safetensors"
    assert (run / weights).read_bytes() == (unbroken / weights).read_bytes()
    assert_bit_identical(run, unbroken)


def test_the_caller_keeps_its_random_state_and_threads(train):
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    train("run", "train.steps=1")
    assert torch.equal(torch.get_rng_state(), state) and torch.get_num_threads() == threads


def test_shards_stored_in_format_1_open():
    fixture = REPOSITORY / "tests/fixtures/format-1"
    packed, files = (sources(fixture / name)["train"] for name in ("shards", "pictures"))
    assert names_and_labels(packed) == names_and_labels(files)
    assert packed.stored(3) == (fixture / "pictures/b/1.png").read_bytes()


def test_a_run_stored_in_format_1_continues():
    fixture = REPOSITORY / "tests/fixtures/format-1"
    shutil.copytree(fixture / "stopped", "run")
    run = simclr.train("run_dir=run", "device=cpu", f"data.root={fixture / 'pictures'}")
    assert series(run) == pytest.approx(series(fixture / "finished"), abs=1e-9)
    stored, ours = (
        timm.create_model(f"local-dir:{folder}/backbone", pretrained=True).state_dict()
        for folder in (fixture / "finished", run)
    )
    torch.testing.assert_close(ours, stored)
