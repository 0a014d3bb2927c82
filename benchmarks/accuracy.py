"""The CPU time to the kNN accuracy that lightly reaches in 20 CPU minutes on CIFAR-10.

python -m benchmarks.accuracy CIFAR10 WORK_FOLDER   # two CPU hours; the same command continues
"""

import argparse
import json
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.measure import Figures, call, hold_out, kept

PEER_SECONDS, PEER_TRIAL_SECONDS = 20 * 60, 3 * 60
PEER_BATCHES, PEER_RATES = (128, 256), (2.5e-4, 5e-4, 1e-3)
OUR_STEPS = (250, 300, 400, 500, 650, 800)
SEEDS = (0, 1, 2)


def knn(weights: Path, root: Path) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "knn.json")
        typed = [f"weights={weights}", f"data.root={root}", f"out={out}", "device=cpu"]
        if call("simclr.cli:main", ["eval", *typed, "train.micro_batch_size=128"]).result:
            raise SystemExit(f"`simclr eval {' '.join(typed)}` failed. Run it to see why.")
        return float(json.loads(out.read_text())["top1"])


class Race:
    def __init__(self, root: Path, work: Path) -> None:
        self.root, self.work, self.held_out = root, work, work / "held-out"
        hold_out(root, self.held_out)
        self.step_seconds = kept(work / "pace", self._peer_pace)

    def peer(self, root: Path, seconds: int, batch: int, lr: float, seed: int = 0) -> Figures:
        """Its steps follow from its best pace, so a busy host costs it no accuracy."""
        steps = round(seconds / self.step_seconds[str(batch)])
        name = f"lightly-{seconds}s-batch{batch}-lr{lr}-seed{seed}"

        def run() -> Figures:
            out = self.work / name
            outcome = call("benchmarks.peer:train", str(root), batch, lr, steps, seed, str(out))
            return {"steps": steps, "cpu_seconds": outcome.cpu_seconds, "knn": knn(out, root)}

        return kept(self.work / name, run)

    def ours(self, steps: int, seed: int) -> Figures:
        def run() -> Figures:
            typed = ["recipe=cifar10_cpu", "device=cpu", f"data.root={self.root}", f"seed={seed}"]
            typed += [f"train.steps={steps}", "eval.every=0", "log.report=false", "resume=never"]
            folder, seconds = call("simclr:train", *typed, f"run_dir={self.work / 'ours'}")
            return {"cpu_seconds": seconds, "knn": knn(Path(folder), self.root)}

        return kept(self.work / f"ours-{steps}steps-seed{seed}", run)

    def _peer_pace(self) -> Figures:
        def pace(batch: int) -> float:
            return float(call("benchmarks.peer:train", str(self.root), batch, 1e-3, 11).result)

        return {str(batch): min(pace(batch) for _ in range(3)) for batch in PEER_BATCHES}


def mean(runs: list[Figures], name: str) -> float:
    return statistics.mean(run[name] for run in runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar10", type=Path, help="class folders under train/ and val/")
    parser.add_argument("work", type=Path, help="keeps each finished run's figures")
    parser.add_argument("--jobs", type=int, default=1, help="lightly's runs at once, a core each")
    options = parser.parse_args()
    if not all((options.cifar10 / split).is_dir() for split in ("train", "val")):
        parser.error(f"{options.cifar10} must hold train/ and val/.")
    race = Race(options.cifar10.resolve(), options.work.resolve())

    grid: list[Any] = [(batch, lr) for batch in PEER_BATCHES for lr in PEER_RATES]
    with ThreadPoolExecutor(options.jobs) as pool:
        trials = pool.map(lambda pair: race.peer(race.held_out, PEER_TRIAL_SECONDS, *pair), grid)
        _, (batch, lr) = max(zip((trial["knn"] for trial in trials), grid, strict=True))
        runs = list(pool.map(lambda s: race.peer(race.root, PEER_SECONDS, batch, lr, s), SEEDS))
    goal = mean(runs, "knn")
    print(f"lightly, batch {batch}, lr {lr}: {goal:.3f} in {PEER_SECONDS} CPU seconds")

    for steps in OUR_STEPS:
        runs = [race.ours(steps, seed) for seed in SEEDS]
        reached, seconds = mean(runs, "knn"), mean(runs, "cpu_seconds")
        print(f"simclr-vit, {steps} steps: {reached:.3f} in {seconds:.0f} CPU seconds")
        if reached >= goal:
            return print(f"That is {PEER_SECONDS / seconds:.1f} times less.")
    print("That does not reach lightly's accuracy.")


if __name__ == "__main__":
    main()
