"""What a setting is made of: its help text, the rule for its values, and its role in a run."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any


class Role(Enum):
    SHAPES_RUN = auto()  # A resumed run inherits it, and refuses another value.
    SHAPES_WEIGHTS = auto()  # The same, and not even a branch may change it.
    SHAPES_SCORE = auto()  # It is not inherited, and it names the result of `simclr eval`.
    ADJUSTABLE = auto()  # A resumed run inherits it, and accepts another value.
    PER_COMMAND = auto()  # It is never inherited.


@dataclass(frozen=True)
class Rule:
    text: str  # This completes "The value must be ...".
    holds: Callable[[Any], bool]
    choices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Setting:
    help: str
    rule: Rule | None
    role: Role
    is_path: bool  # Paths bypass Hydra, whose grammar misreads `~`, accents, commas and `=`.


def setting(
    default: Any,
    help: str,
    rule: Rule | None = None,
    role: Role = Role.SHAPES_RUN,
    is_path: bool = False,
) -> Any:
    metadata = {"setting": Setting(help, rule, role, is_path)}
    if isinstance(default, tuple):
        return field(default_factory=lambda: list(default), metadata=metadata)
    return field(default=default, metadata=metadata)


def group(schema: type) -> Any:
    return field(default_factory=schema)


def one_of(*choices: str) -> Rule:
    return Rule(f"one of {', '.join(choices)}", lambda value: value in choices, choices)


def from_0_to(most: float) -> Rule:
    return Rule(f"from 0 to {most}", lambda value: 0 <= value <= most)


def _auto_or_at_least(least: int) -> Callable[[Any], bool]:
    return lambda value: value == "auto" or (type(value) is int and value >= least)


def _is_all_or_numbers(value: Any) -> bool:
    if not isinstance(value, list):
        return bool(value == "all")
    return bool(value) and all(type(each) is int and each > 0 for each in value)


ABOVE_0 = Rule("above 0", lambda value: 0 < value < math.inf)
AT_LEAST_0 = Rule("0 or more", lambda value: 0 <= value < math.inf)
AT_LEAST_2 = Rule("2 or more", lambda value: value >= 2)
SHARE = from_0_to(1)
SHARE_ABOVE_0 = Rule("above 0 and at most 1", lambda value: 0 < value <= 1)
SEED = Rule("from 0 to 2**63 - 1", lambda value: 0 <= value < 2**63)
AUTO_OR_ABOVE_0 = Rule("auto or a number above 0", _auto_or_at_least(1))
AUTO_OR_COUNT = Rule("auto or a number, 0 or more", _auto_or_at_least(0))
AUTO_OR_BOOL = Rule("auto, true or false", lambda value: value == "auto" or type(value) is bool)
TILE = Rule(
    "auto, none, or a number from 8 on",
    lambda value: value == "none" or _auto_or_at_least(8)(value),
)
CROP = Rule(
    "whole, or above 0 and at most 1",
    lambda value: value == "whole" or (type(value) in (int, float) and 0 < value <= 1),
)
ARGUMENTS = Rule("a mapping, such as {global_pool:avg}", lambda value: isinstance(value, dict))
MEANS = Rule("a number for each channel", lambda value: value and all(map(math.isfinite, value)))
DEVIATIONS = Rule("a number above 0 for each channel", lambda value: value and min(value) > 0)
BANDS = Rule("all, or a list of numbers from 1 on, such as [4,3,2]", _is_all_or_numbers)
COLUMN = Rule(
    "a column's header, its number from 1 on, or none",
    lambda value: type(value) is str or (type(value) is int and value > 0),
)
VALUE_RANGE = Rule(
    "[black, white], with black below white",
    lambda value: len(value) == 2 and -math.inf < value[0] < value[1] < math.inf,
)
