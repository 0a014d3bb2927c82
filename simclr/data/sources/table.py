"""A list of image paths with optional labels, as people and spreadsheets save one."""

import codecs
import csv
import io
import itertools
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from simclr.data.sources.base import (
    Entry,
    Tick,
    canonical,
    entry_of_files,
    is_clutter,
    is_image,
)
from simclr.data.sources.folder import FileSource
from simclr.errors import SettingsError, shortened

EXTENSIONS = (".txt", ".csv", ".tsv")
LABEL_HEADERS = ("label", "labels", "class", "classname", "category", "target")  # best first
# Two pseudo-delimiters stand for one path on each line, and for a path, a space and a label.
WHOLE_LINE, SPACE = "\n", " "
DELIMITERS = ("\t", ",", ";", "|", WHOLE_LINE, SPACE)
SAMPLE_ROWS = 200
MAX_LINE_BYTES = 1_000_000

Row = tuple[int, list[str]]  # with its line number


class TableSource(FileSource):
    """Once it has been scanned, a table is a list of files, as a folder is."""

    @classmethod
    def recognises(cls, root: Path) -> bool:
        return root.suffix.lower() in EXTENSIONS

    @classmethod
    def splits(cls, root: Path) -> dict[str, str]:
        return {"train": ""}

    @classmethod
    def scan(cls, root: Path, part: str, tick: Tick) -> Entry:
        paths, labels, notes = read_list(root, tick)
        return entry_of_files(paths, labels) | {"notes": notes}


def read_list(path: Path, tick: Tick) -> tuple[list[str], list[str] | None, list[str]]:
    """Paths in canonical order, their labels ("" for none), and notes for the user."""
    text = _decode(path)
    delimiter, column = _find_paths(text, path)
    header: list[str] = []
    rows: dict[str, Row] = {}
    others: list[int] = []
    repeated: list[tuple[str, Row]] = []
    for number, cells in _rows(text, delimiter, path):
        tick()
        cell = cells[column] if column < len(cells) else ""
        if not is_image(cell) and any(map(is_image, cells)):
            raise SettingsError(f"Line {number} of {path} has its path in another column. Move it.")
        if not is_image(cell) or is_clutter(cell.replace("\\", "/").rpartition("/")[2]):
            if rows:
                others.append(number)
            elif sum(map(bool, cells)) > 1:  # A row with only one filled cell is a title.
                header = cells
        elif (name := _spelling(cell, path.parent)) in rows:
            repeated.append((name, (number, cells)))
        else:
            rows[name] = number, cells

    every_row = [*rows.values(), *(row for _, row in repeated)]
    label_column, notes = _find_labels(header, [cells for _, cells in every_row], column)
    for name, (number, cells) in repeated:
        if _cell(cells, label_column) != _cell(rows[name][1], label_column):
            raise SettingsError(
                f"Lines {rows[name][0]} and {number} of {path} give {shortened(name)} different "
                "labels. Remove one."
            )
    if others:
        notes.append(f"passed over {len(others):,} lines with no image, from line {others[0]}")
    if repeated:
        notes.append(f"passed over {len(repeated):,} repeated paths")
    names = sorted(rows, key=canonical)
    if label_column is None:
        return names, None, notes
    return names, [_cell(rows[name][1], label_column) for name in names], notes


def _decode(path: Path) -> str:
    content = path.read_bytes()
    for number, line in enumerate(content.splitlines(), 1):
        if len(line) > MAX_LINE_BYTES:
            raise SettingsError(
                f"Line {number} of {path} has {len(line):,} bytes, and the limit is "
                f"{MAX_LINE_BYTES:,}. Give each image a line of its own."
            )
    if content.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encodings = ["utf-32"]
    elif content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    # This is UTF-16 without a byte order mark.
    elif content[:200].count(0) > len(content[:200]) // 4:
        encodings = [
            "utf-16-le" if content[1:200:2].count(0) > content[:200:2].count(0) else "utf-16-be"
        ]
    else:
        encodings = ["utf-8-sig", "cp1252"]
    for encoding in encodings:
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            continue
        return re.sub("\r+\n|\r", "\n", text).strip("\0\x1a").replace("\ufeff", "")
    raise SettingsError(f"{path} is not text in a known encoding. Save it as UTF-8.")


