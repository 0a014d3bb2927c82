"""A job, and this process's place in it, which is read from its launcher's variables."""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from simclr.errors import SettingsError

# Step ids from here up stand for the batch script, an salloc shell and the like.
FIRST_SPECIAL_SLURM_STEP = 0xFFFFFFF0


@dataclass(frozen=True)
class Job:
    target: str  # This "module:function" takes (backend, argument).
    argument: Any  # It must be JSON data, and so must the result.
    device: str
    timeout: float = 600
    alone: bool = False  # The work is for a single process.
    keeps_progress: bool = True  # Otherwise a requeued job would start again, and never end.


@dataclass(frozen=True)
class Placement:
    launcher: str = "none"
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    owns_its_gpus: bool = True  # No other task will use the GPUs that this one sees.
    gpus_per_task: int = 0  # Slurm was asked for so many.
    address: str | None = None  # The ranks meet there, if the launcher names a place.
    port: int | None = None
    listen_fd: int | None = None  # Rank 0 may get a socket that is already bound there.
    meeting: str = ""  # All ranks of this launch share this text, and no other launch has it.
    job: str = ""  # It stays the same when the launcher restarts the job.
    restarts: int = 0

    def of_child(self, number: int, children: int) -> "Placement":
        """The place of one of the processes that this task starts."""
        return replace(
            self,
            launcher="simclr",
            rank=self.rank * children + number,
            world_size=self.world_size * children,
            local_rank=number if self.owns_its_gpus else self.local_rank * children + number,
            local_size=self.local_size * children,
            listen_fd=self.listen_fd if number == 0 else None,
        )


def find_placement(env: Mapping[str, str]) -> Placement:
    # The order matters: ranks inside a Slurm job inherit variables that describe their launcher.
    found = _torchrun(env) or _open_mpi(env) or _mpich(env) or _srun(env) or Placement()
    counts = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")
    step = ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_RESTART_COUNT")
    port = env.get("MASTER_PORT")
    if port and not (port.isdigit() and 0 < int(port) < 2**16):
        raise SettingsError(f"MASTER_PORT={port} must be a number from 1 to 65535.")
    return replace(
        found,
        address=env.get("MASTER_ADDR") or None,
        port=int(port) if port else None,
        meeting="/".join([*(env.get(name, "") for name in step), found.meeting]),
        job=env.get("SLURM_JOB_ID") or env.get("TORCHELASTIC_RUN_ID", ""),
        restarts=sum(int(env.get(name, 0)) for name in counts),
    )


def _read(env: Mapping[str, str], launcher: str, *names: str) -> Placement:
    """Read the variables named for the rank, world size, local rank and local size."""
    rank, world_size, local_rank, local_size = (
        int(env.get(name, default)) for name, default in zip(names, (0, 1, 0, 1), strict=True)
    )
    alone = world_size == 1 and launcher != "torchrun"
    return Placement(launcher, rank, world_size, local_rank, local_size, owns_its_gpus=alone)


def _torchrun(env: Mapping[str, str]) -> Placement | None:
    if "RANK" not in env or "WORLD_SIZE" not in env or _copied_from_slurm(env):
        return None
    return _read(env, "torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


def _copied_from_slurm(env: Mapping[str, str]) -> bool:
    """Whether RANK and WORLD_SIZE count Slurm's tasks, each of which may have several GPUs.

    enroot sets them so in NVIDIA's containers, and so do many users' scripts. torchrun differs
    from both in that it also sets LOCAL_WORLD_SIZE.
    """
    if "LOCAL_WORLD_SIZE" in env or env["RANK"] != env.get("SLURM_PROCID"):
        return False
    task = _srun(env) or Placement()  # Outside a step, there is one task.
    return env["WORLD_SIZE"] == str(task.world_size)


def _open_mpi(env: Mapping[str, str]) -> Placement | None:
    if "OMPI_COMM_WORLD_RANK" not in env:
        return None
    names = (f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
    unique = ("PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports")
    return replace(_read(env, "mpi", *names), meeting="/".join(env.get(n, "") for n in unique))


def _mpich(env: Mapping[str, str]) -> Placement | None:
    if "PMI_RANK" not in env or "MPI_LOCALRANKID" not in env:  # srun may set the first.
        return None
    found = _read(env, "mpi", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
    # MPICH has no job id. Ranks share a parent on one host, and a command line across hosts.
    parent = os.getppid() if found.local_size == found.world_size else ""
    return replace(found, meeting=f"{parent}/{os.getcwd()}/{sys.argv}")


def _srun(env: Mapping[str, str]) -> Placement | None:
    step = int(env.get("SLURM_STEP_ID", FIRST_SPECIAL_SLURM_STEP))
    if not 0 <= step < FIRST_SPECIAL_SLURM_STEP or "SLURM_PTY_PORT" in env:
        return None
    tasks_per_node = [  # Slurm writes 2(x3),1 for 2,2,2,1.
        int(tasks)
        for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])
        for _ in range(int(nodes or 1))
    ]
    return Placement(
        "srun",
        rank=int(env["SLURM_PROCID"]),
        world_size=int(env["SLURM_STEP_NUM_TASKS"]),
        local_rank=int(env["SLURM_LOCALID"]),
        local_size=tasks_per_node[int(env["SLURM_NODEID"])],
        owns_its_gpus=max(tasks_per_node) == 1,
        # The value may also name the GPU type, as in a100:2.
        gpus_per_task=int(re.findall(r"\d+$", env.get("SLURM_GPUS_PER_TASK", "0"))[0]),
        meeting=str(step),
    )
