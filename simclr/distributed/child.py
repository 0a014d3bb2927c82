"""The main program of a rank that `launch` has started."""

import json
import os
import sys
import threading
from typing import Any

from simclr.distributed import signals
from simclr.distributed.launch import Job
from simclr.distributed.placement import Placement
from simclr.errors import Interrupted, ReportedElsewhere, RunError


def _exit_with_launcher() -> None:
    os.read(0, 1)  # the launcher never writes: this returns when it is gone
    os._exit(1)


def main() -> None:
    from simclr.distributed.join import run_rank

    job, placement, report_fd = json.loads(sys.argv[1])
    outcome: dict[str, Any]
    try:
        outcome, code = {"result": run_rank(Job(**job), Placement(**placement))}, 0
    except Interrupted as interruption:
        outcome, code = {"signal": interruption.signal_number}, interruption.exit_code
    except RunError as error:
        outcome = {"echo" if isinstance(error, ReportedElsewhere) else "error": str(error)}
        code = error.exit_code
    os.write(report_fd, json.dumps(outcome).encode())
    sys.stdout.flush()
    os._exit(code)  # tearing down a broken process group can block


if __name__ == "__main__":
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    # One Ctrl-C arrives twice: from the terminal, and passed on by the launcher.
    with signals.listening(second_ctrl_c_exits=False):
        main()
