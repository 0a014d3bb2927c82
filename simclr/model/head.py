"""A linear classifier on the features that weights deliver, and what it is familiar with."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from simclr.model.backbone import classifier_of
from simclr.model.readout import Readout

# It holds a "weight" and a "bias". If it knows its collection, it also holds that one's "mean", and
# a "whitening" after which the features of unfamiliar images are longer than 1.
Head = dict[str, Tensor]


def logits(head: Head, features: Tensor) -> Tensor:
    return functional.linear(features.to(head["weight"]), head["weight"], head["bias"])


def strangeness(head: Head, features: Tensor) -> Tensor:
    """Above 1, an image is unlike the collection."""
    return ((features.to(head["mean"]) - head["mean"]) @ head["whitening"]).square().sum(1).sqrt()


def after_readout(head: Head, readout: Readout) -> Readout:
    """Both are linear, so together they are one readout, whose features are the logits."""
    weight = head["weight"] @ readout["weight"].to(head["weight"])
    return readout | {"weight": weight, "bias": head["bias"]}


@torch.no_grad()
def as_timms(head: Head, model: Any) -> dict[str, Tensor]:
    """Put it into the model's own head, and return that one's tensors by name."""
    own = classifier_of(model).to(head["weight"].dtype)
    for layer in own.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            layer.weight.copy_(head["weight"].view_as(layer.weight))
            if layer.bias is not None:
                layer.bias.copy_(head["bias"])
    of_head = set(map(id, own.state_dict(keep_vars=True).values()))
    tensors = model.state_dict(keep_vars=True)
    return {name: tensor.detach() for name, tensor in tensors.items() if id(tensor) in of_head}
