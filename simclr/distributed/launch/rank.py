"""Runs one rank: it meets the others, does the work, and reports a failure as a single error.

This is also the main program of each process that `spawn.launch` starts.
"""

import json
import os
import pkgutil
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from simclr.distributed.backends.base import Backend
from simclr.distributed.backends.choose import backend_class
from simclr.distributed.host import HostChannel
from simclr.distributed.launch import signals
from simclr.distributed.launch.network import LOOPBACK, choose_interface, watching_links
from simclr.distributed.launch.placement import Job, Placement
from simclr.distributed.launch.rendezvous import meet
from simclr.distributed.launch.signals import requeue_if_due
from simclr.distributed.launch.watchdog import Watchdog
from simclr.errors import Crash, Interrupted, LostPeer, ReportedElsewhere, RunError

LOST_PEER_SIGNS = ("closed by peer", "reset by peer", "Broken pipe", "remote process exited")

_exiting = threading.Lock()


def run_rank(job: Job, placement: Placement) -> Any:
    work = pkgutil.resolve_name(job.target)
    host = HostChannel()
    try:
        store = meet(placement, job.timeout) if placement.world_size > 1 else None
        watchdog = Watchdog(job.timeout, placement.rank)
        with watchdog.watching(is_only_rank=placement.world_size == 1):
            address = LOOPBACK if store is None else choose_interface(store, placement)
            host = HostChannel(store, placement.rank, placement.world_size, watchdog)
            with watching_links(host, address, job.timeout):
                backend = backend_class(job.device)(placement, host)
                if store is not None:
                    backend.connect(store)
                return _work_and_leave(work, job, backend)
    except Exception as error:
        if placement.world_size == 1 and (
            isinstance(error, RunError) or placement.launcher != "simclr"
        ):
            raise
        lost = isinstance(error, RuntimeError) and any(s in str(error) for s in LOST_PEER_SIGNS)
        if not (lost or isinstance(error, ReportedElsewhere)) and host.is_first_to_fail():
            raise _with_rank(error, placement.rank) from error
        # A launcher ends all ranks when one exits, so wait for the cause to be printed.
        time.sleep(1)
        if lost:
            raise LostPeer(f"[rank {placement.rank}] Lost contact with another rank.") from error
        raise ReportedElsewhere("Another rank failed.") from error


def _work_and_leave(work: Callable[[Backend, Any], Any], job: Job, backend: Backend) -> Any:
    try:
        with backend.in_use():
            result = work(backend, job.argument)
    except Interrupted as interruption:
        # Requeue before any rank leaves, because srun ends the step when one exits with a code.
        if backend.rank == 0 and job.keeps_progress:
            requeue_if_due(interruption.signal_number)
        elif backend.rank == 0 and "SLURM_JOB_ID" in os.environ:
            print(
                "warning: This command keeps no progress, so it does not requeue itself. "
                "If its time ran out, submit it with a longer --time.",
                file=sys.stderr,
            )
        backend.close()
        raise
    backend.close()
    return result


def _with_rank(error: Exception, rank: int) -> RunError:
    if isinstance(error, RunError):
        return type(error)(f"[rank {rank}] {error}")
    details = "".join(traceback.format_exception(error)).rstrip()
    return Crash(f"[rank {rank}] {type(error).__name__}: {error}\n{details}")


def _exit_with_launcher() -> None:
    os.read(0, 1)  # The launcher never writes, so this returns when it is gone.
    os._exit(1)


def _exit_with(outcome: dict[str, Any], code: int, report_fd: int) -> NoReturn:
    with _exiting:
        os.write(report_fd, json.dumps(outcome).encode())
        sys.stdout.flush()
        os._exit(code)  # Tearing down a broken process group can block.


def main() -> None:
    job_fields, placement_fields, report_fd = json.loads(sys.argv[1])
    job = Job(**job_fields)
    results = []

    def rank(placement: Placement) -> None:
        """Run a rank. A failure ends the process, or its other ranks would wait for ever."""
        try:
            results.append(run_rank(job, placement))
        except Interrupted as interruption:
            _exit_with({"signal": interruption.signal_number}, interruption.exit_code, report_fd)
        except RunError as error:
            kind = "echo" if isinstance(error, LostPeer | ReportedElsewhere) else "error"
            outcome = {kind: str(error), "crashed": isinstance(error, Crash)}
            _exit_with(outcome, error.exit_code, report_fd)

    # Import the target now: ranks may be threads, and concurrent imports are not safe.
    pkgutil.resolve_name(job.target)
    backend_class(job.device).run_ranks(Placement(**placement_fields), rank)
    _exit_with({"result": results[0]}, 0, report_fd)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    with signals.listening(is_child=True):
        main()
