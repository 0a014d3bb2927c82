"""What each launch of real processes does for test_same_run.py: many things, for one import."""

import dataclasses
from collections import namedtuple
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
from reference import first_batch, learner_on, outcome, tiny_config
from tiny import ADAPT, BANDS, FAST, MULTI_CROP, STRUCTURED, overrides, train_on

from simclr.commands.check import check
from simclr.commands.compare import compare
from simclr.commands.embed import embed
from simclr.commands.eval import evaluate
from simclr.config.compose import compose_request
from simclr.errors import RunError
from simclr.training.step import Learner

RESNET = [
    "model.name=test_resnet",
    *(f"model.{key}=null" for key in ("patch_size", "depth", "width", "heads")),
    "model.image_size=48",
]
EFFICIENTNET = [*RESNET, "model.name=test_efficientnet"]  # its BatchNorm holds the activation
# In fp32, where any change in the order of a sum shows, and with dropout and evaluation.
EXACT = ["train.precision=fp32", "model.drop_path=0.2", "train.micro_batch_size=2", "eval.every=6"]
EXACT += [*FAST, *MULTI_CROP, STRUCTURED]
STOPS = (2, 7, 12)  # in warm-up, mid-epoch and at an epoch's end

Pair = namedtuple("Pair", "first second")


def faults(backend):
    def detached_gather(rows):
        return backend.stack_tensor(rows.detach()).flatten(0, 1)

    def own_slice(stacked):
        return stacked[backend.rank]

    def mean_for_sum(stacked):
        return backend.sum_tensor(stacked)[backend.rank] / backend.world_size

    return {
        "detached gather": patch.object(backend, "gather_with_gradients", detached_gather),
        "no reduction in backward": patch.object(backend, "own_part_of_sum", own_slice),
        "a factor of the world size": patch.object(backend, "own_part_of_sum", mean_for_sum),
        "per-rank BatchNorm": patch.object(backend, "mean_with_gradients", lambda value: value),
    }


def one_step(backend, config, micro_batch_size, fault=None):
    local = config.train.batch_size // backend.world_size
    learner = learner_on(backend, config, micro_batch_size)
    rows = range(backend.rank * local, (backend.rank + 1) * local)
    views = backend.upload(first_batch(config, rows, learner.dtype))
    with fault or nullcontext():
        loss = learner.backpropagate(views, 0)["loss"]
    return outcome(learner.network, backend.all_reduce(loss, "mean"))


def gradients(backend, pictures):
    config, local = tiny_config(pictures), 12 // backend.world_size
    results = {
        "whole": one_step(backend, config, local),
        "uneven pieces": one_step(backend, config, local - 1),
        "single images": one_step(backend, config, 1),
        "multi-crop": one_step(backend, tiny_config(pictures, *MULTI_CROP), local - 1),
        "resnet": one_step(backend, tiny_config(pictures, *RESNET), local),
        "efficientnet": one_step(backend, tiny_config(pictures, *EFFICIENTNET), local),
    }
    return results | {
        name: one_step(backend, config, local - 1, fault) for name, fault in faults(backend).items()
    }


def collectives(channel, upload=lambda tree: tree):
    rank, last = channel.rank, channel.world_size - 1
    tree = {"a": torch.tensor(rank + 2.0), "b": [(torch.tensor([rank, 7]), "text")]}
    if rank % 2:
        tree = dict(reversed(tree.items()))
    tree = upload(tree)
    return {
        "sum": channel.all_reduce(tree),
        "mean": channel.all_reduce(Pair(tree["a"], None), "mean").first,
        "all_gather": channel.all_gather(tree),
        "broadcast": channel.broadcast(tree, root=last),
    }


