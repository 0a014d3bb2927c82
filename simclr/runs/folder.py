"""The files of one run. Only rank 0 touches them."""

import os
import uuid
from pathlib import Path
from typing import Any

import filelock
import yaml

from simclr import log, migrate
from simclr.config.schema import LoopConfig
from simclr.config.settings import as_yaml
from simclr.data.manifest import Manifest
from simclr.errors import DamagedFile, RunError
from simclr.files import read_json, remove_partial_files, write_json, write_text
from simclr.reporting.metrics import History, Line, read_lines
from simclr.runs import checkpoints
from simclr.training.step import Checkpoint

BEST = "checkpoints/best.pt"
# A new run would write over these, whoever has put them in its folder.
OVERWRITTEN = {
    *("checkpoints", "classifier", "start"),
    *("config.yaml", "index.pt", "metrics.jsonl", "report.html"),
}
LOCK_PATIENCE_SECONDS = 3  # The processes of a job that was just killed take a moment to exit.


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.location = str(path)  # This is the path or URL by which the user knows the run.
        self.path = path
        self.backbone = path / "backbone"
        self._lock: filelock.BaseFileLock | None = None

    # These methods only read, so they work without `claim`.

    def names(self, subfolder: str = "") -> list[str]:
        return os.listdir(self.path / subfolder) if (self.path / subfolder).is_dir() else []

    def fetch(self, name: str) -> Path:
        """A local path at which this file of the run can be read."""
        return self.path / name

    def record(self) -> dict[str, Any]:
        """Return run.json, which says where the run came from, or {} if none has begun here."""
        if "run.json" not in self.names():
            return {}
        name = f"{self.location}/run.json"
        cure = "Choose another run_dir, or delete that file if it is this run's."
        record = read_json(self.fetch("run.json"), cure, name)
        if not isinstance(record.get("format"), int) or "id" not in record:
            raise DamagedFile(f"{name} is damaged, or is another program's. {cure}")
        return migrate.record(record, name)

    def checkpoints(self) -> list[str]:
        """Return the checkpoints' paths relative to the folder, oldest first."""
        return [f"checkpoints/{n}" for n in checkpoints.oldest_first(self.names("checkpoints"))]

    def newest_checkpoint(self) -> str:
        """Its path or URL, or "" if there is none."""
        names = self.checkpoints()
        return f"{self.location}/{names[-1]}" if names else ""

    def load_newest(self, sets_damaged_aside: bool = False) -> Checkpoint:
        """Load the newest whole checkpoint. Only a job that holds the folder may rename others."""
        damaged: list[str] = []
        for name in reversed(self.checkpoints()):
            try:
                checkpoint = checkpoints.load_checkpoint(self.fetch(name))
            except DamagedFile as error:
                log.warning(f"{error} Trying the checkpoint before it.")
                damaged.append(name)
                continue
            for each in damaged if sets_damaged_aside else []:
                self._rename(each, f"{each}.damaged")
            return checkpoint
        raise DamagedFile(
            f"Every checkpoint in {self.location} is damaged. "
            "Restore one from a backup, or train afresh with resume=never."
        )

    @property
    def best_checkpoint(self) -> str:
        """Where a run from pretrained weights keeps its best. Resuming never picks this file."""
        return f"{self.location}/{BEST}"

    def metrics(self) -> list[Line]:
        if "metrics.jsonl" not in self.names():
            return []
        history = History()
        for line, _ in read_lines(self.fetch("metrics.jsonl")):
            if line:
                history.add(line)
        return history.lines

    def would_overwrite(self) -> bool:
        """Whether a fresh start here would destroy a result, or files that are not a run's."""
        names = set(self.names())
        return "backbone" in names or ("run.json" not in names and bool(names & OVERWRITTEN))

    def shown_settings(self) -> dict[str, Any]:
        """Return config.yaml by dotted key. Resuming uses the checkpoint's settings, not these."""
        try:
            nested = dict(yaml.safe_load(self.fetch("config.yaml").read_bytes()))
        except (yaml.YAMLError, TypeError, ValueError):
            raise DamagedFile(f"{self.location}/config.yaml is damaged.") from None
        settings: dict[str, Any] = {}
        for key, value in nested.items():
            if isinstance(value, dict) and value:
                settings |= {f"{key}.{name}": item for name, item in value.items()}
            else:
                settings[key] = value
        return settings

    # These methods are for the job that works in the folder, which calls `claim` first.

    def claim(self) -> None:
        """Keep other jobs out. The kernel drops the lock however this process ends."""
        if self._lock is not None:
            return
        self.path.mkdir(parents=True, exist_ok=True)
        # A soft lock would outlive a killed job, and shut its next one out.
        self._lock = filelock.FileLock(self.path / ".lock", fallback_to_soft=False)
        try:
            self._lock.acquire(LOCK_PATIENCE_SECONDS)
        except filelock.Timeout:
            raise RunError(
                f"Another job is running in {self.location}. "
                "Stop it, choose another run_dir, or add resume=never."
            ) from None
        except OSError as error:
            if error.filename:  # The file itself cannot be opened.
                raise
            log.warning(
                f"The file system of {self.location} has no locks ({error.strerror}), "
                "so nothing keeps a second job out of this folder."
            )
        remove_partial_files(self.path, "checkpoints/*", "index.pt", "start", "backbone")

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def write_record(self, record: dict[str, Any]) -> None:
        identity = {"format": migrate.FORMAT, "id": uuid.uuid4().hex[:12]}
        write_json(self.path / "run.json", identity | record)

    def write_manifest(self, manifest: Manifest) -> None:
        checkpoints.save_sealed(manifest.as_stored(), self.path / "index.pt")

    def manifest(self) -> Manifest:
        path = self.path / "index.pt"
        try:
            return Manifest.of_stored(migrate.manifest(checkpoints.load_verified(path), path))
        except (DamagedFile, FileNotFoundError) as error:
            raise DamagedFile(
                f"{self.location}/index.pt is missing or damaged. To index the images again, "
                f"branch into another run_dir with resume={self.newest_checkpoint()}."
            ) from error

    def write_config(self, config: LoopConfig) -> None:
        write_text(self.path / "config.yaml", as_yaml(config))

    def save(self, checkpoint: Checkpoint, milestone: bool, keep: int) -> None:
        folder = self.path / "checkpoints"
        name = checkpoints.checkpoint_name(checkpoint["step"], milestone)
        checkpoints.save_sealed(checkpoint, folder / name)
        for old in checkpoints.surplus(os.listdir(folder), keep):
            (folder / old).unlink()

    def save_best(self, checkpoint: Checkpoint) -> None:
        checkpoints.save_sealed(checkpoint, self.path / BEST)

    def publish(self, keep: int) -> None:
        """Upload what has been written, so that it outlives this host. A local folder need not."""

    def _rename(self, name: str, new_name: str) -> None:
        (self.path / name).replace(self.path / new_name)
