"""From data.root or data.val_root to the source that reads it, and to its listing."""

import dataclasses
import functools
import os
from pathlib import Path
from typing import Any

import numpy as np

from simclr.config.compose import PYTHON
from simclr.config.schema import DataConfig
from simclr.data.images.dicom import patient_of
from simclr.data.labels.metadata import listing_of
from simclr.data.labels.names import DICOM, IMAGE_EXTENSIONS, is_image
from simclr.data.labels.table import Finder, Table
from simclr.data.sources import arrays, builtin, folder, parquet, python, shards, table, zipped
from simclr.data.sources.base import Files, Listing, Source
from simclr.distributed.launch.watchdog import heartbeat
from simclr.errors import SettingsError, nearest

# A root is listed by the first of these that recognises it.
SOURCES: tuple[type[Source], ...] = (
    builtin.NoiseSource,
    python.PythonSource,
    folder.FolderSource,
    arrays.ArraySource,
    shards.ShardSource,
    table.TableSource,
    zipped.ZipSource,
    parquet.ParquetSource,
)
INSIDE = "::"  # In a list, set.zip::cat/1.jpg is an image inside another source.


def scan(root: Path, config: DataConfig, key: str) -> Listing:
    source = next((source for source in SOURCES if source.recognises(root)), None)
    if source is None:
        extensions = ", ".join(each for source in SOURCES for each in source.extensions)
        raise SettingsError(f"data.{key}={root} must be a folder, or a file with {extensions}.")
    found = _scan_inside(root, config, key) if source is table.TableSource else None
    scanned = found or source.scan(root, config)
    listing = listing_of(scanned, config) if isinstance(scanned, Files) else scanned
    if not listing.names:
        raise SettingsError(
            f"There are no images in {'; '.join([str(root), *listing.notes])}. Point data.{key} "
            f"at {', '.join(IMAGE_EXTENSIONS)} files, or check that the disk is mounted."
        )
    if config.group_column is None and listing.labels and not listing.containers:
        _add_patients(listing, open_source(root, vars(listing)))
    return listing


def _scan_inside(path: Path, config: DataConfig, key: str) -> Listing | None:
    """A list may name the images inside a zip file, an array or shards, and mark them anew."""
    if INSIDE.encode() not in (content := path.read_bytes()).replace(b"\0", b""):
        return None
    rows = Table(content, path, config)
    cells = (cell for each in rows.delimiters for _, own in rows.sample(each) for cell in own)
    roots = (cell.partition(INSIDE)[0] for cell in cells if INSIDE in cell)
    root = next((each for each in roots if each and _may_exist(Path(each))), None)
    if root is None:
        return None
    inner = scan(Path(root), DataConfig(folders="nothing", group_column="none"), key)
    names = addresses(root, inner.names, list(inner.containers), inner.locators)
    row_of = {name: row for row, name in enumerate(names)}
    marked = rows.read(Finder(lambda cell: cell if cell in row_of else None, bool))
    if marked is None:
        raise SettingsError(f"{path} names none of the images in {root}. Inspect those again.")
    marked = marked.only(np.argsort([row_of[name] for name in marked.names]).tolist())
    inner = inner.only([row_of[name] for name in marked.names])
    inner.details["root"] = root
    columns = {name: getattr(marked, name) for name in ("labels", "splits", "groups", "notes")}
    return dataclasses.replace(inner, **columns)


def addresses(root: str, names: list[str], containers: list[str], locators: Any) -> list[str]:
    """How a list names these images. The same name may recur in several shards."""
    if len(set(names)) < len(names):
        names = [f"{containers[n]}/{name}" for n, name in zip(locators[:, 0], names, strict=False)]
    return [f"{root}{INSIDE}{name}" for name in names]


def _add_patients(listing: Listing, source: Source) -> None:
    """Only scores need groups, so only the labelled DICOM files are opened."""
    groups = listing.groups or [""] * len(listing.names)
    for row, (name, label) in enumerate(zip(listing.names, listing.labels or [], strict=True)):
        if label and not groups[row] and (name.lower().endswith(DICOM) or not is_image(name)):
            heartbeat()
            groups[row] = patient_of(functools.partial(source.read, name, []))
            listing.groups = groups


def open_source(root: Path, listed: dict[str, Any]) -> Source:
    kind = next(source for source in SOURCES if source.kind == listed["kind"])
    details = listed["details"]
    return kind(Path(details.get("root", root)), list(listed["containers"]), details)


def _may_exist(root: Path) -> bool:
    is_no_path = builtin.is_synthetic(str(root)) or str(root).startswith(PYTHON)
    return os.path.exists(root) or is_no_path or shards.is_pattern(root)


def path_of(config: DataConfig, key: str) -> Path:
    """Where data.root or data.val_root is now."""
    root = Path(getattr(config, key) or builtin.builtin_path(config.builtin))
    if _may_exist(root):
        return root
    if root.is_symlink():
        target = os.readlink(root)
        raise SettingsError(f"data.{key}={root} links to {target}, which does not exist.")
    parent = next(each for each in root.absolute().parents if each.exists())
    missing = root.absolute().relative_to(parent).parts[0]
    can_list = os.access(parent, os.R_OK) and parent.is_dir()
    hint = nearest(missing, os.listdir(parent)) if can_list else ""
    raise SettingsError(f"data.{key}={root} does not exist: {parent} has no {missing}.{hint}")
