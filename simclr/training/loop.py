"""The training loop, and what happens between its steps: logging, evaluation and saving."""

import dataclasses
import signal
from collections.abc import Callable
from contextlib import closing
from typing import Any

from torch import Tensor

from simclr.config import flatten
from simclr.data.loader import Loader
from simclr.data.reading import Failure
from simclr.errors import Interrupted, RunError
from simclr.evaluation.monitor import Monitor
from simclr.reporting.log import Log
from simclr.reporting.progress import Progress
from simclr.training.checkpoints import Checkpoint
from simclr.training.compile_watch import CompileWatch
from simclr.training.flops import Work
from simclr.training.layout import Layout
from simclr.training.meter import Meter, Reading
from simclr.training.optimizer import Schedule
from simclr.training.recorder import SilentRecorder
from simclr.training.step import BaseLearner

MAX_FAILING_STEPS = 20


@dataclasses.dataclass
class Loop:
    learner: BaseLearner[Any]
    layout: Layout
    loader: Loader
    schedule: Schedule
    monitor: Monitor | None
    recorder: SilentRecorder
    log: Log
    step: int  # how many are done
    saved_step: int | None  # that of the newest checkpoint in the run folder
    work: Work | None = None

    def __post_init__(self) -> None:
        self.config, self.backend = self.learner.config, self.learner.backend
        stop = self.config.train.stop_at_step
        self._end = self.schedule.steps if stop is None else min(stop, self.schedule.steps)
        self._failing, self._skipped = 0, int(self.learner.updater.skipped.cpu())
        self._unreadable: set[str] = set()
        self._compiling = CompileWatch(self.learner.compiles, self.backend, self.log)
        self._unread: tuple[int, Callable[[], Reading]] | None = None

    def run(self) -> None:
        try:
            self._catch_up()
            self._train()
        except Interrupted as interruption:
            name = signal.Signals(interruption.signal_number).name
            self._save_and_say(
                f"Stopped by {name} at step {self.step:,}. The same command goes on."
            )
            raise
        if self.step < self.schedule.steps:
            self._save_and_say(f"Stopped at step {self.step:,}. To go on, drop train.stop_at_step.")
        else:
            self._save()
            self.recorder.export(self._state)
            self.recorder.finish()

    def _catch_up(self) -> None:
        """Do what is due at the first step, if an earlier job has not."""
        self.backend.host.raise_if_stopped()
        if not self.backend.host.broadcast_object(self.recorder.has("effective_rank", self.step)):
            self._evaluate_if_due()
        if self.step:  # a branch must not depend on its source, which may be pruned
            self._save()

    def _train(self) -> None:
        steps = range(self.step, self._end)
        self._meter = Meter(self.config.train.batch_size, self.step, self.work, self.backend)
        self._progress = Progress(self.log, self.step, self.schedule.steps)
        batches = self.loader.batches(steps)
        with self._progress, closing(batches), self.recorder.tracing(len(steps)) as mark_step:
            for done in steps:
                with self._compiling.step(self.learner.changes_shapes(done)):
                    views, failures = self._meter.wait_for(batches)
                    figures = self.learner.step(views, done, self.schedule.lr(done))
                    self.step = done + 1
                    wishes = self.recorder.is_time_to_save(), bool(failures)
                    stop_signal, time_to_save, any_failed = self.backend.host.poll(*wishes)
                if any_failed:
                    self._note_unreadable(failures)
                self._after_step(figures, stop_signal, bool(time_to_save))
                mark_step()
                if done == steps.start:  # only now does the optimizer have a state
                    self.recorder.prepare_to_save(self._state)

    def _after_step(self, figures: dict[str, Tensor], stop_signal: int, time_to_save: bool) -> None:
        self._progress.advance(self.step)
        self._report()  # on an earlier step, now that this one keeps the device busy
        saving = time_to_save or self._is_due(self.config.checkpoint.every) or self._is_milestone()
        pausing = saving or stop_signal or self._is_evaluating() or self.step == self._end
        if pausing or self._is_logged(self.step) or self.step % MAX_FAILING_STEPS == 0:
            self._unread = self.step, self._meter.start_reading(self.step, figures)
        if not pausing:
            return
        self._report()
        if stop_signal:
            raise Interrupted(stop_signal)
        with self._meter.paused():
            self._evaluate_if_due()
            # While steps fail, a checkpoint would only push out those from before the trouble.
            if saving and not self._failing:
                self._save()

    def _note_unreadable(self, own: list[Failure]) -> None:
        failures = [each for theirs in self.backend.host.all_gather_objects(own) for each in theirs]
        self.recorder.skip(failures)
        # Only this job's count: those of an outage that is over must not stop the next.
        self._unreadable |= {name for name, _ in failures}
        images, share = self.loader.reader.order.images, self.config.data.max_skipped
        if len(self._unreadable) > share * images:
            raise RunError(
                f"{len(self._unreadable):,} of {images:,} images were unreadable, which is more "
                f"than data.max_skipped={share:g}. The last was {': '.join(failures[-1])}. "
                "Check that their disk is still there, or raise that key."
            )

    def _is_due(self, every: int) -> bool:
        return every > 0 and self.step % every == 0

    def _is_milestone(self) -> bool:
        return self.step > 0 and self._is_due(self.config.checkpoint.milestone_every)

    def _is_evaluating(self) -> bool:
        last = self.step == self.schedule.steps
        return self.monitor is not None and (last or self._is_due(self.monitor.every))

    def _is_logged(self, step: int) -> bool:
        return step % self.config.log.every == 0 or step in (1, self.schedule.steps)

    def _report(self) -> None:
        if self._unread is None:
            return
        (step, read), self._unread = self._unread, None
        values = read()
        self._failing = int(values.pop("failing"))
        if self._is_logged(step):
            values |= {"chance_loss": self.learner.chance_loss, "lr": self.schedule.lr(step - 1)}
            self._record(step, values)
            self._progress.show(step, values)
        if values["skipped_steps"] > self._skipped:
            self._skipped = int(values["skipped_steps"])
            self.log.info(f"step {step}: skipped {self._skipped} steps so far, as not finite.")
        if self._failing >= min(MAX_FAILING_STEPS, self.schedule.steps):
            raise RunError(
                f"The loss or its gradient was not finite in the {self._failing} steps up to "
                f"step {step}, and no checkpoint was written during them. Lower optim.lr or "
                "raise train.precision, and add resume=CHECKPOINT to branch from the last one."
            )

    def _evaluate_if_due(self) -> None:
        if self.monitor is not None and self._is_evaluating():
            with self._compiling.evaluation():
                values = self.monitor.measure()
            self.recorder.skip(list(self.monitor.extractor.failures.items()))
            score = f"kNN accuracy {values['knn_top1']:.1%}  " if "knn_top1" in values else ""
            self.log.info(
                f"step {self.step}/{self.schedule.steps}  {score}effective rank "
                f"{values['effective_rank']:.1f}  spread {values['feature_spread']:.2f}"
            )
            self._record(self.step, values)

    def _record(self, step: int, values: Reading) -> None:
        self.recorder.write(step, values)
        self.recorder.warn_of_troubles(self.layout.workers > 0 or self.layout.device != "cpu")

    def _save(self) -> None:
        if self.saved_step != self.step:
            self.recorder.save(self._state, self._is_milestone())
            self.saved_step = self.step

    def _save_and_say(self, message: str) -> None:
        self._save()
        self.recorder.finish()
        self.log.info(message)

    def _state(self) -> Checkpoint:
        return self.learner.state_dict() | {
            "step": self.step,
            "total_steps": self.schedule.steps,
            "settings": flatten(self.config),
            "layout": dataclasses.asdict(self.layout),
        }
