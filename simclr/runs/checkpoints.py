"""Checkpoint files: their names, their format, and which of them are kept."""

import errno
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path

import torch

from simclr.errors import RunError, is_out_of_memory
from simclr.files import write_atomically
from simclr.training.step import Checkpoint

FORMAT = 1
NAME = re.compile(r"step-(\d+)(\.milestone)?\.pt")


class DamagedCheckpoint(RunError):
    pass


def checkpoint_name(step: int, milestone: bool = False) -> str:
    # The name marks a milestone, so that it is kept even if the settings change later.
    return f"step-{step:08d}{'.milestone' if milestone else ''}.pt"


def oldest_first(names: Iterable[str]) -> list[str]:
    """Return the names that belong to checkpoints, sorted by step."""
    matches = [match for name in names if (match := NAME.fullmatch(name))]
    return [match[0] for match in sorted(matches, key=lambda match: int(match[1]))]


def surplus(names: Iterable[str], keep: int) -> list[str]:
    return [name for name in oldest_first(names)[:-keep] if ".milestone" not in name]


def save_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    with write_atomically(path) as file:
        torch.save({"format": FORMAT, **checkpoint}, file)


def load_checkpoint(path: Path) -> Checkpoint:
    with open(path, "rb") as file:
        try:
            # torch.load ignores checksums, so it would load a corrupt byte as a wrong weight.
            if member := zipfile.ZipFile(file).testzip():
                raise zipfile.BadZipFile(f"the checksum of {member} is wrong")
            file.seek(0)
            checkpoint: Checkpoint = torch.load(file, map_location="cpu", weights_only=True)
            version = checkpoint["format"]
            if "settings" not in checkpoint:  # Other programs' files may have a "format" too.
                raise KeyError("settings")
        except Exception as error:  # What a damaged file raises depends on where the damage is.
            if is_out_of_memory(error) or getattr(error, "errno", None) not in (None, errno.EINVAL):
                raise  # The problem lies with this host, and the file may be fine.
            raise DamagedCheckpoint(
                f"{path} is damaged, or is not a checkpoint of simclr-vit ({type(error).__name__})."
            ) from error
    if version > FORMAT:
        raise RunError(f"{path} has format {version}, which is newer. Upgrade simclr-vit.")
    return checkpoint
