"""How long a ViT-B/16 checkpoint holds up training, in the background and blocking.

python benchmarks/checkpoint_pause.py FOLDER   # on the disk that you want to measure
"""

import functools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from simclr.config.compose import compose_request
from simclr.config.schema import Config
from simclr.config.settings import unflatten
from simclr.model.backbone import Network
from simclr.runs.checkpoints import save_sealed
from simclr.runs.recorder import BackgroundSaver
from simclr.training.step import Checkpoint

ROUNDS = 5


def published_state() -> Checkpoint:
    config = unflatten(compose_request(["recipe=imagenet_vit_b16"]).settings, Config)
    network = Network(config.model, config.projector, config.seed)
    optimizer = torch.optim.AdamW(network.parameters())
    for parameter in network.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    return {"model": network.state_dict(), "optimizer": optimizer.state_dict()}


def seconds(action: Callable[[], None]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def main(folder: str) -> None:
    state, saver = published_state(), BackgroundSaver()
    saver.reserve(state)  # as the loop does after its first step
    saver.wait()
    blocking, background = [], []
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        path = Path(scratch, "checkpoint.pt")
        write = functools.partial(save_sealed, path=path)
        for _ in range(ROUNDS):
            blocking.append(seconds(lambda: write(state)))
            background.append(seconds(lambda: saver.save(state, write)))
            saver.wait()
        print(f"{path.stat().st_size / 1e9:.2f} GB, medians of {ROUNDS} rounds")
    whole, pause = statistics.median(blocking), statistics.median(background)
    print(f"blocking {whole:.2f} s; in the background {pause:.2f} s, {pause / whole:.0%} of that")
    print(f"the longest pause was {max(background):.2f} s")


if __name__ == "__main__":
    main(sys.argv[1])
