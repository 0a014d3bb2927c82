"""Checkpoint files: their names, their format, and which of them are kept."""

import errno
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import torch

from simclr import migrate
from simclr.errors import DamagedFile, is_out_of_memory
from simclr.files import checksum_of_file, write_atomically
from simclr.training.step import Checkpoint

NAME = re.compile(r"step-(\d+)(\.milestone)?\.pt")
SEAL = b"simclr-crc32:"
SEAL_BYTES = len(SEAL) + 8


def checkpoint_name(step: int, milestone: bool = False) -> str:
    # The name marks a milestone, so that it is kept even if the settings change later.
    return f"step-{step:08d}{'.milestone' if milestone else ''}.pt"


def oldest_first(names: Iterable[str]) -> list[str]:
    """Return the names that belong to checkpoints, sorted by step."""
    matches = [match for name in names if (match := NAME.fullmatch(name))]
    return [match[0] for match in sorted(matches, key=lambda match: int(match[1]))]


def surplus(names: Iterable[str], keep: int) -> list[str]:
    return [name for name in oldest_first(names)[:-keep] if ".milestone" not in name]


def load_checkpoint(path: Path) -> Checkpoint:
    checkpoint: Checkpoint = load_verified(path)
    # Other programs' files may have a "format" too.
    if not (isinstance(checkpoint, dict) and {"format", "settings"} <= checkpoint.keys()):
        raise DamagedFile(f"{path} is damaged, or is not a checkpoint of simclr-vit.")
    return migrate.checkpoint(checkpoint, path)


def save_sealed(content: dict[str, Any], path: Path) -> None:
    """Save as torch does, with a checksum of the whole file as the zip archive's comment."""
    with write_atomically(path) as file:
        torch.save(content | {"format": migrate.FORMAT}, file)
        file.seek(-2, os.SEEK_END)  # An archive ends with the length of its comment.
        file.write(SEAL_BYTES.to_bytes(2, "little"))
        file.write(b"%s%08x" % (SEAL, checksum_of_file(file)))


def load_verified(path: Path) -> Any:
    """torch.load ignores checksums, so it would load a corrupt byte as a wrong weight."""
    with open(path, "rb") as file:
        try:
            _verify(file)
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # What a damaged file raises depends on where the damage is.
            if is_out_of_memory(error) or getattr(error, "errno", None) not in (None, errno.EINVAL):
                raise  # The problem lies with this host, and the file may be fine.
            raise DamagedFile(
                f"{path} is damaged, or is not a checkpoint of simclr-vit ({type(error).__name__})."
            ) from error


def _verify(file: BinaryIO) -> None:
    sealed_bytes = file.seek(-SEAL_BYTES, os.SEEK_END)
    seal = file.read()
    if not seal.startswith(SEAL):
        migrate.verify_without_checksum(file)
    elif int(seal.removeprefix(SEAL), 16) != checksum_of_file(file, sealed_bytes):
        raise ValueError("The checksum is wrong.")
