"""All that rank 0 writes while a job runs: metrics, checkpoints, uploads and the final model."""

import functools
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from simclr import log
from simclr.config.schema import Config, LoopConfig
from simclr.config.settings import flatten
from simclr.data.manifest import Manifest
from simclr.distributed.collectives import map_tensors
from simclr.distributed.launch.signals import seconds_to_spare
from simclr.errors import RunError
from simclr.model.head import Head
from simclr.model.readout import Readout
from simclr.model.spec import ModelSpec
from simclr.model.timm_folder import (
    READOUT_FILE,
    holds,
    loading_line,
    write_tensors,
    write_timm_folder,
)
from simclr.reporting.health import troubles
from simclr.reporting.metrics import MetricsFile, Wandb
from simclr.reporting.tables import SkippedFile
from simclr.reporting.verdict import best_score, setbacks
from simclr.runs.folder import RunFolder
from simclr.runs.locate import Run
from simclr.runs.object_storage import StorageError
from simclr.runs.weights import Weights, delivered
from simclr.training.loop import BaseRecorder
from simclr.training.step import Checkpoint

MAX_SKIP_WARNINGS = 10
TRACKER_SECONDS = 5  # After a request to stop, W&B gets this long to send its last metrics.
SKIPPED_STEPS = 10  # The profiler skips the first steps, which compile and fill the loader's queue.
TRACED_STEPS = 3


@dataclass(frozen=True)
class FinalModel:
    """The timm folder that a run ends with. A classifier's readout and its head do not train."""

    name: str
    spec: ModelSpec
    classes: list[str] | None = None
    readout: Readout | None = None
    head: Head | None = None


@contextmanager
def recording(
    run: Run,
    config: LoopConfig,
    final: FinalModel,
    record: dict[str, Any],
    manifest: Manifest | None = None,
    start: Weights | None = None,
) -> Iterator[BaseRecorder]:
    """Begin or continue the run's folder on rank 0. The other ranks' recorders write nothing."""
    if (folder := run.folder) is None:
        yield BaseRecorder()
        return
    folder.claim()
    if folder.record() != run.record:
        raise RunError(f"Another job has begun a run in {run.location}. Run the command again.")
    if not (run.resumes and run.record):
        folder.write_record(record)
    if manifest and not run.resumes:
        folder.write_manifest(manifest)
    if start:
        write_timm_folder(start.tensors, start.spec, folder.path / "start")
    with (
        log.writing_to(folder.path / "train.log"),
        closing(Recorder(folder, config, final, run.step if run.resumes else None)) as recorder,
    ):
        yield recorder


class Recorder(BaseRecorder):
    def __init__(
        self,
        folder: RunFolder,
        config: LoopConfig,
        final: FinalModel,
        resumed_step: int | None,
    ) -> None:
        self._folder = folder
        self._config = config
        folder.write_config(config)
        folder.publish(config.checkpoint.keep)  # A wrong bucket should fail before training starts.
        self._tracker = None
        if project := config.log.wandb:
            self._tracker = Wandb(project, folder.record()["id"], folder.path, flatten(config))
        self._metrics = MetricsFile(folder.path, resumed_step)
        # A run from pretrained weights is held against them at each score.
        self._has_to_beat_start = isinstance(config, Config) and config.model.init is not None
        self._final = final
        self._told: set[str] = set()
        self._skipped = SkippedFile(folder.path / "skipped.tsv")
        self._saver = BackgroundSaver()
        self._saved_at = time.monotonic()
        self._uploads = TaskQueue()
        self._is_stopping = False

    def write(self, step: int, values: Mapping[str, float], reads_in_parallel: bool) -> None:
        """Also warn, once for each kind, of any trouble that the metrics now show."""
        self._metrics.write(step, values)
        if self._tracker:
            self._tracker.write(step, values)
        lines = self._metrics.lines
        found = troubles(lines[-20:], reads_in_parallel)
        if self._has_to_beat_start and "effective_rank" in lines[-1]:
            found |= setbacks(lines, self._folder.best_checkpoint)
        for kind, message in found.items():
            if kind not in self._told:
                self._told.add(kind)
                log.warning(message)

    def has(self, name: str, step: int) -> bool:
        return any(line["step"] == step and name in line for line in self._metrics.lines)

    def skip(self, failures: list[tuple[str, str]]) -> None:
        room = max(0, MAX_SKIP_WARNINGS - len(self._skipped.reasons))
        for name, reason in self._skipped.add(failures)[:room]:
            log.warning(f"Skipping {name}: {reason}. skipped.tsv lists all such files.")

    def tracing(self, steps: int) -> AbstractContextManager[Callable[[], None]]:
        if self._config.profile and steps:
            return trace_steps(steps, self._folder.path / "trace.json")
        return super().tracing(steps)

    def prepare_to_save(self, state: Callable[[], Checkpoint]) -> None:
        self._saver.reserve(state())

    def is_time_to_save(self) -> bool:
        interval = 60 * self._config.checkpoint.minutes
        return not self._saver.is_busy() and 0 < interval < time.monotonic() - self._saved_at

    def save(self, state: Callable[[], Checkpoint], milestone: bool) -> None:
        self._saver.save(state(), functools.partial(self._store, milestone=milestone))
        self._saved_at = time.monotonic()

    def save_if_best(self, state: Callable[[], Checkpoint]) -> None:
        lines = self._metrics.lines
        if self._has_to_beat_start and best_score(lines) is lines[-1]:
            self._saver.save(state(), self._folder.save_best)

    def export(self, state: Callable[[], Checkpoint]) -> None:
        self._saver.wait()  # The final model marks the run as finished, so it is written last.
        final = self._final
        folder = self._folder.path / final.name
        last = state()
        if self._has_to_beat_start and (of_start := last["result"].get("start_readout")):
            (self._folder.path / "start").mkdir(exist_ok=True)
            write_tensors(of_start, self._folder.path / "start" / READOUT_FILE)
        tensors, readout = (last["model"], final.readout) if final.classes else delivered(last)
        write_timm_folder(tensors, final.spec, folder, final.classes, readout, final.head)
        log.info(f"Finished. Load the {final.name} with:", f"  {loading_line(folder)}")

    def finish(self) -> None:
        self._saver.wait()
        self._uploads.wait()
        try:
            self._folder.publish(self._config.checkpoint.keep)
        except StorageError as error:
            raise StorageError(f"{error} {self._whereabouts()}") from error

    def finish_after_signal(self, signal_number: int) -> None:
        self._saver.wait()
        self._is_stopping = True
        self._uploads.add(functools.partial(self._upload, self._whereabouts()))
        if not self._uploads.wait(seconds_to_spare(signal_number)):
            log.warning(f"The upload takes too long to wait for. {self._whereabouts()}")

    def close(self) -> None:
        self._saver.close()
        if not self._is_stopping:
            self._uploads.wait()
        self._metrics.close()
        if self._tracker:
            tasks = TaskQueue()
            tasks.add(self._tracker.close)
            tasks.wait(TRACKER_SECONDS if self._is_stopping else math.inf)

    def _store(self, checkpoint: Checkpoint, milestone: bool) -> None:
        self._metrics.sync()
        self._folder.save(checkpoint, milestone, self._config.checkpoint.keep)
        # Upload in another thread, so that a hung upload cannot hold up the next checkpoint.
        self._uploads.add(functools.partial(self._upload, "Trying again at the next checkpoint."))

    def _upload(self, if_it_fails: str) -> None:
        try:
            self._folder.publish(self._config.checkpoint.keep)
        except (StorageError, OSError) as error:
            log.warning(f"{error} {if_it_fails}")

    def _whereabouts(self) -> str:
        return (
            f"The newest files are in {self._folder.path} on this host, "
            "where the same command uploads them."
        )


