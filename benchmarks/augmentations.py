"""Which augmentations suit which images: short runs from scratch that differ in nothing else.

python -m benchmarks.augmentations DATA WORK_FOLDER --jobs 2   # about one CPU hour

DATA holds eurosat, blood_cells and cifar10, each with class folders under train/ and val/.
The manual's advice rests on these scores, so they are of a tenth that is held out of train/.
"""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.measure import data_options, describe_host, hold_out, kept, simclr, summary

DATA_SETS = ("eurosat", "blood_cells", "cifar10")
SEEDS = (0, 1)
# This recipe has the smallest model that recipe=folder chooses, and SimCLR's colour jitter.
SHORT_RUN = ["recipe=cifar10_cpu", "train.steps=400", "eval.max_images=5000", "log.report=false"]
TURNS = ["augment.upright=false"]
MILD_COLOUR = [
    *("augment.brightness=0.2", "augment.contrast=0.2", "augment.saturation=0.2"),
    *("augment.hue=0.05", "augment.grey_p=0"),
]
VARIANTS = {
    "upright, strong colour": [],
    "upright, mild colour": MILD_COLOUR,
    "turns, strong colour": TURNS,
    "turns, mild colour": [*TURNS, *MILD_COLOUR],
}


def accuracy(root: Path, variant: str, seed: int) -> float:
    folder = root.with_name(f"{root.name}, {variant}, seed {seed}")

    def run() -> dict[str, float]:
        shutil.rmtree(folder, ignore_errors=True)
        typed = [f"data.root={root}", f"seed={seed}", f"run_dir={folder}", "device=cpu"]
        # The last score is the readout's, and the one a step before it the backbone's own.
        simclr("train", *SHORT_RUN, *VARIANTS[variant], *typed, "eval.every=399")
        lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        return {"knn": [line["knn_top1"] for line in lines if "knn_top1" in line][-2]}

    return float(kept(folder, run)["knn"])


def main() -> None:
    options = data_options(__doc__, DATA_SETS)
    for name in DATA_SETS:
        hold_out(options.data / name, options.work / name)
    with ThreadPoolExecutor(options.jobs) as pool:
        runs = {
            (variant, name, seed): pool.submit(accuracy, options.work / name, variant, seed)
            for seed in SEEDS
            for name in DATA_SETS
            for variant in VARIANTS
        }
    print(f"{describe_host()}\n| | {' | '.join(DATA_SETS)} |\n|---|---|---|---|")
    for variant in VARIANTS:
        cells = [
            summary([runs[variant, name, seed].result() for seed in SEEDS]) for name in DATA_SETS
        ]
        print(f"| {variant} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
