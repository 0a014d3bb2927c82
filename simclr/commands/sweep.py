"""`-m`: a job for each combination of values, through Hydra's own sweepers and launchers."""

import dataclasses
import itertools
import json
import math
import os
import shlex
import shutil
import sys
import tempfile
import traceback
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from simclr.commands import start
from simclr.config.commands import SCHEMAS
from simclr.config.compose import (
    PATH_KEYS,
    Request,
    compose_request,
    is_hydras,
    parse_override,
    paths_in,
    sort_arguments,
)
from simclr.config.user_files import (
    FLAGS,
    GROUPS,
    Places,
    composed,
    hydras_reason,
    searching,
    user_config,
)
from simclr.distributed.launch.placement import find_placement
from simclr.errors import RunError, SettingsError
from simclr.files import CONF, checksum, write_json
from simclr.reporting.measures import measure_in

EVERY_KEY = "simclr_every_key"
# Each run keeps its own log and settings, so Hydra need write none.
QUIET = ["hydra/job_logging=none", "hydra/hydra_logging=none", "hydra.output_subdir=null"]


class Sweep(NamedTuple):
    places: Places
    fixed: list[str]  # Every job gets these unchanged.
    for_hydra: list[str]
    choices: list[str]  # These of `for_hydra` say which launcher and sweeper there are.


@dataclasses.dataclass
class _Task:
    """What a launcher calls for each job, perhaps in another process or on another host."""

    command: str
    fixed: list[str]
    planned: list[Request]  # This is empty if the sweeper chooses as it goes.
    folder: str  # The command was started here, and so its paths start here.
    outcomes: str

    def __call__(self, _: DictConfig) -> float:
        """Return the job's score for a sweeper to maximise. A job without one gets the worst."""
        hydra = HydraConfig.get()
        number = int(hydra.job.num)
        own = [as_argument(each) for each in hydra.overrides.task if EVERY_KEY not in each]
        os.chdir(self.folder)
        placement = find_placement(os.environ)
        if placement.rank == 0:
            of = f" of {len(self.planned)}" if self.planned else ""
            print(f"{'job':<11}{number + 1}{of}: {shlex.join(own)}", flush=True)
        outcome: dict[str, Any] = {"number": number, "overrides": own}
        try:
            outcome |= self._run(number, own)
        except Exception as error:
            if placement.world_size > 1:  # The other ranks cannot go on to the next job together.
                raise
            outcome["error"] = str(error)
            if not isinstance(error, RunError):
                traceback.print_exc()
            print(f"error: {error}", file=sys.stderr, flush=True)
        if placement.rank == 0:
            write_json(Path(self.outcomes, f"{number}.json"), outcome)
        return -math.inf if outcome.get("score") is None else float(outcome["score"])

    def _run(self, number: int, own: list[str]) -> dict[str, Any]:
        request = compose_request([*self.fixed, *own], self.command, self.planned[:number])
        # Each job needs a folder or a file of its own.
        if not self.planned and (request.settings.get("run_dir") or "out" in request.settings):
            request = dataclasses.replace(request, earlier_jobs=[request.overrides] * number)
        result = start(self.command, request)
        if self.command != "train":
            return {"score": _score_in(result, "") if isinstance(result, dict) else None}
        if not os.path.exists(result):  # Only rank 0's host may have the folder.
            return {}
        from simclr.runs.folder import RunFolder

        scores = [line for line in RunFolder(Path(result)).metrics() if "effective_rank" in line]
        score = _score_in(scores[-1], "knn_") if scores else None
        return {"run": result, "score": score, "device": request.settings["device"]}


def _score_in(result: dict[str, Any], prefix: str) -> float | None:
    measure = measure_in(result, prefix)
    return result[prefix + measure] if measure else None


def sweep(command: str, arguments: Sequence[str]) -> None:
    # submitit then warns a job with the signal that makes it save and requeue itself.
    os.environ.setdefault("SUBMITIT_PREEMPT_SIGNAL", "USR1")
    parts = split_sweep(arguments, command)
    name = parts.places.primary(command)
    with ExitStack() as stack:
        stack.enter_context(searching([*parts.places.folders, str(CONF)]))
        config = composed(name, parts.choices)
        overrides = _adding_absent_groups(name, parts) + QUIET + _taking_every_key(config, command)
        hydra = config.hydra
        if "direction" in hydra.sweeper:  # Optuna's own default is to minimise.
            overrides.append("hydra.sweeper.direction=maximize")
        is_grid = hydra.sweeper._target_.endswith("BasicSweeper") and not hydra.sweeper.params
        planned = compose_sweep(arguments, command) if is_grid else []
        place = OmegaConf.to_container(hydra.sweep, resolve=False)["dir"]  # type: ignore[index, call-overload]
        is_plain = is_grid and hydra.launcher._target_.endswith("BasicLauncher")
        if is_plain and place.startswith("multirun/${now"):  # Hydra would leave nothing of use.
            place = stack.enter_context(tempfile.TemporaryDirectory())
            overrides.append(f"hydra.sweep.dir='{place}'")
        else:
            place = "multirun"
        outcomes = os.path.abspath(os.path.join(place, f".outcomes-{uuid.uuid4().hex[:8]}"))
        stack.callback(shutil.rmtree, outcomes, ignore_errors=True)
        task = _Task(command, parts.fixed, planned, os.getcwd(), outcomes)
        engine = GlobalHydra.instance().hydra
        assert engine is not None
        try:
            engine.multirun(name, task, overrides, with_log_configuration=False)
        except HydraException as error:
            raise SettingsError(f"Hydra cannot run this sweep: {hydras_reason(error)}") from None
        jobs = [json.loads(path.read_bytes()) for path in Path(outcomes).glob("*.json")]
    _conclude(sorted(jobs, key=lambda job: job["number"]))


