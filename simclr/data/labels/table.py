"""A table of images as people save one: its encoding, its delimiter, its header and its rows."""

import csv
import io
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePath
from typing import Any, NamedTuple

import chardet

from simclr.config.schema import DataConfig
from simclr.data.labels import columns
from simclr.data.labels.classes import NUMBER, as_tags, tags_of
from simclr.data.labels.columns import Columns, cell_at, column_headed, column_name, plain
from simclr.data.labels.layout import SPLIT_WORDS, names_a_mask, split_named
from simclr.data.labels.names import canonical, is_image
from simclr.data.sources.base import Listing, Mark
from simclr.distributed.launch.watchdog import heartbeat
from simclr.errors import SettingsError, UnclearLabels

# Two pseudo-delimiters stand for one path on each line, and for a path, a space and a label.
WHOLE_LINE, AFTER_PATH = "\n", "\r"
DELIMITERS = ("\t", ",", ";", "|", WHOLE_LINE, AFTER_PATH, " ")
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
SAMPLE_ROWS = 200
MAX_LINE_BYTES = 1_000_000
END = "the end.png"  # A quotation mark that is never closed takes this last line into its cell.
SLIPS = 0.05  # If fewer of the images are listed with several labels, those may be mistakes.

Row = tuple[int, list[str]]  # These are its line number and its cells.


class Finder(NamedTuple):
    """A way from a table's cells to images."""

    name: Callable[[str], str | None]  # It gives None for a cell that names no image.
    exists: Callable[[str], bool] = bool  # By default, every image that has a name exists.


