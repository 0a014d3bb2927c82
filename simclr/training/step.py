"""One training step. Its shapes are static, and with AdamW or Muon the host never waits in it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from simclr import log
from simclr.config.schema import LoopConfig
from simclr.data.augment import augment, augment_sparingly
from simclr.data.loader import Batch
from simclr.data.order import Stream, random_bits
from simclr.data.views import ViewSpec
from simclr.distributed.backends.base import HALF_DTYPES, Backend, Function, dtype_of
from simclr.distributed.batch_norm import synchronise_batch_norm
from simclr.errors import RunError
from simclr.model.encoder import Encoder, PatchDrop, Tokens, frozen_blocks_of
from simclr.training.objectives import Objective
from simclr.training.optimizer import ParameterGroups, Updater

Metrics = dict[str, Tensor]
Checkpoint = dict[str, Any]
# For each size of view, the images or their tokens after the frozen blocks.
Inputs = Sequence[Tensor | Tokens]
MicroBatchSizes = Mapping[int | None, int]  # The key is the count of kept patches, or None for all.


class Phase(NamedTuple):
    """All that makes one step of a run cost more than another, and compile another graph."""

    kept_patches: int | None = None  # None keeps all.
    head_alone: bool = False


@dataclass(frozen=True)
class Task:
    """What is trained, and to what end. Pretraining and classification each make one."""

    network: nn.Module  # All that a checkpoint holds: the backbone and the objective's head.
    backbone: nn.Module
    objective: Objective
    views: ViewSpec
    groups: ParameterGroups
    patch_drop: PatchDrop
    head_warmup: float = 0  # In this share of the schedule, the backbone does not train yet.
    adds_mean_patch: bool = False

    def encoder(self) -> Encoder:
        smaller = {crops.size for crops in self.views.by_size} - {self.views.preprocessing.size}
        frozen = frozen_blocks_of(self.backbone)
        return Encoder(self.backbone, frozen, sorted(smaller), self.adds_mean_patch)

    def head_steps(self, steps: int) -> int:
        return int(self.head_warmup * steps)

    def phase(self, step: int, steps: int) -> Phase:
        return Phase(self.patch_drop.kept(step, steps), step < self.head_steps(steps))


class Learner:
    """A task's network and optimizer on this rank's device."""

    def __init__(
        self,
        task: Task,
        config: LoopConfig,
        sizes: MicroBatchSizes,
        steps: int,
        backend: Backend,
        keeps_frozen_output: bool = False,
        repays_compiling: bool = True,
    ) -> None:
        self.task = task
        self.config = config
        self.micro_batch_sizes = sizes
        self.keeps_frozen_output = keeps_frozen_output
        self.steps = steps
        self.backend = backend
        self.precision = backend.resolve_precision(config.train.precision)
        self.dtype = dtype_of(self.precision)
        self.network = task.network.to(backend.device, self.dtype)
        task.backbone.to(backend.device, self.dtype)  # It may hold a readout that does not train.
        synchronise_batch_norm(self.network, backend)
        self.updater = Updater(self.network, task.groups, config.optim, self.precision, backend)
        asked = config.train.compile
        by_default = backend.compiles_by_default and repays_compiling
        self.wants_compiling = by_default if asked == "auto" else bool(asked)
        self.compiles = self._can_compile() or backend.always_compiles
        if not self.compiles:
            backend.tune(self.network)
        # The head is not replicated. A replica would start to average its gradients in the middle
        # of its backward pass, and BatchNorm's small sums would have to queue behind them.
        backend.share_weights(task.objective.head)
        encoder = task.encoder()
        self.replica = backend.replicate(encoder)
        self.augment = self._compiled(self._augmentation())
        self.encode: Callable[..., Tensor] = self._compiled(self.replica)
        self.through_frozen_blocks = None
        if frozen_blocks_of(task.backbone):
            self.through_frozen_blocks = self._compiled(encoder.through_frozen_blocks)
        backend.flush()

    def step(self, batch: Batch, step: int, lr: float) -> Metrics:
        """Learn from this rank's rows of a batch, and return the metrics of the whole batch."""
        self.updater.prepare()
        with self.backend.tf32(self.precision in HALF_DTYPES):
            metrics = self.backend.all_reduce(self.backpropagate(batch, step), "mean")
            metrics |= self.updater.apply(metrics["loss"], lr)
        self.backend.flush()
        return metrics

    def backpropagate(self, batch: Batch, step: int) -> Metrics:
        """Leave the whole batch's gradient in the parameters, and return this rank's metrics."""
        size = self.micro_batch_sizes[self.phase(step).kept_patches]
        micro_batches = batch.split(size, self.task.views.large)
        if len(micro_batches) > 1:
            micro_batches = self.backend.separate(micro_batches)
        if self.phase(step).head_alone:
            metrics = self._for_the_head_alone(batch, micro_batches, step)
        elif self.task.objective.couples_images:
            metrics = self._with_gradient_caching(batch, micro_batches, step)
        else:
            metrics = self._with_accumulation(batch, micro_batches, step)
        self.backend.finish_gradients(self.replica.parameters())
        return metrics

    def _for_the_head_alone(self, batch: Batch, micro_batches: list[Batch], step: int) -> Metrics:
        """A new head's gradients are noise, which would damage a pretrained backbone."""
        features = []
        for number, micro_batch in enumerate(micro_batches):
            with torch.no_grad():
                images = self._images(micro_batch)
                features.append(self._features(images, micro_batch, step, number))
            self.backend.flush()
        metrics = self._loss_and_backward(torch.cat(features), batch)
        finish_averaging = self.backend.start_averaging(self.task.objective.head.parameters())
        finish_averaging()
        return metrics

    def _with_gradient_caching(
        self, batch: Batch, micro_batches: list[Batch], step: int
    ) -> Metrics:
        """Gradient caching (Gao and others, 2021), which holds one micro-batch's graph at a time.

        The backbone treats each image alone. So all micro-batches but the first run without a
        graph, the loss sees all features, and then they run again to take their gradients back.
        """
        backend = self.backend
        later = range(1, len(micro_batches))
        # The second pass starts from the frozen blocks' output, or in half precision from the
        # views. In fp32 the views take too much memory.
        keeps_inputs = self.keeps_frozen_output or self.precision in HALF_DTYPES
        kept: dict[int, Inputs] = {}
        features = {}
        for number in later:
            micro_batch = micro_batches[number]
            with torch.no_grad():
                kept[number] = self._images(micro_batch)
                if self.keeps_frozen_output:
                    kept[number] = self._past_frozen(kept[number], micro_batch, step, number)
                features[number] = self._features(kept[number], micro_batch, step, number)
            if not keeps_inputs:
                del kept[number]
            backend.flush()

        with backend.accumulate(self.replica, last=not later):
            first = self._features(self._images(micro_batches[0]), micro_batches[0], step, 0)
            cached = [each.requires_grad_() for each in (first.detach(), *features.values())]
            metrics = self._loss_and_backward(torch.cat(cached), batch)
            finish_averaging = backend.start_averaging(self.task.objective.head.parameters())
            first.backward(cached[0].grad)

        for number in later:
            backend.flush()
            micro_batch = micro_batches[number]
            inputs = kept.pop(number) if keeps_inputs else self._images(micro_batch)
            with backend.accumulate(self.replica, last=number == later[-1]):
                self._features(inputs, micro_batch, step, number).backward(cached[number].grad)
        finish_averaging()
        return metrics

    def _with_accumulation(self, batch: Batch, micro_batches: list[Batch], step: int) -> Metrics:
        """Where each image has a loss of its own, a micro-batch needs only one pass."""
        totals: Metrics = {}
        for number, micro_batch in enumerate(micro_batches):
            self.backend.flush()
            share = len(micro_batch.crops) / len(batch.crops)
            with self.backend.accumulate(self.replica, last=number == len(micro_batches) - 1):
                features = self._features(self._images(micro_batch), micro_batch, step, number)
                metrics = self._loss_and_backward(features, micro_batch, share)
            totals = {name: totals.get(name, 0) + share * value for name, value in metrics.items()}
        finish_averaging = self.backend.start_averaging(self.task.objective.head.parameters())
        finish_averaging()
        return totals

    def _images(self, micro_batch: Batch) -> Inputs:
        return [self.augment(*views) for views in micro_batch.by_size()]

    def _features(self, inputs: Inputs, micro_batch: Batch, step: int, number: int) -> Tensor:
        """Return a row for each view, with all views of an image next to each other."""
        large, *small = self._past_frozen(inputs, micro_batch, step, number)
        self._seed_dropout(step, number)
        with self.backend.autocast(self.precision):
            features = self.encode(large, self._patches(micro_batch, step), *small)
        if not small:
            # Without a copy, this slice of the output would keep all other tokens in memory.
            return features.clone()
        rows = len(micro_batch.crops)
        by_image = (rows // self.task.views.large, -1)
        sizes = [part.unflatten(0, by_image) for part in (features[:rows], features[rows:])]
        return torch.cat(sizes, dim=1).flatten(0, 1)

    def _past_frozen(self, inputs: Inputs, micro_batch: Batch, step: int, number: int) -> Inputs:
        """Run the frozen blocks, unless there are none or `inputs` have been through them."""
        if self.through_frozen_blocks is None or isinstance(inputs[0], Tokens):
            return inputs
        large, *small = inputs
        run: Callable[..., Tokens] = self.through_frozen_blocks
        self._seed_dropout(step, number)
        with torch.no_grad(), self.backend.autocast(self.precision):
            return [run(large, self._patches(micro_batch, step)), *map(run, small)]

    def _seed_dropout(self, step: int, number: int) -> None:
        """Both passes of a micro-batch get the same seed, and so the same dropout masks."""
        seed = random_bits(self.config.seed, Stream.DROPOUT, step, self.backend.rank, number)
        self.backend.seed_dropout(int(seed[0]))

    def _patches(self, micro_batch: Batch, step: int) -> Tensor | None:
        kept = self.phase(step).kept_patches
        if kept is None or micro_batch.patches is None:
            return None
        return micro_batch.patches[:, :kept]

    def _loss_and_backward(self, features: Tensor, batch: Batch, weight: float = 1) -> Metrics:
        objective = self.task.objective
        with self.backend.autocast(self.precision):
            outputs = objective.head(features)
        metrics = objective.metrics(features, outputs, batch, self.backend)
        self.updater.scaler.scale(weight * metrics["loss"]).backward()
        return {name: value.detach() for name, value in metrics.items()}

    def phase(self, step: int) -> Phase:
        return self.task.phase(step, self.steps)

    def changes_shapes(self, step: int) -> bool:
        return step > 0 and self.phase(step) != self.phase(step - 1)

    def state_dict(self) -> Checkpoint:
        state = {"model": self.network.state_dict(), "precision": self.precision}
        return state | self.updater.state_dict()

    def load_state_dict(self, state: Checkpoint) -> None:
        self.network.load_state_dict(state["model"])
        self.updater.load_state_dict(state)
        self.backend.flush()

    def warn_if_uncompiled(self) -> None:
        if self.wants_compiling and not self.compiles:
            log.warning(
                f"Going on uncompiled, which is slower: {self.backend.compiler_problem}. "
                "Compiling needs gcc, Python's headers and Triton."
            )

    def _can_compile(self) -> bool:
        if not self.wants_compiling:
            return False
        problem = self.backend.compiler_problem
        if problem and self.config.train.compile != "auto":
            raise RunError(f"torch.compile failed: {problem}. Set train.compile=false.")
        return problem is None

    def _compiled(self, function: Function) -> Function:
        return self.backend.compile(function) if self.compiles else function

    def _augmentation(self) -> Callable[..., Tensor]:
        """Choose the augmentation. It returns the dtype that the first layer would cast to."""
        preprocessing = self.task.views.preprocessing
        is_eager_cpu = not (self.compiles or self.backend.is_asynchronous)
        program: Callable[..., Tensor] = augment_sparingly if is_eager_cpu else augment
        config = self.config.augment
        dtype = HALF_DTYPES.get(self.precision, self.dtype)

        def augmented(crops: Tensor, packed: Tensor) -> Tensor:
            return program(
                crops, packed, config=config, mean=preprocessing.mean, std=preprocessing.std
            ).to(dtype)

        return augmented
