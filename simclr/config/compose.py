"""Turns what the user typed into checked settings, through Hydra's compose API.

Composing, unlike `@hydra.main`, leaves no folders behind and does not take over logging.
"""

import itertools
import json
import os
import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hydra import compose
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from simclr.config.schema import SCHEMAS, Role
from simclr.config.settings import ALL_SETTINGS, flatten, unflatten
from simclr.config.user_files import CHOSEN, FLAGS, GROUPS, Places, searching, user_config
from simclr.errors import SettingsError, nearest
from simclr.files import CONF

PATH_KEYS = [key for key, about in ALL_SETTINGS.items() if about.is_path]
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


class _Arguments(NamedTuple):
    places: Places
    pairs: list[tuple[str, str]]  # These are settings.
    choices: list[str]  # These are for Hydra: an experiment, a launcher, its search path.


def compose_request(
    overrides: Sequence[str], command: str = "train", earlier: Sequence[Request] = ()
) -> Request:
    """`overrides` may also hold Hydra's flags for configs, as in --config-dir=FOLDER."""
    places, pairs, choices = _sorted_out(overrides, command)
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
    tree: dict[str, Any] = {}
    if any(places) or any(not each.startswith("hydra/") for each in choices):
        groups = [f"{group}={values.pop(group)}" for group in GROUPS if group in values]
        tree = _from_files(command, places, [*choices, *groups])
        values |= {group: str(tree.pop(group)) for group in GROUPS if tree.get(group)}
    typed = [key for key in texts if key not in GROUPS] + [key for key in GROUPS if key in values]
    from_files = {key: value for key, value in _leaves(tree, command).items() if key not in texts}
    given = from_files | paths
    if hasattr(SCHEMAS[command], "recipe"):
        values.setdefault("recipe", "adapt" if given.get("model.init") else scratch_recipe(given))
    values |= {group: _option(group, values[group]) for group in GROUPS if group in values}
    settings = _compose(command, values) | paths
    if from_files:
        from_files = _resolved(from_files, tree, settings)
        paths |= {
            key: _paths(key, from_files[key], command) for key in PATH_KEYS if key in from_files
        }
        others = {key: value for key, value in from_files.items() if key not in paths}
        settings = _compose(command, values, others) | paths
    unflatten(settings, SCHEMAS[command])
    return Request(settings, [*from_files, *typed], [request.overrides for request in earlier])


def _from_files(command: str, places: Places, choices: list[str]) -> dict[str, Any]:
    config = user_config(command, places, choices)
    tree: dict[str, Any] = OmegaConf.to_container(config, resolve=False)  # type: ignore[assignment]
    hydra = tree.pop("hydra")
    if not hydra["run"]["dir"].startswith("outputs/${now") or hydra["job"]["chdir"]:
        raise SettingsError("hydra.run.dir and hydra.job.chdir have no effect here. Set run_dir.")
    if isinstance(tree.get("recipe"), dict):
        raise SettingsError("Your recipe's first line must be: # @package _global_")
    if tree.get("recipe") == hydra["runtime"]["choices"].get("recipe"):
        tree.pop("recipe", None)  # A recipe of the user's is stored as the one that it extends.
    chosen: dict[str, Any] = tree.pop(CHOSEN, {})
    typed = {each.partition("=")[0] for each in choices}
    tree = chosen | tree | {group: chosen[group] for group in chosen if group in typed}
    if places.is_of_a_run(command):
        # These keys belonged to that run's last command, such as its folder.
        for key in ["train.minutes", *ALL_SETTINGS]:
            group, _, name = key.rpartition(".")
            if key == "train.minutes" or ALL_SETTINGS[key].role is Role.PER_COMMAND:
                (tree.get(group, {}) if group else tree).pop(name, None)
    return tree


def _leaves(tree: dict[str, Any], command: str) -> dict[str, Any]:
    """By dotted key. Any other key than a setting is a mistake, unless an interpolation uses it."""
    known = flatten(SCHEMAS[command]())
    used = set(re.findall(r"\$\{(\w+)", json.dumps(tree, default=str)))
    used -= {key.partition(".")[0] for key in known}
    found = {}
    waiting = [(str(key), value) for key, value in tree.items()]
    for key, value in waiting:
        if key in found:
            raise SettingsError(
                f"Your config files set {key} both nested and with dots. Nest both."
            )
        if key in known:
            found[key] = value
        elif isinstance(value, dict):
            waiting += [(f"{key}.{name}", each) for name, each in value.items()]
        elif key.startswith("experiment."):
            raise SettingsError("Your experiment's first line must be: # @package _global_")
        elif key.partition(".")[0] not in used:
            raise SettingsError(f"In your config files: {_no_such_key(key, command)}")
    return {key: value for key, value in found.items() if key not in GROUPS}


