"""The main program of a rank that `launch` has started."""

import json
import os
import sys
import threading
from typing import Any

from simclr.distributed.placement import Placement
from simclr.errors import ReportedElsewhere, RunError


def _exit_with_launcher() -> None:
    os.read(0, 1)  # the launcher never writes: this returns when it is gone
    os._exit(1)


def main() -> None:
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    from simclr.distributed.join import run_rank

    job = json.loads(sys.argv[1])
    outcome: dict[str, Any]
    try:
        placement = Placement(**job["placement"])
        result = run_rank(job["target"], job["argument"], job["device"], placement)
        outcome, code = {"result": result}, 0
    except RunError as error:
        outcome = {"echo" if isinstance(error, ReportedElsewhere) else "error": str(error)}
        code = error.exit_code
    os.write(job["report_fd"], json.dumps(outcome).encode())
    sys.stdout.flush()
    os._exit(code)  # tearing down a broken process group can block


if __name__ == "__main__":
    main()
