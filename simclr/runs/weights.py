"""What `weights=` and `model.init=` name, and the weights that a run started from."""

import dataclasses
import fnmatch
import json
import os
import re
import shlex
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
from torch import nn

from simclr.config.schema import Config, ModelConfig
from simclr.config.settings import Settings, unflatten
from simclr.distributed.host import HostChannel
from simclr.distributed.launch.watchdog import heartbeat
from simclr.errors import DamagedFile, RunError, SettingsError, nearest
from simclr.files import checksum, is_url
from simclr.model import pretrained, state_dict
from simclr.model.head import Head, after_readout, as_timms
from simclr.model.pretrained import Pretrained
from simclr.model.readout import Readout, with_readout
from simclr.model.spec import ModelSpec
from simclr.model.state_dict import Tensors
from simclr.runs.checkpoints import NAME, load_checkpoint
from simclr.runs.folder import BEST, RunFolder
from simclr.runs.object_storage import run_folder_at
from simclr.training.step import Checkpoint

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\S+)?")
FILE_ENDINGS = (".pt", ".pth", ".bin", ".safetensors")


@dataclass
class Weights:
    source: str
    spec: ModelSpec
    tensors: Tensors
    antialias: bool = True  # See `Pretrained` for this and the next.
    classifier: tuple[list[str], Tensors] | None = None
    readout: Readout | None = None
    head: Head | None = None
    # For weights from a checkpoint, this holds its "settings", "step", "total_steps", "folder" and
    # "start_readout". If it "delivers_start", the tensors are those of the run's start.
    run: dict[str, Any] | None = None

    @property
    def config(self) -> Config | None:
        return unflatten(self.run["settings"], Config) if self.run else None

    @property
    def folder(self) -> RunFolder | None:
        return run_folder_at(self.run["folder"]) if self.run and self.run["folder"] else None

    @property
    def is_start(self) -> bool:
        """Whether these are what a run has delivered in place of its trained weights."""
        return bool(self.run and self.run["delivers_start"])

    @property
    def to_logits(self) -> Readout | None:
        """The readout and its head in one. Without it, timm's own head gives the logits."""
        return self.readout and self.head and after_readout(self.head, self.readout)

    def backbone(self, classes: int = 0) -> nn.Module:
        model = self.spec.build(classes=classes)
        if any(tensor.dtype == torch.float64 for tensor in self.tensors.values()):
            model.double()
        self.load_into(model)
        return model

    def embedder(self, adds_own_features: bool = False) -> nn.Module:
        """The backbone with its readout, if it has one."""
        return with_readout(self.backbone(), self.readout, adds_own_features)

    def whole_model(self) -> nn.Module:
        """With its head, if these weights name their classes."""
        if self.classifier is None:
            return self.backbone()
        classes, head = self.classifier
        return dataclasses.replace(self, tensors=self.tensors | head).backbone(len(classes))

    def with_heads(self, classes: list[str], head: Head, of_own_features: Head) -> "Weights":
        """timm cannot apply a readout, so its own head classifies its own features."""
        tensors = as_timms(of_own_features, self.spec.build(classes=len(classes)))
        return dataclasses.replace(self, classifier=(classes, tensors), head=head)

    def load_into(self, model: nn.Module, new: set[str] | None = None) -> None:
        state_dict.load_weights(model, self.tensors, self.source, self.antialias, new)

    def at_size(self, size: int | None) -> "Weights":
        return dataclasses.replace(self, spec=self.spec.at_size(size)) if size else self

    def prepared(self, settings: Settings) -> "Weights":
        """With the size, crop, bands, range and features of these settings, where they say."""
        spec = self.at_size(settings.get("model.image_size")).spec
        preprocessing = spec.preprocessing
        if crop := settings.get("eval.crop_fraction"):
            preprocessing = preprocessing.cropping(crop)
        preprocessing = preprocessing.reading(settings["data.bands"], settings["data.value_range"])
        tiling = settings.get("data.tile"), settings.get("data.pixel_size")
        spec = dataclasses.replace(spec, preprocessing=preprocessing.cutting(*tiling))
        readout = self.readout_for(settings.get("features"))
        head = self.head if readout is self.readout else None
        return dataclasses.replace(self, spec=spec, readout=readout, head=head)

    def readout_for(self, features: str | None) -> Readout | None:
        if features == "readout" and self.readout is None:
            raise SettingsError(
                f"{self.source} has no readout. Leave out features=readout, or fit one with "
                f"simclr train model.init={shlex.quote(self.source)} train.steps=0 data.root=IMAGES"
            )
        return None if features == "backbone" else self.readout

    def as_start_of(self, config: Config) -> "Weights":
        """With the size, the blocks and the channels of a run that starts from these weights."""
        spec = ModelSpec.of_run(config)
        tensors = self.tensors
        if depth := config.model.depth:
            blocks = state_dict.count_blocks(tensors)
            if blocks and depth > blocks:
                raise SettingsError(
                    f"model.depth={depth} exceeds the {blocks} blocks of {self.source}. Lower it."
                )
            tensors = state_dict.first_blocks(tensors, depth)
        if spec.preprocessing.channels != self.spec.preprocessing.channels:
            tensors = state_dict.with_channels(self.spec, tensors, spec.preprocessing.channels)
        return Weights(self.source, spec, tensors, self.antialias)

    def untrained(self) -> "Weights":
        seed = self.config.seed if self.config else 0
        return Weights(self.source, self.spec, dict(self.spec.build(seed).state_dict()))

    def start(self, host: HostChannel) -> "Weights | None":
        """The weights that this run began with, at this size. All ranks call it together."""
        start = self.config and start_of(self.config, self.folder, host)
        if not (start and self.run):
            return None
        readout = self.run["start_readout"] if self.readout else None
        return dataclasses.replace(start, spec=self.spec, readout=readout)

    def checksum(self) -> str:
        tensors = (self.tensors[name].float().contiguous().numpy() for name in sorted(self.tensors))
        return f"{checksum(tensors):08x}"

    def eval_results(self) -> dict[str, dict[str, Any]]:
        """The results of `simclr eval` in the run folder that are of exactly these weights."""
        folder = self.folder
        if folder is None:
            return {}
        checksum = self.checksum()
        results = {}
        for name in sorted(fnmatch.filter(folder.names(), "eval-*.json")):
            with suppress(ValueError, KeyError):
                result = json.loads(folder.fetch(name).read_bytes())
                if result["weights_checksum"] == checksum:
                    results[name] = result
        return results


