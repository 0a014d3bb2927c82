"""Tiles that are read from a scene, beside the same tiles as files: accuracy, time and memory.

python -m benchmarks.scenes EUROSAT WEIGHTS   # five CPU minutes, and 2 GB of temporary files
"""

import argparse
import csv
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import rasterio
import tifffile
import torch
from PIL import Image

from benchmarks.measure import Figures, call, cpu_seconds, describe_host, peak_bytes, simclr
from simclr.cli import main as run_command
from simclr.config.schema import AugmentConfig, DataConfig
from simclr.data.collection import open_splits
from simclr.data.images.picture import Array
from simclr.data.loader import ViewReader
from simclr.data.manifest import build_manifest
from simclr.data.order import Order
from simclr.data.preprocessing import Preprocessing
from simclr.data.views import ViewSpec

TILE, SIDE = 256, 63_488  # That makes 4.03 gigapixels.
GEOTIFF = [  # These are 10 m a pixel, in UTM zone 33.
    (33550, "d", 3, (10, 10, 0), True),
    (33922, "d", 6, (0, 0, 0, 500_000, 6_000_000, 0), True),
    (34735, "H", 12, (1, 1, 0, 2, 1024, 0, 1, 1, 3072, 0, 1, 32633), True),
]
BOXES_A_CLASS, MOSAIC = 5, 30  # The mosaic has so many of EuroSAT's tiles along each side.
ON_CPU = ("device=cpu", "train.precision=bf16", "data.workers=0")


def joined(paths: list[Path], across: int) -> Array:
    tiles = np.stack([np.asarray(Image.open(path)) for path in paths])
    return np.concatenate(np.concatenate(tiles.reshape(-1, across, 64, 64, 3), axis=1), axis=1)


def class_map(paths: list[Path], weights: str, work: Path) -> Figures:
    """From the same labels, the accuracy on the others: of the map, and of the tiles as files."""
    paths = paths[: MOSAIC**2]
    classes, truth = np.unique([path.parent.name for path in paths], return_inverse=True)
    labelled = np.concatenate(
        [np.flatnonzero(truth == n)[:BOXES_A_CLASS] for n in np.unique(truth)]
    )
    others = np.setdiff1d(np.arange(len(paths)), labelled)
    tifffile.imwrite(work / "mosaic.tif", joined(paths, MOSAIC), tile=(256, 256), extratags=GEOTIFF)
    corners = {n: (64 * (n % MOSAIC), 64 * (n // MOSAIC)) for n in range(len(paths))}
    boxes = [
        f"mosaic.tif,{x},{y},64,64,{classes[truth[n]]}" for n in labelled for x, y in [corners[n]]
    ]
    (work / "boxes.csv").write_text("\n".join(["path,x,y,width,height,label", *boxes]))
    files = [f"{path},{path.parent.name * (n in labelled)}" for n, path in enumerate(paths)]
    (work / "files.csv").write_text("\n".join(["path,label", *files]))
    for name, more in {"boxes": ["data.tile=64"], "files": []}.items():
        typed = [f"weights={weights}", f"data.root={work / name}.csv", f"out={work / name}"]
        simclr("classify", *typed, *more, *ON_CPU)
    typed = [f"weights={work}/boxes", f"data.root={work}/mosaic.tif", f"out={work}/map.csv"]
    simclr("predict", *typed, *ON_CPU)
    with (
        rasterio.open(work / "mosaic.tif") as scene,
        rasterio.open(work / "map.maps/mosaic.tif.tif") as found,
        open(work / "files/predictions.csv") as table,
    ):
        centres = [scene.xy(corners[n][1] + 32, corners[n][0] + 32) for n in others]
        on_map = np.concatenate(list(found.sample(centres))) == truth[others]
        as_files = [Path(row["path"]).parent.name == row["label"] for row in csv.DictReader(table)]
    return {"map": float(on_map.mean()), "files": float(np.mean(as_files))}


def write_giant(paths: list[Path], work: Path) -> None:
    """A scene without overviews, whose JPEG tiles also lie in a folder, and 1,000 links to it."""
    (work / "tiles").mkdir()
    (work / "many").mkdir()
    files = [work / f"tiles/{number}.jpg" for number in range(len(paths) // 16)]
    for number, file in enumerate(files):
        Image.fromarray(joined(paths[16 * number :][:16], 4)).save(file, quality=90)
    encoded = [file.read_bytes() for file in files]

    def write(path: Path, side: int) -> None:
        tiles: Iterator[bytes] = (encoded[n % len(files)] for n in range((side // TILE) ** 2))
        options = {"tile": (TILE, TILE), "compression": "jpeg", "extratags": GEOTIFF}
        tifffile.imwrite(path, tiles, shape=(side, side, 3), dtype="u1", bigtiff=True, **options)  # type: ignore[arg-type]

    write(work / "giant.tif", SIDE)
    write(work / "large.tif", 48 * TILE)
    for number in range(1000):
        os.link(work / "large.tif", work / f"many/{number}.tif")


def reading(root: str, images: int = 1500) -> Figures:
    """From the files to two views of 224 px, in training's order and with its shifts."""
    began = cpu_seconds()
    data = DataConfig(root)
    collection = open_splits(build_manifest(data), data)["train"]
    listed = cpu_seconds()
    views = ViewSpec(2, Preprocessing(224, 1, [0] * 3, [1] * 3))
    reader = ViewReader(
        collection, Order(0, len(collection), 50), AugmentConfig(), views, torch.float32
    )
    for step in range(images // 50):
        assert not reader((step, range(50)))[1]
    return {
        "tiles": len(collection),
        "seconds to list": listed - began,
        "ms an image": 1000 * (cpu_seconds() - listed) / images,
        "handles": len(os.listdir("/proc/self/fd")),
        "GB": peak_bytes() / 1e9,
    }


def training(root: str, run: str) -> Figures:
    typed = [f"data.root={root}", f"run_dir={run}", "recipe=demo", "train.steps=100"]
    assert run_command(["train", *typed, "device=cpu", "data.workers=0"]) == 0
    return {"GB": peak_bytes() / 1e9}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("eurosat", type=lambda text: Path(text).resolve())
    parser.add_argument("weights")
    options = parser.parse_args()
    paths = sorted(options.eurosat.glob("val/*/*"))
    paths = [paths[n] for n in np.random.default_rng(0).permutation(len(paths))]
    print(describe_host("tifffile", "rasterio"))
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        write_giant(paths, work)
        for name in ("tiles", "giant.tif", "many"):
            figures = call("benchmarks.scenes:reading", str(work / name)).result
            print(name, {key: round(value, 2) for key, value in figures.items()}, flush=True)
        trained = call("benchmarks.scenes:training", str(work / "giant.tif"), str(work / "run"))
        print("Training on the giant:", trained.result, flush=True)
        print("Accuracy:", class_map(paths, options.weights, work))


if __name__ == "__main__":
    main()
