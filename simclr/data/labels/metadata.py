"""What is known of files in folders: their layout, and any metadata tables among them."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePath

import numpy as np

from simclr.config.schema import DataConfig
from simclr.data.images.decode import opened
from simclr.data.images.picture import UnreadableImage
from simclr.data.labels import layout
from simclr.data.labels.names import canonical
from simclr.data.labels.table import Finder, Table
from simclr.data.sources.base import Files, Listing
from simclr.errors import SettingsError, UnclearLabels

METADATA = ("metadata.jsonl", "metadata.csv", "_classes.csv")  # Roboflow writes the last.


def listing_of(files: Files, config: DataConfig) -> Listing:
    def is_flat(name: str) -> bool:
        """Whether a few grey levels cover nearly all of the image."""
        with suppress(OSError, UnreadableImage), opened(files.read(name), config) as picture:
            counts = np.sort(picture.decode().convert("L").histogram())
            return bool(counts[-32:].sum() >= 0.95 * counts.sum())
        return False

    listing = layout.arrange(files.images, config.folders, is_flat)
    tables = [
        path
        for extension in (".jsonl", ".csv")
        for path in sorted(files.others.get(extension, []))
        if PurePath(path).name.lower() in METADATA and config.folders != "nothing"
    ]
    for path in tables:
        files.others[PurePath(path).suffix.lower()].remove(path)
    if tables:
        listing = _with_metadata(listing, tables, files, config)
    lists = [path for path in files.others.get(".csv", []) if "train" in path.lower()]
    if listing.labels is None and lists:
        listing.notes.append(f"if {min(lists)} has the labels, name it as the root")
    listing.notes += files.all_notes()
    listing.kind = files.kind
    return listing


def _with_metadata(
    listing: Listing, tables: list[str], files: Files, config: DataConfig
) -> Listing:
    """As in Hugging Face's image folders, each table describes the images below its own folder."""
    row_of = {canonical(name)[0]: row for row, name in enumerate(listing.names)}
    labels = [""] * len(listing.names)
    groups = [""] * len(labels)
    splits = list(listing.splits or groups)
    notes: dict[str, None] = {}
    for path in tables:

        def name(cell: str, folder: str = os.path.dirname(path)) -> str | None:
            joined = os.path.normpath(os.path.join(folder, cell.replace("\\", "/")))
            return key if (key := canonical(joined)[0]) in row_of else None

        title = os.path.basename(path)
        try:
            table = Table(
                files.read(path), PurePath(path), config, guesses_labels=not listing.labels
            )
            found = table.read(Finder(name, bool))
        except (SettingsError, UnreadableImage) as error:
            # It may say which images are held out, so training cannot do without it.
            raise UnclearLabels(f"{error} data.folders=nothing would ignore {path}.") from None
        if found is None:
            notes[f"passed over {path}, which names none of the images"] = None
            continue
        notes |= dict.fromkeys(f"in {title}, {note}" for note in found.notes)
        for position, row in enumerate(map(row_of.__getitem__, found.names)):
            labels[row] = found.labels[position] if found.labels else labels[row]
            groups[row] = found.groups[position] if found.groups else groups[row]
            if found.splits and splits[row] in ("", "train"):
                splits[row] = found.splits[position]
    if not any(labels):
        return replace(listing, splits=splits, groups=groups, notes=[*listing.notes, *notes])
    return Listing(listing.names, labels, splits, list(notes), groups=groups)
