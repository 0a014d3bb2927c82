"""A run whose folder is a URL: rank 0 works in a local copy, and mirrors it there."""

import glob
import hashlib
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import fsspec

from simclr import log
from simclr.errors import RunError, SettingsError
from simclr.files import is_url, user_cache
from simclr.runs import checkpoints
from simclr.runs.folder import RunFolder

EXTRAS = {"s3": "s3", "gs": "gcs", "gcs": "gcs"}
WRITTEN_ONCE = ("run.json", "index.pt")  # No later upload would replace these if they were lost.
REWRITTEN = ("config.yaml", "metrics.jsonl", "train.log", "skipped.tsv", "report.html")


class StorageError(RunError):
    pass


def run_folder_at(location: str) -> RunFolder:
    return MirroredRunFolder(location) if is_url(location) else RunFolder(Path(location))


class MirroredRunFolder(RunFolder):
    """The files at the URL are authoritative. Each job rebuilds the local copy from them."""

    def __init__(self, url: str) -> None:
        super().__init__(user_cache() / "runs" / hashlib.sha256(url.encode()).hexdigest()[:16])
        self.location = url
        self._storage, self._root = _open_storage(url)
        # This holds the size and modification time that each file had when it was last copied.
        self._mirrored: dict[Path, tuple[int, int]] = {}

    def names(self, subfolder: str = "") -> list[str]:
        folder = f"{self._root}/{subfolder}".rstrip("/")
        with self._explaining():
            self._storage.invalidate_cache()
            try:
                paths = self._storage.ls(folder, detail=False)
            except FileNotFoundError:
                return []
        inside = {path.rstrip("/") for path in paths} - {folder}  # Listing a file returns itself.
        return [path.rpartition("/")[2] for path in sorted(inside)]

    def fetch(self, name: str) -> Path:
        # Without the lock, download to a side folder: a running job may be using the local copy.
        path = self.path / (name if self._lock else f".looked-at/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._explaining():
            self._storage.get_file(f"{self._root}/{name}", str(path))
        self._mirrored[path] = _stamp(path)
        return path

    def claim(self) -> None:
        if self._lock is not None:
            return
        super().claim()
        local = RunFolder(self.path)
        if self._is_same_run_locally():
            if local.checkpoints()[-1:] > self.checkpoints()[-1:]:
                log.info(f"Uploading what an earlier job left in {self.path}.")
                self.publish(keep=sys.maxsize)
            for name in self._lost():
                log.info(f"{self.location} has lost {name}. Uploading this host's copy.")
                with self._explaining():
                    self._upload(self.path / name)
        elif local.checkpoints():
            aside = self.path.with_name(f"{self.path.name}-{uuid.uuid4().hex[:8]}")
            log.warning(
                f"This host has checkpoints of a run that {self.location} no longer holds. They "
                f"may be the only copy, so they move to {aside}. Delete that if they can go."
            )
            aside.mkdir()
            for path in self.path.glob("[!.]*"):
                path.rename(aside / path.name)
        for path in self.path.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            elif path.name != ".lock":
                path.unlink()
        for name in self._mirrored_names():
            self.fetch(name)

    def publish(self, keep: int) -> None:
        # Checkpoints go last, and config.json goes after the weights, because finding either one
        # tells a reader that the files before it have arrived.
        # Among checkpoints the newest goes first, since time may run out.
        visible = glob.glob("**", root_dir=self.path, recursive=True)
        paths = sorted(filter(Path.is_file, map(self.path.joinpath, visible)), reverse=True)
        paths.sort(key=lambda path: (path.parent.name == "checkpoints", path.name == "config.json"))
        for name in self._lost():
            self._mirrored.pop(self.path / name, None)
        with self._explaining():
            for path in paths:
                try:
                    self._upload(path)
                except FileNotFoundError:
                    if path.exists():  # Otherwise a newer checkpoint has taken its place.
                        raise
            for old in checkpoints.surplus(self.names("checkpoints"), keep):
                self._storage.rm_file(f"{self._root}/checkpoints/{old}")

    def _upload(self, path: Path) -> None:
        name = path.relative_to(self.path).as_posix()
        stamp = _stamp(path)
        if name.startswith("wandb/") or self._mirrored.get(path) == stamp:
            return
        target = f"{self._root}/{name}"
        if self._has_folders():
            self._storage.makedirs(target.rpartition("/")[0], exist_ok=True)
        if path.suffix == ".pt":
            self._storage.put_file(str(path), target)
        else:  # Training keeps appending to these files, so upload a snapshot.
            self._storage.pipe_file(target, path.read_bytes())
        self._mirrored[path] = stamp

    def _lost(self) -> list[str]:
        there = self.names()
        return [name for name in WRITTEN_ONCE if name not in there and (self.path / name).exists()]

    def _is_same_run_locally(self) -> bool:
        """Whether this host's copy is of the run at the URL, and not of an earlier one there."""
        there = self.names()
        # Without the id in run.json, the index and the settings tell runs apart.
        witnesses = ["run.json"] if "run.json" in there else ["index.pt", "config.yaml"]
        witnesses = [name for name in witnesses if name in there]
        if not witnesses or not all((self.path / name).exists() for name in witnesses):
            return False
        with self._explaining():
            return all(
                self._storage.cat_file(f"{self._root}/{name}") == (self.path / name).read_bytes()
                for name in witnesses
            )

    def _has_folders(self) -> bool:
        """On an object store, making a folder would make a bucket out of a typo."""
        return self.location.partition("://")[0] not in EXTRAS

    def _mirrored_names(self) -> list[str]:
        """List the files to download. Checkpoints are left out, since a job needs only one."""
        folders = ("backbone", "tensorboard")
        inside = [f"{folder}/{name}" for folder in folders for name in self.names(folder)]
        return [name for name in self.names() if name in WRITTEN_ONCE + REWRITTEN] + inside

    def _rename(self, name: str, new_name: str) -> None:
        (self.path / name).unlink()
        with self._explaining():
            self._storage.cp_file(f"{self._root}/{name}", f"{self._root}/{new_name}")
            self._storage.rm_file(f"{self._root}/{name}")

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except RunError:
            raise
        except Exception as error:  # Each storage library has errors of its own.
            raise StorageError(
                f"Cannot use {self.location}: {type(error).__name__}: {error}. "
                "Check that the bucket exists, and that this host's credentials may write to it."
            ) from error


def _open_storage(url: str) -> tuple[Any, str]:
    # By default gcsfs also talks gRPC, whose threads do not survive the forking of workers.
    os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    try:
        storage, root = fsspec.url_to_fs(url)
    except ImportError as error:
        extra = EXTRAS.get(url.partition("://")[0])
        cure = f'Run pip install ".[{extra}]" in the checkout.' if extra else str(error)
        raise SettingsError(f"{url} needs a library that is not installed. {cure}") from None
    except ValueError as error:
        raise SettingsError(f"fsspec cannot open {url}: {error}.") from None
    return storage, root


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
