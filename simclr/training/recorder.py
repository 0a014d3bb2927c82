"""All that a running job writes, so that the loop need not ask which rank it is."""

import functools
import time
from collections.abc import Callable, Mapping

from simclr.config import Config
from simclr.model.export import export_backbone, loading_line
from simclr.reporting.log import Log
from simclr.reporting.metrics import Metrics
from simclr.reporting.skipped import SkippedFile
from simclr.training.background import BackgroundSaver
from simclr.training.checkpoints import Checkpoint
from simclr.training.object_storage import StorageError
from simclr.training.run_folder import RunFolder

MAX_SKIP_WARNINGS = 10


class SilentRecorder:
    """The recorder of every rank but 0."""

    def write(self, step: int, values: Mapping[str, float]) -> None:
        pass

    def has(self, name: str, step: int) -> bool:
        return False

    def skip(self, failures: list[tuple[str, str]]) -> None:
        pass

    def prepare_to_save(self, state: Callable[[], Checkpoint]) -> None:
        pass

    def is_time_to_save(self) -> bool:
        return False

    def save(self, state: Callable[[], Checkpoint], milestone: bool) -> None:
        pass

    def export(self, state: Callable[[], Checkpoint]) -> None:
        pass

    def finish(self) -> None:
        """Returns once everything is safely stored."""


class Recorder(SilentRecorder):
    def __init__(
        self, folder: RunFolder, config: Config, resumed_step: int | None, log: Log
    ) -> None:
        self._folder, self._config, self._log = folder, config, log
        folder.write_config(config)
        log.write_to(folder.log)
        folder.publish(config.checkpoint.keep)  # a wrong bucket should fail now
        self._metrics = Metrics(folder.path, resumed_step)
        self._skipped = SkippedFile(folder.path / "skipped.tsv")
        self._saver, self._saved_at = BackgroundSaver(), time.monotonic()

    def write(self, step: int, values: Mapping[str, float]) -> None:
        self._metrics.write(step, values)

    def has(self, name: str, step: int) -> bool:
        return self._metrics.has(name, step)

    def skip(self, failures: list[tuple[str, str]]) -> None:
        room = max(0, MAX_SKIP_WARNINGS - len(self._skipped.reasons))
        for name, reason in self._skipped.add(failures)[:room]:
            self._log.warning(f"Skipping {name}: {reason}. skipped.tsv lists all such files.")

    def prepare_to_save(self, state: Callable[[], Checkpoint]) -> None:
        self._saver.reserve(state())

    def is_time_to_save(self) -> bool:
        interval = 60 * self._config.checkpoint.minutes
        return not self._saver.is_busy() and 0 < interval < time.monotonic() - self._saved_at

    def save(self, state: Callable[[], Checkpoint], milestone: bool) -> None:
        self._saver.save(state(), functools.partial(self._store, milestone=milestone))
        self._saved_at = time.monotonic()

    def export(self, state: Callable[[], Checkpoint]) -> None:
        self._saver.wait()  # a backbone says that its run has finished
        weights = {
            name.removeprefix("backbone."): tensor.cpu()
            for name, tensor in state()["model"].items()
            if name.startswith("backbone.")
        }
        config, folder = self._config, self._folder.backbone
        export_backbone(weights, config.model, config.eval.crop_fraction, folder)
        self._log.info(f"Finished. Load the backbone with:\n  {loading_line(folder)}")

    def finish(self) -> None:
        self._saver.wait()
        try:
            self._folder.publish(self._config.checkpoint.keep)
        except StorageError as error:
            raise StorageError(
                f"{error} The newest files are in {self._folder.path} until the next start: "
                "copy them, or the same command goes on from the last upload."
            ) from error

    def close(self) -> None:
        self._saver.close()
        self._metrics.close()

    def _store(self, checkpoint: Checkpoint, milestone: bool) -> None:
        self._metrics.sync()
        self._folder.save(checkpoint, milestone, self._config.checkpoint.keep)
        try:
            self._folder.publish(self._config.checkpoint.keep)
        except StorageError as error:
            self._log.warning(f"{error} Trying again at the next checkpoint.")
