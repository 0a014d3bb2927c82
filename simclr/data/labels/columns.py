"""What the columns of a table or a Parquet file mean: which hold labels, splits and groups."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

import numpy as np

from simclr.config.schema import DataConfig
from simclr.data.labels.classes import NUMBER, as_tags, labels_of_indicators
from simclr.data.labels.layout import SPLIT_WORDS, split_named, words
from simclr.data.labels.names import label_of
from simclr.errors import SettingsError, shortened

# Headers are compared without case and punctuation. In each list, the best comes first.
PATH_HEADERS = (
    *("path", "filepath", "filename", "file", "imagepath", "imagename", "imageid", "image"),
    *("imgpath", "imgname", "imagefile", "img", "name", "id"),
)
LABEL_HEADERS = ("label", "labels", "class", "classname", "category", "target", "tags", "choice")
SPLIT_HEADERS = ("split", "set", "subset", "dataset", "partition", "phase", "stage", "usage")
# A patient may have several slides, so the larger groups come first.
GROUP_WORDS = (
    *("patient", "subject", "participant", "donor", "speaker", "case", "study", "specimen"),
    *("lesion", "slide", "wsi", "scene", "video", "group"),
)
GROUP_ENDINGS = ("id", "uid", "no", "nr", "number", "code", "", "name")
GROUP_HEADERS = [word + ending for word in GROUP_WORDS for ending in GROUP_ENDINGS]
# Without a column of labels beside it, one with such a header may well be the labels.
LABELS_OR_GROUPS = ("subject", "speaker", "case", "lesion", "scene", "group")
BOX_HEADERS = (
    ("left", "top", "right", "bottom"),
    ("xmin", "ymin", "xmax", "ymax"),
    ("x1", "y1", "x2", "y2"),
    ("x0", "y0", "x1", "y1"),
    ("x", "y", "width", "height"),
    ("x", "y", "w", "h"),
    ("left", "top", "width", "height"),
)
MAX_SPLITS = 6  # Among more values than this, train and test are just two words.
INDICATORS = {"": False, "0": False, "false": False, "1": True, "true": True}


@dataclass
class Columns:
    """Each method returns a value for every row, or None if no column holds such values."""

    header: list[str]
    free: set[int]  # These columns have no known meaning yet.
    values: Callable[[int], list[str]]
    config: DataConfig
    path: PurePath
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._stated_labels = self._stated("label_column") if self.config.label_column else None
        if self._stated_labels is not None and self._stated_labels not in self.free:
            raise SettingsError(
                f"data.label_column={self.config.label_column} cannot give the labels of "
                f"{self.path}: that column is missing, or holds the images. Name another column."
            )
        self.free.discard(self._stated_labels)

    def splits(self) -> list[str] | None:
        column = self._split_column()
        if column is None and self.config.split_column is None:
            if flagged := self._flagged_splits():
                return flagged
            titles = (each for each in self.header if plain(each) in SPLIT_HEADERS)
            if title := next(titles, None) or next(filter(split_named, self.header), None):
                self.notes.append(f"the column {shortened(title)} names no split")
        cells = self._take(column, "splits", "split_column")
        return cells and list(map(label_of, cells))

    def groups(self) -> list[str] | None:
        """Call it before `labels`, so that a patient's id is never taken for a class."""
        if self.config.group_column is not None:
            column = self._stated("group_column")
        else:
            unclear = () if self._has_other_labels() else LABELS_OR_GROUPS
            column = self._headed(
                title for title in GROUP_HEADERS if title.removesuffix("name") not in unclear
            )
        cells = self._take(column, "groups", "group_column")
        return cells and list(map(label_of, cells))

    def places(self) -> list[list[float]] | None:
        """Each row's left, top, right, bottom and frame. NaN is an empty cell, and -inf a word."""
        found = {titles: [self._headed([each]) for each in titles] for titles in BOX_HEADERS}
        titles = next((titles for titles in found if None not in found[titles]), None)
        columns = [*(found[titles] if titles else [None] * 4), self._headed(["frame", "slice"])]
        if columns == [None] * 5:
            return None
        self.free -= set(columns)
        cells = [[""] * len(self.values(0)) if n is None else self.values(n) for n in columns]
        places = np.array([list(map(_as_number, own)) for own in cells]).T
        if titles and titles[2].startswith("w"):
            places[:, 2:4] += places[:, :2]
        return list(places.tolist())

    def labels(self, guesses: bool = True) -> list[str] | None:
        """Unless it `guesses`, their column must be named, or have a header that says so."""
        if self.config.label_column is not None:
            column = self._stated_labels
        elif (column := self._headed(LABEL_HEADERS)) is None and guesses:
            if indicators := self._indicators():
                return indicators
            column = self._only_candidate()
        if column is None:
            return None
        cells = self.values(column)
        label_type = self.config.label_type
        if label_type == "auto" and self._title(column) == "tags":
            label_type = "tags"
        if label_type == "tags" or any(re.fullmatch(r"\d+(,\d+){2,}", each) for each in set(cells)):
            cells = [re.sub(r"(?<=\d),(?=\d)", ", ", each) for each in cells]  # 3,0 is no number.
        if (labels := _with_tags_split(list(map(label_of, cells)), label_type)) is None:
            name = column_name(self.header, column)
            self.notes.append(f"passed over {name}, which has no labels")
        elif any(labels):
            self._take(column, "labels", "label_column")
        return labels

    def _take(self, column: int | None, meaning: str, key: str) -> list[str] | None:
        if column is None:
            return None
        self.free.discard(column)
        if any(cells := self.values(column)):
            name = column_name(self.header, column)
            self.notes.append(f"{name} gives the {meaning} (data.{key})")
        return cells

    def _title(self, column: int) -> str:
        return plain(cell_at(self.header, column))

    def _stated(self, key: str) -> int | None:
        return stated_column(key, self.config, self.header, self.path)

    def _headed(self, titles: Iterable[str]) -> int | None:
        headed = (column_headed(self.header, [title]) for title in titles)
        return next((column for column in headed if column in self.free), None)

    def _split_column(self) -> int | None:
        if self.config.split_column is not None:
            column = self._stated("split_column")
            if column is not None and not any(map(split_named, set(self.values(column)))):
                raise SettingsError(
                    f"data.split_column={self.config.split_column} names no split in {self.path}. "
                    "Mark its rows train, val or test."
                )
            return column
        if (headed := self._headed(SPLIT_HEADERS)) is not None:
            named = list(map(split_named, self._distinct(headed)))
            # Under another header, coco_val2017 may only say where an image is from.
            if any(named) and (all(named) or self._title(headed) == "split"):
                return headed
        for column in sorted(self.free - {self._headed(LABEL_HEADERS)}):
            found = {value.lower() for value in self._distinct(column)}
            splits = {SPLIT_WORDS[value] for value in found & SPLIT_WORDS.keys()}
            has_two = len(splits) > 1 and len(found) <= MAX_SPLITS
            if has_two or (found and found <= SPLIT_WORDS.keys()):
                return column
        return None

    def _flagged_splits(self) -> list[str] | None:
        """From columns of true and false, such as fastai's is_valid."""
        asking = [n for n in sorted(self.free) if words(cell_at(self.header, n))[:1] == ["is"]]
        splits = None
        for column in asking:
            split = split_named(self.header[column])
            is_set = self._flags(column)
            # Beside is_car and is_bus, is_train names a class.
            if split and is_set and (split != "train" or len(asking) == 1):
                self._take(column, "splits", "split_column")
                others = splits or ["test" if split == "train" else "train"] * len(is_set)
                splits = [split if own else n for own, n in zip(is_set, others, strict=True)]
        return splits

    def _distinct(self, column: int) -> set[str]:
        return set(map(label_of, set(self.values(column)))) - {""}

    def _flags(self, column: int) -> list[bool] | None:
        cells = self.values(column)
        is_set = {cell: INDICATORS.get(label_of(cell).lower()) for cell in set(cells)}
        return None if None in is_set.values() else [bool(is_set[cell]) for cell in cells]

    def _has_other_labels(self) -> bool:
        if self.config.label_column is not None or self._headed(LABEL_HEADERS) is not None:
            return True
        return any(self._title(n) not in GROUP_HEADERS for n in self._repeating())

    def _filled(self) -> dict[int, list[str]]:
        others = [n for n in sorted(self.free) if self._title(n) not in SPLIT_HEADERS]
        return {n: cells for n in others if (cells := list(filter(None, self.values(n))))}

    def _repeating(self) -> list[int]:
        """The columns that may hold classes. Values that never repeat are ids."""
        return [n for n, cells in self._filled().items() if len(set(cells)) < len(cells)]

    def _only_candidate(self) -> int | None:
        filled = self._filled()
        measured = [n for n in filled if _are_fractions(filled[n])]
        repeating = [n for n in self._repeating() if n not in measured]
        varying = [n for n in repeating if len(set(self.values(n))) > 1]
        candidates = varying or measured or repeating
        if filled and len(candidates) != 1:
            self.notes.append("the column of labels is unclear: name it with data.label_column")
        return candidates[0] if len(candidates) == 1 else None

    def _indicators(self) -> list[str] | None:
        """The labels of a table with a column of ones and zeros for each class."""
        headed = [n for n in self._filled() if cell_at(self.header, n)]
        found = {column: flags for column in headed if (flags := self._flags(column))}
        if len(found) < 2 or not found.keys() >= set(self._repeating()):
            return None
        names = [self.header[column] for column in found]
        self.notes.append(f"the columns {shortened(', '.join(names), 60)} give the labels")
        is_set = np.array(list(found.values())).T
        is_filled = list(map(any, zip(*map(self.values, found), strict=True)))
        # A row of zeros says that the image has none of these, so they are no classes.
        labels = labels_of_indicators(names, is_set, are_tags=not is_set[is_filled].any(1).all())
        return [own if filled else "" for own, filled in zip(labels, is_filled, strict=True)]


