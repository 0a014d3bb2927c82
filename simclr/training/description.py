"""The lines that a job prints before its first step."""

import platform

import timm
import torch

from simclr.data.sources import Source
from simclr.training.layout import Layout
from simclr.training.step import Learner


def describe(
    folder: str, learner: Learner, layout: Layout, sources: dict[str, Source], steps: range
) -> list[str]:
    config, backend = learner.config, learner.backend
    batch = config.train.batch_size
    found = ", ".join(_describe_split(split, source) for split, source in sources.items())
    rows = {
        "run folder": folder,
        "versions": f"Python {platform.python_version()}, torch {torch.__version__}, "
        f"timm {timm.__version__}",
        "device": f"{backend.describe()}, {learner.precision}",
        "ranks": f"{backend.world_size}, each with {backend.memory() / 2**30:.1f} GiB of memory, "
        f"{layout.threads} threads and {layout.workers} loader workers",
        "images": f"{found} in {config.data.root or 'the bundled sample'}",
        "model": f"{config.model.name} at {config.model.image_size} px, recipe {config.recipe}",
        "batch": f"{batch} images, {batch // backend.world_size} a rank, "
        f"micro-batch {layout.micro_batch_size}",
        "schedule": f"{steps.stop:,} steps"
        + (f", resuming at step {steps.start:,}" if steps.start else ""),
    }
    return [f"{name:<11}{text}" for name, text in rows.items()]


def _describe_split(split: str, source: Source) -> str:
    labels = f"{len(source.classes):,} classes" if source.classes else "no labels"
    return f"{len(source):,} {split} ({labels})"
