"""What a user's own config files set, as Hydra composes them.

A key in such a file is an override, so it must be told from a recipe's value, even an equal one.
The files are therefore composed with blanks in the place of this package's own configs.
"""

import json
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from hydra import compose, initialize_config_dir
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.errors import ConfigCompositionException, HydraException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from simclr.config.commands import SCHEMAS
from simclr.config.fields import Role
from simclr.config.settings import ALL_SETTINGS, flatten, no_such_key
from simclr.errors import SettingsError
from simclr.files import CONF

GROUPS = ("recipe", "protocol", "preset")
FLAGS = ("--config-path", "--config-dir", "--config-name")
CHOSEN = "_chosen"  # A blank option leaves its name under this key.


class Places(NamedTuple):
    """The values of `FLAGS`."""

    path: str | None = None
    dir: str | None = None
    name: str | None = None

    @property
    def folders(self) -> list[str]:
        folders = [os.path.abspath(os.path.expanduser(each)) for each in self[:2] if each]
        if missing := [each for each in folders if not os.path.isdir(each)]:
            raise SettingsError(f"The folder of configs {missing[0]} does not exist.")
        return folders

    def primary(self, command: str) -> str:
        """With --config-path alone, a folder's config.yaml is meant."""
        if self.name or not self.path:
            return self.name or command
        for name in ("config", command):
            if Path(self.folders[0], f"{name}.yaml").exists():
                return name
        raise SettingsError(f"{self.path} has no config.yaml. Name your file with --config-name.")

    def is_of_a_run(self, command: str) -> bool:
        name = self.primary(command).removesuffix(".yaml")
        return name == "config" and any(Path(each, "run.json").exists() for each in self.folders)


class MoreFolders(SearchPathPlugin):
    folders: ClassVar[list[str]] = []

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for folder in self.folders:
            search_path.append("simclr", f"file://{folder}")


@contextmanager
def searching(folders: Sequence[str]) -> Iterator[None]:
    """Set Hydra up for these folders. The caller may be inside a Hydra app, or a sweep of ours."""
    outer = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    Plugins.instance().register(MoreFolders)
    MoreFolders.folders = list(folders[1:])
    try:
        with initialize_config_dir(folders[0], version_base="1.3"):
            MoreFolders.folders = []
            yield
    finally:
        MoreFolders.folders = []
        GlobalHydra.instance().hydra = outer


def tree_of_files(command: str, places: Places, choices: list[str]) -> dict[str, Any]:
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
    stated = {each.partition("=")[0] for each in choices}
    tree = chosen | tree | {group: chosen[group] for group in chosen if group in stated}
    if places.is_of_a_run(command):
        # These keys belonged to that run's last command, such as its folder.
        for key, about in ALL_SETTINGS.items():
            if about.role is Role.PER_COMMAND or key == "train.minutes":
                group, _, name = key.rpartition(".")
                node = tree.get(group, {}) if group else tree
                node.pop(name, None)
    return tree


def settings_in(tree: dict[str, Any], command: str) -> dict[str, Any]:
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
            raise SettingsError(f"In your config files: {no_such_key(key, command)}")
    return {key: value for key, value in found.items() if key not in GROUPS}


def interpolated(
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


def user_config(command: str, places: Places, choices: Sequence[str]) -> DictConfig:
    """Unresolved, and with Hydra's own node. `choices` are the overrides that are no settings."""
    with _blanks() as blanks, searching([*places.folders, blanks]):
        return composed(places.primary(command), choices)


def composed(name: str, choices: Sequence[str]) -> DictConfig:
    try:
        try:
            return compose(name, list(choices), return_hydra_config=True)
        except ConfigCompositionException as error:
            if "No match in the defaults list" not in str(error):
                raise
            # A file of plain keys has no list of defaults, in which a recipe could be replaced.
            added = [f"+{each}" if each.partition("=")[0] in GROUPS else each for each in choices]
            return compose(name, added, return_hydra_config=True)
    except (HydraException, OmegaConfBaseException, YAMLError, OSError, ValueError) as error:
        raise SettingsError(f"Hydra cannot compose {name}: {hydras_reason(error)}") from None


def hydras_reason(error: Exception) -> str:
    """Hydra's message on one line, without its search path, which lists our temporary folders."""
    return " ".join(str(error).partition("Config search path")[0].split())


@contextmanager
def _blanks() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        for command, schema in SCHEMAS.items():
            defaults: list[Any] = [{group: None} for group in GROUPS if hasattr(schema, group)]
            OmegaConf.save({"defaults": [*defaults, "_self_"]}, Path(folder, f"{command}.yaml"))
            Path(folder, f"{command}_schema.yaml").touch()
        for group in GROUPS:
            Path(folder, group).mkdir()
            for option in (CONF / group).glob("*.yaml"):
                blank = f"# @package _global_\n{CHOSEN}: {{{group}: {option.stem}}}\n"
                Path(folder, group, option.name).write_text(blank)
        yield folder
