"""The index: which images a run has, in which order, wherever they lie today.

It is plain data, so that one rank can build it, send it to the others and store it.
"""

import os
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from braceexpand import braceexpand

from simclr.config import DataConfig
from simclr.data import arrays, folders, lists, shards, synthetic
from simclr.data.builtin import DESCRIPTIONS, builtin_path
from simclr.data.folders import Tick
from simclr.data.sources import ArraySource, FileSource, Names, ShardSource, Source
from simclr.errors import SettingsError, nearest

Entry = dict[str, Any]
Index = dict[str, Entry]  # "train", and "val" if there is one


def build_index(config: DataConfig, tick: Tick = lambda: None) -> Index:
    if synthetic.is_synthetic(config.root):
        noise = {"kind": "noise", "key": "root", "count": synthetic.IMAGES, **_labelled(None)}
        return {"train": noise | {"notes": ["one batch of noise, since no folder has that name"]}}
    wanted = {split: ("root", part) for split, part in _parts(config, "root").items()}
    if config.val_root is not None:
        parts = _parts(config, "val_root")
        wanted["val"] = ("val_root", parts.get("val", parts["train"]))
    index = {split: _index_part(config, key, part, tick) for split, (key, part) in wanted.items()}
    if index["train"]["kind"] != "array" and index["train"]["part"]:
        used = {entry["part"] for entry in index.values() if entry["key"] == "root"}
        if others := folders.left_beside(_root(config, "root"), used):
            index["train"]["notes"].append(f"passed over {', '.join(others[:8])} beside the splits")
    return index


def open_index(index: Index, config: DataConfig) -> dict[str, Source]:
    return {split: _open_part(config, entry) for split, entry in index.items()}


def describe_index(index: Index, config: DataConfig) -> list[str]:
    """What was found, and what was concluded from it."""
    lines = []
    for split, entry in index.items():
        place = getattr(config, entry["key"]) or DESCRIPTIONS[config.builtin]
        labels = f"{len(entry['classes']):,} classes" if entry["classes"] else "no labels"
        found = f"{entry['count']:,} {split} ({labels}) in {place}"
        lines.append("; ".join([found, *entry["notes"]]))
    return lines


def changes_since(index: Index, config: DataConfig, tick: Tick) -> list[str]:
    """Notes on the files that have come or gone. Refuses data that is plainly not the run's."""
    notes = []
    for entry in (entry for entry in index.values() if "names" in entry):
        now = _index_part(config, entry["key"], entry["part"], tick)
        present = set(_names(now)) if now["kind"] == entry["kind"] else set()
        gone = [name for name in _names(entry) if name not in present]
        altered = [
            s for s, size in entry.get("shards", {}).items() if now.get("shards", {}).get(s) != size
        ]
        cure = f"Restore data.{entry['key']}, or branch onto what is there with resume=CHECKPOINT."
        if altered:
            raise SettingsError(f"The shard {altered[0]} is gone or changed. {cure}")
        if len(gone) > config.max_skipped * entry["count"]:
            raise SettingsError(
                f"{len(gone):,} of this run's images are gone: {gone[0]}, ... {cure}"
            )
        if gone:
            notes.append(f"{len(gone):,} of this run's images are gone, and will be skipped.")
        if (added := now["count"] - entry["count"] + len(gone)) > 0:
            notes.append(f"Ignoring {added:,} images that were added after this run began.")
    return notes


def _root(config: DataConfig, key: str) -> Path:
    root = Path(getattr(config, key) or builtin_path(config.builtin))
    if root.exists() or _is_pattern(root):
        return root
    if root.is_symlink():
        raise SettingsError(
            f"data.{key}={root} links to {os.readlink(root)}, which does not exist."
        )
    parent = next(folder for folder in root.absolute().parents if folder.exists())
    missing = root.absolute().relative_to(parent).parts[0]
    hint = (
        nearest(missing, os.listdir(parent))
        if os.access(parent, os.R_OK) and parent.is_dir()
        else ""
    )
    raise SettingsError(f"data.{key}={root} does not exist: {parent} has no {missing}.{hint}")


def _is_pattern(root: Path) -> bool:
    return "{" in root.name and "}" in root.name and not root.exists()


def _parts(config: DataConfig, key: str) -> dict[str, str]:
    root = _root(config, key)
    if root.is_dir():
        shards.refuse_unfinished_pack(root)
        return folders.split_folders(root)
    if root.suffix.lower() in arrays.EXTENSIONS:
        return arrays.split_arrays(root)
    if root.suffix.lower() in (*lists.EXTENSIONS, ".tar"):
        return {"train": ""}
    raise SettingsError(
        f"data.{key}={root} must be a folder, a list ({', '.join(lists.EXTENSIONS)}), an array "
        f"({', '.join(arrays.EXTENSIONS)}) or uncompressed .tar shards."
    )