def _rows(text: str, delimiter: str, path: Path) -> Iterator[Row]:
    """Yield each row with its line number, skipping blank rows and comments."""
    lines = io.StringIO(text)
    if delimiter in (WHOLE_LINE, SPACE):
        split = (_split_after_path(line) if delimiter == SPACE else [line] for line in lines)
        numbered = (
            (n, [_unquote(cell.strip()) for cell in cells]) for n, cells in enumerate(split, 1)
        )
    else:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        numbered = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    try:
        for number, cells in numbered:
            if delimiter not in (WHOLE_LINE, SPACE) and any(
                "\n" in cell and any(map(is_image, re.split(r"[\n\t,;|]", cell))) for cell in cells
            ):
                raise csv.Error(f"a quotation mark before line {number} is not closed")
            if any(cells) and not cells[0].startswith("# "):
                yield number, cells
    except csv.Error as error:
        raise SettingsError(f"Cannot read {path}: {error}. Mend that line.") from None


def _split_after_path(line: str) -> list[str]:
    """Split a line after the image's extension, since the path and the label may hold spaces."""
    ends = (word.end() for word in re.finditer(r"\S+", line) if is_image(word[0].rstrip('"')))
    end = next(ends, None)
    return line.rsplit(None, 1) if end is None else [line[:end], line[end:]]


def _find_paths(text: str, path: Path) -> tuple[str, int]:
    """Find the delimiter and column that give the most existing files: names may hold commas."""
    found: Counter[tuple[str, int]] = Counter()
    examples = []
    for delimiter in DELIMITERS:
        try:
            for _, cells in itertools.islice(_rows(text, delimiter, path), SAMPLE_ROWS):
                for column, cell in ((n, cell) for n, cell in enumerate(cells) if is_image(cell)):
                    examples.append(cell)
                    exists = os.path.lexists(path.parent / _spelling(cell, path.parent))
                    found[delimiter, column] += exists
        except SettingsError:
            continue  # If this delimiter is chosen, reading the whole file reports the error.
    if not examples:
        raise SettingsError(
            f"{path} names no image in its first {SAMPLE_ROWS} rows. "
            "Give each a line with its path, extension included."
        )
    if not any(found.values()):
        raise SettingsError(
            f"The images in {path}, such as {shortened(min(examples, key=len))}, do not exist. "
            f"Make the paths absolute, or relative to {path.parent.absolute()}."
        )
    return max(found, key=found.__getitem__)


def _find_labels(
    header: list[str], rows: list[list[str]], path_column: int
) -> tuple[int | None, list[str]]:
    titles = [re.sub(r"[\W_]", "", title.lower()) for title in header]
    for title in LABEL_HEADERS:
        if title in titles and (column := titles.index(title)) != path_column:
            return column, [f"the column {shortened(header[column])} gives the labels"]
    filled, candidates = [], []
    for column in set(range(max(map(len, rows), default=0))) - {path_column}:
        values = [value for cells in rows if (value := _cell(cells, column))]
        filled += values[:1]
        if len(set(values)) < len(values):  # values that never repeat are ids
            candidates.append(column)
    if len(candidates) == 1:
        return candidates[0], [f"column {candidates[0] + 1} gives the labels"]
    if filled:
        return None, ['no column is plainly the labels: head one "label" to use it']
    return None, []


def _cell(cells: list[str], column: int | None) -> str:
    return cells[column] if column is not None and column < len(cells) else ""


def _unquote(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if re.fullmatch('".*"', cell) else cell


def _spelling(cell: str, folder: Path) -> str:
    """The path as this file system spells it."""
    plain = os.path.normpath(os.path.expanduser(cell.replace("\\", "/")))
    if cell.isascii() and "\\" not in cell:
        return plain
    forms = (plain, unicodedata.normalize("NFC", plain), unicodedata.normalize("NFD", plain), cell)
    spelt = [os.fsdecode(form.encode()) for form in forms]  # as UTF-8, whatever the locale
    return next((form for form in spelt if os.path.lexists(folder / form)), spelt[0])
