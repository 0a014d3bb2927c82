"""The precision and recall of `simclr neighbours`, on copies that are planted among real images.

python -m benchmarks.duplicates WEIGHTS IMAGES   # IMAGES is a folder, such as a data set's val/
"""

import argparse
import csv
import itertools
import random
import tempfile
from collections import defaultdict
from pathlib import Path

from PIL import Image

from benchmarks.measure import describe_host, simclr

IMAGES, COPIES = 1500, 100  # The copies are of each kind.
KINDS = ("resized", "cropped", "recompressed")


def plant(original: Path, kind: str, copy: Path, chance: random.Random) -> None:
    with Image.open(original) as opened:
        image = opened.convert("RGB")
    width, height = image.size
    if kind == "resized":
        scale = chance.uniform(0.5, 1.5)
        image = image.resize((round(width * scale), round(height * scale)))
    if kind == "cropped":
        share = chance.uniform(0.75, 0.95)
        left, top = (chance.uniform(0, 1 - share) * side for side in image.size)
        image = image.crop((left, top, left + share * width, top + share * height))
    image.save(copy, quality=chance.randint(40, 70) if kind == "recompressed" else 95)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights")
    parser.add_argument("images", type=Path)
    options = parser.parse_args()
    chance = random.Random(0)
    found = sorted(options.images.resolve().rglob("*.jp*g"))
    if len(found) < len(KINDS) * COPIES:
        parser.error(f"{options.images} must hold {len(KINDS) * COPIES} JPEG files or more.")
    originals = chance.sample(found, min(len(found), IMAGES))
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "images")
        root.mkdir()
        for number, original in enumerate(originals):
            (root / f"{number}-original.jpg").symlink_to(original)
            if number < len(KINDS) * COPIES:
                kind = KINDS[number % len(KINDS)]
                plant(original, kind, root / f"{number}-{kind}.jpg", chance)
        typed = [f"weights={options.weights}", f"data.root={root}", f"out={scratch}/out"]
        seconds = simclr("neighbours", *typed, "device=cpu", "data.workers=0")
        groups = defaultdict(list)
        with open(f"{scratch}/out/duplicates.csv", newline="") as file:
            for row in csv.DictReader(file):
                groups[row["group"]].append(row["path"].removesuffix(".jpg").split("-"))
    pairs = [pair for group in groups.values() for pair in itertools.combinations(group, 2)]
    right = [{one[1], other[1]} for one, other in pairs if one[0] == other[0]]
    print(f"{describe_host()}\n{seconds:.0f} CPU seconds")
    print(f"precision {len(right)} of {len(pairs)} pairs")
    for kind in KINDS:
        print(f"recall {sum(kind in each for each in right) / COPIES:.2f} for {kind} copies")


if __name__ == "__main__":
    main()
