"""A model as a folder that plain timm loads."""

import json
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from simclr.files import checksum, write_atomically, write_folder, write_json
from simclr.model.spec import ModelSpec

FORMAT = 1
CHECKSUM_KEY = "simclr_checksum"


def write_timm_folder(
    weights: Mapping[str, Tensor],
    spec: ModelSpec,
    folder: Path,
    classes: list[str] | None = None,
) -> None:
    tensors = _as_stored(weights)
    metadata = {"simclr_format": str(FORMAT), CHECKSUM_KEY: checksum_of_tensors(tensors)}
    content = safetensors.torch.save(tensors, metadata)
    # safetensors writes the two keys in a random order, and equal weights should be equal files.
    keys = [f'"{key}":"{value}"'.encode() for key, value in metadata.items()]
    content = content.replace(b",".join(reversed(keys)), b",".join(keys), 1)
    with write_folder(folder) as partial:
        with write_atomically(partial / "model.safetensors") as file:
            file.write(content)
        write_json(partial / "config.json", spec.description(classes))


def holds(folder: Path, weights: Mapping[str, Tensor], spec: ModelSpec) -> bool:
    """Whether the folder is the backbone that `write_timm_folder` would make of these."""
    try:
        description = json.loads((folder / "config.json").read_bytes())
        stored = safetensors.torch.load((folder / "model.safetensors").read_bytes())
        check_weights_file(folder / "model.safetensors", stored)
    except (FileNotFoundError, ValueError, SafetensorError):
        return False
    is_described = description == json.loads(json.dumps(spec.description()))
    return is_described and checksum_of_tensors(stored) == checksum_of_tensors(_as_stored(weights))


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
