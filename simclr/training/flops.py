"""The arithmetic that a step takes, as a measure of how well a device is used."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from simclr.model.encoder import Encoder
from simclr.model.network import Network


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
