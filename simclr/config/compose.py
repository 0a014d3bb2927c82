"""Turns what the user typed into checked settings, through Hydra's compose API.

Composing, unlike `@hydra.main`, leaves no folders behind and does not take over logging.
"""

import itertools
import os
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from simclr.config.schema import SCHEMAS
from simclr.config.settings import ALL_SETTINGS, flatten, unflatten
from simclr.errors import SettingsError, nearest
from simclr.files import CONF

PATH_KEYS = [key for key, about in ALL_SETTINGS.items() if about.is_path]
GROUPS = ("recipe", "protocol", "preset")
PYTHON = "python:"  # A root that starts so is no path: see data/sources/python.py.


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

    settings: dict[str, Any]
    typed: list[str]  # the keys that the user set
    earlier_jobs: list[dict[str, Any]]  # what the jobs before this one in a sweep typed
    began: float = field(default_factory=time.time)  # train.minutes counts from here

    @property
    def overrides(self) -> dict[str, Any]:
        return {key: self.settings[key] for key in self.typed}


def is_url(location: str) -> bool:
    return re.match(r"\w+://", location) is not None


def names_a_factory(root: str) -> bool:
    return root.startswith(PYTHON) and ":" in root.removeprefix(PYTHON)


def refuse_stored_code(settings: dict[str, Any], typed: list[str]) -> None:
    """A checkpoint may come from anywhere, so it must not choose what code runs."""
    for key in ("data.root", "data.val_root"):
        if key not in typed and names_a_factory(settings[key] or ""):
            raise SettingsError(
                f"This run's images come from the function {settings[key]}, which is called only "
                f"if you name it. Add {key}={settings[key]}, or other images."
            )


def options_of(group: str) -> list[str]:
    return sorted(path.stem for path in (CONF / group).glob("*.yaml"))


def scratch_recipe(settings: dict[str, Any]) -> str:
    """The default recipe without model.init."""
    return "folder" if settings.get("data.root") else "demo"


def compose_request(
    overrides: Sequence[str], command: str = "train", earlier: Sequence[Request] = ()
) -> Request:
    pairs = [_split(override, command) for override in overrides]
    for root in ("data.root", "data.val_root"):
        if sum(key == root and text.endswith(".tar") for key, text in pairs) > 1:
            raise SettingsError(f"The shell has expanded the braces in {root}. Put it in quotes.")
    texts = dict(pairs)
    paths: dict[str, Any] = {key: _path(key, texts[key]) for key in PATH_KEYS if key in texts}
    if command == "compare" and paths.get("weights"):
        # A shell turns weights=runs/{a,b} into two arguments.
        listed = [each for key, text in pairs if key == "weights" for each in _listed(text)]
        paths["weights"] = [_path("weights", each) for each in listed]
    values = {key: text for key, text in texts.items() if key not in PATH_KEYS}
    for key, text in values.items():
        if _parse(key, text).is_sweep_override():
            raise SettingsError(f"{key}={text} has several values. Add -m to run a job for each.")
    if hasattr(SCHEMAS[command], "recipe"):
        values.setdefault("recipe", "adapt" if paths.get("model.init") else scratch_recipe(paths))
    values |= {group: _option(group, values[group]) for group in GROUPS if group in values}
    settings = _compose(command, values) | paths
    unflatten(settings, SCHEMAS[command])
    return Request(settings, list(texts), [request.overrides for request in earlier])


def compose_sweep(overrides: Sequence[str], command: str = "train") -> list[Request]:
    """A request for each combination of values, all checked before any of them runs."""
    axes = [_choices(*_split(override, command)) for override in overrides]
    requests: list[Request] = []
    for combination in itertools.product(*axes):
        requests.append(compose_request(combination, command, requests))
    return requests


def _option(group: str, text: str) -> str:
    name = _unquote(text)
    known = options_of(group)
    if name not in known:
        raise SettingsError(
            f"{group}={name} must be one of {', '.join(known)}.{nearest(name, known)}"
        )
    return name


def _compose(command: str, values: dict[str, str]) -> dict[str, Any]:
    try:
        with initialize_config_dir(str(CONF), version_base="1.3"):
            composed = compose(command, [f"{key}={text}" for key, text in values.items()])
        return flatten(OmegaConf.to_object(composed))
    except (HydraException, OmegaConfBaseException) as error:
        cause = error if isinstance(error, OmegaConfBaseException) else error.__cause__ or error
        key = getattr(cause, "full_key", None)
        reason = str(cause).partition("\n")[0]
        subject = f"{key}={values[key]}" if key in values else key or "A setting"
        raise SettingsError(f"{subject} is not valid: {reason}.") from None


def _split(override: str, command: str) -> tuple[str, str]:
    key, equals, text = override.partition("=")
    key = key.lstrip("+")  # every key exists already, so Hydra's `+` adds nothing
    known = flatten(SCHEMAS[command]())
    if key in known and equals:
        return key, text
    if not equals:
        raise SettingsError(f"Expected key=value, not {override}. --help lists the keys.")
    # The likeliest mistake is a correct name in the wrong group, such as `lr` for `optim.lr`.
    same_name = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    in_group = [name for name in known if name.startswith(f"{key}.")]
    # A key in another group that only looks alike would mislead.
    group = key.rpartition(".")[0]
    is_group = any(name.startswith(f"{group}.") for name in known)
    hint = nearest(key, [name for name in known if not is_group or name.startswith(f"{group}.")])
    if key in ALL_SETTINGS:
        others = [name for name, schema in SCHEMAS.items() if key in flatten(schema())]
        raise SettingsError(f"`simclr {command}` has no key {key}. It is for {', '.join(others)}.")
    guesses = in_group
    if not guesses and (len(same_name) == 1 or not hint):
        guesses = same_name
    if guesses:
        hint = f" Did you mean {' or '.join(guesses)}?"
    raise SettingsError(f"There is no key {key}.{hint or ' --help lists the keys.'}")


def _parse(key: str, text: str) -> Override:
    try:
        return OverridesParser.create().parse_overrides([f"{key}={text}"])[0]
    except HydraException:
        raise SettingsError(f"Hydra cannot read the value in {key}={text}.") from None


def _choices(key: str, text: str) -> list[str]:
    if key in PATH_KEYS:
        return [f"{key}={path}" for path in _paths_in(text)]
    override = _parse(key, text)
    if not override.is_sweep_override():
        return [f"{key}={text}"]
    if not override.is_discrete_sweep():
        raise SettingsError(f"{key}={text} must list its values, or use range().")
    return [f"{key}={value}" for value in override.sweep_string_iterator()]


def _paths_in(text: str) -> list[str]:
    """A comma separates paths, unless the whole text is one."""
    exists = os.path.exists(os.path.expanduser(text))
    is_one_path = exists or _unquote(text) != text or "{" in text
    return [text] if is_one_path else text.split(",")


def _listed(text: str) -> list[str]:
    """The paths in A,B or in Hydra's [A,B]."""
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    paths = _paths_in(text)
    return paths if len(paths) == 1 else [path.strip() for path in paths if path.strip()]


def _unquote(text: str) -> str:
    quoted = re.fullmatch(r"'([^']*)'|\"([^\"]*)\"", text)
    return text[1:-1] if quoted else text


def _path(key: str, text: str) -> str | None:
    if text == "null" and key != "resume":
        return None
    if not _unquote(text):
        raise SettingsError(f"{key}= has no value. Is a shell variable unset?")
    path = _unquote(text)
    return path.rstrip("/") if is_url(path) else os.path.normpath(os.path.expanduser(path))
