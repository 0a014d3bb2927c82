"""Where a command may write: into no input and no stored work, and over its own output alone."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from simclr.data.sources.shards import PACK_RECORD
from simclr.errors import SettingsError

# A run folder also takes results, under any name but these.
OF_A_RUN = {
    *("checkpoints", "backbone", "classifier", "start", "tensorboard"),
    *("run.json", "config.yaml", "index.pt", "metrics.jsonl", "skipped.tsv", "train.log"),
}
HEAD_BYTES = 2**16
CURE = "Name another place with out=PATH."

# It tells a command's earlier output from a user's file, also in a folder that was copied or moved.
IsOwn = Callable[[Path], bool]


def check_output(path: Path, is_own: IsOwn | None, inputs: Iterable[str]) -> None:
    """Refuse the path, or return. Without `is_own`, the command judges what it finds there."""
    real = path.resolve()
    places = [each for each in (real, *real.parents) if each.exists()]
    for given in filter(os.path.exists, inputs):
        # A run folder takes results, so the next loop guards only its own files.
        if not Path(given, "run.json").exists() and any(each.samefile(given) for each in places):
            where = "is" if real.exists() and real.samefile(given) else "lies in"
            raise SettingsError(f"{path} {where} {given}, which this command reads. {CURE}")
    for folder in real.parents:
        name = real.relative_to(folder).parts[0]
        is_of_a_run = name.lower() in OF_A_RUN and (folder / "run.json").exists()
        if is_of_a_run or (folder / PACK_RECORD).exists():
            raise SettingsError(f"{path} belongs to the work that is stored in {folder}. {CURE}")
    if is_own and os.path.lexists(path) and not (path.is_file() and is_own(path)):
        if path.is_dir():
            raise SettingsError(f"{path} is a folder. {CURE}")
        raise SettingsError(
            f"{path} is a file that this command has not written, or it has been edited since. "
            "Move it away, or name another place with out=PATH."
        )


def starts_with(pattern: str) -> IsOwn:
    def is_own(path: Path) -> bool:
        with open(path, "rb") as file:
            return re.match(pattern.encode(), file.read(HEAD_BYTES), re.DOTALL) is not None

    return is_own


def is_result(*keys: str) -> IsOwn:
    """Of a JSON file that begins with its format and these keys."""
    return starts_with("{" + "".join(rf'\n  "{key}": [^\n]+' for key in ("format", *keys)))


is_list_of_skipped = starts_with("path\treason\n")
is_report = starts_with(
    r"<!DOCTYPE html>.*img-src data:; style-src.*max-width: 1120px; margin: 1.5em"
)
