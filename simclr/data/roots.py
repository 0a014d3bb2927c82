"""From data.root or data.val_root to the source that reads it, and to its listing."""

import functools
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from simclr.config.compose import PYTHON
from simclr.config.schema import DataConfig
from simclr.data.images.decode import opened
from simclr.data.images.picture import UnreadableImage
from simclr.data.images.volumes import patient_of
from simclr.data.labels import layout
from simclr.data.labels.names import DICOM, IMAGE_EXTENSIONS, canonical, is_image
from simclr.data.labels.table import Finder, Table
from simclr.data.sources import arrays, builtin, folder, parquet, python, shards, table, zipped
from simclr.data.sources.base import Files, Listing, Mark, Source
from simclr.data.tiles import cut_into_parts
from simclr.distributed.launch.watchdog import heartbeat
from simclr.errors import SettingsError, UnclearLabels, nearest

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
METADATA = ("metadata.jsonl", "metadata.csv", "_classes.csv")  # Roboflow writes the last.


def scan(root: Path, config: DataConfig, key: str) -> Listing:
    kind = next((source for source in SOURCES if source.recognises(root)), None)
    if kind is None:
        extensions = ", ".join(each for source in SOURCES for each in source.extensions)
        raise SettingsError(
            f"data.{key}={root} must be a folder, an image, or a file with {extensions}."
        )
    found = _scan_inside(root, config, key) if kind is table.TableSource else None
    scanned = found or kind.scan(root, config)
    listing = _listing_of(scanned, config) if isinstance(scanned, Files) else scanned
    if not listing.names:
        raise SettingsError(
            f"There are no images in {'; '.join([str(root), *listing.notes])}. Point data.{key} "
            f"at {', '.join(IMAGE_EXTENSIONS)} files, or check that the disk is mounted."
        )
    # What lies in an array or a shard has been prepared as one image, unless the user says so.
    if listing.containers and config.tile in ("auto", "none"):
        return listing
    source = open_source(root, vars(listing))
    if config.group_column is None and listing.labels and not listing.containers:
        _add_patients(listing, source)
    return cut_into_parts(listing, source, config, key == "val_root")


def _listing_of(files: Files, config: DataConfig) -> Listing:
    """What is known of files in folders: their layout, and any metadata tables among them."""

    def is_flat(name: str) -> bool:
        """Whether a few grey levels cover nearly all of the image."""
        with suppress(OSError, UnreadableImage), opened(files.read(name), config) as picture:
            counts = np.sort(picture.decode().convert("L").histogram())
            return bool(counts[-32:].sum() >= 0.95 * counts.sum())
        return False

    listing = layout.arrange(files.images, config.folders, is_flat)
    tables = [
        path
        for extension in (".jsonl", ".csv")
        for path in sorted(files.others.get(extension, []))
        if Path(path).name.lower() in METADATA and config.folders != "nothing"
    ]
    for path in tables:
        files.others[Path(path).suffix.lower()].remove(path)
    if tables:
        listing = _with_metadata(listing, tables, files, config)
    lists = [path for path in files.others.get(".csv", []) if "train" in path.lower()]
    if listing.labels is None and lists:
        listing.notes.append(f"if {min(lists)} has the labels, name it as the root")
    listing.notes += files.notes()
    listing.kind = files.kind
    return listing


def _with_metadata(
    listing: Listing, tables: list[str], files: Files, config: DataConfig
) -> Listing:
    """As in Hugging Face's image folders, each table describes the images below its own folder."""
    row_of = {canonical(name)[0]: row for row, name in enumerate(listing.names)}
    labels = [""] * len(listing.names)
    groups = [""] * len(labels)
    splits = list(listing.splits or groups)
    notes: dict[str, None] = {}
    marks: dict[str, list[Mark]] = {}
    for path in tables:

        def name(cell: str, folder: str = os.path.dirname(path)) -> str | None:
            joined = os.path.normpath(os.path.join(folder, cell.replace("\\", "/")))
            return key if (key := canonical(joined)[0]) in row_of else None

        title = os.path.basename(path)
        try:
            rows = Table(files.read(path), Path(path), config, guesses_labels=not listing.labels)
            found = rows.read(Finder(name))
        except (SettingsError, UnreadableImage) as error:
            # It may say which images are held out, so training cannot do without it.
            raise UnclearLabels(f"{error} data.folders=nothing would ignore {path}.") from None
        if found is None:
            notes[f"passed over {path}, which names none of the images"] = None
            continue
        notes |= dict.fromkeys(f"in {title}, {note}" for note in found.notes)
        marks |= {listing.names[row_of[key]]: own for key, own in found.marks.items()}
        for position, row in enumerate(map(row_of.__getitem__, found.names)):
            labels[row] = found.labels[position] if found.labels else labels[row]
            groups[row] = found.groups[position] if found.groups else groups[row]
            if found.splits and splits[row] in ("", "train"):
                splits[row] = found.splits[position]
    if not any(labels):
        return replace(listing, splits=splits, groups=groups, notes=[*listing.notes, *notes])
    return Listing(listing.names, labels, splits, list(notes), groups=groups, marks=marks)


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
    inner = scan(Path(root), DataConfig(folders="nothing", group_column="none", tile="none"), key)
    names = addresses(root, inner.names, list(inner.containers), inner.locators)
    row_of = {name: row for row, name in enumerate(names)}
    marked = rows.read(Finder(lambda cell: cell if cell in row_of else None))
    if marked is None:
        raise SettingsError(
            f"{path} names none of the images in {root}. List them again with `simclr inspect`."
        )
    marked = marked.only(np.argsort([row_of[name] for name in marked.names]).tolist())
    inner = inner.only([row_of[name] for name in marked.names])
    inner.details["root"] = root
    columns = {name: getattr(marked, name) for name in ("labels", "splits", "groups", "notes")}
    name_of = dict(zip(marked.names, inner.names, strict=True))
    inner.marks = {name_of[address]: own for address, own in marked.marks.items()}
    return replace(inner, **columns)


def addresses(root: str, names: list[str], containers: list[str], locators: Any) -> list[str]:
    """How a list names these images. The same name may recur in several shards."""
    places = [] if locators is None else set(zip(names, map(bytes, locators), strict=False))
    if len(set(names)) < len(places):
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
