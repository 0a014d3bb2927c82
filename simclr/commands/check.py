"""`simclr check`: whether this hardware and launcher compute the step that one CPU process does."""

import socket
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from simclr import log
from simclr.commands.context import Context, command
from simclr.config.schema import Config, DataConfig
from simclr.config.settings import unflatten
from simclr.data.collection import open_splits
from simclr.data.loader import ViewReader
from simclr.data.manifest import build_manifest
from simclr.data.order import Order
from simclr.distributed.backends.base import Backend
from simclr.distributed.backends.cpu import CpuBackend
from simclr.distributed.host import HostChannel
from simclr.distributed.launch.placement import Placement
from simclr.errors import RunError
from simclr.model.backbone import Network
from simclr.training.build import pretraining_task
from simclr.training.compile_watch import CompileWatch
from simclr.training.step import Learner

# This ViT is small, but it exercises every part of a real step.
SETTINGS = {
    "model.name": "vit_tiny_patch16_224",
    "model.image_size": 28,
    "model.patch_size": 7,
    "model.depth": 2,
    "model.width": 48,
    "model.patch_drop": 0.5,
    "projector.hidden_dim": 64,
    "projector.output_dim": 32,
    "loss.temperature": 0.2,
}
# Rounding in fp32 gives relative errors near 1e-5, and a wrong gather or average gives over 0.01.
TOLERANCE = 1e-3
REPEATS = 5


@command
def check(context: Context) -> None:
    backend = context.backend
    _list_ranks(backend)
    if backend.world_size > 1:
        _time_collectives(backend)
    _compare_a_step(backend)


def _list_ranks(backend: Backend) -> None:
    ranks = backend.host.all_gather_objects(
        (socket.gethostname(), backend.describe(), backend.cpus)
    )
    log.row("hosts", f"{len({host for host, _, _ in ranks})}")
    log.row("ranks", str(len(ranks)))
    for rank, (host, device, cpus) in enumerate(ranks):
        log.row(f"rank {rank}", f"host {host}, device {device}, CPUs {cpus}")


def _time_collectives(backend: Backend) -> None:
    gradients = backend.upload(torch.ones(2**22))
    embeddings = backend.upload(torch.ones(128, 256))
    of_all_ranks = backend.upload(torch.ones(backend.world_size, 128, 256))
    collectives: dict[str, tuple[Callable[[Tensor], Tensor], Tensor]] = {
        "all-reduce": (backend.sum_tensor, gradients),
        "all-gather": (backend.stack_tensor, embeddings),
        "reduce-scatter": (backend.own_part_of_sum, of_all_ranks),
        "host all-gather": (backend.host.stack_tensor, torch.ones(256)),
    }
    for name, (collective, tensor) in collectives.items():
        seconds = []
        for _ in range(1 + REPEATS):  # The first call does not count: it connects or compiles.
            backend.host.raise_if_stopped()
            began = time.perf_counter()
            result = collective(tensor)
            total = result.sum()
            backend.flush()
            total.cpu()  # This waits for the device.
            seconds.append(time.perf_counter() - began)
        took = 1000 * statistics.median(seconds[1:])
        log.row("time", f"{name} of {tensor.nbytes // 1024:,} KiB a rank: {took:.2f} ms")


def _compare_a_step(backend: Backend) -> None:
    host = backend.host
    local = 8 if backend.world_size < 4 else 2
    batch_size = local * backend.world_size
    settings = SETTINGS | {"train.batch_size": batch_size}
    learner = _learner(settings | {"train.precision": "fp32"}, local // 2, backend)
    learner.warn_if_uncompiled()
    how = "in fp32, compiled," if learner.compiles else "in fp32"
    log.row("step", f"{batch_size} images {how} with two micro-batches a rank")
    with CompileWatch(learner.compiles, backend).step():
        ours = _loss_and_gradient(learner)

    def on_one_cpu() -> list[Tensor]:
        cpu = CpuBackend(Placement(), HostChannel(), torch.device("cpu"))
        return _loss_and_gradient(_learner(settings | {"train.precision": "fp64"}, batch_size, cpu))

    expected = host.from_first_rank(on_one_cpu)
    errors = [
        (own - right).norm() / right.norm() for own, right in zip(ours, expected, strict=True)
    ]
    by_rank = host.all_gather(torch.stack(errors)).nan_to_num(torch.inf)
    for name, of_ranks in zip(("loss", "gradients"), by_rank.T, strict=True):
        log.row(name, f"off by {of_ranks.max():.1e} at most, relative to one CPU in fp64")
    if wrong := (by_rank > TOLERANCE).any(1).nonzero().flatten().tolist():
        raise RunError(
            f"The step differs from the CPU's by more than {TOLERANCE:g} on {len(wrong)} of "
            f"{backend.world_size} ranks, such as rank {wrong[0]}. Do not train like this. Check "
            "again with one process, and then on one host, to tell the device from the network."
        )
    log.info("All ranks agree with the CPU.")


def _learner(settings: dict[str, Any], micro_batch_size: int, backend: Backend) -> Learner:
    config = unflatten(settings, Config)
    network = Network(config.model, config.projector, config.seed)
    task = pretraining_task(network, config)
    sizes = dict.fromkeys(task.patch_drop.counts(), micro_batch_size)
    return Learner(task, config, sizes, 1, backend)


def _loss_and_gradient(learner: Learner) -> list[Tensor]:
    """Return this rank's copy of the whole batch's loss and flattened gradient, on the CPU."""
    config = learner.config
    backend = learner.backend
    sample = open_splits(build_manifest(DataConfig()), DataConfig())["train"]
    order = Order(config.seed, len(sample), config.train.batch_size)
    reader = ViewReader(sample, order, config.augment, learner.task.views, learner.dtype)
    local = config.train.batch_size // backend.world_size
    views, _ = reader((0, range(backend.rank * local, (backend.rank + 1) * local)))
    loss = backend.all_reduce(learner.backpropagate(backend.upload(views), 0)["loss"], "mean")
    gradients = [parameter.grad for parameter in learner.network.parameters()]
    gradient = torch.cat([each.flatten() for each in gradients if each is not None])
    backend.flush()
    return [loss.cpu().double(), gradient.cpu().double()]
