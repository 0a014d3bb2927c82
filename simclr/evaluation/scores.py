"""How good some predictions are, and the statistics that tell a real difference from chance.

Intervals and tests come from the jackknife: the score is computed again without each group in
turn, and the spread of those scores gives its variance. `benchmarks/calibration.py` checks both.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from simclr.data.images.picture import Array
from simclr.errors import RunError
from simclr.evaluation.splits import Labels
from simclr.reporting.measures import MEASURES

# More groups than this are left out several at a time. Some measures take long to compute.
BLOCKS = {"classes": 100, "tags": 20, "numbers": 50}
# Other references would give other predictions, which the jackknife of the queries cannot see.
# In a cross-validation, that adds about this share of its variance. Simulations gave the values.
UNSTEADINESS = {"knn": 0.4, "linear": 0.15}
SAME_IMAGES = (
    "Every reference is a copy of a query, so no labelled image is left to learn from. Keep each "
    "image in one split only."
)


class Spread(NamedTuple):
    error: float  # This is the standard error.
    freedom: float  # These are the degrees of freedom of Student's t.


@dataclass(frozen=True)
class Predictions:
    """There is a row for every query that could be read."""

    labels: Labels
    images: Array  # These are positions in `labels`, in ascending order.
    # For classes, these are the columns of `knn.ranked`. Otherwise they estimate `labels.values`.
    outputs: Array
    references: int = 0  # Each query had about so many.
    unsteadiness: float = UNSTEADINESS["knn"]
    copies: int = 0  # So many references were left out for having a query's pixels.

    def __len__(self) -> int:
        return len(self.images)

    @property
    def measure(self) -> str:
        """The name of the score that a verdict rests on. No constant guess can win it."""
        return MEASURES[self.labels.type]

    @property
    def targets(self) -> Array:
        return np.asarray(self.labels.numbers[self.images])

    @property
    def guesses(self) -> Array:
        return self.outputs[:, 0].astype(np.int64)

    def only(self, rows: Array) -> "Predictions":
        return dataclasses.replace(self, images=self.images[rows], outputs=self.outputs[rows])

    def require_any(self) -> "Predictions":
        if self.copies and not len(self):
            raise RunError(SAME_IMAGES)
        if not len(self):
            raise RunError("No image is readable. `simclr inspect` says why.")
        return self

    def score(self, measure: str | None = None) -> float:
        from sklearn import metrics  # It takes a second to import, which most commands can spare.

        if not len(self):
            return math.nan
        if measure == "top1":
            return float(np.mean(self.guesses == self.targets))
        if self.labels.values is None:
            right, counts = self._by_class()
            return float(np.mean(right / counts))
        truth = self.labels.values[self.targets]
        outputs = np.nan_to_num(self.outputs, posinf=0, neginf=0)
        if self.labels.type == "numbers":
            return float(metrics.r2_score(truth, outputs)) if len(self) > 1 else 0.0
        is_present = truth.any(0)
        if not is_present.any():
            return 0.0
        return float(metrics.average_precision_score(truth[:, is_present], outputs[:, is_present]))

    def summary(self) -> dict[str, Any]:
        """All that a result's file says of these predictions."""
        from sklearn.metrics import roc_auc_score

        found: dict[str, Any] = {self.measure: self.score()}
        found[f"{self.measure}_low"], found[f"{self.measure}_high"] = self.interval()
        if self.labels.type == "classes":
            found["top1"] = self.score("top1")
            found["low"], found["high"] = self.interval("top1")
            found["top5"] = float(self.outputs[:, 1].mean())
            names = [self.labels.classes[number] for number in np.unique(self.targets)]
            found["recall"] = dict(zip(names, np.divide(*self._by_class()).tolist(), strict=True))
            if len(names) == len(self.labels.classes) == 2:
                found["auroc"] = float(roc_auc_score(self.targets, self.outputs[:, 3]))
        return found | {"images": len(self)}

    def interval(self, measure: str | None = None) -> tuple[float, float]:
        """The 95% interval of a score."""
        from scipy.stats import t

        score = self.score(measure)
        error, freedom = self.spread(self.without_each_block(measure), self.unsteadiness, measure)
        if self.labels.type == "classes":
            # A class with few mistakes hides its variance. As in Price and Bonett's interval, two
            # right and two wrong answers are shared out among the classes.
            right, counts = self._by_class(as_one=measure == "top1")
            added = 2 / len(counts) * len(self) / len(np.unique(self.labels.groups[self.images]))
            plain = right / counts
            padded = (right + added) / (counts + 2 * added)
            hidden = (padded * (1 - padded) - plain * (1 - plain)) / (counts + 2 * added)
            error = math.sqrt(error**2 + hidden.sum() / len(counts) ** 2)
            score = float(padded.mean())
        margin = float(t.ppf(0.975, freedom)) * error
        least = -math.inf if self.labels.type == "numbers" else 0.0
        return max(least, score - margin), min(1.0, score + margin)

    def without_each_block(self, measure: str | None = None) -> Array:
        others = (self.only(self._blocks != block) for block in np.unique(self._blocks))
        return np.array([each.score(measure) if len(each) else 0 for each in others])

    def spread(self, replicates: Array, unsteadiness: float, measure: str | None = None) -> Spread:
        count = len(replicates)
        squares = (replicates - replicates.mean()) ** 2
        if squares.sum() < 1e-20:
            return Spread(0.0, max(1, count - 1))
        variance = squares.sum() * (count - 1) / count
        queries_for_a_reference = min(1.25, len(self) / max(1, self.references))
        variance *= 1 + unsteadiness * queries_for_a_reference**2 * self._imbalance(measure)
        # Where a few blocks give most of the variance, it is known no better than from those few.
        freedom = min(count - 1, 3 * squares.sum() ** 2 / (squares**2).sum())
        return Spread(math.sqrt(variance), freedom)

    def _imbalance(self, measure: str | None) -> float:
        """The variance within the classes, as a multiple of that with equal classes, up to 2.

        A rare class has few references too. Balanced accuracy feels that more, and top-1 less.
        """
        if self.labels.type != "classes" or (score := self.score(measure)) in (0, 1):
            return 1
        right, counts = self._by_class()
        recall = right / counts
        weights = counts / len(self) if measure == "top1" else 1 / len(counts)
        within = (weights**2 * recall * (1 - recall) / counts).sum()
        return min(2, float(within / (score * (1 - score) / len(self))))

    @functools.cached_property
    def _blocks(self) -> Array:
        distinct, groups = np.unique(self.labels.groups[self.images], return_inverse=True)
        shuffled = np.random.default_rng(0).permutation(len(distinct))
        return np.asarray(shuffled[groups] % BLOCKS[self.labels.type])

    def _by_class(self, as_one: bool = False) -> tuple[Array, Array]:
        """The numbers of right guesses and of queries, for each class that has any."""
        classes = self.targets * (not as_one)
        counts = np.bincount(classes)
        return np.bincount(classes, self.guesses == self.targets)[counts > 0], counts[counts > 0]


def p_value(ours: Sequence[Predictions], theirs: Sequence[Predictions]) -> float:
    """How often two equally good models would differ by this much, in the mean of these scores."""
    from scipy.stats import t

    shared = functools.reduce(np.intersect1d, (each.images for each in (*ours, *theirs)))
    if not len(shared):
        return 1.0
    gain = 0.0
    replicates: Any = 0
    for sign, side in ((1, ours), (-1, theirs)):
        for each in side:
            paired = each.only(np.isin(each.images, shared))
            gain += sign * paired.score()
            replicates += sign * paired.without_each_block()
    error, freedom = paired.spread(replicates, max(UNSTEADINESS.values()))
    if not error:  # Every block gains alike, so each counts as one toss of a coin.
        return min(1.0, 2.0 ** (1 - len(replicates))) if abs(gain) > 1e-9 else 1.0
    return float(2 * t.sf(abs(gain) / error, freedom))


def paired_tests(ours: dict[str, Predictions], theirs: dict[str, Predictions]) -> dict[str, float]:
    """The p-value of each classifier, such as "knn", and under "both" that of their mean."""
    found = {name: p_value([ours[name]], [theirs[name]]) for name in ours}
    return found | {"both": p_value(list(ours.values()), [theirs[name] for name in ours])}
