"""What a run from DINOv2 gains on five domains, beside the download, its readout, and lightly.

python -m benchmarks.adapt DATA WORK_FOLDER --jobs 2   # three CPU hours; it continues if stopped

DATA holds a folder for each domain, with class folders under train/ and val/.
"""

import json
import random
import shutil
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import yaml

from benchmarks.measure import call, data_options, describe_host, kept, simclr

START = "facebook/dinov2-small"
WHOLE = 224, 12  # These are its size and its depth.
# This is all that differs between the commands: which flips and turns keep an image's meaning.
KNOWN = {
    "groceries": [],
    "eurosat": ["augment.upright=false"],
    "blood_cells": ["augment.upright=false"],
    "solar_cells": ["augment.upright=false"],
    "spoken_digits": ["augment.flip_p=0"],
}
WITH_PEER = ("eurosat", "blood_cells")  # These also get all seeds.
SEEDS = (0, 1, 2)
MINUTES, LABELS_A_CLASS = 10, 20
BASELINE_IMAGES = 1000  # Three times as many change a readout's score by under a point.
UNSCORED = ("eval.every=0", "log.report=false")
PEER_SIZE = 112
PEER_RATE = 1e-5  # It beat 3e-6 and 3e-5 on images held out of train/, at 56 px.

Row = dict[str, Any]


class Trials:
    """Each method measures one thing, unless the work folder has it already."""

    def __init__(self, data: Path, work: Path) -> None:
        self.data = data
        self.work = work

    def download(self, name: str) -> Row:
        return kept(self.work / f"{name}-download", lambda: self._score(START, name))

    def whole_with_readout(self, name: str) -> Row:
        """The strongest baseline without training, since a run's own start may be cut."""
        folder = self.work / f"{name}-readout"

        def run() -> Row:
            typed = [f"data.root={self.data / name / 'train'}", f"model.init={START}", *KNOWN[name]]
            typed += ["train.steps=0", f"train.readout_images={BASELINE_IMAGES}", *UNSCORED]
            shutil.rmtree(folder, ignore_errors=True)
            seconds = simclr("train", *typed, "device=cpu", f"run_dir={folder}")
            return {"seconds": seconds} | self._score(folder / "backbone", name)

        return kept(folder, run)

    def peer(self, name: str, size: int) -> Row:
        folder = self.work / f"{name}-lightly-{size}px"

        def run() -> Row:
            arguments = (START, str(self.data / name), 60 * MINUTES, size, PEER_RATE, str(folder))
            steps, seconds = call("benchmarks.peer:continue_pretraining", *arguments)
            return {"steps": steps, "seconds": seconds, "size": size} | self._score(folder, name)

        return kept(folder, run)

    def within(self, name: str, minutes: float, seed: int, has_labels: bool = True) -> Row:
        folder = (
            self.work / f"{name}-{minutes:g}min-seed{seed}{'' if has_labels else '-unlabelled'}"
        )

        def run() -> Row:
            shutil.rmtree(folder, ignore_errors=True)  # Part of a run would falsify its time.
            images = self._as_a_user_has_it(name, seed, folder / "images")
            typed = [f"model.init={START}", f"train.minutes={minutes}", *KNOWN[name]]
            typed += [f"seed={seed}", "device=cpu"]
            if not has_labels:  # Like lightly, it then neither scores itself nor writes a report.
                images = [images[0], *UNSCORED]
            seconds = simclr("train", *images, *typed, f"run_dir={folder / 'run'}")
            config = yaml.safe_load((folder / "run/config.yaml").read_bytes())
            steps = config["train"]["steps"]
            result = self._score(folder / "run/backbone", name)
            start = self._score(folder / "run/start", name) if steps else result
            model = {"size": config["model"]["image_size"], "depth": config["model"]["depth"]}
            return {"seconds": seconds, "steps": steps, "start": start} | model | result

        return kept(folder, run)

    def _as_a_user_has_it(self, name: str, seed: int, folder: Path) -> list[str]:
        """All of train/ without its labels, and a few of its images with them."""
        links = {}
        for number, image in enumerate(sorted((self.data / name / "train").glob("*/*"))):
            links[folder / "unlabelled" / f"{number}{image.suffix}"] = image
        for image in self.labelled(name, seed):
            links[folder / "labelled" / image.parent.name / image.name] = image
        for link, image in links.items():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(image)
        return [f"data.root={folder / 'unlabelled'}", f"data.val_root={folder / 'labelled'}"]

    def labelled(self, name: str, seed: int, count: int = LABELS_A_CLASS) -> list[Path]:
        chosen = []
        for folder in sorted((self.data / name / "train").iterdir()):
            images = sorted(folder.iterdir())
            chosen += random.Random(seed).sample(images, min(LABELS_A_CLASS, len(images)))[:count]
        return chosen

    def _score(self, weights: Path | str, name: str) -> Row:
        root = self.data / name
        names = [[str(each.relative_to(root)) for each in self.labelled(name, n)] for n in SEEDS]
        with tempfile.NamedTemporaryFile("w") as draws:  # They are too long for a command line.
            json.dump(names, draws)
            draws.flush()
            arguments = str(weights), str(root), draws.name
            return dict(call("benchmarks.ours:score_by_draws", *arguments).result)


