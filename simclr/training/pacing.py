"""How long a run takes: an estimate at its start, and the steps that fit in `train.minutes`."""

import bisect
import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing

from simclr.config.compose import Request
from simclr.config.schema import Config
from simclr.config.settings import with_settings
from simclr.data.loader import Batch
from simclr.distributed.collectives import map_tensors
from simclr.errors import SettingsError
from simclr.evaluation.monitor import MAX_IN_REPORT, Monitor
from simclr.reporting.log import Log
from simclr.training.build import Training
from simclr.training.compile_watch import COMPILING_STEPS, CompileWatch
from simclr.training.fitting import fits_itself
from simclr.training.loop import evaluation_interval
from simclr.training.step import Phase
from simclr.training.throughput import seconds_on_gpus, some_of

TRIAL_STEPS = 1000  # Until the pace is known, the schedule has this many steps to go.
# These are shares of the budget: for timing steps, for one score, and the least left for training.
TIMING_SHARE, SCORE_SHARE, TRAINING_SHARE = 0.03, 0.04, 0.25
MAX_TIMING_SECONDS = 30
MIN_SCORED_IMAGES = 200
DRAWING_SECONDS = 2  # The report's figures take about this long on any machine.
FEW_STEPS = 30
BRIEF_FLOPS = 1e13  # A run with fewer is over in minutes on any device, and needs no estimate.
DAY = 24 * 3600


def tell_duration(config: Config, training: Training, log: Log) -> None:
    """Estimate it before the first step, which may itself take minutes."""
    assert training.flops is not None
    task = training.learner.task
    steps = range(training.first_step, training.schedule.steps)
    flops = training.flops.of(task, steps)
    if flops < BRIEF_FLOPS:
        return
    if training.flops.peak:
        seconds = seconds_on_gpus(task, training.flops, steps, training.plan.world_size)
    else:
        seconds = flops / _flops_a_second(training, log)
    compiling = ", after compiling for some minutes" if training.learner.compiles else ""
    log.row(
        "estimate",
        f"roughly {_in_words(seconds)}, at {seconds / len(steps):.2g} s a step{compiling}",
    )
    if seconds > DAY and not training.first_step and log.is_first:
        on_cpu = training.plan.device == "cpu"
        fits = ", which also chooses a smaller model" if on_cpu and fits_itself(config) else ""
        smaller = "" if fits else ", or lower model.image_size"
        log.warning(
            f"That is over a day. For a result in an hour, add train.minutes=60{fits}{smaller}. "
            f"{'A GPU' if on_cpu else 'More devices'} would also shorten it."
        )


def _flops_a_second(training: Training, log: Log) -> float:
    """Of all ranks together, from the time that the backbone takes for a few images."""
    assert training.flops is not None
    learner = training.learner
    extractor = training.extractor
    images = extractor.batch_size
    if not learner.backend.is_asynchronous:
        images = min(images, 8)
    crops = extractor.model_input.black(images)
    with CompileWatch(learner.compiles, learner.backend, log).evaluation():
        extractor.embed(crops)  # The first pass allocates memory, and may compile.
    began = time.monotonic()
    extractor.embed(crops)
    seconds = time.monotonic() - began
    return learner.backend.world_size * images * _flops_to_encode(training) / seconds


def _in_words(seconds: float) -> str:
    for unit, length in (("days", DAY), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} seconds"


def with_trial_length(config: Config, first_step: int, typed: list[str]) -> Config:
    if other := next((key for key in ("train.steps", "train.epochs") if key in typed), None):
        raise SettingsError(f"train.minutes and {other} both set the length. Drop one of them.")
    return with_settings(config, {"train.steps": first_step + TRIAL_STEPS})


