"""What the default recipe learns from scratch in ten minutes of one core, beside the baselines.

python -m benchmarks.folder DATA WORK_FOLDER --jobs 2   # one CPU hour; it continues if stopped

DATA holds eurosat and blood_cells, each with class folders under train/ and val/.
"""

import json
import shutil
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import yaml

from benchmarks.measure import data_options, describe_host, kept, simclr, summary

DATA_SETS = ("eurosat", "blood_cells")
SEEDS = (0, 1, 2)
MINUTES = 10


def train(root: Path, work: Path, seed: int) -> Path:
    folder = work / f"{root.name}-seed{seed}"

    def run() -> dict[str, Any]:
        shutil.rmtree(folder, ignore_errors=True)  # Part of a run would falsify its time.
        typed = [f"data.root={root}", "augment.upright=false", f"train.minutes={MINUTES}"]
        typed += ["device=cpu", "data.workers=0", f"seed={seed}", f"run_dir={folder}"]
        seconds = simclr("train", *typed)
        settings = yaml.safe_load((folder / "config.yaml").read_bytes())
        return {"seconds": seconds, "steps": settings["train"]["steps"]}

    kept(folder, run)
    return folder


def compare(root: Path, work: Path, runs: list[Path]) -> list[str]:
    """The table's rows for one data set."""
    out = work / f"{root.name}-comparison.json"
    if not out.exists():
        weights = ",".join(map(str, runs))
        typed = [f"weights={weights}", f"data.root={root}", "features=backbone"]
        simclr("compare", *typed, f"out={out}", "device=cpu")
    groups = defaultdict(list)
    for row in json.loads(out.read_text())["rows"]:
        label = {"weights": "trained", "start": "the start"}.get(row["kind"], row["name"])
        groups[label].append(row)
    lines = []
    for label, rows in groups.items():
        knn = summary([row["top1"] for row in rows])
        linear = summary([row["linear"]["top1"] for row in rows])
        lines.append(f"| {root.name}, {label} | {knn} | {linear} |")
    return lines


def main() -> None:
    options = data_options(__doc__, DATA_SETS)
    roots = [options.data / name for name in DATA_SETS]
    work = options.work
    with ThreadPoolExecutor(options.jobs) as pool:
        runs = {
            (root, seed): pool.submit(train, root, work, seed) for seed in SEEDS for root in roots
        }
        folders = {key: run.result() for key, run in runs.items()}
        tables = list(
            pool.map(lambda root: compare(root, work, [folders[root, n] for n in SEEDS]), roots)
        )
    print(f"{describe_host()}\n| | kNN | Linear probe |\n|---|---|---|")
    for table in tables:
        print("\n".join(table))


if __name__ == "__main__":
    main()
