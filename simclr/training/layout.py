"""How a run is laid on this hardware: micro-batch size, threads and loader workers."""

import os
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from simclr.config import Config, DataConfig, LoopConfig
from simclr.distributed.backend import Backend
from simclr.distributed.batch_norm import has_batch_norm
from simclr.errors import SettingsError
from simclr.model.encoder import is_vit
from simclr.model.network import Network
from simclr.training.step import dtype_of, resolve_precision

# Against fp32. Under autocast, the residual stream and the normalisations stay in fp32.
ACTIVATION_SCALE = {"bf16": 0.65, "fp16": 0.65, "fp32": 1.0, "fp64": 2.0}
# Room for the gradients of activations, the augmentation's temporaries and fragmentation.
HEADROOM = 1.3
# Only the blocks' inputs are measured then. The block that is run again holds about as much.
CHECKPOINTED_SCALE = 2.5


@dataclass(frozen=True)
class Layout:
    device: str
    world_size: int
    micro_batch_size: int
    threads: int
    workers: int


@dataclass(frozen=True)
class Workload:
    network: nn.Module
    backbone: nn.Module  # the part that is run in pieces
    image_size: int
    views: int = 1
    head_numbers: int = 0  # what the rest holds for each view
    frozen: bool = False

    @classmethod
    def of_pretraining(cls, network: Network, config: Config) -> "Workload":
        hidden = 6 * config.projector.hidden_layers * config.projector.hidden_dim
        return cls(network, network.backbone, config.model.image_size, 2, hidden)


def default_threads(backend: Backend) -> int:
    return torch.get_num_threads() if "OMP_NUM_THREADS" in os.environ else backend.default_threads()


def resolve_workers(config: DataConfig, backend: Backend) -> int:
    return config.workers if isinstance(config.workers, int) else backend.default_workers()


def choose_layout(
    config: LoopConfig, workload: Workload, stored: dict[str, Any] | None, backend: Backend
) -> Layout:
    local = config.train.batch_size // backend.world_size
    threads, micro = default_threads(backend), config.train.micro_batch_size
    if has_batch_norm(workload.backbone) and not workload.frozen:
        if isinstance(micro, int) and micro < local:
            raise SettingsError(
                f"train.micro_batch_size={micro} would not be exact: this backbone has "
                "BatchNorm, which needs the whole batch at once. Use train.micro_batch_size=auto, "
                "with more processes or a lower train.batch_size if memory is short."
            )
        micro = local
    if config.train.activation_checkpointing:
        _checkpoint_activations(workload.backbone, backend)
    hardware = backend.device.type, backend.world_size
    if stored and (stored["device"], stored["world_size"]) == hardware:
        # Both change the rounding, so an exact resume must keep them.
        threads = stored["threads"]
        if micro == "auto":
            micro = stored["micro_batch_size"]
            if stored["device"] != "cpu":  # the next job may get a smaller model of that device
                micro = min(micro, estimate_micro_batch(config, workload, backend))
    if not isinstance(micro, int):
        micro = estimate_micro_batch(config, workload, backend)
    # Ranks agree on the least, so that rank 0's checkpoint speaks for all of them.
    micro, threads = backend.host.all_gather(torch.tensor([micro, threads])).amin(0).tolist()
    return Layout(*hardware, min(int(micro), local), threads, resolve_workers(config.data, backend))


def estimate_micro_batch(config: LoopConfig, workload: Workload, backend: Backend) -> int:
    """The most images that fit in one pass, evened out over the passes that this takes."""
    precision = resolve_precision(config.train.precision, backend)
    number_bytes, size = dtype_of(precision).itemsize, workload.image_size
    local = config.train.batch_size // backend.world_size
    # Weights, gradients, two moments, and DDP's buckets or autocast's copies.
    fixed = 5 * number_bytes * sum(parameter.numel() for parameter in workload.network.parameters())
    pixels = 3 * 3 * size**2  # this batch, the next, and the loader's slots
    fixed += workload.views * local * (pixels + number_bytes * workload.head_numbers)
    # Where nothing is saved, as in a frozen backbone, one layer's temporaries remain.
    per_view = max(_saved_bytes(workload.backbone, size), 32 * pixels) * ACTIVATION_SCALE[precision]
    if config.train.activation_checkpointing:
        per_view *= CHECKPOINTED_SCALE
    fits = max(1, int((backend.memory() - fixed) / (workload.views * per_view * HEADROOM)))
    passes = -(-local // fits)
    return -(-local // passes)


def _checkpoint_activations(backbone: Any, backend: Backend) -> None:
    if not (backend.checkpoints_activations and is_vit(backbone)):
        raise SettingsError(
            "train.activation_checkpointing=true needs timm's VisionTransformer, on a CPU or GPU. "
            "Drop it: a lower train.micro_batch_size saves memory too."
        )
    backbone.set_grad_checkpointing()


def _saved_bytes(backbone: nn.Module, size: int) -> int:
    """What autograd keeps of one view's forward pass, on the CPU in fp32."""
    saved: dict[int, torch.UntypedStorage] = {}

    def note(tensor: Tensor) -> None:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
        backbone.eval()(torch.zeros(1, 3, size, size))  # so that it draws no random numbers
    backbone.train()
    for parameter in backbone.parameters():
        saved.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in saved.values())
