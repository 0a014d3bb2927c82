"""Starting, watching and ending the tests' own processes."""

import gc
import importlib
import multiprocessing
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from simclr.distributed.launch.placement import Placement
from simclr.distributed.launch.rank import run_rank


def require(*programs):
    path = f"{os.environ['PATH']}:/usr/sbin"
    if missing := [program for program in programs if not shutil.which(program, path=path)]:
        unavailable(f"{', '.join(missing)} is not installed")


def module(name):
    try:
        return importlib.import_module(name)
    except ImportError as error:
        unavailable(str(error))


def unavailable(reason):
    (pytest.fail if os.environ.get("REQUIRE_ALL_TESTS") else pytest.skip)(reason)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def steps_logged(folder):
    path = Path(folder, "metrics.jsonl")
    return path.read_text().count('"loss"') if path.exists() else 0


@contextmanager
def running(arguments, output="output", **options):
    with open(output, "w") as file:
        process = psutil.Popen(
            [str(argument) for argument in arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=file,
            start_new_session=True,
            **options,
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            for member in family(process):
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()


def family(process):
    return [process, *process.children(recursive=True)]


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def forks():
    """Makes processes that have torch imported already, which saves seconds for each."""
    context = multiprocessing.get_context("forkserver")
    late = ["torch._dynamo", "torch.utils.tensorboard", "scipy.stats"]
    context.set_forkserver_preload(["simclr.commands.train", "pytest", *late])
    return context


def _as_rank(job, placement, environment):
    multiprocessing.set_start_method("fork", force=True)  # or each worker would import torch
    os.environ.update(environment)
    gc.set_threshold(100_000)  # Each full collection walks through all of torch.
    run_rank(job, placement)


def launch_forked(job, ranks):
    """Real ranks, without the launcher's new interpreter for each."""
    where = {"address": "127.0.0.1", "port": free_port()}
    places = [Placement("simclr", rank, ranks, rank, ranks, **where) for rank in range(ranks)]
    processes = [forks().Process(target=_as_rank, args=(job, p, dict(os.environ))) for p in places]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * ranks
