"""Assembling a run, for pretraining and classification alike: from a task to the loop's parts."""

from dataclasses import dataclass

import torch

from simclr.config.schema import Config, LoopConfig
from simclr.data.loader import Loader, ViewReader
from simclr.data.order import Order
from simclr.data.sources.base import Source
from simclr.data.views import ViewSpec
from simclr.distributed.backends.base import Backend
from simclr.errors import SettingsError
from simclr.evaluation.features import Extractor
from simclr.evaluation.monitor import Monitor, StartModel
from simclr.model.backbone import Network
from simclr.model.encoder import PatchDrop
from simclr.model.spec import ModelSpec
from simclr.training.memory import ExecutionPlan, plan_execution
from simclr.training.objectives import NtXent
from simclr.training.optimizer import Schedule, parameter_groups
from simclr.training.settling import check_batch, small_views
from simclr.training.step import Checkpoint, Learner, Task
from simclr.training.throughput import StepFlops, count_flops

MAX_EVALUATION_BATCH = 128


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
    flops = None
    if isinstance(config, Config):  # The count does not know the linear probe's frozen backbone.
        flops = count_flops(task, config, backend)

    stored_plan = checkpoint["layout"] if checkpoint and not is_branch else None
    plan = plan_execution(task, config, stored_plan, backend)
    torch.set_num_threads(plan.threads)
    sizes = plan.micro_batch_sizes()
    learner = Learner(task, config, sizes, schedule.steps, backend, plan.keeps_frozen_output)
    if checkpoint:
        learner.load_state_dict(checkpoint)

    batch = min(plan.micro_batch_size, MAX_EVALUATION_BATCH)
    extractor = Extractor(
        task.backbone, task.views.model_input, learner.precision, batch, plan.workers, backend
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
    return Training(learner, plan, schedule, loader, extractor, monitor, flops, first_step)
