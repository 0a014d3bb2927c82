"""Where a command may write: into no input and no stored work, and over its own output alone."""

import json
import os
import re
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path

from simclr.data.sources.shards import PACK_RECORD
from simclr.errors import SettingsError

# A run folder also takes results, under any name but these.
OF_A_RUN = {
    *("checkpoints", "backbone", "classifier", "start", "tensorboard"),
    *("run.json", "config.yaml", "index.pt", "metrics.jsonl", "skipped.tsv", "train.log"),
}
# From the arrays of `simclr embed` to its columns in a Parquet file.
COLUMNS = {
    "paths": "path",
    "labels": "label",
    "embeddings": "embedding",
    "patches": "patches",
    "patch_boxes": "patch_box",
}
HEAD_BYTES = 2**16
CURE = "Name another place with out=PATH."

# It tells an earlier output by its content, which stays the same when a folder is copied or moved.
IsOwn = Callable[[Path], bool]


def check_output(path: Path, is_own: IsOwn | None, inputs: Iterable[str]) -> None:
    """Refuse the path, or return. Without `is_own`, the command judges what it finds there."""
    real = path.resolve()
    places = [each for each in (real, *real.parents) if each.exists()]
    for given in filter(os.path.exists, inputs):
        if not Path(given, "run.json").exists() and any(each.samefile(given) for each in places):
            where = "is" if real.exists() and real.samefile(given) else "lies in"
            raise SettingsError(f"{path} {where} {given}, which this command reads. {CURE}")
    for folder in real.parents:
        name = real.relative_to(folder).parts[0]
        is_of_a_run = name.lower() in OF_A_RUN and (folder / "run.json").exists()
        if is_of_a_run or (folder / PACK_RECORD).exists():
            raise SettingsError(f"{path} belongs to the work that is stored in {folder}. {CURE}")
    if is_own and os.path.lexists(path) and not (path.is_file() and is_own(path)):
        what = "a folder" if path.is_dir() else "a file that this command has not written"
        raise SettingsError(f"{path} is {what}. {CURE}")


def starts_with(pattern: str) -> IsOwn:
    def is_own(path: Path) -> bool:
        with open(path, "rb") as file:
            return re.match(pattern.encode(), file.read(HEAD_BYTES), re.DOTALL) is not None

    return is_own


def is_table(header: list[str]) -> IsOwn:
    """A spreadsheet drops these quotes, so a table that was edited in one is the user's."""
    return starts_with(",".join(map(json.dumps, header)) + "\r\n")


def is_result(*keys: str) -> IsOwn:
    """Of a JSON file that begins with its format and these keys."""
    return starts_with("{" + "".join(rf'\n  "{key}": [^\n]+' for key in ("format", *keys)))


def are_embeddings(path: Path) -> bool:
    try:
        if path.suffix == ".parquet":
            import pyarrow.parquet

            columns = set(pyarrow.parquet.read_schema(path).names)
            return {"path", "embedding"} <= columns <= set(COLUMNS.values())
        with zipfile.ZipFile(path) as archive:
            names = {name.removesuffix(".npy") for name in archive.namelist()}
    except (ValueError, zipfile.BadZipFile):
        return False
    return {"embeddings", "paths"} <= names <= COLUMNS.keys()


is_list_of_skipped = starts_with("path\treason\n")
is_report = starts_with(
    r"<!DOCTYPE html>.*img-src data:; style-src.*max-width: 1120px; margin: 1.5em"
)
is_neighbours_page = starts_with(r"<!doctype html>.*<title>Neighbours</title>.*\.row \{ display")
