"""How memory and start-up grow with classes, metrics, files and odd input.

python -m benchmarks.growth   # about ten minutes, and a million empty files in a temporary folder
"""

import json
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from PIL import Image

from benchmarks.measure import Figures, call, describe_host, peak_bytes
from simclr.config.schema import DataConfig
from simclr.data.changes import fingerprint, updated, with_fingerprint
from simclr.data.collection import open_splits
from simclr.data.images.picture import PillowPicture
from simclr.data.manifest import build_manifest
from simclr.data.preprocessing import Preprocessing
from simclr.distributed.backends.cpu import CpuBackend
from simclr.distributed.host import HostChannel
from simclr.distributed.launch.placement import Placement
from simclr.errors import SettingsError
from simclr.evaluation import probe
from simclr.evaluation.knn import Neighbours, ranked_in_chunks
from simclr.reporting import figures
from simclr.reporting.metrics import MetricsFile
from simclr.runs.folder import RunFolder

CLASSES, WIDTH = 10_000, 384
Work = Callable[[], object]


def knn(_: Path) -> Work:
    """kNN, 30,000 queries and 10,000 classes"""

    def work() -> None:
        neighbours = Neighbours(torch.randn(30_000, WIDTH), 20)
        for labels in torch.arange(CLASSES).split(64):
            neighbours.add(torch.randn(len(labels), WIDTH), labels)
        neighbours.ranked(torch.arange(30_000) % CLASSES, CLASSES, 0.07)

    return work


def linear_probe(_: Path) -> Work:
    """Linear probe, 20,000 images and 10,000 classes, for 12 iterations"""
    probe.ITERATIONS = 12  # By then L-BFGS has filled its history, so the peak has been reached.

    def work() -> None:
        rows = torch.randn(20_000, WIDTH)
        positions = torch.arange(len(rows))
        backend = CpuBackend(Placement(), HostChannel())
        fitted = probe.Probe(rows, positions % CLASSES, CLASSES, backend, probe.probe_progress())
        fitted.choose_and_fit(positions % 5 == 0, score=lambda: 0)
        ranked_in_chunks(lambda some: fitted.predict(rows[some]), positions % CLASSES, CLASSES)

    return work


def metrics(folder: Path) -> Work:
    """Resume, and the report's curves, with 1,000,000 metric lines"""
    names = ("loss", "chance_loss", "lr", "pair_accuracy", "grad_norm", "images_per_second")
    with open(folder / "metrics.jsonl", "w") as file:
        for step in range(1, 1_000_001):
            print(json.dumps({"step": step} | dict.fromkeys(names, 1 / step)), file=file)

    def work() -> None:
        MetricsFile(folder, 1_000_000).close()
        figures.curves(RunFolder(folder).metrics())

    return work


def long_image(_: Path) -> Work:
    """Views at 224 px of images of 10,000 x 1 and 2,000,000 x 1"""
    given = Preprocessing(224, 0.875, [0] * 3, [1] * 3)
    return lambda: [
        given.view(PillowPicture(Image.new("RGB", (n, 1)))) for n in (10_000, 2_000_000)
    ]


def deep_folders(folder: Path) -> Work:
    """Refusing folders nested 500 deep"""
    folder.joinpath(*["a"] * 500).mkdir(parents=True)
    return lambda: _refuse(folder)


def long_line(folder: Path) -> Work:
    """Refusing a list with a line of 100 MB"""
    with open(folder / "list.txt", "w") as file:
        file.writelines("x" * 10**6 for _ in range(100))
    return lambda: _refuse(folder / "list.txt")


def _refuse(root: Path) -> None:
    with suppress(SettingsError):
        build_manifest(DataConfig(str(root)))
        raise AssertionError(f"{root} was not refused")


CASES = (knn, linear_probe, metrics, long_image, deep_folders, long_line)


def cost(name: str) -> Figures:
    """Each case has a process of its own, whose peak is taken above that of its imports."""
    with tempfile.TemporaryDirectory() as folder:
        work = globals()[name](Path(folder))
        before = peak_bytes()
        seconds = _seconds(work)
        return {"bytes": peak_bytes() - before, "seconds": seconds}


def fingerprint_cost() -> Figures:
    """The files that the fingerprint reads have 100 kB, as photos do. The others are empty."""
    with tempfile.TemporaryDirectory() as folder:
        for number in range(1000):
            Path(folder, f"{number:03}").mkdir()
            for image in range(1000):
                Path(folder, f"{number:03}", f"{image:03}.jpg").touch()
        data = DataConfig(folder)
        splits = open_splits(build_manifest(data), data)
        for index, _ in fingerprint(splits["train"]):
            Path(folder, splits["train"].name(index)).write_bytes(bytes(100_000))
        stored = with_fingerprint(splits)
        return {
            "scan": _seconds(lambda: build_manifest(data)),
            "fingerprint": _seconds(lambda: with_fingerprint(splits)),
            "scan and comparison on resuming": _seconds(lambda: updated(stored, data, ())),
        }


def _seconds(work: Work) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def main() -> None:
    print(f"{describe_host()}\n| Case | MB above the imports | CPU seconds |\n|---|---|---|")
    for case in CASES:
        spent = call("benchmarks.growth:cost", case.__name__).result
        row = f"| {case.__doc__} | {spent['bytes'] / 1e6:,.0f} | {spent['seconds']:.2f} |"
        print(row, flush=True)
    for name, seconds in call("benchmarks.growth:fingerprint_cost").result.items():
        print(f"| A million files: {name} | | {seconds:.2f} |")


if __name__ == "__main__":
    main()
