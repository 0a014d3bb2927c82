"""Training on labels: the runs of `simclr eval`, and the fine-tunings of `simclr classify`."""

import dataclasses
import os
from typing import Any

import numpy as np
from torch import nn

from simclr import log, migrate
from simclr.commands.context import Context
from simclr.config.commands import EvalCommandConfig
from simclr.config.compose import compose_request
from simclr.config.fields import Role
from simclr.config.settings import flatten, role_of, unflatten, with_settings
from simclr.data.changes import content_checksum
from simclr.data.collection import Collection
from simclr.data.images.picture import Bands
from simclr.data.views import ViewSpec
from simclr.errors import SettingsError
from simclr.evaluation.predictions import Features
from simclr.evaluation.scores import Predictions
from simclr.evaluation.splits import Folds
from simclr.files import checksum
from simclr.model.backbone import classifier_of
from simclr.model.encoder import PatchDrop
from simclr.model.head import Head
from simclr.model.readout import with_readout
from simclr.model.spec import ModelSpec
from simclr.plan.facts import Choice, Facts
from simclr.plan.resolve import ROOTS, RunPlan, before_rules
from simclr.plan.schedule import keep_batch_if_possible
from simclr.runs.locate import Run, locate, run_hash, with_the_crop
from simclr.runs.recorder import FinalModel, recording
from simclr.runs.weights import Weights
from simclr.training.build import build_training
from simclr.training.loop import BaseRecorder, Loop
from simclr.training.objectives import Classification
from simclr.training.optimizer import check_optimizer, parameter_groups
from simclr.training.step import Task

# A fine-tuning's ten epochs cost about as much as so many forward passes.
PASSES_AN_IMAGE = 35
LABELS_TO_BEAT_A_READOUT = 50  # With 20 a class, fine-tuning gained nothing, and with 5 it lost.


def in_memory(context: Context, start: Weights, images: Collection) -> Weights:
    """Fine-tune a classifier as `simclr eval` would, without a run folder. Return its backbone."""
    backend = context.backend
    defaults = backend.host.from_first_rank(
        lambda: compose_request(["protocol=finetune"], "eval").settings
    )
    given = context.request.settings
    settings = defaults | {key: given[key] for key in defaults if key in given}
    plan = RunPlan(unflatten(settings | {"log.every": 100}, EvalCommandConfig))
    config = plan.derive([keep_batch_if_possible], context.facts(len(images))).config
    task = _task(config, start, len(images.classes))
    training = build_training(task, config, {"train": images}, backend, checkpoint=None)
    Loop(training, BaseRecorder(), is_saved=True).run()
    trained = task.network.state_dict()
    tensors = {name: trained[name].cpu() for name in trained if name in start.tensors}
    return dataclasses.replace(start, tensors=tensors)


def train_classifier(
    context: Context,
    config: EvalCommandConfig,
    weights: Weights,
    folds: Folds,
    images: Collection,
    suffix: str,
) -> tuple[nn.Module, ModelSpec, dict[str, Any], Predictions | None]:
    """Return the model, what it was trained with, and the predictions of any probe it began as.

    The same command continues it.
    """
    if config.train.stop_at_step is not None:
        raise SettingsError("A score needs the whole schedule. Drop train.stop_at_step.")
    check_optimizer(config.optim)
    inputs = context.backend.host.from_first_rank(lambda: _inputs(weights, images))
    run, config = _plan(context, config, weights, inputs, images, suffix)
    weights = weights.at_size(config.model.image_size)  # A resumed run has the size that it stored.
    bands = run.record["bands"] if run.resumes else weights.spec.preprocessing.bands
    # The classifier is a timm folder, and so it is scored with timm's rounding.
    spec = weights.spec.but(bands=Bands(*bands) if bands else None, rounds_down=False)
    weights = dataclasses.replace(weights, spec=spec, head=None)
    of_probe = None
    if config.protocol == "finetune":
        weights, of_probe = _with_probes(context, folds, weights, images.classes)
    task = _task(config, weights, len(images.classes))
    training = build_training(task, config, {"train": images}, context.backend, run.checkpoint)
    steps = training.schedule.steps
    where = f"on {len(images):,} images, in {run.location}"
    log.row("training", f"steps {run.step:,} to {steps:,} {where}")
    record = {"inputs": inputs, "bands": bands}
    beside = (weights.readout, weights.head) if weights.to_logits else ()
    final = FinalModel("classifier", spec, images.classes, *beside)
    with recording(run, config, final, record) as recorder:
        Loop(training, recorder, is_saved=run.resumes).run()
    settings = {
        "preset": config.preset,
        "steps": steps,
        "batch_size": config.train.batch_size,
        **({"layer_decay": config.layer_decay} if config.protocol == "finetune" else {}),
        "optim": dataclasses.asdict(config.optim),
        "augment": dataclasses.asdict(config.augment),
        "classifier": f"{run.location}/classifier",
    }
    return with_readout(task.network, weights.to_logits), spec, settings, of_probe


