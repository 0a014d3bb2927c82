"""What runs on XLA's CPU replicas, which are threads of one process."""

import os
import sys
import threading
from pathlib import Path
from unittest.mock import patch

import torch
import torch_xla
import torch_xla.debug.metrics as xla_metrics
import torch_xla.runtime as xr
from on_ranks import collectives

from simclr.commands.check import check
from simclr.commands.train import train as train_command
from simclr.data.loader import Batch
from simclr.distributed.collectives import map_tensors
from simclr.training.step import Learner

REPLICAS = int(os.environ["CPU_NUM_DEVICES"])

# CPU replicas' collectives pair up only inside one executable. Taking turns lets the first
# replica compile it, and the others find it in the cache. A TPU needs none of this.
turn, plain_sync, ordinal = (
    threading.Barrier(REPLICAS, timeout=300),
    torch_xla.sync,
    xr.global_ordinal,
)


def sync_in_turns():
    turn.wait()
    for replica in range(REPLICAS):
        if replica == ordinal():
            plain_sync()
        turn.wait()


torch_xla.sync = sync_in_turns
# As on a pod, rank 0 is not the first device.
xr.global_ordinal = lambda: REPLICAS - 1 - ordinal()

mine = threading.local()
plain_step = Learner.step
# A capturable AdamW counts its steps in fp32 even for fp64 weights. That rounds its bias
# correction by 1e-5, which would hide any smaller difference from the CPU.
sys.modules["torch.optim.adam"]._get_scalar_dtype = lambda **_: (
    torch.float64 if getattr(mine, "is_fp64", False) else torch.float32
)


def counts():
    names = ("CompileTime", "TransferFromDeviceTime")
    return [(xla_metrics.metric_data(name) or [0])[0] for name in names]


def watched_step(learner, views, done, lr):
    if done == mine.poisoned and learner.backend.rank == REPLICAS - 1:
        views = Batch(views.crops, learner.backend.upload(torch.full(views[1].shape, torch.nan)))
    elif done == mine.poisoned:  # the same graph on all replicas
        views = Batch(views.crops, learner.backend.upload(torch.zeros(views[1].shape)))
    turn.wait()  # the counters are the process's
    before = counts()
    turn.wait()
    figures = plain_step(learner, views, done, lr)
    torch_xla._XLAC._xla_wait_device_ops([])
    turn.wait()
    after = counts()
    turn.wait()
    mine.steps.append({"graphs": after[0], "reads": after[1] - before[1]})
    mine.learner = learner
    if len(mine.steps) == 1:
        named = [each for each in learner.network.named_parameters() if each[1].grad is not None]
        mine.first = {"loss": figures["loss"].cpu(), **{name: p.grad.cpu() for name, p in named}}
    return figures


Learner.step = watched_step


def train(backend, request, poisoned=None):
    mine.steps, mine.poisoned = [], poisoned
    mine.is_fp64 = request["settings"]["train.precision"] == "fp64"
    if backend.rank:  # as if the other hosts could not see the folder
        request = request | {"settings": request["settings"] | {"run_dir": "/dev/null/run"}}
    train_command(backend, request)
    weights = map_tensors(torch.Tensor.cpu, dict(mine.learner.network.state_dict()))
    return {"first": mine.first, "weights": weights, "steps": mine.steps}


def everything(backend, job):
    def own_slice(stacked):
        return stacked.index_select(0, backend.rank_on_device)[0]

    results = {}
    for name, request in job["runs"].items():
        if name == "slice only":
            with patch.object(backend, "own_part_of_sum", own_slice):
                results[name] = train(backend, request)
        else:
            results[name] = train(backend, request, poisoned=job["poisoned"].get(name))
    if REPLICAS == 2:
        check(backend, job["check"])  # raises unless it agrees with the CPU
        rows = backend.upload(torch.ones(REPLICAS, 4))
        both = [backend.stack_tensor(rows), backend.own_part_of_sum(rows)]
        results["program"] = torch_xla._XLAC._get_xla_tensors_hlo(both)
        backend.flush()
    results["fallbacks"] = list(xla_metrics.executed_fallback_ops())
    on_device = collectives(backend, backend.upload)
    backend.flush()
    results["collectives"] = map_tensors(lambda tensor: tensor.cpu().tolist(), on_device)
    torch.save(results, Path(job["out"], f"rank-{backend.rank}.pt"))


def endless(backend, request):
    train(backend, request)


def last_rank_fails(backend, _):
    if backend.rank == REPLICAS - 1:
        raise ZeroDivisionError("the cause")
    backend.flush()
