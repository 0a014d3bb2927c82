"""What a job says, on the terminal and in train.log. Rank 0 speaks for all ranks."""

import errno
import logging
import logging.handlers
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from tqdm import tqdm

from simclr.errors import escaped

# XLA's ranks may be threads of one process, so a global variable would not tell them apart.
_rank = ContextVar("rank", default=0)


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stdout if record.levelno == logging.INFO else sys.stderr
        encoding = getattr(stream, "encoding", None) or "utf-8"
        try:
            # This moves any progress bar out of the way.
            tqdm.write(record.msg.encode(encoding, "backslashreplace").decode(encoding), stream)
            stream.flush()
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EPIPE):
                raise
            # The ssh session has dropped, and the run must still be able to save.
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())


class _File(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Let a full disk end the job, as it does for any other file."""
        raise


# It holds the start-up lines until the run folder exists.
_for_file = logging.handlers.MemoryHandler(capacity=1, flushOnClose=False)
_logger = logging.Logger("simclr")
_logger.addHandler(_Terminal(logging.INFO))
_logger.addHandler(_for_file)


def is_first_rank() -> bool:
    return _rank.get() == 0


def info(*lines: str, level: int = logging.INFO) -> None:
    """At the level DEBUG, the lines only go to the file."""
    if lines and is_first_rank():
        _logger.log(level, "\n".join(map(escaped, lines)))


def row(label: str, text: str) -> None:
    """Say something in the two columns of the start-up lines."""
    info(f"{label:<11}{text}")


def warning(message: str) -> None:
    info(f"warning: {message}", level=logging.WARNING)


@contextmanager
def of_rank(rank: int, world_size: int) -> Iterator[None]:
    """Wraps a rank's job. The warnings of libraries come from any rank, and name it."""
    _rank.set(rank)
    if rank == 0:
        _for_file.buffer.clear()

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        tag = f"[rank {_rank.get()}] " if world_size > 1 else ""
        _logger.warning(escaped(f"warning: {tag}{message}".replace("\n", " ")))

    before = warnings.showwarning
    warnings.showwarning = show
    try:
        yield
    finally:
        warnings.showwarning = before
        _rank.set(0)


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Append what has been said so far to this file, and all that is said in the block."""
    with closing(_File(path, encoding="utf-8")) as file:
        file.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        _for_file.setTarget(file)
        try:
            _for_file.flush()
            yield
        finally:
            _for_file.setTarget(None)
