"""Warnings, the report and trackers."""

import base64
import io
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from processes import module
from timm.models import VisionTransformer
from tiny import assert_bit_identical, series

from simclr.cli import main
from simclr.evaluation.monitor import richness
from simclr.reporting import figures
from simclr.reporting.health import troubles


def test_richness_of_known_features():
    assert richness(torch.eye(8).repeat(3, 1)) == pytest.approx(
        {"effective_rank": 8, "feature_spread": (7 / 8) ** 0.5}
    )
    assert richness(torch.ones(9, 8)) == pytest.approx({"effective_rank": 1, "feature_spread": 0})


def test_a_constant_encoder_is_called_collapsed_and_at_chance(train, pictures, monkeypatch, capsys):
    monkeypatch.setattr(
        VisionTransformer, "forward_head", lambda model, x: model.norm.weight.expand(len(x), -1)
    )
    typed = [f"data.root={pictures}/train/red", "train.steps=100", "eval.every=40"]
    run = train("run", *typed)
    said = capsys.readouterr().err
    assert said.count("features have collapsed") == said.count("loss stays at chance") == 1
    assert series(run, "effective_rank")[100] == pytest.approx(1) and series(run, "knn_top1") == {}


def score(step, rank, spread, start=(30, 0.5)):
    now = {"step": step, "effective_rank": rank, "feature_spread": spread}
    return [now | {"start_effective_rank": start[0], "start_feature_spread": start[1]}]


def test_neither_nan_nor_a_layer_scales_slow_start_is_called_a_collapse():
    assert list(troubles(score(5, 1.1, 0.001), False)) == ["collapse"]
    assert list(troubles(score(5, None, None), False)) == ["not finite"]
    for step, spread in ((0, 1e-5), (5, 1.5e-5), (500, 1e-3)):
        assert troubles(score(step, 1.1, spread, start=(1.0, 1e-5)), False) == {}


@pytest.mark.parametrize("name", ["xcit_nano_12_p8_224", "cait_xxs24_224"])
def test_models_whose_last_block_has_no_class_token_get_a_report(train, name, capsys):
    typed = [f"model.name={name}", "model.width=32", "model.depth=1", "train.steps=2"]
    run = train("run", *typed, "eval.every=1", "eval.max_images=12", "log.report=true")
    assert "Map of the features" in Page(run / "report.html").text
    assert capsys.readouterr().err == ""  # Both have LayerScale.


def test_the_map_shows_each_image_where_its_features_lie():
    colours = ["red", "lime", "blue"]
    features = torch.tensor([[1.0, 0, 0], [0.6, 0.8, 0], [-1, 0, 0]])
    url = figures.feature_map(features, None, lambda n: Image.new("RGB", (9, 9), colours[n]))
    pixels = np.array(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))) > 128
    red, green, blue = (np.argwhere((pixels == one).all(2))[:, 1].mean() for one in np.eye(3))
    assert abs(red - green) < 300 < abs(green - blue)


def test_a_healthy_run_gives_no_warning(train, capsys):
    train("run", "train.steps=110", "eval.every=40", "train.precision=fp32")
    assert capsys.readouterr().err == ""


def test_only_a_slow_score_shows_its_progress(train, monkeypatch, capsys):
    train("quick", "eval.every=20", "train.stop_at_step=0")
    assert "\nfeatures " not in capsys.readouterr().out
    monkeypatch.setattr("simclr.reporting.progress.SECONDS_BETWEEN_LINES", 0)
    train("slow", "train.micro_batch_size=12", "eval.every=20", "train.stop_at_step=0")
    assert "features   10 of 50 images" in capsys.readouterr().out


def test_waiting_for_data_is_a_trouble_only_where_reading_is_parallel():
    lines = [{"step": 20 * n, "loss": 1, "chance_loss": 5, "data_wait": 0.6} for n in range(1, 7)]
    assert "waits for data 60%" in troubles(lines, reads_in_parallel=True)["waiting"]
    assert troubles(lines, reads_in_parallel=False) == {}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_report_is_whole_and_keeps_names_as_text(train, pictures):
    hostile = '"><script>$\\x{{7*7}}'
    shutil.copytree(pictures / "train", "copy")
    Path("copy/red").rename(f"copy/{hostile}")
    Path("copy/green/<i>.png").write_text("no picture")
    typed = ["data.root=copy", "eval.every=10", "log.report=true"]
    train("run", *typed, "train.stop_at_step=10")
    assert main(["report", "weights=run", "device=cpu"]) == 0
    assert "step 10 of 20" in Page("run/report.html").text
    assert main(["eval", "weights=run", "device=cpu"]) == 0
    assert main(["report", "weights=run", "device=cpu"]) == 0
    assert "knn balanced accuracy on copy" in Page("run/report.html").text

    page = Page(train("run", *typed) / "report.html")
    assert "knn balanced accuracy on copy" not in page.text  # That result was of other weights.
    assert not {"script", "i", "link"} & {tag for tag, _ in page.tags}
    assert all(given["src"].startswith("data:image/") for tag, given in page.tags if tag == "img")
    headings = ["Loss against chance", "Effective rank", "Nearest neighbours", "Attention"]
    headings += ["Augmented pairs", "Confusion", "Worst mistakes"]
    facts = ["step 20 of 20", "balanced accuracy went from", "temperature: 0.2"]
    for text in (hostile, "green/<i>.png", *headings, *facts):
        assert text in page.text
    assert main(["report", "weights=run/backbone", "data.root=copy", "out=alone.html"]) == 0
    assert "without a run's metrics" in Page("alone.html").text


@pytest.fixture
def wandb(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    yield module("wandb")
    module("wandb").teardown()


def test_one_tracker_run_across_a_resume(train, wandb):
    train("run", "log.wandb=project", "train.stop_at_step=7")
    train("run")
    files = sorted(Path("run/wandb").glob("offline-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    content = b"".join(file.read_bytes() for file in files)
    assert all(repr(series("run")[step]).encode() in content for step in (1, 7, 8, 20))


def test_a_failing_tracker_does_not_stop_training(train, unbroken, wandb, monkeypatch, capsys):
    monkeypatch.setattr(wandb.Run, "log", None)
    assert_bit_identical(train("run", "log.wandb=project"), unbroken)
    assert capsys.readouterr().err.count("Going on without Weights & Biases") == 1
