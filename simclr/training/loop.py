"""The training loop, and what happens between its steps: logging, evaluation and saving."""

import dataclasses
import math
import signal
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from typing import TypedDict

from simclr import log
from simclr.config.schema import Config, LoopConfig
from simclr.config.settings import flatten
from simclr.data.collection import Failure
from simclr.distributed.host import HostChannel
from simclr.errors import Interrupted, RunError
from simclr.model.readout import Readout
from simclr.model.state_dict import Tensors
from simclr.reporting.measures import NAMES, measure_in, shown
from simclr.reporting.progress import StepProgress
from simclr.training.build import Training
from simclr.training.compile_watch import CompileWatch
from simclr.training.interruptions import AUTO_STEPS, FlagExchange, Flags, Interval
from simclr.training.step import Checkpoint, Metrics
from simclr.training.throughput import Measured, Meter

MAX_FAILING_STEPS = 20
# With `eval.every` and `checkpoint.every` at auto, each takes at most this share of a run's time.
EVALUATION_SHARE, SAVING_SHARE = 0.02, 0.005
# A run from pretrained weights is short, and can do harm. So it is scored more often.
ADAPTING_SHARE, ADAPTING_SCORES = 0.04, 10


class Result(TypedDict, total=False):
    """What the ending adds to a run's last checkpoint."""

    readout: Readout | None
    start_readout: Readout | None
    start: Tensors  # They are here only if the run delivers them in place of its trained weights.


def evaluation_interval(config: LoopConfig, steps: int, host: HostChannel) -> Interval:
    every = config.eval.every if isinstance(config, Config) else 0
    if isinstance(config, Config) and config.model.init:
        auto_steps = min(AUTO_STEPS, math.ceil(steps / ADAPTING_SCORES))
        return Interval(every, ADAPTING_SHARE, host, auto_steps)
    return Interval(every, EVALUATION_SHARE, host)


class BaseRecorder:
    """What the loop asks of a recorder. This one writes nothing, as on every rank but 0."""

    def write(self, step: int, values: Mapping[str, float], reads_in_parallel: bool) -> None:
        pass

    def has(self, name: str, step: int) -> bool:
        return False

    def skip(self, failures: list[tuple[str, str]]) -> None:
        pass

    def tracing(self, steps: int) -> AbstractContextManager[Callable[[], None]]:
        return nullcontext(lambda: None)

    def prepare_to_save(self, state: Callable[[], Checkpoint]) -> None:
        pass

    def is_time_to_save(self) -> bool:
        return False

    def save(self, state: Callable[[], Checkpoint], milestone: bool) -> None:
        pass

    def save_if_best(self, state: Callable[[], Checkpoint]) -> None:
        """Call it right after a score has been written."""

    def export(self, state: Callable[[], Checkpoint]) -> None:
        pass

    def finish(self) -> None:
        """Returns once everything is safely stored."""

    def finish_after_signal(self, signal_number: int) -> None:
        """Waits for the checkpoint to reach this host's disk, and only briefly for its upload."""


