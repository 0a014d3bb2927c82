"""`make bench-cuda`: the published recipes on one GPU, beside a plain loop."""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path

import torch

import simclr
from benchmarks import pictures, plain
from benchmarks.measure import Figures, call, describe_host
from benchmarks.ours import QUIET
from simclr.distributed.peak_flops import peak_flops

MODELS = {"s16": "vit_small_patch16_224", "b16": "vit_base_patch16_224"}
DEVICE, STEPS = "cuda", 60
LARGE_BATCH, LARGE_STEPS = 4096, 4


def ours(recipe: str, root: str, batch_size: int, micro_batch_size: int, steps: int) -> Figures:
    """Over the later half of the steps, which leaves out compiling."""
    typed = [f"recipe=imagenet_vit_{recipe}", f"data.root={root}", f"device={DEVICE}", *QUIET]
    typed += [f"train.batch_size={batch_size}", f"train.micro_batch_size={micro_batch_size}"]
    typed += [f"train.steps={steps}", f"log.every={max(1, steps // 6)}", "launch.nproc=1"]
    with tempfile.TemporaryDirectory() as folder:
        metrics = simclr.train(*typed, "optim.lr=2e-4", f"run_dir={folder}") / "metrics.jsonl"
        lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    later = [line["images_per_second"] for line in lines if line["step"] > steps // 2]
    return {
        "speed": statistics.harmonic_mean(later),
        "flops": 1e12 * lines[-1]["model_tflops"] / lines[-1]["images_per_second"],
        "bytes": torch.cuda.max_memory_allocated(),
    }


def peer(name: str, root: str, batch_size: int, steps: int) -> Figures:
    speed = plain.images_per_second(name, root, batch_size, steps, DEVICE)
    return {"speed": speed, "bytes": torch.cuda.max_memory_allocated()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    pictures.add_photos_option(parser)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        return print("Skipped: torch sees no GPU.")
    # The goal is stated for 16 cores, and the plain loop's workers would hold too much with more.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:16])
    gpu = torch.cuda.get_device_properties(0)
    peak = peak_flops(gpu.name)
    # What eager ViT-B/16 fits in one pass: an image takes it about 0.17 GB.
    batch = next((n for n in (256, 128, 64, 32) if n * 0.25e9 < gpu.total_memory), 16)
    print(f"{gpu.name}; {describe_host()}")
    print(f"{'':<46}{'images/s':>9}{'MFU':>6}{'peak GB':>9}")

    def show(label: str, figures: Figures) -> None:
        speed = figures["speed"]
        used = f"{speed * figures['flops'] / peak:.0%}" if peak else "-"
        print(f"{label:<46}{speed:>9,.0f}{used:>6}{figures['bytes'] / 1e9:>9.1f}", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        photos = pictures.find_photos(options.photos, Path(scratch))
        count = max(STEPS * batch, LARGE_BATCH)
        roots = {"JPEGs": pictures.linked(photos, Path(scratch, "jpegs"), count)}
        for recipe, name in MODELS.items():
            for source, root in (roots | {"synthetic": "synthetic"}).items():
                label = f"{recipe}, batch {batch}, {source}"
                own = call("benchmarks.cuda:ours", recipe, root, batch, batch, STEPS).result
                theirs = own | call("benchmarks.cuda:peer", name, root, batch, STEPS).result
                show(f"{label}: plain loop", theirs)
                show(f"{label}: ours, {own['speed'] / theirs['speed']:.1f} times", own)
        large = call("benchmarks.cuda:ours", "b16", roots["JPEGs"], LARGE_BATCH, batch, LARGE_STEPS)
        show(f"b16, batch {LARGE_BATCH}, JPEGs: ours", large.result)


if __name__ == "__main__":
    main()
