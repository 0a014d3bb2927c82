"""Assembling the loop's parts from a task, and the start-up lines that describe them."""

import platform
from dataclasses import dataclass

import timm
import torch

from simclr.config.schema import Config, LoopConfig
from simclr.data.loader import Loader, ViewReader
from simclr.data.order import Order
from simclr.data.sources.base import Source
from simclr.data.views import ViewSpec
from simclr.distributed.backends.base import Backend
from simclr.errors import SettingsError
from simclr.evaluation.features import Extractor, scoring_batch
from simclr.evaluation.monitor import Monitor, StartModel
from simclr.model.backbone import Network, stem_and_blocks
from simclr.model.encoder import PatchDrop
from simclr.model.spec import ModelSpec
from simclr.training.memory import ExecutionPlan, plan_execution
from simclr.training.objectives import NtXent
from simclr.training.optimizer import Schedule, parameter_groups
from simclr.training.scaling import check_batch
from simclr.training.settling import small_views
from simclr.training.step import Checkpoint, Learner, Task
from simclr.training.throughput import StepFlops, count_flops, repays_compiling, seconds_on_gpus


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
    patch_drop = PatchDrop.of(network.backbone, config.model.patch_drop)
    model_input = ModelSpec.of_run(config).model_input
    small = small_views(config, network.backbone)
    views = ViewSpec(config.views.large, model_input, patch_drop.patches, small)
    return Task(
        network,
        network.backbone,
        NtXent(network.projector, config.loss, config.train.batch_size, views.count),
        views,
        parameter_groups(network, config),
        patch_drop,
        config.projector.warmup,
    )


def build_training(
    task: Task,
    config: LoopConfig,
    sources: dict[str, Source],
    backend: Backend,
    checkpoint: Checkpoint | None,
    is_branch: bool = False,
    start_model: StartModel = lambda: None,
) -> Training:
    """Prepare to train on sources["train"]. A branch loads the checkpoint but makes a new plan."""
    images = sources["train"]
    check_batch(config.train.batch_size, backend.world_size, len(images))
    order = Order(config.seed, len(images), config.train.batch_size)
    schedule = Schedule.of(config, order.steps_per_epoch)
    first_step = checkpoint["step"] if checkpoint else 0
    if is_branch and first_step >= schedule.steps:
        raise SettingsError(
            f"The checkpoint is at step {first_step}, and the schedule has only {schedule.steps}. "
            "Raise train.epochs or train.steps to extend the run."
        )
    flops = count_flops(task, config, backend)
    steps = range(first_step, schedule.steps)
    seconds = seconds_on_gpus(task, flops, steps, backend.world_size)
    if isinstance(config, Config) and config.train.minutes and (is_branch or not checkpoint):
        seconds = 60 * config.train.minutes  # The steps are not known yet.
    repays = repays_compiling(task, steps, seconds)

    stored_plan = checkpoint["layout"] if checkpoint and not is_branch else None
    plan = plan_execution(task, config, stored_plan, backend)
    torch.set_num_threads(plan.threads)
    sizes = plan.micro_batch_sizes()
    learner = Learner(
        task, config, sizes, schedule.steps, backend, plan.keeps_frozen_output, repays
    )
    if checkpoint:
        learner.load_state_dict(checkpoint)

    model_input = task.views.model_input
    batch = scoring_batch(task.backbone, model_input, config.train.micro_batch_size, backend)
    extractor = Extractor(
        task.backbone, model_input, learner.precision, batch, plan.workers, backend
    )
    monitor = None
    if isinstance(config, Config) and config.eval.every:
        monitor = Monitor(sources, extractor, start_model, config.eval.max_images, config.seed)
    # Evaluation's workers need shared memory while the loader's still hold theirs.
    for_evaluation = extractor.shared_memory(max(monitor.sizes())) if monitor else 0
    reader = ViewReader(
        images, order, config.augment, task.views, learner.dtype, task.objective.needs_labels
    )
    loader = Loader(reader, plan.workers, backend, for_evaluation)
    # The count does not know the linear probe's frozen backbone, so only pretraining reports it.
    reported = flops if isinstance(config, Config) else None
    return Training(learner, plan, schedule, loader, extractor, monitor, reported, first_step)


def describe_job(folder: str, config: Config, training: Training, images: list[str]) -> list[str]:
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
        "run folder": folder,
        "versions": f"Python {platform.python_version()}, torch {torch.__version__}, "
        f"timm {timm.__version__}",
        "device": f"{backend.describe()}, {learner.precision}{_describe_compiling(learner)}",
        "ranks": f"{backend.world_size}, each with {backend.memory() / 2**30:.1f} GiB of memory, "
        f"{plan.threads} threads and {plan.workers} loader workers",
        "images": images[0],
        **({"": images[1]} if images[1:] else {}),
        "model": f"{ModelSpec.of_run(config).summary()}; recipe {config.recipe}",
        "weights": f"pretrained, from {config.model.init}" if config.model.init else untrained,
        "trains": _describe_trained(config, learner.task.backbone),
        "views": " and ".join(
            f"{crops.number} of {crops.size} px" for crops in learner.task.views.by_size
        ),
        "batch": f"{batch} images, {batch // backend.world_size} a rank, {micro}",
        "scoring": f"{training.extractor.batch_size} images a pass",
    }
    return [f"{name:<11}{text}" for name, text in rows.items()]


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


def describe_schedule(training: Training) -> str:
    steps = training.schedule.steps
    parts = [f"{steps:,} steps"]
    if alone := training.learner.task.head_steps(steps):
        parts.append(f"the first {alone:,} for the projector alone")
    if training.first_step:
        parts.append(f"resuming at step {training.first_step:,}")
    return f"{'schedule':<11}{', '.join(parts)}"
