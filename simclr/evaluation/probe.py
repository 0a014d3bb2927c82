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
from simclr.reporting.progress import Progress

# These are values of scikit-learn's C: the weight of the summed loss against half the squared norm.
STRENGTHS = (1e-3, 1e-2, 1e-1, 1.0, 10.0)
DEFAULT_STRENGTH = 1.0
ITERATIONS = 300
CURVATURE = 0.03  # This is a typical p(1 - p) of a class's probability p during a fit.
ROWS_AT_ONCE = 65_536
# Up to so many feature values and weights, fp64 is cheap, and all layouts give the same result.
FP64_NUMBERS, FP64_WEIGHTS = 5e7, 1e6
# L-BFGS keeps two copies of the weights for each of so many steps, as far as these bytes allow.
HISTORY, HISTORY_BYTES = 20, 2**28


def probe_progress(probes: int = 1) -> Progress:
    """Show the progress of so many probes, each of which fits every strength, and then the best."""
    return Progress("fitting", probes * (len(STRENGTHS) + 1) * ITERATIONS, "iterations")


class Probe:
    def __init__(
        self, rows: Tensor, labels: Tensor, classes: int, backend: Backend, progress: Progress
    ) -> None:
        """`labels` holds each row's class, or else a row of values."""
        self._progress = progress
        self._host = host = backend.host
        count = int(host.all_reduce(torch.tensor(len(rows))))
        width = rows.shape[1]
        self._is_ridge = labels.ndim == 2
        classes = labels.shape[1] if self._is_ridge else classes
        is_small = count * width <= FP64_NUMBERS and classes * width <= FP64_WEIGHTS
        dtype = torch.float64 if is_small else torch.float32
        rows = rows.to(dtype)
        self._mean = host.all_reduce(rows.sum(0)) / count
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
        if int(self._host.all_reduce(is_held_out.sum())) < max(2, self._weights.shape[1]):
            self._progress.add(len(STRENGTHS) * ITERATIONS)
        else:
            is_kept = ~is_held_out.to(self._device)
            for strength in STRENGTHS:  # Each fit starts from the one before.
                self._fit(self._rows[is_kept], self._labels[is_kept], strength)
                if (found := score()) > best[0]:
                    best = (found, strength, self._weights.clone())
        _, strength, self._weights = best
        self._fit(self._rows, self._labels, strength)
        return strength

    def predict(self, rows: Tensor) -> Tensor:
        """The logits, or the values."""
        turned = (rows - self._mean).to(self._axes.dtype) @ self._axes
        outputs = _logits(turned.to(self._device), self._weights.to(self._device)).cpu()
        return outputs * self._scale + self._offset if self._is_ridge else outputs

    def _fit(self, rows: Tensor, labels: Tensor, strength: float) -> None:
        count = max(1, int(self._host.all_reduce(torch.tensor(len(rows)))))
        length = max(1, min(ROWS_AT_ONCE, SCORES_AT_ONCE // self._weights.shape[1]))
        chunks = list(zip(rows.split(length), labels.split(length), strict=True))
        # L-BFGS works on weights in units that make the loss about equally curved along each axis.
        curvature = 2 if self._is_ridge else CURVATURE
        unit = (curvature * self._variances + 1 / (strength * count)).rsqrt()
        unit[-1] = curvature**-0.5  # The bias has no penalty.
        scaled = self._weights / unit
        loss_of = functional.mse_loss if self._is_ridge else functional.cross_entropy
        iterations_left = ITERATIONS

        def objective() -> Tensor:
            nonlocal iterations_left
            self._host.raise_if_stopped()
            if iterations_left > 1:
                iterations_left -= 1
                self._progress.add(1)
            torch.mul(scaled, unit, out=self._weights)
            weights = self._weights.to(self._device, copy=True).requires_grad_()
            total = torch.zeros((), dtype=weights.dtype)
            for some, truth in chunks:
                loss = loss_of(_logits(some, weights), truth, reduction="sum")
                loss.backward()
                total += loss.detach().cpu()
            assert weights.grad is not None
            total, gradient = self._host.all_reduce((total, weights.grad.cpu()))
            gradient[:-1] += self._weights[:-1] / strength
            scaled.grad = gradient.mul_(unit / count)
            return (total + self._weights[:-1].square().sum() / (2 * strength)) / count

        optimizer = torch.optim.LBFGS(
            [scaled],
            max_iter=ITERATIONS,
            history_size=max(2, min(HISTORY, HISTORY_BYTES // (2 * self._weights.nbytes))),
            tolerance_grad=1e-4,
            line_search_fn="strong_wolfe",
        )
        optimizer.step(objective)
        self._weights = scaled * unit
        self._progress.add(iterations_left)  # Most fits converge early.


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
    # With few classes, a CPU multiplies twice as fast in this transposed form.
    return torch.addmm(weights[-1, :, None], weights[:-1].T, rows.T).T