def _with_probes(
    context: Context, folds: Folds, weights: Weights, classes: list[str]
) -> tuple[Weights, Predictions]:
    """The weights with the heads of `protocol=linear`, and that protocol's predictions."""

    def probed(model: nn.Module) -> tuple[Head, Predictions]:
        features = Features.of(folds, context.extractor(model, weights.spec))
        predictions = features.by_linear_probe(is_quiet=True).require_any()
        assert features.probe is not None
        return features.probe.as_head(len(classes)), predictions

    head, predictions = probed(weights.embedder())
    of_own_features = probed(weights.backbone())[0] if weights.readout else head
    return weights.with_heads(classes, head, of_own_features), predictions


def _keep_the_probe(config: EvalCommandConfig, facts: Facts) -> list[Choice]:
    if config.protocol != "finetune" or facts.stated & {"optim.lr", "train.steps", "train.epochs"}:
        return []
    reason = f"with under {LABELS_TO_BEAT_A_READOUT} labels a class, the readout's probe is best"
    return [Choice({"optim.lr": 0.0, "train.steps": 1}, reason)]


def _inputs(weights: Weights, images: Collection) -> dict[str, Any]:
    """The run knows its weights and its images by checksums, so their paths may change."""
    labels = checksum([np.asarray(images.labels, np.int64)])
    names = (os.fsencode(images.name(index)) for index in range(len(images)))
    return {
        "the weights": weights.checksum(),
        "the images": checksum(names, start=labels),
        "the content of the images": content_checksum(images),
    }


def _plan(
    context: Context,
    config: EvalCommandConfig,
    weights: Weights,
    inputs: dict[str, Any],
    images: Collection,
    suffix: str,
) -> tuple[Run, EvalCommandConfig]:
    overrides = {
        key: value
        for key, value in context.request.overrides.items()
        if key not in ROOTS and role_of(key) is not Role.SHAPES_SCORE
    }
    settings = flatten(config) | {"run_dir": config.run_dir and config.run_dir + suffix}
    request = dataclasses.replace(context.request, settings=settings, overrides=overrides)
    facts = context.facts(len(images))
    as_released = with_settings(config, migrate.classifier_defaults(config.protocol, overrides))
    on_one_rank = Facts(len(images), stated=facts.stated)
    as_released = RunPlan(as_released).derive([keep_batch_if_possible], on_one_rank).config
    name = migrate.classifier_folder(flatten(as_released), overrides, inputs, suffix)
    name = name or f"runs/{config.protocol}-{run_hash(with_the_crop(overrides) | inputs)}{suffix}"
    run = locate(request, name, context.backend, context.stack)
    plan = RunPlan(unflatten(before_rules(request, run), EvalCommandConfig))
    if not run.resumes:
        plan = plan.derive([keep_batch_if_possible], facts)
        if weights.readout and len(images) < LABELS_TO_BEAT_A_READOUT * len(images.classes):
            plan = plan.derive([_keep_the_probe], facts)
        plan.announce()
    elif "inputs" not in run.record:
        raise SettingsError(f"The run in {run.location} has lost run.json. Choose another run_dir.")
    elif changed := [key for key, value in run.record["inputs"].items() if value != inputs[key]]:
        raise SettingsError(
            f"The run in {run.location} differs in {', '.join(changed)}. Choose another run_dir."
        )
    return run, plan.config


def _task(config: EvalCommandConfig, weights: Weights, classes: int) -> Task:
    if config.protocol == "finetune":
        model = weights.whole_model().float()
    else:
        model = _frozen(config, weights, classes)
    # timm's own head trains beside the readout's, so that timm still loads a classifier.
    both = with_readout(model, weights.to_logits, adds_own_features=True)
    views = ViewSpec(1, weights.spec.preprocessing)
    groups = parameter_groups(model, config)
    return Task(model, both, Classification(classes), views, groups, PatchDrop())


def _frozen(config: EvalCommandConfig, weights: Weights, classes: int) -> nn.Module:
    """With a new head, as the published linear evaluation has it."""
    model: Any = weights.spec.build(config.seed, classes)
    head = {id(parameter) for parameter in classifier_of(model).parameters()}
    new = {name for name, parameter in model.named_parameters() if id(parameter) in head}
    weights.load_into(model, new)
    if isinstance(getattr(model, "norm", None), nn.LayerNorm):
        model.norm.reset_parameters()
    return model.eval()  # type: ignore[no-any-return]
