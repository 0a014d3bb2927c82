"""Our side of each benchmark on the CPU."""

import dataclasses
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

import simclr
from benchmarks.measure import Figures, cpu_seconds, loss_cost, peak_bytes
from simclr.config.compose import compose_request
from simclr.config.schema import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    AugmentConfig,
    Config,
    DataConfig,
    KnnConfig,
)
from simclr.config.settings import unflatten
from simclr.data.augment import augment_sparingly
from simclr.data.collection import open_splits
from simclr.data.images.picture import Bands
from simclr.data.loader import Loader, ViewReader
from simclr.data.manifest import build_manifest
from simclr.data.order import Order
from simclr.data.preprocessing import Preprocessing
from simclr.data.sources import parquet
from simclr.data.views import ViewSpec
from simclr.distributed.backends.base import Backend
from simclr.distributed.backends.cpu import CpuBackend, multiplies_bf16
from simclr.distributed.host import HostChannel
from simclr.distributed.launch.placement import Placement
from simclr.evaluation.features import Extractor
from simclr.evaluation.predictions import Features, all_encoded
from simclr.evaluation.splits import Fold, Folds
from simclr.model.backbone import Network
from simclr.runs.weights import share_weights
from simclr.training.build import pretraining_task
from simclr.training.step import Learner

# What `peer.train` computes.
SAME_MATHS = """
    recipe=cifar10_cpu optim.name=adamw optim.lr=1e-3 optim.weight_decay=0.05
    model.patch_size=8 model.depth=4 model.width=128 model.heads=4 model.structured_start=false
    model.freeze_patch_embedding=false model.patch_drop=0 views.large=2
    projector.hidden_layers=2 projector.hidden_dim=512 projector.output_dim=128
    augment.min_crop_area=0.3 augment.brightness=0.4 augment.contrast=0.4 augment.saturation=0.4
    augment.hue=0.1 augment.grey_p=0.2 loss.temperature=0.2
""".split()  # noqa: SIM905
QUIET = ["eval.every=0", "log.report=false", "resume=never"]


def load(folder: str, batch_size: int, epochs: int, distort: bool = False) -> Figures:
    """Through one worker, at 224 px, with the worker's start."""
    return _load(_reader(DataConfig(folder), AugmentConfig(), batch_size, 224), epochs, distort)


def load_past_the_cache(table: str, batch_size: int) -> Figures:
    with patch.object(parquet, "CACHE_BYTES", 1):
        return load(table, batch_size, 1)


def load_bands(folder: str, batch_size: int) -> Figures:
    """To two views of 112 px."""
    reader = _reader(DataConfig(folder), AugmentConfig(), batch_size, 112)
    bands = Bands(list(range(1, 14)), [0, 10_000])
    reader.views = ViewSpec(2, Preprocessing(112, 1, [0] * 13, [1] * 13, bands=bands))
    return _load(reader, epochs=2, distort=False)


def _load(reader: ViewReader, epochs: int, distort: bool) -> Figures:
    config = reader.config
    backend, began = single_process(), cpu_seconds()
    backend.tune(torch.nn.Identity())  # the allocator, as in a run
    steps = range(epochs * reader.order.steps_per_epoch)
    for views, _ in Loader(reader, 1, backend).batches(steps):
        if distort:
            augment_sparingly(*views[:2], config=config, mean=IMAGENET_MEAN, std=IMAGENET_STD)
    return {"seconds": (cpu_seconds() - began) / (epochs * len(reader.images))}


def train(root: str, batch_size: int, steps: int, precision: str) -> float:
    """The CPU seconds of a step of the whole trainer, with all that lies between two steps."""
    clock, step = [], Learner.step

    def timed(*arguments: Any) -> Any:
        figures = step(*arguments)
        clock.append(cpu_seconds())
        return figures

    typed = [f"data.root={root}", f"train.batch_size={batch_size}", f"train.steps={steps}"]
    typed.append(f"train.precision={precision}")
    with tempfile.TemporaryDirectory() as folder, patch.object(Learner, "step", timed):
        simclr.train(
            *SAME_MATHS, *QUIET, *typed, "device=cpu", "data.workers=0", f"run_dir={folder}"
        )
    return (clock[-1] - clock[0]) / (steps - 1)


