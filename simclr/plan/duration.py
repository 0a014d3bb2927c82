"""How long a run takes: an estimate at its start, and the steps that fit in `train.minutes`."""

import bisect
import copy
import math
import statistics
import time
from contextlib import closing
from dataclasses import dataclass

from simclr import log
from simclr.config.schema import Config
from simclr.config.settings import with_settings
from simclr.data.collection import Splits
from simclr.distributed.backends.base import Backend
from simclr.evaluation.monitor import MAX_IN_REPORT, Monitor
from simclr.model.backbone import Network
from simclr.plan import from_scratch
from simclr.plan.facts import Choice, Facts
from simclr.plan.resolve import RunPlan
from simclr.runs.locate import Run
from simclr.training.build import Training, build_training, pretraining_task
from simclr.training.compile_watch import COMPILING_STEPS, CompileWatch
from simclr.training.loop import evaluation_interval
from simclr.training.step import Phase
from simclr.training.throughput import seconds_on_gpus, some_of

TRIAL_STEPS = 1000  # The throw-away trainer has a schedule of this length, with every phase.
# These are shares of the budget: for timing steps, for one score, and the least left for training.
TIMING_SHARE, SCORE_SHARE, TRAINING_SHARE = 0.03, 0.04, 0.25
MAX_TIMING_SECONDS = 30
TIMED_ROUNDS = 5  # The pace is the median of so many, which one hiccup does not move.
MIN_SCORED_IMAGES = 200
DRAWING_SECONDS = 2  # The report's figures take about this long on any machine.
FEW_STEPS = 30
BRIEF_FLOPS = 1e13  # A run with fewer is over in minutes on any device, and needs no estimate.
DAY = 24 * 3600


def tell_duration(config: Config, training: Training) -> None:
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
        seconds = flops / _flops_a_second(training)
    compiling = ", after compiling for some minutes" if training.learner.compiles else ""
    log.row(
        "estimate",
        f"roughly {_in_words(seconds)}, at {seconds / len(steps):.2g} s a step{compiling}",
    )
    if seconds > DAY and not training.first_step:
        on_cpu = training.plan.device == "cpu"
        fits = (
            ", which also chooses a smaller model"
            if on_cpu and from_scratch.applies(config)
            else ""
        )
        smaller = "" if fits else ", or lower model.image_size"
        log.warning(
            f"That is over a day. For a result in an hour, add train.minutes=60{fits}{smaller}. "
            f"{'A GPU' if on_cpu else 'More devices'} would also shorten it."
        )


def _flops_a_second(training: Training) -> float:
    """Of all ranks together, from the time that the backbone takes for a few images."""
    assert training.flops is not None
    learner = training.learner
    extractor = training.extractor
    images = extractor.batch_size
    if not learner.backend.is_asynchronous:
        images = min(images, 8)
    crops = extractor.preprocessing.black(images)
    with CompileWatch(learner.compiles, learner.backend).evaluation():
        extractor.embed(crops)  # The first pass allocates memory, and may compile.
    began = time.monotonic()
    extractor.embed(crops)
    seconds = time.monotonic() - began
    views = learner.task.views
    # A small view counts for its share of a large one's pixels.
    of_a_step = (
        learner.config.train.batch_size * views.values / math.prod(views.preprocessing.shape)
    )
    of_an_image = training.flops.by_phase[Phase(head_alone=True)] / of_a_step
    return learner.backend.world_size * images * of_an_image / seconds


def _in_words(seconds: float) -> str:
    for unit, length in (("days", DAY), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} seconds"


@dataclass(frozen=True)
class Pace:
    """What a throw-away trainer took, in seconds."""

    to_build: float
    of_step: dict[Phase, float]
    to_score_an_image: float


