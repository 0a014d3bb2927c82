"""How the time of `simclr compare` grows with the labelled images, for a tiny model.

python -m benchmarks.comparing   # about three minutes

The images are JPEG files in class folders, so they are cross-validated, which costs the most. Each
is one of the bundled sample, shifted and tinted. The times include the imports.
"""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measure import describe_host, simclr
from simclr.files import SAMPLE

COUNTS = (400, 4_000, 40_000)
TINY = ("model.depth=1", "model.width=32", "model.heads=2", "train.steps=2", "eval.every=0")
ALONE = ("device=cpu", "data.workers=0")


def write_images(root: Path, count: int) -> None:
    sample = dict(np.load(SAMPLE))
    generator = np.random.default_rng(0)
    for number, row in enumerate(generator.integers(len(sample["train_labels"]), size=count)):
        shifted = np.roll(sample["train_images"][row], generator.integers(-2, 3, 2), (0, 1))
        tinted = shifted.reshape(28, 28, 1) * generator.uniform(0.5, 0.9, 3)
        pixels = tinted + generator.integers(0, 25, tinted.shape)
        folder = root / f"class-{sample['train_labels'][row]}"
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.jpg")


def main() -> None:
    print(f"{describe_host()}\n| Images | CPU seconds | For each 1,000 |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        simclr("train", *TINY, *ALONE, "log.report=false", f"run_dir={run}")
        for count in COUNTS:
            root = Path(folder, str(count))
            write_images(root, count)
            typed = f"weights={run}", f"data.root={root}", f"out={root}.json"
            seconds = simclr("compare", *typed, *ALONE)
            print(f"| {count:,} | {seconds:.1f} | {1000 * seconds / count:.1f} |", flush=True)


if __name__ == "__main__":
    main()
