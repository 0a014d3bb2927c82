"""Where a run's metrics go: metrics.jsonl, TensorBoard, and Weights & Biases."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from simclr import log

Line = dict[str, float | None]

NUMBERS = {int, float, type(None)}
PLOTTED_LINES = 2000
LATEST_LINES = 50


class History:
    """The lines that a verdict, a warning or a plot needs, however long the run.

    Those are all scores, the latest lines, and evenly spaced ones among the rest.
    """

    def __init__(self) -> None:
        self.lines: list[Line] = []
        self._room = 2 * PLOTTED_LINES

    def add(self, line: Line) -> None:
        self.lines.append(line)
        if len(self.lines) > self._room:
            self._thin_out()

    def _thin_out(self) -> None:
        earlier = self.lines[:-LATEST_LINES]
        # With a power of two, the lines that one thinning keeps are evenly spaced for the next.
        spacing = 1 << ((_step(earlier[-1]) - _step(earlier[0])) // PLOTTED_LINES).bit_length()
        kept = []
        last_stretch = None
        for line in earlier:
            if "effective_rank" in line:
                kept.append(line)
            elif _step(line) // spacing != last_stretch:
                kept.append(line)
                last_stretch = _step(line) // spacing
        self.lines[:-LATEST_LINES] = kept
        self._room = 2 * max(PLOTTED_LINES, len(self.lines))


class MetricsFile:
    def __init__(self, folder: Path, resumed_step: int | None) -> None:
        """Drops what was written after the checkpoint, since those steps will come again."""
        from torch.utils.tensorboard import SummaryWriter  # Only rank 0 of a run pays for this.

        path = folder / "metrics.jsonl"
        self._history = History()
        kept_bytes = 0
        damaged = 0
        if path.exists() and resumed_step is not None:
            for line, end in read_lines(path):
                damaged += line is None
                if line and _step(line) <= resumed_step:
                    self._history.add(line)
                    kept_bytes = end
        if damaged:
            log.warning(f"Passing over {damaged:,} damaged lines of {path}.")
        self._file = open(path, "a", buffering=1)  # noqa: SIM115
        self._file.truncate(kept_bytes)
        first_new_step = 0 if resumed_step is None else resumed_step + 1
        self._board: Any = None
        with suppress(UnicodeEncodeError):  # TensorBoard takes no path but UTF-8.
            self._board = SummaryWriter(str(folder / "tensorboard"), purge_step=first_new_step)

    @property
    def lines(self) -> list[Line]:
        return self._history.lines

    def write(self, step: int, values: Mapping[str, float]) -> None:
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        line: Line = {"step": step} | {name: finite.get(name) for name in values}
        self._history.add(line)
        self._file.write(json.dumps(line, allow_nan=False) + "\n")
        if self._board:
            for name, value in finite.items():
                self._board.add_scalar(name, value, step)

    def sync(self) -> None:
        """Make the lines so far as durable as the checkpoint that follows them."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        if self._board:
            self._board.close()
        self._file.close()


def read_lines(path: Path) -> Iterator[tuple[Line | None, int]]:
    """Yield each line, or None if it is damaged, with the offset of its end."""
    end = 0
    with open(path, "rb") as file:
        for text in file:
            end += len(text)
            if text.endswith(b"\n") and text.strip():  # A kill may have cut the last one short.
                yield _parse(text), end


def _parse(text: bytes) -> Line | None:
    with suppress(ValueError, TypeError, KeyError):
        line: Line = json.loads(text)
        if type(line["step"]) is int and set(map(type, line.values())) <= NUMBERS:
            return line
    return None


def _step(line: Line) -> int:
    return int(line["step"] or 0)


class Wandb:
    def __init__(self, project: str, run_id: str, folder: Path, settings: dict[str, Any]) -> None:
        self._run: Any = None
        with self._giving_up_on_failure():
            import wandb

            self._run = wandb.init(
                project=project,
                id=run_id,
                resume="allow",
                name=folder.name,
                dir=folder,
                config=settings,
                allow_val_change=True,
                settings=wandb.Settings(console="off", quiet=True, login_timeout=30),
            )

    def write(self, step: int, values: Mapping[str, float]) -> None:
        if self._run is not None:
            with self._giving_up_on_failure():
                finite = {name: value for name, value in values.items() if math.isfinite(value)}
                self._run.log(finite, step=step)  # wandb ignores steps that it has already seen.

    def close(self) -> None:
        if self._run is not None:
            with self._giving_up_on_failure():
                self._run.finish()

    @contextmanager
    def _giving_up_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            cure = ' Run pip install ".[wandb]".' if isinstance(error, ImportError) else ""
            log.warning(f"Going on without Weights & Biases: {error}.{cure}")
