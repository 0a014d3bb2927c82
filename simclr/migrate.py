"""Turns what earlier versions stored into today's format, as it is opened. No file is rewritten.

Format 1 grew without a new number, so its oldest files lack some of what its newest have.
"""

import json
import os
import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch

from simclr.config.commands import SCHEMAS
from simclr.config.settings import flatten, shapes_run
from simclr.errors import RunError

FORMAT = 2  # This is the version of run.json, index.pt and checkpoints.

# A run from before each of these keys behaved as with this value. A new key gets a line here.
ADDED_KEYS = {
    "data.folders": "auto",
    "data.path_column": None,
    "data.label_column": None,
    "data.split_column": None,
    "data.group_column": None,
    "data.label_type": "auto",
    "data.bands": None,
    "data.tile": "none",
    "data.pixel_size": None,
    "augment.keep_aspect": True,
    "augment.upright": True,
    "augment.band_gain": 0.1,
    "views.large": 2,
    "views.large_size": None,
    "views.small": 0,
    "views.small_size": None,
    "views.small_area": 0.4,
    "model.name": None,
    "model.image_size": None,
    "model.patch_drop": 0.0,
    "model.structured_start": False,
    "model.trained_blocks": None,
    "model.timm_arguments": None,
    "projector.sees_patches": False,
    "projector.warmup": 0.0,
    "projector.lr_scale": 1.0,
    "loss.backbone_share": 0.0,
    "train.minutes": None,
    "train.readout_images": 1000,
    "train.readout_keeps_own": False,
    "features": "auto",
    "train.activation_checkpointing": False,
    "profile": False,
    "eval.max_images": 20_000,
    "eval.crop_fraction": None,
}
ZIP_FOLDER_FLAG = 0x10

Stored = dict[str, Any]


def refuse_newer(version: int, name: object, newest: int = FORMAT) -> None:
    if version > newest:
        raise RunError(f"{name} has format {version}, which is newer. Upgrade simclr-vit.")


def verify_without_checksum(file: BinaryIO) -> None:
    """The oldest files have only the checksums of their zip members.

    Those miss the flag that marks a member as a folder, for which torch returns arbitrary bytes.
    """
    archive = zipfile.ZipFile(file)
    is_folder = (member.external_attr & ZIP_FOLDER_FLAG for member in archive.infolist())
    if archive.testzip() or any(is_folder):
        raise zipfile.BadZipFile("a member is damaged")


def checkpoint(stored: Stored, name: object) -> Stored:
    refuse_newer(stored["format"], name)
    keys = flatten(SCHEMAS["eval" if "protocol" in stored["settings"] else "train"]())
    added = {key: value for key, value in ADDED_KEYS.items() if key in keys}
    layout = {"with_fewer_patches": {}} | stored["layout"]
    # A run that finished before there were readouts has an empty result, and keeps it.
    lacking = {"precision": "fp32", "result": {}}
    return lacking | stored | {"settings": added | stored["settings"], "layout": layout}


def optimizer_state(stored: Stored, names: list[str]) -> Stored:
    """Format 1 has torch's own state, by position. `names` lists the parameters in that order."""
    if isinstance(stored["param_groups"][0]["params"][0], str):
        return stored
    name_at = dict(enumerate(names))
    state = {name_at.get(position, position): own for position, own in stored["state"].items()}
    return stored | {"state": state}


def record(stored: Stored, name: object) -> Stored:
    """Of run.json."""
    refuse_newer(stored["format"], name)
    if (identity := stored.get("classifier")) is None:
        return stored
    inputs = {key: identity[key] for key in ("the weights", "the images")}
    if "pixels" in stored:
        inputs["the content of the images"] = stored["pixels"]
    return stored | {"inputs": inputs, "bands": identity.get("the bands")}


def classifier_defaults(protocol: str, stated: Stored) -> Stored:
    """A command that left these keys out had these values, and must still find its folder."""
    defaults = {"augment.min_crop_area": 0.35, "augment.flip_p": 0.5, "optim.lr": 1e-3}
    defaults |= {"train.batch_size": 96, "train.epochs": 30}
    return {key: defaults[key] for key in defaults.keys() - stated.keys() if protocol == "finetune"}


