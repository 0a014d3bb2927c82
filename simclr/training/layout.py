"""How a run is laid on this hardware: micro-batch size, threads and loader workers."""

import os
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from simclr.config import Config
from simclr.distributed.backend import Backend
from simclr.distributed.batch_norm import has_batch_norm
from simclr.errors import SettingsError
from simclr.model.network import Network
from simclr.training.step import resolve_precision

# Against fp32. Under autocast, the residual stream and the normalisations stay in fp32.
ACTIVATION_SCALE = {"bf16": 0.65, "fp16": 0.65, "fp32": 1.0, "fp64": 2.0}
# Room for the gradients of activations, the augmentation's temporaries and fragmentation.
HEADROOM = 1.3


@dataclass(frozen=True)
class Layout:
    device: str
    world_size: int
    micro_batch_size: int
    threads: int
    workers: int


def choose_layout(
    config: Config, network: Network, stored: dict[str, Any] | None, backend: Backend
) -> Layout:
    local = config.train.batch_size // backend.world_size
    threads = (
        torch.get_num_threads() if "OMP_NUM_THREADS" in os.environ else backend.default_threads()
    )
    micro = config.train.micro_batch_size
    if has_batch_norm(network.backbone):
        if isinstance(micro, int) and micro < local:
            raise SettingsError(
                f"train.micro_batch_size={micro} would not be exact: {config.model.name} has "
                "BatchNorm, which needs the whole batch at once. Use train.micro_batch_size=auto, "
                "with more processes or a lower train.batch_size if memory is short."
            )
        micro = local
    if stored and (stored["device"], stored["world_size"]) == (
        backend.device.type,
        backend.world_size,
    ):
        # Both change the rounding, so an exact resume must keep them.
        threads = stored["threads"]
        micro = stored["micro_batch_size"] if micro == "auto" else micro
    if not isinstance(micro, int):
        micro = estimate_micro_batch(config, network, backend)
    # Ranks agree on the least, so that rank 0's checkpoint speaks for all of them.
    micro, threads = backend.host.all_gather(torch.tensor([micro, threads])).amin(0).tolist()
    workers = (
        config.data.workers if isinstance(config.data.workers, int) else backend.default_workers()
    )
    return Layout(backend.device.type, backend.world_size, min(int(micro), local), threads, workers)


def estimate_micro_batch(config: Config, network: Network, backend: Backend) -> int:
    """The most images that fit in one pass, evened out over the passes that this takes."""
    precision = resolve_precision(config.train.precision, backend)
    number_bytes = 8 if precision == "fp64" else 4
    batch, size = config.train.batch_size, config.model.image_size
    local = batch // backend.world_size
    # Weights, gradients, two moments, and DDP's buckets or autocast's copies.
    fixed = 5 * number_bytes * sum(parameter.numel() for parameter in network.parameters())
    fixed += 3 * 2 * local * 3 * size**2  # this batch, the next one's chunks, and those joined
    fixed += 4 * number_bytes * 2 * local * 2 * batch  # logits, softmax and their gradients
    fixed += (
        6 * number_bytes * 2 * local * config.projector.hidden_layers * config.projector.hidden_dim
    )
    per_image = 2 * _saved_bytes(network.backbone, size) * ACTIVATION_SCALE[precision] * HEADROOM
    fits = max(1, int((backend.memory() - fixed) / per_image))
    passes = -(-local // fits)
    return -(-local // passes)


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
