"""A model as a folder that plain timm loads."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from simclr.files import checksum, write_atomically, write_folder, write_json
from simclr.model.head import Head
from simclr.model.readout import Readout
from simclr.model.spec import ModelSpec

FORMAT = 1
CHECKSUM_KEY = "simclr_checksum"
READOUT_FILE, HEAD_FILE = "readout.safetensors", "head.safetensors"


def write_timm_folder(
    weights: Mapping[str, Tensor],
    spec: ModelSpec,
    folder: Path,
    classes: list[str] | None = None,
    readout: Readout | None = None,
    head: Head | None = None,
) -> None:
    beside = {READOUT_FILE: readout, HEAD_FILE: head}
    with write_folder(folder) as partial:
        write_tensors(weights, partial / "model.safetensors")
        for name, tensors in beside.items():
            if tensors:
                write_tensors(tensors, partial / name)
            else:  # An earlier model's would be taken for this one's.
                (folder / name).unlink(missing_ok=True)
        write_json(partial / "config.json", _description(spec, classes, readout, head))


def write_tensors(weights: Mapping[str, Tensor], path: Path) -> None:
    tensors = _as_stored(weights)
    metadata = {"simclr_format": str(FORMAT), CHECKSUM_KEY: checksum_of_tensors(tensors)}
    content = safetensors.torch.save(tensors, metadata)
    # safetensors writes the two keys in a random order, and equal weights should be equal files.
    keys = [f'"{key}":"{value}"'.encode() for key, value in metadata.items()]
    with write_atomically(path) as file:
        file.write(content.replace(b",".join(reversed(keys)), b",".join(keys), 1))


def _description(
    spec: ModelSpec, classes: list[str] | None, readout: Readout | None, head: Head | None
) -> Any:
    """It names the files beside timm's, so that a copy of the folder without one is noticed."""
    files = {"readout": readout and READOUT_FILE, "head": head and HEAD_FILE}
    return spec.description(classes) | {key: name for key, name in files.items() if name}


def holds(
    folder: Path, weights: Mapping[str, Tensor], spec: ModelSpec, readout: Readout | None
) -> bool:
    """Whether the folder is the backbone that `write_timm_folder` would make of these."""

    def has(name: str, tensors: Mapping[str, Tensor]) -> bool:
        stored = safetensors.torch.load((folder / name).read_bytes())
        check_weights_file(folder / name, stored)
        return checksum_of_tensors(stored) == checksum_of_tensors(_as_stored(tensors))

    description = json.loads(json.dumps(_description(spec, None, readout, None)))
    try:
        return (
            json.loads((folder / "config.json").read_bytes()) == description
            and has("model.safetensors", weights)
            and (readout is None or has(READOUT_FILE, readout))
        )
    except (FileNotFoundError, ValueError, SafetensorError):
        return False


def check_weights_file(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Raise ValueError if `tensors`, as read from a file of ours, are not those written to it."""
    with open(path, "rb") as file:  # safetensors' own reader takes no path but UTF-8.
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    recorded = (header.get("__metadata__") or {}).get(CHECKSUM_KEY)
    if recorded is not None and recorded != checksum_of_tensors(tensors):
        raise ValueError(f"{path.name} is damaged: its checksum is wrong")


def checksum_of_tensors(tensors: Mapping[str, Tensor]) -> str:
    value = 0
    for name, tensor in sorted(tensors.items()):
        header = f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode()
        value = checksum([header, tensor.flatten().view(torch.uint8).numpy()], start=value)
    return f"{value:08x}"


def _as_stored(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    tensors = {name: value.detach().cpu() for name, value in weights.items()}
    return {
        name: (value.float() if value.is_floating_point() else value).contiguous().clone()
        for name, value in tensors.items()
    }


def loading_line(folder: Path) -> str:
    name = json.dumps(f"local-dir:{folder}", ensure_ascii=False)
    return f"timm.create_model({name}, pretrained=True)"