class Table:
    def __init__(
        self, content: bytes, path: PurePath, config: DataConfig, guesses_labels: bool = True
    ) -> None:
        self.guesses_labels = guesses_labels
        self.path = path
        self.config = config
        self.text = _decode(content, path)
        # A cell may hold a whole mask in run-length code.
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
        self.delimiters: Sequence[str] = DELIMITERS
        if path.suffix.lower() == ".jsonl":
            self.text = _as_csv(self.text, path)
            self.delimiters = ","

    def sample(self, delimiter: str) -> list[Row]:
        rows: list[Row] = []
        # If this delimiter is chosen, reading the whole file reports the error.
        with suppress(SettingsError):
            rows += itertools.islice(self._rows(delimiter), SAMPLE_ROWS)
        return rows

    def read(self, finder: Finder) -> Listing | None:
        """The images in canonical order, or None if no column names any that exist."""
        # Names may hold commas, so the delimiter is the one that gives the most existing files.
        found = {each: _images_by_column(self.sample(each), finder) for each in self.delimiters}
        delimiter = max(found, key=lambda each: max(map(len, found[each].values()), default=0))
        if not found[delimiter]:
            list(itertools.islice(self._rows(","), SAMPLE_ROWS))  # A stray quote may be the cause.
            return None
        if delimiter == AFTER_PATH and found[" "] and self._has_a_column_for_each_word(finder):
            delimiter = " "
        number, header = self._header(self.sample(delimiter), found[delimiter], finder)
        # Labels such as 0 and 1 may happen to be the ids of files.
        labels = column_headed(header, columns.LABEL_HEADERS)
        if labels is not None and self.config.path_column is None:
            found[delimiter].pop(labels, None)
        if not found[delimiter]:
            return None
        column = self._path_column(header, found[delimiter])
        rows: dict[str, list[Row]] = defaultdict(list)
        others = []
        are_paths = any(is_image(cell_at(cells, column)) for _, cells in self.sample(delimiter))
        for row in self._rows(delimiter):
            heartbeat()
            cell = cell_at(row[1], column)
            if name := finder.name(cell):
                rows[name].append(row)
            elif are_paths and not is_image(cell) and any(map(is_image, row[1])):
                raise SettingsError(
                    f"Line {row[0]} of {self.path} has its path in another column. Move it."
                )
            elif number < row[0]:
                others.append(row[0])
        if delimiter in (AFTER_PATH, " ") and len(header) < 3 and '"' not in self.text:
            _regroup_words([cells for own in rows.values() for _, cells in own], column + 1)
        listing = self._listing(rows, header, column)
        if len(found[delimiter]) > 1:
            title = column_name(header, column)
            listing.notes.append(f"{title} gives the images (data.path_column)")
        if others:
            listing.notes.append(
                f"passed over {len(others):,} lines with no image, from line {others[0]}"
            )
        return listing

    def _rows(self, delimiter: str) -> Iterator[Row]:
        """Yield each row with its line number, skipping blank rows and comments."""
        parse = self._plain_rows if delimiter in (WHOLE_LINE, AFTER_PATH) else self._csv_rows
        for number, cells in parse(delimiter):
            is_comment = any(cells) and cells[0].startswith("# ")
            if any(cells) and not is_comment and (delimiter, cells[0]) != (" ", "#"):
                yield number, cells

    def _plain_rows(self, delimiter: str) -> Iterator[Row]:
        for number, line in enumerate(io.StringIO(self.text), 1):
            cells = _after_path(line) if delimiter == AFTER_PATH else [line]
            yield number, [_unquote(cell.strip()) for cell in cells]

    def _csv_rows(self, delimiter: str) -> Iterator[Row]:
        lines = itertools.chain(io.StringIO(self.text), ["\n", END])
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        number = 1
        try:
            for cells in reader:
                later_lines = (cell.partition("\n")[2] for cell in cells if "\n" in cell)
                if any(any(map(is_image, re.split(r"[\n\t,;|]", each))) for each in later_lines):
                    raise csv.Error("a quotation mark is not closed")
                if cells != END.split(delimiter):
                    yield number, [cell.strip() for cell in cells]
                number = reader.line_num + 1
        except csv.Error as error:
            raise UnclearLabels(f"In line {number} of {self.path}, {error}. Mend it.") from None

    def _has_a_column_for_each_word(self, finder: Finder) -> bool:
        rows = self.sample(" ")
        number, header = self._header(rows, _images_by_column(rows, finder), finder)
        return len(header) > 2 and all(len(cells) == len(header) for n, cells in rows if n > number)

    def _header(self, rows: list[Row], candidates: Collection[int], finder: Finder) -> Row:
        """Of the rows above the first image, the one with the most known headers."""
        config = self.config
        stated = (config.path_column, config.label_column, config.split_column, config.group_column)
        known = {*columns.PATH_HEADERS, *columns.LABEL_HEADERS, *columns.SPLIT_HEADERS}
        known |= {*columns.GROUP_HEADERS}
        known |= {plain(each) for each in stated if isinstance(each, str)}

        def is_above(row: Row) -> bool:
            return not any(finder.name(cell_at(row[1], column)) for column in candidates)

        def merit(row: Row) -> tuple[int, int]:
            return len(known.intersection(map(plain, row[1]))), row[0]

        above = list(itertools.takewhile(is_above, rows))
        number, header = max(above, key=merit, default=(0, []))
        if not merit((number, header))[0]:
            return 0, []
        # R names its rows in a first column, for which it writes no header.
        below = [cells for _, cells in rows[len(above) :]]
        width = max(column for column, title in enumerate(header) if title) + 1
        has_one_more = all(len(cells) == width + 1 for cells in below)
        is_short = has_one_more and any(cells[-1] for cells in below)
        named = column_headed(header, columns.PATH_HEADERS)
        fits = named is not None and named in candidates and named + 1 not in candidates
        names_rows = len({cells[0] for cells in below}) == len(below)
        return number, ["", *header] if is_short and names_rows and not fits else header

    def _path_column(self, header: list[str], found: dict[int, set[str]]) -> int:
        if self.config.path_column is not None:
            column = columns.stated_column("path_column", self.config, header, self.path)
            if column is None or column not in found:
                raise SettingsError(
                    f"data.path_column={self.config.path_column} names no image in {self.path}. "
                    f"Try {column_name(header, min(found))}."
                )
            return column
        headed = [each for each in columns.PATH_HEADERS if column_headed(header, [each]) in found]

        def merit(column: int) -> tuple[bool, bool, bool, int]:
            is_mask = names_a_mask(cell_at(header, column)) or all(map(names_a_mask, found[column]))
            # pandas numbers its rows in such a column, and those numbers may be ids too.
            is_index = plain(cell_at(header, column)) in ("", "unnamed0", "index")
            has_best_header = column == column_headed(header, headed)
            return not is_mask, has_best_header, not is_index, len(found[column])

        return max(sorted(found), key=merit)

    def _listing(self, rows: dict[str, list[Row]], header: list[str], path_column: int) -> Listing:
        names = sorted(rows, key=canonical)
        every_row = [cells for name in names for _, cells in rows[name]]
        free = set(range(max(map(len, every_row)))) - {path_column}

        def values(column: int) -> list[str]:
            return [cell_at(cells, column) for cells in every_row]

        def by_image(cells: list[Any] | None) -> list[list[Any]]:
            remaining = iter(cells or [])
            return [[next(remaining) for _ in rows[name]] for name in names] if cells else []

        found = Columns(header, free, values, self.config, self.path)
        places = found.places()
        said_splits, said_groups = found.splits(), found.groups()
        said_labels = found.labels(self.guesses_labels)
        # An image that is listed for training and for testing is held out.
        order = ("test", "val", "train", "").index
        splits = [min(own, key=lambda n: order(split_named(n))) for own in by_image(said_splits)]
        groups = list(map(max, by_image(said_groups)))
        of_images = [set(own) - {""} for own in by_image(said_labels)]
        marks = {}
        if places:  # Each part of a file may have a label of its own.
            lines = [line for name in names for line, _ in rows[name]]
            said = (own or [""] * len(lines) for own in (said_labels, said_splits, said_groups))
            marks = dict(zip(names, by_image(list(map(Mark, lines, places, *said))), strict=True))
        else:
            lined = [rows[names[row]] for row, own in enumerate(of_images) if len(own) > 1]
            several = [(own[0][0], own[-1][0]) for own in lined]
            refuse_slips(several, len(names), self.config, self.path)
        labels = [
            as_tags(tags_of("|".join(own))) if len(own) > 1 else "".join(own) for own in of_images
        ]
        if not marks and (repeated := len(every_row) - len(names)):
            found.notes.append(f"{repeated:,} rows repeat a path")
        listing = Listing(names, labels or None, splits or None, found.notes, groups=groups or None)
        return replace(listing, marks=marks)


