"""Tables that people open in a spreadsheet, which must run none of their text as a formula."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from simclr import log
from simclr.files import write_folder, write_output

FORMULA = ("=", "+", "-", "@", "\t", "\r")


@contextmanager
def writing_csv(path: Path, header: list[str]) -> Iterator[Any]:
    """Yield a csv writer. The file gets its name only if the block succeeds."""
    with write_output(path) as file:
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
    is_formula = label.startswith(FORMULA) and not re.fullmatch(r"[-+]?\d+(\.\d+)?", label)
    return f"'{label}" if is_formula else label


def write_skipped(path: Path, reasons: dict[str, str]) -> None:
    """List a command's unreadable images, in place of any earlier list."""
    if not reasons:
        path.unlink(missing_ok=True)
        return
    with write_folder(path.parent) as partial:
        SkippedFile(partial / path.name).add(reasons.items())
    log.warning(f"Left out {len(reasons):,} unreadable images: see {path}.")


class SkippedFile:
    """skipped.tsv lists each unreadable image once, with the reason."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.reasons: dict[str, str] = {}
        if path.exists():
            with self._open("r") as file, suppress(csv.Error):  # Rows before any damage count.
                for row in itertools.islice(csv.reader(file, csv.excel_tab), 1, None):
                    if len(row) == 2:
                        self.reasons[row[0].removeprefix("./")] = row[1]

    def add(self, failures: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
        """Record the failures, and return those that were not listed yet."""
        new = {name: reason for name, reason in failures if name not in self.reasons}
        if new:
            with self._open("a") as file:
                if not file.tell():
                    file.write("path\treason\n")
                for name, reason in new.items():
                    # Left to itself, csv would not quote a carriage return.
                    quoting: Any = csv.QUOTE_MINIMAL if name.isprintable() else csv.QUOTE_ALL
                    writer = csv.writer(file, csv.excel_tab, lineterminator="\n", quoting=quoting)
                    writer.writerow([as_path(name), " ".join(reason.split())])
            self.reasons |= new
        return list(new.items())

    def _open(self, mode: str) -> IO[str]:
        return open(self.path, mode, encoding="utf-8", errors="surrogateescape", newline="")


def aligned(lines: list[list[str]]) -> list[str]:
    """Lay out a header and its rows, without the columns that are empty."""
    columns = [column for column in zip(*lines, strict=True) if any(column[1:])]
    padded = [[text.ljust(max(map(len, column))) for text in column] for column in columns]
    return ["  ".join(line).rstrip() for line in zip(*padded, strict=True)]
