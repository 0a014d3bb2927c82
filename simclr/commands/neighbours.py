"""`simclr neighbours`: each image's nearest others, and the groups that show one picture."""

import functools
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from simclr import log
from simclr.commands.context import Context, command
from simclr.config.commands import NeighboursConfig
from simclr.data.collection import Collection, joined
from simclr.data.images.picture import Array
from simclr.distributed.launch.watchdog import heartbeat
from simclr.errors import RunError
from simclr.evaluation import duplicates
from simclr.evaluation.features import Extractor
from simclr.files import is_unedited_output
from simclr.reporting.gallery import Gallery, Section
from simclr.reporting.progress import Progress
from simclr.reporting.tables import as_path, writing_csv
from simclr.runs.outputs import is_list_of_skipped

NEIGHBOURS = ["path", "rank", "neighbour", "similarity", "duplicate"]
DUPLICATES = ["group", "path", "split"]
FILES = {
    "{out}/neighbours.csv": is_unedited_output,
    "{out}/duplicates.csv": is_unedited_output,
    "{out}/index.html": is_unedited_output,
    "{out}/neighbours.skipped.tsv": is_list_of_skipped,
}
CANDIDATES = 10  # So many neighbours of each image are checked for being its copy.
TURNED_CANDIDATES = 2  # Features may miss a turned copy, so the nearest spectra are checked too.
SHOWN_GROUPS, SHOWN_IN_A_GROUP, SHOWN_EXAMPLES = 100, 8, 12


@command
def neighbours(context: Context) -> None:
    config = context.settings(NeighboursConfig)
    weights = context.weights
    out = context.output("neighbours", FILES)
    splits = context.open_images(config.data, every_split=True)
    order = sorted(splits, key=lambda split: split == "val")  # Any queries come last.
    every_image = joined(splits[split] for split in order)
    extractor = context.extractor(weights.embedder(), weights.spec)
    features, readable, *_ = extractor.features_on_disk(every_image, context.scratch_file(out))

    def finish() -> None:
        images = every_image.subset(readable)
        split_of = np.repeat(order, [len(splits[split]) for split in order])[readable]
        is_between = "data.val_root" in context.request.overrides
        first_query = int((split_of != "val").sum()) if is_between else 0
        if len(images) < 2 or (is_between and first_query in (0, len(images))):
            raise RunError("Too few images are readable. `simclr inspect` says why.")
        sketches = _sketches(images, extractor, context.scratch_file(out))
        with context.backend.host.watchdog.allowing(math.inf):
            groups, examples = _search(images, features, sketches, first_query, config.count, out)
        with writing_csv(out / "duplicates.csv", DUPLICATES) as table:
            for number, group in enumerate(groups, 1):
                table.writerows([number, as_path(images.title(n)), split_of[n]] for n in group)
        count = sum(map(len, groups))
        summary = f"{count:,} images form {len(groups):,} groups of near duplicates."
        if len(splits) > 1:
            leaks = sum(len(set(split_of[group])) > 1 for group in groups)
            summary += f" {leaks:,} of the groups reach into several splits."
        _page(summary, groups, examples).write(out / "index.html", images, extractor.preprocessing)
        context.list_unreadable(extractor, out / "neighbours.csv")
        log.info(summary, f"Wrote {out}. Look at {out / 'index.html'}")

    context.backend.host.from_first_rank(finish)


def _sketches(images: Collection, extractor: Extractor, file: Any) -> Array:
    shape = len(images), duplicates.SIDE, duplicates.SIDE
    sketches = np.memmap(file, np.float16, "w+", shape=shape)
    draw = functools.partial(duplicates.sketch, extractor.preprocessing.bands)
    with Progress("sketching", len(images)) as progress:
        for drawn, failures in images.read_in_workers(draw, extractor.workers):
            for index, sketch in drawn.items():
                sketches[index] = sketch
            progress.add(len(drawn) + len(failures))
    return sketches


def _search(
    images: Collection, features: Array, sketches: Array, first_query: int, count: int, out: Path
) -> tuple[list[list[int]], list[list[int]]]:
    """Write neighbours.csv. Return the groups, largest first, and a few rows for the page."""
    queries = len(images) - first_query
    copies: list[tuple[int, int]] = []
    examples = []
    with (
        writing_csv(out / "neighbours.csv", NEIGHBOURS) as table,
        Progress("searching", queries) as progress,
    ):
        spectra = np.stack(list(map(duplicates.spectrum, sketches)))
        by_features = _candidates(features, first_query, max(count, CANDIDATES))
        by_spectrum = _candidates(spectra, first_query, TURNED_CANDIDATES)
        for (image, nearest, cosines), (_, alike, _) in zip(by_features, by_spectrum, strict=True):
            heartbeat()
            others = nearest + alike
            own = np.broadcast_to(sketches[image], sketches[others].shape)
            likeness = duplicates.match(own, sketches[others])
            are_copies = (likeness >= duplicates.SAME_PICTURE).tolist()
            copies += [(image, other) for other in itertools.compress(others, are_copies)]
            name = as_path(images.title(image))
            for rank, other in enumerate(nearest[:count]):
                neighbour = as_path(images.title(other))
                cosine = round(cosines[rank], 4)
                table.writerow([name, rank + 1, neighbour, cosine, int(are_copies[rank])])
            if (image - first_query) % math.ceil(queries / SHOWN_EXAMPLES) == 0:
                examples.append([image, *nearest[:count]])
            progress.add(1)
    groups = DisjointSet(sorted(itertools.chain(*copies)))
    for pair in copies:
        groups.merge(*pair)
    return sorted(map(sorted, groups.subsets()), key=len, reverse=True), examples


def _candidates(
    rows: Array, first_query: int, count: int
) -> Iterator[tuple[int, list[int], list[float]]]:
    """The images from `first_query` on seek among those before it, or with 0 among all others."""
    references = rows[: first_query or None]
    image = first_query
    for cosines, positions in duplicates.nearest(rows[first_query:], references, count + 1):
        for row, found in zip(cosines.tolist(), positions.tolist(), strict=True):
            kept = [rank for rank, other in enumerate(found) if other != image][:count]
            yield image, [found[rank] for rank in kept], [row[rank] for rank in kept]
            image += 1


def _page(summary: str, groups: list[list[int]], examples: list[list[int]]) -> Gallery:
    def shown(rows: list[list[int]]) -> list[dict[int, str]]:
        return [dict.fromkeys(row[:SHOWN_IN_A_GROUP], "") for row in rows[:SHOWN_GROUPS]]

    sections = [
        Section("Near duplicates", "Each row is a group, the largest first.", shown(groups)),
        Section("Examples", "Each row is an image, and then its nearest others.", shown(examples)),
    ]
    return Gallery("Neighbours", [summary, "The CSV files beside this page list all."], sections)
