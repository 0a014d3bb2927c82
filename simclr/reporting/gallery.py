"""A page that shows rows of a collection's images, each with its name and a caption."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from simclr.data.collection import Collection
from simclr.data.preprocessing import Preprocessing
from simclr.distributed.launch.watchdog import heartbeat
from simclr.files import write_output
from simclr.reporting import figures

Row = dict[int, str]  # It maps each image's index to its caption.


class Section(NamedTuple):
    heading: str
    text: str
    rows: list[Row]


class Gallery(NamedTuple):
    title: str
    summary: list[str]
    sections: list[Section]
    table: Sequence[Sequence[str]] = ()

    def write(self, path: Path, images: Collection, preprocessing: Preprocessing) -> None:
        draw = functools.partial(figures.thumbnail, preprocessing)

        def shown(row: Row) -> list[tuple[str, str, str]]:
            heartbeat()
            return [(images.title(n), figures.data_url(images.read(n, draw)), row[n]) for n in row]

        sections = [
            (heading, text, list(map(shown, rows))) for heading, text, rows in self.sections
        ]
        page = figures.page("gallery.html", self._asdict() | {"sections": sections})
        with write_output(path) as file:
            file.write(page.encode(errors="backslashreplace"))
