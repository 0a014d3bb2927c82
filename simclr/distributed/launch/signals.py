"""Requests to stop, and requeueing a Slurm job after one.

A signal only sets a flag, which the ranks look at between steps. Signals reach a process and not
a rank, so the flag belongs to the process.
"""

import math
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)

_received: list[int] = []

# slurm/train.sbatch has SIGUSR1 sent 180 seconds early. SIGKILL may follow any other after 30.
SECONDS_AFTER_WARNING, SECONDS_OTHERWISE = 90, 15


def received() -> int:
    """The first stop signal that came, or 0."""
    return _received[0] if _received else 0


@contextmanager
def listening(is_child: bool = False) -> Iterator[None]:
    """A child gets one Ctrl-C twice: from the terminal, and passed on by its launcher."""
    nested = signal.getsignal(signal.SIGTERM) is _note
    if nested or threading.current_thread() is not threading.main_thread():
        yield
        return
    with ExitStack() as stack:
        stack.callback(_received.clear)
        for number in STOP_SIGNALS:
            if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
                continue  # nohup asks for a job that outlives its terminal.
            previous = signal.signal(number, _note) or signal.SIG_DFL
            stack.callback(signal.signal, number, previous)
        # To exit would end a notebook's kernel, with all that it holds.
        if "ipykernel" not in sys.modules:
            reader, writer = os.pipe()
            os.set_blocking(writer, False)
            stack.callback(os.close, writer)
            stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
            watch = _note_in_any_thread if is_child else _count_ctrl_c
            threading.Thread(target=watch, args=(reader,), daemon=True).start()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        yield


def reclaim() -> None:
    """Reinstall our signal handlers.

    When Triton first compiles, LLVM installs its own without Python noticing, and those
    swallow SIGUSR1.
    """
    if threading.current_thread() is threading.main_thread():
        for number in STOP_SIGNALS:
            if signal.getsignal(number) is _note:
                signal.signal(number, _note)


@contextmanager
def withheld_from_new_processes() -> Iterator[None]:
    """Block stop signals in any process started in this block, until it calls `listening`.

    Launchers signal whole process trees, and a dead worker would crash the run before it
    could save.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _note(number: int, _frame: object) -> None:
    _received.append(number)


def _note_in_any_thread(reader: int) -> None:
    """Note the signals that Python's handler would miss.

    That handler runs in the main thread, which sleeps while XLA's ranks work in other threads. If
    the kernel gives a signal to one of those, nothing wakes the main thread.
    """
    while number := os.read(reader, 1):
        if number[0] in STOP_SIGNALS:
            _received.append(number[0])


def _count_ctrl_c(reader: int) -> None:
    """Exit on a second Ctrl-C.

    This runs in a thread, since Python's handlers wait while the main thread is in a collective.
    """
    pressed = False
    while number := os.read(reader, 1):
        if number[0] != signal.SIGINT:
            continue
        if pressed:
            os._exit(128 + signal.SIGINT)
        pressed = True
        with suppress(OSError):
            os.write(2, b"\nSaving and stopping. Press Ctrl-C again to exit at once.\n")
    os.close(reader)


def seconds_to_spare(signal_number: int) -> float:
    """How long a stopped job may go on uploading, and still be alive to requeue itself."""
    if "SLURM_JOB_ID" not in os.environ or signal_number == signal.SIGINT:
        return math.inf
    return SECONDS_AFTER_WARNING if signal_number == signal.SIGUSR1 else SECONDS_OTHERWISE


def requeue_if_due(signal_number: int) -> None:
    """Requeue the Slurm job if needed. That ends the job, so save the checkpoint first."""
    job = os.environ.get("SLURM_JOB_ID")
    if job is None or signal_number == signal.SIGINT:
        return
    # The plain job id of an array's last task would stand for the whole array.
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        words = set(re.split(r"\s+", _scontrol("show", "job", job)))
        # After scancel the state is COMPLETING, and requeueing would revive the job. Preemption
        # without a grace time looks the same, but there Slurm requeues by itself.
        if "BatchFlag=0" not in words and words & {"JobState=RUNNING", "Reason=TimeLimit"}:
            print(f"Requeueing Slurm job {job}.", flush=True)
            _scontrol("requeue", job)
    except (OSError, subprocess.SubprocessError) as error:
        reason = str(getattr(error, "stderr", None) or error).strip()
        print(
            f"warning: Could not requeue job {job}: {reason}. Submit it again to continue.",
            file=sys.stderr,
        )


def _scontrol(*arguments: str) -> str:
    command = ["scontrol", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
