"""What the manual links to and names must exist."""

import re
from urllib.parse import urlsplit

import pytest
from manual import PAGES, code_spans, name_of, tokens, words
from tiny import REPOSITORY

from docs import make_reference
from simclr.cli import SUMMARIES
from simclr.config.commands import SCHEMAS
from simclr.config.compose import compose_request
from simclr.config.settings import ALL_SETTINGS, flatten

every_page = pytest.mark.parametrize("page", PAGES, ids=name_of)

# Tests stay off the internet, so only the form of a link that leaves the project is checked.
OUTSIDE = re.compile(
    r"https://(arxiv\.org/abs/\d{4}\.\d{5}|doi\.org/10\.\d+/\S+|github\.com/[\w-]+/[\w.-]+"
    r"|hydra\.cc|pydicom\.github\.io/\S+\.html)"
)
GROUPS = {key.partition(".")[0] for key in ALL_SETTINGS if "." in key}
# These look like keys, and are files or attributes.
NO_KEYS = {"train.py", "train.log", "model.safetensors", "model.onnx", "loss.py"}


def anchors(page):
    """As GitHub makes them from the headings."""
    found = list(tokens(page))
    titles = [found[n + 1].content for n, each in enumerate(found) if each.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    linking = [each for each in tokens(page) if each.type in ("link_open", "image")]
    return [each.attrs.get("href") or each.attrs["src"] for each in linking]


def leads_somewhere(link, page):
    parts = urlsplit(link)
    if parts.scheme:
        return OUTSIDE.fullmatch(link) is not None
    target = page.parent / parts.path if parts.path else page
    return target.exists() and (not parts.fragment or parts.fragment in anchors(target))


@every_page
def test_every_link_leads_somewhere(page):
    assert [link for link in links(page) if not leads_somewhere(link, page)] == []


def test_the_readme_leads_to_every_page():
    linked = {REPOSITORY / urlsplit(link).path for link in links(REPOSITORY / "README.md")}
    assert set((REPOSITORY / "docs").glob("*.md")) - linked == set()


def test_the_manual_stays_short():
    pages = {REPOSITORY / "README.md", *(REPOSITORY / "docs").glob("*.md")} - {make_reference.PAGE}
    assert sum(len(page.read_text("utf-8").split()) for page in pages) <= 15_000


def test_every_page_that_the_code_names_exists():
    files = [
        path
        for pattern in ("simclr/**/*.py", "conf/**/*.yaml", "slurm/*", "examples/*.*", ".ci/*")
        for path in REPOSITORY.glob(pattern)
    ]
    named = {name for path in files for name in re.findall(r"docs/\S+\.md", path.read_text())}
    assert named and [name for name in named if not (REPOSITORY / name).exists()] == []


def test_the_readme_repeats_only_figures_that_stand_with_their_method():
    def percentages(*names):
        text = "".join((REPOSITORY / name).read_text("utf-8") for name in names)
        return set(re.findall(r"\d+\.\d%", text))

    assert set() < percentages("README.md") <= percentages("docs/results.md")


def test_the_reference_is_the_schemas():
    assert make_reference.PAGE.read_text("utf-8") == make_reference.page(), "Run `make reference`."


def test_the_reference_has_every_command_and_key():
    page = make_reference.page()
    assert [name for name in SUMMARIES if f"\n## simclr {name}\n" not in page] == []
    assert [key for key in ALL_SETTINGS if f"\n| `{key}`" not in page] == []


@every_page
def test_every_key_in_the_text_exists_and_takes_its_value(page):
    for span in code_spans(page):
        if not re.match(r"'?[a-z_.]+(=|$)", span):
            continue
        for key, _, value in (word.partition("=") for word in words(span)):
            if "." in key and key.partition(".")[0] in GROUPS and key not in NO_KEYS:
                assert key in ALL_SETTINGS, span
            if key in ALL_SETTINGS and value:
                command = next(name for name in SCHEMAS if key in flatten(SCHEMAS[name]()))
                assert key in compose_request([f"{key}={value}"], command).overrides
