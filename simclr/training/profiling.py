"""A profiler's trace of a few steps, for chrome://tracing or Perfetto."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from simclr.reporting.log import Log

SKIPPED_STEPS, TRACED_STEPS = 10, 3  # the first ones compile, and fill the loader's queue


@contextmanager
def trace_steps(steps: int, path: Path, log: Log) -> Iterator[Callable[[], None]]:
    """Call the result after each of the job's `steps`."""

    def save(profiler: torch.profiler.profile) -> None:
        profiler.export_chrome_trace(str(path))
        log.info(f"The profiler's trace is {path}")

    skipped = max(0, min(SKIPPED_STEPS, steps - TRACED_STEPS))
    warmup = min(1, skipped)
    schedule = torch.profiler.schedule(
        wait=skipped - warmup, warmup=warmup, active=TRACED_STEPS, repeat=1
    )
    with torch.profiler.profile(schedule=schedule, on_trace_ready=save, record_shapes=True) as p:
        yield p.step
