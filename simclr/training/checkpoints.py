"""Checkpoint files: their names, their format and how many are kept."""

import re
from pathlib import Path
from typing import Any

import torch

from simclr.durable import write_atomically
from simclr.errors import RunError

FORMAT = 1

Checkpoint = dict[str, Any]


def list_checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    paths = [path for path in folder.glob("step-*.pt") if re.fullmatch(r"step-\d+", path.stem)]
    return sorted(paths, key=step_of)


def step_of(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))


def save_checkpoint(checkpoint: Checkpoint, folder: Path, keep: int) -> Path:
    folder.mkdir(exist_ok=True)
    path = folder / f"step-{checkpoint['step']:08d}.pt"
    with write_atomically(path) as file:
        torch.save({"format": FORMAT, **checkpoint}, file)
    for old in list_checkpoints(folder)[:-keep]:
        old.unlink()
    return path


def load_checkpoint(path: Path) -> Checkpoint:
    try:
        checkpoint: Checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        version = checkpoint["format"]
    except Exception as error:  # what a damaged file raises depends on where the damage is
        raise RunError(
            f"{path} is damaged, or is not a checkpoint of simclr-vit ({type(error).__name__})."
        ) from error
    if version > FORMAT:
        raise RunError(f"{path} has format {version}, which is newer. Upgrade simclr-vit.")
    return checkpoint