def _index_part(config: DataConfig, key: str, part: str, tick: Tick) -> Entry:
    root = _root(config, key)
    if root.is_dir():
        entry = _index_folder(root, part, tick)
    elif root.suffix.lower() in arrays.EXTENSIONS:
        pixels = arrays.read_pixels(root, part)
        entry = {"kind": "array", "count": len(pixels), "checksum": arrays.checksum(pixels)}
        entry |= _labelled(arrays.read_class_names(root, part, len(pixels)))
    elif root.suffix.lower() == ".tar":
        shards.refuse_unfinished_pack(root.parent)
        names = list(braceexpand(root.name)) if _is_pattern(root) else [root.name]
        entry = _index_shards(root.parent, names, tick)
    else:
        paths, labels, notes = lists.read_list(root, tick)
        entry = index_files(paths, labels) | {"notes": notes}
    if not entry["count"]:
        raise SettingsError(
            f"There are no images in {'; '.join([str(root / part), *entry.get('notes', [])])}. "
            f"Point data.{key} at {', '.join(folders.EXTENSIONS)} files, or check that the disk "
            "is mounted."
        )
    return {"key": key, "part": part, "notes": []} | entry


def index_files(paths: Sequence[str], labels: Sequence[str] | None) -> Entry:
    names = Names.of(paths)
    tensors = {"names": torch.from_numpy(names.content), "starts": torch.from_numpy(names.starts)}
    return {"kind": "files", "count": len(names), **tensors, **_labelled(labels)}


def _index_folder(root: Path, part: str, tick: Tick) -> Entry:
    files, prefix = folders.find_files(root / part, tick), f"{part}/" if part else ""
    if files.shards and not files.images:
        return _index_shards(root, [prefix + name for name in files.shards], tick)
    entry = index_files([prefix + name for name in files.images], folders.class_names(files.images))
    notes = []
    if entry["classes"]:
        notes.append("its folders are the classes")
    elif any("/" in name for name in files.images):
        notes.append("labels need two or more folders, with every image directly in one")
    if others := +(files.passed_over + Counter({".tar": len(files.shards)})):
        kinds = [f"{count:,} {kind}" for kind, count in others.most_common()]
        notes.append(f"passed over {', '.join(kinds[:8])}{' and others' if kinds[8:] else ''}")
    return entry | {"notes": notes}


def _index_shards(folder: Path, names: list[str], tick: Tick) -> Entry:
    paths: list[str] = []
    labels: list[str] = []
    places = []
    for number, name in enumerate(names):
        if not (folder / name).is_file():
            raise SettingsError(f"The shard {folder / name} does not exist. Check the pattern.")
        tick()
        samples = shards.samples_of(folder / name, tick)
        paths += [sample.name for sample in samples]
        labels += [sample.label for sample in samples]
        rows = [(number, sample.offset, sample.size) for sample in samples]
        places.append(torch.tensor(rows, dtype=torch.int64).view(-1, 3))
    return index_files(paths, labels) | {
        "kind": "shards",
        "shards": {name: (folder / name).stat().st_size for name in names},
        "places": torch.cat(places),
        "notes": [f"{len(names):,} shards"],
    }


def _labelled(names: Sequence[str] | None) -> Entry:
    """An empty name is no label."""
    spelt = {name: unicodedata.normalize("NFC", name) for name in set(names or ()) if name}
    classes = sorted(set(spelt.values()))
    if names is None or len(classes) < 2:
        return {"labels": None, "classes": []}
    position = {name: number for number, name in enumerate(classes)}
    labels = np.fromiter((position[spelt[name]] if name else -1 for name in names), np.int32)
    return {"labels": torch.from_numpy(labels), "classes": classes}


def _names(entry: Entry) -> Names:
    return Names(entry["names"].numpy(), entry["starts"].numpy())


def _open_part(config: DataConfig, entry: Entry) -> Source:
    if entry["kind"] == "noise":
        return synthetic.Noise(config, None, [])
    root = _root(config, entry["key"])
    common = config, None if entry["labels"] is None else entry["labels"].numpy(), entry["classes"]
    folder = root if root.is_dir() else root.parent
    if entry["kind"] == "files":
        return FileSource(*common, folder, _names(entry))
    if entry["kind"] == "shards":
        paths = [folder / name for name in entry["shards"]]
        return ShardSource(*common, paths, _names(entry), entry["places"].numpy())
    pixels = arrays.read_pixels(root, entry["part"])
    if arrays.checksum(pixels) != entry["checksum"]:
        raise SettingsError(
            f"The images in {root} are not the ones that this run started with. "
            "Restore them, or start another run with resume=never."
        )
    return ArraySource(*common, entry["part"], pixels)
