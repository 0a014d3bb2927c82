"""What a command has on each rank, and how it opens its weights and its images."""

import functools
import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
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
from simclr.distributed.host import HostChannel
from simclr.errors import SettingsError, explaining_system_errors
from simclr.evaluation.features import Extractor
from simclr.model.spec import ModelSpec
from simclr.plan.facts import Facts
from simclr.plan.resolve import ROOTS
from simclr.reporting.tables import write_skipped
from simclr.runs.locate import Run
from simclr.runs.object_storage import run_folder_at
from simclr.runs.outputs import IsOwn, check_output
from simclr.runs.weights import Weights, share_weights

Result = TypeVar("Result")


@dataclass
class Context:
    """All ranks call its methods together."""

    request: Request
    backend: Backend
    stack: ExitStack  # It closes when the command ends.
    all_weights: list[Weights]  # `simclr compare` takes several, and some commands take none.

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
    def weights(self) -> Weights:
        return self.all_weights[0]

    def trained(self, weights: Weights) -> Weights:
        """The weights themselves, or the trained ones of a run that has delivered its start."""
        if not weights.is_start:
            return weights
        host = self.backend.host
        checkpoint = host.from_first_rank(lambda: run_folder_at(weights.source).newest_checkpoint())
        found = share_weights("weights", checkpoint, None, host)
        return replace(found, spec=weights.spec, readout=found.readout if weights.readout else None)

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
            keys += ["data.group_column", "data.label_type", "data.tile"]
        run = next((each.config for each in self.all_weights if each.config), None)
        inherited = {key: flatten(run)[key] for key in keys} if run else {}
        if self.all_weights:
            tiling = self.weights.spec.preprocessing.tiling
            inherited |= {f"data.{key}": value for key, value in tiling.items()}
        return {key: value for key, value in inherited.items() if key not in overrides}

    def open_splits(self, data: DataConfig, every_split: bool = False) -> Splits:
        listed = data
        if self.all_weights:  # They tell whether a file's pages are bands, or a stack of images.
            own = [each.spec.preprocessing for each in self.all_weights]
            numbers = [n.bands.numbers for n in own if n.bands and not n.takes_rgb]
            listed = replace(data, bands=data.bands or next(iter(numbers), [1]))
        stored = self.backend.host.from_first_rank(lambda: build_manifest(listed).as_stored())
        return open_splits(Manifest.of_stored(stored), data, every_split)

    def open_images(
        self, data: DataConfig, every_split: bool = False, purpose: str = "train"
    ) -> Splits:
        """This also checks that all weights can read them."""
        splits = self.open_splits(data, every_split)
        describe_splits(splits, purpose=purpose)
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
        extractor = Extractor.of(model, spec.preprocessing, self.request.settings, self.backend)
        return replace(extractor, is_standalone=True, allows_non_finite=False)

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
        sources = [each.source.removeprefix("local-dir:") for each in self.all_weights]
        inputs = [each for each in (*roots, *sources) if each]
        if not settings["out"]:  # With data.root=., a default name has nowhere else to lie.
            inputs = [each for each in inputs if not os.path.isdir(each)]
        stem = out.with_suffix("") if out.suffix else out

        def check() -> None:
            for name, is_own in files.items():
                check_output(Path(name.format(out=out, stem=stem)), is_own, inputs)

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
        if self.backend.rank == 0:
            write_skipped(out.with_suffix(".skipped.tsv"), extractor.failures)


def _open_weights(settings: Settings, host: HostChannel) -> list[Weights]:
    if "weights" not in settings:
        return []
    listed = settings["weights"]
    if listed is None:
        raise SettingsError("Say which weights to use, with weights=RUN_FOLDER.")
    model = ModelConfig(name=settings["model.name"]) if settings["model.name"] else None
    locations = [listed] if isinstance(listed, str) else dict.fromkeys(listed)
    found = [share_weights("weights", each, model, host) for each in locations]
    prepared = []
    for weights in found:
        prepared.append(weights.prepared(settings | _among(weights, found, settings)))
        log.row("weights", f"{weights.source}: {prepared[-1].spec.summary()}")
    return prepared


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
            all_weights = _open_weights(request.settings, backend.host)
            return work(Context(request, backend, stack, all_weights))

    return on_rank
