"""Reads pretrained weights from a folder, a file or the hub, and loads them into a model."""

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
from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn

from simclr import log
from simclr.config.schema import ModelConfig
from simclr.errors import RunError, SettingsError, is_out_of_memory
from simclr.model import transformers_format
from simclr.model.backbone import architecture, check_architecture, patch_size, timm_arguments
from simclr.model.spec import ModelSpec
from simclr.model.timm_folder import check_weights_file

Tensors = dict[str, Tensor]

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


def read_folder(folder: Path) -> Pretrained:
    """Read a folder that timm or transformers has saved."""
    try:
        description = json.loads((folder / "config.json").read_bytes())
        found = (sorted(folder.glob(pattern)) for pattern in WEIGHT_FILES)
        tensors: Tensors = {}
        for path in next(filter(None, found), [folder / WEIGHT_FILES[0]]):
            tensors |= read_tensors(path)
        if _is_timms(description):
            return _of_timm(description, tensors)
        processor = folder / "preprocessor_config.json"
        preparation = json.loads(processor.read_bytes()) if processor.exists() else {}
        return Pretrained(
            transformers_format.spec_of(description, preparation),
            transformers_format.tensors_of(description, tensors),
            transformers_format.antialiases_positions(description),
        )
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SettingsError(
            f"{folder} is not a whole folder of timm's or of transformers', with config.json and "
            f"model.safetensors: {error!r}"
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
    if wanted <= tensors.keys() or 2 * max(matches.values(), default=0) < len(wanted):
        return tensors
    found = [prefix for prefix, count in matches.items() if count == max(matches.values())]
    # DINO's result is its teacher, and MoCo's is the encoder that gets the gradients.
    found = [prefix for prefix in found if "teacher" in prefix] or found
    found = [prefix for prefix in found if not re.search("momentum|encoder_k", prefix)] or found
    if len(found) > 1:
        raise SettingsError(
            f"These weights hold a backbone under both {found[0]} and {found[1]}, so save the "
            "state dict of the one that you mean."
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
        wanted = set(
            timm.create_model(architecture(config), num_classes=0, **arguments).state_dict()
        )
    spec, tensors, *_ = _of_timm(description, _backbone_among(tensors, wanted))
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
            return download_by_name(f"hf-hub:{name}")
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
    heads = tuple(f"{head}." for head in _names(recorded.get("classifier")))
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
        for name in (f"{layer}.weight" for layer in _names(recorded["first_conv"])):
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
    is_averaged_by_timm = architecture.startswith("vit_") and re.search(
        "dinov3|sapiens2", architecture
    )
    return {"global_pool": "token"} if is_averaged_by_timm else {}


def _names(layers: str | list[str] | None) -> list[str]:
    return [layers] if isinstance(layers, str) else list(layers or [])


def with_channels(spec: ModelSpec, tensors: Tensors, channels: int) -> Tensors:
    """Fit an RGB model's first layer to another number of channels, keeping its features.

    Further channels start with no weight. Fewer stand in for the missing ones, as grey does.
    """
    rgb = spec.preprocessing
    tensors = dict(tensors)
    defaults = timm.models.get_pretrained_cfg(spec.architecture)
    for layer in _names(defaults.first_conv if defaults else None):
        old = tensors[f"{layer}.weight"]
        new = old.new_zeros(len(old), channels, *old.shape[2:])
        for colour in range(3):
            fed = colour % channels  # This channel has been normalised with its own mean and std.
            new[:, fed] += old[:, colour] * (rgb.std[fed] / rgb.std[colour])
            shift = (rgb.mean[fed] - rgb.mean[colour]) / rgb.std[colour]
            if (bias := tensors.get(f"{layer}.bias")) is not None:
                tensors[f"{layer}.bias"] = bias + shift * old[:, colour].sum((1, 2))
        tensors[f"{layer}.weight"] = new
    return tensors


def load_weights(
    model: nn.Module, tensors: Tensors, source: str, antialias: bool, new: set[str] | None = None
) -> None:
    """Load `tensors`. All must fit except the `new` ones. Position embeddings are resampled."""
    wanted = {name: value for name, value in model.state_dict().items() if name not in (new or ())}
    if "pos_embed" in tensors and "pos_embed" in wanted:
        tensors = tensors | {"pos_embed": _resampled(tensors["pos_embed"], model, antialias)}
    problems = {
        "missing": sorted(wanted.keys() - tensors.keys()),
        "left over": sorted(tensors.keys() - wanted.keys()),
        "of another shape": [
            n for n in wanted if n in tensors and tensors[n].shape != wanted[n].shape
        ],
    }
    if any(problems.values()):
        counts = [
            f"{len(names)} are {kind} (such as {names[0]})"
            for kind, names in problems.items()
            if names
        ]
        raise SettingsError(
            f"{source} fits only in part: of the model's {len(wanted)} tensors, "
            f"{', '.join(counts)}. Leave the model's keys as these weights have them."
        )
    model.load_state_dict(tensors, strict=False)


def _resampled(positions: Tensor, model: Any, antialias: bool) -> Tensor:
    """Positions that form no square grid stay as they are, and then fail to fit."""
    if positions.ndim != 3 or positions.shape[1] == model.pos_embed.shape[1]:
        return positions
    side = math.isqrt(model.patch_embed.num_patches)
    prefix = model.pos_embed.shape[1] - side**2
    if math.isqrt(max(0, positions.shape[1] - prefix)) ** 2 != positions.shape[1] - prefix:
        return positions
    resampled: Tensor = resample_abs_pos_embed(
        positions, [side, side], num_prefix_tokens=prefix, antialias=antialias
    )
    return resampled
