"""What `simclr classify` makes of a few labels on five domains, and what it costs at scale.

python -m benchmarks.classify DATA WORK_FOLDER   # 25 CPU minutes after benchmarks.adapt's runs

DATA and WORK_FOLDER are those of benchmarks.adapt. Each image's features are computed once, by
`simclr embed`, and the command's own code then learns from each draw of labels.
"""

import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from sklearn.metrics import balanced_accuracy_score

from benchmarks.adapt import KNOWN, MINUTES, SEEDS, START, Trials
from benchmarks.measure import Figures, call, data_options, describe_host, kept, peak_bytes, simclr
from benchmarks.ours import single_process
from simclr.cli import main as run_command
from simclr.config.schema import Config, DataConfig
from simclr.config.settings import unflatten
from simclr.data.collection import joined, open_splits
from simclr.data.images.picture import Array
from simclr.data.manifest import build_manifest
from simclr.evaluation.features import Encoded, OnDisk
from simclr.evaluation.lesson import Lesson
from simclr.evaluation.predictions import Features
from simclr.evaluation.proposals import PROPOSALS
from simclr.evaluation.splits import Fold, Folds, Labels
from simclr.model.head import Head, logits, strangeness
from simclr.model.spec import ModelSpec
from simclr.model.timm_folder import write_timm_folder

FEW, MORE = 5, 20  # These are labels a class.
SKEW = 50  # With unequal classes, the commonest keeps so many times as many images as the rarest.
BINS = 15
DRAWN_ALIKE = ("eurosat", "blood_cells", "solar_cells")  # The others' val/ has other sources.


class Domain:
    def __init__(self, trials: Trials, name: str) -> None:
        self.trials = trials
        self.name = name
        self.root = trials.data / name
        data = DataConfig(str(self.root))
        splits = open_splits(build_manifest(data), data)
        self.images = joined(splits.values())
        self.truth = Labels.of(self.images).numbers
        self.train, self.val = np.split(np.arange(len(self.images)), [len(splits["train"])])
        self.index_of = {self.root / self.images.name(n): n for n in range(len(self.images))}
        trials.within(name, MINUTES, SEEDS[0])
        self.backbone = trials.work / f"{name}-{MINUTES}min-seed{SEEDS[0]}/run/backbone"
        self.rows = self.embedded(self.backbone, self.root, f"{name}-ours")["embeddings"]

    def embedded(self, weights: Path | str, root: Path, name: str) -> Any:
        out = self.trials.work / f"{name}.npz"
        if not out.exists():
            typed = [f"weights={weights}", f"data.root={root}", f"out={out}"]
            simclr("embed", *typed, "device=cpu", "train.precision=bf16")
        return np.load(out)

    def draw(self, seed: int, count: int) -> Array:
        paths = self.trials.labelled(self.name, seed, count)
        return np.array([self.index_of[path] for path in paths])

    def lesson(self, labelled: Array, unlabelled: Array) -> Lesson:
        labels = np.full(len(self.images), -1)
        labels[labelled] = self.truth[labelled]
        every = np.arange(len(labels))
        is_held_out = ~np.isin(every, np.append(labelled, unlabelled))
        images = replace(self.images, labels=labels)
        return Lesson.of(images, OnDisk(self.rows, every, every), is_held_out)

    def score(self, lesson: Lesson, head: Head | None = None) -> Figures:
        head = head or lesson.head_of(np.arange(len(lesson.labelled)))
        best = logits(head, torch.from_numpy(self.rows[self.val])).softmax(1).max(1)
        guesses = np.array(lesson.images.classes)[best.indices]
        truth = np.array(self.images.classes)[self.truth[self.val]]
        confidences = best.values.numpy()
        bins = np.minimum(BINS * confidences, BINS - 1).astype(int)
        error = np.abs(np.bincount(bins, confidences - (guesses == truth))).sum() / len(truth)
        return {"accuracy": balanced_accuracy_score(truth, guesses), "calibration": float(error)}

    def probe(self, rows: Array, positions: Array, labelled: Array) -> float:
        """As `simclr eval protocol=linear` fits it."""
        folds = Folds(self.images, Labels.of(self.images), [Fold(labelled, self.val)])
        every = Encoded(torch.from_numpy(rows), *[torch.from_numpy(positions)] * 2)
        return Features.held(folds, every, single_process()).by_linear_probe(True).score()

    def probe_of_download(self, labelled: Array) -> float:
        needed = np.concatenate([self.val, *(self.draw(seed, FEW) for seed in SEEDS)])
        listed = self.trials.work / f"{self.name}-needed.txt"
        listed.write_text("".join(f"{self.root / self.images.name(n)}\n" for n in set(needed)))
        found = self.embedded(START, listed, f"{self.name}-download")
        positions = np.array([self.index_of[Path(path)] for path in found["paths"]])
        return self.probe(found["embeddings"], positions, labelled)

    def measure(self, seed: int) -> Figures:
        generator = np.random.default_rng(seed)
        every = np.arange(len(self.images))
        found = {}
        for count in (MORE, FEW):
            labelled = self.draw(seed, count)
            lesson = self.lesson(labelled, self.train)
            head, _ = lesson.fit()
            found[f"{count} labels: probe"] = self.probe(self.rows, every, labelled)
            found |= {f"{count} labels: {key}": n for key, n in self.score(lesson, head).items()}
        found[f"{FEW} labels: download's probe"] = self.probe_of_download(labelled)
        ranks = generator.permutation(len(self.images.classes))
        shares = SKEW ** -(ranks / ranks.max())[self.truth[self.train]]
        skewed = self.lesson(labelled, self.train[generator.random(len(shares)) < shares])
        found[f"{FEW} labels: unequal classes"] = self.score(skewed)["accuracy"]
        fresh = self.lesson(labelled[:0], self.train)
        for title, start, own in (("none", fresh, None), (str(FEW), lesson, head)):
            proposed = np.array([members[0] for members in start.clusters(own)])
            drawn = generator.choice(start.unlabelled, PROPOSALS, replace=False)
            for way, added in {"proposed": proposed, "random": drawn}.items():
                more = self.lesson(np.append(start.labelled, added), self.train)
                found[f"{title} and 100 {way}"] = self.score(more)["accuracy"]
        return found

    def unfamiliar(self, other: str) -> Figures:
        head = self.lesson(self.draw(SEEDS[0], FEW), self.train).familiarity()
        name = f"{other}-by-{self.name}"
        others = self.embedded(self.backbone, self.trials.data / other / "val", name)["embeddings"]
        return {
            title: float((strangeness(head, torch.from_numpy(rows)) > 1).float().mean())
            for title, rows in {self.name: self.rows[self.val], other: others}.items()
        }


