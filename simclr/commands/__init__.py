"""Finds a command's function and launches it. This module runs before torch is imported."""

import dataclasses
import time
from typing import Any

from simclr.config.compose import Request
from simclr.config.schema import LaunchConfig
from simclr.distributed.launch.placement import Job
from simclr.distributed.launch.spawn import launch

TARGETS = {
    "train": "simclr.commands.train:train",
    "eval": "simclr.commands.eval:evaluate",
    "compare": "simclr.commands.compare:compare",
    "embed": "simclr.commands.embed:embed",
    "export": "simclr.commands.export:export",
    "report": "simclr.commands.report:report",
    "inspect": "simclr.commands.inspect:inspect",
    "pack": "simclr.commands.pack:pack",
    "check": "simclr.commands.check:check",
}


def start(command: str, request: Request) -> Any:
    settings = request.settings
    argument = dataclasses.asdict(request) | {"began": time.time()}
    timeout = settings.get("launch.timeout", LaunchConfig().timeout)
    if "device" not in settings or command == "inspect":  # These run as a single process.
        return launch(Job(TARGETS[command], argument, "cpu", timeout, alone=True), 1)
    job = Job(TARGETS[command], argument, settings["device"], timeout)
    return launch(job, settings["launch.nproc"])
