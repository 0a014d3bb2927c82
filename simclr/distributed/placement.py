"""Who am I: this process's place in the job, read from its launcher's variables."""

from collections.abc import Mapping
from dataclasses import dataclass

from simclr.errors import SettingsError


@dataclass(frozen=True)
class Placement:
    launcher: str = "none"
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    address: str | None = None  # where the ranks meet
    port: int | None = None
    listen_fd: int | None = None  # a socket that is already bound there, for rank 0
    job: str = ""  # stays the same when the launcher restarts the job
    restarts: int = 0

    def gpu_index(self, visible_gpus: int) -> int:
        if self.local_rank >= visible_gpus:
            raise SettingsError(
                f"{self.local_size} processes on this host need a GPU each, but {visible_gpus} "
                "are visible. Start fewer processes, or use device=cpu."
            )
        return self.local_rank


def find_placement(env: Mapping[str, str]) -> Placement:
    if "RANK" not in env or "WORLD_SIZE" not in env:
        return Placement()
    return Placement(
        launcher="torchrun",
        rank=int(env["RANK"]),
        world_size=int(env["WORLD_SIZE"]),
        local_rank=int(env.get("LOCAL_RANK", 0)),
        local_size=int(env.get("LOCAL_WORLD_SIZE", 1)),
        address=env.get("MASTER_ADDR"),
        port=int(env["MASTER_PORT"]) if "MASTER_PORT" in env else None,
        job=env.get("TORCHELASTIC_RUN_ID", ""),
        restarts=int(env.get("TORCHELASTIC_RESTART_COUNT", 0)),
    )