def backbone_of(model: Tensors) -> Tensors:
    prefix = "backbone."
    return {
        name.removeprefix(prefix): value for name, value in model.items() if name.startswith(prefix)
    }


def delivered(checkpoint: Checkpoint) -> tuple[Tensors, Readout | None]:
    """The backbone and the readout that a run gives its user, as of this checkpoint."""
    result = checkpoint["result"] or {}
    if start := result.get("start"):
        return start, result["start_readout"]
    return backbone_of(checkpoint["model"]), result.get("readout")


class CheckpointFile(NamedTuple):
    folder: RunFolder
    name: str
    run: str | None  # The run folder that it belongs to, if any.
    is_named: bool = True  # Otherwise the user has named the run, and an older one may stand in.

    def fetch(self) -> Path:
        return self.folder.fetch(self.name)

    def load(self) -> Checkpoint:
        return load_checkpoint(self.fetch()) if self.is_named else self.folder.load_newest()


def find_checkpoint(location: str) -> CheckpointFile | None:
    """Find a run's newest checkpoint, or a file that may be a checkpoint."""
    folder = run_folder_at(location)
    if names := folder.checkpoints():
        return CheckpointFile(folder, names[-1], location, is_named=False)
    parent, slash, name = location.rpartition("/")
    beside = run_folder_at(parent or slash or ".")
    if folder.names() or os.path.isdir(location) or name not in beside.names():
        return None
    run = parent.removesuffix("checkpoints").rstrip("/") or "."
    return CheckpointFile(beside, name, run if "run.json" in run_folder_at(run).names() else None)


def find_weights(key: str, location: str, model: ModelConfig | None = None) -> Weights:
    """`model` is the architecture of a bare state dict, if the user has named one."""
    if file := find_checkpoint(location):
        return _of_file(key, location, file, model)
    path = Path(location.removeprefix("local-dir:"))
    for folder in (path, path / "backbone", path / "classifier"):
        if (folder / "config.json").exists():
            return Weights(location, *pretrained.read_folder(folder))
    if location.startswith("hf-hub:") or _may_be_on_the_hub(location):
        name = location.removeprefix("hf-hub:")
        return Weights(location, *_in_background(lambda: pretrained.download_from_hub(name)))
    if not is_url(location) and timm.is_model(location):
        found = _in_background(lambda: pretrained.download_by_name(location))
        return Weights(location, *found)
    hint = "" if "/" in location else nearest(location, timm.list_pretrained())
    raise SettingsError(
        f"{key}={location} must be a run with a checkpoint, a checkpoint, a folder or file of "
        f"weights, a hub id or the name of timm's pretrained weights.{hint}"
    )


def _may_be_on_the_hub(location: str) -> bool:
    """A mistyped path such as runs/typo looks like an id, but its first part is a folder here."""
    is_path = os.path.isdir(location.partition("/")[0]) or location.endswith(FILE_ENDINGS)
    return HUB_ID.fullmatch(location) is not None and not is_path