def _resolved(
    own: dict[str, Any], tree: dict[str, Any], settings: dict[str, Any]
) -> dict[str, Any]:
    """The values of these keys, whose interpolations may name any setting or key of the files."""
    context = OmegaConf.create(tree)
    for key, value in (settings | own).items():
        OmegaConf.update(context, key, value, merge=False)
    resolved = {}
    for key in own:
        try:
            value = OmegaConf.select(context, key, throw_on_missing=True)
            is_node = OmegaConf.is_config(value)
            resolved[key] = OmegaConf.to_container(value, resolve=True) if is_node else value
        except OmegaConfBaseException as error:
            reason = str(error).partition("\n")[0]
            raise SettingsError(f"{key} in your config files has no value: {reason}.") from None
    return resolved


def _paths(key: str, value: Any, command: str) -> Any:
    if value is None:
        return None
    if command == "compare" and key == "weights":
        return [
            _path(key, str(each)) for each in (value if isinstance(value, list) else _listed(value))
        ]
    return _path(key, str(value))


def compose_sweep(overrides: Sequence[str], command: str = "train") -> list[Request]:
    """A request for each combination of values, all checked before any of them runs."""
    sweep = split_sweep(overrides, command)
    parsed = [_parse(*each.split("=", 1)) for each in sweep.for_hydra if not is_hydras(each)]
    for each in parsed:
        if each.is_sweep_override() and not each.is_discrete_sweep():
            raise SettingsError(f"{each.input_line} must list its values, or use range().")
    requests: list[Request] = []
    for combination in itertools.chain(*BasicSweeper.split_arguments(parsed, None)):
        requests.append(
            compose_request([*sweep.fixed, *map(as_typed, combination)], command, requests)
        )
    return requests


class Sweep(NamedTuple):
    places: Places
    fixed: list[str]  # Every job gets these as they were typed.
    for_hydra: list[str]
    choices: list[str]  # These of `for_hydra` say which launcher and sweeper there are.


def split_sweep(overrides: Sequence[str], command: str) -> Sweep:
    places, pairs, choices = _sorted_out(overrides, command)
    fixed = [each for each in overrides if each.startswith(FLAGS)]
    fixed += [each for each in choices if each.startswith("hydra.searchpath=")]
    for_hydra = list(choices)
    for key, text in pairs if command == "compare" else dict(pairs).items():
        if key in PATH_KEYS and len(paths := _paths_in(text)) > 1:
            quoted = (QuotedString(path, Quote.single).with_quotes() for path in paths)
            for_hydra.append(f"{key}={','.join(quoted)}")
        elif key not in PATH_KEYS and _parse(key, text).is_sweep_override():
            for_hydra.append(f"{key}={text}")
        else:
            fixed.append(f"{key}={text}")
    # An experiment or a recipe may choose the launcher, as it does in Hydra.
    groups = [each for each in fixed if each.partition("=")[0] in GROUPS]
    single = [each for each in choices if not _parse(*each.split("=", 1)).is_sweep_override()]
    if any(places) or choices:
        fixed = [each for each in fixed if each not in groups]
        return Sweep(places, fixed, for_hydra + groups, single + groups)
    return Sweep(places, fixed, for_hydra, single)


def is_hydras(override: str) -> bool:
    return override.lstrip("+").startswith(("hydra.", "hydra/"))


def as_typed(override: str) -> str:
    """From one of Hydra's overrides for a job, to what a user would type for it."""
    key, _, text = override.partition("=")
    return f"{key}={_parse(key, text).value()}" if key in PATH_KEYS else override


def _sorted_out(overrides: Sequence[str], command: str) -> _Arguments:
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
            raise SettingsError(_no_such_key(key.lstrip("+"), command))
    return _Arguments(places, pairs, choices)


def _looks_like_a_setting(key: str, known: Iterable[str]) -> bool:
    """Otherwise it may be a group or a key of the user's own."""
    group, dot, _ = key.lstrip("+").partition(".")
    return bool(dot) and any(name.startswith(f"{group}.") for name in known)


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
        with searching([str(CONF)]):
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


def _no_such_key(key: str, command: str) -> str:
    known = flatten(SCHEMAS[command]())
    if key == "experiment":
        return (
            "An experiment is a file of yours. Add --config-dir with the folder above experiment/."
        )
    # The likeliest mistake is a correct name in the wrong group, such as `lr` for `optim.lr`.
    same_name = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    in_group = [name for name in known if name.startswith(f"{key}.")]
    # A key in another group that only looks alike would mislead.
    group = key.rpartition(".")[0]
    is_group = any(name.startswith(f"{group}.") for name in known)
    hint = nearest(key, [name for name in known if not is_group or name.startswith(f"{group}.")])
    if key in ALL_SETTINGS:
        others = [name for name, schema in SCHEMAS.items() if key in flatten(schema())]
        return f"`simclr {command}` has no key {key}. It is for {', '.join(others)}."
    guesses = in_group
    if not guesses and (len(same_name) == 1 or not hint):
        guesses = same_name
    if guesses:
        hint = f" Did you mean {' or '.join(guesses)}?"
    return f"There is no key {key}.{hint or ' --help-all lists the keys.'}"


def _parse(key: str, text: str) -> Override:
    try:
        return OverridesParser.create().parse_overrides([f"{key}={text}"])[0]
    except HydraException:
        raise SettingsError(f"Hydra cannot read the value in {key}={text}.") from None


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