def mend_backbone(folder: RunFolder, checkpoint: Checkpoint, config: Config) -> None:
    """Write a finished run's backbone again, unless it is what the run delivered."""
    spec = ModelSpec.of_run(config)
    tensors, readout = delivered(checkpoint)
    if holds(folder.backbone, tensors, spec, readout):
        return
    log.warning(
        f"{folder.location}/backbone is missing, damaged or edited. Writing it again from the "
        "checkpoint, and keeping any file that was there as *.damaged."
    )
    for path in map(folder.backbone.joinpath, ("config.json", "model.safetensors", READOUT_FILE)):
        if path.exists():
            path.replace(f"{path}.damaged")
    write_timm_folder(tensors, spec, folder.backbone, readout=readout)
    folder.publish(config.checkpoint.keep)


class BackgroundSaver:
    """Writes one checkpoint at a time in a thread. A failed write raises in a later call."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._writing: Future[None] | None = None
        # The buffers are reused, as touching fresh memory takes several times as long as the copy.
        self._buffers: list[Tensor] = []

    def reserve(self, state: Checkpoint) -> None:
        """Get the buffers ready in the background, so that the first save is quick too."""

        def allocate() -> None:
            map_tensors(lambda tensor: self._buffers.append(_like(tensor).zero_()), state)

        if not self._buffers and not self.is_busy():
            self._writing = self._thread.submit(allocate)

    def save(self, state: Checkpoint, write: Callable[[Checkpoint], None]) -> None:
        self.wait()
        spare = iter(self._buffers)
        self._buffers = []

        def copy(tensor: Tensor) -> Tensor:
            buffer = next(spare, None)
            if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
                buffer = _like(tensor)
            self._buffers.append(buffer)
            return buffer.copy_(tensor.detach())

        self._writing = self._thread.submit(write, map_tensors(copy, state))

    def is_busy(self) -> bool:
        if self._writing is not None and self._writing.done():
            self.wait()
        return self._writing is not None

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def close(self) -> None:
        """Wait for a running save. Its error is not raised, as it could hide an earlier one."""
        self._thread.shutdown()


class TaskQueue:
    """Runs background tasks in order. Unlike with an executor, Python can exit while one hangs."""

    def __init__(self) -> None:
        self._last: threading.Thread | None = None

    def add(self, work: Callable[[], None]) -> None:
        before = self._last

        def run() -> None:
            if before is not None:
                before.join()
            work()

        self._last = threading.Thread(target=run, daemon=True)
        self._last.start()

    def wait(self, seconds: float = threading.TIMEOUT_MAX) -> bool:
        """Wait for all tasks, and return whether they ended in time."""
        if self._last is not None:
            self._last.join(min(seconds, threading.TIMEOUT_MAX))
        return self._last is None or not self._last.is_alive()


def _like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype)


@contextmanager
def trace_steps(steps: int, path: Path) -> Iterator[Callable[[], None]]:
    """Profile a few steps. Call the yielded function after each of the job's `steps`."""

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
