"""The main program of a process that `launch` has started."""

import json
import os
import pkgutil
import sys
import threading
from typing import Any, NoReturn

from simclr.distributed import signals
from simclr.distributed.launch import Job
from simclr.distributed.placement import Placement
from simclr.errors import Interrupted, LostPeer, ReportedElsewhere, RunError

_exiting = threading.Lock()


def _exit_with_launcher() -> None:
    os.read(0, 1)  # the launcher never writes: this returns when it is gone
    os._exit(1)


def _exit_with(outcome: dict[str, Any], code: int, report_fd: int) -> NoReturn:
    with _exiting:
        os.write(report_fd, json.dumps(outcome).encode())
        sys.stdout.flush()
        os._exit(code)  # tearing down a broken process group can block


def main() -> None:
    from simclr.distributed.join import run_rank

    job_fields, placement_fields, report_fd = json.loads(sys.argv[1])
    job, results = Job(**job_fields), []

    def rank(placement: Placement) -> None:
        """Ends the process unless it succeeds: other ranks in it would wait for ever."""
        try:
            results.append(run_rank(job, placement))
        except Interrupted as interruption:
            _exit_with({"signal": interruption.signal_number}, interruption.exit_code, report_fd)
        except RunError as error:
            kind = "echo" if isinstance(error, LostPeer | ReportedElsewhere) else "error"
            _exit_with({kind: str(error)}, error.exit_code, report_fd)

    if job.device == "xla":
        from simclr.distributed.xla_backend import run_replicas

        pkgutil.resolve_name(job.target)  # imports are not safe to race in threads
        run_replicas(Placement(**placement_fields), rank)
    else:
        rank(Placement(**placement_fields))
    _exit_with({"result": results[0]}, 0, report_fd)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    # One Ctrl-C arrives twice: from the terminal, and passed on by the launcher.
    with signals.listening(second_ctrl_c_exits=False):
        main()
