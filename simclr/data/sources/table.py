"""A list of images with optional labels and splits, whose rows hold paths or bare ids."""

import os
import re
import unicodedata
from collections import defaultdict
from pathlib import Path

from simclr.config.schema import DataConfig
from simclr.data.labels.layout import split_named, split_of_path
from simclr.data.labels.names import is_clutter, is_image
from simclr.data.labels.table import SAMPLE_ROWS, Finder, Table
from simclr.data.sources.base import Listing
from simclr.data.sources.folder import FolderSource, images_below, is_unnamed_dicom
from simclr.errors import SettingsError, shortened


class TableSource(FolderSource):
    """Once it has been scanned, a table is a list of files, as a folder is."""

    extensions = (".txt", ".csv", ".tsv", ".jsonl")

    @classmethod
    def recognises(cls, root: Path) -> bool:
        return root.suffix.lower() in cls.extensions

    @classmethod
    def scan(cls, root: Path, config: DataConfig) -> Listing:
        table = Table(root.read_bytes(), root, config)
        listing = table.read(_by_path(root.parent)) or _read_by_id(table, root)
        if listing is None:
            raise _no_images(table, root)
        return listing


def _by_path(folder: Path) -> Finder:
    def name(cell: str) -> str | None:
        if is_clutter(cell.replace("\\", "/").rpartition("/")[2]):
            return None
        is_path = is_image(cell) or ("/" in cell and is_unnamed_dicom(os.path.join(folder, cell)))
        return _spelling(cell, folder) if is_path else None

    return Finder(name, lambda name: os.path.lexists(folder / name))


def _read_by_id(table: Table, place: Path) -> Listing | None:
    """An id is the end of a file's path, with or without the extension, as in Kaggle's tables."""
    files = defaultdict(list)
    folders = set()
    for path in images_below(place.parent):
        parts = unicodedata.normalize("NFC", path).split("/")
        folders.add(tuple(parts[:-1]))
        ends = {"/".join(parts[start:]) for start in range(len(parts))}
        ends |= {end.removesuffix(".gz").rpartition(".")[0] for end in ends if is_image(end)}
        for end in ends | {_as_number(end) for end in ends}:
            files[end].append(path)
    own_split = split_named(place.stem) or "train"
    ambiguous = {}
    foreign: dict[str, set[str]] = defaultdict(set)  # These are another machine's paths, by file.

    def name(cell: str) -> str | None:
        key = unicodedata.normalize("NFC", cell).replace("\\", "/").removeprefix("./")
        found = files.get(key) or files.get(_as_number(key), [])
        end = key
        while not found and is_image(key) and "/" in end:  # A path loses its folders one by one.
            lost, _, end = end.partition("/")
            found = files.get(end, [])
            # A bare name such as 1.jpg recurs in other folders and splits, so it may mislead.
            if found and "/" not in end:
                fits = split_named(lost) in ("", split_of_path(os.path.dirname(found[0])))
                found = found if end in found or (fits and len(folders) == 1) else []
        if found and end != key:
            foreign[found[0]].add(cell)
        if len(found) > 1:  # train.csv means train/0.jpg, and not test/0.jpg.
            found = [each for each in found if split_of_path(each) == own_split] or found
        if len(found) > 1:  # That matters only in the column that turns out to hold the ids.
            both = f"{found[0]} and {found[1]}"
            ambiguous[both] = cell
            return both
        return found[0] if found else None

    listing = table.read(Finder(name))
    if listing is None:
        return None
    if both := min(ambiguous.keys() & listing.names, default=None):
        raise SettingsError(
            f"The id {shortened(ambiguous[both])} in {place} fits both {both}. "
            "Write whole paths into the list, or move it beside the images that it means."
        )
    if clash := next((name for name in listing.names if len(foreign.get(name, ())) > 1), None):
        raise SettingsError(
            f"In {place}, {shortened(' and '.join(sorted(foreign[clash])[:2]))} do not exist, and "
            f"both end like {clash}. Write this machine's paths into the list."
        )
    listing.notes.insert(0, f"matched its rows to files beside it, such as {listing.names[0]}")
    return listing


def _as_number(key: str) -> str:
    """A spreadsheet turns the id 0007 into 7, and pandas may write 7.0."""
    number = re.fullmatch(r"0*(\d+)(\.0)?", key)
    return f"\0{number[1]}" if number else key


def _no_images(table: Table, path: Path) -> SettingsError:
    rows = [cells for delimiter in table.delimiters for _, cells in table.sample(delimiter)]
    if examples := [cell for cells in rows for cell in cells if is_image(cell)]:
        return SettingsError(
            f"The images in {path}, such as {shortened(min(examples, key=len))}, do not exist. "
            f"Make the paths absolute, or relative to {path.parent.absolute()}."
        )
    return SettingsError(
        f"{path} names no image in its first {SAMPLE_ROWS} rows, by its path or by the id of a "
        "file beside it. Give each a line with its path, extension included."
    )


def _spelling(cell: str, folder: Path) -> str:
    """The path as this file system spells it."""
    plain = os.path.normpath(os.path.expanduser(cell.replace("\\", "/")))
    if cell.isascii() and "\\" not in cell:
        return plain
    forms = (plain, unicodedata.normalize("NFC", plain), unicodedata.normalize("NFD", plain), cell)
    spelt = [os.fsdecode(form.encode()) for form in forms]  # Names are UTF-8 in any locale.
    return next((form for form in spelt if os.path.lexists(folder / form)), spelt[0])
