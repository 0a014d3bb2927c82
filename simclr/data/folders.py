"""Finding the images in a folder, and the splits and classes that its layout shows."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from simclr.errors import SettingsError

EXTENSIONS = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff")


def split_folders(root: Path) -> dict[str, str]:
    """The subfolder of each split. Beside buses and cars, `train` is only a class."""
    entries = {entry.name: entry.is_dir() for entry in _entries(root)}
    folders = {name for name, is_folder in entries.items() if is_folder}
    for held_out in ("val", "test"):
        if {"train", held_out} <= folders:
            return {"train": "train", "val": held_out}
    only_train = folders == {"train"} and not any(map(_is_image, entries))
    return {"train": "train" if only_train else ""}


def find_images(root: Path, tick: Callable[[], None]) -> list[bytes]:
    """Paths relative to root, in an order that is the same on every machine."""
    return sorted(map(os.fsencode, _walk(root, "", set(), tick)))


def class_names(paths: list[bytes]) -> list[str] | None:
    """Each image's class, if all of them lie exactly one folder deep."""
    if any(path.count(b"/") != 1 for path in paths):
        return None
    return [os.fsdecode(path.partition(b"/")[0]) for path in paths]


def _walk(root: Path, prefix: str, seen: set[Path], tick: Callable[[], None]) -> Iterator[str]:
    folder = (root / prefix).resolve()
    if folder in seen:  # a symlink that leads back
        return
    seen.add(folder)
    for entry in _entries(folder):
        tick()
        if entry.is_dir():
            yield from _walk(root, f"{prefix}{entry.name}/", seen, tick)
        elif _is_image(entry.name):
            yield prefix + entry.name


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            visible = [entry for entry in entries if not entry.name.startswith(".")]
    except OSError as error:
        raise SettingsError(f"Cannot list the folder {folder}: {error.strerror}.") from None
    return sorted(visible, key=lambda entry: entry.name)


def _is_image(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)
