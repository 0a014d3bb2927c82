"""Turns a command's arguments into checked settings, through Hydra's compose API.

Composing, unlike `@hydra.main`, leaves no folders behind and does not take over logging.
"""

import os
import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from hydra import compose
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from simclr.config import user_files
from simclr.config.commands import SCHEMAS
from simclr.config.settings import ALL_SETTINGS, flatten, no_such_key, shapes_run, unflatten
from simclr.config.user_files import FLAGS, GROUPS, Places
from simclr.errors import SettingsError, nearest
from simclr.files import CONF, is_url

PYTHON = "python:"  # A root that starts so is no path: see data/sources/python.py.
CHOSEN_IF_NULL = ("data.bands", "data.value_range")
PATH_KEYS = [key for key, about in ALL_SETTINGS.items() if about.is_path]


def _writable(schema: type) -> DictConfig:
    """Build a writable config for Hydra's overrides: a frozen dataclass gives a read-only one."""
    root: DictConfig = OmegaConf.structured(schema)
    for node in (root, *root.values()):
        if isinstance(node, DictConfig):
            OmegaConf.set_readonly(node, False)
    return root


for _command, _schema in SCHEMAS.items():
    ConfigStore.instance().store(name=f"{_command}_schema", node=_writable(_schema))


@dataclass(frozen=True)
class Request:
    """One job as it was asked for. Plain data, so that it can travel to other processes."""

    settings: dict[str, Any]  # These are the defaults, the recipe and the overrides together.
    overrides: dict[str, Any]  # The user has set these, in the command or in their own files.
    earlier_jobs: list[dict[str, Any]]  # These are the overrides of a sweep's earlier jobs.
    began: float = field(default_factory=time.time)  # train.minutes counts from here.

    @property
    def stated(self) -> dict[str, Any]:
        """The overrides, without those that only ask the run to choose."""
        return {
            key: value
            for key, value in self.overrides.items()
            if key in PATH_KEYS
            or not (shapes_run(key) and value == (None if key in CHOSEN_IF_NULL else "auto"))
        }


def names_a_factory(root: str) -> bool:
    return root.startswith(PYTHON) and ":" in root.removeprefix(PYTHON)


def refuse_stored_code(settings: dict[str, Any], overrides: dict[str, Any]) -> None:
    """A checkpoint may come from anywhere, so it must not choose what code runs."""
    for key in ("data.root", "data.val_root"):
        if key not in overrides and names_a_factory(settings[key] or ""):
            raise SettingsError(
                f"This run's images come from the function {settings[key]}, which is called only "
                f"if you name it. Add {key}={settings[key]}, or other images."
            )


def options_of(group: str) -> list[str]:
    return sorted(path.stem for path in (CONF / group).glob("*.yaml"))


def _default_recipe(settings: dict[str, Any]) -> str:
    if settings.get("model.init"):
        return "adapt"
    return "folder" if settings.get("data.root") else "demo"


