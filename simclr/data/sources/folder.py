"""A folder: the images in it, or else its shards or Parquet files. Or a single image file."""

import os
from collections import deque
from contextlib import suppress
from pathlib import Path

from simclr.config.schema import DataConfig
from simclr.data.images.decode import HEAD_BYTES, is_dicom
from simclr.data.labels import layout
from simclr.data.labels.names import NIFTI, canonical, is_clutter, is_image
from simclr.data.sources import parquet, shards
from simclr.data.sources.base import Files, Listing, Source
from simclr.distributed.launch.watchdog import heartbeat
from simclr.errors import SettingsError, shortened

MAX_DEPTH = 100
# Beside Parquet files, so few pictures illustrate the data set and are not part of it.
MAX_ILLUSTRATIONS = 10
# `simclr inspect` writes these, and signs its pictures.
INSPECTION_FILES = ("pairs.png", "bands.png", "skipped.tsv", "manifest.csv")
SIGNATURE = "simclr-vit"
MAPS = ".maps"  # The folder of `simclr predict` ends so.
RUN_FOLDERS = {"checkpoints", "backbone", "start", "classifier", "tensorboard", "wandb"}


class FolderSource(Source):
    kind = "files"

    @classmethod
    def recognises(cls, root: Path) -> bool:
        return root.is_dir() or is_image(root.name) or is_unnamed_dicom(str(root))

    @classmethod
    def scan(cls, root: Path, config: DataConfig) -> Listing | Files:
        if not root.is_dir():
            return Listing([root.name])
        shards.refuse_unfinished_pack(root)
        files = _files_below(root)
        _refuse_empty_training_folder(root, files)
        if listing := _of_containers(root, files, config):
            listing.notes += files.notes()
            return listing
        _add_unnamed_dicom(root, files)
        return files

    def read(self, name: str, locator: list[int]) -> str:
        return os.path.join(self.folder, name)


def images_below(root: Path) -> list[str]:
    """All images of all splits, without masks."""
    files = _files_below(root)
    _add_unnamed_dicom(root, files)
    tree = layout.without_masks(files.images, lambda _: True)[0]
    return [folder + name for folder in sorted(tree) for name in sorted(tree[folder])]


def _refuse_empty_training_folder(root: Path, files: Files) -> None:
    """Otherwise a run would train on the held-out images beside it."""
    paths = [*files.images, *(path for paths in files.others.values() for path in paths)]
    for name, split in layout.plain_splits(os.listdir(root)).items():
        if split == "train" and not any(path.startswith(f"{name}/") for path in paths):
            raise SettingsError(f"There are no images in {root / name}. Is its disk mounted?")


def _of_containers(root: Path, files: Files, config: DataConfig) -> Listing | None:
    """The folder's shards or Parquet files, unless it has images of its own."""
    if files.others.get(".tar") and not files.images:
        names = sorted(files.others.pop(".tar"), key=canonical)
        # What `simclr pack` has written into the folder is a copy of the rest.
        records = [
            path for path in files.others[".json"] if path.endswith(f"/{shards.PACK_RECORD}")
        ]
        packs = tuple(path.removesuffix(shards.PACK_RECORD) for path in records)
        own = [name for name in names if not name.startswith(packs)] or names
        files.others[".tar"] = sorted(set(names) - set(own))
        indexes = {shards.PACK_RECORD, *records, *(f"{name}.json" for name in names)}
        files.others[".json"] = [path for path in files.others[".json"] if path not in indexes]
        return shards.list_shards(root, own)
    loose = [folder + name for folder, names in files.images.items() for name in names[:99]]
    tables = sorted(files.others.get(".parquet", []), key=canonical)
    if tables and (
        not loose or (len(loose) <= MAX_ILLUSTRATIONS and parquet.has_bytes(root / tables[0]))
    ):
        del files.others[".parquet"]
        for path in loose:
            files.others[os.path.splitext(path)[1].lower()].append(path)
        return parquet.list_parquet(root, tables, config)
    return None


def _add_unnamed_dicom(root: Path, files: Files) -> None:
    """Scanners often write no extension. Files are opened only if no other is a flat image."""
    if not all(name.lower().endswith(NIFTI) for own in files.images.values() for name in own):
        return
    for extension, paths in files.others.items():
        if extension[1:].isalpha():
            continue
        files.others[extension] = []
        for path in paths:
            heartbeat()
            if is_unnamed_dicom(os.path.join(root, path)):
                folder, slash, name = path.rpartition("/")
                files.images[folder + slash].append(name)
            else:
                files.others[extension].append(path)


def is_unnamed_dicom(path: str) -> bool:
    if os.path.isfile(path) and os.path.basename(path) != "DICOMDIR":
        with suppress(OSError), open(path, "rb") as file:
            return is_dicom(file.read(HEAD_BYTES))
    return False


def _files_below(root: Path) -> Files:
    files = Files(lambda name: (root / name).read_bytes())
    # A link to an ancestor would be a loop, and would pull in unrelated folders.
    seen = set(root.resolve().parents)
    waiting = deque([""])
    while waiting:
        prefix = waiting.popleft()
        if prefix.count("/") > MAX_DEPTH:
            raise SettingsError(
                f"The folders in {root} are nested more than {MAX_DEPTH} deep, at "
                f"{shortened(prefix)}. Move the images up, or that folder out."
            )
        folder = (root / prefix).resolve()
        if folder in seen:
            continue
        seen.add(folder)
        for entry in _entries(folder):
            heartbeat()
            if _is_folder(entry):
                # Links are visited last, so that a folder keeps its real name where it has one.
                queue = waiting.append if entry.is_symlink() else waiting.appendleft
                queue(f"{prefix}{entry.name}/")
            elif entry.is_symlink() or entry.is_file():
                files.add(prefix, entry.name)
    return files


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # A link may be a loop.


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    """What the folder holds, without clutter and without what this program has written."""
    try:
        with os.scandir(folder) as entries:
            visible = {entry.name: entry for entry in entries if not _is_passed_over(entry.name)}
    except OSError as error:
        raise SettingsError(
            f"Cannot list the folder {folder}: {error.strerror}. Mend that, or move it out."
        ) from None
    if "run.json" in visible and not any(map(is_image, visible)):
        subfolders = {name for name, entry in visible.items() if _is_folder(entry)}
        if subfolders <= RUN_FOLDERS and not any(name.endswith(".tar") for name in visible):
            return []
    if "pairs.png" in visible and (
        visible.keys() <= {*INSPECTION_FILES} or is_signed(folder / "pairs.png")
    ):
        visible = {name: entry for name, entry in visible.items() if name not in INSPECTION_FILES}
    return sorted(visible.values(), key=lambda entry: canonical(entry.name))


def _is_passed_over(name: str) -> bool:
    return is_clutter(name) or name.endswith(MAPS)


def is_signed(picture: Path) -> bool:
    with suppress(OSError), open(picture, "rb") as file:
        return SIGNATURE.encode() in file.read(HEAD_BYTES)
    return False
