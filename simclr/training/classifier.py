"""The step of supervised training, for the same loop: fine-tuning, or a linear head alone."""

import math
from typing import Any

import timm.optim
import torch
from torch import Tensor, nn
from torch.nn import functional

from simclr.config import EvaluateConfig
from simclr.data.loader import Examples
from simclr.data.views import Preprocessing
from simclr.distributed.backend import Backend
from simclr.model.encoder import Encoder
from simclr.training.step import BaseLearner


class Classifier(BaseLearner[Examples]):
    def __init__(
        self,
        model: Any,
        preprocessing: Preprocessing,
        config: EvaluateConfig,
        micro_batch_size: int,
        backend: Backend,
    ) -> None:
        self._layer_decay = config.layer_decay if config.protocol == "finetune" else None
        model.train(config.protocol == "finetune")  # a frozen backbone keeps its statistics too
        super().__init__(model, config, micro_batch_size, backend)
        self.chance_loss = math.log(model.num_classes)
        self.replica = backend.replicate(Encoder(model))
        self.augment = self.augmentation(preprocessing.mean, preprocessing.std)
        self.classify = self.compiled(self.replica)
        backend.flush()

    def parameter_groups(self, network: nn.Module) -> list[dict[str, Any]] | None:
        if self._layer_decay is None:
            return None
        undecayed: set[str] = getattr(network, "no_weight_decay", set)()
        groups: list[dict[str, Any]] = timm.optim.param_groups_layer_decay(
            network, self.config.optim.weight_decay, undecayed, layer_decay=self._layer_decay
        )
        return groups

    def backpropagate(self, batch: Examples, step: int) -> dict[str, Tensor]:
        columns = (column.split(self.micro_batch_size) for column in batch)
        pieces = self.backend.separate([Examples(*piece) for piece in zip(*columns, strict=True)])
        total = torch.zeros(2, dtype=self.dtype, device=self.backend.device)
        for number, piece in enumerate(pieces):
            self.backend.flush()
            self.seed_dropout(step, number)
            with self.backend.accumulate(self.replica, last=number == len(pieces) - 1):
                images = self.augment(piece.crops, piece.distortions)
                with self.backend.autocast(self.precision):
                    logits = self.classify(images)
                loss = functional.cross_entropy(
                    logits.to(self.dtype), piece.labels, reduction="sum"
                )
                self.updater.scaler.scale(loss / len(batch.labels)).backward()
            correct = (logits.argmax(1) == piece.labels).sum()
            total = total + torch.stack([loss.detach(), correct.to(loss)])
        self.backend.finish_gradients(self.updater.parameters)
        loss, accuracy = total / len(batch.labels)
        return {"loss": loss, "accuracy": accuracy}
