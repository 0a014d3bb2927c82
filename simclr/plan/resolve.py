"""From a request to a RunPlan. Each of these wins over those before it:

defaults < recipe < derived by rules < stored in the run < stated by the user
"""

import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from simclr import log
from simclr.config.compose import CHOSEN_IF_NULL, PYTHON, Request
from simclr.config.fields import Role
from simclr.config.schema import Config, LoopConfig
from simclr.config.settings import Settings, flatten, role_of, shapes_run, with_settings
from simclr.data.sources.builtin import is_synthetic
from simclr.distributed.host import HostChannel
from simclr.errors import SettingsError
from simclr.plan.facts import Choice, Facts, Rule
from simclr.runs.locate import Run

AnyConfig = TypeVar("AnyConfig", bound=LoopConfig)

ROOTS = ("data.root", "data.val_root")
# These describe the user's images, and so they are no part of a method.
BEYOND_RECIPES = ("seed", "data.", "augment.upright")


@dataclass(frozen=True)
class RunPlan(Generic[AnyConfig]):
    """What a run will do. An `auto` is left only where each job may choose for its hardware."""

    config: AnyConfig
    choices: tuple[Choice, ...] = ()  # These are the derived values, with their reasons.

    def derive(self, rules: Sequence[Rule], facts: Facts) -> "RunPlan[AnyConfig]":
        config = self.config
        made = list(self.choices)
        for rule in rules:
            for choice in rule(config, facts):
                before = flatten(config)
                changes = {
                    key: value
                    for key, value in choice.settings.items()
                    if key not in facts.stated and value != before[key]
                }
                if changes:
                    config = with_settings(config, changes)
                    made.append(choice._replace(settings=changes))
        return RunPlan(config, tuple(made))

    def by_first_rank(
        self, extend: Callable[[], "RunPlan[AnyConfig]"], host: HostChannel
    ) -> "RunPlan[AnyConfig]":
        """Rank 0 measures and derives in `extend`, and all ranks get its plan."""

        def as_plain_data() -> tuple[Settings, list[tuple[Any, ...]]]:
            plan = extend()
            return flatten(plan.config), list(map(tuple, plan.choices))

        settings, choices = host.from_first_rank(as_plain_data)
        return RunPlan(with_settings(self.config, settings), tuple(map(Choice._make, choices)))

    def extended(
        self, rules: Sequence[Rule], facts: Facts, host: HostChannel
    ) -> "RunPlan[AnyConfig]":
        """Derive and announce more choices, by rank 0's clock."""
        more = self.by_first_rank(lambda: RunPlan(self.config).derive(rules, facts), host)
        more.announce()
        return RunPlan(more.config, self.choices + more.choices)

    def announce(self) -> None:
        for settings, reason, is_announced in self.choices:
            made = [f"{key}={_as_override(value)}" for key, value in settings.items()]
            if is_announced:
                log.row("chosen", f"{' '.join(made)}: {reason}")


def _as_override(value: object) -> str:
    return "null" if value is None else str(value).lower()


def before_rules(request: Request, run: Run) -> Settings:
    """The settings of a run that continues, or those from which a new one's are derived."""
    if run.checkpoint is None:
        return request.settings
    stored = run.checkpoint["settings"]
    return _resumed(request, stored, run) if run.resumes else _branched(request, stored)


def with_absolute_roots(config: Config) -> Config:
    """A run stores them so, to be continued from any folder."""
    settings = flatten(config)
    roots = [key for key in ROOTS if settings[key] and not is_synthetic(settings[key])]
    paths = [key for key in roots if not settings[key].startswith(PYTHON)]
    return with_settings(config, {key: os.path.abspath(settings[key]) for key in paths})


def _inherited(request: Request, stored: Settings) -> Settings:
    not_inherited = (Role.PER_COMMAND, Role.SHAPES_SCORE)
    return request.settings | {
        key: stored[key] for key in stored if role_of(key) not in not_inherited
    }


def _resumed(request: Request, stored: Settings, run: Run) -> Settings:
    inherited = _inherited(request, stored)
    settings = inherited | request.stated
    if run.has_finished and "eval.crop_fraction" in stored:  # Its backbone has been written.
        settings["eval.crop_fraction"] = stored["eval.crop_fraction"]
    # The images may have moved. Their content is compared later.
    movable = [key for key in ROOTS if stored[key] and settings[key]]
    if (stored["data.root"] == "synthetic") != is_synthetic(settings["data.root"]):
        movable = []  # A switch between synthetic and real images is no move.
    fixed = [key for key in request.stated if shapes_run(key) and key not in movable]
    if changes := differences(settings, inherited, fixed):
        cure = "Choose another run_dir."
        if "resume" in settings:
            cure = (
                f"To go on from its weights with yours, add resume={shlex.quote(run.newest)} and "
                "another run_dir. To start afresh, add resume=never."
            )
        raise SettingsError(f"{run.location} holds a run with other settings: {changes}. {cure}")
    return settings


def _branched(request: Request, stored: Settings) -> Settings:
    fixed = [key for key in stored if role_of(key) is Role.SHAPES_WEIGHTS]
    settings = _inherited(request, stored)
    if request.overrides.get("recipe", stored["recipe"]) != stored["recipe"]:
        settings |= _of_another_recipe(request.settings, stored)
    if "train.epochs" in request.overrides:
        settings["train.steps"] = None  # Inherited steps would win over these epochs.
    settings["train.minutes"] = None  # That was the budget of the other run's command.
    # For these keys, an override of `auto` or `null` keeps the checkpoint's value.
    kept = set(fixed).union(CHOSEN_IF_NULL) - request.stated.keys()
    settings |= {key: value for key, value in request.overrides.items() if key not in kept}
    if changes := differences(settings, stored, fixed):
        raise SettingsError(
            f"A branch keeps the checkpoint's weights and optimizer, so it cannot have {changes}."
        )
    return settings


def _of_another_recipe(recipe: Settings, stored: Settings) -> Settings:
    """The settings that a branch takes from a new recipe.

    It takes every key of the training method, and any other key that the recipe itself sets.
    """
    defaults = flatten(Config())
    kept = ("model.structured_start",)  # The start is past, whatever the recipe says of it.
    # The recipe's optimizer settings may be tuned for another optimizer than the checkpoint's.
    of_optimizer = ("optim.",) if recipe["optim.name"] != stored["optim.name"] else ()

    def is_of_method(key: str) -> bool:
        return role_of(key) is Role.SHAPES_RUN and not key.startswith(BEYOND_RECIPES)

    return {
        key: value
        for key, value in recipe.items()
        if (is_of_method(key) or value != defaults[key]) and not key.startswith(kept + of_optimizer)
    }


def differences(ours: Settings, stored: Settings, keys: list[str]) -> str:
    changed = [key for key in keys if ours[key] != stored[key]]
    return ", ".join(f"{key}={ours[key]} (stored: {stored[key]})" for key in changed)
