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
    keeps_progress = command in ("train", "pack") or (
        command == "eval" and (settings["protocol"] == "finetune" or bool(settings["preset"]))
    )
    alone = "device" not in settings or command == "inspect"
    device = "cpu" if alone else settings["device"]
    job = Job(TARGETS[command], argument, device, timeout, alone, keeps_progress)
    return launch(job, 1 if alone else settings["launch.nproc"])
