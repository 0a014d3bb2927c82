"""A rank's part in a training job: agree on the run, build its parts, and hand them to the loop."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch

from simclr.config import Config, check_batch_divides, flatten, unflatten
from simclr.data.index import Index, build_index, count_new_images, open_index
from simclr.data.loader import ViewReader
from simclr.data.order import Order
from simclr.data.sources import Source
from simclr.distributed.backend import Backend
from simclr.errors import RunError, SettingsError
from simclr.evaluation.knn import KnnMonitor, choose_subsets
from simclr.model.export import loading_line
from simclr.model.network import Network
from simclr.overrides import Request
from simclr.reporting.log import Log
from simclr.training.checkpoints import Checkpoint
from simclr.training.continuation import resolve
from simclr.training.description import describe
from simclr.training.layout import Layout, choose_layout
from simclr.training.loop import Loop
from simclr.training.naming import branch_point, choose_folder
from simclr.training.optimizer import Schedule, check_optimizer
from simclr.training.recorder import Recorder, SilentRecorder
from simclr.training.run_folder import RunFolder
from simclr.training.step import Learner


def run(backend: Backend, argument: dict[str, Any]) -> str:
    """Returns the run folder."""
    log = Log(backend.rank, backend.world_size)
    with ExitStack() as stack:
        stack.enter_context(log.catching_warnings())
        stack.enter_context(_explaining_memory_errors())
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        job = _Job(Request(**argument), backend, log, stack)
        job.run()
        return job.path


class _Job:
    folder: RunFolder  # on rank 0 alone

    def __init__(self, request: Request, backend: Backend, log: Log, stack: ExitStack) -> None:
        self.request, self.backend, self.log, self.stack = request, backend, log, stack
        self.job_id = f"{backend.placement.job}/{len(request.earlier_jobs)}"
        self.path, settings, self.checkpoint, self.continues = backend.host.from_first_rank(
            self._open
        )
        self.config = unflatten(settings)
        self.step = self.checkpoint["step"] if self.checkpoint else 0

    def run(self) -> None:
        config, backend, checkpoint = self.config, self.backend, self.checkpoint
        if self.continues and checkpoint and backend.host.from_first_rank(self._has_finished):
            return
        check_batch_divides(config.train.batch_size, backend.world_size)
        check_optimizer(config.optim)
        network = Network(config.model, config.projector, config.seed)
        stored_layout = checkpoint["layout"] if checkpoint and self.continues else None
        layout = choose_layout(config, network, stored_layout, backend)
        torch.set_num_threads(layout.threads)

        index = backend.host.from_first_rank(self._index)
        sources = open_index(index, config.data)
        order = Order(config.seed, len(sources["train"]), config.train.batch_size)
        steps = self._count_steps(order)
        learner = Learner(network, config, layout.micro_batch_size, backend)
        if checkpoint:
            learner.load_state_dict(checkpoint)
        self.checkpoint = checkpoint = None  # as large as the model three times

        for line in describe(self.path, learner, layout, sources, range(self.step, steps)):
            self.log.info(line)
        Loop(
            config,
            layout,
            learner,
            ViewReader(
                sources["train"], order, config.augment, config.model.image_size, learner.dtype
            ),
            Schedule(config.optim.lr, config.optim.warmup, steps),
            _knn_monitor(config, layout, sources, learner),
            self._recorder(index),
            self.log,
        ).run(self.step, saved=self.continues)

    def _open(self) -> tuple[str, dict[str, Any], Checkpoint | None, bool]:
        self.folder = choose_folder(self.request, self.job_id, self.backend.placement.restarts > 0)
        continues = self.folder.newest_checkpoint() is not None
        return str(self.folder.path), *resolve(self.request, self.folder, self.log), continues

    def _has_finished(self) -> bool:
        assert self.checkpoint is not None
        if self.step < self.checkpoint["total_steps"] or not self.folder.backbone.exists():
            return False
        self.log.info(f"{self.path} has already finished its {self.step:,} steps. Load it with:")
        self.log.info(f"  {loading_line(self.folder.backbone)}")
        self.log.info("To train again, add resume=never.")
        return True

    def _index(self) -> Index:
        if not self.continues:
            return build_index(self.config.data)
        index = self.folder.index()
        if added := count_new_images(index, self.config.data):
            self.log.info(f"Ignoring {added:,} images that were added after this run began.")
        return index

    def _count_steps(self, order: Order) -> int:
        if not order.steps_per_epoch:
            most = order.images // self.backend.world_size * self.backend.world_size
            cure = f"Use train.batch_size={most} or less." if most >= 2 else "Add more images."
            raise SettingsError(
                f"train.batch_size={order.batch_size} exceeds the {order.images} images. {cure}"
            )
        steps = self.config.train.steps or self.config.train.epochs * order.steps_per_epoch
        if self.step >= steps and not self.continues:
            raise SettingsError(
                f"The checkpoint is at step {self.step}, and the schedule has only {steps}. "
                "Raise train.epochs or train.steps to extend the run."
            )
        return steps

    def _recorder(self, index: Index) -> SilentRecorder:
        if self.backend.rank:
            return SilentRecorder()
        if not self.continues:
            source = branch_point(flatten(self.config))
            self.folder.begin({"job": self.job_id, "branched_from": source}, index)
        recorder = Recorder(
            self.folder, self.config, self.step if self.continues else None, self.log
        )
        return self.stack.enter_context(closing(recorder))


def _knn_monitor(
    config: Config, layout: Layout, sources: dict[str, Source], learner: Learner
) -> KnnMonitor | None:
    subsets = choose_subsets(sources["train"], sources.get("val"), config.seed)
    if subsets is None or not config.eval.every:
        return None
    return KnnMonitor(
        *subsets,
        embed=learner.embed,
        size=config.model.image_size,
        crop_fraction=config.eval.crop_fraction,
        batch_size=min(layout.micro_batch_size, 128),
        workers=layout.workers,
        backend=learner.backend,
    )


@contextmanager
def _explaining_memory_errors() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not typed and "can't allocate memory" not in str(error):
            raise
        raise RunError(
            "Out of memory. Set train.micro_batch_size below the micro-batch shown above: "
            f"that changes the speed, not the result. ({str(error).partition('. Of the')[0][:200]})"
        ) from None
