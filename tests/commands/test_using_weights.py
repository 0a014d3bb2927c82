"""embed, export and model.init, with our weights and with the hub's."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from processes import module
from tiny import SETTINGS, last_checkpoint, series

import simclr
from simclr.cli import main
from simclr.commands import export
from simclr.errors import SettingsError
from simclr.runs.weights import backbone_of

HUB_MODEL = "resnet18.a1_in1k"
NO_MODEL = [setting for setting in SETTINGS if not setting.startswith("model.")]


@torch.no_grad()
def with_plain_timm(name, paths, **arguments):
    model = timm.create_model(name, pretrained=True, **arguments).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = torch.stack([prepare(simclr.read_image(path)) for path in paths])
    return images.numpy(), model(images).numpy()


@pytest.mark.parametrize("part", ["", "backbone", "checkpoints/step-00000020.pt"])
def test_embed_equals_plain_timm_and_leaves_out_the_unreadable(unbroken, messy, part):
    root = messy / "images"
    typed = [f"weights={unbroken / part}", f"data.root={root}", "features=backbone"]
    assert main(["embed", *typed, "device=cpu"]) == 0
    written = np.load("embeddings.npz", allow_pickle=False)
    paths = [root / path for path in written["paths"]]
    assert len(set(paths)) == 44
    # A second page is an image too. timm is given a file that holds it alone.
    (second_page,) = np.flatnonzero(written["frames"] == 1)
    with Image.open(paths[second_page]) as pages:
        pages.seek(1)
        pages.save("second_page.png")
    paths[second_page] = Path("second_page.png")
    _, expected = with_plain_timm(f"local-dir:{unbroken}/backbone", paths)
    np.testing.assert_allclose(written["embeddings"], expected, rtol=0, atol=1e-4)
    assert Path("embeddings.skipped.tsv").read_text().count("broken/") == 4


def test_embed_keeps_two_roots_apart_and_stops_when_most_images_are_gone(unbroken, pictures):
    shutil.copytree(pictures, "copy")
    typed = ["embed", f"weights={unbroken}", "data.root=copy/train", "data.val_root=copy/val"]
    assert main(typed) == 0
    for path in Path("copy/train/red").iterdir():
        path.write_bytes(b"")
    assert main(typed) == 1
    paths = np.load("embeddings.npz")["paths"].tolist()
    assert len(set(paths)) == 62 and paths[-1] == "../val/red/05.png"


def test_export_gives_timm_onnx_and_a_card(train, pictures):
    runtime = module("onnxruntime")
    run = train("run", "eval.every=4", "train.stop_at_step=4")
    assert main(["eval", "weights=run", "device=cpu"]) == 0
    assert main(["export", "weights=run", "onnx=true"]) == 0
    path = pictures / "val/red/00.png"
    _, expected = with_plain_timm("local-dir:exported", [path])
    session = runtime.InferenceSession("exported/model.onnx")
    (actual,) = session.run(["features"], {"pixels": np.asarray(simclr.read_image(path))[None]})
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)
    card = Path("exported/README.md").read_text()
    score = json.loads((run / "eval-knn.json").read_text())["balanced_accuracy"]
    monitored = series(run, "knn_balanced_accuracy")[4]
    for text in ("recipe: demo", "steps: 4 of 20", f"during training: {monitored:.1%}"):
        assert text in card
    assert f"knn balanced accuracy on {pictures.name}: {score:.1%}" in card
    assert str(pictures) not in card
    assert main(["export", "weights=run"]) == 2


def test_an_export_that_differs_is_not_written(unbroken, monkeypatch, capsys):
    write = export.write_timm_folder

    def faulty(tensors, *rest):
        write(tensors | {"norm.bias": tensors["norm.bias"] + 0.01}, *rest)

    monkeypatch.setattr(export, "write_timm_folder", faulty)
    assert main(["export", f"weights={unbroken}", "onnx=false"]) == 1
    assert "off by 0.01" in capsys.readouterr().err and os.listdir() == []


def test_init_brings_its_architecture_and_normalisation(train, pictures):
    source = train("source", "train.steps=2", "train.precision=fp32", "model.mean=[0.1,0.2,0.3]")
    typed = [*NO_MODEL, f"data.root={pictures}", "train.stop_at_step=0", "train.precision=fp32"]
    given = backbone_of(last_checkpoint(source)["model"])
    same = last_checkpoint(simclr.train(*typed, "model.init=source"))
    torch.testing.assert_close(backbone_of(same["model"]), given, rtol=0, atol=0)
    assert same["settings"]["model.mean"] == [0.1, 0.2, 0.3] and same["step"] == 0

    typed += ["model.init=source/backbone", "model.image_size=32"]
    positions = last_checkpoint(simclr.train(*typed))["model"]["backbone.pos_embed"]
    expected = timm.layers.resample_abs_pos_embed(given["pos_embed"].float(), [4, 4])
    torch.testing.assert_close(positions.float(), expected)
    with pytest.raises(SettingsError, match="exceeds the 2 blocks"):
        simclr.train(*typed, "model.depth=3")
    shutil.rmtree("source")
    assert 1 in series(simclr.train(*typed, "train.stop_at_step=1"))
    (run,) = (path.parent.parent for path in Path("runs").glob("*/checkpoints/*01.pt"))
    assert main(["report", f"weights={run}", "device=cpu"]) == 0


def test_a_model_from_the_hub(pictures):
    paths = sorted(pictures.glob("val/*/*"))
    try:
        _, expected = with_plain_timm(HUB_MODEL, paths, num_classes=0)
    except Exception as error:
        pytest.skip(f"the model hub is out of reach: {error}")
    typed = [f"weights={HUB_MODEL}", f"data.root={pictures}/val", "train.micro_batch_size=6"]
    assert main(["embed", *typed, "device=cpu"]) == 0
    np.testing.assert_allclose(np.load("embeddings.npz")["embeddings"], expected, atol=1e-4)
    assert main(["eval", *typed, "device=cpu"]) == 0
    assert json.loads(next(Path().glob("eval-knn-*.json")).read_text())["images"] == 12

    more = ["train.precision=fp32", "train.steps=1", "optim.lr=1e-6", "model.image_size=64"]
    run = simclr.train(*NO_MODEL, f"data.root={pictures}", f"model.init={HUB_MODEL}", *more)
    ours, theirs = (
        timm.create_model(n, pretrained=True) for n in (f"local-dir:{run}/backbone", HUB_MODEL)
    )
    torch.testing.assert_close(ours.conv1.weight, theirs.conv1.weight, rtol=0, atol=1e-5)
