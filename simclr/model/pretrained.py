"""Reads pretrained weights from a folder, a file or the hub."""

import inspect
import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import timm
import torch
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from torch import Tensor

from simclr import log
from simclr.config.schema import ModelConfig
from simclr.errors import RunError, SettingsError, is_out_of_memory
from simclr.model import transformers_format
from simclr.model.backbone import architecture, check_architecture, patch_size, timm_arguments
from simclr.model.head import Head
from simclr.model.readout import Readout
from simclr.model.spec import ModelSpec
from simclr.model.state_dict import Tensors, count_blocks, layer_names
from simclr.model.timm_folder import HEAD_FILE, READOUT_FILE, check_weights_file

# A folder's tensors are in the files of the first of these patterns that matches any.
WEIGHT_FILES = ("model.safetensors", "model-*-of-*.safetensors", "pytorch_model*.bin")
PATCH_EMBEDDING = "patch_embed.proj.weight"
LUMA = (0.299, 0.587, 0.114)


class Pretrained(NamedTuple):
    spec: ModelSpec
    tensors: Tensors
    # Position embeddings are resampled to another size in the way of the weights' own library.
    antialias: bool = True
    # A timm folder with class names keeps those here, and its head's tensors.
    classifier: tuple[list[str], Tensors] | None = None
    readout: Readout | None = None
    head: Head | None = None  # It classifies the readout's features, or else timm's.


def read_folder(folder: Path) -> Pretrained:
    """Read a folder that timm or transformers has saved."""
    try:
        description = json.loads((folder / "config.json").read_bytes())
        found = (sorted(folder.glob(pattern)) for pattern in WEIGHT_FILES)
        tensors: Tensors = {}
        for path in next(filter(None, found), [folder / WEIGHT_FILES[0]]):
            tensors |= read_tensors(path)
        has_readout = "readout" in description or (folder / READOUT_FILE).exists()
        readout = read_tensors(folder / READOUT_FILE) if has_readout else None
        if _is_timms(description):
            head = read_tensors(folder / HEAD_FILE) if "head" in description else None
            return _of_timm(description, tensors)._replace(readout=readout, head=head)
        processor = folder / "preprocessor_config.json"
        preparation = json.loads(processor.read_bytes()) if processor.exists() else {}
        return Pretrained(
            transformers_format.spec_of(description, preparation),
            transformers_format.tensors_of(description, tensors),
            antialias=description["model_type"] == "dinov2_with_registers",
            readout=readout,
        )
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SettingsError(
            f"{folder} cannot be read as a timm or transformers model, which needs config.json and "
            f"model.safetensors: {type(error).__name__}: {error}"
        ) from None


def read_tensors(path: Path) -> Tensors:
    """Read a state dict, also from inside a training checkpoint. Raise ValueError without one."""
    path.stat()  # timm's own error for a missing file does not name it.
    try:
        stored = timm.models.load_state_dict(str(path), weights_only=True)
    except Exception as error:  # What a damaged file raises depends on where the damage is.
        if is_out_of_memory(error):
            raise
        raise ValueError(
            f"{path.name} is damaged, or holds more than tensors ({type(error).__name__})"
        ) from None
    if not (tensors := dict(_named_tensors(stored))):
        raise ValueError(f"{path.name} holds {', '.join(list(stored)[:5])}, and no state dict")
    if path.suffix == ".safetensors":
        check_weights_file(path, tensors)
    return tensors


