"""Settings by dotted key, such as `train.batch_size`: building, checking and describing them."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import yaml

from simclr.config.commands import SCHEMAS
from simclr.config.fields import Role, Setting
from simclr.config.schema import Config, LoopConfig
from simclr.errors import RunError, SettingsError, nearest

Schema = TypeVar("Schema")
Settings = dict[str, Any]


def leaves(group: Any, prefix: str = "") -> Iterator[tuple[str, Any, Setting]]:
    for field in dataclasses.fields(group):
        value = getattr(group, field.name)
        if dataclasses.is_dataclass(value):
            yield from leaves(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, value, field.metadata["setting"]


# A key means the same in every command that has it.
ALL_SETTINGS = {key: about for schema in SCHEMAS.values() for key, _, about in leaves(schema())}


def role_of(key: str) -> Role:
    return ALL_SETTINGS[key].role if key in ALL_SETTINGS else Role.SHAPES_RUN


def shapes_run(key: str) -> bool:
    return role_of(key) not in (Role.ADJUSTABLE, Role.PER_COMMAND)


def flatten(config: object) -> Settings:
    """The form in which settings are compared, sent to other processes and stored."""
    return {key: value for key, value, _ in leaves(config)}


def unflatten(settings: Mapping[str, Any], schema: type[Schema]) -> Schema:
    """Build a config from dotted keys, and check it."""
    return with_settings(schema(), settings)


def with_settings(config: Schema, settings: Mapping[str, Any]) -> Schema:
    """A checked copy with other values for these keys. A config itself never changes."""
    if unknown := settings.keys() - flatten(config).keys():
        raise RunError(
            f"The stored settings have keys that this version lacks: {', '.join(sorted(unknown))}. "
            "Upgrade simclr-vit."
        )
    changed: Any = config
    for key, value in settings.items():
        group, _, name = key.rpartition(".")
        if group:
            value = dataclasses.replace(getattr(changed, group), **{name: value})
        changed = dataclasses.replace(changed, **{group or name: value})
    _check(changed)
    return changed  # type: ignore[no-any-return]


def _check(config: object) -> None:
    for key, value, about in leaves(config):
        rule = about.rule
        if rule and value is not None and not rule.holds(value):
            hint = nearest(value, rule.choices) if rule.choices else ""
            raise SettingsError(f"{key}={value} must be {rule.text}.{hint}")
    if not isinstance(config, LoopConfig):
        return
    if config.augment.min_blur_sigma > config.augment.max_blur_sigma:
        raise SettingsError("augment.min_blur_sigma must not be above augment.max_blur_sigma.")
    if not isinstance(config, Config) or config.model.init:  # Initial weights bring their sizes.
        return
    model = config.model
    if model.patch_size and model.image_size % model.patch_size:
        below = max(model.patch_size, model.image_size - model.image_size % model.patch_size)
        raise SettingsError(
            f"model.patch_size={model.patch_size} must divide model.image_size={model.image_size}. "
            f"Use model.image_size={below} or {below + model.patch_size}."
        )
    if model.width and model.heads and model.width % model.heads:
        raise SettingsError(f"model.heads={model.heads} must divide model.width={model.width}.")


def no_such_key(key: str, command: str) -> str:
    if key == "experiment":
        return (
            "An experiment is a file of yours. Add --config-dir with the folder above experiment/."
        )
    if key in ALL_SETTINGS:
        others = [name for name, schema in SCHEMAS.items() if key in flatten(schema())]
        return f"`simclr {command}` has no key {key}. It is for {', '.join(others)}."
    known = flatten(SCHEMAS[command]())
    group, _, name = key.rpartition(".")
    # A key in another group that only looks alike would mislead.
    hint = nearest(key, [each for each in known if each.startswith(f"{group}.")] or known)
    # The likeliest mistake is a correct name in the wrong group, such as `lr` for `optim.lr`.
    same_name = [each for each in known if each.rpartition(".")[2] == name]
    if members := [each for each in known if each.startswith(f"{key}.")]:
        hint = f" Did you mean {' or '.join(members)}?"
    elif len(same_name) == 1 or (same_name and not hint):
        hint = f" Did you mean {' or '.join(same_name)}?"
    return f"There is no key {key}.{hint or ' --help-all lists the keys.'}"


def as_yaml(config: Any) -> str:
    return yaml.safe_dump(dataclasses.asdict(config), sort_keys=False, allow_unicode=True)


def as_override_value(value: Any) -> str:
    listed = yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, width=999)
    return listed.strip()[1:-1]
