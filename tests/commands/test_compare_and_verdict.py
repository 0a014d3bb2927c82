"""Whether a run has paid: `simclr compare`, the verdict and its warnings."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny import ADAPT, last_checkpoint, metrics, overrides, series, sources

import simclr
from simclr.cli import main
from simclr.config.compose import compose_request
from simclr.config.schema import Config
from simclr.config.settings import with_settings
from simclr.evaluation import probe
from simclr.evaluation.splits import labelled_images
from simclr.files import SAMPLE
from simclr.reporting.verdict import best_score, setbacks, verdict
from simclr.training.step import Learner

FROM_WEIGHTS = with_settings(Config(), {"model.init": "owner/model"})
# A wrecked backbone's neighbours nearly tie, and in fp32 the batch size would choose among them.
EXACT = "train.precision=fp64"


@pytest.fixture(autouse=True)
def _fit_briefly(monkeypatch):
    monkeypatch.setattr(probe, "ITERATIONS", 20)


def compare(*typed):
    assert main(["compare", "device=cpu", "out=result.json", *typed]) == 0
    return {row["name"]: row for row in json.loads(Path("result.json").read_text())["rows"]}


def test_two_labels_a_class_are_enough_for_the_probe_on_classes_far_apart(unbroken):
    labels = np.arange(20) % 10
    images = np.random.default_rng(0).integers(0, 9, (20, 40, 40), np.uint8)
    for image, label in zip(images, labels, strict=True):
        image[4 * label : 4 * label + 4] = 255
    np.savez("stripes.npz", images=images, labels=labels)
    pixels = compare(f"weights={unbroken}", "data.root=stripes.npz")["raw pixels"]
    assert pixels["top1"] == pixels["linear"]["top1"] == 1


def test_a_validation_folder_without_labels_is_named_before_training(pictures, train):
    typed = [f"data.root={pictures}/train/red", f"data.val_root={pictures}/val/red"]
    log = (train("run", *typed, "train.steps=1", "eval.every=1") / "train.log").read_text()
    assert log.index("val/red has no labels") < log.index("step 1/1")


def line(step, knn, p_value, rank=30, linear=None, selection=0.8):
    scores = {"knn": knn, "linear": linear or knn, "start_knn": 0.8, "start_linear": 0.8}
    scores |= {"pixels_knn": 0.4, "colours_knn": 0.7, "constant": 0.25}
    found = {f"{name}_balanced_accuracy": score for name, score in scores.items()}
    found |= dict.fromkeys(("p_value", "knn_p_value", "linear_p_value"), p_value)
    found |= {"start_effective_rank": 30, "start_feature_spread": 0.5, "start_selection_score": 0.8}
    found |= {"effective_rank": rank, "feature_spread": 0.5, "selection_score": selection}
    return found | {"step": step, "knn_images": 40}


@pytest.mark.parametrize(
    ("knn", "p_value", "first", "also"),
    [
        (0.875, 0.25, "No clear difference from its start", "augment.upright=false"),
        (0.95, 0.03, "Better than its start", "So the training paid."),
        (0.6, 0.008, "Worse than its start", "does not beat colour statistics."),
    ],
)
def test_the_verdict_follows_the_paired_test(knn, p_value, first, also):
    lines = [line(0, 0.8, 1), line(5, knn, p_value)]
    said = verdict(lines, lines[-1], FROM_WEIGHTS, "run")
    assert said[0].startswith(first) and also in " ".join(said)
    assert "a constant guess gives 25.0%, and by kNN raw pixels give 40.0%" in said[1]


def test_a_gain_by_knn_that_the_probe_clearly_denies_is_no_gain():
    lines = [line(0, 0.8, 1), line(5, 0.95, 0.01, linear=0.75)]
    assert verdict(lines, lines[-1], FROM_WEIGHTS, "run")[0].startswith("No clear difference")


def test_an_unclear_verdict_says_when_labels_went_unused():
    lines = [line(0, 0.8, 1), line(5, 0.875, 0.25)]
    limited = with_settings(FROM_WEIGHTS, {"eval.max_images": 40})
    advice = verdict(lines, lines[-1], limited, "run")[-1]
    assert "eval.max_images=40" in advice and advice.endswith("simclr compare weights=run")


def test_only_the_demo_leads_to_the_tutorial():
    lines = [line(0, 0.8, 1), line(5, 0.95, 0.03)]
    demo = with_settings(Config(), {"data.builtin": "eurosat"})
    assert "docs/tutorial.md" in verdict(lines, lines[-1], demo, "run")[-1]
    for images in ({"data.root": "pictures"}, {"data.builtin": "cifar10"}):
        config = with_settings(Config(), images)
        assert "simclr compare" in verdict(lines, lines[-1], config, "run")[-1]


def test_a_setback_names_the_best_checkpoint_with_and_without_labels():
    lines = [line(0, 0.8, 1), line(1, 0.85, 0.5, selection=0.9), line(2, 0.9, 0.2, selection=0.85)]
    lines.append(line(3, 0.7, 0.03))
    assert setbacks(lines, "best.pt") == {}  # One of many looks may well give that by chance.
    lines.append(line(4, 0.5, 0.001, rank=3))
    found = setbacks(lines, "best.pt")
    assert list(found) == ["worse", "shrunk"]
    assert all("step 1 may be better: best.pt" in text for text in found.values())
    kept = ("step", "effective_rank", "feature_spread")
    unlabelled = [{key: each[key] for key in each if key.endswith(kept)} for each in lines]
    assert best_score(unlabelled)["step"] == 3
    assert "rank has collapsed" in verdict(unlabelled, unlabelled[-1], FROM_WEIGHTS, "run")[0]


@pytest.fixture(scope="module")
def harmed(tmp_path_factory):
    """Unlabelled and labelled images, and a run on them whose last steps wreck its backbone."""
    folder = tmp_path_factory.mktemp("harmed")
    sample = np.load(SAMPLE)
    np.save(folder / "unlabelled.npy", sample["train_images"][:300])
    labelled = {name: sample[f"val_{name}"][:300] for name in ("images", "labels")}
    np.savez(folder / "labelled.npz", **labelled)
    data = folder / "unlabelled.npy"
    source = simclr.train(*overrides(data, folder / "source", "train.steps=1"))
    step = Learner.step

    def wrecking(learner, batch, done, lr):
        if done == 14:
            learner.task.backbone.patch_embed.proj.weight.data.flatten(1)[:, 1:] = 0
        return step(learner, batch, done, lr)

    typed = [*ADAPT, f"model.init={source}", f"data.val_root={folder}/labelled.npz"]
    typed += ["seed=0", EXACT]  # as in the commands that score it
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Learner, "step", wrecking)
        simclr.train(*overrides(data, folder / "run", *typed, "eval.every=4", "log.report=true"))
    shutil.rmtree(source)  # The run has a copy of its start.
    return folder / "run"


def test_a_harmed_run_warns_at_once_and_ends_with_its_verdict(harmed):
    log = (harmed / "train.log").read_text()
    assert log.count("now worse than its start") == 1
    assert log.index("step 16/20  kNN") < log.index("now worse") < log.index("step 17/20")
    scores = series(harmed, "knn_balanced_accuracy")
    rows = {
        "The download, as people use it": series(harmed, "download_knn_balanced_accuracy")[20],
        "With its readout, at 16 px with 2 blocks": series(harmed, "start_knn_balanced_accuracy")[
            20
        ],
        "Trained, with its readout": scores[20],
    }
    ending = log[log.index("The report is") :]
    page = (harmed / "report.html").read_text()
    for text in (ending, page[: page.index("<img")]):
        assert "Worse than its start" in text and "raw pixels give" in text
        assert all(re.search(f"{name} +{score:.1%}", text) for name, score in rows.items())


def test_a_run_that_beats_its_start_and_loses_to_the_download_is_not_recommended(harmed):
    score = metrics(harmed)[-1]
    for method in ("knn", "linear"):
        for row, value in {"download_": 0.9, "start_": 0.3, "": 0.6}.items():
            score[f"{row}{method}_balanced_accuracy"] = value
    score |= {name: 0.001 for name in score if name.endswith("p_value")}
    said = verdict([score], score, FROM_WEIGHTS, "run")
    assert said[0].startswith("Worse than the download")
    assert "So the training paid." in "".join(said)
    assert "use the download itself" in said[-1]


def test_the_best_checkpoint_is_kept(harmed, arrays, train):
    typed = [f"model.init={harmed}", f"data.root={arrays}", "eval.every=2", "checkpoint.keep=1"]
    run = train("recovering", *typed, "optim.lr=0.05", "checkpoint.every=1")
    scores = series(run, "selection_score")
    best = torch.load(run / "checkpoints/best.pt", weights_only=True)["step"]
    assert scores[best] == max(scores.values()) > scores[0]
    assert last_checkpoint(run)["step"] == 20


def test_eval_and_the_report_score_the_real_start_on_the_labelled_folder(harmed, capsys):
    scores = series(harmed, "knn_top1")
    assert main(["eval", f"weights={harmed}", "baseline=true", EXACT, "out=knn.json"]) == 0
    result = json.loads(Path("knn.json").read_text())
    assert (result["top1"], result["start"]["top1"]) == (
        scores[20],
        series(harmed, "start_knn_top1")[20],
    )
    assert result["images"] == 300 and "untrained" in result
    assert result["settings"]["data"].endswith("/labelled.npz")
    assert "below the weights that it started from" in capsys.readouterr().err
    assert main(["eval", f"weights={harmed}", "protocol=linear", "out=linear.json"]) == 0
    assert json.loads(Path("linear.json").read_text())["images"] == 300

    # Labels that arrive after the run give it a verdict too.
    assert main(["report", f"weights={harmed}", f"data.val_root={SAMPLE}", "out=late.html"]) == 0
    page = Path("late.html").read_text()
    assert "Worse than its start" in page and "on 1,000 images" in page


def test_compare_adds_starts_and_baselines_and_shows_what_differs(harmed, train, capsys):
    other = train("other", "optim.lr=0.001", "train.steps=1")
    capsys.readouterr()
    rows = compare(f"weights={harmed},{other}", f"weights={harmed}/start", EXACT)
    starts = [f"start of {run}" for run in (harmed, other)]
    baselines = ["raw pixels", "colour statistics", "constant guess"]
    given = [str(harmed), str(other), f"{harmed}/start"]
    assert list(rows) == [*given, *starts, *baselines]
    for row in (*rows.values(), *(row["linear"] for row in rows.values())):
        assert 0 <= row["low"] < row["top1"] < row["high"] < 1
    scores = series(harmed, "knn_top1")
    assert rows[given[0]]["top1"] == scores[20] and rows[given[0]]["verdict"] == "worse"
    assert rows[starts[0]]["top1"] == rows[given[2]]["top1"]
    assert rows[starts[0]]["top1"] == series(harmed, "start_knn_top1")[20] != scores[0]
    assert rows["raw pixels"]["top1"] == series(harmed, "pixels_knn_top1")[20] > 0.6
    assert 0.2 < rows["colour statistics"]["top1"] < 0.6
    assert rows[given[1]]["settings"]["optim.lr"] == 0.001
    assert "loss.temperature" not in rows[given[1]]["settings"]
    said = capsys.readouterr().out
    assert "5-fold cross-validation on 300" in said and "fitting" in said
    assert "worse, p < 0.001" in said and re.search(r"\noptim.lr +0.003 +0.001\n", said)


def test_a_few_differences_stand_beside_the_scores(unbroken, train, capsys):
    other = train("other", "optim.lr=0.001")
    compare(f"weights={unbroken},{other}")
    assert re.search(r"\nother .*%.* optim.lr=0.001\n", capsys.readouterr().out)


def test_compare_uses_the_validation_split_as_eval_does(unbroken):
    typed = [f"weights={unbroken}", f"data.root={SAMPLE}", "label_fraction=0.05"]
    row = compare(*typed, "model.image_size=24")[str(unbroken)]
    assert (row["images"], row["image_size"]) == (1000, 24)
    assert main(["eval", *typed, "model.image_size=24", "out=knn.json"]) == 0
    assert json.loads(Path("knn.json").read_text())["top1"] == row["top1"]


def test_folders_that_are_no_classes_give_way_to_the_labelled_folder(pictures):
    shutil.copytree(pictures / "train/red", "days/monday")
    shutil.copytree(pictures / "train/green", "days/tuesday")
    train, val = labelled_images(sources("days", str(pictures / "val")))
    assert train is None and val.classes == ["green", "red"]


@pytest.mark.parametrize("typed", ["a/,~/b,s3://c/d", "[a, ~/b, s3://c/d]", "a,~/b,s3://c/d,"])
def test_weights_are_listed_as_people_type_them(typed):
    listed = compose_request([f"weights={typed}"], "compare").settings["weights"]
    assert listed == ["a", str(Path("~/b").expanduser()), "s3://c/d"]


def test_compare_says_what_it_lacks(unbroken, pictures, capsys):
    assert main(["compare", f"weights={unbroken}/backbone"]) == 2
    assert "with data.root=FOLDER" in capsys.readouterr().err
    assert main(["compare", f"weights={unbroken}", f"data.root={pictures}/val/red"]) == 2
    assert "needs labels" in capsys.readouterr().err
