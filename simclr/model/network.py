"""The backbone with SimCLR's projector."""

import threading

import torch
from torch import nn

from simclr.config import ModelConfig, ProjectorConfig
from simclr.model.backbone import build_backbone, feature_size

_global_generator = threading.Lock()  # ranks may be threads of one process


class Network(nn.Module):
    """Only holds the two parts: a step calls them one after the other."""

    def __init__(self, model: ModelConfig, projector: ProjectorConfig, seed: int) -> None:
        super().__init__()
        # Always on the CPU in fp32, so that a seed gives the same weights on any device.
        with _global_generator:
            torch.default_generator.manual_seed(seed)
            self.backbone = build_backbone(model)
            self.projector = _projector(feature_size(self.backbone, model.image_size), projector)


def _projector(width: int, config: ProjectorConfig) -> nn.Sequential:
    layers: list[nn.Module] = []
    for _ in range(config.hidden_layers):
        linear = nn.Linear(width, config.hidden_dim, bias=False)
        layers += [linear, nn.BatchNorm1d(config.hidden_dim), nn.ReLU()]
        width = config.hidden_dim
    return nn.Sequential(*layers, nn.Linear(width, config.output_dim))
