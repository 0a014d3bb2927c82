"""Lay out the bundled satellite tiles for docs/tutorial.md, or fill in a list of their labels."""

import argparse
import csv
import io
import zipfile
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from simclr.files import SAMPLE

# These are tiles of each class. No tile is used twice.
UNLABELLED, TESTED, IN_SCENE = 200, 30, 40
ACROSS = 20
GEOTIFF = [  # The scene is made up, and so is its place: 20 m a pixel, in UTM zone 33.
    (33550, "d", 3, (20, 20, 0), True),
    (33922, "d", 6, (0, 0, 0, 500_000, 6_000_000, 0), True),
    (34735, "H", 12, (1, 1, 0, 2, 1024, 0, 1, 1, 3072, 0, 1, 32633), True),
]


def lay_out(root: Path) -> None:
    archive = zipfile.Path(SAMPLE.with_name("eurosat.zip"))

    def write(folder: Path, label: str, tiles: list[bytes]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for number, tile in enumerate(tiles):
            Image.open(io.BytesIO(tile)).save(folder / f"{label}_{number}.png")

    scene = []
    for label in sorted(each.name for each in (archive / "train").iterdir()):
        train, val = (
            [each.read_bytes() for each in (archive / split / label).iterdir()]
            for split in ("train", "val")
        )
        write(root / "unlabelled", label, train[:UNLABELLED])
        write(root / "test" / label, label, val[:TESTED])
        scene += [np.asarray(Image.open(io.BytesIO(tile))) for tile in val[-IN_SCENE:]]
    rows = [np.hstack(scene[start : start + ACROSS]) for start in range(0, len(scene), ACROSS)]
    tifffile.imwrite(root / "scene.tif", np.vstack(rows), extratags=GEOTIFF)
    print(f"Wrote unlabelled, test and scene.tif in {root}")


def fill_in(path: Path) -> None:
    """It stands in for a person. Each tile's name starts with its class."""
    with open(path, newline="") as file:
        header, *rows = csv.reader(file)
    answers = [[name, name.partition("_")[0], reason] for name, _, reason in rows]
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([header, *answers])
    print(f"Filled in {len(rows)} labels")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "place", type=Path, help="a folder to write, or a label_next.csv to fill in"
    )
    place = parser.parse_args().place
    if place.suffix == ".csv":
        fill_in(place)
    else:
        lay_out(place)


if __name__ == "__main__":
    main()
