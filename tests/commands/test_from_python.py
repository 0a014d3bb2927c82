"""The Python interface, and putting a backbone to use."""

import csv
import functools
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from processes import module
from tiny import REPOSITORY, SETTINGS, assert_bit_identical, assert_same_losses, series

import simclr
from simclr.cli import main
from simclr.model.spec import ModelSpec
from simclr.model.timm_folder import write_timm_folder

ON_CPU = ["device=cpu", "data.workers=0"]


def run(*typed):
    assert main([*map(str, typed)]) == 0


def rows_of(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def image_folders(pictures, **options):
    return {
        split: torchvision.datasets.ImageFolder(pictures / split, **options)
        for split in ("train", "val")
    }


@pytest.mark.parametrize("kind", ["pillow", "tensors", "paths", "mappings"])
def test_a_data_set_gives_the_run_of_its_files(pictures, unbroken, kind):
    data = image_folders(pictures)["train"]
    if kind == "tensors":
        data.transform = torchvision.transforms.PILToTensor()
    elif kind == "paths":
        data = [Path(path) for path, _ in data.samples]
    elif kind == "mappings":
        data = [{"name": "x", "photo": image, "label": label} for image, label in data]
    assert series(simclr.train(*SETTINGS, data=data)) == series(unbroken)


def test_a_call_resumes_its_run_on_two_processes_and_other_data_starts_another(pictures, unbroken):
    data = image_folders(pictures)
    folder = simclr.train(*SETTINGS, "train.stop_at_step=5", data=data)
    assert simclr.train(*SETTINGS, "launch.nproc=2", data=image_folders(pictures)) == folder
    assert_same_losses(folder, unbroken)
    assert "12 val (2 classes)" in (folder / "train.log").read_text()
    assert simclr.train(*SETTINGS, "train.stop_at_step=1", data=data["train"]) != folder
    with pytest.raises(simclr.Error, match=r"passed as data=. Pass them again"):
        simclr.evaluate(f"weights={folder}", *ON_CPU)


def test_arrays_in_memory_train_and_are_scored(arrays):
    with np.load(arrays) as stored:
        data = {
            split: (stored[f"{split}_images"], stored[f"{split}_labels"])
            for split in ("train", "val")
        }
    typed = [*SETTINGS, "train.steps=2"]
    from_file = simclr.train(*typed, f"data.root={arrays}")
    assert_bit_identical(simclr.train(*typed, data=data), from_file)
    assert_bit_identical(simclr.train(*typed, data=torch.tensor(data["train"][0])), from_file)
    score = simclr.evaluate(f"weights={from_file}", "out=score.json", *ON_CPU)
    assert score == json.loads(Path("score.json").read_text())
    assert simclr.evaluate(f"weights={from_file}", *ON_CPU, data=data)["top1"] == score["top1"]


def test_a_factory_runs_only_when_it_is_typed(pictures, unbroken, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    Path("my_images.py").write_text(
        "import torchvision\n"
        f"def load(): return torchvision.datasets.ImageFolder({str(pictures / 'train')!r})"
    )
    typed = [*SETTINGS, "data.root=python:my_images:load", "run_dir=run"]
    run("train", *typed, "train.stop_at_step=3", "data.workers=1")
    with pytest.raises(simclr.Error, match="called only if you name it"):
        simclr.train("run_dir=run")
    with pytest.raises(simclr.Error, match="called only if you name it"):
        simclr.evaluate("weights=run")
    assert_bit_identical(simclr.train(*typed), unbroken)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: simclr.train(data), "Pass images as data="),
        (lambda data: simclr.train(data=iter(data)), "A stream cannot be resumed"),
        (lambda data: simclr.train("data.root=x", data=data), "not both"),
        (lambda data: simclr.train(data=[1, 2]), "not int"),
        (lambda data: simclr.train(data=(data, [1])), "50 images and 1 labels"),
        (lambda data: simclr.train("data.root=python:nowhere:load"), "Cannot find python:nowhere"),
        (lambda data: simclr.evaluate("model.depth=2"), "has no key model.depth. It is for train"),
        (lambda data: simclr.read_image("absent.png"), "Cannot read absent.png"),
        (lambda data: simclr.load("absent"), "must be a run"),
    ],
)
def test_every_mistake_is_the_one_error(pictures, call, message):
    with pytest.raises(simclr.Error, match=message):
        call(image_folders(pictures)["train"])


