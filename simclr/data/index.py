"""The index: which images a run has, in which order, wherever they lie today.

It is plain data, so that one rank can build it, send it to the others and store it.
"""

import os
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from simclr.bundled import SAMPLE
from simclr.config import DataConfig
from simclr.data import arrays, folders
from simclr.data.sources import ArraySource, FileSource, Source
from simclr.errors import SettingsError

Index = dict[str, dict[str, Any]]  # "train", and "val" if there is one
Tick = Callable[[], None]  # called often during a scan


def build_index(config: DataConfig, tick: Tick = lambda: None) -> Index:
    wanted = {split: ("root", part) for split, part in _parts(config, "root").items()}
    if config.val_root is not None:
        parts = _parts(config, "val_root")
        wanted["val"] = ("val_root", parts.get("val", parts["train"]))
    return {split: _index_part(config, key, part, tick) for split, (key, part) in wanted.items()}


def open_index(index: Index, config: DataConfig) -> dict[str, Source]:
    return {split: _open_part(config, entry) for split, entry in index.items()}


def count_new_images(index: Index, config: DataConfig, tick: Tick) -> int:
    """How many files have appeared since the index was built. Refuses if any have gone."""
    added = 0
    for entry in (entry for entry in index.values() if "path_bytes" in entry):
        source = _open_part(config, entry)
        root = _root(config, entry["key"]) / entry["part"]
        paths = folders.find_images(root, tick)
        present = {os.path.join(root, os.fsdecode(path)) for path in paths}
        if gone := [name for i in range(len(source)) if (name := source.name(i)) not in present]:
            raise SettingsError(
                f"{len(gone):,} of this run's images are gone, such as {gone[0]}. Restore them, "
                "or branch onto the images that are left with resume=CHECKPOINT."
            )
        added += len(present) - len(source)
    return added


def _root(config: DataConfig, key: str) -> Path:
    root = Path(getattr(config, key) or SAMPLE)
    if not root.exists():
        raise SettingsError(f"data.{key}={root} does not exist. Point it at your images.")
    if not root.is_dir() and root.suffix.lower() != ".npz":
        raise SettingsError(f"data.{key}={root} must be a folder of images or an .npz file.")
    return root


def _parts(config: DataConfig, key: str) -> dict[str, str]:
    root = _root(config, key)
    return folders.split_folders(root) if root.is_dir() else arrays.split_arrays(root)


def _index_part(config: DataConfig, key: str, part: str, tick: Tick) -> dict[str, Any]:
    root = _root(config, key)
    entry: dict[str, Any] = {"key": key, "part": part, "labels": None, "classes": []}
    if root.is_dir():
        paths = folders.find_images(root / part, tick)
        if not paths:
            raise SettingsError(
                f"There are no images in {root / part}. Point data.{key} at a folder that holds "
                f"{', '.join(folders.EXTENSIONS)} files."
            )
        entry["path_bytes"] = torch.frombuffer(bytearray().join(paths), dtype=torch.uint8)
        entry["path_starts"] = torch.tensor([0, *map(len, paths)]).cumsum(0)
        names = folders.class_names(paths)
    else:
        pixels = arrays.read_pixels(root, part)
        entry["checksum"] = zlib.crc32(pixels.data)
        names = arrays.read_class_names(root, part, len(pixels))
    if names is not None and len(set(names)) > 1:
        entry["classes"] = sorted(set(names))
        number = {name: position for position, name in enumerate(entry["classes"])}
        entry["labels"] = torch.tensor([number[name] for name in names], dtype=torch.int32)
    return entry


def _open_part(config: DataConfig, entry: dict[str, Any]) -> Source:
    root = _root(config, entry["key"])
    labels = None if entry["labels"] is None else np.asarray(entry["labels"])
    if "checksum" not in entry:
        paths = entry["path_bytes"].numpy(), entry["path_starts"].numpy()
        return FileSource(labels, entry["classes"], root / entry["part"], *paths)
    pixels = arrays.read_pixels(root, entry["part"])
    if zlib.crc32(pixels.data) != entry["checksum"]:
        raise SettingsError(
            f"The images in {root} are not the ones that this run started with. "
            "Restore them, or start another run with resume=never."
        )
    return ArraySource(labels, entry["classes"], pixels)
