"""Real runs with a watch on each step, for test_steps.py and test_memory.py.

`python -m watched FUNCTION RANKS JOB` runs FUNCTION(backend, JOB) on each rank.
"""

import dataclasses
import gc
import json
import os
import signal
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from unittest.mock import patch

import torch
from tiny import train_on

from simclr.commands.embed import embed
from simclr.commands.eval import evaluate
from simclr.config.compose import compose_request
from simclr.data.loader import Loader
from simclr.distributed.launch.placement import Job
from simclr.distributed.launch.spawn import launch
from simclr.errors import Interrupted
from simclr.runs.recorder import Recorder
from simclr.training import objectives
from simclr.training.loop import Loop
from simclr.training.memory import plan_memory
from simclr.training.step import Learner
from simclr.training.throughput import Meter

TRACE = os.environ.get("NULL_TRACE")
QUIET = ["eval.every=0", "log.report=false"]
# The default recipe, cut down to what compiles quickly. DDP still needs several buckets.
SMALL = "model.depth=2 model.image_size=64 projector.hidden_dim=512 train.batch_size=16"
SMALL = [*SMALL.split(), "train.steps=32", "log.every=100", "data.workers=1"]
# The recipe chooses this ViT for photos, and a smaller one for the tests' small pictures.
VIT_S16 = ["model.name=vit_small_patch16_224", "model.patch_size=16"]
STEADY = 12  # a step that compiles, logs and saves nothing, after the ten that DDP times


def traced(backend):
    """This rank's collectives and syncs so far, as the stand-in saw them: [call, bytes]."""
    lines = [line.split() for line in Path(TRACE).read_text().splitlines()] if TRACE else []
    own = [line for line in lines if line[0] == f"gpu{backend.device.index}"]
    return [[call, int(size)] for _, _, call, size, _ in own]


def memory_use(learner, done):
    peak, kept = torch.cuda.max_memory_allocated(), learner.phase(done).kept_patches
    size = learner.micro_batch_sizes[kept]
    plan = plan_memory(learner.task, learner.config, kept, learner.backend).peak(size)
    return {"micro-batch": size, "plan": plan, "peak": peak}


@contextmanager
def watching_a_steady_step(backend):
    """Covers the whole turn of the loop, from asking for a batch to asking for the next."""
    seen, wait_for, after_step = {"syncs": 0}, Meter.wait_for, Loop._after_step
    turns = iter(range(1000))

    def begin(meter, batches):
        if next(turns) == STEADY:
            seen["start"] = len(traced(backend))
            torch.cuda.reset_peak_memory_stats()
            torch.cuda.set_sync_debug_mode("default" if TRACE else "error")
        return wait_for(meter, batches)

    def end(loop, *arguments):
        after_step(loop, *arguments)
        if loop.step == STEADY + 1:
            torch.cuda.set_sync_debug_mode("default")
            calls = traced(backend)[seen.pop("start") :]
            seen["syncs"] = sum(call.startswith("sync") for call, _ in calls)
            seen["collectives"] = [each for each in calls if not each[0].startswith("sync")]
            seen["memory"] = memory_use(loop.learner, STEADY)
            seen["trained"] = sum(each.numel() for each in loop.learner.updater.parameters)
            seen["precision"], seen["compiled"] = loop.learner.precision, loop.learner.compiles

    with patch.object(Meter, "wait_for", begin), patch.object(Loop, "_after_step", end):
        yield seen


@contextmanager
def noting_uploads():
    threads, send = [], Loader._send_batch

    def noted(*arguments):
        threads.append(threading.current_thread().name.partition("_")[0])
        return send(*arguments)

    with patch.object(Loader, "_send_batch", noted):
        yield threads


