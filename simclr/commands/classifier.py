"""The run in which `simclr eval` trains a classifier: a fine-tuning, or the published probe."""

import dataclasses
import os
from typing import Any

import numpy as np
from torch import nn

from simclr import log, migrate
from simclr.commands.context import Context
from simclr.config.commands import EvalCommandConfig
from simclr.config.fields import Role
from simclr.config.settings import flatten, role_of, unflatten
from simclr.data.changes import content_checksum
from simclr.data.collection import Collection
from simclr.data.images.picture import Bands
from simclr.data.views import ViewSpec
from simclr.errors import SettingsError
from simclr.files import checksum
from simclr.model.backbone import classifier_of
from simclr.model.encoder import PatchDrop
from simclr.model.spec import ModelSpec
from simclr.plan.facts import Facts
from simclr.plan.resolve import ROOTS, RunPlan, before_rules
from simclr.plan.schedule import keep_batch_if_possible
from simclr.runs.locate import Run, locate, run_hash, with_the_crop
from simclr.runs.recorder import FinalModel, recording
from simclr.runs.weights import Weights
from simclr.training.build import build_training
from simclr.training.loop import Loop
from simclr.training.objectives import Classification
from simclr.training.optimizer import check_optimizer, parameter_groups
from simclr.training.step import Task


def train_classifier(
    context: Context, config: EvalCommandConfig, weights: Weights, images: Collection, suffix: str
) -> tuple[nn.Module, ModelSpec, dict[str, Any]]:
    """Return the trained model and what it was trained with. The same command continues it."""
    if config.train.stop_at_step is not None:
        raise SettingsError("A score needs the whole schedule. Drop train.stop_at_step.")
    check_optimizer(config.optim)
    inputs = context.backend.host.from_first_rank(lambda: _inputs(weights, images))
    run, config = _plan(context, config, inputs, len(images), suffix)
    weights = weights.at_size(config.model.image_size)  # A resumed run has the size that it stored.
    bands = run.record["bands"] if run.resumes else weights.spec.preprocessing.bands
    # The classifier is a timm folder, and so it is scored with timm's rounding.
    spec = weights.spec.but(bands=Bands(*bands) if bands else None, rounds_down=False)
    model = _model(config, weights, len(images.classes))
    objective = Classification(len(images.classes))
    groups = parameter_groups(model, config)
    task = Task(model, model, objective, ViewSpec(1, spec.preprocessing), groups, PatchDrop())
    training = build_training(task, config, {"train": images}, context.backend, run.checkpoint)
    steps = training.schedule.steps
    where = f"on {len(images):,} images, in {run.location}"
    log.row("training", f"steps {run.step:,} to {steps:,} {where}")
    record = {"inputs": inputs, "bands": bands}
    with recording(run, config, FinalModel("classifier", spec, images.classes), record) as recorder:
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
    return model, spec, settings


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
    context: Context, config: EvalCommandConfig, inputs: dict[str, Any], images: int, suffix: str
) -> tuple[Run, EvalCommandConfig]:
    overrides = {
        key: value
        for key, value in context.request.overrides.items()
        if key not in ROOTS and role_of(key) is not Role.SHAPES_SCORE
    }
    settings = flatten(config) | {"run_dir": config.run_dir and config.run_dir + suffix}
    request = dataclasses.replace(context.request, settings=settings, overrides=overrides)
    facts = context.facts(images)
    on_one_rank = RunPlan(config).derive(
        [keep_batch_if_possible], Facts(images, stated=facts.stated)
    )
    name = migrate.classifier_folder(flatten(on_one_rank.config), overrides, inputs, suffix)
    name = name or f"runs/{config.protocol}-{run_hash(with_the_crop(overrides) | inputs)}{suffix}"
    run = locate(request, name, context.backend, context.stack)
    plan = RunPlan(unflatten(before_rules(request, run), EvalCommandConfig))
    if not run.resumes:
        plan = plan.derive([keep_batch_if_possible], facts)
        plan.announce()
    elif "inputs" not in run.record:
        raise SettingsError(f"The run in {run.location} has lost run.json. Choose another run_dir.")
    elif changed := [key for key, value in run.record["inputs"].items() if value != inputs[key]]:
        raise SettingsError(
            f"The run in {run.location} differs in {', '.join(changed)}. Choose another run_dir."
        )
    return run, plan.config


def _model(config: EvalCommandConfig, weights: Weights, classes: int) -> Any:
    model: Any = weights.spec.build(config.seed, classes)
    head = {id(parameter) for parameter in classifier_of(model).parameters()}
    new = {name for name, parameter in model.named_parameters() if id(parameter) in head}
    weights.load_into(model, new)
    if config.protocol == "linear":
        model.eval()  # A frozen backbone keeps the statistics of its BatchNorm too.
        if isinstance(getattr(model, "norm", None), nn.LayerNorm):
            model.norm.reset_parameters()  # The published protocol does this too.
    return model