class Loop:
    def __init__(
        self,
        training: Training,
        recorder: BaseRecorder,
        is_saved: bool,
        ending: Callable[[], tuple[Result, Measured]] | None = None,
        result: Result | None = None,
    ) -> None:
        """`is_saved` says whether the run folder has a checkpoint of the first step already.

        After the last step, `ending` gives a result and a score, unless an earlier job's has.
        """
        self.ending = ending
        self.result = result
        self.learner = training.learner
        self.plan = training.plan
        self.loader = training.loader
        self.schedule = training.schedule
        self.monitor = training.monitor
        self.flops = training.flops
        self.config = training.learner.config
        self.backend = training.learner.backend
        self.recorder = recorder
        self.step = training.first_step  # How many steps are done.
        self.saved_step = self.step if is_saved else None
        stop = self.config.train.stop_at_step
        self._end = self.schedule.steps if stop is None else min(stop, self.schedule.steps)
        self._failing = 0
        self._skipped = int(self.learner.updater.skipped.cpu())
        self._unreadable: set[str] = set()
        self._compiling = CompileWatch(self.learner.compiles, self.backend)
        self._pending_reading: tuple[int, Callable[[], Measured]] | None = None
        self._new_failures: list[Failure] = []  # They wait here until the ranks exchange them.
        self._flags = FlagExchange(self.backend)
        host = self.backend.host
        self._evaluations = evaluation_interval(self.config, self.schedule.steps, host)
        self._saves = Interval(self.config.checkpoint.every, SAVING_SHARE, host)
        self.learner.warn_if_uncompiled()

    def run(self) -> None:
        try:
            self._catch_up()
            self._train()
            if self.step == self.schedule.steps and self.ending and self.result is None:
                self._conclude(self.ending)
        except Interrupted as interruption:
            name = signal.Signals(interruption.signal_number).name
            self._save()
            self.recorder.finish_after_signal(interruption.signal_number)
            log.info(f"Stopped by {name} at step {self.step:,}. Run the same command to go on.")
            raise
        self._save()
        if self.step < self.schedule.steps:
            self.recorder.finish()
            log.info(f"Stopped at step {self.step:,}. To go on, drop train.stop_at_step.")
        else:
            self.recorder.export(self.state)
            self.recorder.finish()

    def _catch_up(self) -> None:
        """Do what is due at the first step, if an earlier job has not."""
        self.backend.host.raise_if_stopped()
        has_score = self.backend.host.broadcast_object(
            self.recorder.has("effective_rank", self.step)
        )
        if not has_score and self._is_evaluating():
            self._evaluate()
        # A branch's source checkpoint may be pruned, and a pace would not measure the same again.
        if self.step or (isinstance(self.config, Config) and self.config.train.minutes):
            self._save()

    def _train(self) -> None:
        steps = range(self.step, self._end)
        self._meter = Meter(self.learner, self.step, self.flops)
        self._progress = StepProgress(self.step, self.schedule.steps)
        batches = self.loader.batches(steps)
        with self._progress.bar, closing(batches), self.recorder.tracing(len(steps)) as mark_step:
            for step in steps:
                batch, failures = self._meter.wait_for(batches)
                with self._compiling.step(self.learner.changes_shapes(step)):
                    metrics = self.learner.step(batch, step, self.schedule.lr(step))
                    self.step = step + 1
                    self._new_failures += failures
                    flags = self._flags.exchange(
                        self.recorder.is_time_to_save(), bool(self._new_failures)
                    )
                self._after_step(metrics, flags)
                mark_step()
                if step == steps.start:  # The optimizer has no state before its first step.
                    self.recorder.prepare_to_save(self.state)

    def _after_step(self, metrics: Metrics, flags: Flags) -> None:
        self._progress.bar.update()
        # These are the metrics of an earlier step, now that this one keeps the device busy.
        self._read_pending_metrics()
        saving = flags.time_to_save or self._saves.is_due(self.step) or self._is_milestone()
        evaluating = self._is_evaluating()
        pausing = saving or evaluating or flags.stop_signal or self.step == self._end
        if pausing:
            flags = self._flags.catch_up(flags)
        if pausing or self._is_logged(self.step) or self.step % MAX_FAILING_STEPS == 0:
            if flags.any_unreadable:
                self._note_unreadable()
            self._pending_reading = self.step, self._meter.start_reading(self.step, metrics)
        if not pausing:
            return
        self._read_pending_metrics()
        if flags.stop_signal:
            raise Interrupted(flags.stop_signal)
        with self._meter.paused():
            if evaluating:
                self._evaluate()
            # While steps fail, a checkpoint would only push out those from before the trouble.
            if saving and not self._failing:
                self._save()

    def _note_unreadable(self) -> None:
        own, self._new_failures = self._new_failures, []
        failures = [each for theirs in self.backend.host.all_gather_objects(own) for each in theirs]
        self.recorder.skip(failures)
        # Only this job's failures count, so that a past outage cannot stop a resumed run.
        self._unreadable |= {name for name, _ in failures}
        images = self.loader.reader.order.images
        if self.config.data.skips_too_many(len(self._unreadable), images):
            raise RunError(
                f"{len(self._unreadable):,} of {images:,} images were unreadable, which is more "
                f"than data.max_skipped allows. The last was {': '.join(failures[-1])}. "
                "Check that their disk is still there, or raise data.max_skipped."
            )

    def _is_milestone(self) -> bool:
        every = self.config.checkpoint.milestone_every
        return self.step > 0 and every > 0 and self.step % every == 0

    def _is_evaluating(self) -> bool:
        is_before_the_ending = self.monitor is not None and self.step < self.schedule.steps
        return is_before_the_ending and self._evaluations.is_due(self.step)

    def _is_logged(self, step: int) -> bool:
        return step % self.config.log.every == 0 or step in (1, self.schedule.steps)

    def _read_pending_metrics(self) -> None:
        if self._pending_reading is None:
            return
        step, read = self._pending_reading
        self._pending_reading = None
        values = read()
        self._failing = int(values.pop("failing"))
        if self._is_logged(step):
            values |= {
                "chance_loss": self.learner.task.objective.chance_loss,
                "lr": self.schedule.lr(step - 1),
            }
            self._record(step, values)
            self._progress.show(step, values)
        if values["skipped_steps"] > self._skipped:
            self._skipped = int(values["skipped_steps"])
            log.info(f"step {step}: skipped {self._skipped} steps so far, which were not finite.")
        if self._failing >= min(MAX_FAILING_STEPS, self.schedule.steps):
            raise RunError(
                f"The loss or its gradient was not finite in the {self._failing} steps up to "
                f"step {step}, and no checkpoint was written during them. Lower optim.lr or "
                "raise train.precision, and add resume=CHECKPOINT to branch from the last one."
            )

    def _evaluate(self) -> None:
        assert self.monitor is not None
        with self._evaluations.timed(), self._compiling.evaluation():
            values = self.monitor.measure(self.step)
        self._record_score(values)

    def _conclude(self, ending: Callable[[], tuple[Result, Measured]]) -> None:
        with self._compiling.evaluation(new_shapes=True):
            self.result, values = ending()
        self.saved_step = None  # A checkpoint of this step lacks the result.
        if values and not self.recorder.has("effective_rank", self.step):
            self._record_score(values)

    def _record_score(self, values: Measured) -> None:
        assert self.monitor is not None
        self.recorder.skip(list(self.monitor.extractor.failures.items()))
        score = ""
        if measure := measure_in(values):
            score = f"kNN {NAMES[measure]} {shown(measure, values[f'knn_{measure}'])}  "
            if self.result and self.result.get("readout"):  # Only the last score has a readout.
                score = f"with the readout: {score}"
            if self.step and (start := values.get(f"start_knn_{measure}")) is not None:
                score += f"(start {shown(measure, start)})  "
        log.info(
            f"step {self.step}/{self.schedule.steps}  {score}effective rank "
            f"{values['effective_rank']:.1f}  spread {values['feature_spread']:.2f}"
        )
        self._record(self.step, values)
        self.recorder.save_if_best(self.state)

    def _record(self, step: int, values: Measured) -> None:
        self.recorder.write(step, values, self.plan.workers > 0 or self.plan.device != "cpu")

    def _save(self) -> None:
        if self.saved_step != self.step:
            with self._saves.timed():
                self.recorder.save(self.state, self._is_milestone())
            self.saved_step = self.step

    def state(self) -> Checkpoint:
        return self.learner.state_dict() | {
            "step": self.step,
            "total_steps": self.schedule.steps,
            "settings": flatten(self.config),
            "layout": dataclasses.asdict(self.plan),
            "result": self.result,
        }
