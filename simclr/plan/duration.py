"""How long a run takes: an estimate at its start, and the steps that fit in `train.minutes`."""

import bisect
import copy
import functools
import statistics
import time
from contextlib import closing
from dataclasses import dataclass

from simclr import log
from simclr.config.schema import Config
from simclr.config.settings import with_settings
from simclr.data.collection import Collection, Splits
from simclr.distributed.backends.base import Backend
from simclr.evaluation.features import Extractor
from simclr.evaluation.monitor import MAX_IN_REPORT, ScoredImages
from simclr.model.backbone import Network
from simclr.plan import from_scratch
from simclr.plan.facts import Choice, Facts, Rule
from simclr.plan.resolve import RunPlan
from simclr.plan.schedule import MIN_READOUT_IMAGES, MIN_SCORED_IMAGES
from simclr.runs.locate import Run
from simclr.training.build import Training, build_training, pretraining_task
from simclr.training.compile_watch import COMPILING_STEPS, CompileWatch
from simclr.training.loop import evaluation_interval
from simclr.training.step import Phase
from simclr.training.throughput import seconds_on_gpus, some_of

TRIAL_STEPS = 1000  # The throw-away trainer has a schedule of this length, with every phase.
# These are shares of the budget: for timing steps, for one score, and the least left for training.
TIMING_SHARE, SCORE_SHARE, TRAINING_SHARE = 0.03, 0.04, 0.25
READOUT_SHARE = 0.23
FORWARD_SHARE = 0.65  # Of a readout's time. The rest augments, solves and saves.
MAX_TIMING_SECONDS = 30
TIMED_ROUNDS = 5  # The pace is the median of so many, which one hiccup does not move.
DRAWING_SECONDS = 2  # The report's figures take about this long on any machine.
FEW_STEPS = 50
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
        smaller = "or lower model.image_size"
        if on_cpu and from_scratch.applies(config):
            smaller = "which also chooses a smaller model"
        log.warning(
            f"That is over a day. For a result in an hour, add train.minutes=60, {smaller}. "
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
    of_a_step = learner.config.train.batch_size * learner.task.views.in_whole_inputs
    of_an_image = training.flops.by_phase[Phase(head_alone=True)] / of_a_step
    return learner.backend.world_size * images * of_an_image / seconds


def _in_words(seconds: float) -> str:
    for unit, length in (("days", DAY), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} seconds"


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
    log.row("pace", f"timing a few steps, to fit train.minutes={minutes:g}")
    building = time.monotonic()
    config = with_settings(plan.config, {"train.steps": TRIAL_STEPS})
    task = pretraining_task(copy.deepcopy(network), config)
    trial = build_training(task, config, splits, backend, checkpoint=None)
    to_build = time.monotonic() - building
    an_image = time_an_image(trial.extractor, splits["train"], budget)
    # A step takes about twice its views' forward passes. If that rules training out, none is timed.
    a_step = 2 * config.train.batch_size * task.views.in_whole_inputs * an_image
    left = budget - backend.host.broadcast_object(time.time() - began)
    if _may_skip_steps(config, run.step) and FEW_STEPS * a_step >= left:
        of_step = {Phase(): a_step}
    else:
        of_step = _time_steps(trial, _timing_seconds(budget))
    pace = _Pace(trial, splits, run.step, to_build, an_image, of_step)
    rules: list[Rule] = [functools.partial(_length, pace, began + budget)]
    if not facts.start:  # A run from pretrained weights has sized its scores for the download.
        rules.insert(0, size_of_scores(splits, an_image, budget))
    return plan.extended(rules, facts, backend.host)


@dataclass(frozen=True)
class _Pace:
    """How many seconds each part of a run takes, by the timings of a throw-away trainer."""

    trial: Training
    splits: Splits
    steps_done: int
    to_build: float
    an_image: float
    of_step: dict[Phase, float]

    def a_score(self, config: Config) -> float:
        return self.an_image * sum(_scored_images(config, self.splits)) if config.eval.every else 0

    def besides_steps_and_readouts(self, config: Config, facts: Facts) -> float:
        # The verdict scores the result and its start, and training begins with a score.
        seconds = self.to_build + 3 * self.a_score(config)
        if config.log.report:
            shown = min(MAX_IN_REPORT, config.eval.max_images, facts.images)
            seconds += 2 * shown * self.an_image + DRAWING_SECONDS
        return seconds

    def steps_in(self, seconds: float, config: Config) -> int:
        """How many more steps fit, with the scores between them. It is at least one."""
        learner = self.trial.learner
        a_score = self.a_score(config)
        slowest = max(self.of_step.values())

        def seconds_until(total: int) -> float:
            steps = range(self.steps_done, total)
            phases = [learner.task.phase(step, total) for step in some_of(steps)]
            training = len(steps) * statistics.fmean(self.of_step.get(n, slowest) for n in phases)
            interval = evaluation_interval(config, total, learner.backend.host)
            return training + a_score * interval.turns(steps, training, a_score)

        return max(1, bisect.bisect(range(self.steps_done + 1, 10**9), seconds, key=seconds_until))


def _length(pace: _Pace, deadline: float, config: Config, facts: Facts) -> list[Choice]:
    """Share the time that is left between the readouts and the steps."""
    minutes = config.train.minutes or 0
    budget = 60 * minutes
    left = deadline - pace.besides_steps_and_readouts(config, facts) - time.time()
    # The result and its start each get a readout, from two views of an image.
    a_pair = 2 * pace.an_image / FORWARD_SHARE
    readout_images = _readout_images(config, facts, READOUT_SHARE * budget / (2 * a_pair))
    for_steps = left - 2 * readout_images * a_pair
    if _may_skip_steps(config, pace.steps_done) and pace.steps_in(for_steps, config) < FEW_STEPS:
        # Without steps, one score and one readout serve for the result and for its start.
        most = (left + 2 * pace.a_score(config)) / a_pair
        alone = {"train.steps": 0, "train.readout_images": _readout_images(config, facts, most)}
        return [Choice(alone, "the time is too short to train, so it goes to fitting a readout")]
    if for_steps < TRAINING_SHARE * budget:
        for_steps = TRAINING_SHARE * budget
        log.warning(
            f"Starting and scoring take most of train.minutes={minutes:g}, so the run will "
            "overrun that time. Raise train.minutes, or lower model.image_size."
        )
    steps = pace.steps_in(for_steps, config)
    if steps < FEW_STEPS:
        log.warning(
            f"The time allows only {steps} steps, too few to learn much. Raise train.minutes, "
            "or lower model.image_size."
        )
    chosen = {"train.steps": pace.steps_done + steps, "train.readout_images": readout_images}
    return [Choice(chosen, f"they fit into {minutes:g} minutes")]


def _may_skip_steps(config: Config, steps_done: int) -> bool:
    """Pretrained weights with a readout are a result even without training."""
    return config.model.init is not None and not steps_done


def _timing_seconds(budget: float) -> float:
    return min(TIMING_SHARE * budget, MAX_TIMING_SECONDS)


def size_of_scores(splits: Splits, seconds_an_image: float, budget: float) -> Rule:
    def rule(config: Config, facts: Facts) -> list[Choice]:
        # With pretrained weights, scores also choose the model.
        is_scored = config.eval.every or facts.start
        most = max(MIN_SCORED_IMAGES, int(SCORE_SHARE * budget / seconds_an_image / 2))
        if not is_scored or most >= max(_scored_images(config, splits)):
            return []
        reason = "a score on more images would take too much of train.minutes"
        return [Choice({"eval.max_images": most}, reason)]

    return rule


def _scored_images(config: Config, splits: Splits) -> list[int]:
    return ScoredImages(splits, config.eval.max_images, config.seed).sizes()


def _readout_images(config: Config, facts: Facts, affordable: float) -> int:
    most = config.train.readout_images
    if "train.readout_images" in facts.stated:
        return most
    return min(most, facts.images, max(MIN_READOUT_IMAGES // 2, int(affordable)))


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


def time_an_image(extractor: Extractor, images: Collection, budget: float) -> float:
    """The sample grows until the start of the workers no longer counts."""
    host = extractor.backend.host
    enough = _timing_seconds(budget) / 10
    with CompileWatch(extractor.backend.always_compiles, extractor.backend).evaluation():
        extractor.features(images.sample(1, seed=0))  # The first pass may compile.
        count = 4 * host.world_size
        while True:
            count *= 4
            some = images.sample(count, seed=0)
            began = time.monotonic()
            extractor.features(some)
            took = host.broadcast_object(time.monotonic() - began)
            if took > enough or len(some) < count:
                return took / len(some)
