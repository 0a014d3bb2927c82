"""Which run folder a command means, and whether it starts, resumes or branches the run there."""

import hashlib
import itertools
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from simclr import log
from simclr.config.compose import Request
from simclr.config.settings import Settings, shapes_run
from simclr.distributed.backends.base import Backend
from simclr.errors import DamagedFile, SettingsError
from simclr.files import is_url
from simclr.runs.folder import RunFolder
from simclr.runs.object_storage import run_folder_at
from simclr.runs.weights import find_checkpoint
from simclr.training.step import Checkpoint


@dataclass
class Run:
    """A run as a job finds it. Only rank 0 has its folder."""

    location: str
    path: str  # This is the folder on rank 0's host, which for a URL is a local copy.
    job: str
    record: dict[str, Any]
    newest: str  # This names the run's own newest checkpoint, and is empty without one.
    checkpoint: Checkpoint | None  # This is its own, or the one from which it branches.
    folder: RunFolder | None = None

    def __post_init__(self) -> None:
        # These outlive the checkpoint, which a job drops early: it is thrice the model's size.
        self.resumes = bool(self.newest)
        self.is_branch = self.checkpoint is not None and not self.resumes
        self.step: int = self.checkpoint["step"] if self.checkpoint else 0
        total_steps = self.checkpoint["total_steps"] if self.checkpoint else None
        self.has_finished = self.resumes and self.step == total_steps


def locate(request: Request, name: str, backend: Backend, stack: ExitStack | None) -> Run:
    """All ranks call it together. `name` is the folder without run_dir.

    The job locks the folder until `stack` closes. With None, it only reads the folder.
    """
    job = f"{backend.placement.job}/{len(request.earlier_jobs)}"
    # torchrun counts a restart only on the host where a rank failed.
    restarted = any(backend.host.all_gather_objects(backend.placement.restarts))
    folder = None

    def find() -> tuple[Any, ...]:
        nonlocal folder
        folder = _choose_folder(request, name, job if restarted else None)
        if backend.rank_0_may_move and not is_url(folder.location):
            log.warning(
                f"Only this host has {folder.location}, and rank 0 may be on another next time. "
                "Unless the hosts share that folder, give run_dir a gs:// URL."
            )
        if stack:
            stack.callback(folder.release)
            if folder.record() or folder.checkpoints():
                folder.claim()
        checkpoint = _checkpoint(request, folder, restarted, is_held=stack is not None)
        newest = folder.newest_checkpoint()
        return folder.location, str(folder.path), job, folder.record(), newest, checkpoint

    run = Run(*backend.host.from_first_rank(find))
    run.folder = folder
    return run


def default_name(request: Request) -> str:
    """Of a pretraining run."""
    # A branch may take its recipe from the checkpoint, which may be pruned by the next restart.
    is_unnamed_branch = branch_point(request.settings) and "recipe" not in request.overrides
    prefix = "branch" if is_unnamed_branch else request.settings["recipe"]
    return f"runs/{prefix}-{run_hash(request.overrides)}"


def run_hash(overrides: Settings) -> str:
    """Only overrides count, so that an upgrade that retunes a recipe restarts no run."""
    shaping = {key: overrides[key] for key in overrides if shapes_run(key) and key != "recipe"}
    if source := branch_point(overrides):
        shaping["resume"] = source
    return hashlib.sha256(json.dumps(shaping, sort_keys=True).encode()).hexdigest()[:8]


def with_the_crop(overrides: Settings) -> Settings:
    """Another crop leaves a pretraining run the same, but gives an evaluation another name."""
    crop = overrides.get("eval.crop_fraction")
    return overrides | {"crop": crop} if crop else overrides


def branch_point(settings: Settings) -> str | None:
    resume = settings.get("resume", "auto")
    return None if resume in ("auto", "never") else str(resume)


def _checkpoint(
    request: Request, folder: RunFolder, restarted: bool, is_held: bool
) -> Checkpoint | None:
    source = branch_point(request.settings)
    if newest := folder.newest_checkpoint():
        own = (None, folder.record().get("branched_from"), folder.location, newest)
        if source not in own and not (restarted and f"{source}".startswith(f"{folder.location}/")):
            raise SettingsError(
                f"{folder.location} holds a run already, so resume={source} cannot branch into "
                "it. Choose another run_dir, or drop resume to continue that run."
            )
        checkpoint = folder.load_newest(sets_damaged_aside=is_held)
        if ("recipe" in checkpoint["settings"]) != ("recipe" in request.settings):
            raise SettingsError(
                f"The run in {folder.location} is another command's. Choose another run_dir."
            )
        return checkpoint
    if folder.would_overwrite():
        afresh = ", or add resume=never" if "resume" in request.settings else ""
        raise SettingsError(
            f"{folder.location} has no checkpoint, and has files that a new run would overwrite. "
            f"Choose another run_dir{afresh}."
        )
    if source is None:
        return None
    if (file := find_checkpoint(source)) and "recipe" in (checkpoint := file.load())["settings"]:
        return checkpoint
    raise SettingsError(
        f"resume={source} must be auto, never, or the path of a checkpoint or of a run with one."
    )


def _choose_folder(request: Request, name: str, restarted_job: str | None) -> RunFolder:
    base = request.settings["run_dir"] or name
    if request.settings.get("resume") != "never":
        collisions = sum(_same_folder(request.overrides, other) for other in request.earlier_jobs)
        return next(itertools.islice(_numbered(base), collisions, None))
    taken = list(itertools.takewhile(_is_taken, _numbered(base)))
    own = [folder for folder in taken if restarted_job and _job_of(folder) == restarted_job]
    return own[-1] if own else next(itertools.islice(_numbered(base), len(taken), None))


def _same_folder(one: Settings, other: Settings) -> bool:
    if one.get("run_dir") or other.get("run_dir"):
        return one.get("run_dir") == other.get("run_dir")
    return one.get("recipe") == other.get("recipe") and run_hash(one) == run_hash(other)


def _numbered(base: str) -> Iterator[RunFolder]:
    yield run_folder_at(base)
    for number in itertools.count(2):
        yield run_folder_at(f"{os.path.abspath(base) if base in ('.', '..') else base}-{number}")


def _job_of(folder: RunFolder) -> str | None:
    try:
        return folder.record().get("job")
    except DamagedFile:  # Damage in a folder that is only passed on the way must not stop the job.
        return None


def _is_taken(folder: RunFolder) -> bool:
    return "run.json" in folder.names() or folder.would_overwrite()
