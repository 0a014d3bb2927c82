"""Which kind of device to use, and its backend."""

import socket

import torch
import torch.distributed as dist

from simclr.distributed.backend import Backend
from simclr.distributed.host import HostChannel
from simclr.distributed.placement import Placement
from simclr.distributed.torch_backend import CudaBackend, TorchBackend
from simclr.errors import SettingsError


def choose_device(wanted: str) -> tuple[str, int]:
    """Resolve `auto`, and count the devices of that kind that this process sees."""
    gpus = torch.cuda.device_count()
    if wanted == "cuda" and not gpus:
        cause = (
            "torch sees no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES"
            if torch.backends.cuda.is_built()
            else f"torch {torch.__version__} was built without CUDA. Install a CUDA build"
        )
        raise SettingsError(f"device=cuda, but {cause}, or use device=cpu.")
    return ("cuda", gpus) if gpus and wanted != "cpu" else ("cpu", 1)


def open_backend(
    device: str, placement: Placement, host: HostChannel, store: dist.Store | None
) -> Backend:
    backend: TorchBackend
    if device == "cuda":
        index = placement.gpu_index(torch.cuda.device_count())
        _refuse_shared_gpu(index, host)
        backend = CudaBackend(placement, host, torch.device("cuda", index))
    else:
        backend = TorchBackend(placement, host, torch.device("cpu"))
    if store is not None:
        backend.connect(store)
    return backend


def _refuse_shared_gpu(index: int, host: HostChannel) -> None:
    own = f"{socket.gethostname()} {torch.cuda.get_device_properties(index).uuid}"
    gpus = host.all_gather_objects(own)
    if len(set(gpus)) < len(gpus):
        raise SettingsError("Several ranks have the same GPU. Ask for one GPU for each task.")
