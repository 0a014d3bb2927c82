"""All that a running job writes, so that the loop need not ask which rank it is."""

from collections.abc import Callable, Mapping

from simclr.config import Config
from simclr.distributed.collectives import map_tensors
from simclr.model.export import export_backbone, loading_line
from simclr.reporting.log import Log
from simclr.reporting.metrics import Metrics
from simclr.training.checkpoints import Checkpoint, save_checkpoint
from simclr.training.run_folder import RunFolder


class SilentRecorder:
    """The recorder of every rank but 0."""

    def write(self, step: int, values: Mapping[str, float]) -> None:
        pass

    def has(self, name: str, step: int) -> bool:
        return False

    def save(self, state: Callable[[], Checkpoint]) -> None:
        pass

    def export(self, state: Callable[[], Checkpoint]) -> None:
        pass


class Recorder(SilentRecorder):
    def __init__(
        self, folder: RunFolder, config: Config, resumed_step: int | None, log: Log
    ) -> None:
        self._folder, self._config, self._log = folder, config, log
        folder.write_config(config)
        log.write_to(folder.log)
        self._metrics = Metrics(folder.path, resumed_step)

    def write(self, step: int, values: Mapping[str, float]) -> None:
        self._metrics.write(step, values)

    def has(self, name: str, step: int) -> bool:
        return self._metrics.has(name, step)

    def save(self, state: Callable[[], Checkpoint]) -> None:
        self._metrics.sync()
        checkpoint = map_tensors(lambda tensor: tensor.cpu(), state())
        save_checkpoint(checkpoint, self._folder.checkpoints, self._config.checkpoint.keep)

    def export(self, state: Callable[[], Checkpoint]) -> None:
        weights = {
            name.removeprefix("backbone."): tensor.cpu()
            for name, tensor in state()["model"].items()
            if name.startswith("backbone.")
        }
        config, folder = self._config, self._folder.backbone
        export_backbone(weights, config.model, config.eval.crop_fraction, folder)
        self._log.info(f"Finished. Load the backbone with:\n  {loading_line(folder)}")

    def close(self) -> None:
        self._metrics.close()
