"""Which run folder a command means, and whether it starts, resumes or branches the run there."""

import hashlib
import itertools
import json
import os
import shlex
from collections.abc import Iterator
from typing import Any

from simclr.config.compose import (
    PYTHON,
    Request,
    compose_request,
    options_of,
    refuse_stored_code,
    scratch_recipe,
)
from simclr.config.rules import Role
from simclr.config.schema import Config
from simclr.config.settings import Settings, flatten, role_of, shapes_run
from simclr.data.sources.builtin import is_synthetic
from simclr.errors import DamagedFile, RunError, SettingsError
from simclr.files import is_url
from simclr.reporting.log import Log
from simclr.runs.folder import RunFolder
from simclr.runs.object_storage import run_folder_at
from simclr.runs.weights import find_checkpoint
from simclr.training.step import Checkpoint

MOVABLE = ("data.root", "data.val_root")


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
        _mention_retuning(request, settings["recipe"], folder, log)
    elif folder.would_overwrite():
        raise SettingsError(
            f"{folder.location} has no checkpoint, and has files that a new run would overwrite. "
            "Choose another run_dir, or add resume=never."
        )
    elif source:
        checkpoint = _load_source(source, log)
        settings = _branched(request, _stored(checkpoint))
    else:
        settings = request.settings
        if not request.earlier_jobs:
            _mention_sibling(request, folder, log)
    refuse_stored_code(settings, request.typed)
    return _with_absolute_roots(settings), checkpoint


def recipe_settings(recipe: str) -> Settings:
    """What a recipe's file makes of the keys that shape a run. A run records them at its start."""
    if recipe not in options_of("recipe"):
        return {}
    settings = compose_request([f"recipe={recipe}"]).settings
    return {key: value for key, value in settings.items() if shapes_run(key)}


def _mention_retuning(request: Request, recipe: str, folder: RunFolder, log: Log) -> None:
    before = folder.record().get("recipe_settings", {})
    now = recipe_settings(recipe) if before else {}
    keys = [key for key in now if key in before and key not in request.typed]
    if changes := keys and _differences(now, before, keys):
        log.info(
            f"recipe={recipe} has changed since this run began: {changes}. The run keeps its "
            "stored settings. To start afresh with the new ones, add resume=never."
        )


def _with_absolute_roots(settings: Settings) -> Settings:
    roots = [key for key in MOVABLE if settings[key] and not is_synthetic(settings[key])]
    paths = [key for key in roots if not settings[key].startswith(PYTHON)]
    return settings | {key: os.path.abspath(settings[key]) for key in paths}


def _stored(checkpoint: Checkpoint) -> Settings:
    return flatten(Config()) | dict(checkpoint["settings"])


def _inherit(request: Request, stored: Settings) -> Settings:
    own = {
        key: value for key, value in request.settings.items() if role_of(key) is Role.PER_COMMAND
    }
    return stored | own | request.overrides


def _continued(request: Request, stored: Settings, folder: RunFolder) -> Settings:
    settings = _inherit(request, stored)
    for key in ("data.bands", "data.value_range"):
        if settings[key] is None:  # A typed null has left the choice to the run.
            settings[key] = stored[key]
    moved = [key for key in MOVABLE if stored[key] and settings[key]]
    if (stored["data.root"] == "synthetic") != is_synthetic(settings["data.root"]):
        moved = []  # A switch between synthetic and real images is a change of data, not a move.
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
    kept.append("model.structured_start")  # The start is past, whatever the new recipe says of it.
    if stored["data.bands"]:
        kept += ["data.bands", "data.value_range", "model.mean", "model.std"]
    if request.settings["optim.name"] != stored["optim.name"]:
        # The recipe's optimizer settings are tuned for another optimizer than the checkpoint's.
        kept += [key for key in stored if key.startswith("optim.")]
    settings = _inherit(request, stored)
    if new_recipe:
        settings = request.settings | {key: stored[key] for key in kept} | request.overrides
    if "train.epochs" in request.typed and "train.steps" not in request.typed:
        settings["train.steps"] = None  # Inherited steps would win over the typed epochs.
    if "train.minutes" not in request.typed:
        settings["train.minutes"] = None  # That was the budget of the other run's command.
    if changes := _differences(settings, stored, [key for key in settings if _is_fixed(key)]):
        raise SettingsError(
            f"A branch keeps the checkpoint's weights and optimizer, so it cannot have {changes}."
        )
    return settings


def _is_fixed(key: str) -> bool:
    return role_of(key) is Role.SHAPES_WEIGHTS


def _load_source(source: str, log: Log) -> Checkpoint:
    if file := find_checkpoint(source):
        checkpoint = file.load(log)
        if "recipe" in checkpoint["settings"]:
            return checkpoint
    raise SettingsError(
        f"resume={source} must be auto, never, or the path of a checkpoint or of a run with one."
    )


def _differences(ours: Settings, stored: Settings, keys: list[str]) -> str:
    changed = [key for key in keys if ours[key] != stored[key]]
    return ", ".join(f"{key}={ours[key]} (stored: {stored[key]})" for key in changed)


