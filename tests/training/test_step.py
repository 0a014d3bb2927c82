"""Precisions, optimizers, dropout, memory, and steps that are not finite."""

import math
from unittest.mock import Mock

import on_ranks
import pytest
import torch
from reference import first_batch, largest_error, learner_on, outcome, task_of, tiny_config
from tiny import (
    FAST,
    assert_bit_identical,
    assert_same_losses,
    last_checkpoint,
    saved_steps,
    series,
    single_process,
)

from simclr.data.loader import Batch
from simclr.distributed.backends.base import Backend
from simclr.errors import RunError, SettingsError
from simclr.loss import global_nt_xent
from simclr.training.memory import MemoryPlan, plan_memory
from simclr.training.optimizer import Schedule
from simclr.training.step import Learner


def learner_for(config, micro_batch_size=12):
    return learner_on(single_process(), config, micro_batch_size)


def test_the_second_pass_replays_dropout(pictures):
    config = tiny_config(pictures, "model.drop_path=0.5")
    views, ours, plain = first_batch(config, range(12)), *(learner_for(config, 5) for _ in "ab")
    pieces = enumerate(views.split(5, 2))
    features = [plain._features(plain._images(piece), piece, 0, number) for number, piece in pieces]
    loss = global_nt_xent(plain.network.projector(torch.cat(features)), 0.2, plain.backend).loss
    loss.backward()
    actual = outcome(ours.network, ours.backpropagate(views, 0)["loss"])
    assert largest_error(actual, outcome(plain.network, loss)) < 1e-10
    assert ours.backpropagate(views, 1)["loss"] != loss  # another step, other masks


def test_the_schedule_warms_up_and_then_follows_a_cosine():
    rates = [Schedule(peak=2, warmup_share=0.2, steps=10).lr(step) for step in range(10)]
    assert rates == pytest.approx([1, 2] + [1 + math.cos(math.pi * k / 8) for k in range(8)])


def test_clipping_bounds_the_gradient_and_the_norm_is_from_before(pictures):
    config = tiny_config(pictures, "optim.clip_grad_norm=0.01")
    learner = learner_for(config)
    assert learner.step(first_batch(config, range(12)), 0, 0.0)["grad_norm"] > 0.1
    after = torch.nn.utils.get_total_norm([p.grad for p in learner.network.parameters()])
    assert after.item() == pytest.approx(0.01, rel=1e-4)


def test_a_frozen_patch_embedding_stays_as_it_began(train):
    frozen = "model.freeze_patch_embedding=true"
    before = last_checkpoint(train("run", frozen, "train.stop_at_step=0"))["model"]
    after = last_checkpoint(train("run", frozen, "train.stop_at_step=2"))["model"]
    unchanged = [name for name in before if torch.equal(before[name], after[name])]
    assert unchanged == ["backbone.patch_embed.proj.weight", "backbone.patch_embed.proj.bias"]


@pytest.mark.parametrize(
    "setting",
    ["train.precision=bf16", "train.precision=fp16", "optim.name=lars", "optim.name=lamb"],
)
def test_other_precisions_and_optimizers_resume_exactly(train, unbroken, setting):
    typed = [setting, "train.micro_batch_size=5"]
    whole = train("whole", *typed)
    assert series(whole)[1] == pytest.approx(series(unbroken)[1], abs=0.1)
    assert series(whole, "skipped_steps")[20] < 10
    train("parts", *typed, "train.stop_at_step=9")
    assert_bit_identical(train("parts", *typed), whole)


def test_a_cpu_with_bf16_takes_it_for_a_large_backbone_unless_the_run_began_without(
    train, monkeypatch
):
    def precision(run, until):
        folder = train(run, "train.precision=auto", f"train.stop_at_step={until}")
        return last_checkpoint(folder)["precision"]

    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    assert precision("small", 1) == "fp32"
    monkeypatch.setattr("simclr.distributed.backends.cpu.MIN_PARAMETERS_FOR_BF16", 1000)
    assert precision("large", 1) == precision("large", 2) == "bf16"
    assert precision("small", 2) == "fp32"
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    assert precision("large", 3) == "fp32"


def test_the_loss_scalers_first_overflows_do_not_stop_the_run(train, monkeypatch):
    scaler = torch.amp.GradScaler
    monkeypatch.setattr(torch.amp, "GradScaler", lambda *a, **k: scaler(*a, 2.0**40, **k))
    run = train("run", "train.precision=fp16", "train.steps=40")
    assert 20 < series(run, "skipped_steps")[40] < 40


@pytest.mark.parametrize("setting", ["optim.name=adamw", "optim.name=lars", "train.precision=fp16"])
def test_many_bad_steps_stop_the_run_and_spare_its_checkpoint(train, monkeypatch, setting):
    step = Learner.step

    def poisoned(learner, views, done, lr):
        factor = torch.nan if done >= 12 else 1
        return step(learner, Batch(views.crops, views.augmentations * factor), done, lr)

    monkeypatch.setattr(Learner, "step", poisoned)
    with pytest.raises(RunError, match="not finite in the 20 steps up to step 32"):
        train("run", setting, "train.steps=99", "checkpoint.every=2", "checkpoint.keep=1")
    assert saved_steps("run") == [12]


def test_micro_batches_of_a_backbone_with_batch_norm_are_refused(train):
    with pytest.raises(SettingsError, match="would not be exact"):
        train("run", *on_ranks.RESNET, "train.micro_batch_size=6")


def test_the_automatic_micro_batch_follows_the_memory(pictures):
    config = tiny_config(pictures, "train.batch_size=1000", "model.image_size=128")
    plan = plan_memory(task_of(config), config, None, single_process())
    sizes = [plan.micro_batch_size(gibibytes * 2**30) for gibibytes in (0, 1, 2, 64)]
    assert 1 == sizes[0] < sizes[1] < sizes[2] < sizes[3] == 1000


def test_running_out_of_memory_names_the_key(train, monkeypatch):
    monkeypatch.setattr(Learner, "_features", lambda *_: torch.empty(2**55))
    with pytest.raises(RunError, match=r"Out of memory. Set train.micro_batch_size below"):
        train("run")


def test_each_shape_has_its_micro_batch_and_a_stored_run_keeps_its_own(train, monkeypatch):
    def sizes(run):
        layout = last_checkpoint(run)["layout"]
        return layout["with_fewer_patches"], layout["micro_batch_size"]

    def plan(_task, _config, kept, _backend):
        return MemoryPlan(images=12, fixed=0, in_a_pass=kept or 9, waiting=0)

    expected = train("whole", *FAST)
    monkeypatch.setattr("simclr.training.memory.plan_memory", plan)
    monkeypatch.setattr(Backend, "memory", lambda _: 30)
    assert sizes(train("run", *FAST, "train.stop_at_step=3")) == ({5: 6, 7: 4}, 3)
    monkeypatch.setattr(Backend, "memory", lambda _: 999)
    assert sizes(train("run", *FAST)) == ({5: 6, 7: 4}, 3)
    assert_same_losses("run", expected)


@pytest.mark.parametrize(("precision", "views"), [("bf16", 24), ("fp32", 24 + 14)])
def test_in_half_precision_a_replayed_micro_batch_is_not_augmented_again(
    pictures, precision, views
):
    config = tiny_config(pictures, f"train.precision={precision}")
    learner = learner_for(config, 5)
    learner.augment = Mock(wraps=learner.augment)
    learner.backpropagate(first_batch(config, range(12), torch.float32), 0)
    assert sum(len(call.args[0]) for call in learner.augment.call_args_list) == views
