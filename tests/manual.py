"""The manual's pages, and the links, code and commands in them."""

import re
import shlex
from pathlib import Path

from markdown_it import MarkdownIt
from processes import module
from tiny import REPOSITORY

PAGES = sorted(
    path
    for folder in (".", "benchmarks", "docs", "data", "simclr", "tests/fixtures")
    for path in (REPOSITORY / folder).glob("*.md")
)


def name_of(page):
    return str(page.relative_to(REPOSITORY))


def tokens(page):
    for token in MarkdownIt("commonmark").enable("table").parse(page.read_text("utf-8")):
        yield token
        yield from token.children or []


def code_spans(page):
    return [token.content for token in tokens(page) if token.type == "code_inline"]


def blocks(page, language):
    return [each.content for each in tokens(page) if each.type == "fence" and each.info == language]


def shell_lines(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [line for line in lines if line.strip()]


def write_files_of(page):
    """Write each YAML file that the page shows under its name."""
    files = re.findall(r"`(\S+\.yaml)`:\n\n```yaml\n(.*?)```", page.read_text(), re.DOTALL)
    for name, text in files:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def words(line):
    return shlex.split(line, comments=True)


def arguments_of_simclr(typed):
    """What follows `simclr` in a command that starts this program in any way, or None."""
    for position, word in enumerate(typed):
        if re.fullmatch(r"(.*/)?simclr", word):
            return typed[position + 1 :]
        if word in ("train.py", "slurm/train.sbatch"):
            rest = typed[position + 1 :]
            return rest if rest[:1] == ["check"] else ["train", *rest]
    return None


def make_small_dinov2():
    """A folder in the working directory wins over the hub's model of the same name."""
    transformers = module("transformers")
    shape = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 14}
    model = transformers.Dinov2Model(transformers.Dinov2Config(image_size=224, **shape))
    model.save_pretrained(Path("facebook/dinov2-small"))
