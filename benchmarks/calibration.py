"""How often the verdict errs, and how often an interval holds, where the truth is known.

python -m benchmarks.calibration   # 1,000 draws of each case, in about an hour of one core

Two sets of features are equally good: they share part of their noise, as a run and its start do.
An interval should hold the mean score of all draws, which is what the method gives on such data.
The probe is fitted by Newton's method, which finds the same weights in a fifth of the time.
"""

import argparse
from typing import Any, NamedTuple, cast
from unittest import mock

import numpy as np
import torch
from scipy.special import softmax

from simclr import log
from simclr.config.schema import KnnConfig
from simclr.distributed.backends.cpu import CpuBackend
from simclr.distributed.host import HostChannel
from simclr.distributed.launch.placement import Placement
from simclr.evaluation.features import Encoded
from simclr.evaluation.predictions import Features
from simclr.evaluation.probe import Probe
from simclr.evaluation.scores import paired_tests
from simclr.evaluation.splits import Fold, Folds, Labels
from simclr.reporting.verdict import outcome

WIDTH = 12


class Case(NamedTuple):
    shares: tuple[float, ...]  # These are the chances of a group's class.
    groups: int
    images_in_a_group: int
    has_given_split: bool
    signal: float = 1.6


CASES = {
    "4 equal classes, cross-validated": Case((0.25,) * 4, 200, 1, False),
    "9 to 1, cross-validated": Case((0.9, 0.1), 400, 1, False),
    "50 groups of 5, cross-validated": Case((0.5, 0.5), 50, 5, False),
    "100 groups of 4, 4 to 1, cross-validated": Case((0.8, 0.2), 100, 4, False),
    "4 equal classes, a given split": Case((0.25,) * 4, 600, 1, True),
    "9 to 1, a given split": Case((0.9, 0.1), 900, 1, True),
    "150 groups of 4, 4 to 1, a given split": Case((0.8, 0.2), 150, 4, True),
}


def fit_by_newton(probe: Probe, rows: Any, labels: Any, strength: float, _: float) -> None:
    inputs = np.column_stack([rows, np.ones(len(rows))])
    weights = probe._weights.numpy().copy()
    width, classes = weights.shape
    truth = np.eye(classes)[labels.numpy()]
    # Without a slight penalty, all biases could shift alike, and no step would be the only one.
    penalty = np.append(np.full(width - 1, 1 / strength), 1e-6).repeat(classes)
    for _ in range(30):
        shares = softmax(inputs @ weights, axis=1)
        gradient = (inputs.T @ (shares - truth)).ravel() + penalty * weights.ravel()
        if abs(gradient).max() < 1e-5 * len(rows):
            break
        weighted = (inputs[:, :, None] * shares[:, None]).reshape(len(rows), -1)
        within_classes = (weighted.T @ inputs).repeat(classes, 1)
        within_classes *= np.tile(np.eye(classes), (width, width))
        hessian = within_classes - weighted.T @ weighted + np.diag(penalty)
        weights -= np.linalg.solve(hessian, gradient).reshape(width, classes)
    probe._weights = torch.from_numpy(weights)


def draw(case: Case, seed: int) -> list[Features]:
    generator = np.random.default_rng(seed)
    of_group = generator.choice(len(case.shares), case.groups, p=case.shares)
    groups = np.repeat(np.arange(case.groups), case.images_in_a_group)
    labels = Labels(of_group[groups], groups, list(map(str, range(len(case.shares)))))
    numbers = np.arange(len(groups))
    if case.has_given_split:
        found = [Fold(numbers[groups % 3 > 0], numbers[groups % 3 == 0])]
    else:
        found = labels.crossed(numbers, seed)
    folds = Folds(cast(Any, None), labels, found, seed)

    def noise() -> Any:
        of_groups = generator.normal(size=(case.groups, WIDTH))[groups]
        return (of_groups + generator.normal(size=of_groups.shape)) / 2

    shared = case.signal * np.eye(WIDTH)[labels.numbers] + noise()
    backend = CpuBackend(Placement(), HostChannel())
    positions = torch.from_numpy(numbers)
    both = (Encoded(torch.from_numpy(shared + noise()), positions, positions) for _ in range(2))
    return [Features.held(folds, every, backend) for every in both]


def rates(case: Case, draws: int, with_probe: bool = True) -> dict[str, float]:
    """The share of wrong verdicts, and for each method and measure the intervals that hold."""
    errors = 0
    scores: dict[str, list[tuple[float, ...]]] = {}
    for seed in range(draws):
        ours, theirs = (
            {"knn": each.by_knn(KnnConfig())}
            | ({"linear": each.by_linear_probe()} if with_probe else {})
            for each in draw(case, seed)
        )
        gains = {method: ours[method].score() - theirs[method].score() for method in ours}
        errors += outcome(gains, paired_tests(ours, theirs)) != "no clear difference"
        for method in ours:
            for measure in ("balanced_accuracy", "top1"):
                scores.setdefault(f"{method} {measure}", []).extend(
                    (side[method].score(measure), *side[method].interval(measure))
                    for side in (ours, theirs)
                )
    found = {"wrong verdicts": errors / draws}
    for name, rows in scores.items():
        score, low, high = np.transpose(rows)
        found[name] = float(np.mean((low <= score.mean()) & (score.mean() <= high)))
    return found


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.calibration", description=__doc__)
    parser.add_argument("--draws", type=int, default=1000)
    draws = parser.parse_args().draws
    torch.set_num_threads(1)
    for name, case in CASES.items():
        # Only rank 0 would show the probes' progress.
        with log.of_rank(1, 2), mock.patch.object(Probe, "_fit", fit_by_newton):
            found = rates(case, draws)
        print(
            f"{name}: {', '.join(f'{key} {rate:.1%}' for key, rate in found.items())}", flush=True
        )


if __name__ == "__main__":
    main()