def within_minutes(
    plan: RunPlan[Config],
    facts: Facts,
    network: Network,
    splits: Splits,
    run: Run,
    began: float,
    backend: Backend,
) -> RunPlan[Config]:
    """Derive the steps with which the whole command ends on time. All ranks call it together."""
    minutes = plan.config.train.minutes or 0
    budget = 60 * minutes
    steps_done = run.step
    log.row("pace", f"timing a few steps, to fit train.minutes={minutes:g}")
    building = time.monotonic()
    config = with_settings(plan.config, {"train.steps": TRIAL_STEPS})
    task = pretraining_task(copy.deepcopy(network), config)
    trial = build_training(task, config, splits, backend, checkpoint=None)
    to_build = time.monotonic() - building
    timing = min(TIMING_SHARE * budget, MAX_TIMING_SECONDS)
    pace = Pace(to_build, _time_steps(trial, timing), _time_scoring(trial, splits, timing / 10))

    def scored_images(most: int) -> list[int]:
        monitor = Monitor(splits, trial.extractor, lambda: None, most, config.seed)
        return monitor.sizes() if config.eval.every else [0]

    def size_of_scores(config: Config, _: Facts) -> list[Choice]:
        most = max(MIN_SCORED_IMAGES, int(SCORE_SHARE * budget / pace.to_score_an_image / 2))
        if most >= max(scored_images(config.eval.max_images)):
            return []
        return [
            Choice({"eval.max_images": most}, "a score on more would take too much of the time")
        ]

    def length(config: Config, _: Facts) -> list[Choice]:
        per_score = pace.to_score_an_image * sum(scored_images(config.eval.max_images))
        # The start and the end are scored, and a branch may be scored at once too.
        other_work = pace.to_build + per_score * (3 if steps_done else 2)
        if config.log.report:
            shown = min(MAX_IN_REPORT, config.eval.max_images, facts.images)
            other_work += 2 * shown * pace.to_score_an_image + DRAWING_SECONDS
        left = budget - (time.time() - began) - other_work
        if left < TRAINING_SHARE * budget:
            left = TRAINING_SHARE * budget
            log.warning(
                f"Starting and scoring take most of train.minutes={minutes:g}, so the run will "
                "overrun it. Raise it, or lower model.image_size or eval.max_images."
            )

        def seconds_for(total: int) -> float:
            steps = range(steps_done, total)
            phases = [task.phase(step, total) for step in some_of(steps)]
            slowest = max(pace.of_step.values())
            seconds = len(steps) * statistics.fmean(pace.of_step.get(n, slowest) for n in phases)
            interval = evaluation_interval(config, total, backend.host)
            return seconds + per_score * interval.turns(steps, seconds, per_score)

        steps = max(1, bisect.bisect(range(steps_done + 1, 10**9), left, key=seconds_for))
        if steps < FEW_STEPS:
            log.warning(
                f"The time allows only {steps} steps, too few to learn much. Raise train.minutes, "
                "or lower model.image_size."
            )
        return [Choice({"train.steps": steps_done + steps}, f"they fit into {minutes:g} minutes")]

    rules = [size_of_scores, length]
    timed = plan.by_first_rank(lambda: RunPlan(plan.config).derive(rules, facts), backend.host)
    timed.announce()
    return RunPlan(timed.config, plan.choices + timed.choices)


def _time_steps(trial: Training, seconds: float) -> dict[Phase, float]:
    """Take real steps of each phase, for about so many seconds in all."""
    learner = trial.learner
    host = learner.backend.host
    watch = CompileWatch(learner.compiles, learner.backend)
    examples = {learner.phase(step): step for step in reversed(range(learner.steps))}
    pace: dict[Phase, float] = {}
    with closing(trial.loader.batches(range(10**9))) as batches:

        def mean_seconds(step: int, count: int, has_new_shapes: bool = False) -> float:
            began = time.monotonic()
            for number in range(count):
                with watch.step(has_new_shapes and number == 0):
                    host.raise_if_stopped()
                    loss = learner.step(next(batches)[0], step, 0.0)["loss"]
            loss.cpu()  # This waits for the device.
            return host.broadcast_object(time.monotonic() - began) / count

        for phase, step in examples.items():
            if learner.compiles or not pace:  # The first steps compile, and allocate memory.
                mean_seconds(step, COMPILING_STEPS if learner.compiles else 1, True)
            first = mean_seconds(step, 1)
            affordable = int(seconds / len(examples) / first) - 1
            count = max(1, affordable // TIMED_ROUNDS)
            rounds = [mean_seconds(step, count) for _ in range(min(affordable, TIMED_ROUNDS))]
            pace[phase] = statistics.median_low(rounds or [first])
    return pace


def _time_scoring(trial: Training, splits: Splits, seconds: float) -> float:
    """For one image. The sample grows until the start of the workers no longer counts."""
    extractor = trial.extractor
    host = extractor.backend.host
    with CompileWatch(trial.learner.compiles, extractor.backend).evaluation():
        extractor.features(splits["train"].sample(1, seed=0))  # The first pass may compile.
        count = 4 * host.world_size
        while True:
            count *= 4
            images = splits["train"].sample(count, seed=0)
            began = time.monotonic()
            extractor.features(images)
            took = host.broadcast_object(time.monotonic() - began)
            if took > seconds or len(images) < count:
                return took / len(images)
