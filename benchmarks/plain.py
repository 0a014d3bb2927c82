"""SimCLR as one would first write it, with eager timm and torchvision: the peer on a GPU."""

import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from simclr.config import IMAGENET_MEAN, IMAGENET_STD

VIEW = transforms.Compose(
    [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
        transforms.RandomGrayscale(0.2),
        transforms.RandomApply([transforms.GaussianBlur(13)], 0.5),
        transforms.ToTensor(),
        transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD),
    ]
)


class Pairs(Dataset[Tensor]):
    def __init__(self, folder: str) -> None:
        self.paths = sorted(Path(folder).iterdir())

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        with Image.open(self.paths[index]) as image:
            colours = image.convert("RGB")
        return torch.stack([VIEW(colours), VIEW(colours)])


def images_per_second(name: str, root: str, batch_size: int, steps: int, device: str) -> float:
    """Over the later half of the steps, when the loader has used up its head start."""
    backbone: Any = timm.create_model(name, num_classes=0)
    backbone.patch_embed.requires_grad_(False)
    layers = [backbone]
    for width in (backbone.num_features, 4096):
        layers += [nn.Linear(width, 4096, bias=False), nn.BatchNorm1d(4096), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Linear(4096, 256)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-4, weight_decay=0.1)
    partners = torch.arange(2 * batch_size, device=device) ^ 1
    is_old = device == "cuda" and torch.cuda.get_device_capability()[0] < 8
    scaler, clock = torch.amp.GradScaler(device, enabled=is_old), []
    for step, pairs in zip(range(1, steps + 1), _batches(root, batch_size, device), strict=False):
        with torch.autocast(device, torch.float16 if is_old else torch.bfloat16):
            embeddings = model(pairs.to(device, non_blocking=True).flatten(0, 1))
        rows = functional.normalize(embeddings.float())
        loss = functional.cross_entropy((rows @ rows.T / 0.1).fill_diagonal_(-torch.inf), partners)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if step % (steps // 2) == 0:
            loss.item()  # waits for the device
            clock.append(time.perf_counter())
    return batch_size * (steps // 2) / (clock[1] - clock[0])


def _batches(root: str, batch_size: int, device: str) -> Iterator[Tensor]:
    if root == "synthetic":
        return itertools.repeat(torch.randn(batch_size, 2, 3, 224, 224, device=device))
    # Workers make whole batches, in waves: each half of the 60 steps should hold whole ones.
    workers = max(n for n in (1, 2, 3, 5, 6, 10, 15) if n < max(2, len(os.sched_getaffinity(0))))
    pairs = Pairs(root)
    return iter(DataLoader(pairs, batch_size, True, num_workers=workers, pin_memory=True))