def _adding_absent_groups(name: str, parts: Sweep) -> list[str]:
    """Hydra wants a plus before a recipe that replaces none in the file's list of defaults."""
    others = [each for each in parts.choices if each.partition("=")[0] not in GROUPS]
    absent = set(GROUPS) - set(composed(name, others).hydra.runtime.choices)
    return [f"+{each}" if each.partition("=")[0] in absent else each for each in parts.for_hydra]


def _taking_every_key(config: DictConfig, command: str) -> list[str]:
    """A file of plain keys lacks the others. Jobs compose their own, so no value is used."""
    if OmegaConf.get_type(config) is not dict:
        return []
    keys = dataclasses.asdict(SCHEMAS[command]())
    ConfigStore.instance().store(command, keys, group=EVERY_KEY, package="_global_")
    return [f"+{EVERY_KEY}={command}"]


def _conclude(jobs: list[dict[str, Any]]) -> None:
    scored = [job for job in jobs if job.get("run") and job["score"] is not None]
    if scored and find_placement(os.environ).world_size == 1:
        runs = list(dict.fromkeys(job["run"] for job in scored))
        name = f"sweep-{checksum([repr(runs).encode()]):08x}.json"
        overrides = [f"weights={run}" for run in runs]
        overrides.append(f"out={Path(runs[0]).with_name(name)}")
        # The sweep's own host may have no device of the jobs' kind.
        overrides += ["device=cpu"] if scored[0]["device"] == "cpu" else []
        try:
            start("compare", compose_request(overrides, "compare"))
        except RunError as error:
            print(f"warning: The runs cannot be compared. {error}", file=sys.stderr)
    if failed := [job for job in jobs if "error" in job]:
        first = failed[0]
        raise RunError(
            f"{len(failed)} of {len(jobs)} jobs failed. "
            f"The first of them was {shlex.join(first['overrides'])}: {first['error']}"
        )


def asks_for_a_sweep(command: str, arguments: Sequence[str]) -> bool:
    """Whether a config has Hydra's `mode: MULTIRUN`, which stands for -m."""
    parts = split_sweep(arguments, command)
    if not (any(parts.places) or parts.choices):
        return False
    mode = user_config(command, parts.places, parts.choices).hydra.mode
    if mode is not RunMode.MULTIRUN and any(each.startswith("hydra/") for each in arguments):
        raise SettingsError("Hydra's launchers and sweepers run sweeps. Add -m, even for one job.")
    return mode is RunMode.MULTIRUN


def compose_sweep(overrides: Sequence[str], command: str = "train") -> list[Request]:
    """A request for each combination of values, all checked before any of them runs."""
    sweep = split_sweep(overrides, command)
    parsed = [
        parse_override(*each.split("=", 1)) for each in sweep.for_hydra if not is_hydras(each)
    ]
    for each in parsed:
        if each.is_sweep_override() and not each.is_discrete_sweep():
            raise SettingsError(f"{each.input_line} must list its values, or use range().")
    requests: list[Request] = []
    for combination in itertools.chain(*BasicSweeper.split_arguments(parsed, None)):
        arguments = [*sweep.fixed, *map(as_argument, combination)]
        requests.append(compose_request(arguments, command, requests))
    return requests


def split_sweep(overrides: Sequence[str], command: str) -> Sweep:
    places, pairs, choices = sort_arguments(overrides, command)
    fixed = [each for each in overrides if each.startswith(FLAGS)]
    fixed += [each for each in choices if each.startswith("hydra.searchpath=")]
    for_hydra = list(choices)
    for key, text in pairs if command == "compare" else dict(pairs).items():
        if key in PATH_KEYS and len(paths := paths_in(text)) > 1:
            quoted = (QuotedString(path, Quote.single).with_quotes() for path in paths)
            for_hydra.append(f"{key}={','.join(quoted)}")
        elif key not in PATH_KEYS and parse_override(key, text).is_sweep_override():
            for_hydra.append(f"{key}={text}")
        else:
            fixed.append(f"{key}={text}")
    # An experiment or a recipe may choose the launcher, as it does in Hydra.
    groups = [each for each in fixed if each.partition("=")[0] in GROUPS]
    single = [
        each for each in choices if not parse_override(*each.split("=", 1)).is_sweep_override()
    ]
    if any(places) or choices:
        fixed = [each for each in fixed if each not in groups]
        return Sweep(places, fixed, for_hydra + groups, single + groups)
    return Sweep(places, fixed, for_hydra, single)


def as_argument(override: str) -> str:
    """From one of Hydra's overrides for a job, to what a user would type for it."""
    key, _, text = override.partition("=")
    return f"{key}={parse_override(key, text).value()}" if key in PATH_KEYS else override
