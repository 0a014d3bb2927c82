"""The CPU time to the kNN accuracy that lightly reaches in 20 CPU minutes.

python -m benchmarks.accuracy CIFAR10 WORK_FOLDER --jobs 2
python -m benchmarks.accuracy EUROSAT WORK_FOLDER --jobs 2 --from-above

Each takes under two CPU hours, and continues if stopped.
"""

import argparse
import json
import shutil
import statistics
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.measure import Figures, call, describe_host, hold_out, kept, simclr, summary
from benchmarks.peer import Recipe

PEER_SECONDS, TRIAL_SECONDS = 20 * 60, 90
# lightly gets the best of each list, by a trial on a tenth held out of train/.
WITH_ADAMW = [Recipe(), Recipe(lr=1e-3), Recipe(batch_size=64), Recipe("patch4", batch_size=64)]
WITH_MUON = [Recipe(lr=1e-2, temperature=each, optimizer="muon") for each in (0.1, 0.2)]
# These budgets are tried in turn, until one reaches lightly's accuracy.
OUR_SECONDS = (45, 90, 130, 200, 300, 450, 650)
MUON_SECONDS = (300, 500, 800, 1200)
SEEDS = (0, 1, 2)

Run = Callable[[int, int], Figures]  # It takes the seconds and the seed.


def knn(weights: Path, root: Path) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "knn.json")
        typed = [f"weights={weights}", f"data.root={root}", f"out={out}", "device=cpu"]
        simclr("eval", *typed, "features=backbone", "train.micro_batch_size=32", "data.workers=0")
        return float(json.loads(out.read_text())["top1"])


@dataclass
class Race:
    root: Path
    work: Path
    upright: bool

    def peer(self, recipe: Recipe, seconds: int, seed: int, root: Path | None = None) -> Figures:
        root = root or self.root
        out = self.work / "-".join(map(str, ["lightly", *recipe, f"{seconds}s", f"seed{seed}"]))

        def run() -> Figures:
            job = str(root), self.upright, recipe, seconds, seed, str(out)
            steps, spent = call("benchmarks.peer:pretrain", *job)
            return {"steps": steps, "cpu_seconds": spent, "knn": knn(out, root)}

        return kept(out, run)

    def best_of(self, recipes: list[Recipe]) -> Recipe:
        held_out = self.work / "held-out"
        return max(recipes, key=lambda each: self.peer(each, TRIAL_SECONDS, 0, held_out)["knn"])

    def ours(self, seconds: int, seed: int) -> Figures:
        out = self.work / f"ours-{seconds}s-seed{seed}"

        def run() -> Figures:
            shutil.rmtree(out, ignore_errors=True)  # Part of a run would falsify its time.
            typed = ["recipe=cifar10_cpu" if self.upright else "augment.upright=false"]
            typed += [f"data.root={self.root}", f"train.minutes={seconds / 60}", f"seed={seed}"]
            typed += ["device=cpu", "data.workers=0", "eval.every=0", "log.report=false"]
            spent = simclr("train", *typed, f"run_dir={out}")
            return {"cpu_seconds": spent, "knn": knn(out, self.root)}

        return kept(out, run)


def climb(run: Run, budgets: Sequence[int], seeds: Sequence[int], goal: float) -> list[Figures]:
    """The runs of the least budget whose mean reaches the goal, or else those of the largest."""
    for seconds in budgets:
        runs = [run(seconds, seeds[0])]
        if runs[0]["knn"] < goal - 0.015:  # Seeds differ by less, so the others cannot help.
            continue
        runs += [run(seconds, seed) for seed in seeds[1:]]
        if mean(runs, "knn") >= goal:
            break
    return runs


def mean(runs: list[Figures], name: str) -> float:
    return statistics.mean(run[name] for run in runs)


def show(name: str, runs: list[Figures], peers: list[Figures]) -> None:
    seconds = mean(runs, "cpu_seconds")
    reaches = mean(runs, "knn") >= mean(peers, "knn")
    ratio = f"{mean(peers, 'cpu_seconds') / seconds:.1f}" if reaches else "not reached"
    print(f"| {name} | {seconds:,.0f} | {summary([run['knn'] for run in runs])} | {ratio} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="class folders under train/ and val/")
    parser.add_argument("work", type=Path, help="keeps each finished run's figures")
    parser.add_argument("--jobs", type=int, default=1, help="runs at once, a core each")
    parser.add_argument("--from-above", action="store_true", help="the images have no up or down")
    parser.add_argument("--peer-seeds", type=int, default=3, choices=(1, 2, 3), help="lightly's")
    options = parser.parse_args()
    if not all((options.root / split).is_dir() for split in ("train", "val")):
        parser.error(f"{options.root} must hold train/ and val/.")
    root = options.root.resolve()
    race = Race(root, options.work.resolve() / root.name, upright=not options.from_above)
    hold_out(root, race.work / "held-out")
    peer_seeds = SEEDS[: options.peer_seeds]

    with ThreadPoolExecutor(options.jobs) as pool:
        adamw, muon = pool.map(race.best_of, (WITH_ADAMW, WITH_MUON))
        peers = list(pool.map(lambda seed: race.peer(adamw, PEER_SECONDS, seed), peer_seeds))
        goal = mean(peers, "knn")
        ours = pool.submit(climb, race.ours, OUR_SECONDS, SEEDS, goal)
        with_muon = pool.submit(climb, partial(race.peer, muon), MUON_SECONDS, peer_seeds, goal)
    print(f"{describe_host('lightly')}\n| | CPU seconds | kNN | Times less |\n|---|---|---|---|")
    show(f"lightly, {adamw}", peers, peers)
    show(f"lightly, {muon}", with_muon.result(), peers)
    show("simclr-vit", ours.result(), peers)


if __name__ == "__main__":
    main()
