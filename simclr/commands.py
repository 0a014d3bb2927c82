"""The table of commands, and starting one. This runs before torch is imported."""

import dataclasses
from typing import Any

from simclr.config import LaunchConfig
from simclr.distributed.launch import Job, launch
from simclr.overrides import Request

TARGETS = {
    "train": "simclr.training.run:run",
    "inspect": "simclr.preparing.inspect:inspect",
    "pack": "simclr.preparing.pack:pack",
}
ON_DEVICES = ("train",)  # the others are one process, with workers


def start(command: str, request: Request) -> Any:
    settings, argument = request.settings, dataclasses.asdict(request)
    timeout = settings.get("launch.timeout", LaunchConfig().timeout)
    if command not in ON_DEVICES:
        return launch(Job(TARGETS[command], argument, "cpu", timeout, alone=True), 1)
    job = Job(TARGETS[command], argument, settings["device"], timeout)
    return launch(job, settings["launch.nproc"])
