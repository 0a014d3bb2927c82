"""Reading the arguments of a command: settings, paths, and what is meant for Hydra."""

import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from simclr.config.commands import SCHEMAS
from simclr.config.settings import ALL_SETTINGS, flatten, no_such_key
from simclr.config.user_files import FLAGS, Places
from simclr.errors import SettingsError
from simclr.files import is_url

PATH_KEYS = [key for key, about in ALL_SETTINGS.items() if about.is_path]


class Arguments(NamedTuple):
    places: Places
    pairs: list[tuple[str, str]]  # These are settings.
    choices: list[str]  # These are for Hydra: an experiment, a launcher, its search path.


def sort_arguments(overrides: Sequence[str], command: str) -> Arguments:
    flags = dict(each.split("=", 1) for each in overrides if each.startswith(FLAGS) and "=" in each)
    places = Places(*map(flags.get, FLAGS))
    rest = [each for each in overrides if each.partition("=")[0] not in FLAGS]
    has_files = any(places) or any(each.startswith("hydra.searchpath=") for each in rest)
    known = flatten(SCHEMAS[command]())
    pairs = []
    choices = []
    for override in rest:
        key, equals, text = override.partition("=")
        if not equals:
            raise SettingsError(f"Expected key=value, not {override}. --help-all lists the keys.")
        if key.lstrip("+") in known:  # Every key exists already, so Hydra's `+` adds nothing.
            pairs.append((key.lstrip("+"), text))
        elif is_hydras(override) or (has_files and not _looks_like_a_setting(key, known)):
            choices.append(override)
        else:
            raise SettingsError(no_such_key(key.lstrip("+"), command))
    return Arguments(places, pairs, choices)


def _looks_like_a_setting(key: str, known: Iterable[str]) -> bool:
    """Otherwise it may be a group or a key of the user's own."""
    group, dot, _ = key.lstrip("+").partition(".")
    return bool(dot) and any(name.startswith(f"{group}.") for name in known)


def is_hydras(override: str) -> bool:
    return override.lstrip("+").startswith(("hydra.", "hydra/"))


def parse_override(key: str, text: str) -> Override:
    try:
        return OverridesParser.create().parse_overrides([f"{key}={text}"])[0]
    except HydraException:
        raise SettingsError(f"Hydra cannot read the value in {key}={text}.") from None


def paths_in(text: str) -> list[str]:
    """A comma separates paths, unless the whole text is one."""
    exists = os.path.exists(os.path.expanduser(text))
    is_one_path = exists or unquote(text) != text or "{" in text
    return [text] if is_one_path else text.split(",")


def listed_paths(text: str) -> list[str]:
    """The paths in A,B or in Hydra's [A,B]."""
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    paths = paths_in(text)
    return paths if len(paths) == 1 else [path.strip() for path in paths if path.strip()]


def unquote(text: str) -> str:
    quoted = re.fullmatch(r"'([^']*)'|\"([^\"]*)\"", text)
    return text[1:-1] if quoted else text


def as_path(key: str, text: str) -> str | None:
    if text == "null" and key != "resume":
        return None
    if not unquote(text):
        raise SettingsError(f"{key}= has no value. Is a shell variable unset?")
    path = unquote(text)
    return path.rstrip("/") if is_url(path) else os.path.normpath(os.path.expanduser(path))