def classifier_folder(settings: Stored, stated: Stored, inputs: Stored, suffix: str) -> str | None:
    """Format 1 named a classifier's folder otherwise. Find any that has these settings."""
    pattern = rf"{settings['protocol']}(-[0-9a-f]{{8}})+{suffix}"
    for path in sorted(Path("runs").glob("*/run.json")):
        with suppress(OSError, ValueError, KeyError, TypeError):
            if not re.fullmatch(pattern, path.parent.name):
                continue
            stored = json.loads(path.read_bytes())
            theirs = {key: ADDED_KEYS.get(key) for key in stated} | stored["classifier"]
            keys = [key for key in theirs if key in settings and shapes_run(key)]
            has_inputs = record(stored, path)["inputs"].items() <= inputs.items()
            if has_inputs and all(theirs[key] == settings[key] for key in keys):
                return str(path.parent)
    return None


def manifest(stored: Stored, name: object) -> Stored:
    """Format 1's index.pt has an entry for each split, whose keys depend on the kind of source."""
    if "format" in stored:
        refuse_newer(stored["format"], name)
        return stored
    classes = sorted({each for entry in stored.values() for each in entry["classes"]})
    roots: dict[str, Stored] = {}
    parts = []
    first_row = 0
    for split, entry in stored.items():
        if not entry["count"]:
            continue
        details = {key: entry[key] for key in ("column", "group_bytes") if key in entry}
        new = {"kind": entry["kind"], "containers": {}, "details": details, "notes": []}
        root = roots.setdefault(entry["key"], new)
        root["notes"] += entry["notes"] if not first_row or entry["key"] == "val_root" else []
        count = entry["count"]
        numbers = torch.tensor([*map(classes.index, entry["classes"]), -1], dtype=torch.int32)
        fingerprint = entry.get("fingerprint", torch.zeros(0, 2, dtype=torch.int64))
        names, lengths = _names(entry)
        parts.append(
            {
                "name_bytes": names,
                "name_ends": lengths,
                "root_numbers": torch.full([count], entry["key"] == "val_root", dtype=torch.uint8),
                "splits": torch.full([count], split == "val", dtype=torch.uint8),
                "labels": numbers[[-1] * count if entry["labels"] is None else entry["labels"]],
                "locators": _locators(entry, root["containers"]),
                "fingerprint": fingerprint + torch.tensor([first_row, 0]),
            }
        )
        first_row += count
    columns: Stored = {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
    columns["name_ends"] = columns["name_ends"].cumsum(0)
    if not any(root["containers"] for root in roots.values()):
        columns["locators"] = None
    return columns | {"roots": roots, "classes": classes}


def _names(entry: Stored) -> tuple[torch.Tensor, torch.Tensor]:
    """All names' bytes, and the length of each. Only those of files were stored."""
    if "names" in entry:
        return entry["names"], entry["starts"].diff()
    if entry["kind"] == "parquet":
        files = list(entry["shards"])
        names = [f"{files[file]}/{row}" for file, _, _, row in entry["places"].tolist()]
    else:
        prefix = f"{entry['part']}/" if entry.get("part") else ""
        names = [f"{prefix}{row}" for row in range(entry["count"])]
    encoded = list(map(os.fsencode, names))
    content = torch.frombuffer(bytearray().join(encoded), dtype=torch.uint8)
    return content, torch.tensor(list(map(len, encoded)))


def _locators(entry: Stored, containers: dict[str, int]) -> torch.Tensor:
    """Also add the entry's containers to those of its root."""
    locators = torch.zeros(entry["count"], 4, dtype=torch.int64)
    if "shards" in entry:
        containers |= entry["shards"]
        numbers = torch.tensor(list(map(list(containers).index, entry["shards"])))
        locators[:, 3] = entry.get("checksums", -1)
        locators[:, : entry["places"].shape[1]] = entry["places"]
        locators[:, 0] = numbers[entry["places"][:, 0]]
    elif "checksum" in entry:
        containers[entry["part"]] = entry["checksum"]
        locators[:, 0] = len(containers) - 1
        locators[:, 1] = torch.arange(entry["count"])
    return locators


def shard_index(stored: Stored, is_sealed: bool) -> Stored:
    """The oldest have no checksums. -1 stands for none, as it does in other people's shards."""
    if not is_sealed and stored.keys() != {"format", "bytes", "samples", "skipped"}:
        raise ValueError("The index has lost its checksum.")
    count = len(stored["samples"])
    added = {"checksums": [-1] * count, "shard_checksum": -1, "groups": [""] * count, "stamp": None}
    return added | stored
