"""Files that are whole or absent, even if the power fails."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def write_atomically(path: Path, partial_name: str = ".partial") -> Iterator[BinaryIO]:
    partial = path.with_name(partial_name)  # a fixed name, so that killed writes do not pile up
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    with suppress(OSError):  # some network file systems cannot sync a folder
        os.fsync(folder)
    os.close(folder)


def write_json(path: Path, content: object, partial_name: str = ".partial") -> None:
    with write_atomically(path, partial_name) as file:
        file.write(json.dumps(content, indent=2).encode() + b"\n")
