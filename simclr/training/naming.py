"""Which folder a command means."""

import hashlib
import itertools
import json
import os
from collections.abc import Iterator
from typing import Any

from simclr.config import shapes_run
from simclr.overrides import Request
from simclr.training.object_storage import run_folder_at
from simclr.training.run_folder import RunFolder


def branch_point(settings: dict[str, Any]) -> str | None:
    resume = settings.get("resume", "auto")
    return None if resume in ("auto", "never") else str(resume)


def run_hash(overrides: dict[str, Any]) -> str:
    """Of typed values only, so that an upgrade that retunes a recipe restarts nothing."""
    shaping = {
        key: value for key, value in overrides.items() if shapes_run(key) and key != "recipe"
    }
    if source := branch_point(overrides):
        shaping["resume"] = source
    return hashlib.sha256(json.dumps(shaping, sort_keys=True).encode()).hexdigest()[:8]


def choose_folder(request: Request, job: str, restarted: bool) -> RunFolder:
    settings = request.settings
    base = settings["run_dir"] or f"runs/{_label(request)}-{run_hash(request.overrides)}"
    if settings["resume"] != "never":
        collisions = sum(_same_folder(request.overrides, other) for other in request.earlier_jobs)
        return next(itertools.islice(_numbered(base), collisions, None))
    taken = list(itertools.takewhile(_is_taken, _numbered(base)))
    own = [folder for folder in taken if restarted and folder.record().get("job") == job]
    return own[-1] if own else next(itertools.islice(_numbered(base), len(taken), None))


def _label(request: Request) -> str:
    # A branch takes its recipe from the checkpoint, which may be pruned by the next restart.
    untyped_branch = branch_point(request.settings) and "recipe" not in request.typed
    return "branch" if untyped_branch else str(request.settings["recipe"])


def _same_folder(one: dict[str, Any], other: dict[str, Any]) -> bool:
    if one.get("run_dir") or other.get("run_dir"):
        return one.get("run_dir") == other.get("run_dir")
    return one.get("recipe") == other.get("recipe") and run_hash(one) == run_hash(other)


def _numbered(base: str) -> Iterator[RunFolder]:
    yield run_folder_at(base)
    for number in itertools.count(2):
        yield run_folder_at(f"{os.path.abspath(base) if base in ('.', '..') else base}-{number}")


def _is_taken(folder: RunFolder) -> bool:
    return bool(folder.record()) or folder.would_overwrite()
