"""The means to measure a run's speed. Nothing here is timed."""

import json
import shutil
from pathlib import Path

import pytest
from reference import flops_per_image, task_of
from tiny import SETTINGS, assert_bit_identical, metrics, series

import simclr
from simclr.config.schema import Config, ModelConfig, ProjectorConfig
from simclr.distributed.backends.base import Backend
from simclr.distributed.backends.peak_flops import peak_flops
from simclr.errors import SettingsError


def test_the_flops_of_an_image_follow_the_textbook_count():
    model = ModelConfig(image_size=64, patch_size=16, depth=3, width=32, heads=2)
    task, width = task_of(Config(model=model, projector=ProjectorConfig(0, 1, 8))), 32

    def by_hand(tokens):
        block = 12 * tokens * width**2 + 2 * tokens**2 * width
        last_block = 12 * width**2 + 2 * 2 * tokens * width
        return 2 * 3 * 2 * (16 * 768 * width + 2 * block + last_block + width * 8)

    assert flops_per_image(task) == by_hand(17)
    assert flops_per_image(task, kept=4) == by_hand(5)


def test_utilisation_is_logged_where_the_peak_is_known(train, monkeypatch):
    monkeypatch.setattr(Backend, "peak_flops", 1e12)
    typed = ["train.steps=8", "model.patch_drop=0.5"]
    first, *_, last = metrics(train("half", *typed, "train.precision=bf16"))
    assert last["mfu"] == pytest.approx(last["model_tflops"])
    early, late = (line["model_tflops"] / line["images_per_second"] for line in (first, last))
    assert 0.5 * late < early < 0.9 * late
    assert "MFU" in Path("half/train.log").read_text()
    assert not series(train("full", *typed), "mfu")  # the peak is that of half precision


def test_devices_are_told_apart_by_name():
    names = ["NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA A100-SXM4-40GB", "TPU v5 lite"]
    assert [peak_flops(name) / 1e12 for name in names] == [989, 756, 312, 197]
    names = ["NVIDIA L40", "NVIDIA L4", "NVIDIA A10G", "Tesla V100-PCIE-16GB", "NVIDIA GB200"]
    assert [peak_flops(name) / 1e12 for name in names] == [181, 121, 70, 112, 2500]
    unknown = ["NVIDIA GeForce RTX 3090 Ti", "NVIDIA RTX A1000", "A100 MIG 1g.5gb", "cpu"]
    assert not any(map(peak_flops, unknown))


@pytest.mark.parametrize(("stop", "traced"), [(20, 3), (2, 2)])
def test_a_trace_holds_a_few_steps_and_leaves_the_run_alone(train, unbroken, stop, traced):
    run = train("run", "profile=true", f"train.stop_at_step={stop}")
    names = [event["name"] for event in json.loads((run / "trace.json").read_text())["traceEvents"]]
    assert names.count("Optimizer.step#AdamW.step") == traced
    assert_bit_identical(train("run"), unbroken)


def test_synthetic_data_says_so_and_resumes():
    typed = [*SETTINGS, "data.root=synthetic"]
    whole = simclr.train(*typed, "run_dir=whole")
    assert "one batch of noise" in (whole / "train.log").read_text()
    simclr.train(*typed, "run_dir=parts", "train.stop_at_step=3")
    with pytest.raises(SettingsError, match=r"data.root=\S+ \(stored: synthetic\)"):
        simclr.train(*typed, "run_dir=parts", f"data.root={whole}")
    assert_bit_identical(simclr.train(*typed, "run_dir=parts"), whole)


def test_a_folder_named_synthetic_is_a_folder(pictures, unbroken):
    shutil.copytree(pictures, "synthetic")
    typed = [*SETTINGS, "data.root=synthetic", "run_dir=run"]
    assert series(simclr.train(*typed, "train.stop_at_step=1"))[1] == series(unbroken)[1]
    shutil.rmtree("synthetic")
    with pytest.raises(SettingsError, match=r"data\.root=synthetic"):
        simclr.train(*typed)
