"""The network that the settings describe: a timm backbone, and SimCLR's projector."""

import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import timm
import torch
from torch import nn

from simclr.config.schema import ModelConfig, ProjectorConfig
from simclr.errors import SettingsError, nearest

TIMM_ARGUMENTS = {
    "patch_size": "patch_size",
    "depth": "depth",
    "width": "embed_dim",
    "heads": "num_heads",
    "drop_path": "drop_path_rate",
}


_global_generator = threading.Lock()  # Ranks may be threads of one process.


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the modules built in this block. Built on the CPU in fp32, they match on any device."""
    with _global_generator:
        torch.default_generator.manual_seed(seed)
        yield


def check_architecture(config: ModelConfig) -> None:
    if not timm.is_model(config.name):
        hint = nearest(config.name, timm.list_models()) or " timm.list_models() names them."
        raise SettingsError(f"model.name={config.name} is not a timm architecture.{hint}")


def architecture(config: ModelConfig) -> str:
    return config.name.partition(".")[0]  # What follows a dot names pretrained weights.


def timm_arguments(config: ModelConfig) -> dict[str, Any]:
    """All that timm needs, beside the architecture's name, to build the same network again."""
    values = {theirs: getattr(config, ours) for ours, theirs in TIMM_ARGUMENTS.items()}
    arguments = dict(config.timm_arguments or {})
    arguments |= {name: value for name, value in values.items() if value}
    if has_fixed_size(architecture(config)):
        arguments["img_size"] = config.image_size
    if len(config.mean) != 3:
        arguments["in_chans"] = len(config.mean)
    return arguments


def has_fixed_size(name: str) -> bool:
    defaults = timm.models.get_pretrained_cfg(name)
    return defaults is None or defaults.fixed_input_size


def patch_size(name: str, arguments: dict[str, Any]) -> int:
    """The side of an architecture's patches, or 1 if it has none. timm puts it into the name."""
    named = re.search(r"_p(?:atch)?(\d+)", name)
    size = arguments.get("patch_size") or (int(named[1]) if named else 1)
    return size if isinstance(size, int) else int(size[0])


def size_problem(name: str, arguments: dict[str, Any], size: int) -> str | None:
    """A model ignores the pixels that fill no whole patch."""
    patch = patch_size(name, arguments)
    if size % patch == 0:
        return None
    below = max(patch, size - size % patch)
    return (
        f"The patches of {patch} px do not divide model.image_size={size}. "
        f"Use {below} or {below + patch}."
    )


def build_backbone(config: ModelConfig) -> nn.Module:
    """Maps (n, channels, H, W) images to (n, D) features."""
    with _explaining_timm(config):
        backbone = timm.create_model(architecture(config), num_classes=0, **timm_arguments(config))
        feature_size(backbone, config)
    return backbone


def outline(config: ModelConfig) -> nn.Module:
    """The backbone's layers without any weights, which takes no time to build."""
    with _explaining_timm(config), torch.device("meta"):
        return timm.create_model(architecture(config), num_classes=0, **timm_arguments(config))


@contextmanager
def _explaining_timm(config: ModelConfig) -> Iterator[None]:
    check_architecture(config)
    try:
        yield
    except (TypeError, ValueError, AssertionError, RuntimeError) as error:
        keys = ("image_size", *TIMM_ARGUMENTS, "timm_arguments")
        settings = ", ".join(
            f"model.{key}={getattr(config, key)}" for key in keys if getattr(config, key)
        )
        raise SettingsError(
            f"timm cannot run model.name={config.name} with {settings}: {error}. Set any key that "
            "this architecture does not have to null, or choose a model.image_size that it takes."
        ) from None


@torch.no_grad()
def feature_size(backbone: nn.Module, config: ModelConfig) -> int:
    """Measure it with a forward pass, because timm's attributes differ between families."""
    with evaluating(backbone):
        features = backbone(torch.zeros(1, len(config.mean), config.image_size, config.image_size))
    return int(features.shape[1])


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Use eval mode in this block. Afterwards each layer has its own again, as frozen ones need."""
    modes = {layer: layer.training for layer in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode


@contextmanager
def output_sizes(model: nn.Module) -> Iterator[list[int]]:
    """Collect the bytes of each layer's output in this block, which runs in eval mode."""
    sizes = [0]

    def note(_module: nn.Module, _inputs: Any, output: Any) -> None:
        sizes.append(output.nbytes if isinstance(output, torch.Tensor) else 0)

    with ExitStack() as stack, evaluating(model):
        for module in model.modules():
            stack.enter_context(module.register_forward_hook(note))
        yield sizes


def stem_and_blocks(backbone: Any) -> list[list[str]]:
    """The parameters' names: a list for the stem, then one for each block with what follows it."""
    if not hasattr(backbone, "group_matcher"):
        return [[], [name for name, _ in backbone.named_parameters()]]
    matcher = backbone.group_matcher()
    layers: list[list[str]] = list(timm.models.group_parameters(backbone, matcher).values())
    # timm puts what it takes for a head, such as a norm after the pooling, into a group of its own.
    if len(layers) > 2 and not any(re.search(r"\.\d+\.", name) for name in layers[-1]):
        head = layers.pop()
        layers[-1] += head
    return layers


def classifier_of(model: Any) -> nn.Module:
    heads = model.get_classifier()  # A distilled model has two.
    return nn.ModuleList(heads if isinstance(heads, tuple) else [heads])


class Network(nn.Module):
    """Holds the backbone and the projector. It has no `forward`: a step calls them in turn."""

    def __init__(self, model: ModelConfig, projector: ProjectorConfig, seed: int) -> None:
        super().__init__()
        with seeded(seed):
            self.backbone = build_backbone(model)
            backbone: Any = self.backbone
            of_patch = backbone.embed_dim if projector.sees_patches else 0
            self.projector = _projector(feature_size(backbone, model) + of_patch, projector)


def _projector(width: int, config: ProjectorConfig) -> nn.Sequential:
    layers: list[nn.Module] = []
    for _ in range(config.hidden_layers):
        linear = nn.Linear(width, config.hidden_dim, bias=False)
        layers += [linear, nn.BatchNorm1d(config.hidden_dim), nn.ReLU()]
        width = config.hidden_dim
    return nn.Sequential(*layers, nn.Linear(width, config.output_dim))