def _as_number(cell: str) -> float:
    return float(cell.replace(",", ".")) if NUMBER.fullmatch(cell) else -np.inf if cell else np.nan


def _are_fractions(cells: list[str]) -> bool:
    labels = set(map(label_of, set(cells))) - {""}
    return all(map(NUMBER.fullmatch, labels)) and any(re.search("[.,]", each) for each in labels)


def _with_tags_split(cells: list[str], label_type: str) -> list[str] | None:
    """Write several labels in one cell as tags. Return None for boxes and the like."""
    distinct = set(cells) - {""}
    if label_type in ("classes", "numbers") or _are_fractions(cells):
        return cells
    if all(re.fullmatch(r"\[.*]|\{.*", cell) for cell in distinct):  # These are lists.
        if any(re.search(r".[\[{]|^\{|\d\.\d", cell) for cell in distinct):
            return None
        parts = {cell: re.findall(r"[^,'\"\s][^,'\"]*", cell[1:-1]) for cell in distinct}
    else:
        separator = next((each for each in "|;," if any(each in cell for cell in distinct)), " ")
        parts = {cell: [part.strip() for part in cell.split(separator)] for cell in distinct}
        compound = [cell for cell in distinct if len(parts[cell]) > 1]
        of_labels = [
            cell for cell in compound if all(n in distinct or n.isdecimal() for n in parts[cell])
        ]
        # A single snow leopard among other names of two words is a class of its own.
        if label_type == "auto" and separator != ";" and 2 * len(of_labels) <= len(compound):
            return cells
    return [cell and as_tags(list(filter(None, parts[cell]))) for cell in cells]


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
