"""What the columns of a table or a Parquet file mean: which hold the labels and the splits."""

import re
from collections.abc import Callable, Collection, Sequence
from pathlib import PurePath

from simclr.config.schema import DataConfig
from simclr.data.labels.layout import SPLIT_WORDS, split_named
from simclr.data.labels.names import label_of
from simclr.errors import SettingsError, shortened

# Headers are compared without case and punctuation. In each list, the best comes first.
PATH_HEADERS = (
    *("path", "filepath", "filename", "file", "imagepath", "imagename", "imageid", "image"),
    *("img", "name", "id"),
)
LABEL_HEADERS = ("label", "labels", "class", "classname", "category", "target")
SPLIT_HEADERS = ("split", "set", "subset", "dataset", "partition", "phase", "stage", "usage")


def stated_column(key: str, config: DataConfig, header: list[str], path: PurePath) -> int | None:
    """The column that the user has named with this key, or None if that says none."""
    wanted = getattr(config, key)
    if isinstance(wanted, int):
        return wanted - 1
    column = header.index(wanted) if wanted in header else column_headed(header, [plain(wanted)])
    # With two tables, the key may be meant for the other.
    if column is None and wanted != "none" and not config.val_root:
        has = f"the columns {shortened(', '.join(header))}" if header else "no such header"
        raise SettingsError(
            f"data.{key}={wanted} is not in {path}, which has {has}. Name one, or give its number."
        )
    return column


def find_splits(
    header: list[str],
    columns: Collection[int],
    values: Callable[[int], list[str]],
    config: DataConfig,
    path: PurePath,
) -> tuple[int | None, list[str]]:
    def note(column: int) -> list[str]:
        return [f"{column_name(header, column)} gives the splits (data.split_column)"]

    if config.split_column is not None:
        column = stated_column("split_column", config, header, path)
        if column is None:
            return None, []
        if not any(map(split_named, set(values(column)))):
            raise SettingsError(
                f"data.split_column={config.split_column} names no split in {path}. "
                "Mark its rows train, val or test."
            )
        return column, note(column)
    headed = column_headed(header, SPLIT_HEADERS)
    if headed is not None and headed in columns:
        named = [split_named(value) for value in set(values(headed)) - {""}]
        # Under another header, a value such as coco_val2017 may only say where an image is from.
        if any(named) and (all(named) or plain(header[headed]) == "split"):
            return headed, note(headed)
    for column in sorted(set(columns) - {column_headed(header, LABEL_HEADERS)}):
        found = {value.lower() for value in values(column)} - {""}
        if found and found <= SPLIT_WORDS.keys():
            return column, note(column)
    for column, title in enumerate(header):
        if plain(title) in SPLIT_HEADERS or split_named(title):
            return None, [f"all rows count as train: {column_name(header, column)} names no split"]
    return None, []


def find_labels(
    header: list[str],
    columns: Collection[int],
    values: Callable[[int], list[str]],
    config: DataConfig,
    path: PurePath,
) -> tuple[int | None, list[str]]:
    if config.label_column is not None:
        column = stated_column("label_column", config, header, path)
        if column is not None and column not in columns:
            raise SettingsError(
                f"data.label_column={config.label_column} cannot give the labels of {path}. "
                "Name another column."
            )
        return column, [] if column is None else [f"{column_name(header, column)} gives the labels"]
    headed = [column_headed(header, [each]) for each in LABEL_HEADERS]
    candidates = [column for column in headed if column is not None and column in columns][:1]
    others = [n for n in sorted(columns) if plain(cell_at(header, n)) not in SPLIT_HEADERS]
    filled = {} if candidates else {n: list(filter(None, values(n))) for n in others}
    # Values that never repeat are ids.
    candidates += [column for column, found in filled.items() if len(set(found)) < len(found)]
    if len(candidates) != 1:
        unsure = ["no column is plainly the labels: data.label_column names one"]
        return None, unsure if any(filled.values()) else []
    called = column_name(header, candidates[0])
    if reason := _why_no_classes(values(candidates[0])):
        return None, [f"passed over {called}, which {reason} (data.label_column)"]
    return candidates[0], [f"{called} gives the labels (data.label_column)"]


def _why_no_classes(cells: list[str]) -> str | None:
    distinct = set(map(label_of, set(cells))) - {""}
    parts = {value: re.split(r"[ ,;|]+", value) for value in distinct}
    compound = [value for value in sorted(distinct) if len(parts[value]) > 1 or value[0] in "[{"]
    several = [
        value
        for value in compound
        if value[0] in "[{"
        or "|" in value
        or all(part in distinct or part.isdecimal() for part in parts[value])
    ]
    # A single snow leopard among other names of two words is a class of its own.
    if 2 * len(several) > len(compound):
        return f"holds several values for one image, such as {shortened(several[0], 40)}"
    if 2 * len(distinct) > len(cells) and any(re.fullmatch(r"-?\d*\.\d+", n) for n in distinct):
        return "holds measurements"
    return None


def column_headed(header: list[str], titles: Sequence[str]) -> int | None:
    found = list(map(plain, header))
    return next((found.index(title) for title in titles if title in found), None)


def plain(title: str) -> str:
    return re.sub(r"[\W_]", "", title.lower())


def column_name(header: list[str], column: int) -> str:
    title = cell_at(header, column)
    return f"the column {shortened(title)}" if title else f"column {column + 1}"


def cell_at(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""
