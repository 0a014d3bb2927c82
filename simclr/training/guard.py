"""What surrounds a rank's work: clear errors for a full memory or disk, and leaving no trace."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from simclr.errors import RunError
from simclr.reporting.log import Log


@contextmanager
def guarding(log: Log) -> Iterator[ExitStack]:
    with log.catching_warnings(), _explaining_exhaustion(), ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        yield stack


@contextmanager
def _explaining_exhaustion() -> Iterator[None]:
    try:
        yield
    except (MemoryError, OSError, RuntimeError) as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(
            error
        ):
            raise RunError(
                "Out of memory. Set train.micro_batch_size below the micro-batch shown above: that "
                f"changes the speed, not the result. ({str(error).partition('. Of the')[0][:200]})"
            ) from None
        cause: BaseException | None = error
        while cause is not None:  # torch.save answers a failed write with an error of its own
            if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
                raise RunError(
                    f"The run folder's disk is full ({cause.strerror}). Earlier checkpoints are "
                    "whole. Free some space or lower checkpoint.keep, and run the command again."
                ) from None
            cause = cause.__context__
        if isinstance(error, OSError) and error.filename:
            raise RunError(
                f"Cannot use {error.filename}: {error.strerror}. Check the path and permissions."
            ) from None
        raise
