"""How `adapt` learns at batches of 48 to 1,536, by its learning rate and its length.

python -m benchmarks.batches DATA WORK_FOLDER --jobs 2   # two CPU hours; it continues if stopped

DATA holds eurosat and blood_cells, each with class folders under train/ and val/. A quarter of
train/ is held out and scores the runs, since the rules for larger batches are chosen from this.
"""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.measure import call, data_options, describe_host, hold_out, kept, simclr

START = "facebook/dinov2-small"
DATA_SETS = ("eurosat", "blood_cells")
SIZE = 28  # At 56 px, the same trials would take three times as long.
REFERENCES, FEW_LABELS = 2000, 200


class Trial(NamedTuple):
    data: str
    batch: int
    lr: float
    steps: int
    seed: int = 0
    every: int = 1  # It trains on one image in so many.


TRIALS = [
    # The recipe's own batch, and then the rules for a batch 8 and 32 times as large.
    Trial("eurosat", 48, 5e-5, 375),
    Trial("eurosat", 48, 5e-5, 375, seed=1),
    Trial("eurosat", 384, 1.4e-4, 133),
    Trial("eurosat", 1536, 2.8e-4, 66),
    Trial("blood_cells", 48, 5e-5, 248),
    Trial("blood_cells", 384, 1.4e-4, 88),
    # The same epochs as at 48, and other rates.
    *(Trial("eurosat", 384, lr, 47) for lr in (5e-5, 1.4e-4, 4e-4)),
    Trial("eurosat", 384, 5e-5, 133),
    Trial("eurosat", 1536, 2.8e-4, 12),
    # A small collection, for as long as a CPU and a GPU would train on it.
    Trial("eurosat", 48, 5e-5, 90, every=12),
    Trial("eurosat", 64, 5.8e-5, 700, every=12),
]


def run(trial: Trial, work: Path) -> dict[str, Any]:
    root = images = work / trial.data
    name = f"{trial.data}-{SIZE}px-batch{trial.batch}-lr{trial.lr:.2g}-{trial.steps}steps"
    folder = work / f"{name}-seed{trial.seed}"
    if trial.every > 1:
        hold_out(root, work / f"{folder.name}-images", trial.every)
        images = work / f"{folder.name}-images/val"

    def train_and_score() -> dict[str, Any]:
        settings = {
            "data.root": images,
            "model.init": START,
            "model.image_size": SIZE,
            "augment.upright": False,
            "train.batch_size": trial.batch,
            "train.steps": trial.steps,
            "optim.lr": trial.lr,
            "seed": trial.seed,
            "eval.every": 0,
            "log.report": False,
            "checkpoint.keep": 1,
            "device": "cpu",
            "run_dir": folder,
        }
        simclr("train", *(f"{key}={value}" for key, value in settings.items()))
        scoring = (str(folder / "backbone"), str(root), SIZE, REFERENCES, FEW_LABELS)
        return dict(call("benchmarks.ours:score", *scoring).result)

    return kept(folder, train_and_score)


def main() -> None:
    options = data_options(__doc__, DATA_SETS)
    print(describe_host())
    for name in DATA_SETS:
        hold_out(options.data / name, options.work / name, every=4)
    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(lambda trial: run(trial, options.work), TRIALS))


if __name__ == "__main__":
    main()
