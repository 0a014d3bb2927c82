"""Failures that a user can understand without a traceback."""

import difflib
import re
from collections.abc import Iterable

# Control characters, line separators, and the bytes of a file name that is not valid Unicode.
UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


class RunError(Exception):
    """The run cannot go on. The message names the cause and the cure."""

    exit_code = 1


class SettingsError(RunError):
    """What the user typed cannot work."""

    exit_code = 2


class BadValue(RunError, ValueError):
    """For the functions that were released as raising ValueError."""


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
