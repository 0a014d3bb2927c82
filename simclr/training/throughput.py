"""How fast training goes: counting a step's FLOPs, timing steps and reading their metrics."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from simclr.config.schema import LoopConfig
from simclr.data.views import Crops
from simclr.distributed.backends.base import HALF_DTYPES, Backend
from simclr.model.backbone import evaluating
from simclr.model.encoder import Tokens, frozen_blocks_of
from simclr.training.step import Learner, Metrics, Phase, Task

T = TypeVar("T")
Measured = dict[str, float]

# These estimates of a GPU are on paper. Launching a step's kernels takes MIN_STEP_SECONDS.
USUAL_MFU, USUAL_PEAK, MIN_STEP_SECONDS = 0.3, 1e14, 0.02
# Compiling takes about so long for each phase, and is taken to save this share of a step.
SECONDS_TO_COMPILE, COMPILED_SAVING = 90, 0.25


class StepFlops(NamedTuple):
    by_phase: dict[Phase, int]  # These are a step's FLOPs on all ranks together.
    peak: float | None  # This is the peak FLOPs a second of all ranks, if it is known.

    def of(self, task: Task, steps: range) -> int:
        """The FLOPs of the last `steps` of a schedule."""
        some = some_of(steps)
        return some.step * sum(self.by_phase[task.phase(step, steps.stop)] for step in some)


def count_flops(task: Task, config: LoopConfig, backend: Backend) -> StepFlops:
    """Count the FLOPs of a step. Call it before the network moves to its device."""
    per_image = backend.host.from_first_rank(
        lambda: {kept: flops_per_image(task, kept) for kept in task.patch_drop.counts()}
    )
    batch_size = config.train.batch_size
    by_phase = {}
    for kept, (forward, backward) in per_image.items():
        by_phase[Phase(kept)] = batch_size * (forward + backward)
        # This leaves out the head's backward pass, which is small.
        by_phase[Phase(kept, head_alone=True)] = batch_size * forward
    peak = None
    if backend.peak_flops and backend.resolve_precision(config.train.precision) in HALF_DTYPES:
        peak = backend.peak_flops * backend.world_size
    return StepFlops(by_phase, peak)


def seconds_on_gpus(task: Task, flops: StepFlops, steps: range, ranks: int) -> float:
    """Estimate the time that the last `steps` of a schedule take."""
    rate = USUAL_MFU * (flops.peak or USUAL_PEAK * ranks)
    return max(flops.of(task, steps) / rate, MIN_STEP_SECONDS * len(steps))


def repays_compiling(task: Task, steps: range, seconds: float) -> bool:
    phases = {task.phase(step, steps.stop) for step in some_of(steps)}
    return COMPILED_SAVING * seconds > SECONDS_TO_COMPILE * len(phases)


def some_of(steps: range) -> range:
    """Evenly spread steps, which are few enough to loop over."""
    return steps[:: max(1, len(steps) // 1000)]


def flops_per_image(task: Task, kept: int | None) -> tuple[int, int]:
    """Of the forward and the backward pass. The second counts twice, but not in frozen blocks.

    Work that is skipped does not count, and neither does work that is done twice to save memory.
    """
    forward = backward = 0
    for crops in task.views.by_size:
        frozen, trained = _forward_of_a_view(task, crops, kept)
        forward += crops.number * (frozen + trained)
        backward += crops.number * 2 * trained
    return forward, backward


def _forward_of_a_view(task: Task, crops: Crops, kept: int | None) -> tuple[int, int]:
    """Count the FLOPs in the frozen blocks, and those in the rest."""
    patches = None if kept is None or crops is task.views.small else torch.arange(kept)[None]
    encoder = task.encoder()
    images = torch.zeros(1, task.views.preprocessing.channels, crops.size, crops.size)
    inputs: Tensor | Tokens = images
    # The counter does not know the CPU's fused attention. Under no_grad, it trips over some models.
    with evaluating(task.network), sdpa_kernel(SDPBackend.MATH):
        with FlopCounterMode(display=False) as frozen:
            if frozen_blocks_of(task.backbone):
                inputs = encoder.through_frozen_blocks(images, patches)
        with FlopCounterMode(display=False) as trained:
            task.objective.head(encoder(inputs, patches))
    return frozen.get_total_flops(), trained.get_total_flops()


class Meter:
    """Times the steps between two readings, and reads the device without stalling it."""

    def __init__(self, learner: Learner, step: int, flops: StepFlops | None) -> None:
        self._batch_size = learner.config.train.batch_size
        self._phase = learner.phase
        self._backend = learner.backend
        self._flops = flops
        self._step = step
        self._since = time.perf_counter()
        self._waited = 0.0

    def wait_for(self, batches: Iterator[T]) -> T:
        began = time.perf_counter()
        batch = next(batches)
        self._waited += time.perf_counter() - began
        return batch

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._since += time.perf_counter() - began

    def start_reading(self, step: int, metrics: Metrics) -> Callable[[], Measured]:
        """Return a function that gives the metrics.

        Call it once the next step is queued, so that the device stays busy while the host reads.
        """
        download = self._backend.start_download(metrics)
        now = time.perf_counter()
        times = self._backend.host.start_stacking(torch.tensor([now - self._since, self._waited]))
        steps = range(self._step, step)
        self._step = step
        self._since = now
        self._waited = 0.0

        def finish() -> Measured:
            values = {name: value.item() for name, value in download().items()}
            return values | self._speed(steps, *times().mean(0).tolist())

        return finish

    def _speed(self, steps: range, seconds: float, waited: float) -> Measured:
        speed = {
            "images_per_second": len(steps) * self._batch_size / seconds,
            "data_wait": waited / seconds,
        }
        if self._flops:
            rate = sum(self._flops.by_phase[self._phase(step)] for step in steps) / seconds
            speed["model_tflops"] = rate / 1e12
            if self._flops.peak:
                speed["mfu"] = rate / self._flops.peak
        return speed
