"""Whether a command starts a run, continues one or branches from one, and with which settings."""

import os
import shlex
from typing import Any

from simclr.config import PER_COMMAND, Config, flatten, shapes_run
from simclr.data.synthetic import is_synthetic
from simclr.errors import RunError, SettingsError
from simclr.overrides import Request, is_url
from simclr.reporting.log import Log
from simclr.training.checkpoints import Checkpoint
from simclr.training.naming import branch_point
from simclr.training.run_folder import RunFolder
from simclr.training.weights import find_checkpoint

MOVABLE = ("data.root", "data.val_root")
# The stored weights and optimizer state fit only these values.
FIXED_IN_BRANCH = ("model.", "projector.", "optim.name")
FREE_IN_BRANCH = ("model.drop_path", "model.patch_drop")

Settings = dict[str, Any]


def resolve(
    request: Request, folder: RunFolder, restarted: bool, log: Log
) -> tuple[Settings, Checkpoint | None]:
    """The settings to run with, and the checkpoint to go on from."""
    source = branch_point(request.settings)
    checkpoint: Checkpoint | None = None
    if newest := folder.newest_checkpoint():
        own = (None, folder.record().get("branched_from"), folder.location, newest)
        if source not in own and not (restarted and f"{source}".startswith(f"{folder.location}/")):
            raise SettingsError(
                f"{folder.location} holds a run already, so resume={source} cannot branch into "
                "it. Choose another run_dir, or drop resume to continue that run."
            )
        checkpoint = folder.load_newest(log)
        settings = _continued(request, _stored(checkpoint), folder)
    elif folder.would_overwrite():
        raise SettingsError(
            f"{folder.location} has no checkpoint, and has files that a new run would overwrite. "
            "Choose another run_dir, or add resume=never."
        )
    elif source:
        checkpoint = _load_source(source)
        settings = _branched(request, _stored(checkpoint))
    else:
        settings = request.settings
        _mention_sibling(request, folder, log)
    return _with_absolute_roots(settings), checkpoint


def _with_absolute_roots(settings: Settings) -> Settings:
    roots = [key for key in MOVABLE if settings[key] and not is_synthetic(settings[key])]
    return settings | {key: os.path.abspath(settings[key]) for key in roots}


def _stored(checkpoint: Checkpoint) -> Settings:
    return flatten(Config()) | dict(checkpoint["settings"])


def _inherit(request: Request, stored: Settings) -> Settings:
    own = {key: value for key, value in request.settings.items() if key.startswith(PER_COMMAND)}
    return stored | own | request.overrides


def _continued(request: Request, stored: Settings, folder: RunFolder) -> Settings:
    settings = _inherit(request, stored)
    moved = [key for key in MOVABLE if stored[key] and settings[key]]
    if (stored["data.root"] == "synthetic") != is_synthetic(settings["data.root"]):
        moved = []  # noise has not moved into a folder, nor the other way
    keys = [key for key in request.typed if shapes_run(key) and key not in moved]
    if changes := _differences(settings, stored, keys):
        newest = folder.newest_checkpoint()
        raise SettingsError(
            f"{folder.location} holds a run with other settings: {changes}. To go on from "
            f"its weights with yours, add resume={shlex.quote(str(newest))} and another run_dir. "
            "To start afresh, add resume=never."
        )
    return settings


def _branched(request: Request, stored: Settings) -> Settings:
    new_recipe = request.overrides.get("recipe", stored["recipe"]) != stored["recipe"]
    kept = [] if "data.root" in request.typed else [*MOVABLE]
    if request.settings["optim.name"] != stored["optim.name"]:
        kept += [key for key in stored if key.startswith("optim.")]  # the recipe's suit its own
    settings = _inherit(request, stored)
    if new_recipe:
        settings = request.settings | {key: stored[key] for key in kept} | request.overrides
    if "train.epochs" in request.typed and "train.steps" not in request.typed:
        settings["train.steps"] = None  # an inherited value would win over the typed one
    if changes := _differences(settings, stored, [key for key in settings if _is_fixed(key)]):
        raise SettingsError(
            f"A branch keeps the checkpoint's weights and optimizer, so it cannot have {changes}."
        )
    return settings


def _is_fixed(key: str) -> bool:
    return key.startswith(FIXED_IN_BRANCH) and key not in FREE_IN_BRANCH


def _load_source(source: str) -> Checkpoint:
    if (found := find_checkpoint(source)) and "recipe" in found[0]["settings"]:
        return found[0]
    raise SettingsError(
        f"resume={source} must be auto, never, or the path of a checkpoint or of a run with one."
    )


def _differences(ours: Settings, stored: Settings, keys: list[str]) -> str:
    changed = [key for key in keys if ours[key] != stored[key]]
    return ", ".join(f"{key}={ours[key]} (stored: {stored[key]})" for key in changed)


def _mention_sibling(request: Request, folder: RunFolder, log: Log) -> None:
    """Someone who changed one key may have meant to go on with the run that they had."""
    ours, siblings = _with_absolute_roots(request.settings), []
    for path in [] if is_url(folder.location) else sorted(folder.path.parent.glob("*")):
        try:
            newest = RunFolder(path).newest_checkpoint()
            theirs = ours | RunFolder(path).shown_settings() if newest else {}
        except (OSError, RunError):
            continue
        changed = [key for key in ours if theirs and shapes_run(key) and ours[key] != theirs[key]]
        if changed and "recipe" not in changed:
            siblings.append((changed, theirs, path, newest))
    if siblings:
        changed, theirs, path, newest = min(siblings, key=lambda sibling: len(sibling[0]))
        advice = f"To branch from it instead, add resume={shlex.quote(str(newest))}"
        # A branch keeps its optimizer, unless another is typed.
        if any(_is_fixed(key) for key in changed if key != "optim.name" or key in request.typed):
            advice = "Its model or optimizer differs, so this run cannot branch from it."
        log.info(f"Starting afresh beside {path}: {_differences(ours, theirs, changed)}. {advice}")