def _mention_sibling(request: Request, folder: RunFolder, log: Log) -> None:
    """Point out the most similar run nearby, since the user may have meant to continue it."""
    ours = _with_absolute_roots(request.settings)
    keys = [key for key in ours if shapes_run(key) and not _is_settled_later(key, request)]
    siblings = []
    for path in [] if is_url(folder.location) else sorted(folder.path.parent.glob("*")):
        try:
            newest = RunFolder(path).newest_checkpoint()
            theirs = ours | RunFolder(path).shown_settings() if newest else {}
        except (OSError, RunError):
            continue
        changed = [key for key in keys if theirs and ours[key] != theirs[key]]
        # People mean to continue a run that has stopped halfway, or to make a finished one longer.
        is_near = (
            len(changed) == 1 and changed != ["seed"] and not RunFolder(path).backbone.exists()
        )
        is_longer = set(changed) <= {"train.epochs", "train.steps"}
        if changed and "recipe" not in changed and (is_near or is_longer):
            siblings.append((changed, theirs, path, newest))
    if siblings:
        changed, theirs, path, newest = min(siblings, key=lambda sibling: len(sibling[0]))
        advice = f"To branch from it instead, add resume={shlex.quote(str(newest))}"
        # A branch keeps its optimizer, unless another is typed.
        if any(_is_fixed(key) for key in changed if key != "optim.name" or key in request.typed):
            advice = "Its model or optimizer differs, so this run cannot branch from it."
        log.info(f"Starting afresh beside {path}: {_differences(ours, theirs, changed)}. {advice}")


def _is_settled_later(key: str, request: Request) -> bool:
    """Whether the images, the initial weights or the devices may decide this key."""
    settings = request.settings
    if key in request.typed:
        return False
    if key in ("data.bands", "data.value_range", "model.mean", "model.std"):
        return True
    if key.startswith("model.") and settings["model.init"]:
        return True
    if settings["recipe"] == "folder" and not key.startswith(("data.", "seed", "recipe")):
        return True
    if key == "train.steps":
        return settings["train.minutes"] is not None
    return key in ("train.batch_size", "optim.lr", "train.epochs")


def branch_point(settings: dict[str, Any]) -> str | None:
    resume = settings.get("resume", "auto")
    return None if resume in ("auto", "never") else str(resume)


def run_hash(overrides: dict[str, Any]) -> str:
    """Hash only typed values, so that an upgrade that retunes a recipe restarts no run."""
    shaping = {
        key: value for key, value in overrides.items() if shapes_run(key) and key != "recipe"
    }
    if source := branch_point(overrides):
        shaping["resume"] = source
    return hashlib.sha256(json.dumps(shaping, sort_keys=True).encode()).hexdigest()[:8]


def choose_folder(request: Request, job: str, restarted: bool) -> RunFolder:
    settings = request.settings
    base = settings["run_dir"] or _default_folder(request, job, restarted)
    if settings["resume"] != "never":
        collisions = sum(_same_folder(request.overrides, other) for other in request.earlier_jobs)
        return next(itertools.islice(_numbered(base), collisions, None))
    taken = list(itertools.takewhile(_is_taken, _numbered(base)))
    own = [folder for folder in taken if restarted and _record(folder).get("job") == job]
    return own[-1] if own else next(itertools.islice(_numbered(base), len(taken), None))


def _default_folder(request: Request, job: str, restarted: bool) -> str:
    settings = request.settings
    digest = run_hash(request.overrides)
    if "recipe" in request.typed:
        return f"runs/{settings['recipe']}-{digest}"
    if branch_point(settings):
        # A branch takes its recipe from the checkpoint, which may be pruned by the next restart.
        return f"runs/branch-{digest}"
    if settings["model.init"]:
        # Before there was recipe=adapt, this command began its run under another name.
        older = f"runs/{scratch_recipe(settings)}-{digest}"
        for folder in itertools.takewhile(_is_taken, _numbered(older)):
            record = _record(folder)
            is_meant = settings["resume"] != "never" or (restarted and record.get("job") == job)
            if is_meant and folder.checkpoints() and not record.get("typed_recipe"):
                return older
    return f"runs/{settings['recipe']}-{digest}"


def _same_folder(one: dict[str, Any], other: dict[str, Any]) -> bool:
    if one.get("run_dir") or other.get("run_dir"):
        return one.get("run_dir") == other.get("run_dir")
    return one.get("recipe") == other.get("recipe") and run_hash(one) == run_hash(other)


def _numbered(base: str) -> Iterator[RunFolder]:
    yield run_folder_at(base)
    for number in itertools.count(2):
        yield run_folder_at(f"{os.path.abspath(base) if base in ('.', '..') else base}-{number}")


def _record(folder: RunFolder) -> dict[str, Any]:
    """Damage in a folder that is only passed on the way must not stop the job."""
    try:
        return folder.record()
    except DamagedFile:
        return {}


def _is_taken(folder: RunFolder) -> bool:
    return "run.json" in folder.names() or folder.would_overwrite()
