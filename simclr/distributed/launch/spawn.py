"""Run a function on every rank of this task: here, or in a process for each device."""

import json
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from typing import IO, Any

from simclr.distributed.launch import signals
from simclr.distributed.launch.placement import Job, Placement, find_placement
from simclr.errors import Crash, Interrupted, LostPeer, RunError, SettingsError

# After one rank has failed, the others get this long to say what they know.
GRACE_SECONDS = 3


def launch(job: Job, nproc: int | None) -> Any:
    """Run the job, and return the result of this task's first rank."""
    placement = find_placement(os.environ)
    if job.alone and placement.world_size > 1:
        raise SettingsError(
            "This command runs as one process that uses all CPUs, but the launcher has started "
            "several. Start it only once."
        )
    if placement.launcher == "torchrun":
        if nproc not in (None, 1, placement.local_size):
            raise SettingsError(f"Drop launch.nproc={nproc}: torchrun has started the processes.")
        nproc = 1
    with signals.listening():
        if job.device != "cpu":
            from simclr.distributed.backends.choose import backend_class, choose_device

            device, count = choose_device(job.device)
            starts_own_ranks = backend_class(device).starts_own_ranks
            if device == "cuda" and (nproc or 0) > count:
                raise SettingsError(
                    f"launch.nproc={nproc} needs a GPU for each process, but only {count} are "
                    "visible. Lower it, or leave it out."
                )
            job = replace(job, device=device)
            # With --gpu-bind=none, a task also sees other tasks' GPUs, so the counts differ.
            if count == placement.gpus_per_task:
                placement = replace(placement, owns_its_gpus=True)
            if starts_own_ranks:
                if nproc not in (None, count) or not placement.owns_its_gpus:
                    raise SettingsError(
                        f"device={device} starts a process for each chip by itself. "
                        "Run it once on each host, without launch.nproc or torchrun."
                    )
                # Always use child processes, because XLA's runtime cannot be started twice.
                alone = Placement(job=placement.job, restarts=placement.restarts)
                return _run_children(job, alone, count)
            share = min(count, max(1, placement.gpus_per_task))
            nproc = nproc or (count if placement.owns_its_gpus else share)
        if nproc is not None and nproc > 1:
            return _run_children(job, placement, nproc)
        from simclr.distributed.launch.rank import run_rank

        return run_rank(job, placement)


@dataclass
class _Child:
    rank: int
    process: subprocess.Popen[bytes]
    report: IO[bytes]

    def outcome(self) -> dict[str, Any]:
        self.report.seek(0)
        return dict(json.loads(self.report.read() or "{}"))


def _run_children(job: Job, task: Placement, nproc: int) -> Any:
    with ExitStack() as stack:
        with ExitStack() as listening:
            if task.world_size == 1:
                # The socket is bound here and handed to rank 0, so no other job can take the port.
                listener = listening.enter_context(socket.create_server(("127.0.0.1", 0)))
                address, port = listener.getsockname()
                task = replace(task, address=address, port=port, listen_fd=listener.fileno())
            places = [task.of_child(number, nproc) for number in range(nproc)]
            children = [_start_child(job, place, stack) for place in places]
        _wait(children)
        return _conclude(children)


def _start_child(job: Job, placement: Placement, stack: ExitStack) -> _Child:
    report = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    orders = json.dumps([asdict(job), asdict(placement), report.fileno()])
    # Start a new interpreter, since multiprocessing's spawn would rerun the caller's script.
    with signals.withheld_from_new_processes():
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "simclr.distributed.launch.rank", orders],
            stdin=subprocess.PIPE,
            pass_fds=[fd for fd in (report.fileno(), placement.listen_fd) if fd is not None],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
    stack.enter_context(process)
    stack.callback(process.kill)
    return _Child(placement.rank, process, report)


def _wait(children: list[_Child]) -> None:
    deadline = math.inf
    passed_on = False
    while time.monotonic() < deadline:
        codes = [child.process.poll() for child in children]
        if None not in codes:
            return
        if set(codes) - {None, 0, Interrupted.exit_code}:
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        if signals.received() and not passed_on:
            passed_on = True
            for child in children:
                child.process.send_signal(signals.received())
        time.sleep(0.05)


def _conclude(children: list[_Child]) -> Any:
    # A rank that died without a report is the cause: the other ranks only noticed it.
    for child in children:
        if (code := child.process.returncode) and not child.outcome():
            raise RunError(_describe_death(child.rank, code))
    for child in children:
        if "error" in (outcome := child.outcome()):
            if child.process.returncode == SettingsError.exit_code:
                raise SettingsError(outcome["error"])
            raise (Crash if outcome["crashed"] else RunError)(outcome["error"])
    outcome = children[0].outcome()
    if "signal" in outcome:
        raise Interrupted(outcome["signal"])
    if "result" not in outcome:
        raise LostPeer("A rank on another host has failed.")
    return outcome["result"]


def _describe_death(rank: int, code: int) -> str:
    if code == -signal.SIGKILL:
        return (
            f"[rank {rank}] was killed by SIGKILL. If the system ran out of memory, "
            "lower train.micro_batch_size or data.workers."
        )
    cause = (
        f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
    )
    return f"[rank {rank}] {cause}."
