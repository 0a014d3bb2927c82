"""The backbone with SimCLR's projector."""

from torch import nn

from simclr.config import ModelConfig, ProjectorConfig
from simclr.model.backbone import build_backbone, feature_size, seeded


class Network(nn.Module):
    """Only holds the two parts: a step calls them one after the other."""

    def __init__(self, model: ModelConfig, projector: ProjectorConfig, seed: int) -> None:
        super().__init__()
        with seeded(seed):
            self.backbone = build_backbone(model)
            self.projector = _projector(feature_size(self.backbone, model.image_size), projector)


def _projector(width: int, config: ProjectorConfig) -> nn.Sequential:
    layers: list[nn.Module] = []
    for _ in range(config.hidden_layers):
        linear = nn.Linear(width, config.hidden_dim, bias=False)
        layers += [linear, nn.BatchNorm1d(config.hidden_dim), nn.ReLU()]
        width = config.hidden_dim
    return nn.Sequential(*layers, nn.Linear(width, config.output_dim))
