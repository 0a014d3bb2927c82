"""Failures that a user can understand without a traceback."""

import difflib
import errno
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

# Control characters, line separators, and the bytes of a file name that is not valid Unicode.
UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


class RunError(Exception):
    """The run cannot go on. The message names the cause and the cure."""

    exit_code = 1


class SettingsError(RunError):
    """The command's settings or its input cannot work."""

    exit_code = 2


class UnclearLabels(SettingsError):
    """The images can be listed, but their labels or splits cannot be told."""


class DamagedFile(RunError):
    """A file that this program has written is no longer as it was."""


class Crash(RunError):
    """An unforeseen exception on some rank. Only this message has several lines: its traceback."""


class ReportedElsewhere(RunError):
    """Another rank has failed, and it tells the user why."""


class LostPeer(RunError):
    """Another rank is gone. It may or may not have said why."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run in good order, and the same command continues it."""

    exit_code = 75  # EX_TEMPFAIL

    def __init__(self, signal_number: int) -> None:
        super().__init__("The run was stopped, and the same command continues it.")
        self.signal_number = signal_number


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "allocate memory", "alloc_failed", "resource_exhausted")
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs)


@contextmanager
def explaining_system_errors(if_full: str) -> Iterator[None]:
    """Name the cure for a full memory or disk, a failed compiler, or a path that is refused."""
    try:
        yield
    except (MemoryError, OSError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise RunError(
                "Out of memory. Set train.micro_batch_size below the micro-batch shown above: that "
                "changes the speed, not the result. With BatchNorm in the backbone, lower "
                f"train.batch_size instead. ({str(error).partition('. Of the')[0][:200]})"
            ) from None
        if type(error).__name__ in ("BackendCompilerFailed", "InductorError", "TritonMissing"):
            reason = str(error).strip().partition("\n")[0]
            raise RunError(f"torch.compile failed: {reason}. Set train.compile=false.") from error
        cause: BaseException | None = error
        while cause is not None:  # torch.save hides a failed write behind an error of its own.
            if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
                raise RunError(
                    f"The disk is full ({cause.strerror}). What was written earlier is whole. "
                    f"{if_full}, and run the command again."
                ) from None
            if isinstance(cause, OSError) and cause.errno == errno.EFBIG:
                raise RunError(
                    f"A file has reached the size limit ({cause.strerror}). Raise `ulimit -f`, or "
                    "write to a file system that takes larger files, and run the command again."
                ) from None
            cause = cause.__context__
        if isinstance(error, OSError) and error.filename:
            raise RunError(
                f"Cannot use {error.filename}: {error.strerror}. Check the path and permissions."
            ) from None
        raise


def shortened(text: str, most: int = 200) -> str:
    """For a message that quotes what a user's file holds."""
    return text if len(text) <= most else f"{text[:most]}..."


def escaped(text: str) -> str:
    """Spell out control characters, so that a name can neither steer a terminal nor add a line."""
    return UNPRINTABLE.sub(lambda found: repr(found[0])[1:-1], text)


def nearest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest known word, or "" if none is close."""
    matches = difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" Did you mean {matches[0]}?" if matches else ""
