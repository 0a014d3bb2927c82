"""Assembling the loop's parts from a task, and the start-up lines that describe them."""

import platform
from dataclasses import dataclass
from typing import Any

import timm
import torch

from simclr import log
from simclr.config.schema import Config, LoopConfig
from simclr.data.collection import Splits
from simclr.data.loader import Loader, ViewReader
from simclr.data.order import Order
from simclr.data.views import Crops, ViewSpec
from simclr.distributed.backends.base import Backend
from simclr.errors import SettingsError
from simclr.evaluation.features import Extractor, scoring_batch
from simclr.evaluation.monitor import Monitor, StartModel
from simclr.model.backbone import Network, stem_and_blocks
from simclr.model.encoder import PatchDrop, takes_smaller_sizes
from simclr.model.spec import ModelSpec
from simclr.training.memory import ExecutionPlan, plan_execution
from simclr.training.objectives import NtXent
from simclr.training.optimizer import Schedule, parameter_groups
from simclr.training.step import Checkpoint, Learner, Task
from simclr.training.throughput import StepFlops, count_flops, repays_compiling, seconds_on_gpus

SMALL_SIDE = 3 / 7  # SwAV and DINO put views of 96 px beside those of 224.


@dataclass(frozen=True)
class Training:
    """All that the loop drives."""

    learner: Learner
    plan: ExecutionPlan
    schedule: Schedule
    loader: Loader
    extractor: Extractor  # It runs the backbone on images without augmentation.
    monitor: Monitor | None
    flops: StepFlops | None
    first_step: int


def pretraining_task(network: Network, config: Config) -> Task:
    preprocessing = ModelSpec.of_run(config).preprocessing
    large, small = _sizes_of_views(config, network.backbone)
    patch_drop = PatchDrop.of(network.backbone, config.model.patch_drop, large)
    views = ViewSpec(config.views.large, preprocessing, patch_drop.patches, small, large)
    return Task(
        network,
        network.backbone,
        NtXent(network.projector, config.loss, config.train.batch_size, views.count),
        views,
        parameter_groups(network, config),
        patch_drop,
        config.projector.warmup,
        config.projector.sees_patches,
    )


def _sizes_of_views(config: Config, backbone: Any) -> tuple[int, Crops | None]:
    """The side of the large views, and any small ones."""
    views = config.views
    whole = config.model.image_size
    large = views.large_size or whole
    if large == whole and not views.small:
        return large, None
    if not takes_smaller_sizes(backbone):
        raise SettingsError(
            "A view smaller than model.image_size needs timm's plain VisionTransformer, which "
            f"model.name={config.model.name} is not. Set views.small=0 and views.large_size=null."
        )
    patch = backbone.patch_embed.patch_size[0]
    if large != whole:
        _check_side("views.large_size", large, patch, whole)
    if not views.small:
        return large, None
    small = views.small_size or max(1, round(SMALL_SIDE * large / patch)) * patch
    _check_side("views.small_size", small, patch, large - patch)
    return large, Crops(views.small, small, views.small_area)


def _check_side(key: str, side: int, patch: int, most: int) -> None:
    possible = range(patch, most + 1, patch)
    if side not in possible:
        nearest = sorted(sorted(possible, key=lambda each: abs(each - side))[:2])
        cure = " or ".join(f"{key}={each}" for each in nearest) or "views.small=0"
        raise SettingsError(
            f"Views cannot be {side} px wide. Their side must be a multiple of the patch size, "
            f"{patch} px, and at most {most} px. Use {cure}."
        )


def check_batch(batch_size: int, world_size: int, images: float = float("inf")) -> None:
    if images < max(2, world_size):
        raise SettingsError(
            f"There are only {images} images. Training needs at least two, and at least one for "
            "each process. To cut a large image into tiles, add data.tile=256."
        )
    below = int(min(batch_size, images)) // world_size * world_size
    sizes = " or ".join(str(size) for size in (below, below + world_size) if 2 <= size <= images)
    if batch_size > images:
        raise SettingsError(
            f"train.batch_size={batch_size} exceeds the {images} images. "
            f"Use train.batch_size={sizes} or less, or leave it out."
        )
    if batch_size % world_size:
        raise SettingsError(
            f"{world_size} processes cannot share train.batch_size={batch_size} evenly. "
            f"Use train.batch_size={sizes}, or a number of processes that divides it."
        )


