"""The files of one run. Only rank 0 touches them."""

import errno
import fcntl
import os
import time
import uuid
from pathlib import Path
from typing import IO, Any

import yaml

from simclr.config.schema import LoopConfig
from simclr.config.settings import as_yaml
from simclr.data.sources.index import Index
from simclr.errors import DamagedFile, RunError
from simclr.files import read_json, write_atomically, write_json
from simclr.reporting.log import Log
from simclr.reporting.metrics import History, Line, read_lines
from simclr.runs import checkpoints
from simclr.training.step import Checkpoint

FORMAT = 1  # This version covers run.json, index.pt, config.yaml and metrics.jsonl.
BEST = "checkpoints/best.pt"
LOCK_PATIENCE_SECONDS = 3  # The processes of a job that was just killed take a moment to exit.


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.location = str(path)  # This is the path or URL by which the user knows the run.
        self.path = path
        self.backbone = path / "backbone"
        self.log = path / "train.log"
        self._lock: IO[bytes] | None = None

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
        cure = "Delete it, and run the same command again."
        record = read_json(self.fetch("run.json"), cure, name)
        if not isinstance(record.get("format"), int) or "id" not in record:
            raise DamagedFile(f"{name} is damaged, or is another program's. {cure}")
        if record["format"] > FORMAT:
            raise RunError(f"{self.location} has a newer format. Upgrade simclr-vit.")
        return record

    def checkpoints(self) -> list[str]:
        """Return the checkpoints' paths relative to the folder, oldest first."""
        return [f"checkpoints/{n}" for n in checkpoints.oldest_first(self.names("checkpoints"))]

    def newest_checkpoint(self) -> str | None:
        names = self.checkpoints()
        return f"{self.location}/{names[-1]}" if names else None

    def newest_intact(self, log: Log) -> tuple[Checkpoint, list[str]]:
        """Load the newest checkpoint that is whole, and name the damaged ones after it."""
        damaged: list[str] = []
        for name in reversed(self.checkpoints()):
            try:
                return checkpoints.load_checkpoint(self.fetch(name)), damaged
            except DamagedFile as error:
                log.warning(f"{error} Trying the checkpoint before it.")
                damaged.append(name)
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
        ours = {"config.yaml", "metrics.jsonl", "index.pt", "checkpoints", "classifier", "start"}
        return "backbone" in names or ("run.json" not in names and bool(names & ours))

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

    def claim(self, log: Log) -> None:
        """Keep other jobs out. The kernel drops the lock however this process ends."""
        if self._lock is not None:
            return
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = open(self.path / ".lock", "ab")  # noqa: SIM115
        deadline = time.monotonic() + LOCK_PATIENCE_SECONDS
        while True:
            try:
                return fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.EACCES):
                    return log.warning(
                        f"The file system of {self.location} has no locks ({error.strerror}), "
                        "so nothing keeps a second job out of this folder."
                    )
            if time.monotonic() > deadline:
                raise RunError(
                    f"Another job is running in {self.location}. "
                    "Stop it, choose another run_dir, or add resume=never."
                )
            time.sleep(0.1)

    def release(self) -> None:
        if self._lock is not None:
            self._lock.close()

    def begin(self, record: dict[str, Any], index: Index) -> None:
        self.write_record(record)
        checkpoints.save_sealed(index, self.path / "index.pt")

    def write_record(self, record: dict[str, Any]) -> None:
        write_json(self.path / "run.json", {"format": FORMAT, "id": uuid.uuid4().hex[:12]} | record)

    def index(self) -> Index:
        try:
            return dict(checkpoints.load_verified(self.path / "index.pt"))
        except (DamagedFile, FileNotFoundError) as error:
            raise DamagedFile(
                f"{self.location}/index.pt is missing or damaged. To index the images again, "
                f"branch into another run_dir with resume={self.newest_checkpoint()}."
            ) from error

    def write_config(self, config: LoopConfig) -> None:
        with write_atomically(self.path / "config.yaml") as file:
            file.write(as_yaml(config).encode())

    def load_newest(self, log: Log) -> Checkpoint:
        """Load the newest intact checkpoint. Damaged newer ones are renamed, and so ignored."""
        checkpoint, damaged = self.newest_intact(log)
        for name in damaged:
            self._rename(name, f"{name}.damaged")
        return checkpoint

    def save(self, checkpoint: Checkpoint, milestone: bool, keep: int) -> None:
        folder = self.path / "checkpoints"
        name = checkpoints.checkpoint_name(checkpoint["step"], milestone)
        checkpoints.save_checkpoint(checkpoint, folder / name)
        for old in checkpoints.surplus(os.listdir(folder), keep):
            (folder / old).unlink()

    def save_best(self, checkpoint: Checkpoint) -> None:
        checkpoints.save_checkpoint(checkpoint, self.path / BEST)

    def publish(self, keep: int) -> None:
        """Upload what has been written, so that it outlives this host. A local folder need not."""

    def _rename(self, name: str, new_name: str) -> None:
        (self.path / name).replace(self.path / new_name)
