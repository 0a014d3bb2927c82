"""Scores of collections that invite a leak, through the commands and under default settings."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tiny import metrics, series

from simclr.cli import main


def blotches(generator):
    coarse = Image.fromarray(generator.integers(40, 200, (4, 4, 3), np.uint8))
    return np.asarray(coarse.resize((16, 16), Image.Resampling.BICUBIC))


def write_list(header, rows, images):
    Path("set").mkdir(exist_ok=True)
    for number, image in enumerate(images):
        Image.fromarray(np.uint8(image)).save(f"set/{number}.png")
    cells = [",".join([f"{number}.png", *map(str, row)]) for number, row in enumerate(rows)]
    Path("set/list.csv").write_text("\n".join([f"path,{header}", *cells]))
    return "data.root=set/list.csv"


def patients(header, more=lambda patient, crop: []):
    """50 patients have five like crops each, and labels that mean nothing."""
    generator = np.random.default_rng(0)
    looks = [blotches(generator) for _ in range(50)]
    images = [look + generator.integers(0, 20, look.shape) for look in looks for _ in range(5)]
    rows = [[n // 5, "ab"[n // 5 % 2], *more(n // 5, n % 5)] for n in range(250)]
    return write_list(header, rows, images)


def result_of(command, weights, *typed):
    typed = [command, f"weights={weights}", "device=cpu", "data.workers=0", *typed]
    assert main([*typed, f"out={command}.json"]) == 0
    return json.loads(Path(f"{command}.json").read_text())


def rows_of(result):
    return {row["name"]: row for row in result["rows"]}


def width(row):
    return row["balanced_accuracy_high"] - row["balanced_accuracy_low"]


def test_labels_that_mean_nothing_score_chance_since_a_patient_stays_on_one_side(unbroken):
    data = patients("patient_id,label")
    result = result_of("compare", unbroken, data)
    assert result["method"] == "5-fold cross-validation by group on 250 images"
    for row in result["rows"][:3]:
        for scores in (row, row["linear"]):
            assert scores["balanced_accuracy_low"] < 0.5 < scores["balanced_accuracy_high"]
            assert width(scores) > 0.2  # 250 separate images would give about 0.14.
    leaking = rows_of(result_of("compare", unbroken, data, "data.group_column=none"))
    assert leaking["raw pixels"]["balanced_accuracy"] > 0.9


def test_a_small_given_split_is_never_pooled_and_all_commands_agree(train):
    data = patients("who,label,split", lambda patient, _: ["val" if patient < 16 else "train"])
    run = train("run", data, "data.label_column=label", "eval.every=2", "train.steps=2", "seed=0")
    result = result_of("compare", run, "train.precision=fp64")
    assert result["method"] == "80 held-out images, learning from 170 labels"
    row, last = result["rows"][0], metrics(run)[-1]
    for protocol, scores in (("knn", row), ("linear", row["linear"])):
        alone = result_of("eval", run, f"protocol={protocol}", "train.precision=fp64")
        assert alone["balanced_accuracy"] == scores["balanced_accuracy"] < 0.75
        assert alone["balanced_accuracy"] == last[f"{protocol}_balanced_accuracy"]
    assert row["p_value"] == last["p_value"]


def test_the_verdict_reports_patients_on_both_sides_of_the_users_split(train):
    data = patients("Patient name,label,split", lambda _, crop: ["train" if crop else "val"])
    run = train("run", data, "eval.every=1", "train.steps=1")
    assert "50 groups have images in both splits" in (run / "train.log").read_text()


@pytest.mark.parametrize("protocol", ["knn", "linear"])
@pytest.mark.parametrize("val_root", ["set/val", "copied"])
def test_no_query_is_among_its_references_under_any_name(unbroken, pictures, val_root, protocol):
    typed = ["data.root=set", f"protocol={protocol}"]
    shutil.copytree(pictures / "train", "set")
    shutil.copytree(pictures / "val", "copied")
    clean = result_of("eval", unbroken, *typed, "data.val_root=copied")
    if val_root == "copied":
        for path in Path("copied").glob("*/*"):
            shutil.copy(path, f"set/{path.parent.name}/another-name-{path.name}")
    else:
        shutil.copytree("copied", "set/val")
    leaking = result_of("eval", unbroken, *typed, f"data.val_root={val_root}")
    assert leaking["recall"] == clean["recall"]
    if protocol == "knn":
        assert leaking["auroc"] == pytest.approx(clean["auroc"])
    assert leaking["caveats"].get("copied_references", 0) == (12 if val_root == "copied" else 0)


def test_labelled_images_inside_the_training_folder_are_cross_validated(train, pictures):
    shutil.copytree(pictures / "train/red", "set/raw")
    shutil.copytree(pictures / "val", "set/labelled")
    run = train(
        "run", "data.root=set", "data.val_root=set/labelled", "eval.every=1", "train.steps=1"
    )
    assert metrics(run)[-1]["knn_images"] == metrics(run)[-1]["trained_queries"] == 12
    assert result_of("eval", run, "data.root=set/labelled")["caveats"] == {"trained_queries": 12}


def test_training_images_of_one_class_are_no_references(unbroken, pictures):
    shutil.copytree(pictures / "train/red", "set/train/red")
    shutil.copytree(pictures / "val", "set/test")
    result = result_of("eval", unbroken, "data.root=set")
    assert result["settings"]["folds"] == 5 and result["images"] == 12


def test_groups_that_are_the_classes_are_refused(unbroken, capsys):
    generator = np.random.default_rng(0)
    rows = [["healthy", "control"], ["sick", "patients"]] * 6
    data = write_list("label,group", rows, [blotches(generator) for _ in rows])
    assert main(["eval", f"weights={unbroken}", data]) == 2
    assert "add data.group_column=none" in capsys.readouterr().err


def test_a_run_whose_references_are_all_copies_says_so(train, pictures):
    for split in ("train", "val"):
        shutil.copytree(pictures / "val", f"set/{split}")
    run = train("run", "data.root=set", "eval.every=1", "train.steps=1")
    said = (run / "train.log").read_text()
    assert "12 references were left out" in said and "No verdict" in said and "nan%" not in said


def test_a_model_that_finds_no_fault_scores_a_half(unbroken, capsys):
    generator = np.random.default_rng(0)
    rows = [["faulty" if n < 20 else "sound"] for n in range(400)]
    data = write_list("label", rows, [blotches(generator) for _ in rows])
    found = rows_of(result_of("compare", unbroken, data, "features=backbone"))
    own, constant = found[str(unbroken)], found["constant guess"]
    assert own["top1"] == constant["top1"] == 0.95
    assert own["balanced_accuracy"] == constant["balanced_accuracy"] == constant["auroc"] == 0.5
    assert own["recall"] == {"faulty": 0, "sound": 1} and 0.3 < own["auroc"] < 0.7
    assert "faulty 0.0%, sound 100.0%" in capsys.readouterr().out


@pytest.mark.parametrize("measure", ["mean_average_precision", "r2"])
def test_tags_and_numbers_have_their_own_measures(measure, train):
    generator = np.random.default_rng(0)
    shown = generator.random((120, 3)) < 0.5
    images = [blotches(generator) // 4 + 150 * colours for colours in shown]
    rows = [["|".join(np.array(["red", "green", "blue"])[each]) or "|"] for each in shown]
    if measure == "r2":
        rows = [[f"{image.mean():.2f}"] for image in images]
    run = train("run", write_list("target", rows, images), "eval.every=2", "train.steps=2")
    assert series(run, f"pixels_knn_{measure}")[2] > 0.5
    found = rows_of(result_of("compare", run))
    pixels = found["raw pixels"]["linear"]
    assert pixels[f"{measure}_high"] >= pixels[measure] > 0.95 and "top1" not in pixels
    chance = shown.mean() if measure != "r2" else 0
    assert found["constant guess"][measure] == pytest.approx(chance, abs=1e-6)
    assert main(["report", f"weights={run}", "device=cpu"]) == 0


def test_the_verdict_says_what_was_pretrained_on_and_what_it_lacks(train, pictures):
    shutil.copytree(pictures / "train", "set")
    Path("set/red/00.png").write_bytes(b"")
    log = (train("run", "data.root=set", "eval.every=1", "train.steps=1") / "train.log").read_text()
    assert "Pretraining saw 50 of the scored images" in log
    assert "1 images could not be read or scored" in log


def test_a_score_is_refused_where_a_twentieth_of_a_large_collection_is_unreadable(unbroken, capsys):
    generator = np.random.default_rng(0)
    data = write_list("label", [[n % 2] for n in range(400)], map(blotches, [generator] * 400))
    for number in range(0, 400, 20):
        Path(f"set/{number}.png").write_bytes(b"")
    assert main(["eval", f"weights={unbroken}", data, "data.workers=0", "out=result.json"]) == 1
    assert "data.max_skipped" in capsys.readouterr().err
    result = result_of("eval", unbroken, data, "data.max_skipped=0.1")
    assert result["caveats"]["missing_queries"] == 20


def test_the_queries_labels_choose_neither_the_checkpoint_nor_the_probe(train, pictures):
    shutil.copytree(pictures, "swapped")
    for old, new in (("red", "spare"), ("green", "red"), ("spare", "green")):
        Path("swapped/val", old).rename(f"swapped/val/{new}")
    chosen = []
    for name, root in (("true", pictures), ("false", "swapped")):
        run = train(name, f"data.root={root}", "eval.every=4")
        result = result_of("eval", run, "protocol=linear")
        chosen.append((series(run, "selection_score"), result["settings"]["C"], result["top1"]))
    assert chosen[0][:2] == chosen[1][:2] and len(chosen[0][0]) == 6
    assert chosen[0][2] == pytest.approx(1 - chosen[1][2])
