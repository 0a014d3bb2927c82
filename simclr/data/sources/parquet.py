"""Parquet files as Hugging Face lays a data set out: a column of images, and one of labels."""

import functools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from simclr.config.schema import DataConfig
from simclr.data.images.picture import UnreadableImage
from simclr.data.labels import columns, layout
from simclr.data.labels.names import is_image
from simclr.data.sources.base import Listing, Source
from simclr.distributed.launch.watchdog import heartbeat
from simclr.errors import SettingsError

# Parquet gives no row without its whole row group, so each process keeps the last few.
CACHE_BYTES = 256 * 2**20


class ParquetSource(Source):
    """A locator holds the file, the row group, the row in that group, and the row in the file."""

    kind = "parquet"
    extensions = (".parquet",)

    def __init__(self, root: Path, containers: list[str], details: dict[str, Any]) -> None:
        super().__init__(root, containers, details)
        require_pyarrow(root)
        read = functools.partial(_read_row_group, details["column"])
        self._row_group = functools.lru_cache(max(1, CACHE_BYTES // details["group_bytes"]))(read)

    @classmethod
    def scan(cls, root: Path, config: DataConfig) -> Listing:
        return list_parquet(root.parent, [root.name], config)

    def read(self, name: str, locator: list[int]) -> str | bytes:
        file, group, row, _ = locator
        path = self.folder / self.containers[file]
        image = self._row_group(path, group)[row].as_py()
        if isinstance(image, dict):
            image = image.get("bytes") or image.get("path")
        if not image:
            raise UnreadableImage("its row holds no image")
        if isinstance(image, bytes):
            return image
        beside = os.path.join(path.parent, str(image))
        # The files of a data set lie in its folder data/, and their paths may start above that.
        above = os.path.join(path.absolute().parent.parent, str(image))
        return beside if os.path.lexists(beside) else above


def has_bytes(path: Path) -> bool:
    """Whether the file holds images itself. Without pyarrow it may, and reading names the extra."""
    try:
        import pyarrow.parquet
    except ImportError:
        return True
    with suppress(OSError, pyarrow.ArrowException):
        return any(_holds_bytes(field.type) for field in pyarrow.parquet.read_schema(path))
    return False


def list_parquet(folder: Path, files: list[str], config: DataConfig) -> Listing:
    locators = []
    splits: list[str] = []
    groups: list[str] = []
    labels: list[str] = []
    notes = []
    sizes = [1]
    image_columns = set()
    for number, name in enumerate(files):
        heartbeat()
        with _opened(folder / name) as file:
            column = _image_column(file, config, folder / name)
            row_groups = [file.metadata.row_group(n) for n in range(file.num_row_groups)]
            counts = [each.num_rows for each in row_groups]
            found = _other_columns(file, column, config, folder / name)
            splits += found.splits() or [""] * sum(counts)
            groups += found.groups() or [""] * sum(counts)
            labels += found.labels() or [""] * sum(counts)
        image_columns.add(column)
        in_groups = [(number, group, row) for group, n in enumerate(counts) for row in range(n)]
        locators += [(*place, row) for row, place in enumerate(in_groups)]
        sizes += [each.total_byte_size for each in row_groups]
        notes += found.notes
    if len(image_columns) > 1:
        raise SettingsError(
            f"The Parquet files in {folder} hold their images in different columns: "
            f"{', '.join(sorted(image_columns))}. Name a folder with one data set."
        )
    said = [f"the column {column} of {len(files):,} Parquet files", *dict.fromkeys(notes)]
    if sum(sizes) > CACHE_BYTES:
        said.append(
            "slow to train on: an image costs its whole row group. "
            "`simclr pack data.root=... out=shards` converts it once"
        )
    return Listing(
        [f"{files[number]}/{row}" for number, _, _, row in locators],
        labels,
        splits,
        said,
        ParquetSource.kind,
        {name: (folder / name).stat().st_size for name in files},
        np.array(locators, np.int64),
        {"column": column, "group_bytes": max(sizes)},
        groups,
    )


def require_pyarrow(path: Path) -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise SettingsError(f'{path} needs the extra: pip install ".[parquet]"') from None
    return pyarrow


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    pyarrow = require_pyarrow(path)
    try:
        with open(path, "rb") as file:
            yield pyarrow.parquet.ParquetFile(file)
    except (pyarrow.ArrowException, OSError) as error:
        raise SettingsError(
            f"{path} is not a whole Parquet file ({error}). Download it again: in a git clone, "
            "with `git lfs pull`."
        ) from None


def _read_row_group(column: str, path: Path, group: int) -> Any:
    pyarrow = require_pyarrow(path)
    # Arrow's own threads would not survive the fork of a loader worker, so none is used.
    with open(path, "rb") as file:
        try:
            reader = pyarrow.parquet.ParquetFile(file, pre_buffer=False)
            return reader.read_row_group(group, [column], use_threads=False).column(0)
        except pyarrow.ArrowException as error:
            raise UnreadableImage(f"its row group is damaged: {error}") from None


def _holds_bytes(kind: Any) -> bool:
    is_image_struct = str(kind).startswith("struct") and kind.get_field_index("bytes") >= 0
    return is_image_struct or "binary" in str(kind).partition("<")[0]


def _image_column(file: Any, config: DataConfig, path: Path) -> str:
    schema = file.schema_arrow
    header: list[str] = schema.names
    found = [field.name for field in schema if _holds_bytes(field.type)]
    texts = [field.name for field in schema if str(field.type).endswith("string")]
    if texts and file.metadata.num_rows:
        first = next(file.iter_batches(1, columns=texts, use_threads=False)).to_pylist()[0]
        found += [
            name for name in texts if is_image(first[name] or "") and "://" not in first[name]
        ]
    if config.path_column is not None:
        stated = columns.stated_column("path_column", config, header, path)
        found = [name for name in [*found, *texts] if header.index(name) == stated]
    if not found:
        where = "data.path_column" if config.path_column else "any column"
        raise SettingsError(
            f"{path} has no images in {where}. "
            f"One of its columns ({', '.join(header)}) must hold the files' bytes or paths."
        )
    return str(min(found, key=layout.names_a_mask))


def _other_columns(file: Any, image_column: str, config: DataConfig, path: Path) -> columns.Columns:
    schema = file.schema_arrow
    header: list[str] = schema.names
    classes = _class_names(schema)
    usable = [n for n, field in enumerate(schema) if not _holds_bytes(field.type)]
    usable = [n for n in usable if header[n] != image_column]

    @functools.cache
    def values(column: int) -> list[str]:
        cells = file.read([header[column]], use_threads=False).column(0).to_pylist()
        if (names := classes.get(header[column])) is None:
            return ["" if cell is None else str(cell)[:200] for cell in cells]
        known = dict(enumerate(names))  # Test sets mark a hidden label with -1.
        return [known.get(cell, "") for cell in cells]

    # Reading every column, captions and boxes included, would take long.
    likely = {*columns.LABEL_HEADERS, *columns.SPLIT_HEADERS, *columns.GROUP_HEADERS}
    named = [n for n in usable if header[n] in classes or columns.plain(header[n]) in likely]
    free = set(usable if config.label_column else named)
    return columns.Columns(header, free, values, config, path)


def _class_names(schema: Any) -> dict[str, list[str]]:
    """For each of Hugging Face's ClassLabel columns."""
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            name: list(map(str, feature["names"]))
            for name, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    return {}
