"""A table of images as people save one: its encoding, its delimiter, its header and its rows."""

import csv
import io
import itertools
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import PurePath
from typing import NamedTuple

import chardet

from simclr.config.schema import DataConfig
from simclr.data.labels import columns
from simclr.data.labels.columns import cell_at, column_headed, column_name, plain
from simclr.data.labels.layout import SPLIT_WORDS, names_a_mask, split_named
from simclr.data.labels.names import canonical, is_image, label_of
from simclr.data.sources.base import Listing
from simclr.distributed.launch.watchdog import heartbeat
from simclr.errors import SettingsError, shortened

# Two pseudo-delimiters stand for one path on each line, and for a path, a space and a label.
WHOLE_LINE, AFTER_PATH = "\n", "\r"
DELIMITERS = ("\t", ",", ";", "|", WHOLE_LINE, AFTER_PATH, " ")
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
SAMPLE_ROWS = 200
MAX_LINE_BYTES = 1_000_000

Row = tuple[int, list[str]]  # These are its line number and its cells.


class Finder(NamedTuple):
    """A way from a table's cells to images."""

    name: Callable[[str], str | None]  # It gives None for a cell that names no image.
    exists: Callable[[str], bool]


class Table:
    def __init__(
        self, content: bytes, path: PurePath, config: DataConfig, guesses_labels: bool = True
    ) -> None:
        self.guesses_labels = guesses_labels  # Otherwise their column must be headed or named.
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
        listing = self._listing(rows, header, column)
        if len(found[delimiter]) > 1:
            listing.notes.append(
                f"{column_name(header, column)} gives the images (data.path_column)"
            )
        if others:
            listing.notes.append(
                f"passed over {len(others):,} lines with no image, from line {others[0]}"
            )
        return listing

    def _rows(self, delimiter: str) -> Iterator[Row]:
        """Yield each row with its line number, skipping blank rows and comments."""
        lines = io.StringIO(self.text)
        is_csv = delimiter not in (WHOLE_LINE, AFTER_PATH)
        if is_csv:
            reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
            numbered = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
        else:
            split = (_after_path(line) if delimiter == AFTER_PATH else [line] for line in lines)
            numbered = (
                (n, [_unquote(cell.strip()) for cell in cells]) for n, cells in enumerate(split, 1)
            )
        try:
            for number, cells in numbered:
                if is_csv and any(
                    "\n" in cell and any(map(is_image, re.split(r"[\n\t,;|]", cell)))
                    for cell in cells
                ):
                    raise csv.Error(f"a quotation mark before line {number} is not closed")
                is_comment = any(cells) and cells[0].startswith("# ")
                if any(cells) and not is_comment and (delimiter, cells[0]) != (" ", "#"):
                    yield number, cells
        except csv.Error as error:
            raise SettingsError(f"Cannot read {self.path}: {error}. Mend that line.") from None

    def _has_a_column_for_each_word(self, finder: Finder) -> bool:
        rows = self.sample(" ")
        number, header = self._header(rows, _images_by_column(rows, finder), finder)
        if all(len(cells) == 3 and cells[2].lower() in SPLIT_WORDS for _, cells in rows):
            return True
        return len(header) > 2 and all(len(cells) == len(header) for n, cells in rows if n > number)

    def _header(self, rows: list[Row], candidates: Collection[int], finder: Finder) -> Row:
        """Of the rows above the first image, the one with the most known headers."""
        config = self.config
        stated = (config.path_column, config.label_column, config.split_column)
        known = {*columns.PATH_HEADERS, *columns.LABEL_HEADERS, *columns.SPLIT_HEADERS}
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
            return (
                not is_mask,
                column == column_headed(header, headed),
                not is_index,
                len(found[column]),
            )

        return max(sorted(found), key=merit)

    def _listing(self, rows: dict[str, list[Row]], header: list[str], path_column: int) -> Listing:
        names = sorted(rows, key=canonical)
        every_row = [cells for name in names for _, cells in rows[name]]
        candidates = set(range(max(map(len, every_row)))) - {path_column}

        def values(column: int) -> list[str]:
            return [cell_at(cells, column) for cells in every_row]

        split_column, notes = columns.find_splits(
            header, candidates, values, self.config, self.path
        )
        splits = None
        if split_column is not None:
            candidates.discard(split_column)
            # An image that is listed for training and for testing is held out.
            order = ("test", "val", "train", "").index
            splits = [
                min(
                    (split_named(cell_at(cells, split_column)) for _, cells in rows[name]),
                    key=order,
                )
                for name in names
            ]
        if not (self.guesses_labels or self.config.label_column):
            candidates &= {column_headed(header, columns.LABEL_HEADERS)}
        label_column, note = columns.find_labels(header, candidates, values, self.config, self.path)
        labels = None
        if label_column is not None:
            found = [
                {label_of(cell_at(row[1], label_column)) for row in rows[name]} for name in names
            ]
            labels = [max(each) for each in found]
            torn = [name for name, own in zip(names, found, strict=True) if len(own - {""}) > 1]
            if torn:
                lines = ", ".join(str(number) for number, _ in rows[torn[0]][:3])
                note = [f"passed over the labels, since lines {lines} give one image several"]
                labels = None
        notes = note + _alike(labels or []) + notes
        if repeated := len(every_row) - len(names):
            notes.append(f"passed over {repeated:,} repeated paths")
        return Listing(names, labels, splits, notes)


def _alike(labels: list[str]) -> list[str]:
    """Cat may be a slip for cat, but A and a may be two letters."""
    spellings = defaultdict(list)
    for label in sorted(set(labels)):
        spellings[unicodedata.normalize("NFKC", label).casefold().rstrip(".")].append(label)
    for found in spellings.values():
        if len({unicodedata.normalize("NFC", each) for each in found}) > 1:
            return [
                f"{shortened(' and '.join(found))} are different classes: spell them alike if not"
            ]
    return []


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
            raise SettingsError(f"Line {number} of {path} is no JSON object. Mend it.") from None
    table = io.StringIO()
    writer = csv.DictWriter(table, list({key: 0 for record in records for key in record}))
    writer.writeheader()
    for record in records:
        # Hugging Face writes an image as {"path": ...}.
        record |= {
            key: each["path"]
            for key, each in record.items()
            if isinstance(each, dict) and "path" in each
        }
        # Captions and boxes may be long and have several lines, and only their kind matters.
        writer.writerow(
            {
                key: "" if value is None else str(value)[:4096].replace("\n", " ")
                for key, value in record.items()
            }
        )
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
