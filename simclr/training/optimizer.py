"""From gradients to new weights: which parameters train, the schedule, clipping and the step."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import timm.optim
import torch
from timm.layers import PatchEmbed
from torch import Tensor, nn
from torch.optim import Optimizer

from simclr import migrate
from simclr.config.commands import EvalCommandConfig
from simclr.config.schema import Config, LoopConfig, ModelConfig, OptimConfig
from simclr.distributed.backends.base import Backend
from simclr.errors import SettingsError, nearest
from simclr.model.backbone import classifier_of, stem_and_blocks
from simclr.training.muon import Muon

# These are torch's parameter groups, but they hold names, since moving to XLA replaces parameters.
ParameterGroups = list[dict[str, Any]]

# These options come from the current device and settings, and not from the checkpoint.
NOT_RESTORED = ("fused", "foreach", "capturable", "weight_decay")


@dataclass(frozen=True)
class Schedule:
    """Linear warm-up, then a cosine down to 0."""

    peak: float
    warmup_share: float
    steps: int

    @classmethod
    def of(cls, config: LoopConfig, steps_per_epoch: int) -> "Schedule":
        steps = config.train.steps
        if steps is None:
            steps = int(config.train.epochs) * steps_per_epoch
        return cls(config.optim.lr, config.optim.warmup, steps)

    def lr(self, step: int) -> float:
        """Return the learning rate of a step, counting from 0."""
        warmup = round(self.warmup_share * self.steps)
        if step < warmup:
            return self.peak * (step + 1) / warmup
        return self.peak * (1 + math.cos(math.pi * (step - warmup) / (self.steps - warmup))) / 2


def parameter_groups(network: Any, config: LoopConfig) -> ParameterGroups:
    """Which parameters train, and with which options. This freezes all the others."""
    protocol = config.protocol if isinstance(config, EvalCommandConfig) else None
    if protocol == "linear":
        network.requires_grad_(False)
        classifier_of(network).requires_grad_(True)
    if isinstance(config, Config):
        _freeze_early_layers(network.backbone, config.model)
    groups: ParameterGroups = [{"params": _trained(network)}]
    if isinstance(config, Config) and config.projector.lr_scale != 1:
        groups = [
            {"params": _trained(network.backbone)},
            {"params": _trained(network.projector), "lr_scale": config.projector.lr_scale},
        ]
    if isinstance(config, EvalCommandConfig) and protocol == "finetune":
        undecayed: set[str] = getattr(network, "no_weight_decay", set)()
        groups = timm.optim.param_groups_layer_decay(
            network, config.optim.weight_decay, undecayed, layer_decay=config.layer_decay
        )
    names = {parameter: name for name, parameter in network.named_parameters()}
    return [group | {"params": [names[each] for each in group["params"]]} for group in groups]


def _trained(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def _freeze_early_layers(backbone: nn.Module, config: ModelConfig) -> None:
    if config.freeze_patch_embedding:
        # A network without one, such as a ResNet, has nothing to freeze.
        embeddings = [module for module in backbone.modules() if isinstance(module, PatchEmbed)]
        for embedding in embeddings[:1]:
            embedding.requires_grad_(False)
    if config.trained_blocks is None:
        return
    for names in stem_and_blocks(backbone)[: -int(config.trained_blocks)]:
        for name in names:
            backbone.get_parameter(name).requires_grad_(False)
    for layer in backbone.modules():
        if list(layer.parameters()) and not _trained(layer):
            layer.eval()  # A frozen layer also keeps BatchNorm's statistics, and drops nothing.


def check_optimizer(config: OptimConfig) -> None:
    names = [str(name) for name in timm.optim.list_optimizers()]
    if config.name not in names:
        hint = nearest(config.name, names) or " timm.optim.list_optimizers() names them."
        raise SettingsError(f"optim.name={config.name} is not one of timm's optimizers.{hint}")
    if timm.optim.get_optimizer_info(config.name).second_order:
        raise SettingsError(f"optim.name={config.name} needs second derivatives. Choose another.")
    try:
        timm.optim.get_optimizer_class(config.name)
    except (ImportError, AssertionError) as error:
        raise SettingsError(f"optim.name={config.name} is not available here: {error}") from None


def build_optimizer(
    parameters: list[Any], config: OptimConfig, precision: str, backend: Backend
) -> Optimizer:
    options: dict[str, Any] = {"weight_decay": config.weight_decay, backend.adamw_flavour: True}
    if config.name == "adamw":
        return torch.optim.AdamW(parameters, config.lr, **options)
    if config.name == "muon":
        return Muon(parameters, config.lr, precision == "bf16", backend, **options)
    return timm.optim.create_optimizer_v2(parameters, config.name, config.lr, config.weight_decay)


def step_if(allowed: Tensor, optimizer: Optimizer, lr: float, backend: Backend) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr * group.get("lr_scale", 1)
    if optimizer.defaults.get("fused"):
        # The fused kernel reads this flag on the device; GradScaler skips steps the same way.
        vars(optimizer).update(found_inf=(~allowed).float(), grad_scale=None)
        optimizer.step()
    elif optimizer.defaults.get("capturable"):
        _step_and_take_back_unless(allowed, optimizer, backend)
    else:
        backend.flush()
        if allowed.cpu():
            optimizer.step()


def _step_and_take_back_unless(allowed: Tensor, optimizer: Optimizer, backend: Backend) -> None:
    before = {id(tensor): tensor.clone() for tensor in _changed_by_a_step(optimizer)}
    groups = optimizer.param_groups
    rates = [group["lr"] for group in groups]
    for group in groups:
        # Pass the rate as a tensor. A float that rounds to 0 or 1 would become a constant of the
        # graph, and so a new graph would be compiled.
        rate = torch.tensor([group["lr"]], dtype=group["params"][0].dtype)
        group["lr"] = backend.upload(rate)[0]
    optimizer.step()
    for group, stored_rate in zip(groups, rates, strict=True):
        group["lr"] = stored_rate
    for tensor in _changed_by_a_step(optimizer):  # State that this step created falls back to 0.
        tensor.copy_(torch.where(allowed, tensor, before.get(id(tensor), 0)))


def _changed_by_a_step(optimizer: Optimizer) -> list[Tensor]:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return parameters + [value for state in optimizer.state.values() for value in state.values()]


class Updater:
    """Clips the gradients and steps the optimizer, unless the loss or the gradient is not finite.

    All ranks hold the same loss and gradients, so they skip a step together without communicating.
    """

    def __init__(
        self,
        network: nn.Module,
        groups: ParameterGroups,
        config: OptimConfig,
        precision: str,
        backend: Backend,
    ) -> None:
        self.config = config
        self.backend = backend
        self.scaler = torch.amp.GradScaler(backend.device.type, enabled=precision == "fp16")
        self.parameters = _trained(network)
        self._names = [group["params"] for group in groups]
        groups = [
            group | {"params": [network.get_parameter(name) for name in group["params"]]}
            for group in groups
        ]
        self.optimizer = build_optimizer(groups, config, precision, backend)
        # One inf in a forward pass would poison BatchNorm's running statistics for good.
        self.buffers = [(buffer, buffer.clone()) for buffer in network.buffers()]
        self.skipped = torch.zeros((), dtype=torch.int32, device=self.parameters[0].device)
        self.failing = torch.zeros_like(self.skipped)  # This counts the failed steps in a row.

    @torch.no_grad()
    def prepare(self) -> None:
        """Call before the forward pass."""
        self.optimizer.zero_grad()
        for buffer, before in self.buffers:
            before.copy_(buffer)

    @torch.no_grad()
    def apply(self, loss: Tensor, lr: float) -> dict[str, Tensor]:
        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None])
        if self.config.clip_grad_norm:
            nn.utils.clip_grads_with_norm_(self.parameters, self.config.clip_grad_norm, norm)
        finite = loss.isfinite() & norm.isfinite()
        step_if(finite, self.optimizer, lr, self.backend)
        for buffer, before in self.buffers:
            buffer.copy_(torch.where(finite, buffer, before))

        # While a loss scale is still coming down, an overflow of the gradients is no failure.
        expected = loss.isfinite() & (self.scaler.scale(torch.ones_like(loss)) > 1)
        self.scaler.update()
        self.skipped = self.skipped + ~finite
        self.failing = torch.where(finite, 0, self.failing + ~expected)
        return {"grad_norm": norm, "skipped_steps": self.skipped, "failing": self.failing}

    def state_dict(self) -> dict[str, Any]:
        """torch numbers the parameters, and a checkpoint names them."""
        numbered = self.optimizer.state_dict()
        name_at = dict(enumerate(itertools.chain(*self._names)))
        state = {name_at.get(key, key): own for key, own in numbered["state"].items()}
        return {
            "optimizer": {"state": state, "param_groups": self._named(numbered["param_groups"])},
            "scaler": self.scaler.state_dict(),
            "skipped_steps": self.skipped,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        stored = migrate.optimizer_state(state["optimizer"], list(itertools.chain(*self._names)))
        groups = [
            current | {key: value for key, value in options.items() if key not in NOT_RESTORED}
            for current, options in zip(
                self.optimizer.param_groups, stored["param_groups"], strict=True
            )
        ]
        self.optimizer.load_state_dict(stored | {"param_groups": self._named(groups)})
        if state["scaler"]:  # It is empty unless the checkpoint was trained in fp16.
            self.scaler.load_state_dict(state["scaler"])
        self.skipped = state["skipped_steps"].to(self.skipped.device)

    def _named(self, groups: ParameterGroups) -> ParameterGroups:
        pairs = zip(groups, self._names, strict=True)
        return [group | {"params": names} for group, names in pairs]
