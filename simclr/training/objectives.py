"""What a step minimises: from the backbone's features and the batch, to a loss and metrics."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.nn import functional

from simclr.config.schema import LossConfig
from simclr.data.loader import Batch
from simclr.distributed.backends.base import Backend
from simclr.loss import global_nt_xent


class Objective(ABC):
    chance_loss: float  # The loss of features that tell nothing about their images.
    needs_labels = False
    # Whether an image's loss depends on the other images. If so, the step uses gradient caching.
    couples_images = False
    # Layers between the features and the loss, which see the whole batch if it couples images.
    head: nn.Module = nn.Identity()

    @abstractmethod
    def metrics(
        self, features: Tensor, outputs: Tensor, batch: Batch, backend: Backend
    ) -> dict[str, Tensor]:
        """Return "loss" and any other metrics, as means. `outputs` are the head's, a row a view."""


class NtXent(Objective):
    """SimCLR: each view must pick out its partners among all views of the global batch."""

    couples_images = True

    def __init__(
        self, projector: nn.Module, config: LossConfig, batch_size: int, views: int
    ) -> None:
        self.head = projector
        self.config = config
        self.views = views
        self.chance_loss = math.log(1 + views * (batch_size - 1))

    def metrics(
        self, features: Tensor, outputs: Tensor, batch: Batch, backend: Backend
    ) -> dict[str, Tensor]:
        temperature = self.config.temperature
        metrics = global_nt_xent(outputs, temperature, backend, self.views)._asdict()
        if share := self.config.backbone_share:
            # The projector's BatchNorm hides from the loss how pretrained features drift into a
            # narrow cone. Comparing them directly keeps them spread out, as kNN needs.
            direct = global_nt_xent(features, temperature, backend, self.views).loss
            metrics["loss"] = (1 - share) * metrics["loss"] + share * direct
        return metrics


class Classification(Objective):
    """Cross-entropy, as a mean over a model's heads, whose logits stand side by side."""

    needs_labels = True

    def __init__(self, classes: int) -> None:
        self.classes = classes
        self.chance_loss = math.log(classes)

    def metrics(
        self, features: Tensor, outputs: Tensor, batch: Batch, backend: Backend
    ) -> dict[str, Tensor]:
        assert batch.labels is not None
        logits = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        heads = logits.split(self.classes, dim=1)
        loss = torch.stack([functional.cross_entropy(each, batch.labels) for each in heads]).mean()
        is_correct = heads[0].argmax(1) == batch.labels
        return {"loss": loss, "accuracy": is_correct.to(loss.dtype).mean()}
