"""`simclr classify`, and `simclr predict` with what it writes."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from processes import module

import simclr
from simclr.cli import main
from simclr.commands import classification

ON_CPU = ["device=cpu", "data.workers=0"]
COLOURS = ("red", "green", "blue")


def paint(folder, colour, numbers):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number in numbers:
        channel = COLOURS.index(colour)
        pixels = np.random.default_rng([channel, number]).integers(0, 150, (4, 4, 3), np.uint8)
        pixels[..., channel] += 100
        Image.fromarray(pixels).resize((16, 16)).save(f"{folder}/{colour}-{number}.png")


@pytest.fixture
def few():
    """Five labels a class, in a collection of 105."""
    for colour in COLOURS:
        paint(f"set/{colour}", colour, range(5))
        paint("set/unlabelled", colour, range(5, 35))


def run(*typed):
    assert main([*map(str, typed), *ON_CPU]) == 0


def rows_of(path):
    with open(path) as file:
        return list(csv.DictReader(file))


def colour_of(row):
    return Path(row["path"]).name.partition("-")[0]


def fill_in(path, count, separator=",", encoding="utf-8"):
    lines = [["Path", "Label", "my notes"], ["", "", ""]]
    rows = rows_of(path)[:count]
    lines += [[row["path"], f"{colour_of(row)} ", "sure"] for row in rows]
    Path(path).write_text("\r\n".join(map(separator.join, lines)), encoding)
    return {row["path"] for row in rows}


def test_one_classifier_serves_classify_predict_and_onnx(few, unbroken, capsys):
    runtime = module("onnxruntime")
    shutil.move("set/red/red-0.png", "set/green")
    Path("set/blue").rename("set/<b>=blue")
    run("classify", f"weights={unbroken}", "data.root=set")
    rows = rows_of("classified/predictions.csv")
    assert len(rows) == 90 and np.mean([colour_of(n) in n["label"] for n in rows]) > 0.9
    assert all(row["runner_up"] != row["label"] for row in rows)
    assert all(float(row["runner_up_confidence"]) <= float(row["confidence"]) for row in rows)
    proposed = [row["path"] for row in rows_of("classified/label_next.csv")]
    assert len(set(proposed)) == 45 and set(proposed) < {row["path"] for row in rows}
    page = Path("classified/index.html").read_text()
    assert re.search(r"<b>green, but looks like red \(\d+%\)</b>green/red-0.png", page)
    assert "<b>=blue" not in page and "&lt;b&gt;=blue" in page

    stripes = np.tile(np.uint8([0, 255]), (16, 8))
    Image.fromarray(stripes).save("stripes.png")
    shutil.copytree("set/unlabelled", "new")
    shutil.move("stripes.png", "new")
    for way in (["weights=classified"], [f"weights={unbroken}", "data.val_root=set"]):
        run("predict", *way, "data.root=new")
        assert "91 to label (no labels) in new" in capsys.readouterr().out
        *again, odd = rows_of("predictions.csv")
        assert [row["label"] for row in again] == [row["label"] for row in rows]
        for ours, theirs in zip(again, rows, strict=True):
            assert float(ours["confidence"]) == pytest.approx(float(theirs["confidence"]), abs=2e-3)
        assert odd["unfamiliar"] == "1" and sum(int(row["unfamiliar"]) for row in again) <= 4

    assert main(["export", "weights=classified"]) == 0
    session = runtime.InferenceSession("exported/model.onnx")
    pixels = np.asarray(Image.open(f"set/{rows[0]['path']}"))[None]
    (probabilities,) = session.run(["probabilities"], {"pixels": pixels})
    assert probabilities.max() == pytest.approx(float(rows[0]["confidence"]), abs=2e-3)


def test_without_a_readout_timm_computes_the_classifier(few, unbroken):
    run("classify", f"weights={unbroken}", "data.root=set")
    run("classify", f"weights={unbroken}", "data.root=set", "features=backbone")
    assert not Path("classified/classifier/readout.safetensors").exists()
    model = timm.create_model("local-dir:classified/classifier", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    rows = rows_of("classified/predictions.csv")
    batch = torch.stack([prepare(simclr.read_image(f"set/{row['path']}")) for row in rows])
    best = model(batch).softmax(1).max(1)
    names = model.pretrained_cfg["label_names"]
    assert [names[guess] for guess in best.indices] == [row["label"] for row in rows]
    assert best.values.tolist() == pytest.approx([float(n["confidence"]) for n in rows], abs=2e-3)


def test_from_no_labels_to_a_classifier_by_filling_in_the_lists(few, unbroken, capsys):
    typed = ["classify", f"weights={unbroken}", "data.root=set/unlabelled", "out=mine"]
    run(*typed)
    assert not Path("mine/classifier").exists()
    assert {"Clusters", "Outliers"} == {
        *re.findall("<h2>(.*)</", Path("mine/index.html").read_text())
    }
    first = fill_in("mine/label_next.csv", 15, ";", "utf-16")
    as_saved = Path("mine/label_next.csv").read_bytes()
    run(*typed)
    assert Path("mine/labels-1.csv").read_bytes() == as_saved
    second = fill_in("mine/label_next.csv", 10)
    run(*typed)
    assert not first & second and "from 25 labels" in capsys.readouterr().out
    rows = rows_of("mine/predictions.csv")
    assert len(rows) == 65 and all(row["label"] == colour_of(row) for row in rows)

    assert main([*typed, "data.root=set"]) == 2 and "another data.root" in capsys.readouterr().err
    Path("mine/labels-1.csv").unlink()
    run(*typed)
    assert "from 10 labels" in capsys.readouterr().out
    Path("mine/label_next.csv").write_text("path,label\nelsewhere.png,red\n")
    assert main(typed) == 2 and "names none of these images" in capsys.readouterr().err


def test_outliers_that_are_clusters_of_their_own_leave_ten_more_to_propose(unbroken):
    Path("set").mkdir()
    for number in range(200):
        Image.new("RGB", (16, 16), (200, number // 15, number % 15)).save(f"set/red-{number}.png")
    for number in range(30):
        pixels = np.random.default_rng(number).integers(0, 2, (4, 4, 3), np.uint8) * 255
        Image.fromarray(pixels).resize((16, 16)).save(f"set/odd-{number}.png")
    run("classify", f"weights={unbroken}", "data.root=set")
    rows = rows_of("classified/label_next.csv")
    assert sum(colour_of(row) == "odd" for row in rows) == 30
    assert len({row["path"] for row in rows}) == 110
    assert [row["reason"] for row in rows[100:]] == ["an outlier"] * 10


def test_held_out_images_and_copies_teach_nothing(unbroken, capsys):
    for colour, other in zip(COLOURS, COLOURS[1:] + COLOURS[:1], strict=True):
        paint(f"set/train/{colour}", colour, range(6))
        paint(f"set/val/{other}", colour, range(5, 50))  # Its first is a copy.
    run("classify", f"weights={unbroken}", "data.root=set")
    said = capsys.readouterr().out
    assert "from 15 labels" in said and "on 135 labelled images" in said
    assert float(re.search(r"accuracy of (\S+)%", said)[1]) < 10


def test_folders_beside_given_labels_are_no_classes_and_nothing_is_asked_twice(unbroken):
    for colour, place in zip(COLOURS, ("kitchen", "garden", "garden"), strict=True):
        paint(f"raw/{place}", colour, range(8))
        paint(f"labelled/{colour}", colour, range(4))
    run("classify", f"weights={unbroken}", "data.root=raw", "data.val_root=labelled")
    rows = rows_of("classified/predictions.csv")
    assert len(rows) == 24 and {row["label"] for row in rows} == set(COLOURS)
    assert min(row["path"][-5] for row in rows_of("classified/label_next.csv")) >= "4"


def test_one_label_a_class_gives_a_classifier_without_an_estimate(unbroken, capsys):
    for colour in COLOURS:
        paint(f"set/{colour}", colour, [0])
    run("classify", f"weights={unbroken}", "data.root=set")
    assert "accuracy and confidence are unknown" in capsys.readouterr().out
    run("predict", "weights=classified", "data.root=set")
    assert [row["label"] for row in rows_of("predictions.csv")] == sorted(COLOURS)


@pytest.mark.parametrize("gain", [1, -1])
def test_fine_tuning_is_kept_only_if_it_wins(unbroken, monkeypatch, capsys, gain):
    for colour in COLOURS[:2]:
        paint(f"set/{colour}", colour, range(20))
    run("classify", f"weights={unbroken}", "data.root=set")
    assert "to try fine-tuning as well, add train.minutes=" in capsys.readouterr().out

    # Such easy classes leave nothing to gain, so the loser's first answers are spoilt.
    honest, calls = classification.predictions_of, []

    def predictions_of(labels, scores):
        calls.append(scores.copy())
        if len(calls) == (1 if gain > 0 else 2):
            calls[-1][:8] *= -1
        return honest(labels, calls[-1])

    monkeypatch.setattr(classification, "predictions_of", predictions_of)
    run("classify", f"weights={unbroken}", "data.root=set", "train.minutes=600")
    assert capsys.readouterr().out.count("fine-tuning on") == (6 if gain > 0 else 5)
    ours, given = (simclr.load(each).model.state_dict() for each in ("classified", unbroken))
    assert torch.equal(ours["norm.weight"], given["norm.weight"]) == (gain < 0)
    assert json.loads(Path("classified/classifier/config.json").read_text())["head"]


@pytest.mark.parametrize("features", ["readout", "backbone"])
def test_fine_tuning_starts_from_the_probe(unbroken, features):
    typed = [f"weights={unbroken}", f"features={features}", "label_fraction=0.2", *ON_CPU]
    probe = simclr.evaluate(*typed, "protocol=linear")
    # So few labels leave a readout's probe as it is, without being told.
    idle = ["optim.lr=0", "train.steps=1"] * (features == "backbone")
    still = simclr.evaluate(*typed, "protocol=finetune", *idle)
    assert (still["top1"], still["auroc"]) == (probe["top1"], probe["auroc"])
    assert still["probe"]["top1"] == probe["top1"]
