"""A manifest's size, its time to build, and a loader worker's own memory while it reads.

python benchmarks/index_scale.py   # 1.28 million entries, and ten times that

The paths are made up, in ImageNet's shape, so the time is ours and not a disk's.
"""

import functools
import io
import time
from pathlib import Path
from unittest.mock import patch

import torch

from simclr.config.schema import DataConfig
from simclr.data.collection import Collection, open_splits
from simclr.data.manifest import build_manifest
from simclr.data.order import Order
from simclr.data.sources.base import Files
from simclr.data.sources.folder import FolderSource
from simclr.data.workers import read_ahead

STEPS, BATCH = 200, 4096


def private_megabytes() -> float:
    """What this process no longer shares with the one that forked it."""
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Private_Dirty")) / 1e3


def look_up_a_batch(source: Collection, step: int) -> float:
    for index in Order(0, len(source), BATCH).indices(step, range(BATCH)).tolist():
        source.stored(index)
    return private_megabytes()


def measure(entries: int) -> float:
    paths = [
        f"n{n * 1000 // entries:08}/n{n * 1000 // entries:08}_{n * 7919 % 99991}.JPEG"
        for n in range(entries)
    ]
    began = time.process_time()
    files = Files(read=str.encode)
    for path in paths:
        folder, slash, name = path.partition("/")
        files.add(folder + slash, name)
    config = DataConfig(".")
    with patch.object(FolderSource, "scan", return_value=files):
        manifest = build_manifest(config)
    stored = io.BytesIO()
    torch.save(manifest.as_stored(), stored)
    seconds = time.process_time() - began
    files.images.clear()
    del paths

    source = open_splits(manifest, config)["train"]
    used = list(read_ahead(functools.partial(look_up_a_batch, source), range(STEPS), 1, 2))
    print(
        f"{entries:>11,} entries: {stored.tell() / entries:.1f} bytes each, {seconds:.1f} s; "
        f"a worker owns {used[9]:.1f} MB after 10 batches and {used[-1]:.1f} MB after {STEPS}"
    )
    return seconds


if __name__ == "__main__":
    small, large = measure(1_280_000), measure(12_800_000)
    print(f"ten times the entries took {large / small:.1f} times as long")
