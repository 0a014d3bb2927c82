"""Reading a source's images, on disks that sometimes fail and with files that are broken."""

import time
from collections.abc import Callable
from typing import TypeVar

from simclr.data.decode import Picture, UnreadableImage, opened
from simclr.data.sources import Source

T = TypeVar("T")
Failure = tuple[str, str]  # an image's name, and the reason

RETRY_SECONDS = (0.02, 0.2)


def read(source: Source, index: int, use: Callable[[Picture], T], retry: bool = True) -> T:
    """`use` the picture, or raise UnreadableImage."""
    pauses = list(RETRY_SECONDS) if retry else []
    while True:
        try:
            with opened(source.stored(index), source.config) as picture:
                return use(picture)
        except (OSError, UnreadableImage) as error:
            cause = error if isinstance(error, OSError) else error.__cause__
            # Only what the system reports can be gone next time. A decoder's verdict stands.
            if not (pauses and getattr(cause, "errno", None)):
                raise UnreadableImage(getattr(cause, "strerror", None) or str(error)) from None
        time.sleep(pauses.pop(0))


def read_each(
    source: Source, use: Callable[[Picture], T], indices: list[int]
) -> tuple[dict[int, T], list[Failure]]:
    """The results by position in `indices`, and the images that are left out."""
    results, failures = {}, []
    for position, index in enumerate(indices):
        try:
            results[position] = read(source, index, use)
        except UnreadableImage as error:
            failures.append((source.name(index), str(error)))
    return results, failures