def _named_tensors(stored: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for name, value in stored.items():
        if isinstance(value, Tensor):
            yield f"{prefix}{name}", value
        elif isinstance(value, dict):
            yield from _named_tensors(value, f"{prefix}{name}.")


def _backbone_among(tensors: Tensors, wanted: set[str]) -> Tensors:
    """Another trainer's checkpoint holds the backbone under a prefix, beside heads and copies."""
    # DINOv2 trains its blocks in chunks, so blocks.1.3 is block 3.
    unchunked = {re.sub(r"blocks\.\d+\.(?=\d)", "blocks.", name): name for name in tensors}
    matches = Counter(
        name[: dot.end()]
        for name in unchunked
        for dot in re.finditer(r"^|\.", name)
        if name[dot.end() :] in wanted
    )
    most = max(matches.values(), default=0)
    if wanted <= tensors.keys() or 2 * most < len(wanted):
        return tensors
    found = [prefix for prefix, count in matches.items() if count == most]
    # DINO's result is its teacher, and MoCo's is the encoder that gets the gradients.
    found = [prefix for prefix in found if "teacher" in prefix] or found
    found = [prefix for prefix in found if not re.search("momentum|encoder_k", prefix)] or found
    if len(found) > 1:
        raise SettingsError(
            f"These weights hold a backbone under both {found[0]} and {found[1]}. Save the "
            "state dict of the one that you mean to a file of its own, and use that."
        )
    if found[0]:
        log.info(f"Taking the backbone from the tensors under {found[0].rstrip('.')}.")
    own = [name for name in unchunked if name.startswith(found[0])]
    return {name.removeprefix(found[0]): tensors[unchunked[name]] for name in own}


def as_architecture(tensors: Tensors, config: ModelConfig) -> Pretrained:
    """Take a bare state dict as the model that `config` names, with timm's input for that name."""
    check_architecture(config)
    try:
        recorded = timm.models.get_pretrained_cfg(config.name)
    except RuntimeError as error:
        raise SettingsError(f"model.name={config.name} is not timm's: {error}") from None
    arguments = timm_arguments(config)
    arguments.pop("img_size", None)
    arguments.pop("in_chans", None)
    description = {
        "architecture": architecture(config),
        "model_args": arguments,
        "pretrained_cfg": (recorded or timm.models.PretrainedCfg()).to_dict(),
    }
    with torch.device("meta"):
        outline = timm.create_model(architecture(config), num_classes=0, **arguments)
    tensors = _backbone_among(tensors, set(outline.state_dict()))
    if "depth" in arguments:  # model.depth may ask for fewer blocks than the file has.
        arguments["depth"] = count_blocks(tensors) or arguments["depth"]
    spec, tensors, *_ = _of_timm(description, tensors)
    if "pos_embed" in tensors and tensors["pos_embed"].ndim == 3:  # It shows the size of training.
        patches_across = math.isqrt(tensors["pos_embed"].shape[1])
        if (patch := patch_size(spec.architecture, arguments)) > 1:
            spec = spec.at_size(patches_across * patch)
    model = spec.build()
    convert = getattr(inspect.getmodule(model), "checkpoint_filter_fn", None)
    if convert and tensors.keys() != model.state_dict().keys():
        # timm knows the names that the makers' own files use. It would also resize the patch
        # embedding, but weights for another patch size must stay an error.
        patches = {name: value for name, value in tensors.items() if name == PATCH_EMBEDDING}
        tensors = convert(dict(tensors), model) | patches
    return Pretrained(spec, tensors)


def download_from_hub(name: str) -> Pretrained:
    """`name` is OWNER/MODEL or OWNER/MODEL@REVISION, in the format of transformers or of timm."""
    repository, _, revision = name.partition("@")

    def fetch(file: str) -> Path:
        return Path(huggingface_hub.hf_hub_download(repository, file, revision=revision or None))

    with _explaining_download(name):
        config = fetch("config.json")
        description = json.loads(config.read_bytes())
        if _is_timms(description):
            readout = read_tensors(fetch(READOUT_FILE)) if "readout" in description else None
            return download_by_name(f"hf-hub:{name}")._replace(readout=readout)
        transformers_format.check_supported(description)
        try:
            fetch("preprocessor_config.json")
        except LocalEntryNotFoundError:
            raise  # The hub is out of reach, and the model may have its own normalisation.
        except EntryNotFoundError:
            pass
        for file in ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"):
            with suppress(EntryNotFoundError):
                path = fetch(file)
                if path.suffix == ".json":
                    for shard in set(json.loads(path.read_bytes())["weight_map"].values()):
                        fetch(shard)
                break
    return read_folder(config.parent)


def download_by_name(name: str) -> Pretrained:
    """Pretrained weights by timm's name for them, from its cache or the hub."""
    with _explaining_download(name):
        model: Any = timm.create_model(name, pretrained=True, num_classes=0)
        arguments = {}
        if name.startswith("hf-hub:"):
            arguments = timm.models.load_model_config_from_hf(name.removeprefix("hf-hub:"))[2]
    recorded = model.pretrained_cfg
    description = {
        "architecture": recorded["architecture"],
        "model_args": arguments,
        "pretrained_cfg": recorded,
    }
    return _of_timm(description, dict(model.state_dict()))


@contextmanager
def _explaining_download(name: str) -> Iterator[None]:
    try:
        yield
    except RunError:
        raise
    except Exception as error:  # The hub's clients have errors of their own.
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise RunError(
            f"{name} is no file or folder, and cannot be downloaded: {reason}. Check the name and "
            "the network. A gated model needs `hf auth login`."
        ) from error


def _is_timms(description: dict[str, Any]) -> bool:
    return "architecture" in description


def _of_timm(description: dict[str, Any], tensors: Tensors) -> Pretrained:
    # Older folders have no such section, and hold its keys at the top.
    recorded = dict(description.get("pretrained_cfg", description))
    arguments = dict(description.get("model_args") or {})
    heads = tuple(f"{head}." for head in layer_names(recorded.get("classifier")))
    head = {name: value for name, value in tensors.items() if name.startswith(heads)}
    tensors = {name: value for name, value in tensors.items() if name not in head}
    classes = description.get("label_names")
    classifier = (classes, head) if head and isinstance(classes, list) else None
    if classifier is None:  # A head has been trained on what timm computes.
        arguments = _as_its_makers_run_it(description["architecture"], recorded) | arguments
    channels, *sides = recorded["input_size"]
    channels = arguments.pop("in_chans", channels)
    if size := arguments.get("img_size"):  # Older savers left input_size as timm's default.
        sides = [size, size] if isinstance(size, int) else size
    if channels == 1 and "bands" not in description:
        # Spread over three channels, the first layer sees the grey of an RGB image.
        for name in (f"{layer}.weight" for layer in layer_names(recorded["first_conv"])):
            tensors[name] = tensors[name] * torch.tensor(LUMA)[:, None, None]
        recorded |= {key: [sum(recorded[key]) / len(recorded[key])] * 3 for key in ("mean", "std")}
        channels = 3
    if channels != 3:
        arguments["in_chans"] = channels
    for key in ("mean", "std"):
        if len(recorded[key]) != channels:  # timm's own saver records three, whatever the channels.
            recorded[key] = [sum(recorded[key]) / len(recorded[key])] * channels
    recorded["input_size"] = [channels, *sides]
    parts = {"pretrained_cfg": recorded, "model_args": arguments}
    return Pretrained(ModelSpec.of_description(description | parts), tensors, classifier=classifier)


def _as_its_makers_run_it(architecture: str, recorded: dict[str, Any]) -> dict[str, Any]:
    """The arguments without which timm's published weights give other features than the original.

    Only timm's own records have a tag, so a folder of ours stays as it was trained.
    """
    tag = recorded.get("tag")
    if not tag or f"{architecture}.{tag}" not in timm.list_pretrained(f"{architecture}.*"):
        return {}
    published = timm.models.get_pretrained_cfg(f"{architecture}.{tag}")
    if published and "QuickGELU" in str(published.notes):
        return {"act_layer": "quick_gelu"}
    is_averaged_by_timm = re.match("vit_.*(dinov3|sapiens2)", architecture)
    return {"global_pool": "token"} if is_averaged_by_timm else {}
