"""The sinks of a run's figures: metrics.jsonl and TensorBoard."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path

from simclr.reporting.tensorboard import TensorBoard

Line = dict[str, float | None]


class Metrics:
    def __init__(self, folder: Path, resumed_step: int | None) -> None:
        """Drops what was written after the checkpoint, since those steps will come again."""
        path = folder / "metrics.jsonl"
        self.lines: list[Line] = []
        kept_bytes = 0
        if path.exists() and resumed_step is not None:
            for text in path.read_bytes().splitlines(keepends=True):
                line = _parse(text)
                if line is None or (line["step"] or 0) > resumed_step:
                    break
                self.lines.append(line)
                kept_bytes += len(text)
        self._file = open(path, "a", buffering=1)  # noqa: SIM115
        self._file.truncate(kept_bytes)
        first_new_step = 0 if resumed_step is None else resumed_step + 1
        self._events = TensorBoard(folder / "tensorboard", first_new_step)

    def write(self, step: int, values: Mapping[str, float]) -> None:
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        self.lines.append({"step": step} | {name: finite.get(name) for name in values})
        self._file.write(json.dumps(self.lines[-1], allow_nan=False) + "\n")
        self._events.write(step, finite)

    def has(self, name: str, step: int) -> bool:
        return any(line["step"] == step and name in line for line in self.lines)

    def sync(self) -> None:
        """Make the lines so far as durable as the checkpoint that follows them."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._events.close()
        self._file.close()


def _parse(text: bytes) -> Line | None:
    """None for a line that a kill cut short."""
    try:
        return dict(json.loads(text)) if text.endswith(b"\n") else None
    except ValueError:
        return None
