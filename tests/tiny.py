"""A run small enough to take milliseconds a step, and ways to look at what it left."""

import dataclasses
import hashlib
import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from PIL import Image

from simclr.commands.train import train
from simclr.config import compose
from simclr.config.compose import compose_request
from simclr.config.schema import DataConfig
from simclr.data.collection import open_splits, split_lines
from simclr.data.manifest import build_manifest
from simclr.distributed.backends.cpu import CpuBackend
from simclr.distributed.collectives import map_tensors
from simclr.distributed.host import HostChannel
from simclr.distributed.launch.placement import Placement

REPOSITORY = Path(__file__).parent.parent
TRAIN = [sys.executable, str(REPOSITORY / "train.py")]

# Every key that shapes the run is pinned, so that retuning a recipe changes no test.
# 50 images in batches of 12 make an epoch of 4 steps; warm-up takes 5 of the 20.
SETTINGS = """
    recipe=demo data.builtin=sample device=cpu seed=3 data.workers=0
    model.name=vit_tiny_patch16_224 model.image_size=16 model.patch_size=8 model.depth=2
    model.width=16 model.heads=2 model.freeze_patch_embedding=false
    model.patch_drop=0 model.structured_start=false views.large=2
    projector.hidden_layers=2 projector.hidden_dim=24 projector.output_dim=8 loss.temperature=0.2
    augment.min_crop_area=0.2 augment.saturation=0.4 augment.hue=0.1 augment.grey_p=0.2
    augment.blur_p=0.5 optim.name=adamw optim.lr=0.003 optim.weight_decay=0.1 optim.warmup=0.25
    optim.clip_grad_norm=1 train.batch_size=12 train.steps=20 train.precision=fp64
    log.every=1 eval.every=0 checkpoint.every=0 log.report=false
""".split()  # noqa: SIM905
# What the recipes add for speed. A view of 9 patches keeps 5, then 7, then all.
FAST = ["optim.name=muon", "model.patch_drop=0.5", "model.image_size=24"]
STRUCTURED = "model.structured_start=true"
# Multi-crop: three views of 9 patches, and two of 4.
MULTI_CROP = ["model.image_size=24", "views.large=3", "views.small=2", "views.small_size=16"]
# Five bands of 16 bits, with every augmentation that they can have.
BANDS = [f"data.root={REPOSITORY}/tests/fixtures/format-1-bands/tiles.npy", "augment.upright=false"]
# What recipe=adapt adds. It goes with model.init: of two blocks, the first is frozen.
ADAPT = [
    "model.trained_blocks=1",
    "projector.sees_patches=true",
    "projector.warmup=0.2",
    "projector.lr_scale=3",
    "loss.backbone_share=0.25",
    "augment.upright=false",
]


def remember_compositions(compose):
    """Hydra takes as long as a tiny run does, and many tests and ranks ask it the same."""

    def remembered(*arguments):
        key = hashlib.sha256(json.dumps(arguments).encode()).hexdigest()
        path = Path(os.environ["COMPOSED_SETTINGS"], key)
        if not path.exists():
            draft = path.with_suffix(f".{uuid.uuid4().hex}")
            draft.write_text(json.dumps(compose(*arguments)))
            draft.replace(path)
        return json.loads(path.read_text())

    return remembered


if "COMPOSED_SETTINGS" in os.environ:
    compose._compose = remember_compositions(compose._compose)


def make_pictures(root, per_class=25):
    """Smooth colour pictures of several sizes, in two classes that a colour cast tells apart."""
    generator = np.random.default_rng(0)
    for split, count in (("train", per_class), ("val", 6)):
        for channel, name in enumerate(("red", "green")):
            (root / split / name).mkdir(parents=True)
            for number in range(count):
                coarse = generator.integers(0, 200, (4, 4, 3), dtype=np.uint8)
                coarse[..., channel] += 25
                size = tuple(generator.integers(20, 40, 2).tolist())
                picture = Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)
                picture.save(root / split / name / f"{number:02}.png")
    return root


def overrides(pictures, run_dir, *more):
    return [*SETTINGS, f"data.root={pictures}", f"run_dir={run_dir}", *more]


def sources(root, val_root=None, **more):
    config = DataConfig(root and str(root), val_root, **more)
    return open_splits(build_manifest(config), config)


def described(root, **more):
    """The start-up lines about these images."""
    config = DataConfig(str(root), **more)
    return "\n".join(split_lines(open_splits(build_manifest(config), config)))


def names_and_labels(source):
    labels = [-1] * len(source) if source.labels is None else source.labels
    return [(source.name(i), source.classes[n] if n >= 0 else None) for i, n in enumerate(labels)]


def single_process():
    return CpuBackend(Placement(), HostChannel())


def train_on(backend, *typed):
    """The whole trainer, on ranks that are running already."""
    return Path(train(backend, dataclasses.asdict(compose_request(typed))))


def command(arguments, cwd, timeout=180, **env):
    return subprocess.run(
        [str(argument) for argument in arguments],
        cwd=cwd,
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def metrics(folder):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    lines = (Path(folder) / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=refuse) for line in lines]


def series(folder, name="loss"):
    """{step: value}, checking that no step comes twice."""
    pairs = [(line["step"], line[name]) for line in metrics(folder) if name in line]
    assert [step for step, _ in pairs] == sorted(dict(pairs))
    return dict(pairs)


def saved_steps(folder):
    return [int(path.name[5:13]) for path in sorted(Path(folder).glob("checkpoints/step-*.pt"))]


def last_checkpoint(folder):
    return torch.load(max(Path(folder).glob("checkpoints/step-*.pt")), weights_only=True)


def readout_of(folder, model="backbone"):
    return safetensors.torch.load_file(Path(folder, model, "readout.safetensors"))


def assert_same_losses(folder, expected):
    """And the same readout, up to the rounding of its float32."""
    ours, theirs = series(folder), series(expected)
    assert list(ours) == list(theirs) and len(ours) >= 20
    np.testing.assert_allclose(list(ours.values()), list(theirs.values()), rtol=0, atol=1e-9)
    if Path(expected, "backbone/readout.safetensors").exists():
        torch.testing.assert_close(readout_of(folder), readout_of(expected))


def assert_bit_identical(folder, expected):
    def learned(run_folder):
        checkpoint = last_checkpoint(run_folder)
        state = {key: checkpoint[key] for key in ("step", "model", "optimizer", "scaler")}
        state["readout"] = (checkpoint.get("result") or {}).get("readout")
        return map_tensors(lambda tensor: tensor.numpy().tobytes(), state)

    assert series(folder) == series(expected)
    assert series(folder, "knn_top1") == series(expected, "knn_top1")
    assert learned(folder) == learned(expected)
