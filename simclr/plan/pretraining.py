"""The plan of a pretraining run: which facts are measured, and which rules apply in which order.

`simclr train` and `simclr inspect` both get their plan from `plan_pretraining`.
"""

import shlex
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from simclr import log
from simclr.config.compose import Request, refuse_stored_code
from simclr.config.fields import Role
from simclr.config.schema import Config
from simclr.config.settings import flatten, role_of, shapes_run, unflatten
from simclr.data.bands import ImageStatistics
from simclr.data.collection import Collection
from simclr.errors import RunError, SettingsError
from simclr.model.backbone import architecture, check_architecture, size_problem, timm_arguments
from simclr.model.spec import ModelSpec
from simclr.plan import from_scratch, model, schedule
from simclr.plan.facts import Facts, Rule, with_image_facts
from simclr.plan.resolve import RunPlan, before_rules, differences
from simclr.reporting.verdict import DOWNLOAD
from simclr.runs.folder import RunFolder
from simclr.runs.locate import Run
from simclr.training.optimizer import check_optimizer

ENOUGH_FROM_SCRATCH = 100_000  # With fewer images, pretrained weights usually serve better.


def rules_for(config: Config, is_branch: bool = False) -> list[Rule]:
    if is_branch:
        return [model.bands, model.patch_drop, schedule.keep_batch_if_possible]
    rules: list[Rule] = [model.architecture_of_start, model.bands]
    if from_scratch.applies(config):
        rules += [from_scratch.model_size, from_scratch.view_size]
        rules += [from_scratch.method, from_scratch.schedule]
    rules += [model.patch_drop, model.parts_for_vits, model.trained_blocks]
    return [*rules, schedule.scale_to_devices, schedule.size_of_ending]


def config_before_rules(request: Request, run: Run) -> Config:
    """Its keys that find the images and the initial weights are final already."""
    settings = before_rules(request, run)
    refuse_stored_code(settings, request.overrides)
    return unflatten(settings, Config)


def check_request(config: Config, request: Request, run: Run) -> None:
    """Refuse what cannot work, or would not train as the user means it, before any long scan."""
    check_optimizer(config.optim)
    lengths = sorted(request.stated.keys() & {"train.steps", "train.epochs"})
    if config.train.minutes and lengths and not run.resumes:
        raise SettingsError(
            f"train.minutes and {lengths[0]} both set the length. Drop one of them."
        )
    if run.checkpoint:
        return
    has_images = config.data.root or "data.builtin" in request.stated
    if config.recipe.startswith("imagenet") and not has_images:
        raise SettingsError(
            f"recipe={config.recipe} has no images, since ImageNet cannot be downloaded. Add "
            "data.root=FOLDER, or data.root=synthetic to measure the speed alone."
        )
    check_architecture(config.model)
    name = config.model.name
    if config.model.init is None and name != architecture(config.model):
        raise SettingsError(
            f"model.name={name} names pretrained weights, but would train from random ones. Type "
            f"model.init={name} to start from them, or model.name={architecture(config.model)}."
        )
    if config.model.init is None and config.train.steps == 0:
        raise SettingsError(
            "train.steps=0 fits a readout to pretrained weights. Add some, such as "
            f"model.init={DOWNLOAD}."
        )
    if config.model.init is None and (blocks := config.model.trained_blocks):
        raise SettingsError(
            f"recipe={config.recipe} with model.trained_blocks={blocks} would freeze random "
            f"weights. Add pretrained ones, such as model.init={DOWNLOAD}."
        )


def plan_pretraining(config: Config, run: Run, images: Collection, facts: Facts) -> RunPlan[Config]:
    """Measure the images, derive the plan and announce it. `facts` has the devices and start."""
    if run.resumes:
        return RunPlan(config)
    sample = ImageStatistics(images)
    if not run.is_branch:
        facts = with_image_facts(facts, config, sample)
    elif "data.root" in facts.stated and not config.data.bands:
        preprocessing = ModelSpec.of_run(config).preprocessing
        facts = replace(facts, bands=sample.bands_for(preprocessing))
    plan = RunPlan(config).derive(rules_for(config, run.is_branch), facts)
    if not run.is_branch or "data.root" in facts.stated:
        for line in sample.describe(
            facts.bands or ModelSpec.of_run(plan.config).preprocessing.bands
        ):
            log.info(line)
    plan.announce()
    if not run.is_branch:
        _review(plan.config, facts)
    return plan


def _review(config: Config, facts: Facts) -> None:
    """Refuse a new run's plan if its parts do not fit together, and warn if it is a poor one."""
    settings = config.model
    channels = len(facts.bands.numbers) if facts.bands else 3
    for key, values in {"mean": settings.mean, "std": settings.std}.items():
        if len(values) != channels:
            raise SettingsError(
                f"model.{key}={values} must have {channels} numbers, one for each channel."
            )
    problem = size_problem(architecture(settings), timm_arguments(settings), settings.image_size)
    if problem and settings.init and "model.image_size" in facts.stated:
        raise SettingsError(problem)
    if problem:
        log.warning(f"{problem} Otherwise the model never sees two edges of each view.")
    least = schedule.demand_of(facts.device).least_images
    enough = max(1, facts.images // least)
    if enough < facts.ranks <= facts.images:
        log.warning(
            f"{facts.images:,} images are too few for {facts.ranks} devices, which each need "
            f"{least} in a step to be busy. {enough} would be about as fast."
        )
    if from_scratch.applies(config) and facts.images < ENOUGH_FROM_SCRATCH:
        advice = "pretrained weights usually serve better than a start from scratch"
        cure = f"To start from such weights, add model.init={DOWNLOAD}"
        log.row("advice", f"with {facts.images:,} images, {advice}. {cure}")


def mention_similar_run(plan: RunPlan[Config], location: str) -> None:
    """People mean to continue a run that has stopped halfway, or to make a finished one longer."""
    ours = flatten(plan.config)
    derived = {key for choice in plan.choices for key in choice.settings}
    keys = [key for key in ours if shapes_run(key) and key not in derived]
    similar = []
    for folder in map(RunFolder, sorted(Path(location).parent.glob("*"))):
        with suppress(OSError, RunError):
            if not folder.checkpoints():
                continue
            theirs = ours | folder.shown_settings()
            changed = [key for key in keys if ours[key] != theirs[key]]
            is_near = len(changed) == 1 and changed != ["seed"] and not folder.backbone.exists()
            is_longer = set(changed) <= {"train.epochs", "train.steps"}
            if changed and "recipe" not in changed and (is_near or is_longer):
                similar.append((changed, theirs, folder))
    if not similar:
        return
    changed, theirs, folder = min(similar, key=lambda each: len(each[0]))
    advice = f"To branch from it instead, add resume={shlex.quote(folder.newest_checkpoint())}"
    if any(role_of(key) is Role.SHAPES_WEIGHTS for key in changed):
        advice = "Its model or optimizer differs, so this run cannot branch from it."
    changes = differences(ours, theirs, changed)
    log.info(f"Starting afresh beside {folder.location}: {changes}. {advice}")
