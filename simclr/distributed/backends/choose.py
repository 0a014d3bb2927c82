"""Which kind of device to use, and its backend."""

import importlib.metadata
import os
import pkgutil

import torch

from simclr.config.schema import BACKENDS
from simclr.distributed.backends.base import Backend
from simclr.errors import SettingsError


def choose_device(wanted: str) -> tuple[str, int]:
    """Resolve `auto`, and count the processes that this host's devices of that kind need."""
    device = wanted
    if wanted == "auto":
        device = "cuda" if torch.cuda.device_count() else "cpu"
        if os.environ.get("PJRT_DEVICE") == "TPU" and _installed("torch_xla"):
            device = "xla"
    return device, backend_class(device).count_processes()


def backend_class(device: str) -> type[Backend]:
    if device == "xla":  # Its module cannot even be imported without the right torch_xla.
        _load_torch_xla()
    found: type[Backend] = pkgutil.resolve_name(BACKENDS[device])
    return found


def _load_torch_xla() -> None:
    cure = 'In the checkout, run pip install ".[tpu]", or ".[xla]" on a host without a TPU.'
    version = _installed("torch_xla")
    if version is None:
        raise SettingsError(f"device=xla needs torch_xla, which is not installed. {cure}")
    if not version.split(".")[:2] == torch.__version__.split(".")[:2] == ["2", "9"]:
        raise SettingsError(
            f"device=xla needs version 2.9 of both torch and torch_xla, but finds torch "
            f"{torch.__version__} and torch_xla {version}. {cure}"
        )
    os.environ.setdefault("PJRT_DEVICE", "TPU")  # torch_xla itself would fall back to the CPU.
    try:
        importlib.import_module("torch_xla")
    except ImportError as error:
        raise SettingsError(
            f"torch_xla does not load: {error}. It needs a Python with a shared libpython: "
            "docs/tpu.md shows how to get one."
        ) from None


def _installed(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
