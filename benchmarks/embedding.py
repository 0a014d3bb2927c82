"""The CPU time of `simclr embed` for one photo, beside a plain loop over timm's own transform.

python -m benchmarks.embedding --photos PHOTOS   # about six minutes

Both sides have the same weights, fp32 and one thread. With the tiny model, the time is mostly
that of reading. A first pass over a few photos takes the imports out of the times.
"""

import argparse
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image

from benchmarks import pictures
from benchmarks.measure import Figures, call, cpu_seconds, describe_host, in_turn
from simclr import cli

BATCH = 32
# Each has timm's arguments, and the number of photos to time.
MODELS: dict[str, tuple[dict[str, Any], int]] = {
    "A ViT of one block, at 224 px": ({"depth": 1, "embed_dim": 48, "num_heads": 2}, 1280),
    "ViT-S/16, at 224 px": ({}, 256),
}


def by_timm(weights: str, folder: Path) -> None:
    model = timm.create_model(f"local-dir:{weights}", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    rows = []
    with torch.inference_mode():
        for start in range(0, len(paths), BATCH):
            batch = [Image.open(path).convert("RGB") for path in paths[start : start + BATCH]]
            rows.append(model(torch.stack([prepare(image) for image in batch])))
    np.savez(f"{folder}.timm.npz", torch.cat(rows).numpy())


def by_simclr(weights: str, folder: Path) -> None:
    typed = [f"weights={weights}", f"data.root={folder}", f"out={folder}.npz"]
    if cli.main(["embed", *typed, "device=cpu", "data.workers=0", "train.precision=fp32"]):
        raise SystemExit("`simclr embed` failed on these photos.")


def timed(side: str, weights: str, few: str, many: str) -> float:
    sides: dict[str, Callable[[str, Path], None]] = {"timm": by_timm, "simclr": by_simclr}
    sides[side](weights, Path(few))
    began = cpu_seconds()
    sides[side](weights, Path(many))
    return cpu_seconds() - began


def measure(*arguments: str) -> Figures:
    return {"seconds": call("benchmarks.embedding:timed", *arguments).result}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.embedding", description=__doc__)
    pictures.add_photos_option(parser)
    options = parser.parse_args()
    print(f"{describe_host()}\n| Model | CPU ms, timm | Ours | Times less |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        photos = pictures.find_photos(options.photos, Path(scratch))
        few = pictures.linked(photos, Path(scratch, "few"), 4)
        for name, (arguments, count) in MODELS.items():
            weights = f"{scratch}/weights-{count}"
            model = timm.create_model("vit_small_patch16_224", num_classes=0, **arguments)
            timm.models.save_for_hf(model, weights, {}, arguments, safe_serialization=True)
            many = pictures.linked(photos, Path(scratch, str(count)), count)
            sides = [functools.partial(measure, s, weights, few, many) for s in ("timm", "simclr")]
            theirs, ours = (1000 * each["seconds"] / count for each in in_turn(sides, 3))
            print(f"| {name} | {theirs:.2f} | {ours:.2f} | {theirs / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()
