"""What a command has on each rank, and how it opens its weights and its images."""

import functools
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TypeVar

import torch
from torch import nn

from simclr import log
from simclr.config.compose import Request, refuse_stored_code
from simclr.config.schema import Config, DataConfig, ModelConfig
from simclr.config.settings import Schema, flatten, unflatten
from simclr.data.bands import ImageStatistics
from simclr.data.collection import Splits, describe_splits, open_splits
from simclr.data.images.picture import Bands
from simclr.data.labels.layout import HELD_OUT, split_of_path
from simclr.data.manifest import Manifest, build_manifest
from simclr.distributed.backends.base import Backend
from simclr.errors import SettingsError, explaining_system_errors
from simclr.evaluation.features import Extractor, scoring_batch
from simclr.model.spec import ModelSpec
from simclr.plan.facts import Facts
from simclr.reporting.tables import SkippedFile
from simclr.runs.locate import Run
from simclr.runs.weights import Weights, share_weights

Result = TypeVar("Result")


@dataclass
class Context:
    """All ranks call its methods together."""

    request: Request
    backend: Backend
    stack: ExitStack  # It closes when the command ends.
    _weights: list[Weights] = field(default_factory=list)

    # These are for the commands that train.

    def initial_weights(self, config: Config, run: Run) -> Weights | None:
        if run.checkpoint or not config.model.init:
            return None
        named = config.model if "model.name" in self.request.stated else None
        return share_weights("model.init", config.model.init, named, self.backend.host)

    def facts(self, images: int, initial: Weights | None = None) -> Facts:
        backend = self.backend
        cores = sum(backend.host.all_gather_objects(backend.threads()))
        stated = frozenset(self.request.stated)
        start = initial.spec if initial else None
        return Facts(images, backend.device.type, backend.world_size, cores, stated, start)

    # These are for the commands that take `weights`.

    @property
    def all_weights(self) -> list[Weights]:
        """Only `simclr compare` takes several."""
        if self._weights:
            return self._weights
        settings = self.request.settings
        if (listed := settings["weights"]) is None:
            raise SettingsError("Say which weights to use, with weights=RUN_FOLDER.")
        model = ModelConfig(name=settings["model.name"]) if settings["model.name"] else None
        for location in [listed] if isinstance(listed, str) else dict.fromkeys(listed):
            weights = share_weights("weights", location, model, self.backend.host)
            self._weights.append(weights.at_size(settings["model.image_size"]))
            log.row("weights", f"{weights.source}: {self._weights[-1].spec.summary()}")
        return self._weights

    @property
    def weights(self) -> Weights:
        return self.all_weights[0]

    def settings(self, schema: type[Schema]) -> Schema:
        """The keys that find and read images default to those of the first run."""
        overrides = self.request.overrides
        keys = ["data.value_range", "data.max_pixels"]
        if "data.root" not in overrides:
            keys += ["data.root", "data.val_root", "data.builtin", "data.folders"]
            keys += ["data.path_column", "data.label_column", "data.split_column"]
            keys += ["data.group_column", "data.label_type"]
        inherited = {}
        if run := next((each.config for each in self.all_weights if each.config), None):
            inherited = {key: flatten(run)[key] for key in keys if key not in overrides}
        settings = self.request.settings | inherited
        refuse_stored_code(settings, overrides)
        return unflatten(settings, schema)

    def open_splits(self, data: DataConfig, every_split: bool = False) -> Splits:
        stored = self.backend.host.from_first_rank(lambda: build_manifest(data).as_stored())
        return open_splits(Manifest.of_stored(stored), data, every_split)

    def open_images(self, data: DataConfig, every_split: bool = False) -> Splits:
        """This also chooses which bands of the images each of the weights sees."""
        splits = self.open_splits(data, every_split)
        describe_splits(splits)
        sample = ImageStatistics(splits["train"])
        said: list[str] = []
        for weights in self.all_weights:
            choose = functools.partial(self._bands, weights, sample)
            bands, lines = self.backend.host.from_first_rank(choose)
            weights.spec = weights.spec.reading(Bands(*bands) if bands else None)
            for line in lines if lines != said else []:
                log.info(f"{line} ({weights.source})" if self.all_weights[1:] else line)
            said = lines
        return splits

    def _bands(self, weights: Weights, sample: ImageStatistics) -> tuple[Any, list[str]]:
        """Return plain data, for the other ranks."""
        stated = self.request.stated
        data = sample.images.config
        own = weights.spec.model_input.bands
        wanted = stated.get("data.bands")
        if own and self.all_weights[1:] and wanted != "all":
            # Among several weights, the stated bands are for those that take so many.
            wanted = wanted if len(wanted or ()) == len(own.numbers) else None
        # A run that has read its images as 8-bit RGB goes on doing so.
        if _has_the_same_root(weights, data) and not (own or wanted or sample.needs_a_choice):
            return None, sample.describe(None)
        value_range = (
            stated.get("data.value_range") or (own and own.value_range) or data.value_range
        )
        bands = sample.bands_for(weights.spec.model_input, wanted, value_range)
        return bands and list(bands), sample.describe(bands)

    def has_trained_on(self, data: DataConfig) -> bool:
        """On this root, or on one that it lies in, outside any held-out split."""
        roots = [each.config.data.root for each in self.all_weights if each.config]
        ways = [os.path.relpath(data.root, root) for root in roots if root and data.root]
        is_inside = any(way[:2] != ".." and split_of_path(way) not in HELD_OUT for way in ways)
        return is_inside or any(_has_the_same_root(weights, data) for weights in self.all_weights)

    def extractor(self, model: nn.Module, spec: ModelSpec) -> Extractor:
        backend = self.backend
        settings = self.request.settings
        precision = backend.resolve_precision(settings["train.precision"])
        batch = scoring_batch(model, spec.model_input, settings["train.micro_batch_size"], backend)
        workers = backend.workers(settings["data.workers"])
        extractor = Extractor(model, spec.model_input, precision, batch, workers, backend)
        extractor.is_standalone = True
        extractor.allows_non_finite = False
        return extractor.with_model(model)

    def scratch_file(self, folder: Path) -> IO[bytes] | None:
        """Only rank 0 gets one. It lies beside the result, since /tmp may be held in memory."""
        if self.backend.rank:
            return None
        folder.mkdir(parents=True, exist_ok=True)
        return self.stack.enter_context(tempfile.TemporaryFile(dir=folder))

    def list_unreadable(self, extractor: Extractor, out: Path) -> None:
        """Rank 0 lists them beside a command's result, and may call this alone."""
        skipped = out.with_suffix(".skipped.tsv")
        if self.backend.rank == 0:
            skipped.unlink(missing_ok=True)
            if SkippedFile(skipped).add(extractor.failures.items()):
                log.warning(
                    f"Left out {len(extractor.failures):,} unreadable images: see {skipped}."
                )


def _has_the_same_root(weights: Weights, data: DataConfig) -> bool:
    spellings = data.root, data.root and os.path.abspath(data.root)
    return weights.config is not None and weights.config.data.root in spellings


def command(work: Callable[[Context], Result]) -> Callable[[Backend, dict[str, Any]], Result]:
    """Make `work` a function that `launch` can run on each rank."""

    @functools.wraps(work)
    def on_rank(backend: Backend, argument: dict[str, Any]) -> Result:
        request = Request(**argument)
        is_training = work.__name__ == "train"
        other_cure = "lower checkpoint.keep" if is_training else "name a place on another disk"
        with (
            log.of_rank(backend.rank, backend.world_size),
            explaining_system_errors(if_full=f"Free some space, or {other_cure}"),
            torch.random.fork_rng(devices=[]),
            ExitStack() as stack,
        ):
            for warning in backend.warnings:
                log.warning(warning)
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(backend.threads())
            return work(Context(request, backend, stack))

    return on_rank
