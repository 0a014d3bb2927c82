"""Every collective, written once over the all-gather that a channel must supply."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast

import torch
from torch import Tensor

Tree = TypeVar("Tree")  # It holds tensors in nested dicts, lists and tuples.


class Collectives(ABC):
    """All ranks must make the same calls in the same order, with tensors of the same shapes."""

    rank: int
    world_size: int

    @abstractmethod
    def stack_tensor(self, tensor: Tensor) -> Tensor:
        """(...) -> (world_size, ...), in rank order."""

    def sum_tensor(self, tensor: Tensor) -> Tensor:
        """The sum over ranks, as a new tensor.

        The terms are added in rank order, because gloo's own all-reduce is slower for small
        tensors, and rounds by a value's position in the tensor. Accelerators override this.
        """
        chunks = tensor.reshape(-1).split(2**20)  # Chunks limit the size of the gathered copies.
        totals = [functools.reduce(torch.add, self.stack_tensor(chunk)) for chunk in chunks]
        return torch.cat(totals).view(tensor.shape)

    def flush(self) -> None:  # noqa: B027
        """Run a lazy device's recorded operations. All ranks call it before reading a value."""

    def own_part_of_sum(self, stacked: Tensor) -> Tensor:
        """(world_size, ...) -> (...): reduce-scatter."""
        return self.sum_tensor(stacked)[self.rank]

    def all_reduce(self, tree: Tree, op: Literal["sum", "mean"] = "sum") -> Tree:
        total = map_tensors(self.sum_tensor, tree)
        if op == "mean":
            return map_tensors(lambda tensor: tensor / self.world_size, total)
        return total

    def all_gather(self, tree: Tree) -> Tree:
        """Each tensor gains a leading dimension of ranks."""
        return map_tensors(self.stack_tensor, tree)

    def broadcast(self, tree: Tree, root: int = 0) -> Tree:
        def from_root(tensor: Tensor) -> Tensor:
            # The choice is tensor data, because XLA replicas must build the same graph.
            is_root = torch.tensor([self.rank == root] * 2).to(tensor.device)[0]
            return self.sum_tensor(torch.where(is_root, tensor, torch.zeros_like(tensor)))

        return map_tensors(from_root, tree)

    def gather_with_gradients(self, rows: Tensor) -> Tensor:
        """(n, ...) -> (world_size * n, ...). A row gets its gradient from every rank."""
        return rows if self.world_size == 1 else cast(Tensor, _Gather.apply(rows, self))

    def mean_with_gradients(self, tensor: Tensor) -> Tensor:
        if self.world_size == 1:
            return tensor
        return cast(Tensor, _Sum.apply(tensor, self)) / self.world_size


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, channel: Collectives) -> Tensor:
        ctx.channel = channel
        return channel.stack_tensor(rows).flatten(0, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        by_owner = gradient.unflatten(0, (ctx.channel.world_size, -1))
        return ctx.channel.own_part_of_sum(by_owner), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, channel: Collectives) -> Tensor:
        ctx.channel = channel
        return channel.sum_tensor(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.channel.sum_tensor(gradient), None


def map_tensors(function: Callable[[Tensor], Any], tree: Tree) -> Tree:
    """Apply `function` to each tensor in the tree, and leave its other values as they are."""
    mapped: Any = tree
    if isinstance(tree, Tensor):
        mapped = function(tree)
    elif isinstance(tree, dict):
        # Sort the keys, so that ranks whose dicts differ in order still make matching calls.
        values = {key: map_tensors(function, tree[key]) for key in sorted(tree, key=repr)}
        mapped = {key: values[key] for key in tree}
    elif isinstance(tree, list | tuple):
        items = [map_tensors(function, item) for item in tree]
        mapped = type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return cast(Tree, mapped)