def within_minutes(
    config: Config, training: Training, request: Request, log: Log
) -> tuple[Config, Training]:
    """Set the steps so that the whole command ends on time. The learner is left as it was found."""
    assert config.train.minutes is not None
    budget = 60 * config.train.minutes
    learner = training.learner
    log.row("pace", f"timing a few steps, to fit train.minutes={config.train.minutes:g}")
    pace = _time_steps(training, min(TIMING_SHARE * budget, MAX_TIMING_SECONDS), log)
    per_image = _seconds_to_encode(training, pace)
    per_score = 0.0
    if training.monitor:
        if "eval.max_images" not in request.typed:
            config, training = _with_shorter_scores(config, training, budget / per_image, log)
        assert training.monitor is not None
        with CompileWatch(learner.compiles, learner.backend, log).evaluation():
            start = training.monitor.score_start(training.first_step)
        images = sum(training.monitor.sizes())
        per_score = start.seconds if start else per_image * images
        per_image = per_score / images
    at_the_end = per_score * (2 if training.first_step else 1)  # A branch may score at once too.
    if config.log.report:
        images = min(MAX_IN_REPORT, config.eval.max_images, training.loader.reader.order.images)
        at_the_end += 2 * images * per_image + DRAWING_SECONDS

    def seconds_for(total: int) -> float:
        steps = range(training.first_step, total)
        some = some_of(steps)
        slowest = max(pace.values())
        each = statistics.fmean(pace.get(learner.task.phase(n, total), slowest) for n in some)
        seconds = each * len(steps)
        interval = evaluation_interval(config, total, learner.backend.host)
        return seconds + per_score * interval.turns(steps, seconds, per_score)

    def decide() -> int:
        left = budget - (time.time() - request.began) - at_the_end
        if left < TRAINING_SHARE * budget:
            left = TRAINING_SHARE * budget
            log.warning(
                f"Starting and scoring take most of train.minutes={config.train.minutes:g}, so the "
                "run will overrun it. Raise it, or lower model.image_size or eval.max_images."
            )
        totals = range(training.first_step + 1, 10**9)
        total = totals[max(0, bisect.bisect(totals, left, key=seconds_for) - 1)]
        if total - training.first_step < FEW_STEPS:
            log.warning(
                f"The time allows only {total - training.first_step} steps, too few to learn "
                "much. Raise train.minutes, or lower model.image_size."
            )
        return total

    steps = learner.backend.host.from_first_rank(decide)
    config = with_settings(config, {"train.steps": steps})
    learner.config = config
    learner.steps = steps
    schedule = dataclasses.replace(training.schedule, steps=steps)
    return config, dataclasses.replace(training, schedule=schedule)


def _time_steps(training: Training, seconds: float, log: Log) -> dict[Phase, float]:
    """Take real steps of each phase for about so many seconds in all, and then take them back."""
    learner = training.learner
    backend = learner.backend
    before = map_tensors(lambda tensor: tensor.to("cpu", copy=True), learner.state_dict())
    watch = CompileWatch(learner.compiles, backend, log)
    # A branch's final schedule may be in any phase at its first step, so all are timed.
    examples = {learner.phase(step): step for step in reversed(range(learner.steps))}
    pace: dict[Phase, float] = {}

    def timed(batches: Iterator[tuple[Batch, object]], step: int, count: int, first: bool) -> float:
        began = time.monotonic()
        for number in range(count):
            with watch.step(new_shapes=first and number == 0):
                backend.host.raise_if_stopped()
                loss = learner.step(next(batches)[0], step, 0.0)["loss"]
        loss.cpu()  # This waits for the device.
        return backend.host.broadcast_object(time.monotonic() - began)

    with closing(training.loader.batches(range(10**9))) as batches:
        for phase, step in examples.items():
            if learner.compiles or not pace:  # The first steps compile, and allocate memory.
                timed(batches, step, COMPILING_STEPS if learner.compiles else 1, True)
            pace[phase] = _mean_seconds(
                lambda count, step=step: timed(batches, step, count, False),  # type: ignore[misc]
                seconds / len(examples),
            )
    learner.load_state_dict(before)
    return pace


def _mean_seconds(run: Callable[[int], float], seconds: float) -> float:
    """`run` takes so many steps, and returns how long that took."""
    one = run(1)
    more = int(seconds / one) - 1
    return run(more) / more if more > 1 else one


def _seconds_to_encode(training: Training, pace: dict[Phase, float]) -> float:
    """Estimate the forward pass of one image from a whole step, by their FLOPs."""
    assert training.flops is not None
    flops = training.flops.by_phase
    phase = max(pace, key=flops.__getitem__)
    return pace[phase] / flops[phase] * _flops_to_encode(training)


def _flops_to_encode(training: Training) -> float:
    assert training.flops is not None
    spec = training.learner.task.views
    # A small view counts for its share of a large one's pixels.
    views = (
        training.learner.config.train.batch_size * spec.values / math.prod(spec.model_input.shape)
    )
    return training.flops.by_phase[Phase(head_alone=True)] / views


def _with_shorter_scores(
    config: Config, training: Training, images_in_budget: float, log: Log
) -> tuple[Config, Training]:
    """Lower eval.max_images until a score, which reads two splits, takes only its share."""
    monitor = training.monitor
    assert monitor is not None
    most = max(MIN_SCORED_IMAGES, int(SCORE_SHARE * images_in_budget / 2))
    if most >= max(monitor.sizes()):
        return config, training
    log.row("scores", f"use at most {most:,} images of a split, unless you type eval.max_images")
    monitor = Monitor(monitor.sources, monitor.extractor, monitor.start_model, most, config.seed)
    config = with_settings(config, {"eval.max_images": most})
    return config, dataclasses.replace(training, monitor=monitor)