def compose_request(
    overrides: Sequence[str], command: str = "train", earlier: Sequence[Request] = ()
) -> Request:
    """`overrides` may also hold Hydra's flags for configs, as in --config-dir=FOLDER."""
    places, pairs, choices = sort_arguments(overrides, command)
    for root in ("data.root", "data.val_root"):
        if sum(key == root and text.endswith(".tar") for key, text in pairs) > 1:
            raise SettingsError(f"The shell has expanded the braces in {root}. Put it in quotes.")
    texts = dict(pairs)
    paths: dict[str, Any] = {key: _as_path(key, texts[key]) for key in PATH_KEYS if key in texts}
    if command == "compare" and paths.get("weights"):
        # A shell turns weights=runs/{a,b} into two arguments.
        listed = [each for key, text in pairs if key == "weights" for each in _listed_paths(text)]
        paths["weights"] = [_as_path("weights", each) for each in listed]
    values = {key: text for key, text in texts.items() if key not in PATH_KEYS}
    for key, text in values.items():
        if parse_override(key, text).is_sweep_override():
            raise SettingsError(f"{key}={text} has several values. Add -m to run a job for each.")
    tree: dict[str, Any] = {}
    if any(places) or any(not each.startswith("hydra/") for each in choices):
        groups = [f"{group}={values.pop(group)}" for group in GROUPS if group in values]
        tree = user_files.tree_of_files(command, places, [*choices, *groups])
        values |= {group: str(tree.pop(group)) for group in GROUPS if tree.get(group)}
    keys = [key for key in texts if key not in GROUPS] + [key for key in GROUPS if key in values]
    in_files = user_files.settings_in(tree, command)
    from_files = {key: value for key, value in in_files.items() if key not in texts}
    if hasattr(SCHEMAS[command], "recipe"):
        values.setdefault("recipe", _default_recipe(from_files | paths))
    values |= {group: _option(group, values[group]) for group in GROUPS if group in values}
    settings = _compose(command, values) | paths
    if from_files:
        from_files = user_files.interpolated(from_files, tree, settings)
        for key in PATH_KEYS:
            if key in from_files:
                paths[key] = _path_from_a_file(key, from_files[key], command)
        others = {key: value for key, value in from_files.items() if key not in paths}
        settings = _compose(command, values, others) | paths
    unflatten(settings, SCHEMAS[command])
    own = {key: settings[key] for key in (*from_files, *keys)}
    return Request(settings, own, [request.overrides for request in earlier])


def _path_from_a_file(key: str, value: Any, command: str) -> Any:
    if value is None:
        return None
    if command == "compare" and key == "weights":
        listed = value if isinstance(value, list) else _listed_paths(value)
        return [_as_path(key, str(each)) for each in listed]
    return _as_path(key, str(value))


def _option(group: str, text: str) -> str:
    name = _unquote(text)
    known = options_of(group)
    if name not in known:
        raise SettingsError(
            f"{group}={name} must be one of {', '.join(known)}.{nearest(name, known)}"
        )
    return name


def _compose(
    command: str, values: dict[str, str], from_files: dict[str, Any] | None = None
) -> dict[str, Any]:
    try:
        with user_files.searching([str(CONF)]):
            composed = compose(command, [f"{key}={text}" for key, text in values.items()])
        for name, value in (from_files or {}).items():
            OmegaConf.update(composed, name, value, merge=False)
        return flatten(OmegaConf.to_object(composed))
    except (HydraException, OmegaConfBaseException) as error:
        cause = error if isinstance(error, OmegaConfBaseException) else error.__cause__ or error
        key = getattr(cause, "full_key", None)
        reason = str(cause).partition("\n")[0]
        subject = f"{key}={values[key]}" if key in values else key or "A setting"
        raise SettingsError(f"{subject} is not valid: {reason}.") from None


def sort_arguments(
    overrides: Sequence[str], command: str
) -> tuple[Places, list[tuple[str, str]], list[str]]:
    """Return the places of the user's configs, each setting's key and text, and Hydra's choices.

    A choice is an experiment, a launcher, or a key of Hydra's own such as its search path.
    """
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
    return places, pairs, choices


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
    is_one_path = exists or _unquote(text) != text or "{" in text
    return [text] if is_one_path else text.split(",")


def _listed_paths(text: str) -> list[str]:
    """The paths in A,B or in Hydra's [A,B]."""
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    paths = paths_in(text)
    return paths if len(paths) == 1 else [path.strip() for path in paths if path.strip()]


def _unquote(text: str) -> str:
    quoted = re.fullmatch(r"'([^']*)'|\"([^\"]*)\"", text)
    return text[1:-1] if quoted else text


def _as_path(key: str, text: str) -> str | None:
    if text == "null" and key != "resume":
        return None
    if not _unquote(text):
        raise SettingsError(f"{key}= has no value. Is a shell variable unset?")
    path = _unquote(text)
    return path.rstrip("/") if is_url(path) else os.path.normpath(os.path.expanduser(path))
