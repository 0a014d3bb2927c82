"""One training step. Its shapes are static, and the host never waits for the device in it."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from simclr.config import Config, LoopConfig
from simclr.data.augment import augment, augment_sparingly
from simclr.data.loader import Views
from simclr.data.randomness import Stream, random_bits
from simclr.distributed.backend import HALF_DTYPES, Backend
from simclr.distributed.batch_norm import synchronise_batch_norm
from simclr.errors import SettingsError
from simclr.loss import global_nt_xent
from simclr.model.encoder import Encoder
from simclr.model.network import Network
from simclr.training.patch_drop import PatchDrop
from simclr.training.update import Updater

Batch = TypeVar("Batch")


class BaseLearner(ABC, Generic[Batch]):
    """A network and its optimizer on this rank's device."""

    chance_loss: float

    def __init__(
        self, network: nn.Module, config: LoopConfig, micro_batch_size: int, backend: Backend
    ) -> None:
        self.config, self.micro_batch_size, self.backend = config, micro_batch_size, backend
        self.precision = resolve_precision(config.train.precision, backend)
        self.dtype = dtype_of(self.precision)
        self.network = network.to(backend.device, self.dtype)
        synchronise_batch_norm(network, backend)
        groups = self.parameter_groups(network)
        self.updater = Updater(network, groups, config.optim, self.precision, backend)
        wanted = (
            backend.compiles_by_default if config.train.compile == "auto" else config.train.compile
        )
        self.compiles = backend.always_compiles or bool(wanted)
        if not self.compiles:
            backend.tune(network)

    def step(self, batch: Batch, step: int, lr: float) -> dict[str, Tensor]:
        """Learn from this rank's rows of a batch, and return figures for the whole batch."""
        self.updater.prepare()
        with self.backend.tf32(self.precision in HALF_DTYPES):
            figures = self.backend.all_reduce(self.backpropagate(batch, step), "mean")
            figures |= self.updater.apply(figures["loss"], lr)
        self.backend.flush()
        return figures

    @abstractmethod
    def backpropagate(self, batch: Batch, step: int) -> dict[str, Tensor]:
        """Leave the whole batch's gradient in the parameters, and return this rank's figures."""

    def parameter_groups(self, network: nn.Module) -> list[dict[str, Any]] | None:
        return None

    def changes_shapes(self, step: int) -> bool:
        return False

    def compiled(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return self.backend.compile(function) if self.compiles else function

    def augmentation(self, mean: list[float], std: list[float]) -> Callable[..., Tensor]:
        may_branch = self.backend.reads_values_freely and not self.compiles
        program = augment_sparingly if may_branch else augment
        return self.compiled(
            functools.partial(program, config=self.config.augment, mean=mean, std=std)
        )

    def seed_dropout(self, step: int, piece: int) -> None:
        seed = random_bits(self.config.seed, Stream.DROPOUT, step, self.backend.rank, piece)
        self.backend.seed_dropout(int(seed[0]))

    def state_dict(self) -> dict[str, Any]:
        return {"model": self.network.state_dict(), **self.updater.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["model"])
        self.updater.load_state_dict(state)
        self.backend.flush()


class Learner(BaseLearner[Views]):
    """SimCLR."""

    config: Config

    def __init__(
        self, network: Network, config: Config, micro_batch_size: int, backend: Backend, steps: int
    ) -> None:
        super().__init__(network, config, micro_batch_size, backend)
        self.patch_drop = PatchDrop.of(network.backbone, config.model.patch_drop, steps)
        self.chance_loss = math.log(2 * config.train.batch_size - 1)
        # Two replicas, since the projector's gradients are complete after the first backward pass.
        self.projector = backend.replicate(network.projector)
        self.backbone = backend.replicate(Encoder(network.backbone))
        self.augment = self.augmentation(config.model.mean, config.model.std)
        self.encode = self.compiled(self.backbone)
        backend.flush()

    def changes_shapes(self, step: int) -> bool:
        return step > 0 and self.patch_drop.kept(step) != self.patch_drop.kept(step - 1)

    def backpropagate(self, batch: Views, step: int) -> dict[str, Tensor]:
        """Holds one piece's graph at a time.

        The backbone treats each image alone, so all pieces but the first run without a graph,
        and again later, to take back the gradient that the loss gave their features.
        """
        backend, pieces = self.backend, batch.split(self.micro_batch_size)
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

    def _contrast(self, features: Tensor) -> dict[str, Tensor]:
        """The loss of all of this rank's features, and its backward pass."""
        with self.backend.autocast(self.precision):
            embeddings = self.projector(features)
        contrast = global_nt_xent(embeddings, self.config.loss.temperature, self.backend)
        self.updater.scaler.scale(contrast.loss).backward()
        return {"loss": contrast.loss.detach(), "pair_accuracy": contrast.pair_accuracy}

    def _features(self, piece: Views, step: int, number: int) -> Tensor:
        self.seed_dropout(step, number)  # alike in both passes, which replays the masks
        images, kept = self.augment(piece.crops, piece.distortions), self.patch_drop.kept(step)
        patches = None if kept is None or piece.patches is None else piece.patches[:, :kept]
        with self.backend.autocast(self.precision):
            features: Tensor = self.encode(images, patches)
        return features.clone()  # a view of the class token would keep all other tokens alive


def dtype_of(precision: str) -> torch.dtype:
    """Of the weights. The half precisions are only autocast's."""
    return torch.float64 if precision == "fp64" else torch.float32


def resolve_precision(wanted: str, backend: Backend) -> str:
    if wanted not in ("auto", *backend.precisions):
        raise SettingsError(
            f"This device lacks train.precision={wanted}. Use {', '.join(backend.precisions)}."
        )
    return backend.default_precision if wanted == "auto" else wanted
