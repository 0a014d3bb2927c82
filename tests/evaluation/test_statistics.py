"""Folds, intervals and the paired test. benchmarks/calibration.py is the full simulation."""

import numpy as np
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score

from benchmarks import calibration
from simclr.evaluation.probe import Probe
from simclr.evaluation.scores import Predictions, p_value
from simclr.evaluation.splits import Labels


def answers(labels, guesses, images=None):
    images = np.arange(len(guesses)) if images is None else images
    outputs = np.column_stack([guesses, np.ones((len(guesses), 3))])
    return Predictions(labels, images, outputs[images], references=10**6)


def two_classes(count, images_in_a_group=1):
    groups = np.arange(count) // images_in_a_group
    return Labels(groups % 2, groups, ["a", "b"])


@pytest.mark.parametrize("images_in_a_group", [1, 3])
def test_each_image_is_a_query_once_and_its_group_is_no_reference(images_in_a_group):
    labels = two_classes(120, images_in_a_group)
    folds = labels.crossed(np.arange(120), seed=0)
    assert sorted(np.concatenate([fold.queries for fold in folds])) == list(range(120))
    for references, queries in folds:
        assert len(references) + len(queries) == 120 and labels.numbers[queries].mean() == 0.5
        assert not set(labels.groups[references]) & set(labels.groups[queries])
    assert set(labels.crossed(np.arange(120), seed=1)[0].queries) != set(folds[0].queries)


def test_balanced_accuracy_is_scikit_learns():
    generator = np.random.default_rng(0)
    truth, guesses = generator.choice(3, (2, 200), p=[0.8, 0.15, 0.05])
    found = answers(Labels(truth, np.arange(200), list("abc")), guesses)
    assert found.score() == pytest.approx(balanced_accuracy_score(truth, guesses))


def test_a_score_without_mistakes_still_has_an_interval():
    labels = two_classes(40)
    low, high = answers(labels, labels.numbers).interval()
    assert 0.85 < low < 0.93 and high == 1


def test_the_paired_test_counts_groups_and_only_the_images_that_both_have():
    def p_of(labels, images=None):
        worse = np.where(np.arange(200) < 20, 1 - labels.numbers, labels.numbers)
        return p_value([answers(labels, labels.numbers)], [answers(labels, worse, images)])

    assert p_of(two_classes(200)) < 0.001
    assert p_of(two_classes(200, images_in_a_group=10)) > 0.1
    assert p_of(two_classes(200), np.arange(20, 200)) == 1


def test_equally_good_features_seldom_differ_and_their_intervals_hold():
    case = calibration.CASES["150 groups of 4, 4 to 1, a given split"]
    found = calibration.rates(case, draws=200, with_probe=False)
    assert found["wrong verdicts"] <= 0.08  # 200 draws know a rate of 5% to within 3 points.
    assert 0.92 <= found["knn balanced_accuracy"] <= 0.98


def test_the_simulations_solver_finds_the_probes_answers(monkeypatch):
    features, _ = calibration.draw(calibration.CASES["4 equal classes, a given split"], seed=0)
    own = features.by_linear_probe()
    monkeypatch.setattr(Probe, "_fit", calibration.fit_by_newton)
    assert (features.by_linear_probe().guesses == own.guesses).all()


def test_a_feature_that_no_reference_varies_in_has_no_say():
    features, _ = calibration.draw(calibration.CASES["4 equal classes, a given split"], seed=0)
    stream = features.stream
    references = features.folds.folds[0].references

    def with_a_column(numbers):
        for some in stream(numbers):
            column = torch.from_numpy(np.where(np.isin(some.positions, references), 0.1, 7))
            yield some._replace(rows=torch.column_stack([some.rows, column]).float())

    plain = features.by_linear_probe().score()
    features.stream = with_a_column
    assert features.by_linear_probe().score() == pytest.approx(plain, abs=0.01)
