"""The paths of bundled files, writes that never leave half a file, and reads that check."""

import functools
import json
import os
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from simclr.errors import DamagedFile

# An installed package holds the configs and the sample, and a checkout has them beside it.
_PACKAGE = Path(__file__).resolve().parent
_ROOT = _PACKAGE / "_bundled" if (_PACKAGE / "_bundled").is_dir() else _PACKAGE.parent

CONF = _ROOT / "conf"
SAMPLE = _ROOT / "data" / "fashion_mnist.npz"


def is_url(location: str) -> bool:
    return re.match(r"\w+://", location) is not None


def user_cache() -> Path:
    """The folder for files that need not outlive a job."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "simclr-vit")


def _partial_in(folder: Path, name: str) -> tempfile.TemporaryDirectory[str]:
    """Files are made in a folder of their own, since tempfile's files ignore the umask."""
    return tempfile.TemporaryDirectory(".partial", f".{name[:40]}.", folder)


def remove_partial_files(folder: Path, *patterns: str) -> None:
    """Remove what killed jobs have left of the files that match these glob patterns."""
    for pattern in map(Path, patterns):
        for path in list(folder.glob(f"{pattern.parent}/.{pattern.name}.*.partial")):
            shutil.rmtree(path, ignore_errors=True)


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that gets its name only if the block succeeds. Its folder is made if need be."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        _partial_in(path.parent, path.name) as partial,
        open(Path(partial, "file"), "w+b") as file,
    ):
        yield file
        file.flush()
        os.fsync(file.fileno())
        os.replace(file.name, path)
    folder = os.open(path.parent, os.O_RDONLY)
    with suppress(OSError):  # Some network file systems cannot sync a folder.
        os.fsync(folder)
    os.close(folder)


@contextmanager
def write_output(path: Path) -> Iterator[BinaryIO]:
    """As `write_atomically`, for a file that `is_unedited_output` is to know again."""
    with write_atomically(path) as file:
        yield file
        # Appending keeps the record true for the earlier file, and for that of a parallel job.
        with open(_record_of(path), "a") as record:
            record.write(f"{checksum_of_file(file)}\n")


def is_unedited_output(path: Path) -> bool:
    record = _record_of(path)
    with open(path, "rb") as file:
        return record.exists() and str(checksum_of_file(file)) in record.read_text().split()


def _record_of(path: Path) -> Path:
    return path.with_name(f".{path.name[:40]}.checksums")


@contextmanager
def write_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, whose files reach `folder` only if the block succeeds.

    A `folder` that exists keeps its other files. It may be a link or a mount point.
    """
    folder.parent.mkdir(parents=True, exist_ok=True)
    with _partial_in(folder if folder.is_dir() else folder.parent, folder.name) as partial:
        files = Path(partial, "files")
        files.mkdir()
        yield files
        if not folder.is_dir():
            files.rename(folder)
            return
        # config.json goes last, since it marks the folder as a model's.
        for path in sorted(files.iterdir(), key=lambda path: path.name == "config.json"):
            shutil.move(path, folder / path.name)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def read_json(path: Path, cure: str, name: str | None = None) -> dict[str, Any]:
    """Read what `write_json` has written. `name` is what the user calls a downloaded file."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise DamagedFile(f"{name or path} is damaged ({error}). {cure}") from None


def checksum(parts: Iterable[Any], start: int = 0) -> int:
    """The CRC-32 of these bytes or contiguous arrays, one after the other."""
    return functools.reduce(lambda value, part: zlib.crc32(part, value), parts, start)


def checksum_of_file(file: BinaryIO, length: int = sys.maxsize) -> int:
    """Of the whole file, or of its first `length` bytes."""
    file.seek(0)
    return checksum(iter(lambda: file.read(min(2**20, length - file.tell())), b""))
