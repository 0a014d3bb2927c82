"""Start a training job's ranks. This runs before torch is imported."""

import dataclasses

from simclr.config import unflatten
from simclr.distributed.launch import Job, launch
from simclr.overrides import Request


def start(request: Request) -> str:
    """Returns the run folder."""
    config, argument = unflatten(request.settings), dataclasses.asdict(request)
    job = Job("simclr.training.run:run", argument, config.device, config.launch.timeout)
    return str(launch(job, config.launch.nproc))
