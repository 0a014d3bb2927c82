"""Settings by dotted key, such as `train.batch_size`: building, checking and describing them."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import yaml

from simclr.config.schema import SCHEMAS, Config, LoopConfig, Role, Setting
from simclr.errors import RunError, SettingsError, nearest

Schema = TypeVar("Schema")
Settings = dict[str, Any]


def _leaves(group: Any, prefix: str = "") -> Iterator[tuple[str, Any, Setting]]:
    for field in dataclasses.fields(group):
        value = getattr(group, field.name)
        if dataclasses.is_dataclass(value):
            yield from _leaves(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, value, field.metadata["setting"]


# A key means the same in every command that has it.
ALL_SETTINGS = {key: about for schema in SCHEMAS.values() for key, _, about in _leaves(schema())}


def role_of(key: str) -> Role:
    return ALL_SETTINGS[key].role if key in ALL_SETTINGS else Role.SHAPES_RUN


def shapes_run(key: str) -> bool:
    return role_of(key) not in (Role.WATCHES, Role.PER_COMMAND)


def flatten(config: object) -> Settings:
    """The form in which settings are compared, sent to other processes and stored."""
    return {key: value for key, value, _ in _leaves(config)}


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
    for key, value, about in _leaves(config):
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


def as_yaml(config: Any) -> str:
    return yaml.safe_dump(dataclasses.asdict(config), sort_keys=False, allow_unicode=True)


def as_help(config: object) -> str:
    """A line for each setting, with its value and its meaning."""
    lines = []
    for key, value, about in _leaves(config):
        shown = yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, width=999)
        assignment = f"{key}: {shown.strip()[1:-1]}"
        rule = f" ({about.rule.text})" if about.rule else ""
        lines.append(f"{assignment:<40} # {about.help}{rule}\n")
    return "".join(lines)


def as_table(config: object) -> str:
    """The Markdown table in docs/settings.md, which `python -m simclr.config.settings` prints."""
    lines = ["| Key | Meaning | Values |\n", "|---|---|---|\n"]
    for key, _, about in _leaves(config):
        mark = "" if shapes_run(key) else " *"
        lines.append(
            f"| `{key}`{mark} | {about.help} | {about.rule.text if about.rule else ''} |\n"
        )
    return "".join(lines)


if __name__ == "__main__":
    print(as_table(Config()), end="")
