"""lightly's side of each benchmark, put together as its SimCLR examples do."""

import itertools
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import tifffile
import timm
import torch
from lightly.data import LightlyDataset
from lightly.loss import NTXentLoss
from lightly.models.modules.heads import ProjectionHead
from lightly.transforms import SimCLRTransform
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import RandomResizedCrop

from benchmarks.measure import Figures, cpu_seconds, loss_cost

# lightly gets the better of two ViTs: the usual one for 32 px, and that of our small recipes.
VITS: dict[str, dict[str, Any]] = {
    "patch8": {"img_size": 32, "patch_size": 8, "embed_dim": 128, "depth": 4, "num_heads": 4},
    "patch4": {"img_size": 32, "patch_size": 4, "embed_dim": 128, "depth": 3, "num_heads": 4},
}
# What our recipes do for images with no up or down: all eight orientations, and mild colour.
FROM_ABOVE: dict[str, Any] = {
    "vf_prob": 0.5,
    "rr_prob": 0.5,
    "cj_strength": 0.25,
    "random_gray_scale": 0,
}


class Recipe(NamedTuple):
    """With a batch of 256 and a rate of 1e-3, these are the settings of `ours.SAME_MATHS`."""

    vit: str = "patch8"
    batch_size: int = 128
    lr: float = 5e-4
    temperature: float = 0.2
    optimizer: str = "adamw"


def _batches(folder: str, transform: Any, batch_size: int) -> Iterator[Any]:
    """With no workers: handing batches over from one would only add CPU time."""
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


class _Tiles(Dataset[list[torch.Tensor]]):
    """lightly reads no such file, so this is what its users write."""

    def __init__(self, folder: str) -> None:
        self._paths = sorted(Path(folder).iterdir())
        self._crop = RandomResizedCrop(112)

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> list[torch.Tensor]:
        tile = torch.from_numpy(tifffile.imread(self._paths[index]).astype("float32"))
        scaled = (tile / 10_000).clamp(0, 1).permute(2, 0, 1)
        return [self._crop(scaled), self._crop(scaled)]


def load_bands(folder: str, batch_size: int) -> Figures:
    tiles = _Tiles(folder)
    began = cpu_seconds()
    for _ in DataLoader(tiles, batch_size, shuffle=True, drop_last=True, num_workers=1):
        pass
    return {"seconds": (cpu_seconds() - began) / len(tiles)}


def loss(batch_size: int) -> Figures:
    return loss_cost(NTXentLoss(temperature=0.1), batch_size)


class _Trainer:
    """SimCLR with lightly's transform and loss, on one thread."""

    def __init__(
        self, model: nn.Module, optimizer: Any, temperature: float, in_bf16: bool = False
    ) -> None:
        self._model = model
        self._in_bf16 = in_bf16
        self._optimizer = optimizer
        self._criterion = NTXentLoss(temperature=temperature)

    def step(self, view_a: torch.Tensor, view_b: torch.Tensor) -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=self._in_bf16):
            outputs = self._model(view_a), self._model(view_b)
        self._criterion(*(each.float() for each in outputs)).backward()
        nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def until(self, seconds: float, batches: Iterator[Any]) -> int:
        """Train until this process has had `seconds` of CPU time. Returns the steps."""
        peaks = [group["lr"] for group in self._optimizer.param_groups]
        began = cpu_seconds()
        steps = 0
        for views, _, _ in batches:
            # The warm-up and the cosine follow the CPU's clock, so that both end with the budget.
            done = (cpu_seconds() - began) / (seconds - began)
            if done >= 1:
                break
            cosine = (1 + math.cos(math.pi * (done - 0.1) / 0.9)) / 2
            for group, peak in zip(self._optimizer.param_groups, peaks, strict=True):
                group["lr"] = peak * (done / 0.1 if done < 0.1 else cosine)
            self.step(*views)
            steps += 1
        return steps


