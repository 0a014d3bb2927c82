"""Continuing from pretrained weights: frozen blocks, the projector alone, and the time budget."""

import shutil
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import on_ranks
import pytest
import timm
import torch
from reference import (
    first_batch,
    flops_per_image,
    largest_error,
    outcome,
    plain_step,
    task_of,
    tiny_config,
)
from tiny import (
    ADAPT,
    FAST,
    REPOSITORY,
    SETTINGS,
    assert_bit_identical,
    last_checkpoint,
    series,
    single_process,
)

import simclr
from simclr.data.views import reorient
from simclr.errors import SettingsError
from simclr.evaluation.closed_form import Sums
from simclr.evaluation.features import Extractor
from simclr.model.backbone import stem_and_blocks
from simclr.plan import duration
from simclr.training import interruptions
from simclr.training.memory import plan_execution, plan_memory
from simclr.training.step import Learner

WITHOUT_LENGTH = [setting for setting in SETTINGS if not setting.startswith("train.steps")]


def changed(before, after):
    return {name for name in before if not torch.equal(before[name], after[name])}


def test_the_projector_trains_first_and_frozen_layers_never(train, unbroken):
    def at(step):
        typed = [*ADAPT, f"model.init={unbroken}", f"train.stop_at_step={step}"]
        return last_checkpoint(train("run", *typed))

    start, alone, later = at(0), at(4), at(5)
    projector = {name for name in start["model"] if name.startswith("projector.")}
    assert changed(start["model"], alone["model"]) == projector
    last = {
        name for name in start["model"] if name.startswith(("backbone.blocks.1", "backbone.no"))
    }
    assert changed(start["model"], later["model"]) == projector | last
    of_backbone, of_projector = later["optimizer"]["param_groups"]
    assert len(of_backbone["params"]) == len(last)
    assert len(later["optimizer"]["state"]) == len(last) + len(of_projector["params"])
    assert of_projector["lr"] == pytest.approx(3 * of_backbone["lr"])
    log = Path("run/train.log").read_text()
    assert f"pretrained, from {unbroken}" in log and "the last 1 of 2 blocks" in log


def test_a_frozen_batch_norm_keeps_its_statistics_through_scores(train):
    source = train("source", *on_ranks.RESNET, "train.steps=1", "train.precision=fp32")
    typed = [*on_ranks.RESNET, *ADAPT, f"model.init={source}", "train.steps=3", "eval.every=1"]
    typed += ["train.precision=fp32", "projector.sees_patches=false"]
    moved = changed(*(last_checkpoint(run)["model"] for run in (source, train("run", *typed))))
    assert {name.split(".")[1] for name in moved if name.startswith("backbone.")} == {"layer4"}


@pytest.mark.parametrize(
    ("name", "arguments", "blocks"),
    [
        ("vit_tiny_patch16_224", {"global_pool": "map"}, 12),
        ("vit_small_patch16_dinov3", {"depth": 3}, 3),
        ("resnet18", {}, 8),
    ],
)
def test_what_follows_the_last_block_is_no_block_of_its_own(name, arguments, blocks):
    assert len(stem_and_blocks(timm.create_model(name, num_classes=0, **arguments))) == 1 + blocks


@pytest.mark.parametrize(("keeps", "frozen_views"), [(True, 24), (False, 24 + 14)])
def test_frozen_blocks_run_once_if_their_output_is_kept(pictures, keeps, frozen_views):
    config = tiny_config(pictures, *ADAPT)
    learner = Learner(task_of(config), config, {None: 5}, 20, single_process(), keeps)
    outputs = []
    block = learner.task.backbone.blocks[0]
    block.register_forward_hook(lambda _, __, output: outputs.append(output))
    loss = learner.backpropagate(first_batch(config, range(12)), 10)["loss"]
    assert sum(map(len, outputs)) == frozen_views
    assert not any(output.requires_grad for output in outputs)
    actual, expected = outcome(learner.network, loss), plain_step(config)
    assert largest_error(actual, {name: expected[name] for name in actual}) < 1e-10


def test_the_plans_know_what_is_frozen(pictures, monkeypatch):
    backend = single_process()
    whole, part = (tiny_config(pictures, "model.depth=6", *more) for more in ([], ADAPT))
    plans = [plan_memory(task_of(config), config, None, backend) for config in (whole, part)]
    assert plans[1].fixed < plans[0].fixed and plans[1].in_a_pass < plans[0].in_a_pass
    assert plans[1].waiting == 2 * 5 * 16 * 8  # views, tokens, width and bytes
    assert flops_per_image(task_of(part)) < 0.5 * flops_per_image(task_of(whole))
    assert plan_execution(task_of(part), part, None, backend).keeps_frozen_output
    monkeypatch.setattr(backend, "memory", lambda: 12 * plans[1].waiting)
    assert not plan_execution(task_of(part), part, None, backend).keeps_frozen_output