def test_random_transforms_are_refused(pictures):
    data = image_folders(pictures, transform=torchvision.transforms.RandomCrop(8))
    with pytest.raises(simclr.Error, match="differs each time"):
        simclr.train(*SETTINGS, data=data)


def test_a_loaded_backbone_gives_the_features_of_embed(pictures, unbroken):
    parquet = module("pyarrow.parquet")
    for out in ("all.npz", "all.parquet"):
        run(
            "embed",
            f"weights={unbroken}",
            f"out={out}",
            "patches=true",
            "features=backbone",
            *ON_CPU,
        )
    expected = np.load("all.npz")
    paths = [pictures / name for name in expected["paths"]]
    assert expected["labels"].tolist() == [path.parent.name for path in paths]
    table = parquet.read_table("all.parquet").to_pydict()
    for array, column in {"paths": "path", "labels": "label", "embeddings": "embedding"}.items():
        np.testing.assert_array_equal(table[column], expected[array])
    np.testing.assert_array_equal(table["patches"], expected["patches"])

    backbone = simclr.load(unbroken)
    embed = functools.partial(backbone.embed, features="backbone")
    np.testing.assert_allclose(embed(paths), expected["embeddings"], atol=1e-5)
    np.testing.assert_allclose(backbone.embed(paths, patches=True), expected["patches"], atol=1e-5)
    with Image.open(paths[0]) as image:
        pixels = np.array(image)
        for one in (image, pixels, [torch.tensor(pixels).permute(2, 0, 1) / 255], str(paths[0])):
            np.testing.assert_allclose(embed(one), expected["embeddings"][:1], atol=1e-5)
    tokens = backbone.model.forward_features(backbone.transform(pixels)[None]).detach()
    np.testing.assert_allclose(expected["patches"][0, 0, 1], tokens[0, 2], atol=1e-5)


def test_predictions_are_as_right_as_eval_says_and_stay_text(pictures, unbroken):
    shutil.copytree(pictures, "set")
    for split in ("train", "val"):
        Path("set", split, "red").rename(f"set/{split}/=red")
    typed = [f"weights={unbroken}", "data.root=set", *ON_CPU]
    tuning = ["protocol=finetune", "train.steps=60", "train.batch_size=12", "run_dir=tuned"]
    score = simclr.evaluate(*typed, *tuning)
    Path("set/val/green/broken.png").write_text("no picture")
    run("predict", "weights=tuned/classifier", "data.root=set/val", *ON_CPU)
    rows = rows_of("predictions.csv")
    assert list(rows[0])[:3] == ["path", "label", "confidence"] and len(rows) == 12
    assert rows[0]["path"] == "./=red/00.png"
    assert (
        {row["label"] for row in rows} == {row["runner_up"] for row in rows} == {"'=red", "green"}
    )
    right = [Path(row["path"]).parent.name == row["label"].lstrip("'") for row in rows]
    assert np.mean(right) == score["top1"]
    assert all(0.5 <= float(row["confidence"]) <= 1 for row in rows)
    assert "broken.png" in Path("predictions.skipped.tsv").read_text()
    assert main(["predict", typed[0], "data.root=set/val"]) == 2


