"""From the features of a few labelled images and many others to a calibrated classifier.

A class-balanced ridge regression labels the other images, and then learns from its own labels too.
With few labels it beats logistic regression, and it needs no iterations. The constants were chosen
on images held out of train/, in the domains of docs/results.md.
"""

from collections.abc import Callable

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax
from sklearn.linear_model import Ridge
from sklearn.model_selection import GroupKFold

from simclr.data.images.picture import Array
from simclr.distributed.launch.watchdog import heartbeat
from simclr.evaluation.splits import FOLDS, Labels
from simclr.model.head import Head, strangeness

PENALTY = 0.35  # This is relative to the total variance of the features.
SHARPNESS = 20  # It turns the regression's scores into the logits that weigh its own labels.
# The labels that it gives to one class together weigh at most as much as so many true ones. Those
# of a rare class get no more weight for being few, since they are the likeliest to be wrong.
MAX_TRUST = 30
UNCALIBRATED = 7  # This is a typical factor from scores to logits, for when no fold can tell.
SHRINKAGE = 0.3  # This share of the mean variance is added in every direction.
FAMILIAR = 0.98  # This share of the collection's own kind of images counts as familiar.
TINY = 1e-12


def fit_head(labelled: Array, targets: Array, classes: int, unlabelled: Array) -> Head:
    """Its outputs are scores, which a `calibration` turns into logits."""
    penalty = PENALTY * float(labelled.var(0).sum()) + TINY

    def regression(rows: Array, targets: Array, trust: Array) -> Ridge:
        heartbeat()
        balanced = trust / np.bincount(targets, trust)[targets].clip(TINY)
        one_hot = (targets[:, None] == np.arange(classes)).astype(rows.dtype)
        return Ridge(penalty).fit(rows, one_hot, balanced * trust.sum() / balanced.sum())

    trust = np.ones(len(targets))
    model = regression(labelled, targets, trust)
    if len(unlabelled):
        shares = softmax(SHARPNESS * model.predict(unlabelled), axis=1)
        guesses = shares.argmax(1)
        leads = lead_over_runner_up(shares)
        leads /= (np.bincount(guesses, leads) / MAX_TRUST).clip(1)[guesses]
        rows = np.concatenate([labelled, unlabelled])
        model = regression(rows, np.append(targets, guesses), np.append(trust, leads))
    weight = torch.tensor(model.coef_)
    return {"weight": weight, "bias": torch.tensor(model.intercept_).to(weight)}


def lead_over_runner_up(probabilities: Array) -> Array:
    second, first = np.partition(probabilities, -2, axis=1)[:, -2:].T
    return np.asarray(first - second)


def held_out_scores(labels: Labels, scores_of: Callable[[Array, Array], Array]) -> Array:
    """Cross-validate by group. A row stays NaN if no other fold has an image of its class."""
    scores = np.full((len(labels.numbers), len(labels.classes)), np.nan, np.float32)
    for fold in labels.crossed(np.arange(len(scores)), seed=0):
        can_be_right = np.isin(labels.numbers[fold.queries], labels.numbers[fold.references])
        if can_be_right.any():
            asked = fold.queries[can_be_right]
            scores[asked] = scores_of(fold.references, asked)
    return scores


def calibration(held_out: Array, targets: Array) -> float:
    """The factor from scores to logits under which the held-out labels are likeliest."""
    is_scored = ~np.isnan(held_out[:, 0])
    scores = held_out[is_scored]
    if len(scores) < FOLDS or len(set(targets[is_scored])) < 2:
        return UNCALIBRATED

    def loss(factor: float) -> float:
        logarithms = log_softmax(factor * scores, axis=1)
        of_targets = logarithms[np.arange(len(scores)), targets[is_scored]]
        # One more image of any class keeps a few right answers from claiming certainty.
        return -float(of_targets.sum() + logarithms.mean())

    return float(f"{minimize_scalar(loss, bounds=(0.1, 100), method='bounded').x:.3g}")


def fit_familiarity(rows: Array, groups: Array) -> Head:
    """A Mahalanobis distance, whose limit comes from groups that its fit has not seen."""
    if len(np.unique(groups)) < FOLDS:
        groups = np.arange(len(rows))
    features = torch.from_numpy(rows)
    folds = GroupKFold(min(FOLDS, len(rows))).split(rows, groups=groups) if rows[1:].size else []
    distances = [strangeness(_whitened(features[own]), features[other]) for own, other in folds]
    limit = np.quantile(torch.cat(distances), FAMILIAR, method="higher") if distances else 1
    fitted = _whitened(features)
    return fitted | {"whitening": fitted["whitening"] / max(float(limit), TINY)}


def _whitened(features: torch.Tensor) -> Head:
    heartbeat()
    covariance = features.T.cov(correction=0).double()
    covariance.diagonal().add_(SHRINKAGE * covariance.diag().mean() + TINY)
    whitening = torch.linalg.cholesky(covariance).inverse().T
    return {"mean": features.mean(0), "whitening": whitening.to(features)}
