"""Clear errors for a full memory or disk, however deep in a library they strike."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from simclr.errors import RunError


@contextmanager
def explaining_exhaustion() -> Iterator[None]:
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
