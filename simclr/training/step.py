"""One training step. Its shapes are static, and the host never waits for the device in it."""

import functools
from typing import Any

import torch
from torch import Tensor

from simclr.config import Config
from simclr.data.augment import augment, normalise, to_unit_range
from simclr.data.loader import Views
from simclr.data.randomness import Stream, random_bits
from simclr.distributed.backend import Backend
from simclr.distributed.batch_norm import synchronise_batch_norm
from simclr.errors import SettingsError
from simclr.loss import Contrast, global_nt_xent
from simclr.model.network import Network
from simclr.training.update import Updater


class Learner:
    """The network and its optimizer on this rank's device."""

    def __init__(
        self, network: Network, config: Config, micro_batch_size: int, backend: Backend
    ) -> None:
        self.config, self.micro_batch_size, self.backend = config, micro_batch_size, backend
        self.precision = resolve_precision(config.train.precision, backend)
        self.dtype = torch.float64 if self.precision == "fp64" else torch.float32
        self.network = network.to(backend.device, self.dtype)
        synchronise_batch_norm(network, backend)
        self.updater = Updater(network, config.optim, self.precision, backend)
        # Two replicas, since the projector's gradients are complete after the first backward pass.
        self.projector = backend.replicate(network.projector)
        self.backbone = backend.replicate(network.backbone)
        self.augment = functools.partial(augment, config=config.augment)
        self.encode = self.backbone
        wanted = config.train.compile
        self.compiles = backend.always_compiles or (
            backend.compiles_by_default if wanted == "auto" else bool(wanted)
        )
        if self.compiles:
            self.augment = backend.compile(self.augment)
            self.encode = backend.compile(self.backbone)
        backend.flush()

    def step(self, views: Views, step: int, lr: float) -> dict[str, Tensor]:
        """Learn from this rank's rows of a batch, and return figures for the whole batch."""
        self.updater.prepare()
        figures = self.backend.all_reduce(self.backpropagate(views, step)._asdict(), "mean")
        figures |= self.updater.apply(figures["loss"], lr)
        self.backend.flush()
        return figures

    def backpropagate(self, views: Views, step: int) -> Contrast:
        """Leave the whole batch's gradient in the parameters, holding one piece's graph at a time.

        The backbone treats each image alone, so all pieces but the first run without a graph,
        and again later, to take back the gradient that the loss gave their features.
        """
        backend, pieces = self.backend, views.split(self.micro_batch_size)
        first, *others = backend.separate(pieces) if len(pieces) > 1 else pieces
        cached = []
        for number, piece in enumerate(others, 1):
            with torch.no_grad():
                cached.append(self._features(piece, step, number).requires_grad_())
            backend.flush()

        with backend.accumulate(self.backbone, last=not others):
            contrast = self._contrast(torch.cat([self._features(first, step, 0), *cached]))

        for number, (piece, features) in enumerate(zip(others, cached, strict=True), 1):
            backend.flush()
            with backend.accumulate(self.backbone, last=number == len(others)):
                self._features(piece, step, number).backward(features.grad)
        backend.finish_gradients(self.updater.parameters)
        return contrast

    def _contrast(self, features: Tensor) -> Contrast:
        """The loss of all of this rank's features, and its backward pass."""
        with self.backend.autocast(self.precision):
            embeddings = self.projector(features)
        contrast = global_nt_xent(embeddings, self.config.loss.temperature, self.backend)
        self.updater.scaler.scale(contrast.loss).backward()
        return contrast._replace(loss=contrast.loss.detach())

    def _features(self, piece: Views, step: int, number: int) -> Tensor:
        # The same seed in both passes of a piece replays its dropout masks.
        seed = random_bits(self.config.seed, Stream.DROPOUT, step, self.backend.rank, number)
        self.backend.seed_dropout(int(seed[0]))
        images = self.augment(*piece)
        with self.backend.autocast(self.precision):
            features: Tensor = self.encode(images)
        return features.clone()  # a view of the class token would keep all other tokens alive

    @torch.no_grad()
    def embed(self, crops: Tensor) -> Tensor:
        """The features of (n, H, W, 3) uint8 images, for evaluation. From and to the CPU."""
        images = normalise(to_unit_range(self.backend.upload(crops), self.dtype))
        self.network.eval()
        with self.backend.autocast(self.precision):
            features: Tensor = self.network.backbone(images)
        self.network.train()
        features = features.to(self.dtype, copy=True)
        self.backend.flush()
        return features.cpu()

    def state_dict(self) -> dict[str, Any]:
        return {"model": self.network.state_dict(), **self.updater.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["model"])
        self.updater.load_state_dict(state)
        self.backend.flush()


def resolve_precision(wanted: str, backend: Backend) -> str:
    if wanted not in ("auto", *backend.precisions):
        raise SettingsError(
            f"This device lacks train.precision={wanted}. Use {', '.join(backend.precisions)}."
        )
    return backend.default_precision if wanted == "auto" else wanted