def test_a_stored_run_continues_with_its_maths_and_against_its_start():
    fixtures = REPOSITORY / "tests/fixtures"
    shutil.copytree(fixtures / "format-1-adapt/stopped", "run")
    simclr.train("run_dir=run", "device=cpu", f"data.root={fixtures / 'format-1/pictures'}")
    for name in ("loss", "grad_norm", "start_effective_rank"):
        expected = series(fixtures / "format-1-adapt/finished", name)
        assert series("run", name) == pytest.approx(expected, rel=1e-9) and max(expected) == 10


def test_views_that_are_not_upright_come_in_all_eight_orientations(pictures):
    view = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    views = torch.from_numpy(view).repeat(16, 1, 1, 1)
    reorient(views, np.arange(16) / 16)
    expected = [np.rot90(each, turns) for each in (view, view[::-1]) for turns in range(4)]
    counts = Counter(each.tobytes() for each in views.numpy())
    assert counts == {each.tobytes(): 2 for each in expected}

    upright, turned = (
        first_batch(tiny_config(pictures, f"augment.upright={each}"), range(12))
        for each in (True, False)
    )
    assert torch.equal(upright.augmentations, turned.augmentations)
    assert torch.equal(upright.crops.sum((1, 2)), turned.crops.sum((1, 2)))
    assert (upright.crops != turned.crops).flatten(1).any(1).sum() > 12


@pytest.fixture
def clock(monkeypatch):
    """Simulated time, in which a step takes by its patches, and an image in a score 20 ms.

    A readout takes as long again for each pair of views, to make them and to add them up.
    """
    now = SimpleNamespace(seconds=0.0)
    began = time.time()
    fake = SimpleNamespace(monotonic=lambda: now.seconds, time=lambda: began + now.seconds)
    for module in (duration, interruptions):
        monkeypatch.setattr(module, "time", fake)
    monkeypatch.setattr("simclr.commands.time", fake)
    step, outputs, add = Learner.step, Extractor.outputs, Sums.add

    def slow_step(learner, batch, done, lr):
        kept, head_alone = learner.phase(done)
        now.seconds += (kept or 9) / 9 * (0.5 if head_alone else 1.5)
        return step(learner, batch, done, lr)

    def slow_outputs(extractor, images):
        now.seconds += 0.02 * len(images)
        return outputs(extractor, images)

    def slow_add(sums, pairs):
        now.seconds += 0.02 * len(pairs)
        add(sums, pairs)

    monkeypatch.setattr(Sums, "add", slow_add)
    monkeypatch.setattr(Learner, "step", slow_step)
    monkeypatch.setattr(Extractor, "outputs", slow_outputs)
    return now


def test_minutes_become_steps_once_and_the_run_is_that_of_those_steps(pictures, unbroken, clock):
    def train(name, *more):
        typed = [*WITHOUT_LENGTH, *FAST, *ADAPT, f"model.init={unbroken}", "eval.every=auto"]
        return simclr.train(*typed, f"data.root={pictures}", f"run_dir={name}", *more)

    budgeted = train("budgeted", "train.minutes=2")
    assert clock.seconds == pytest.approx(120, rel=0.05)
    steps = last_checkpoint(budgeted)["settings"]["train.steps"]
    assert max(series(budgeted)) == steps > 50
    plain = train("plain", f"train.steps={steps}", "eval.every=0")
    assert series(budgeted) == series(plain)

    train("stopped", "train.minutes=2", "train.stop_at_step=0", "eval.every=0")
    stored = last_checkpoint("stopped")["total_steps"]
    clock.seconds += 1000
    expected = train("expected", f"train.steps={stored}", "eval.every=0")
    assert_bit_identical(train("stopped", "train.minutes=2", "eval.every=0"), expected)

    clock.seconds = 0
    branch = train("branch", "resume=plain", "train.minutes=0.5", "eval.every=0")
    assert clock.seconds == pytest.approx(30, rel=0.05) and min(series(branch)) == steps + 1
    assert last_checkpoint(train("brief", "train.minutes=0.5"))["total_steps"] == 0
    with pytest.raises(SettingsError, match="both set the length"):
        train("twice", "train.minutes=1", "train.epochs=3")


def test_a_budget_says_when_its_scores_leave_images_out(pictures, clock, monkeypatch):
    monkeypatch.setattr("simclr.plan.duration.MIN_SCORED_IMAGES", 10)
    typed = [*WITHOUT_LENGTH, "train.minutes=0.05", "eval.every=auto", "train.stop_at_step=0"]
    run = simclr.train(*typed, f"data.root={pictures}", "run_dir=run")
    assert last_checkpoint(run)["settings"]["eval.max_images"] == 10
    assert "eval.max_images=10: a score on more" in (run / "train.log").read_text()
