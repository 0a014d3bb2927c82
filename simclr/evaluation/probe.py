"""A linear model on standardised features, of which each rank holds a share.

It is logistic regression for classes, and ridge regression for tags and numbers.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from simclr.distributed.backends.base import Backend
from simclr.evaluation.knn import SCORES_AT_ONCE
from simclr.model.head import Head
from simclr.reporting.progress import Progress

# These are values of scikit-learn's C: the weight of the summed loss against half the squared norm.
STRENGTHS = (1e-3, 1e-2, 1e-1, 1.0, 10.0)
DEFAULT_STRENGTH = 1.0
ITERATIONS = 300
ROUGHLY, CLOSELY = 3e-3, 3e-4  # A fit ends at this gradient. Choosing a strength needs less care.
CURVATURE = 0.03  # This is a typical p(1 - p) of a class's probability p during a fit.
ROWS_AT_ONCE = 65_536
# L-BFGS keeps two copies of the weights for each of so many steps, as far as these bytes allow.
HISTORY, HISTORY_BYTES = 20, 2**28


def probe_progress(probes: int = 1, only_if_slow: bool = False) -> Progress:
    """Show the progress of so many probes, each of which fits every strength, and then the best."""
    iterations = probes * (len(STRENGTHS) + 1) * ITERATIONS
    return Progress("fitting", iterations, "iterations", only_if_slow)


class Probe:
    def __init__(
        self, rows: Tensor, labels: Tensor, classes: int, backend: Backend, progress: Progress
    ) -> None:
        """`labels` holds each row's class, or else a row of values."""
        self._progress = progress
        self._host = host = backend.host
        count = int(host.all_reduce(torch.tensor(len(rows))))
        self._is_ridge = labels.ndim == 2
        classes = labels.shape[1] if self._is_ridge else classes
        dtype = torch.promote_types(rows.dtype, torch.float32)
        rows = rows.to(dtype)
        # Summed in fp32, a constant feature would seem to vary, and be scaled up without limit.
        self._mean = (host.all_reduce(rows.sum(0, dtype=torch.float64)) / count).to(dtype)
        centred = rows - self._mean
        covariance = host.all_reduce(centred.T @ centred).double() / count
        variances, axes = host.from_first_rank(lambda: _principal_axes(covariance))
        self._axes = axes.to(dtype)
        # The bias is the last row of the weights, and its input is always 1.
        self._variances = functional.pad(variances, (0, 1), value=1).to(dtype)[:, None]
        self._weights = torch.zeros(len(self._variances), classes, dtype=dtype)
        self._device = backend.eager_device
        self._rows = (centred @ self._axes).to(self._device)
        self._offset = self._scale = torch.ones(())
        if self._is_ridge:  # One list of strengths then suits values of any unit.
            self._offset = host.all_reduce(labels.sum(0)) / count
            labels = labels - self._offset
            self._scale = (host.all_reduce(labels.square().sum(0)) / count).sqrt().clamp_min(1e-12)
            labels = (labels / self._scale).to(dtype)
        self._labels = labels.to(self._device)

    def choose_and_fit(self, is_held_out: Tensor, score: Callable[[], float]) -> float:
        """Return the strength whose fit without the held-out rows has the best `score` on them."""
        best = (-math.inf, DEFAULT_STRENGTH, self._weights)
        # Fewer images than classes cannot tell the strengths apart. A tie would go to the
        # strongest penalty, under which the bias alone answers, and accuracy falls below chance.
        can_choose = int(self._host.all_reduce(is_held_out.sum())) >= max(2, self._weights.shape[1])
        is_held_out = is_held_out.to(self._device)
        kept = self._rows[~is_held_out], self._labels[~is_held_out]
        previous_loss = math.inf
        for strength in STRENGTHS:  # Each fit starts from the one before.
            if not can_choose:
                self._progress.add(ITERATIONS)
                continue
            self._fit(*kept, strength, ROUGHLY)
            found = score()
            is_best = found > best[0]
            if is_best:
                best = (found, strength, self._weights.clone())
            # Once the loss rises and the score does not, weaker penalties only overfit, and slowly.
            loss = float(self._loss(self._rows[is_held_out], self._labels[is_held_out])[0])
            can_choose = is_best or loss < previous_loss
            previous_loss = loss
        _, strength, self._weights = best
        self._fit(self._rows, self._labels, strength, CLOSELY)
        return strength

    def predict(self, rows: Tensor) -> Tensor:
        """The logits, or the values."""
        turned = (rows - self._mean).to(self._axes.dtype) @ self._axes
        outputs = _logits(turned.to(self._device), self._weights.to(self._device)).T.cpu()
        return outputs * self._scale + self._offset if self._is_ridge else outputs

    def as_head(self, classes: int) -> Head:
        """Its logits for the first so many classes."""
        weight = (self._axes @ self._weights[:-1, :classes]).T
        return {"weight": weight, "bias": self._weights[-1, :classes] - weight @ self._mean}

    def _fit(self, rows: Tensor, labels: Tensor, strength: float, tolerance: float) -> None:
        count = max(1, int(self._host.all_reduce(torch.tensor(len(rows)))))
        # L-BFGS works on weights in units that make the loss about equally curved along each axis.
        curvature = 2 if self._is_ridge else CURVATURE
        unit = (curvature * self._variances + 1 / (strength * count)).rsqrt()
        unit[-1] = curvature**-0.5  # The bias has no penalty.
        scaled = self._weights / unit
        iterations_left = ITERATIONS

        def objective() -> Tensor:
            nonlocal iterations_left
            self._host.raise_if_stopped()
            if iterations_left > 1:
                iterations_left -= 1
                self._progress.add(1)
            torch.mul(scaled, unit, out=self._weights)
            total, gradient = self._loss(rows, labels)
            gradient[:-1] += self._weights[:-1] / strength
            scaled.grad = gradient.mul_(unit / count)
            return (total + self._weights[:-1].square().sum() / (2 * strength)) / count

        optimizer = torch.optim.LBFGS(
            [scaled],
            max_iter=ITERATIONS,
            history_size=max(2, min(HISTORY, HISTORY_BYTES // (2 * self._weights.nbytes))),
            tolerance_grad=tolerance,
            line_search_fn="strong_wolfe",
        )
        optimizer.step(objective)
        self._weights = scaled * unit
        self._progress.add(iterations_left)  # Most fits converge early.

    def _loss(self, rows: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The loss of all ranks' rows, and its gradient. Autograd would take twice as long."""
        weights = self._weights.to(self._device)
        total = weights.new_zeros(())
        gradient = torch.zeros_like(weights)
        length = max(1, min(ROWS_AT_ONCE, SCORES_AT_ONCE // weights.shape[1]))
        for some, truth in zip(rows.split(length), labels.split(length), strict=True):
            outputs = _logits(some, weights)
            if self._is_ridge:
                errors = outputs - truth.T
                total += errors.square().sum()
                slopes = 2 * errors
            else:
                log_shares = outputs.log_softmax(0)
                total -= log_shares.gather(0, truth[None]).sum()
                slopes = log_shares.exp_().scatter_(0, truth[None], -1, reduce="add")
            gradient[:-1] += (slopes @ some).T
            gradient[-1] += slopes.sum(1)
        return self._host.all_reduce((total.cpu(), gradient.cpu()))


def _principal_axes(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """The variances of the standardised features' principal axes, and the map onto those axes.

    Turning the features changes neither the penalty nor the answers. Axes along which no image
    varies would keep weights of zero, and are left out.
    """
    deviation = covariance.diag().sqrt()
    deviation = torch.where(deviation > 1e-10, deviation, 1)
    variances, axes = torch.linalg.eigh(covariance / deviation.outer(deviation))
    varies = variances > 1e-10
    return variances[varies], axes[:, varies] / deviation[:, None]


def _logits(rows: Tensor, weights: Tensor) -> Tensor:
    """A column for each row. With few classes, a CPU works twice as fast in that form."""
    return torch.addmm(weights[-1, :, None], weights[:-1].T, rows.T)
