"""A .zip file, read in place as the folder that it holds."""

import os
import zipfile
import zlib
from pathlib import Path
from typing import Any

from simclr.config.schema import DataConfig
from simclr.data.images.picture import UnreadableImage
from simclr.data.labels.names import is_clutter
from simclr.data.sources.base import Files, Source
from simclr.distributed.launch.watchdog import heartbeat
from simclr.errors import SettingsError

MAX_MEMBER_BYTES = 2**31  # A member is unpacked into memory.


class _Archive:
    def __init__(self, path: Path) -> None:
        try:
            self._file = zipfile.ZipFile(path)
        except (zipfile.BadZipFile, NotImplementedError) as error:
            raise SettingsError(
                f"{path} is not a whole zip file ({error}). Copy it again, or unpack it."
            ) from None
        # Some Windows programs write backslashes.
        self.members = {each.filename.replace("\\", "/"): each for each in self._file.infolist()}

    def read(self, name: str) -> bytes:
        if name not in self.members:
            raise UnreadableImage("it was removed from the data after this run began")
        if self.members[name].file_size > MAX_MEMBER_BYTES:
            raise UnreadableImage("it unpacks to more than 2 GiB. Unpack the zip file first")
        try:
            return self._file.read(self.members[name])
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise UnreadableImage(f"it cannot be unpacked: {error}") from None


class ZipSource(Source):
    kind = "zip"
    extensions = (".zip",)

    def __init__(self, root: Path, containers: list[str], details: dict[str, Any]) -> None:
        super().__init__(root, containers, details)
        # Each process opens the file itself, since a forked one would share its parent's position.
        self._archives: dict[int, _Archive] = {}

    @classmethod
    def scan(cls, root: Path, config: DataConfig) -> Files:
        archive = _Archive(root)
        files = Files(archive.read, cls.kind)
        for path in archive.members:
            heartbeat()
            folder, slash, name = path.rpartition("/")
            if name and not any(map(is_clutter, path.split("/"))):
                files.add(folder + slash, name)
        return files

    def read(self, name: str, locator: list[int]) -> bytes:
        if os.getpid() not in self._archives:
            self._archives[os.getpid()] = _Archive(self.root)
        return self._archives[os.getpid()].read(name)
