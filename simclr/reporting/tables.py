"""CSV files that people open in a spreadsheet, which must run none of their text as a formula."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from simclr.files import write_atomically

FORMULA = ("=", "+", "-", "@", "\t", "\r")


@contextmanager
def writing_csv(path: Path, header: list[str]) -> Iterator[Any]:
    """Yield a csv writer. The file gets its name only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path, f".{path.name}") as file:
        text = io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="", write_through=True)
        try:
            table = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
            table.writerow(header)
            yield table
        finally:
            text.detach()


def as_path(name: str) -> str:
    return f"./{name}" if name.startswith(FORMULA) else name


def as_text(label: str) -> str:
    is_formula = label.startswith(FORMULA) and not re.fullmatch(r"[-+]?\d+", label)
    return f"'{label}" if is_formula else label