def expected_collectives(rank, world_size):
    ranks, last = range(world_size), world_size - 1
    total = {"a": sum(ranks) + 2 * world_size, "b": [([sum(ranks), 7 * world_size], "text")]}
    stacked = {"a": [each + 2 for each in ranks], "b": [([[each, 7] for each in ranks], "text")]}
    return {
        "sum": total,
        "mean": (world_size + 3) / 2,
        "all_gather": stacked,
        "broadcast": {"a": world_size + 1, "b": [([last, 7], "text")]},
    }


def one_rank_fails_at_step_3(backend):
    backpropagate = Learner.backpropagate

    def poisoned(learner, views, step):
        if step == 2 and backend.rank == backend.world_size - 1:
            views = views._replace(augmentations=views.augmentations * torch.nan)
        return backpropagate(learner, views, step)

    return patch.object(Learner, "backpropagate", poisoned)


def use_the_weights(backend, job, out):
    def call(work, name, *typed):
        common = [f"weights={job['weights']}", f"data.root={job['arrays']}", "train.precision=fp64"]
        request = compose_request([*common, "train.micro_batch_size=7", *typed], name)
        work(backend, dataclasses.asdict(request))

    short = ["train.batch_size=24", "train.steps=4", f"run_dir={out / 'tuned'}"]
    for protocol, *more in (["knn"], ["linear"], ["finetune", *short]):
        call(evaluate, "eval", f"protocol={protocol}", f"out={out / protocol}.json", *more)
    if backend.world_size < 3:
        few = [f"data.root={job['pictures']}", "label_fraction=0.2"]
        with patch("simclr.evaluation.probe.ITERATIONS", 5):  # Each one is a collective.
            call(compare, "compare", f"out={out / 'compare.json'}", *few)
    call(embed, "embed", f"out={out / 'embeddings.npz'}")


def verdicts_of_check(backend):
    verdicts = {}
    for name, fault in ({"sound": nullcontext()} | faults(backend)).items():
        try:
            with fault, patch("simclr.commands.check.REPEATS", 1):
                verdicts[name] = check(backend, dataclasses.asdict(compose_request([], "check")))
        except RunError as error:
            verdicts[name] = str(error)
    return verdicts


def everything(backend, job):
    pictures, out = job["pictures"], Path(job["out"])

    def train(name, *more):
        train_on(backend, *overrides(pictures, out / name, *more))

    train("whole", "eval.every=10", f"log.report={backend.world_size == 2}")
    train("pieces", "train.micro_batch_size=2", f"data.workers={backend.world_size % 3}")
    layout = [f"train.micro_batch_size={2 if backend.world_size > 1 else 12}"]
    workers = f"data.workers={int(backend.world_size == 2)}"
    train("fast", *FAST, *MULTI_CROP, STRUCTURED, *layout, workers)
    train("bands", *BANDS, *layout, workers)
    train("exact", *EXACT)
    for stop in STOPS:
        train("exact-resumed", *EXACT, f"train.stop_at_step={stop}")
    train("exact-resumed", *EXACT)
    if backend.world_size < 3:
        adapt = [*ADAPT, f"model.init={job['weights']}", "eval.every=10", *layout]
        train("adapted", *adapt)
        train("adapted-resumed", *adapt, "train.stop_at_step=3")  # while the projector is alone
        train("adapted-resumed", *adapt)
    train("handed-over", "train.stop_at_step=7")
    train("messy", f"data.root={job['messy']}", "train.steps=5")
    if backend.world_size < 4:
        use_the_weights(backend, job, out)
    if job["take_over"]:
        train(job["take_over"])
    with one_rank_fails_at_step_3(backend):
        train("poisoned", "train.steps=4", "checkpoint.every=1")
    results = {
        "gradients": gradients(backend, pictures),
        "check": verdicts_of_check(backend) if backend.world_size == 2 else None,
        "device": collectives(backend),
        "host": collectives(backend.host),
        "objects": backend.host.all_gather_objects("x" * backend.rank),
    }
    torch.save(results, out / f"rank-{backend.rank}.pt")
