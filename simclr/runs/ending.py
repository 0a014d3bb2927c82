"""How a pretraining run ends: with readouts, a last score, and a choice of what to deliver."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from simclr import log
from simclr.config.schema import Config
from simclr.evaluation.closed_form import fit_readout
from simclr.evaluation.features import Encoded
from simclr.evaluation.monitor import Monitor
from simclr.evaluation.predictions import all_encoded
from simclr.reporting.verdict import is_behind_its_start
from simclr.runs.weights import Weights, download_of
from simclr.training.build import Training
from simclr.training.loop import Result
from simclr.training.throughput import Measured

FindStart = Callable[[], Weights | None]  # All ranks call it together.


@dataclass
class Ending:
    """All ranks call it together, after the last step."""

    config: Config
    training: Training
    find_start: FindStart
    record: dict[str, Any]  # This is the content of run.json.
    of_download: Encoded | None  # The download's features, if the plan has needed them already.

    def __call__(self) -> tuple[Result, Measured]:
        extractor = self.training.extractor
        images = self.training.loader.reader.images
        count = min(len(images), self.config.train.readout_images)
        log.row("readout", f"fitting it to two views each of {count:,} images")
        readout = fit_readout(extractor, images, self.config)
        steps = self.training.schedule.steps
        # Without steps, the result is the start, and one readout serves both.
        start = self.find_start() if steps else None
        start_readout = None if steps else readout
        if start:
            log.row("readout", "fitting one for the run's start too")
            start_readout = fit_readout(extractor.with_model(start.backbone()), images, self.config)
        result: Result = {"readout": readout, "start_readout": start_readout}
        if (monitor := self.training.monitor) is None:
            return result, {}
        of_download = self.of_download or download_features(self.config, monitor)
        score = monitor.judge(steps, readout, start_readout, of_download)
        if choosing := self.record.get("choosing_queries"):
            score["choosing_queries"] = choosing
        if start and self.record.get("may_deliver_start") and is_behind_its_start(score):
            result["start"] = start.tensors
        return result, score


def download_features(config: Config, monitor: Monitor) -> Encoded | None:
    """Of the images that a score needs, as model.init gives them when people use it as it is."""
    extractor = monitor.extractor
    if not (monitor.folds and (download := download_of(config, extractor.backend.host))):
        return None
    extractor = extractor.with_model(download.embedder(), download.spec.preprocessing)
    return all_encoded(monitor.folds, extractor)
