"""Finds a command's function and launches it. This module runs before torch is imported."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

from simclr.config.compose import Request, compose_request
from simclr.config.schema import LaunchConfig
from simclr.distributed.launch.placement import Job
from simclr.distributed.launch.spawn import launch
from simclr.errors import SettingsError


def start(command: str, request: Request) -> Any:
    settings = request.settings
    argument = dataclasses.asdict(request) | {"began": time.time()}
    timeout = settings.get("launch.timeout", LaunchConfig().timeout)
    keeps_progress = command in ("train", "pack") or (
        command == "eval" and (settings["protocol"] == "finetune" or bool(settings["preset"]))
    )
    alone = "device" not in settings or command == "inspect"
    device = "cpu" if alone else settings["device"]
    target = f"simclr.commands.{command}:{'evaluate' if command == 'eval' else command}"
    job = Job(target, argument, device, timeout, alone, keeps_progress)
    return launch(job, 1 if alone else settings["launch.nproc"])


def call(command: str, overrides: Sequence[str], data: Any) -> Any:
    """Run a command for a Python program, on its own `data` unless that is None."""
    for each in overrides:
        if not isinstance(each, str):
            raise SettingsError(
                f'Expected text such as "seed=1", not {type(each).__name__}. Pass images as data=.'
            )
    request = compose_request(overrides, command)
    if data is None:
        return start(command, request)
    if "data.root" in request.overrides:
        raise SettingsError("Give either data= or data.root, and not both.")
    from simclr.data.sources.python import registered

    with registered(data, _starts_processes(request.settings)) as root:
        return start(command, compose_request([*overrides, f"data.root={root}"], command))


def _starts_processes(settings: dict[str, Any]) -> bool:
    from simclr.distributed.backends.choose import backend_class, choose_device

    device, count = choose_device(settings["device"])
    return backend_class(device).starts_own_ranks or (settings["launch.nproc"] or count) > 1