def cell(rows: list[Row]) -> str:
    """The probe's mean, its range over the seeds, and kNN's mean."""
    probes = [row["linear"] for row in rows]
    spread = f" ({min(probes):.1%} to {max(probes):.1%})" if rows[1:] else ""
    knn = statistics.mean(row["knn"] for row in rows)
    return f"{statistics.mean(probes):.1%}{spread} / {knn:.1%}"


def describe_runs(rows: list[Row]) -> str:
    each = [
        f"{row['size']} px, {row.get('depth') or 12} blocks, {row['steps']} steps" for row in rows
    ]
    return f"{'; '.join(each)} | {statistics.mean(row['seconds'] for row in rows):.0f}"


def main() -> None:
    options = data_options(__doc__, KNOWN)
    trials = Trials(options.data, options.work)
    futures: dict[tuple[str, str], list[Future[Row]]] = {}
    with ThreadPoolExecutor(options.jobs) as pool:

        def submit(kind: str, measure: Callable[..., Row], name: str, *arguments: Any) -> None:
            futures.setdefault((name, kind), []).append(pool.submit(measure, name, *arguments))

        for seed in SEEDS:
            for name in WITH_PEER if seed else KNOWN:
                submit("ours", trials.within, name, MINUTES, seed)
        for name in KNOWN:
            submit("download", trials.download, name)
        for name in WITH_PEER:
            submit("a tenth", trials.within, name, MINUTES / 10, SEEDS[0], False)
            submit("lightly", trials.peer, name, PEER_SIZE)
        for name in KNOWN:
            run = futures[name, "ours"][0].result()
            if (run["size"], run["depth"]) != WHOLE:
                submit("whole", trials.whole_with_readout, name)
    rows = {key: [future.result() for future in each] for key, each in futures.items()}

    print(describe_host("lightly"))
    print("| | Download | With its readout | Start | Result | Error cut | Choices | CPU seconds |")
    cuts = []
    for name in KNOWN:
        ours = rows[name, "ours"]
        (download,) = rows[name, "download"]
        error = 1 - statistics.mean(row["linear"] for row in ours)
        cuts.append(1 - error / (1 - download["linear"]))
        starts = [row["start"] for row in ours]
        # A run that keeps the whole model starts from the download with its readout.
        whole = rows.get((name, "whole"), starts)
        scores = " | ".join(map(cell, ([download], whole, starts, ours)))
        print(f"| {name} | {scores} | {cuts[-1]:.0%} | {describe_runs(ours)} |")
    print(f"The mean cut of the error is {statistics.mean(cuts):.1%}.")
    for (name, kind), found in sorted(rows.items()):
        if kind not in ("ours", "download", "whole"):
            print(f"| {name}, {kind} | {cell(found)} | {describe_runs(found)} |")


if __name__ == "__main__":
    main()
