"""Worker processes, whatever becomes of a fork."""

import sys

from tiny import command

# The first and third child hang before `fork` returns, as one does that inherits a held lock.
STUCK_FORKS = """
import os, time
from simclr.data import workers

forks = []
os.register_at_fork(
    before=lambda: forks.append(None),
    after_in_child=lambda: time.sleep(40 if len(forks) in (1, 3) else 0),
)
workers.SECONDS_TO_WAKE = 0.5
print(list(workers.read_ahead(abs, range(0, -6, -1), workers=2, ahead=4)), len(forks) >= 4)
"""


def test_a_worker_that_hangs_in_its_fork_is_replaced_and_no_task_is_lost():
    result = command([sys.executable, "-c", STUCK_FORKS], ".")
    assert result.stdout == "[0, 1, 2, 3, 4, 5] True\n", result.stderr
