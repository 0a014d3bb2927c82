"""A rank's part in a training job: agree on the run, build its parts, and hand them to the loop."""

import functools
from contextlib import ExitStack, closing
from typing import Any

import torch

from simclr.config import Config, flatten, unflatten
from simclr.data.index import Index, build_index, changes_since, describe_index, open_index
from simclr.data.loader import Loader, ViewReader
from simclr.data.order import Order
from simclr.data.sources import Source
from simclr.data.views import centre_view
from simclr.distributed.backend import Backend
from simclr.errors import RunError, SettingsError
from simclr.evaluation.features import Extractor
from simclr.evaluation.knn import KnnMonitor, choose_subsets
from simclr.model.export import loading_line
from simclr.model.network import Network
from simclr.overrides import Request, is_url
from simclr.reporting.log import Log
from simclr.training.batch_size import check_batch, shrink_batch
from simclr.training.checkpoints import Checkpoint
from simclr.training.continuation import resolve
from simclr.training.description import describe
from simclr.training.exhaustion import explaining_exhaustion
from simclr.training.layout import Layout, choose_layout
from simclr.training.loop import Loop
from simclr.training.naming import branch_point, choose_folder
from simclr.training.optimizer import Schedule, check_optimizer
from simclr.training.recorder import Recorder, SilentRecorder
from simclr.training.run_folder import RunFolder
from simclr.training.step import Learner


def run(backend: Backend, argument: dict[str, Any]) -> str:
    """Returns the run folder's path on rank 0's host."""
    log = Log(backend.rank, backend.world_size)
    with log.catching_warnings(), explaining_exhaustion(), ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        job = _Job(Request(**argument), backend, log, stack)
        if not backend.host.from_first_rank(job.has_finished):
            job.prepare().run()
        return job.path


class _Job:
    folder: RunFolder  # on rank 0 alone

    def __init__(self, request: Request, backend: Backend, log: Log, stack: ExitStack) -> None:
        self.request, self.backend, self.log, self.stack = request, backend, log, stack
        self.job_id = f"{backend.placement.job}/{len(request.earlier_jobs)}"
        opened = backend.host.from_first_rank(self._open)
        self.location, self.path, self.continues, settings, self.checkpoint = opened
        self.config = unflatten(settings, Config)
        self.step: int = self.checkpoint["step"] if self.checkpoint else 0

    def has_finished(self) -> bool:
        at_end = self.continues and self.checkpoint and self.step == self.checkpoint["total_steps"]
        if not (at_end and self.folder.has_backbone()):
            return False
        self.log.info(
            f"{self.location} has already finished its {self.step:,} steps. Load it with:\n"
            f"  {loading_line(self.folder.backbone)}\nTo train again, add resume=never."
        )
        return True

    def prepare(self) -> Loop:
        """Quick checks come first, and nothing is written before all have passed."""
        config, backend = self.config, self.backend
        checkpoint, self.checkpoint = self.checkpoint, None  # three times the model: let it go
        if "train.batch_size" in self.request.typed:
            check_batch(config.train.batch_size, backend.world_size)
        check_optimizer(config.optim)
        network = Network(config.model, config.projector, config.seed)

        index = backend.host.from_first_rank(self._index)
        sources, images = open_index(index, config.data), index["train"]["count"]
        shrink_batch(config, images, self.request.typed, self.log)
        check_batch(config.train.batch_size, backend.world_size, images)
        order = Order(config.seed, images, config.train.batch_size)
        schedule = Schedule(config.optim.lr, config.optim.warmup, self._count_steps(order))

        stored_layout = checkpoint["layout"] if checkpoint and self.continues else None
        layout = choose_layout(config, network, stored_layout, backend)
        torch.set_num_threads(layout.threads)
        learner = Learner(network, config, layout.micro_batch_size, backend)
        if checkpoint:
            learner.load_state_dict(checkpoint)

        steps = range(self.step, schedule.steps)
        for line in describe(
            self.location, learner, layout, describe_index(index, config.data), steps
        ):
            self.log.info(line)
        size, saved_step = config.model.image_size, self.step if self.continues else None
        reader = ViewReader(sources["train"], order, config.augment, size, learner.dtype)
        loader = Loader(reader, layout.workers, backend)
        monitor = _knn_monitor(learner, layout, sources)
        recorder = SilentRecorder() if backend.rank else self._recorder(index, saved_step)
        return Loop(
            learner, layout, loader, schedule, monitor, recorder, self.log, self.step, saved_step
        )

    def _open(self) -> tuple[str, str, bool, dict[str, Any], Checkpoint | None]:
        restarted = self.backend.placement.restarts > 0
        folder = self.folder = choose_folder(self.request, self.job_id, restarted)
        self.stack.callback(folder.release)
        if self.backend.rank_0_may_move and not is_url(folder.location):
            self.log.warning(
                f"Only this host has {folder.location}, and rank 0 may be on another next time. "
                "Unless the hosts share that folder, give run_dir a gs:// URL."
            )
        self.found_record = folder.record()
        if self.found_record:
            folder.claim(self.log)
        settings, checkpoint = resolve(self.request, folder, restarted, self.log)
        return folder.location, str(folder.path), bool(folder.checkpoints()), settings, checkpoint

    def _index(self) -> Index:
        tick = self.backend.host.working_alone
        if not self.continues:
            return build_index(self.config.data, tick)
        index = self.folder.index()
        for note in changes_since(index, self.config.data, tick):
            self.log.info(note)
        return index

    def _count_steps(self, order: Order) -> int:
        steps = self.config.train.steps or self.config.train.epochs * order.steps_per_epoch
        if self.step >= steps and not self.continues:
            raise SettingsError(
                f"The checkpoint is at step {self.step}, and the schedule has only {steps}. "
                "Raise train.epochs or train.steps to extend the run."
            )
        return steps

    def _recorder(self, index: Index, saved_step: int | None) -> Recorder:
        self.folder.claim(self.log)
        if self.folder.record() != self.found_record:
            raise RunError(
                f"Another job has begun a run in {self.location}. Run the command again."
            )
        if not self.continues:
            source = branch_point(flatten(self.config))
            self.folder.begin({"job": self.job_id, "branched_from": source}, index)
        recorder = Recorder(self.folder, self.config, saved_step, self.log)
        return self.stack.enter_context(closing(recorder))


def _knn_monitor(learner: Learner, layout: Layout, sources: dict[str, Source]) -> KnnMonitor | None:
    config = learner.config
    subsets = choose_subsets(sources["train"], sources.get("val"), config.seed)
    if subsets is None or not config.eval.every:
        return None
    size, batch_size = config.model.image_size, min(layout.micro_batch_size, 128)
    prepare = functools.partial(centre_view, size=size, crop_fraction=config.eval.crop_fraction)
    extractor = Extractor(prepare, learner.embed, size, batch_size, layout.workers, learner.backend)
    return KnnMonitor(*subsets, extractor)
