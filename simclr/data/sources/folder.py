"""Finding the files in a folder, and the splits and classes that its layout shows."""

import os
from collections import Counter, deque
from dataclasses import dataclass, field
from pathlib import Path

from simclr.config.schema import DataConfig
from simclr.data.images.decode import UnreadableImage
from simclr.data.sources.base import (
    Entry,
    Names,
    Source,
    StoredSource,
    Tick,
    canonical,
    entry_of_files,
    is_clutter,
    is_image,
    labels_of,
)
from simclr.data.sources.shards import entry_of_shards, refuse_unfinished_pack
from simclr.errors import SettingsError, shortened

MAX_DEPTH = 100  # of folders within folders


@dataclass
class Files:
    """Paths relative to the folder, in `canonical` order."""

    images: list[str] = field(default_factory=list)
    shards: list[str] = field(default_factory=list)
    passed_over: Counter[str] = field(default_factory=Counter)  # by extension


@dataclass
class FileSource(StoredSource):
    kind = "files"

    root: Path
    names: Names
    withdrawn: frozenset[int] = frozenset()  # These have left the data since the run began.

    @classmethod
    def recognises(cls, root: Path) -> bool:
        return root.is_dir()

    @classmethod
    def splits(cls, root: Path) -> dict[str, str]:
        refuse_unfinished_pack(root)
        return split_folders(root)

    @classmethod
    def scan(cls, root: Path, part: str, tick: Tick) -> Entry:
        return _scan_folder(root, part, tick)

    @classmethod
    def open(cls, root: Path, entry: Entry, config: DataConfig) -> Source:
        folder = root if root.is_dir() else root.parent  # A table's paths start beside it.
        withdrawn = frozenset(entry.get("withdrawn", ()))
        return cls(config, *labels_of(entry), folder, Names.of_entry(entry), withdrawn)

    def __len__(self) -> int:
        return len(self.names)

    def name(self, index: int) -> str:
        return self.names[index]

    def stored(self, index: int) -> str:
        if index in self.withdrawn:
            raise UnreadableImage("it was removed from the data after this run began")
        return os.path.join(self.root, self.names[index])


def _scan_folder(root: Path, part: str, tick: Tick) -> Entry:
    files = find_files(root / part, tick)
    prefix = f"{part}/" if part else ""
    if files.shards and not files.images:
        return entry_of_shards(root, [prefix + name for name in files.shards], tick)
    entry = entry_of_files([prefix + name for name in files.images], class_names(files.images))
    notes = []
    if entry["classes"]:
        notes.append("its folders are the classes")
    elif any("/" in name for name in files.images):
        notes.append("labels need two or more folders, with every image directly in one")
    others = files.passed_over + Counter({".tar": len(files.shards)})  # The sum drops zero counts.
    if others:
        kinds = [f"{count:,} {kind}" for kind, count in others.most_common()]
        notes.append(f"passed over {', '.join(kinds[:8])}{' and others' if kinds[8:] else ''}")
    return entry | {"notes": notes}


def split_folders(root: Path) -> dict[str, str]:
    """Find each split's subfolder. Next to folders such as `bus` and `car`, `train` is a class."""
    entries = _entries(root)
    folders = {entry.name.lower(): entry.name for entry in entries if _is_folder(entry)}
    for held_out in ("val", "valid", "validation", "test"):
        if "train" in folders and held_out in folders:
            return {"train": folders["train"], "val": folders[held_out]}
    only_train = set(folders) == {"train"} and not any(is_image(entry.name) for entry in entries)
    return {"train": folders["train"] if only_train else ""}


def left_beside(root: Path, splits: set[str]) -> list[str]:
    entries = [entry for entry in _entries(root) if entry.name not in splits]
    return [entry.name for entry in entries if _is_folder(entry) or is_image(entry.name)]


def find_files(root: Path, tick: Tick) -> Files:
    files = Files()
    real_root = root.resolve()
    # A link to an ancestor would be a loop, and would pull in unrelated folders.
    seen = set(real_root.parents)
    waiting = deque([""])
    while waiting:
        prefix = waiting.popleft()
        if prefix.count("/") > MAX_DEPTH:
            raise SettingsError(
                f"The folders in {root} are nested more than {MAX_DEPTH} deep, at "
                f"{shortened(prefix)}. Move the images up, or that folder out."
            )
        folder = (real_root / prefix).resolve()
        if folder in seen:
            continue
        seen.add(folder)
        for entry in _entries(folder):
            tick()
            if _is_folder(entry):
                # Links are visited last, so that a folder keeps its real name where it has one.
                queue = waiting.append if entry.is_symlink() else waiting.appendleft
                queue(f"{prefix}{entry.name}/")
            elif is_image(entry.name) and (entry.is_symlink() or entry.is_file()):
                files.images.append(prefix + entry.name)
            elif entry.name.lower().endswith(".tar"):
                files.shards.append(prefix + entry.name)
            else:
                extension = os.path.splitext(entry.name)[1].lower()
                files.passed_over[extension or "without extension"] += 1
    files.images.sort(key=canonical)
    files.shards.sort(key=canonical)
    return files


def class_names(paths: list[str]) -> list[str] | None:
    """Each image's class, if all of them lie exactly one folder deep."""
    if any(path.count("/") != 1 for path in paths):
        return None
    return [path.partition("/")[0] for path in paths]


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # a link may be a loop


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            visible = [entry for entry in entries if not is_clutter(entry.name)]
    except OSError as error:
        raise SettingsError(
            f"Cannot list the folder {folder}: {error.strerror}. Mend that, or move it out."
        ) from None
    return sorted(visible, key=lambda entry: canonical(entry.name))
