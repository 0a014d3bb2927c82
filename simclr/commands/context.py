"""What a command has on each rank, and how it opens its weights and its images."""

import functools
import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TypeVar

import torch
from torch import nn

from simclr import log
from simclr.config.compose import Request, refuse_stored_code
from simclr.config.schema import Config, DataConfig, ModelConfig
from simclr.config.settings import Schema, Settings, flatten, unflatten
from simclr.data.bands import ImageStatistics
from simclr.data.collection import Collection, Splits, describe_splits, open_splits
from simclr.data.images.picture import Bands
from simclr.data.labels.layout import HELD_OUT, split_of_path
from simclr.data.manifest import Manifest, build_manifest
from simclr.distributed.backends.base import Backend
from simclr.errors import SettingsError, explaining_system_errors
from simclr.evaluation.features import Extractor, scoring_batch
from simclr.model.spec import ModelSpec
from simclr.plan.facts import Facts
from simclr.plan.resolve import ROOTS
from simclr.reporting.tables import write_skipped
from simclr.runs.locate import Run
from simclr.runs.outputs import IsOwn, check_output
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
        locations = [listed] if isinstance(listed, str) else dict.fromkeys(listed)
        found = [share_weights("weights", each, model, self.backend.host) for each in locations]
        for weights in found:
            self._weights.append(weights.prepared(settings | _among(weights, found, settings)))
            log.row("weights", f"{weights.source}: {self._weights[-1].spec.summary()}")
        return self._weights

    @property
    def weights(self) -> Weights:
        return self.all_weights[0]

    def settings(self, schema: type[Schema]) -> Schema:
        settings = self.request.settings | self._inherited()
        refuse_stored_code(settings, self.request.overrides)
        return unflatten(settings, schema)

    def _inherited(self) -> Settings:
        """The keys that find and read images default to those of the first run."""
        overrides = self.request.overrides
        keys = ["data.value_range", "data.max_pixels"]
        if "data.root" not in overrides:
            keys += ["data.root", "data.val_root", "data.builtin", "data.folders"]
            keys += ["data.path_column", "data.label_column", "data.split_column"]
            keys += ["data.group_column", "data.label_type"]
        used = self.all_weights if "weights" in self.request.settings else []
        run = next((each.config for each in used if each.config), None)
        return {key: flatten(run)[key] for key in keys if run and key not in overrides}

    def open_splits(self, data: DataConfig, every_split: bool = False) -> Splits:
        stored = self.backend.host.from_first_rank(lambda: build_manifest(data).as_stored())
        return open_splits(Manifest.of_stored(stored), data, every_split)

    def open_images(self, data: DataConfig, every_split: bool = False) -> Splits:
        """This also checks that all weights can read them."""
        splits = self.open_splits(data, every_split)
        describe_splits(splits)
        self.check_images(splits["train"])
        return splits

    def open_images_to_train_on(self, data: DataConfig) -> Splits:
        """A new classifier measures the bands and the range that its weights do not record."""
        splits = self.open_splits(data)
        describe_splits(splits)
        weights = self.weights
        sample = ImageStatistics(splits["train"])

        def measure() -> list[Any] | None:
            bands = sample.bands_for(weights.spec.preprocessing)
            log.info(*sample.describe(bands))
            return list(bands) if bands else None

        if not _has_the_same_root(weights, data):
            bands = self.backend.host.from_first_rank(measure)
            measured = Bands(*bands) if bands else None
            weights.spec = weights.spec.but(bands=measured, has_only_a_range=False)
        return splits

    def check_images(self, images: Collection) -> None:
        def check() -> None:
            sample = ImageStatistics(images)
            said: list[str] = []
            for weights in self.all_weights:
                preprocessing = weights.spec.preprocessing
                if not _has_the_same_root(weights, images.config):  # A run can read its own.
                    sample.require_to_suit(preprocessing, weights.source)
                lines = sample.describe(preprocessing.bands, preprocessing.takes_rgb)
                for line in lines if lines != said else []:
                    log.info(f"{line} ({weights.source})" if self.all_weights[1:] else line)
                said = lines

        self.backend.host.from_first_rank(check)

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
        batch = scoring_batch(
            model, spec.preprocessing, settings["train.micro_batch_size"], backend
        )
        workers = backend.workers(settings["data.workers"])
        extractor = Extractor(model, spec.preprocessing, precision, batch, workers, backend)
        extractor.is_standalone = True
        extractor.allows_non_finite = False
        return extractor.with_model(model)

    def output(
        self,
        default: str | Path,
        files: Mapping[str, IsOwn | None],
        has_this_default: Callable[[Settings], bool] = lambda overrides: True,
    ) -> Path:
        """Where this job writes. All checks pass before any work is done.

        `files` has the names of what it writes, where {out} and {stem} stand for that place.
        """
        settings = self.request.settings
        out = Path(settings["out"] or default)
        # The jobs of a sweep that share a place are numbered.
        earlier = [each for each in self.request.earlier_jobs if each.get("out") == settings["out"]]
        if not settings["out"]:
            earlier = list(filter(has_this_default, earlier))
        if earlier:
            named = Path(os.path.abspath(out)) if out.name in ("", "..") else out
            out = named.with_stem(f"{named.stem}-{len(earlier) + 1}")
        roots = [self._inherited().get(key) or settings[key] for key in ROOTS if key in settings]
        sources = [each.source.removeprefix("local-dir:") for each in self._weights]
        inputs = [each for each in (*roots, *sources) if each]
        if not settings["out"]:  # With data.root=., a default name has nowhere else to lie.
            inputs = [each for each in inputs if not os.path.isdir(each)]
        stem = out.with_suffix("") if out.suffix else out

        def check() -> None:
            for name, is_own in files.items():
                path = Path(name.format(out=out, stem=stem))
                check_output(path, is_own, inputs)

        self.backend.host.from_first_rank(check)
        return out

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
            write_skipped(skipped, extractor.failures)


def _among(weights: Weights, compared: list[Weights], settings: Settings) -> Settings:
    """Of several weights, those for RGB see the bands and the range of the first that has any."""
    own = weights.spec.preprocessing.bands
    wanted = settings["data.bands"]
    if own:
        # Stated bands are for those of the weights that take so many.
        is_for_others = compared[1:] and wanted != "all" and len(wanted or ()) != len(own.numbers)
        return {"data.bands": None} if is_for_others else {}
    lent = next(filter(None, (each.spec.preprocessing.bands for each in compared)), None)
    return {
        "data.bands": wanted or (lent and lent.numbers),
        "data.value_range": settings["data.value_range"] or (lent and lent.value_range),
    }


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