def loss(batch_size: int) -> Figures:
    return loss_cost(simclr.nt_xent, batch_size)


def step_memory(batch_size: int) -> Figures:
    """The peak of the whole process, and how much of that was there before the model."""
    typed = ["recipe=imagenet_vit_s16", "model.image_size=96", "data.root=synthetic"]
    config, imports = unflatten(compose_request(typed).settings, Config), peak_bytes()
    task = pretraining_task(Network(config.model, config.projector, 0), config)
    learner = Learner(task, config, {None: 32}, 2, single_process())
    for step, images in enumerate((2, batch_size)):  # the first gives the optimizer its state
        loader = Loader(_reader(config.data, config.augment, images, 96), 0, learner.backend)
        learner.step(next(loader.batches(range(1)))[0], step, 1e-3)
    return {"bytes": peak_bytes(), "imports": imports}


def score(location: str, root: str, size: int, references: int, few: int) -> Figures:
    """What `simclr compare` computes, by kNN and with few labels, from one pass over the images."""
    backend = single_process()
    weights = share_weights("weights", location, None, backend.host).at_size(size)
    data = DataConfig(root)
    folds = Folds.of(open_splits(build_manifest(data), data), 0, most_references=references)
    model = weights.backbone()
    backend.tune(model)
    every = all_encoded(folds, Extractor(model, weights.spec.preprocessing, "fp32", 32, 0, backend))
    ((labelled, queries),) = folds.folds
    probes = []
    shuffled = labelled[np.random.default_rng(0).permutation(len(labelled))]
    for some in np.split(shuffled[: 3 * few], 3):  # One draw of so few labels would be noisy.
        draw = dataclasses.replace(folds, folds=[Fold(some, queries)])
        probes.append(Features.held(draw, every, backend).by_linear_probe().score("top1"))
    knn = Features.held(folds, every, backend).by_knn(KnnConfig()).score("top1")
    return {"knn": knn, "few_labels": statistics.mean(probes)}


def score_by_draws(location: str, root: str, draws: str) -> Figures:
    """Balanced accuracy on val/, as a mean over a JSON file's lists of labelled images."""
    backend = single_process()
    weights = share_weights("weights", location, None, backend.host)
    data = DataConfig(root)
    folds = Folds.of(open_splits(build_manifest(data), data), 0)
    ((references, queries),) = folds.folds
    number_of = {folds.images.name(number): number for number in references}
    lists = json.loads(Path(draws).read_text())
    drawn = [np.array([number_of[name] for name in names]) for names in lists]
    needed = dataclasses.replace(folds, folds=[Fold(np.unique(np.concatenate(drawn)), queries)])
    model = weights.embedder()
    precision = backend.default_precision = "bf16" if multiplies_bf16() else "fp32"
    backend.tune(model)
    extractor = Extractor(model, weights.spec.preprocessing, precision, 16, 0, backend)
    every = all_encoded(needed, extractor)
    by_draw = [
        Features.held(dataclasses.replace(folds, folds=[Fold(some, queries)]), every, backend)
        for some in drawn
    ]
    return {
        "linear": statistics.mean(each.by_linear_probe().score() for each in by_draw),
        "knn": statistics.mean(each.by_knn(KnnConfig()).score() for each in by_draw),
    }


def single_process() -> Backend:
    return CpuBackend(Placement(), HostChannel())


def _reader(data: DataConfig, augment: AugmentConfig, batch_size: int, size: int) -> ViewReader:
    source = open_splits(build_manifest(data), data)["train"]
    views = ViewSpec(2, Preprocessing(size, 1, list(IMAGENET_MEAN), list(IMAGENET_STD)))
    return ViewReader(source, Order(0, len(source), batch_size), augment, views, torch.float32)
