"""Which GPU each rank takes, and whether torch can use it."""

import os
import re
import socket
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch

from simclr.distributed.host import HostChannel
from simclr.distributed.launch.placement import Placement
from simclr.errors import SettingsError

SLURM_OPTIONS = "Under Slurm, use --gpus-per-node with --gpu-bind=none"


class VisibleGpus(NamedTuple):
    """What one rank sees of its host's GPUs."""

    host: str
    local_rank: int
    gpus: list[str]  # These are their UUIDs, in torch's order.
    visible_devices: str  # CUDA_VISIBLE_DEVICES
    allocated: int  # Slurm gave the job so many on this host.


def claim_gpu(placement: Placement, host: HostChannel) -> tuple[torch.device, list[str]]:
    """This rank's GPU, and the warnings that the user should read."""
    _start_cuda()
    count = torch.cuda.device_count()
    own = VisibleGpus(
        os.environ.get("SLURMD_NODENAME") or socket.gethostname(),
        placement.local_rank,
        [str(torch.cuda.get_device_properties(index).uuid) for index in range(count)],
        os.environ.get("CUDA_VISIBLE_DEVICES", ""),
        int(os.environ.get("SLURM_GPUS_ON_NODE", 0)),
    )
    by_rank = [VisibleGpus(**fields) for fields in host.all_gather_objects(own._asdict())]
    index = assign_gpus(by_rank)[host.rank]
    _check_kernels(index)
    troubles = idle_gpus(by_rank)
    if are_isolated(by_rank):
        # Both transports open the other rank's GPU, and fail with "invalid device ordinal".
        os.environ.setdefault("NCCL_P2P_DISABLE", "1")
        os.environ.setdefault("NCCL_SHM_DISABLE", "1")
        troubles.append(
            "The tasks on one host are shut out of each other's GPUs, so NCCL has to send "
            f"gradients through sockets, which is slow. {SLURM_OPTIONS}."
        )
    return torch.device("cuda", index), troubles


def assign_gpus(by_rank: Sequence[VisibleGpus]) -> list[int]:
    """For each rank, the index of a GPU that it sees and that no other rank gets.

    A rank may see all GPUs of its host, only its own, or those that are closest to its CPUs.
    """
    chosen: dict[int, int] = {}
    taken: set[tuple[str, str]] = set()
    for rank in sorted(range(len(by_rank)), key=lambda rank: len(by_rank[rank].gpus)):
        seen = by_rank[rank]
        free = [index for index, gpu in enumerate(seen.gpus) if (seen.host, gpu) not in taken]
        if not free:
            rivals = [other for other in by_rank if other.host == seen.host]
            rivals = [other for other in rivals if set(other.gpus) & set(seen.gpus)]
            raise SettingsError(
                f"{len(rivals)} processes on {seen.host} need a GPU each, but {len(seen.gpus)} "
                f"are visible to them. Start one for each GPU, or use device=cpu. {SLURM_OPTIONS}."
            )
        chosen[rank] = seen.local_rank if seen.local_rank in free else free[0]
        taken.add((seen.host, seen.gpus[chosen[rank]]))
    return [chosen[rank] for rank in range(len(by_rank))]


def idle_gpus(by_rank: Sequence[VisibleGpus]) -> list[str]:
    """A warning about the first host that has more GPUs than ranks, or none."""
    for host in dict.fromkeys(seen.host for seen in by_rank):
        ranks = [seen for seen in by_rank if seen.host == host]
        visible = {gpu for seen in ranks for gpu in seen.gpus}
        gpus = max(len(visible), ranks[0].allocated)
        if gpus > len(ranks):
            return [
                f"This job uses {len(ranks)} of the {gpus} GPUs on {host}, and leaves the rest "
                "idle. Start a process for each GPU, or one for each host with neither "
                "launch.nproc nor RANK set."
            ]
    return []


def are_isolated(by_rank: Sequence[VisibleGpus]) -> bool:
    """Detect device cgroups, where one CUDA_VISIBLE_DEVICES means different GPUs to each task."""
    meanings: dict[tuple[str, str], list[str]] = {}
    for seen in by_rank:
        if meanings.setdefault((seen.host, seen.visible_devices), seen.gpus) != seen.gpus:
            return True
    return False


def _start_cuda() -> None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # `_check_kernels` says the same, as an error.
            torch.cuda.init()
    except RuntimeError as error:
        found = re.search(r"too old \(found version (\d+)\)", str(error))
        if not found:
            reason = str(error).partition("\n")[0].rstrip(".")
            raise SettingsError(
                f"CUDA does not start: {reason}. Check nvidia-smi, or use device=cpu."
            ) from None
        major, minor = divmod(int(found[1]) // 10, 100)
        cure = f"Update it, or {_install('cu126')}" if major == 12 else "Update it to 580 or newer"
        raise SettingsError(
            f"The NVIDIA driver supports CUDA {major}.{minor}, which is too old for torch "
            f"{torch.__version__}. {cure}. To train without the GPU, use device=cpu."
        ) from None


def _check_kernels(index: int) -> None:
    """Machine code (sm) runs on later cards of its generation, and PTX (compute) on all later."""
    major, minor = torch.cuda.get_device_capability(index)
    capability = 10 * major + minor
    names = " ".join(torch.cuda.get_arch_list())
    built = [(kind, int(number)) for kind, number in re.findall(r"(sm|compute)_(\d+)", names)]
    usable = [
        number
        for kind, number in built
        if number <= capability and (kind == "compute" or number // 10 == major)
    ]
    if built and not usable:
        # The CUDA 12.6 wheels cover capabilities 5.0 to 9.0, and those for 13.0 start at 7.5.
        cure = _install("cu126" if major < 10 else "cu130") if major >= 5 else "use a newer GPU"
        raise SettingsError(
            f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)} "
            f"(compute capability {major}.{minor}). Either {cure}, or use device=cpu."
        )


def _install(build: str) -> str:
    index = f"https://download.pytorch.org/whl/{build}"
    return f"run `pip install --force-reinstall torch torchvision --index-url {index}`"