def at_scale(labels: int, images: int = 100_000) -> int:
    """The command's peak memory. Its model is tiny, but has the widest readout of DINOv2-S."""
    generator = np.random.default_rng(0)
    sizes = {"model.image_size": 16, "model.depth": 1}
    spec = ModelSpec.of_run(unflatten(sizes, Config))
    readout = {"weight": torch.randn(1152, 768), "mean": torch.zeros(768)}
    readout["blocks"] = torch.tensor([0])
    with tempfile.TemporaryDirectory() as folder:
        write_timm_folder(spec.build().state_dict(), spec, Path(folder, "model"), readout=readout)
        pixels = generator.integers(0, 256, (images, 8, 8, 3), np.uint8)
        classes = np.where(np.arange(images) < labels, pixels[:, 0, 0, 0].astype(int) // 26, -1)
        np.savez(f"{folder}/images.npz", images=pixels, labels=classes)
        typed = [f"weights={folder}/model", f"data.root={folder}/images.npz", f"out={folder}/out"]
        assert run_command(["classify", *typed, "device=cpu", "data.workers=0"]) == 0
    return peak_bytes()


def main() -> None:
    options = data_options(__doc__, KNOWN)
    trials = Trials(options.data, options.work)
    means: dict[str, Figures] = {}
    for name in KNOWN:

        def measure(name: str = name) -> Figures:
            draws = list(map(Domain(trials, name).measure, SEEDS))
            return {key: fmean(each[key] for each in draws) for key in draws[0]}

        means[name] = kept(options.work / f"{name}-classify", measure)
    print(describe_host("scikit-learn"))
    print(f"| | {' | '.join(means)} | Mean |")
    for key in sorted(means["eurosat"]):
        mean = fmean(means[name][key] for name in (DRAWN_ALIKE if "calibration" in key else means))
        cells = [*(own[key] for own in means.values()), mean]
        print(f"| {key} | {' | '.join(f'{cell:.1%}' for cell in cells)} |")
    print("Unfamiliar to EuroSAT's classifier:", Domain(trials, "eurosat").unfamiliar("groceries"))
    for labels in (50, 50_000):
        peak, seconds = call("benchmarks.classify:at_scale", labels)
        print(f"100,000 images, {labels:,} labels: {seconds:.0f} CPU s, {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
