"""The arithmetic that a step takes, as a measure of how well a device is used."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from simclr.config import Config
from simclr.distributed.backend import HALF_DTYPES, Backend
from simclr.model.encoder import Encoder
from simclr.model.network import Network
from simclr.training.patch_drop import PatchDrop
from simclr.training.step import resolve_precision


class Work(NamedTuple):
    flops: Callable[[int], float]  # of a step, on all ranks together
    peak: float | None  # what they could do in a second, if that is known


def count_work(network: Network, config: Config, steps: int, backend: Backend) -> Work:
    """Call it before the network moves to its device."""
    patch_drop = PatchDrop.of(network.backbone, config.model.patch_drop, steps)
    size, batch_size = config.model.image_size, config.train.batch_size
    per_image = backend.host.from_first_rank(
        lambda: {kept: flops_per_image(network, size, kept) for kept in patch_drop.counts()}
    )
    in_half = resolve_precision(config.train.precision, backend) in HALF_DTYPES
    peak = backend.peak_flops * backend.world_size if backend.peak_flops and in_half else None
    return Work(lambda step: batch_size * per_image[patch_drop.kept(step)], peak)


def flops_per_image(network: Network, size: int, kept: int | None = None) -> int:
    """Two views, with a backward pass as two forward ones. Call it on the CPU, in fp32.

    Work that is skipped does not count, and neither does work that is done twice to save memory.
    """
    patches = None if kept is None else torch.arange(kept)[None]
    # The counter does not know the CPU's fused attention. Under no_grad, it trips over some models.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        network.eval().projector(Encoder(network.backbone)(torch.zeros(1, 3, size, size), patches))
    network.train()
    return 2 * 3 * int(counter.get_total_flops())