def _from_scratch(
    root: str, recipe: Recipe, upright: bool = True
) -> tuple[nn.Module, _Trainer, Iterator[Any]]:
    backbone = timm.create_model("vit_tiny_patch16_224", num_classes=0, **VITS[recipe.vit])
    hidden = [(width, 512, nn.BatchNorm1d(512), nn.ReLU()) for width in (128, 512)]
    model = nn.Sequential(backbone, ProjectionHead([*hidden, (512, 128, None, None)]))
    optimizer = torch.optim.AdamW(model.parameters(), recipe.lr, weight_decay=0.05)
    if recipe.optimizer == "muon":
        optimizer = _muon(model, recipe.lr)
    colours = {"cj_strength": 0.5} if upright else FROM_ABOVE
    transform = SimCLRTransform(input_size=32, min_scale=0.3, gaussian_blur=0.0, **colours)
    batches = _batches(f"{root}/train", transform, recipe.batch_size)
    return backbone, _Trainer(model, optimizer, recipe.temperature), batches


def _muon(model: Any, lr: float) -> Any:
    """Ours, since torch's and timm's work in bf16, which would slow lightly down on most CPUs."""
    from simclr.distributed.backends.cpu import CpuBackend
    from simclr.distributed.host import HostChannel
    from simclr.distributed.launch.placement import Placement
    from simclr.training.muon import Muon

    model[0].patch_embed.requires_grad_(False)  # Our recipes with Muon freeze it too.
    trained = [each for each in model.parameters() if each.requires_grad]
    return Muon(trained, lr, False, CpuBackend(Placement(), HostChannel()), weight_decay=0.05)


def train(root: str, batch_size: int, lr: float, steps: int) -> float:
    """The CPU seconds of a step."""
    _, trainer, batches = _from_scratch(root, Recipe(batch_size=batch_size, lr=lr))
    clock = []
    for views, _, _ in itertools.islice(batches, steps):
        trainer.step(*views)
        clock.append(cpu_seconds())
    return (clock[-1] - clock[0]) / (steps - 1)


def pretrain(
    root: str, upright: bool, recipe: list[Any], seconds: float, seed: int, out: str
) -> int:
    """Train from scratch until this process has had `seconds`. Returns the steps."""
    torch.manual_seed(seed)
    settings = Recipe(*recipe)
    backbone, trainer, batches = _from_scratch(root, settings, upright)
    steps = trainer.until(seconds, batches)
    _export(backbone, VITS[settings.vit], Path(out))
    return steps


def continue_pretraining(
    start: str, root: str, seconds: float, size: int, lr: float, out: str
) -> int:
    """Train all of `start` until this process has had `seconds`. Returns the steps.

    It gets the augmentations, batch, projector and temperature of recipe=adapt, which suit these
    images far better than its defaults, and bf16 where that is faster.
    """
    from simclr.distributed.backends.cpu import multiplies_bf16, tune_for_cpu
    from simclr.model.pretrained import download_from_hub
    from simclr.model.timm_folder import write_timm_folder
    from simclr.runs.weights import Weights

    weights = Weights(start, *download_from_hub(start)).at_size(size)
    backbone = weights.backbone()
    tune_for_cpu(backbone, "bf16" if multiplies_bf16() else "fp32")
    torch.manual_seed(0)
    hidden = (384, 1024, nn.BatchNorm1d(1024), nn.ReLU())
    head = ProjectionHead([hidden, (1024, 256, None, None)])
    model = nn.Sequential(backbone, head)
    transform = SimCLRTransform(input_size=size, min_scale=0.4, gaussian_blur=0, **FROM_ABOVE)
    groups = [{"params": backbone.parameters(), "lr": lr}, {"params": head.parameters()}]
    optimizer = torch.optim.AdamW(groups, 1e-3, weight_decay=0.05)
    trainer = _Trainer(model, optimizer, 0.2, in_bf16=multiplies_bf16())
    steps = trainer.until(seconds, _batches(f"{root}/train", transform, 48))
    write_timm_folder(backbone.state_dict(), weights.spec, Path(out))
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


def _export(backbone: nn.Module, vit: dict[str, Any], folder: Path) -> None:
    """As a timm folder, so that `simclr eval` scores both sides."""
    from simclr.config.schema import IMAGENET_MEAN, IMAGENET_STD
    from simclr.data.preprocessing import Preprocessing
    from simclr.model.spec import ModelSpec
    from simclr.model.timm_folder import write_timm_folder

    preprocessing = Preprocessing(32, 1.0, list(IMAGENET_MEAN), list(IMAGENET_STD))
    spec = ModelSpec("vit_tiny_patch16_224", vit, preprocessing)
    write_timm_folder(backbone.state_dict(), spec, folder)
