"""Write reference.md from the command line's own help, the schema and the recipes."""

import itertools
from pathlib import Path

from simclr.cli import EXAMPLES, SUMMARIES, parser_of
from simclr.config.commands import SCHEMAS
from simclr.config.compose import compose_request, options_of
from simclr.config.fields import Role
from simclr.config.settings import as_override_value, flatten, leaves
from simclr.config.user_files import GROUPS

PAGE = Path(__file__).with_name("reference.md")
# The defaults of these choices are shown beside the schema's, where they differ.
CHOICES = {
    "train": {name: [f"recipe={name}"] for name in ("adapt", "folder", "demo")},
    "eval": {
        "finetune": ["protocol=finetune"],
        "published": ["protocol=linear", "preset=published"],
    },
}
MARKS = {Role.ADJUSTABLE: " \\*", Role.PER_COMMAND: " †"}
HEADER = "| Key | Default | Meaning | Values |\n|---|---|---|---|"

INTRODUCTION = """\
<!-- `make reference` writes this page. To change it, change simclr/config/. -->
# Reference

A command takes settings as `key=value`, and these options. `python train.py`, `simclr train` and
`python -m simclr train` are one program. Paths need no quoting beyond your shell's."""

ABOUT_TRAINING = """\
A default is followed by those of the three [recipes](training.md#recipes) that are chosen for you,
where they differ. `folder` then fits some of its own to your images, and pretrained weights bring
their architecture and normalisation.

A run keeps the value that it began with, unless the key is marked. A key with \\* may change when
the run continues. A key with † holds only for the command that sets it."""


def page() -> str:
    links = ", ".join(f"[`{command}`](#simclr-{command})" for command in SUMMARIES)
    parts = [INTRODUCTION, _options(), f"The commands are {links}."]
    for command, summary in SUMMARIES.items():
        examples = "\n".join(f"simclr {command} {each}".rstrip() for each in EXAMPLES[command])
        parts += [f"## simclr {command}", summary, f"```sh\n{examples}\n```"]
        parts += _keys_of_training() if command == "train" else _keys_beside_training(command)
    return "\n\n".join(parts) + "\n"


def _options() -> str:
    lines = ["| Option | What it does |\n|---|---|"]
    for action in parser_of("train")._actions:
        value = action.metavar or " ".join(action.choices or ())
        if names := [f"`{f'{name} {value}'.rstrip()}`" for name in action.option_strings]:
            lines.append(f"| {', '.join(names)} | {str(action.help).capitalize()} |")
    return "\n".join(lines)


def _rows(command: str) -> dict[str, str]:
    """A line of a table for each of the command's keys."""
    chosen = {
        name: compose_request(typed, command).settings
        for name, typed in CHOICES.get(command, {}).items()
    }
    rows = {}
    for key, default, about in leaves(SCHEMAS[command]()):
        defaults = [f"`{as_override_value(default)}`"]
        values = about.rule.text if about.rule else ""
        if key in GROUPS:
            values = f"one of {', '.join(options_of(key))}"
        else:
            others = {name: own[key] for name, own in chosen.items() if own[key] != default}
            defaults += [f"{name}: `{as_override_value(value)}`" for name, value in others.items()]
        mark = MARKS.get(about.role, "") if command == "train" else ""
        rows[key] = f"| `{key}`{mark} | {'<br>'.join(defaults)} | {about.help} | {values} |"
    return rows


def _group_of(key: str) -> str:
    return key.rpartition(".")[0]


def _keys_of_training() -> list[str]:
    rows = _rows("train")
    parts = [ABOUT_TRAINING]
    for group, keys in itertools.groupby(sorted(rows, key=_group_of), _group_of):
        parts += [f"### {group}"] if group else []
        parts.append("\n".join([HEADER, *(rows[key] for key in keys)]))
    return parts


def _keys_beside_training(command: str) -> list[str]:
    """A key that is just as in `train` is only named."""
    of_training = {key: (default, about) for key, default, about in leaves(SCHEMAS["train"]())}
    rows = _rows(command)
    shared = [
        key
        for key, default, about in leaves(SCHEMAS[command]())
        if of_training.get(key) == (default, about) and "<br>" not in rows[key]
    ]
    own = [rows[key] for key in sorted(rows, key=_group_of) if key not in shared]
    parts = ["\n".join([HEADER, *own])] if own else []
    if shared:
        parts.append(f"It takes these keys of [`train`](#simclr-train): {_in_short(shared)}.")
    return parts


def _in_short(keys: list[str]) -> str:
    """Name a whole group with a star."""
    partial = {_group_of(key) for key in flatten(SCHEMAS["train"]()) if key not in keys}
    names = [key if _group_of(key) in {"", *partial} else f"{_group_of(key)}.*" for key in keys]
    return ", ".join(f"`{name}`" for name in dict.fromkeys(names))


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
