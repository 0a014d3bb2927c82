"""The index lists a run's images in their order, independently of where the root is now.

It is plain data, so that one rank can build it, send it to the others and store it.
"""

import os
import pkgutil
from pathlib import Path

from simclr.config.schema import DataConfig
from simclr.data.sources import arrays, builtin, table
from simclr.data.sources.base import (
    IMAGE_EXTENSIONS,
    Entry,
    Source,
    StoredSource,
    Tick,
    entry_of_labels,
)
from simclr.data.sources.builtin import DESCRIPTIONS, builtin_path
from simclr.data.sources.folder import left_beside
from simclr.data.sources.shards import is_pattern
from simclr.errors import SettingsError, nearest

# A root is read by the first of these classes that recognises it.
KINDS = (
    "simclr.data.sources.folder:FileSource",
    "simclr.data.sources.arrays:ArraySource",
    "simclr.data.sources.shards:ShardSource",
    "simclr.data.sources.table:TableSource",
)

Index = dict[str, Entry]  # "train", and "val" if there is one


def build_index(config: DataConfig, tick: Tick = lambda: None) -> Index:
    if builtin.is_synthetic(config.root):
        noise = {"kind": "noise", "key": "root", "count": builtin.IMAGES, **entry_of_labels(None)}
        return {"train": noise | {"notes": ["one batch of noise, since no folder has that name"]}}
    wanted = {split: ("root", part) for split, part in _parts(config, "root").items()}
    if config.val_root is not None:
        parts = _parts(config, "val_root")
        wanted["val"] = ("val_root", parts.get("val", parts["train"]))
    index = {split: index_part(config, key, part, tick) for split, (key, part) in wanted.items()}
    if index["train"]["part"] and _root(config, "root").is_dir():
        used = {entry["part"] for entry in index.values() if entry["key"] == "root"}
        if others := left_beside(_root(config, "root"), used):
            index["train"]["notes"].append(f"passed over {', '.join(others[:8])} beside the splits")
    return index


def open_index(index: Index, config: DataConfig) -> dict[str, Source]:
    return {split: open_part(config, entry) for split, entry in index.items()}


def describe_index(index: Index, config: DataConfig) -> list[str]:
    """Describe each split in a line: what was found, and what was concluded from it."""
    lines = []
    for split, entry in index.items():
        place = getattr(config, entry["key"]) or DESCRIPTIONS[config.builtin]
        labels = f"{len(entry['classes']):,} classes" if entry["classes"] else "no labels"
        found = f"{entry['count']:,} {split} ({labels}) in {place}"
        lines.append("; ".join([found, *entry["notes"]]))
    return lines


def _root(config: DataConfig, key: str) -> Path:
    root = Path(getattr(config, key) or builtin_path(config.builtin))
    if root.exists() or is_pattern(root):
        return root
    if root.is_symlink():
        raise SettingsError(
            f"data.{key}={root} links to {os.readlink(root)}, which does not exist."
        )
    parent = next(folder for folder in root.absolute().parents if folder.exists())
    missing = root.absolute().relative_to(parent).parts[0]
    can_list = os.access(parent, os.R_OK) and parent.is_dir()
    hint = nearest(missing, os.listdir(parent)) if can_list else ""
    raise SettingsError(f"data.{key}={root} does not exist: {parent} has no {missing}.{hint}")


def _kinds() -> list[type[StoredSource]]:
    return [pkgutil.resolve_name(name) for name in KINDS]


def _parts(config: DataConfig, key: str) -> dict[str, str]:
    root = _root(config, key)
    return _kind_of(root, key).splits(root)


def _kind_of(root: Path, key: str) -> type[StoredSource]:
    for kind in _kinds():
        if kind.recognises(root):
            return kind
    raise SettingsError(
        f"data.{key}={root} must be a folder, a list ({', '.join(table.EXTENSIONS)}), an array "
        f"({', '.join(arrays.EXTENSIONS)}) or uncompressed .tar shards."
    )


def index_part(config: DataConfig, key: str, part: str, tick: Tick) -> Entry:
    root = _root(config, key)
    entry = _kind_of(root, key).scan(root, part, tick)
    if not entry["count"]:
        raise SettingsError(
            f"There are no images in {'; '.join([str(root / part), *entry.get('notes', [])])}. "
            f"Point data.{key} at {', '.join(IMAGE_EXTENSIONS)} files, or check that the disk "
            "is mounted."
        )
    return {"key": key, "part": part, "notes": []} | entry


def open_part(config: DataConfig, entry: Entry) -> Source:
    if entry["kind"] == "noise":
        return builtin.Noise(config, None, [])
    kind = next(kind for kind in _kinds() if kind.kind == entry["kind"])
    return kind.open(_root(config, entry["key"]), entry, config)