def _in_background(download: Callable[[], Pretrained]) -> Pretrained:
    """Download in a thread, while this one keeps the watchdog quiet and heeds stop signals."""
    result: Future[Pretrained] = Future()

    def run() -> None:
        try:
            result.set_result(download())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    while wait([result], timeout=0.1).not_done:
        heartbeat()
    return result.result()


def _of_file(key: str, location: str, file: CheckpointFile, model: ModelConfig | None) -> Weights:
    try:
        checkpoint = file.load()
    except DamagedFile:
        name = Path(file.name).name
        if NAME.fullmatch(name) or (file.run and name == Path(BEST).name):
            raise
        return Weights(location, *_of_state_dict(f"{key}={location}", file.fetch(), model))
    if "protocol" in checkpoint["settings"]:
        raise SettingsError(
            f"{location} comes from an evaluation, not from pretraining. "
            f"Use {key}={file.run}/classifier."
        )
    if file.is_named and checkpoint["result"]:  # It stands for its trained weights, come what may.
        checkpoint["result"].pop("start", None)
    return of_checkpoint(checkpoint, location, file.run)


def of_checkpoint(checkpoint: Checkpoint, location: str, folder: str | None) -> Weights:
    spec = ModelSpec.of_run(unflatten(checkpoint["settings"], Config))
    run = {name: checkpoint[name] for name in ("settings", "step", "total_steps")}
    result = checkpoint["result"] or {}
    run |= {"folder": folder, "start_readout": result.get("start_readout")}
    run["delivers_start"] = "start" in result
    tensors, readout = delivered(checkpoint)
    return Weights(location, spec, tensors, readout=readout, run=run)


def _of_state_dict(override: str, path: Path, model: ModelConfig | None) -> Pretrained:
    try:
        tensors = pretrained.read_tensors(path)
    except ValueError as error:
        raise SettingsError(
            f"{override} cannot be read: {error}. Save it with torch.save(model.state_dict(), ...)."
        ) from None
    if model is None:
        has_folder = path.with_name("config.json").exists()
        raise SettingsError(
            f"{override} holds only tensors. Add their timm architecture, as in model.name="
            f"vit_small_patch16_224.dino{', or name its folder instead' if has_folder else ''}."
        )
    return pretrained.as_architecture(tensors, model)


def share_weights(key: str, location: str, model: ModelConfig | None, host: HostChannel) -> Weights:
    """Load the weights on rank 0 and broadcast them, so that only rank 0 needs access to them."""
    weights = _from_first_rank(lambda: find_weights(key, location, model), host)
    assert weights is not None
    return weights


def start_of(config: Config, folder: RunFolder | None, host: HostChannel) -> Weights | None:
    """The weights that a run began with, or None if they are gone. All ranks call it together."""
    spec = ModelSpec.of_run(config)
    init = config.model.init
    if init is None and not config.model.structured_start:
        return Weights("untrained", spec, dict(spec.build(config.seed).state_dict()))

    def find() -> Weights | None:
        with suppress(RunError):
            if folder and "config.json" in folder.names("start"):
                folder.fetch("start/model.safetensors")
                copy = pretrained.read_folder(folder.fetch("start/config.json").parent)
                return Weights(init or "untrained", spec, copy.tensors)
            if init is None:
                return None
            # Without the run's copy, the source stands in, though it may have changed since.
            start = find_weights("model.init", init, config.model).as_start_of(config)
            return Weights(init, spec, dict(start.backbone().state_dict()))
        return None

    return _from_first_rank(find, host)


def download_of(config: Config, host: HostChannel) -> Weights | None:
    """model.init as people use it, or None if it is gone. All ranks call it together."""

    def find() -> Weights | None:
        with suppress(RunError):
            if config.model.init:
                return find_weights("model.init", config.model.init, config.model)
        return None

    download = _from_first_rank(find, host)
    return download and as_download(download, config)


def as_download(initial: Weights, config: Config) -> Weights:
    """It keeps its own size and crop, and reads the run's bands."""
    data = config.data
    return initial.prepared({"data.bands": data.bands, "data.value_range": data.value_range})


def _from_first_rank(find: Callable[[], Weights | None], host: HostChannel) -> Weights | None:
    def as_plain_data() -> dict[str, Any] | None:
        with host.watchdog.allowing(3600):  # A run in object storage may take long to arrive.
            weights = find()
        if weights is None:
            return None
        rounds_down = weights.spec.preprocessing.rounds_down
        return vars(weights) | {"spec": (weights.spec.description(), rounds_down)}

    found = host.from_first_rank(as_plain_data)
    if found is None:
        return None
    description, rounds_down = found.pop("spec")
    return Weights(spec=ModelSpec.of_description(description).but(rounds_down=rounds_down), **found)
