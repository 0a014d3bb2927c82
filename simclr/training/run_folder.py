"""The files of one run. Only rank 0 touches them."""

import json
from pathlib import Path
from typing import Any

import torch
import yaml

from simclr.config import Config, as_yaml
from simclr.data.index import Index
from simclr.durable import write_atomically
from simclr.errors import RunError
from simclr.training.checkpoints import list_checkpoints

FORMAT = 1  # of run.json, index.pt, config.yaml and metrics.jsonl together


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.backbone = path / "backbone"
        self.log = path / "train.log"

    def record(self) -> dict[str, Any]:
        """Where the run came from. Empty if no run has begun here."""
        path = self.path / "run.json"
        if not path.exists():
            return {}
        record = dict(json.loads(path.read_text()))
        if record["format"] > FORMAT:
            raise RunError(
                f"{self.path} has format {record['format']}, which is newer. Upgrade simclr-vit."
            )
        return record

    def newest_checkpoint(self) -> Path | None:
        return next(reversed(list_checkpoints(self.checkpoints)), None)

    def would_overwrite(self) -> bool:
        """Whether a fresh start here would destroy a result, or a stranger's files."""
        ours = ("config.yaml", "metrics.jsonl", "index.pt", "checkpoints")
        foreign = not self.record() and any((self.path / name).exists() for name in ours)
        return foreign or self.backbone.exists()

    def begin(self, record: dict[str, Any], index: Index) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        with write_atomically(self.path / "run.json") as file:
            file.write(json.dumps({"format": FORMAT, **record}, indent=2).encode() + b"\n")
        with write_atomically(self.path / "index.pt") as file:
            torch.save(index, file)

    def index(self) -> Index:
        try:
            return dict(torch.load(self.path / "index.pt", weights_only=True))
        except Exception as error:
            raise RunError(
                f"{self.path / 'index.pt'} is missing or damaged. To index the images again, "
                f"branch into another run_dir with resume={self.newest_checkpoint()}."
            ) from error

    def write_config(self, config: Config) -> None:
        with write_atomically(self.path / "config.yaml") as file:
            file.write(as_yaml(config).encode())

    def shown_settings(self) -> dict[str, Any]:
        """config.yaml by dotted key. It is for reading: a run continues from its checkpoint's."""
        settings: dict[str, Any] = {}
        for key, value in yaml.safe_load((self.path / "config.yaml").read_bytes()).items():
            members = value if isinstance(value, dict) else {}
            settings |= {f"{key}.{name}": item for name, item in members.items()} or {key: value}
        return settings