def refuse_slips(
    several: list[tuple[int, int]], images: int, config: DataConfig, table: object
) -> None:
    """`several` has two lines for each image that is listed with different labels."""
    are_slips = config.label_type == "auto" and len(several) < SLIPS * images
    if several and (are_slips or config.label_type in ("classes", "numbers")):
        raise UnclearLabels(
            f"Lines {several[0][0]} and {several[0][1]} of {table} give one image different "
            "labels. Mend them, or add data.label_type=tags if it may have several."
        )


def _regroup_words(rows: list[list[str]], start: int) -> None:
    """Where spaces separate the columns, a label from `start` on may still have several words.

    A first or last word is a column of its own if it is a split or a number in every row.
    """
    phrases = [" ".join(cells[start:]).split() for cells in rows]
    # In rows of unequal length, whole numbers are an image's several labels.
    are_equally_long = len(set(map(len, filter(None, phrases)))) == 1

    def is_a_column(end: int) -> bool:
        words = {phrase[end].lower() for phrase in phrases if phrase}
        are_numbers = all(map(NUMBER.fullmatch, words))
        is_number = are_numbers and (are_equally_long or any("." in word for word in words))
        return any(phrase[1:] for phrase in phrases) and (words <= SPLIT_WORDS.keys() or is_number)

    ends: dict[int, list[list[str]]] = {0: [], -1: []}
    for end, peeled in ends.items():
        while is_a_column(end):
            peeled.append([phrase.pop(end) if phrase else "" for phrase in phrases])
    regrouped = zip(*ends[0], map(" ".join, phrases), *reversed(ends[-1]), strict=True)
    for cells, own in zip(rows, regrouped, strict=True):
        cells[start:] = own


def _images_by_column(rows: list[Row], finder: Finder) -> dict[int, set[str]]:
    found = defaultdict(set)
    for _, cells in rows:
        for column, cell in enumerate(cells):
            if (name := finder.name(cell)) and finder.exists(name):
                found[column].add(name)
    return found


def _unquote(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if re.fullmatch('".*"', cell) else cell


def _after_path(line: str) -> list[str]:
    """Split a line after the image's extension, since the path and the label may hold spaces."""
    ends = (word.end() for word in re.finditer(r"\S+", line) if is_image(word[0].rstrip('"')))
    end = next(ends, None)
    return line.rsplit(None, 1) if end is None else [line[:end], line[end:]]


def _as_csv(text: str, path: PurePath) -> str:
    """JSON Lines, with a column for each key."""
    records = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            records += [dict(json.loads(line).items())] if line.strip() else []
        except (ValueError, AttributeError, RecursionError):
            raise UnclearLabels(f"Line {number} of {path} is not a JSON object. Mend it.") from None
    table = io.StringIO()
    writer = csv.DictWriter(table, list({key: 0 for record in records for key in record}))
    writer.writeheader()
    for record in records:
        for key, value in record.items():
            if isinstance(value, dict) and "path" in value:  # Hugging Face writes an image so.
                value = value["path"]
            # Captions and boxes may be long and have several lines, and only their kind matters.
            record[key] = "" if value is None else str(value)[:4096].replace("\n", " ")
        writer.writerow(record)
    return table.getvalue()


def _decode(content: bytes, path: PurePath) -> str:
    for number, line in enumerate(content.splitlines(), 1):
        if len(line) > MAX_LINE_BYTES:
            raise SettingsError(
                f"Line {number} of {path} has {len(line):,} bytes, and the limit is "
                f"{MAX_LINE_BYTES:,}. Give each image a line of its own."
            )
    found = chardet.detect(content, max_bytes=max(1, len(content)), include_encodings=ENCODINGS)
    try:
        text = content.decode(found["encoding"] or "utf-8")
    except UnicodeDecodeError:
        raise SettingsError(f"{path} is not text in a known encoding. Save it as UTF-8.") from None
    return re.sub("\r+\n|\r", "\n", text).strip("\0\x1a").replace("\ufeff", "")
