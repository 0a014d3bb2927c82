"""lightly's side of each benchmark, put together as its SimCLR examples do."""

import itertools
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import timm
import torch
from lightly.data import LightlyDataset
from lightly.loss import NTXentLoss
from lightly.models.modules.heads import ProjectionHead
from lightly.transforms import SimCLRTransform
from lightly.utils.scheduler import CosineWarmupScheduler
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.measure import Figures, cpu_seconds, loss_cost

VIT: dict[str, Any] = {
    "img_size": 32,
    "patch_size": 8,
    "embed_dim": 128,
    "depth": 4,
    "num_heads": 4,
}


def _batches(folder: str, transform: Any, batch_size: int) -> Iterator[Any]:
    dataset = LightlyDataset(folder, transform=transform)
    loader = DataLoader(dataset, batch_size, shuffle=True, drop_last=True)
    while True:
        yield from loader


def load(folder: str, batch_size: int) -> Figures:
    """An epoch through one worker, at 224 px."""
    dataset = LightlyDataset(folder, transform=SimCLRTransform(input_size=224, cj_strength=0.5))
    began = cpu_seconds()
    for _ in DataLoader(dataset, batch_size, shuffle=True, drop_last=True, num_workers=1):
        pass
    return {"seconds": (cpu_seconds() - began) / len(dataset)}


def loss(batch_size: int) -> Figures:
    return loss_cost(NTXentLoss(temperature=0.1), batch_size)


def train(
    root: str, batch_size: int, lr: float, steps: int, seed: int = 0, out: str | None = None
) -> float:
    """CIFAR-10 with the settings of `ours.SAME_MATHS`. Returns the CPU seconds of a step."""
    torch.manual_seed(seed)
    backbone = timm.create_model("vit_tiny_patch16_224", num_classes=0, **VIT)
    hidden = [(width, 512, nn.BatchNorm1d(512), nn.ReLU()) for width in (128, 512)]
    model = nn.Sequential(backbone, ProjectionHead([*hidden, (512, 128, None, None)]))
    transform = SimCLRTransform(input_size=32, cj_strength=0.5, min_scale=0.3, gaussian_blur=0.0)
    criterion = NTXentLoss(temperature=0.2)
    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=0.05)
    scheduler = CosineWarmupScheduler(optimizer, max(1, steps // 10), steps)

    # No workers: handing batches over from one would only add CPU time.
    batches = itertools.islice(_batches(f"{root}/train", transform, batch_size), steps)
    clock = []
    for (view_a, view_b), _, _ in batches:
        criterion(model(view_a), model(view_b)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        clock.append(cpu_seconds())
    if out:
        _export(backbone, Path(out))
    return (clock[-1] - clock[0]) / (steps - 1)


def continue_pretraining(
    start: str, root: str, seconds: float, lr: float, seed: int, out: str
) -> int:
    """Train all of `start` at 56 px until this process has had `seconds`. Returns the steps.

    It gets the augmentations, batch, projector and temperature of recipe=adapt, which suit these
    images far better than its defaults.
    """
    from simclr.model.pretrained import download_from_hub
    from simclr.model.timm_folder import whole_folder, write_timm_files
    from simclr.runs.weights import Weights

    weights = Weights(start, *download_from_hub(start)).at_size(56)
    backbone = weights.backbone()
    torch.manual_seed(seed)
    hidden = (384, 1024, nn.BatchNorm1d(1024), nn.ReLU())
    head = ProjectionHead([hidden, (1024, 256, None, None)])
    model = nn.Sequential(backbone, head)
    mild: dict[str, Any] = {
        "cj_strength": 0.25,
        "min_scale": 0.4,
        "gaussian_blur": 0,
        "random_gray_scale": 0,
    }
    transform = SimCLRTransform(input_size=56, vf_prob=0.5, rr_prob=0.5, **mild)
    criterion = NTXentLoss(temperature=0.2)
    groups = [{"params": backbone.parameters()}, {"params": head.parameters()}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.05)
    began = cpu_seconds()
    steps = 0
    for (view_a, view_b), _, _ in _batches(f"{root}/train", transform, 48):
        # The warm-up and the cosine follow the CPU's clock, so that both end with the budget.
        done = (cpu_seconds() - began) / (seconds - began)
        if done >= 1:
            break
        share = min(done / 0.1, (1 + math.cos(math.pi * (done - 0.1) / 0.9)) / 2)
        for group, peak in zip(optimizer.param_groups, (lr, 1e-3), strict=True):
            group["lr"] = share * peak
        criterion(model(view_a), model(view_b)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        steps += 1
    with whole_folder(Path(out)) as partial:
        write_timm_files(backbone.state_dict(), weights.spec, partial)
    return steps


def train_on_gpu(folder: str, batch_size: int, steps: int) -> Figures:
    """ViT-S/16 with the published projector, in half precision. Times the later steps."""
    backbone = timm.create_model("vit_small_patch16_224", num_classes=0)
    hidden = [(width, 4096, nn.BatchNorm1d(4096), nn.ReLU()) for width in (384, 4096)]
    model = nn.Sequential(backbone, ProjectionHead([*hidden, (4096, 256, None, None)])).cuda()
    criterion = NTXentLoss(temperature=0.1)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-4, weight_decay=0.1)
    is_old = torch.cuda.get_device_capability()[0] < 8
    scaler = torch.amp.GradScaler(enabled=is_old)
    dataset = LightlyDataset(folder, transform=SimCLRTransform(input_size=224, cj_strength=0.5))
    # Workers make whole batches, in waves: each half of 60 steps should hold whole ones.
    workers = max(n for n in (1, 2, 3, 5, 6, 10, 15) if n < max(2, len(os.sched_getaffinity(0))))
    loader = DataLoader(dataset, batch_size, shuffle=True, num_workers=workers, pin_memory=True)
    clock = []
    for step, (views, _, _) in enumerate(itertools.islice(loader, steps), 1):
        with torch.autocast("cuda", torch.float16 if is_old else torch.bfloat16):
            loss = criterion(*(model(view.cuda(non_blocking=True)) for view in views))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if step % (steps // 2) == 0:
            torch.cuda.synchronize()
            clock.append(time.perf_counter())
    speed = batch_size * (steps // 2) / (clock[1] - clock[0])
    return {"speed": speed, "bytes": torch.cuda.max_memory_allocated()}


def _export(backbone: nn.Module, folder: Path) -> None:
    """As a timm folder, so that `simclr eval` scores both sides."""
    from simclr.config.schema import IMAGENET_MEAN, IMAGENET_STD
    from simclr.data.views import ModelInput
    from simclr.model.spec import ModelSpec
    from simclr.model.timm_folder import whole_folder, write_timm_files

    model_input = ModelInput(32, 1.0, list(IMAGENET_MEAN), list(IMAGENET_STD))
    with whole_folder(folder) as partial:
        spec = ModelSpec("vit_tiny_patch16_224", VIT, model_input)
        write_timm_files(backbone.state_dict(), spec, partial)