def build_training(
    task: Task,
    config: LoopConfig,
    splits: Splits,
    backend: Backend,
    checkpoint: Checkpoint | None,
    is_branch: bool = False,
    start_model: StartModel = lambda: None,
) -> Training:
    """Prepare to train on splits["train"]. A branch loads the checkpoint but makes a new plan."""
    images = splits["train"]
    check_batch(config.train.batch_size, backend.world_size, len(images))
    order = Order(config.seed, len(images), config.train.batch_size)
    schedule = Schedule.of(config, order.steps_per_epoch)
    first_step = checkpoint["step"] if checkpoint else 0
    if is_branch and first_step >= schedule.steps:
        raise SettingsError(
            f"The checkpoint is at step {first_step}, and the schedule has only {schedule.steps}. "
            "Raise train.epochs or train.steps to extend the run."
        )
    parameters = sum(each.numel() for each in task.backbone.parameters())
    resumed = None if is_branch else checkpoint
    backend.choose_default_precision(parameters, resumed["precision"] if resumed else None)
    flops = count_flops(task, config, backend)
    steps = range(first_step, schedule.steps)
    seconds = seconds_on_gpus(task, flops, steps, backend.world_size)
    if isinstance(config, Config) and config.train.minutes and not resumed:
        seconds = 60 * config.train.minutes  # The steps are not known yet.
    repays = repays_compiling(task, steps, seconds)

    plan = plan_execution(task, config, resumed["layout"] if resumed else None, backend)
    torch.set_num_threads(plan.threads)
    sizes = plan.micro_batch_sizes()
    learner = Learner(
        task, config, sizes, schedule.steps, backend, plan.keeps_frozen_output, repays
    )
    if checkpoint:
        learner.load_state_dict(checkpoint)

    preprocessing = task.views.preprocessing
    batch = scoring_batch(task.backbone, preprocessing, config.train.micro_batch_size, backend)
    extractor = Extractor(
        task.backbone, preprocessing, learner.precision, batch, plan.workers, backend
    )
    monitor = None
    if isinstance(config, Config) and config.eval.every:
        monitor = Monitor(splits, extractor, start_model, config.eval.max_images, config.seed)
    # Evaluation's workers need shared memory while the loader's still hold theirs.
    for_evaluation = extractor.shared_memory(max(monitor.sizes())) if monitor else 0
    reader = ViewReader(
        images, order, config.augment, task.views, learner.dtype, task.objective.needs_labels
    )
    loader = Loader(reader, plan.workers, backend, for_evaluation)
    # The count does not know the linear probe's frozen backbone, so only pretraining reports it.
    reported = flops if isinstance(config, Config) else None
    return Training(learner, plan, schedule, loader, extractor, monitor, reported, first_step)


def describe_job(config: Config, training: Training) -> None:
    """The lines that a job prints before its first step."""
    learner = training.learner
    plan = training.plan
    backend = learner.backend
    batch = config.train.batch_size
    micro = f"micro-batch {plan.micro_batch_size}" + "".join(
        f", or {size} with {kept} patches"
        for kept, size in plan.with_fewer_patches.items()
        if size != plan.micro_batch_size
    )
    untrained = "random, with a structured start" if config.model.structured_start else "random"
    rows = {
        "versions": f"Python {platform.python_version()}, torch {torch.__version__}, "
        f"timm {timm.__version__}",
        "device": f"{backend.describe()}, {learner.precision}{_describe_compiling(learner)}",
        "ranks": f"{backend.world_size}, each with {backend.memory() / 2**30:.1f} GiB of memory, "
        f"{plan.threads} threads and {plan.workers} loader workers",
        "model": f"{ModelSpec.of_run(config).summary()}; recipe {config.recipe}",
        "weights": f"pretrained, from {config.model.init}" if config.model.init else untrained,
        "trains": _describe_trained(config, learner.task.backbone),
        "views": " and ".join(
            f"{crops.number} of {crops.size} px" for crops in learner.task.views.by_size
        ),
        "batch": f"{batch} images, {batch // backend.world_size} a rank, {micro}",
        "scoring": f"in batches of {training.extractor.batch_size} images",
        "schedule": _describe_schedule(training),
    }
    for label, text in rows.items():
        is_about_steps = label in ("trains", "views", "batch")
        if training.schedule.steps or not is_about_steps:
            log.row(label, text)


def _describe_compiling(learner: Learner) -> str:
    if learner.compiles:
        return ", compiled"
    is_open = learner.config.train.compile == "auto" and learner.backend.compiles_by_default
    if is_open and not learner.wants_compiling:
        return ", not compiled, since the run is too short to repay that"
    return ""


def _describe_trained(config: Config, backbone: torch.nn.Module) -> str:
    total = sum(each.numel() for each in backbone.parameters())
    trained = sum(each.numel() for each in backbone.parameters() if each.requires_grad)
    part = "all blocks"
    if last := config.model.trained_blocks:
        part = f"the last {last} of {len(stem_and_blocks(backbone)) - 1} blocks"
    return f"{part} ({trained:,} of {total:,} parameters), and the projector"


def _describe_schedule(training: Training) -> str:
    steps = training.schedule.steps
    parts = [f"{steps:,} steps" if steps else "no steps, only the readout"]
    if alone := training.learner.task.head_steps(steps):
        parts.append(f"the first {alone:,} for the projector alone")
    if training.first_step:
        parts.append(f"resuming at step {training.first_step:,}")
    return ", ".join(parts)
