"""What the two fixed recipes for a CPU reach, and how long the whole command takes.

python -m benchmarks.recipes CIFAR10 WORK_FOLDER   # 40 minutes; it continues if stopped
"""

import argparse
import functools
import json
import shutil
import statistics
import time
from pathlib import Path
from typing import Any

from benchmarks.accuracy import SEEDS, knn
from benchmarks.measure import call, describe_host, kept, summary


def train(folder: Path, typed: list[str], root: Path | None) -> dict[str, Any]:
    shutil.rmtree(folder, ignore_errors=True)  # Part of a run would falsify its time.
    began = time.monotonic()
    command = ["train", *typed, "device=cpu", f"run_dir={folder}"]
    if call("simclr.cli:main", command, threads=None).result:
        raise SystemExit(f"`simclr {' '.join(command)}` failed. Run it to see why.")
    seconds = time.monotonic() - began
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    first, *_, last = (line for line in lines if "knn_top1" in line)
    scores = {"start": first["knn_top1"], "end": last["knn_top1"]}
    if root:
        scores["end without the readout, from all references"] = knn(folder, root)
    return {"seconds": seconds, "steps": last["step"], "scores": scores}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar10", type=Path, help="class folders under train/ and val/")
    parser.add_argument("work", type=Path, help="keeps each finished run and its scores")
    parser.add_argument("--seeds", type=int, default=3, choices=(1, 2, 3))
    options = parser.parse_args()
    root = options.cifar10.resolve()
    if not (root / "val").is_dir():
        parser.error(f"{root} must hold train/ and val/.")
    options.work.mkdir(parents=True, exist_ok=True)
    recipes = {
        "demo": ([], None),
        "cifar10_cpu": ([f"data.root={root}", "train.minutes=10", "launch.nproc=2"], root),
    }
    rows = []
    for recipe, (typed, images) in recipes.items():
        runs = []
        for seed in SEEDS[: options.seeds]:
            folder = options.work.resolve() / f"{recipe}-seed{seed}"
            command = [f"recipe={recipe}", f"seed={seed}", *typed]
            runs.append(kept(folder, functools.partial(train, folder, command, images)))
        seconds = statistics.mean(run["seconds"] for run in runs)
        names = runs[0]["scores"]
        scores = [f"{name} {summary([run['scores'][name] for run in runs])}" for name in names]
        rows.append(f"{recipe}: {seconds:.0f} s; kNN at the {', '.join(scores)}")
    print(describe_host(), *rows, sep="\n")


if __name__ == "__main__":
    main()
