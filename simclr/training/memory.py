"""What each job chooses for its hardware: micro-batches that fit in memory, threads and workers."""

import math
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from simclr.config.schema import LoopConfig
from simclr.data.views import Crops
from simclr.distributed.backends.base import HALF_DTYPES, Backend, dtype_of
from simclr.distributed.batch_norm import has_batch_norm
from simclr.errors import SettingsError
from simclr.model.backbone import output_sizes
from simclr.model.encoder import frozen_blocks_of, is_vit, patches_in
from simclr.training.step import MicroBatchSizes, Task

# Beside the saved activations, a backward pass holds a few tensors as large as a layer's largest
# output. With activation checkpointing, it holds a whole block's worth while it recomputes one.
TEMPORARIES = 3
CHECKPOINTED_TEMPORARIES = 5
AUGMENTATION_COPIES = 5  # Augmentation holds this many copies of an image at once.
WORKSPACE_BYTES = 96 * 2**20  # cuBLAS takes these from torch's allocator.
# The device holds the batch in use, the next one, and the one before, which it may still read.
BATCHES_ON_DEVICE = 3
# Gradient caching keeps the frozen blocks' output if that takes at most this share of the memory.
FROZEN_OUTPUT_SHARE = 0.25


@dataclass(frozen=True)
class ExecutionPlan:
    """The choices that affect only a run's speed and rounding. Checkpoints store it as "layout"."""

    device: str
    world_size: int
    micro_batch_size: int  # This one is for whole images.
    threads: int
    workers: int
    # For steps that drop patches, this maps the count of kept patches to the micro-batch size.
    with_fewer_patches: dict[int, int] = field(default_factory=dict)
    keeps_frozen_output: bool = False  # This one does not even affect the rounding.

    def micro_batch_sizes(self) -> MicroBatchSizes:
        return dict([(None, self.micro_batch_size), *self.with_fewer_patches.items()])


