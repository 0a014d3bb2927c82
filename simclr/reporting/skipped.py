"""skipped.tsv: each unreadable image once, with the reason."""

import csv
import itertools
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any


class SkippedFile:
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
                    # A spreadsheet would take such a name for a formula.
                    safe = f"./{name}" if name.startswith(("=", "+", "-", "@")) else name
                    # Left to itself, csv would not quote a carriage return.
                    quoting: Any = csv.QUOTE_MINIMAL if name.isprintable() else csv.QUOTE_ALL
                    writer = csv.writer(file, csv.excel_tab, lineterminator="\n", quoting=quoting)
                    writer.writerow([safe, " ".join(reason.split())])
            self.reasons |= new
        return list(new.items())

    def _open(self, mode: str) -> IO[str]:
        return open(self.path, mode, encoding="utf-8", errors="surrogateescape", newline="")
