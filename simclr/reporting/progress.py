"""Progress: a bar in a terminal or a notebook, and a line now and then anywhere else."""

import logging
import sys
import threading
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from tqdm import tqdm

from simclr import log

ACCURACIES = {"pair_accuracy": "pairs", "accuracy": "accuracy"}
SECONDS_BETWEEN_LINES = 10
LAYOUT = "{bar:20} {n}/{total} {remaining} left  {desc}"

# tqdm's own thread could hold a lock while a loader worker forks. Its own lock is a semaphore,
# which a killed job would leave behind.
tqdm.monitor_interval = 0
tqdm.set_lock(threading.RLock())


def _bar(total: int, draws: bool = True, **options: Any) -> "tqdm[Any]":
    draws = draws and log.is_first_rank() and (sys.stdout.isatty() or "ipykernel" in sys.modules)
    return tqdm(
        total=total, file=sys.stdout, disable=not draws, leave=False, bar_format=LAYOUT, **options
    )


class Progress:
    """Progress through images, or other things. With `only_if_slow`, it draws no bar."""

    def __init__(
        self, doing: str, total: int, things: str = "images", only_if_slow: bool = False
    ) -> None:
        self._bar = _bar(total, not only_if_slow, desc=doing)
        self._doing = doing
        self._total = total
        self._things = things
        self._reports_the_end = not only_if_slow
        self._done = 0
        self._reported = time.monotonic()

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def add(self, count: int) -> None:
        count = min(count, self._total - self._done)
        self._done += count
        self._bar.update(count)
        has_waited = time.monotonic() - self._reported > SECONDS_BETWEEN_LINES
        has_ended = self._reports_the_end and self._done == self._total
        if self._bar.disable and (has_waited or has_ended):
            self._reported = time.monotonic()
            log.row(self._doing, f"{self._done:,} of {self._total:,} {self._things}")


class StepProgress:
    """Progress through a schedule. Beside a bar, the lines of metrics only go to train.log."""

    def __init__(self, first_step: int, total: int) -> None:
        self.bar = _bar(total, initial=first_step)
        self._first_step = first_step
        self._total = total
        self._began = time.monotonic()

    def show(self, step: int, values: Mapping[str, float]) -> None:
        loss = f"loss {values['loss']:.3f} (chance {values['chance_loss']:.2f})"
        speed = f"{values['images_per_second']:,.0f} img/s"
        self.bar.set_description_str(f"{loss}  {speed}", refresh=False)
        pace = (time.monotonic() - self._began) / (step - self._first_step)
        parts = [
            f"step {step}/{self._total}",
            loss,
            *(f"{word} {values[name]:.1%}" for name, word in ACCURACIES.items() if name in values),
            f"grad {values['grad_norm']:.3g}",
            f"lr {values['lr']:.2e}",
            speed,
            *([f"MFU {values['mfu']:.0%}"] if "mfu" in values else []),
            f"data wait {values['data_wait']:.0%}",
            f"{timedelta(seconds=round(pace * (self._total - step)))} left",
        ]
        log.info("  ".join(parts), level=logging.INFO if self.bar.disable else logging.DEBUG)
