"""The training loop, and what happens between its steps: logging, evaluation and saving."""

import dataclasses
import math
from collections.abc import Callable
from contextlib import closing

from simclr.config import Config, flatten
from simclr.data.loader import ViewReader, load_batches
from simclr.errors import RunError
from simclr.evaluation.knn import KnnMonitor
from simclr.reporting.log import Log
from simclr.reporting.progress import Progress
from simclr.training.checkpoints import Checkpoint
from simclr.training.layout import Layout
from simclr.training.meter import Meter, Reading
from simclr.training.optimizer import Schedule
from simclr.training.recorder import SilentRecorder
from simclr.training.step import Learner

MAX_FAILING_STEPS = 20


@dataclasses.dataclass
class Loop:
    config: Config
    layout: Layout
    learner: Learner
    reader: ViewReader
    schedule: Schedule
    monitor: KnnMonitor | None
    recorder: SilentRecorder
    log: Log

    def run(self, step: int, saved: bool) -> None:
        """Train on from `step`, which has a checkpoint in the run folder if `saved`."""
        backend, total, stop = (
            self.learner.backend,
            self.schedule.steps,
            self.config.train.stop_at_step,
        )
        steps = range(step, total if stop is None else min(stop, total))
        self.step, self._saved_step = step, step if saved else None
        self._failing, self._skipped = 0, int(self.learner.updater.skipped)
        self._unread: tuple[int, Callable[[], Reading]] | None = None
        if not backend.host.broadcast_object(self.recorder.has("knn_top1", step)):
            self._evaluate_if_due()
        if step:  # a branch must not depend on its source, which may be pruned
            self._save()

        self._meter = Meter(self.config.train.batch_size, step, backend)
        self._progress = Progress(self.log, step, total, visible=backend.rank == 0)
        with (
            self._progress,
            closing(load_batches(self.reader, steps, self.layout.workers, backend)) as batches,
        ):
            for done in steps:
                figures = self.learner.step(
                    self._meter.wait_for(batches), done, self.schedule.lr(done)
                )
                self.step = done + 1
                self._progress.advance(self.step)
                self._report()
                evaluating = self.monitor is not None and self._is_due(self.config.eval.every)
                pausing = (
                    evaluating
                    or self._is_due(self.config.checkpoint.every)
                    or self.step == steps.stop
                )
                if pausing or self._is_logged(self.step) or self.step % MAX_FAILING_STEPS == 0:
                    self._unread = self.step, self._meter.start_reading(self.step, figures)
                if pausing:
                    self._pause()
        self._save()
        if self.step == total:
            self.recorder.export(self._state)
        else:
            self.log.info(
                f"Stopped at step {self.step:,} of {total:,}. To go on, drop train.stop_at_step."
            )

    def _is_due(self, every: int) -> bool:
        return every > 0 and (self.step % every == 0 or self.step == self.schedule.steps)

    def _is_logged(self, step: int) -> bool:
        return step % self.config.log.every == 0 or step in (1, self.schedule.steps)

    def _pause(self) -> None:
        self._report()
        with self._meter.paused():
            self._evaluate_if_due()
            # While steps fail, a checkpoint would only push out those from before the trouble.
            if self._is_due(self.config.checkpoint.every) and not self._failing:
                self._save()

    def _report(self) -> None:
        if self._unread is None:
            return
        (step, read), self._unread = self._unread, None
        values = read()
        self._failing = int(values.pop("failing"))
        if self._is_logged(step):
            chance = math.log(2 * self.config.train.batch_size - 1)
            values |= {"chance_loss": chance, "lr": self.schedule.lr(step - 1)}
            self.recorder.write(step, values)
            self._progress.show(step, values)
        if values["skipped_steps"] > self._skipped:
            self._skipped = int(values["skipped_steps"])
            self.log.info(
                f"step {step}: {self._skipped} steps so far were not finite, and skipped."
            )
        if self._failing >= min(MAX_FAILING_STEPS, self.schedule.steps):
            raise RunError(
                f"The loss or its gradient was not finite in the {self._failing} steps up to "
                f"step {step}, and no checkpoint was written during them. Lower optim.lr or "
                "raise train.precision, and add resume=CHECKPOINT to branch from the last one."
            )

    def _evaluate_if_due(self) -> None:
        if self.monitor is not None and self._is_due(self.config.eval.every):
            accuracy = self.monitor.accuracy()
            self.recorder.write(self.step, {"knn_top1": accuracy})
            self.log.info(f"step {self.step}/{self.schedule.steps}  kNN accuracy {accuracy:.1%}")

    def _save(self) -> None:
        if self._saved_step != self.step:
            self.recorder.save(self._state)
            self._saved_step = self.step

    def _state(self) -> Checkpoint:
        return self.learner.state_dict() | {
            "step": self.step,
            "total_steps": self.schedule.steps,
            "settings": flatten(self.config),
            "layout": dataclasses.asdict(self.layout),
        }
