"""Run a function on every rank of this host: here, or in a process for each device."""

import dataclasses
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from typing import IO, Any

from simclr.distributed.placement import Placement, find_placement
from simclr.errors import ReportedElsewhere, RunError, SettingsError

# After one rank has failed, the others get this long to say what they know.
GRACE_SECONDS = 3


def launch(target: str, argument: Any, device: str, nproc: int | None) -> Any:
    """Call `target`, a "module:function", with (backend, argument), and return its result.

    The argument and the result must be JSON data.
    """
    placement = find_placement(os.environ)
    if placement.launcher == "torchrun" and nproc not in (None, 1, placement.local_size):
        raise SettingsError(
            f"launch.nproc={nproc} contradicts torchrun, which has started the processes. Drop it."
        )
    if device != "cpu":
        from simclr.distributed.devices import choose_device

        device, devices = choose_device(device)
        if device == "cuda" and (nproc or 0) > devices:
            raise SettingsError(
                f"launch.nproc={nproc} needs a GPU each, but {devices} are visible."
            )
        nproc = nproc or devices
    if placement.launcher != "none" or nproc is None or nproc == 1:
        from simclr.distributed.join import run_rank

        return run_rank(target, argument, device, placement)
    return _run_children(
        {"target": target, "argument": argument, "device": device}, placement, nproc
    )


@dataclasses.dataclass
class _Child:
    rank: int
    process: subprocess.Popen[bytes]
    report: IO[bytes]

    def outcome(self) -> dict[str, Any]:
        self.report.seek(0)
        return dict(json.loads(self.report.read() or "{}"))


def _run_children(job: dict[str, Any], parent: Placement, nproc: int) -> Any:
    with ExitStack() as stack:
        # Bound here and handed to rank 0, so that no other job can take the port in between.
        with socket.create_server(("127.0.0.1", 0)) as listener:
            children = []
            for rank in range(nproc):
                placement = dataclasses.replace(
                    parent,
                    rank=rank,
                    world_size=nproc,
                    local_rank=rank,
                    local_size=nproc,
                    address="127.0.0.1",
                    port=listener.getsockname()[1],
                    listen_fd=listener.fileno() if rank == 0 else None,
                )
                children.append(_start_child(job, placement, stack))
        _wait(children)
        return _conclude(children)


def _start_child(job: dict[str, Any], placement: Placement, stack: ExitStack) -> _Child:
    report = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    job = job | {"placement": dataclasses.asdict(placement), "report_fd": report.fileno()}
    # A new interpreter: multiprocessing's spawn would run the caller's script again.
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "simclr.distributed.child", json.dumps(job)],
        stdin=subprocess.PIPE,
        pass_fds=[fd for fd in (report.fileno(), placement.listen_fd) if fd is not None],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
    )
    stack.enter_context(process)
    stack.callback(process.kill)
    return _Child(placement.rank, process, report)


def _wait(children: list[_Child]) -> None:
    deadline = float("inf")
    while time.monotonic() < deadline:
        codes = [child.process.poll() for child in children]
        if None not in codes:
            return
        if any(codes):
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        time.sleep(0.05)


def _conclude(children: list[_Child]) -> Any:
    if all(child.process.returncode == 0 for child in children):
        return children[0].outcome()["result"]
    for child in children:  # a silent death comes first: the others only noticed it
        if (code := child.process.returncode) and not child.outcome():
            raise RunError(_describe_death(child.rank, code))
    for child in children:
        if "error" in (outcome := child.outcome()):
            kind = (
                SettingsError if child.process.returncode == SettingsError.exit_code else RunError
            )
            raise kind(outcome["error"])
    raise ReportedElsewhere("A rank on another host failed.")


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