class MemoryPlan(NamedTuple):
    """The memory of one rank's step, in bytes."""

    images: int  # This rank's part of the batch.
    fixed: int
    in_a_pass: int  # Each image in the running micro-batch takes this much.
    waiting: int  # Each of the other images takes this much.

    def peak(self, micro_batch_size: int) -> int:
        outside = self.images - micro_batch_size
        return self.fixed + micro_batch_size * self.in_a_pass + outside * self.waiting

    def micro_batch_size(self, memory: int) -> int:
        """The most images that fit in one pass, evened out over the passes that this takes."""
        fits = max(1, (memory - self.peak(0)) // (self.in_a_pass - self.waiting))
        passes = math.ceil(self.images / fits)
        return math.ceil(self.images / passes)


def plan_execution(
    task: Task, config: LoopConfig, stored: dict[str, Any] | None, backend: Backend
) -> ExecutionPlan:
    """`stored` is the plan of the run's last job, if it had one."""
    local = config.train.batch_size // backend.world_size
    wanted = config.train.micro_batch_size
    if has_batch_norm(task.backbone) and task.backbone.training:
        if isinstance(wanted, int) and wanted < local:
            raise SettingsError(
                f"train.micro_batch_size={wanted} would not be exact: this backbone has "
                "BatchNorm, which needs the whole batch at once. Use train.micro_batch_size=auto, "
                "with more processes or a lower train.batch_size if memory is short."
            )
        wanted = local
    if config.train.activation_checkpointing:
        _checkpoint_activations(task.network, backend)
    hardware = backend.device.type, backend.world_size
    if stored and (stored["device"], stored["world_size"]) != hardware:
        stored = None
    # Threads and micro-batches both change the rounding, so an exact resume keeps them.
    threads = stored["threads"] if stored else backend.threads()

    def size_for(kept: int | None) -> int:
        if isinstance(wanted, int):
            return min(wanted, local)
        before = local
        if stored:
            before = int(stored["with_fewer_patches"].get(kept, stored["micro_batch_size"]))
            if stored["device"] == "cpu":  # Any other device may have less memory this time.
                return before
        memory = plan_memory(task, config, kept, backend)
        return min(before, memory.micro_batch_size(backend.memory()))

    counts = sorted(kept for kept in task.patch_drop.counts() if kept is not None)
    whole = size_for(None)
    # Where whole images fit in one pass, parts of them do too.
    fewer = [local if whole == local else size_for(kept) for kept in counts]
    # All ranks use the minimum, so that the plan in rank 0's checkpoint holds for all of them.
    keeps = bool(_kept_frozen_output(task, config, None, backend))
    least = backend.host.all_gather(torch.tensor([threads, keeps, whole, *fewer])).amin(0)
    threads, keeps, whole, *fewer = least.tolist()
    workers = backend.workers(config.data.workers)
    with_fewer_patches = dict(zip(counts, fewer, strict=True))
    return ExecutionPlan(*hardware, whole, threads, workers, with_fewer_patches, bool(keeps))


def plan_memory(task: Task, config: LoopConfig, kept: int | None, backend: Backend) -> MemoryPlan:
    """Plan for views of `kept` patches (None is all). It moves the backbone to the eager device."""
    precision = backend.resolve_precision(config.train.precision)
    number_bytes = dtype_of(precision).itemsize
    images = config.train.batch_size // backend.world_size
    views = task.views

    # There are weights, gradients and two moments, then autocast's copies and DDP's buffers.
    copies = 4 + 0.5 * (precision in HALF_DTYPES) + (backend.world_size > 1)
    # A frozen weight has none of these, and autocast does not keep its copy.
    numbers = sum(
        each.numel() * (copies if each.requires_grad else 1) for each in task.network.parameters()
    )
    # Each hidden layer of the head saves its input, its centred values and its output.
    layers = [each for each in task.objective.head.modules() if isinstance(each, nn.Linear)]
    head_numbers = 3 * sum(layer.out_features for layer in layers[:-1])
    of_image = BATCHES_ON_DEVICE * views.bytes + views.count * number_bytes * head_numbers
    fixed = int(number_bytes * numbers) + WORKSPACE_BYTES + images * of_image

    again = config.train.activation_checkpointing
    of_backbone = 0
    for crops in views.by_size:
        saved, largest = _activations(task, crops, kept, precision, backend)
        temporaries = largest * (CHECKPOINTED_TEMPORARIES if again else TEMPORARIES)
        of_backbone += crops.number * (saved + temporaries)
    in_a_pass = max(of_backbone, AUGMENTATION_COPIES * number_bytes * views.values)
    augmented = HALF_DTYPES[precision].itemsize * views.values if precision in HALF_DTYPES else 0
    frozen_output = _kept_frozen_output(task, config, kept, backend)
    return MemoryPlan(images, fixed, in_a_pass + frozen_output, frozen_output or augmented)


def _kept_frozen_output(task: Task, config: LoopConfig, kept: int | None, backend: Backend) -> int:
    """The bytes of an image's tokens after the frozen blocks, or 0 if they are not kept."""
    vit: Any = task.backbone
    if not frozen_blocks_of(vit):
        return 0
    views = task.views
    patches = sum(crops.number * patches_in(vit, crops.size) for crops in views.by_size)
    tokens = views.count * vit.num_prefix_tokens + patches
    # Even under autocast, tokens have the dtype of the weights.
    token = vit.embed_dim * dtype_of(config.train.precision).itemsize
    images = config.train.batch_size // backend.world_size
    if images * tokens * token > FROZEN_OUTPUT_SHARE * backend.memory():
        return 0
    dropped = 0 if kept is None else views.large * (views.patches - kept)
    return int(token * (tokens - dropped))


def _activations(
    task: Task, crops: Crops, kept: int | None, precision: str, backend: Backend
) -> tuple[int, int]:
    """What autograd saves for one view, and the largest output of a layer.

    Both are the difference between two views and one, which leaves out copies of the weights.
    """
    if crops is task.views.small:
        kept = None
    shape = task.views.preprocessing.channels, crops.size, crops.size
    device = backend.eager_device
    dtype = dtype_of(precision)
    encoder = task.encoder().to(device, dtype)
    half = HALF_DTYPES.get(precision)
    saved: dict[int, torch.UntypedStorage] = {}

    def note_saved(tensor: Tensor) -> None:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    def measure(views: int) -> tuple[int, int]:
        saved.clear()
        patches = None if kept is None else torch.arange(kept, device=device).repeat(views, 1)
        with (
            torch.autograd.graph.saved_tensors_hooks(note_saved, lambda _: torch.empty(0)),
            torch.autocast(device.type, half) if half else nullcontext(),
        ):
            encoder(torch.zeros(views, *shape, device=device, dtype=dtype), patches)
        return sum(storage.nbytes() for storage in saved.values()), max(outputs)

    with output_sizes(encoder) as outputs:
        one = measure(1)
        two = measure(2)
    return two[0] - one[0], two[1] - one[1]


def _checkpoint_activations(network: nn.Module, backend: Backend) -> None:
    vit: Any = next(filter(is_vit, network.modules()), None)
    if vit is None or not backend.checkpoints_activations:
        raise SettingsError(
            "train.activation_checkpointing=true needs timm's VisionTransformer, on a CPU or GPU. "
            "Drop it: a lower train.micro_batch_size saves memory too."
        )
    vit.set_grad_checkpointing()
