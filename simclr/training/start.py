"""Start a training job's ranks. This runs before torch is imported."""

import dataclasses

from simclr.distributed.launch import launch
from simclr.overrides import Request


def start(request: Request) -> str:
    """Returns the run folder."""
    device, nproc = request.settings["device"], request.settings["launch.nproc"]
    return str(launch("simclr.training.run:run", dataclasses.asdict(request), device, nproc))
