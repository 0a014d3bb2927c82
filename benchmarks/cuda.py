"""`make bench-cuda`: the published recipes on one GPU, with ViT-S/16 beside lightly's."""

import argparse
import importlib.util
import json
import os
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import simclr
from benchmarks import pictures
from benchmarks.measure import Figures, call, describe_host
from benchmarks.ours import QUIET
from simclr.distributed.backends.peak_flops import peak_flops
from simclr.training.throughput import Meter

LARGE_BATCH, LARGE_STEPS = 4096, 4


def ours(recipe: str, root: str, batch_size: int, micro_batch_size: int, steps: int) -> Figures:
    """Over the later half of the steps, which leaves out compiling."""
    typed = [f"recipe=imagenet_vit_{recipe}", f"data.root={root}", "device=cuda", *QUIET]
    typed += [f"train.batch_size={batch_size}", f"train.micro_batch_size={micro_batch_size}"]
    typed += [f"train.steps={steps}", f"log.every={max(1, steps // 6)}", "launch.nproc=1"]
    # The timed run is short, and stands for a long one, which compiles on GPUs since Ampere.
    typed += [f"train.compile={torch.cuda.get_device_capability()[0] >= 8}"]
    on_data, wait_for = [], Meter.wait_for

    def timed(*arguments: Any) -> Any:
        began = time.thread_time()
        batch = wait_for(*arguments)
        on_data.append(time.thread_time() - began)
        return batch

    with tempfile.TemporaryDirectory() as folder, patch.object(Meter, "wait_for", timed):
        metrics = simclr.train(*typed, "optim.lr=2e-4", f"run_dir={folder}") / "metrics.jsonl"
        lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    later = [line["images_per_second"] for line in lines if line["step"] > steps // 2]
    return {
        "speed": statistics.harmonic_mean(later),
        "flops": 1e12 * lines[-1]["model_tflops"] / lines[-1]["images_per_second"],
        "bytes": torch.cuda.max_memory_allocated(),
        "data": statistics.mean(on_data[steps // 2 :]) / batch_size,
    }


@dataclass
class Parts:
    """Each side runs in a process of its own."""

    jpegs: str
    batch_size: int
    steps: int
    peak: float | None

    def s16(self) -> None:
        own = self._ours("s16", self.jpegs, self.batch_size, self.steps)
        if importlib.util.find_spec("lightly") is None:
            return print("lightly is not installed, so there is no peer.", flush=True)
        theirs = call(
            "benchmarks.peer:train_on_gpu", self.jpegs, self.batch_size, self.steps
        ).result
        self._show(f"  lightly; ours is {own['speed'] / theirs['speed']:.1f} times as fast", theirs)

    def b16(self) -> None:
        self._ours("b16", self.jpegs, self.batch_size, self.steps)

    def synthetic(self) -> None:
        self._ours("b16", "synthetic", self.batch_size, self.steps)

    def large(self) -> None:
        self._ours("b16", self.jpegs, LARGE_BATCH, LARGE_STEPS)

    def _ours(self, recipe: str, root: str, batch_size: int, steps: int) -> Figures:
        own = call("benchmarks.cuda:ours", recipe, root, batch_size, self.batch_size, steps).result
        self._show(f"{recipe}, batch {batch_size}, {'JPEGs' if root == self.jpegs else root}", own)
        return dict(own)

    def _show(self, label: str, figures: Figures) -> None:
        speed, memory = figures["speed"], figures["bytes"] / 1e9
        is_ours = "flops" in figures
        used = f"{speed * figures['flops'] / self.peak:.0%}" if is_ours and self.peak else "-"
        data = f"{1000 * figures['data']:.4f}" if is_ours else "-"
        print(f"{label:<40}{speed:>9,.0f}{used:>6}{memory:>9.1f}{data:>18}", flush=True)


def main() -> None:
    names = ["s16", "b16", "synthetic", "large"]
    parser = argparse.ArgumentParser("python -m benchmarks.cuda", description=__doc__)
    pictures.add_photos_option(parser)
    parser.add_argument("--only", choices=names)
    parser.add_argument("--steps", type=int, default=60, choices=range(2, 1000, 2), metavar="EVEN")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        return print("Skipped: torch sees no GPU.")
    if "nullgpu" in sys.modules:
        print("This GPU is the tests' stand-in: only the last two columns mean anything.")
    # The goal is stated for 16 cores, and lightly's workers would hold too much with more.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:16])
    gpu = torch.cuda.get_device_properties(0)
    # What ViT-B/16 fits in one pass, with room to spare: an image takes it about 0.13 GB.
    batch_size = next((n for n in (256, 128, 64, 32) if n * 0.25e9 < gpu.total_memory), 16)
    print(f"{gpu.name}; {describe_host()}")
    print(f"{'':<40}{'images/s':>9}{'MFU':>6}{'peak GB':>9}{'data, ms an image':>18}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        photos = pictures.find_photos(options.photos, Path(scratch))
        count = max(options.steps * batch_size, LARGE_BATCH)
        jpegs = pictures.linked(photos, Path(scratch, "jpegs"), count)
        parts = Parts(jpegs, batch_size, options.steps, peak_flops(gpu.name))
        for name in [options.only] if options.only else names:
            getattr(parts, name)()


if __name__ == "__main__":
    main()