@pytest.mark.parametrize(
    ("architecture", "kind"),
    [
        ("vit_tiny_patch16_224", "ViTModel"),
        ("vit_small_patch14_dinov2", "Dinov2Model"),
        ("vit_small_patch14_reg4_dinov2", "Dinov2WithRegistersModel"),
    ],
)
@torch.no_grad()
def test_transformers_loads_an_export_with_its_processor(pictures, unbroken, architecture, kind):
    transformers = module("transformers")
    given = ModelSpec.of_description(json.loads((unbroken / "backbone/config.json").read_text()))
    spec = ModelSpec(architecture, given.arguments, given.preprocessing)
    noise = torch.Generator().manual_seed(0)
    tensors = {
        name: value + 0.2 * torch.randn(value.shape, generator=noise)
        for name, value in spec.build().state_dict().items()
    }
    Path("source").mkdir()
    write_timm_folder(tensors, spec, Path("source"))
    run("export", "weights=source", "format=transformers", "onnx=false")
    model, missed = transformers.AutoModel.from_pretrained("exported", output_loading_info=True)
    assert type(model).__name__ == kind and not any(missed.values())
    with Image.open(pictures / "val/red/00.png") as photo:
        image = photo.resize((16, 16))  # The two libraries round differently as they resize.
    inputs = transformers.AutoImageProcessor.from_pretrained("exported")(image, return_tensors="pt")
    expected = simclr.load("source").embed(image)
    np.testing.assert_allclose(model(**inputs).last_hidden_state[:, 0], expected, atol=1e-4)
    np.testing.assert_allclose(simclr.load("exported").embed(image), expected, atol=1e-4)


def test_the_manuals_examples_run(pictures, unbroken, capsys):
    module("transformers")
    shutil.copytree(pictures, "pictures")
    shutil.copytree(unbroken, "runs/mine")
    train = simclr.train
    page = (REPOSITORY / "docs/python.md").read_text()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(simclr, "train", lambda *typed, **data: train(*SETTINGS, **data))
        names = {}
        for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
            exec(example, names)
    assert names["maps"][-1].shape == (1, 16, 6, 4)
    assert names["table"]["rows"][0]["name"] == "runs/mine"
    np.testing.assert_allclose(names["pooled"].detach(), names["plain"][:1], atol=1e-5)
    np.testing.assert_allclose(names["read_out"].detach(), names["features"][:1], atol=1e-4)
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out.endswith(f"simclr-vit {simclr.__version__}\n")


def test_neighbours_finds_planted_copies_and_leaks(unbroken):
    noise = np.random.default_rng(0).integers(0, 256, (9, 16, 16, 3), np.uint8)
    photos = [Image.fromarray(each).resize((96, 96), Image.Resampling.BICUBIC) for each in noise]
    for folder in ("known", "new"):
        Path(folder).mkdir()
    for number, photo in enumerate(photos[:8]):
        photo.save(f"known/{number}.png")
    photos[0].resize((50, 50)).save("known/<b>small.png")
    photos[1].crop((6, 12, 87, 93)).save("new/cropped.png")
    photos[2].save("new/rough.jpg", quality=40)
    photos[8].save("new/other.png")

    def groups(*typed):
        run("neighbours", f"weights={unbroken}", "data.root=known", "count=2", *typed, *ON_CPU)
        return [(row["group"], row["path"]) for row in rows_of("neighbours/duplicates.csv")]

    assert groups() == [("1", "0.png"), ("1", "<b>small.png")]
    rows = rows_of("neighbours/neighbours.csv")
    assert len(rows) == 18 and all(row["path"] != row["neighbour"] for row in rows)
    assert (rows[0]["neighbour"], rows[0]["duplicate"]) == ("<b>small.png", "1")
    assert "&lt;b&gt;small.png" in Path("neighbours/index.html").read_text()
    leaks = [("1", "1.png"), ("1", "../new/cropped.png"), ("2", "2.png"), ("2", "../new/rough.jpg")]
    assert groups("data.val_root=new") == leaks


def test_neighbours_finds_turned_and_blank_copies_in_the_test_split(unbroken, capsys):
    noise = np.random.default_rng(1).integers(0, 256, (45, 12, 12, 3), np.uint8)
    photos = [Image.fromarray(each).resize((48, 48), Image.Resampling.BICUBIC) for each in noise]
    turns = list(Image.Transpose)
    copies = [photo.transpose(turns[n]) if n < 7 else photo for n, photo in enumerate(photos[:15])]
    blank = Image.new("RGB", (48, 48), "black")
    splits = {"train": [*photos[:40], blank, blank], "val": photos[40:], "test": copies}
    for split, images in splits.items():
        Path("set", split).mkdir(parents=True)
        for number, image in enumerate(images):
            image.save(f"set/{split}/{number}.png")
    run("neighbours", f"weights={unbroken}", "data.root=set", *ON_CPU)
    said = capsys.readouterr().out
    assert "32 images form 16 groups" in said and "15 of the groups reach into several" in said