def whole_life(backend, job):
    """Train, stop, resume to the backbone and its report, and use the result."""
    typed = [f"data.root={job['pictures']}", *SMALL, *VIT_S16, *job["typed"]]
    with watching_a_steady_step(backend) as steady, noting_uploads() as threads:
        train_on(backend, *typed, "run_dir=run", "train.stop_at_step=14")
    train_on(backend, *typed, "run_dir=run")

    def use(work, name, *more):
        request = compose_request(["weights=run", job["typed"][0], *more], name)
        work(backend, dataclasses.asdict(request))

    short = ["train.batch_size=8", "train.steps=2", "train.compile=false", "run_dir=tuned"]
    for protocol, *more in (["knn"], ["linear"], ["finetune", *short]):
        use(evaluate, "eval", f"protocol={protocol}", f"out={protocol}.json", *more)
    use(embed, "embed", "out=embeddings.npz")
    results = {"steady": steady, "uploaders": threads}
    if TRACE and backend.world_size > 1:
        results |= misbehave(backend, [*typed, *QUIET, "train.compile=false"])
    return results | {"trace": traced(backend)}


def adapting(backend, job):
    typed = [f"data.root={job['pictures']}", f"model.init={job['start']}", *SMALL, *QUIET]
    typed += ["train.micro_batch_size=4", "projector.warmup=0.04", "train.compile=true"]
    with watching_a_steady_step(backend) as steady:
        train_on(backend, *typed, "run_dir=run", "train.stop_at_step=14")
    return steady


def misbehave(backend, typed):
    results, loss, plain_step = {}, objectives.global_nt_xent, Learner.step
    faults = {
        "item": patch.object(
            objectives, "global_nt_xent", lambda rows, *rest: loss(rows * rows.sum().item(), *rest)
        ),
        "no accumulation": patch.object(backend, "accumulate", lambda *_, **__: nullcontext()),
    }
    for name, fault in faults.items():
        with watching_a_steady_step(backend) as results[name], fault:
            train_on(backend, *typed, f"run_dir={name}", "train.stop_at_step=14")

    def dawdling(learner, views, done, lr):
        """Rank 1 stays in step 4 until rank 0 has launched step 5, and is told to stop in 7."""
        figures = plain_step(learner, views, done, lr)
        results["last step"] = done + 1
        Path(f"rank-{backend.rank}-step-{done + 1}").touch()
        if backend.rank == 1 and done + 1 == 4:
            deadline = time.monotonic() + 30
            while not Path("rank-0-step-5").exists() and time.monotonic() < deadline:
                time.sleep(0.02)
            results["overtaken"] = Path("rank-0-step-5").exists()
        if backend.rank == 1 and done + 1 == 7:
            signal.raise_signal(signal.SIGUSR1)
        return figures

    with patch.object(Learner, "step", dawdling), suppress(Interrupted):
        train_on(backend, *typed, "run_dir=stopped", "log.every=1")
    return results


def peaks(backend, job):
    """For each case and each shape of its schedule: the micro-batch, the plan and the peak."""
    results, plain_step = {}, Learner.step

    def measured(learner, views, done, lr):
        torch.cuda.reset_peak_memory_stats()
        figures = plain_step(learner, views, done, lr)
        if done in (3, 6, 7):  # the last step of each shape
            shapes[str(learner.phase(done).kept_patches)] = memory_use(learner, done)
        return figures

    for name, typed in job["cases"].items():
        shapes = results[name] = {}
        with ExitStack() as stack:
            stack.enter_context(patch.object(Learner, "step", measured))
            for slow in ("prepare_to_save", "save", "export"):
                stack.enter_context(patch.object(Recorder, slow, lambda *_: None))
            gc.collect()
            typed = ["data.root=synthetic", "train.steps=8", "train.compile=false", *typed.split()]
            train_on(backend, *typed, *QUIET, f"run_dir={name}")
    return results


def on_rank(backend, order):
    results = globals()[order["function"]](backend, order["job"])
    Path(f"rank-{backend.rank}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    function, ranks, job = sys.argv[1:]
    order = {"function": function, "job": json.loads(job)}
    launch(Job("watched:on_rank", order, "cuda"), int(ranks))
