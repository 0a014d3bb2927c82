"""The classifier's method, on features whose classes and noise are known."""

import numpy as np
import pytest
import torch

from simclr.evaluation import self_training
from simclr.evaluation.proposals import weighted_clusters
from simclr.evaluation.splits import Labels
from simclr.model.head import logits, strangeness

CLASSES, WIDTH = 6, 96
CENTRES = 3.2 * np.eye(CLASSES, WIDTH)


def drawn(counts, seed):
    targets = np.repeat(np.arange(CLASSES), counts)
    noise = np.random.default_rng(seed).normal(size=(len(targets), WIDTH))
    return (CENTRES[targets] + noise).astype(np.float32), targets


def recall(head):
    rows, targets = drawn(500, seed=1)
    guesses = logits(head, torch.from_numpy(rows)).argmax(1).numpy()
    return np.bincount(targets, guesses == targets) / 500


def fit(labelled, unlabelled, seed=2):
    return self_training.fit_head(*drawn(labelled, seed), CLASSES, drawn(unlabelled, seed + 50)[0])


def test_unlabelled_images_teach_even_if_their_classes_are_unequal():
    def score(unlabelled):
        return np.mean([recall(fit(5, unlabelled, seed)).mean() for seed in range(2, 6)])

    assert score(300) > score(0) + 0.05
    assert score([1000, 450, 200, 90, 40, 20]) > score(0)


def test_more_labels_in_two_classes_take_nothing_from_the_others():
    even, uneven = recall(fit(40, 0)), recall(fit([1000, 1000, 40, 40, 40, 40], 0))
    assert uneven[2:].mean() > even[2:].mean() - 0.05 and uneven.mean() >= even.mean()


def test_confidence_is_the_chance_of_being_right():
    rows, targets = drawn(20, seed=3)
    labels = Labels(targets, np.arange(len(rows)), list("abcdef"))

    def head_of(references):
        return self_training.fit_head(rows[references], targets[references], CLASSES, rows[:0])

    held_out = self_training.held_out_scores(
        labels, lambda own, asked: logits(head_of(own), torch.from_numpy(rows[asked]))
    )
    factor = self_training.calibration(held_out, targets)
    new, truth = drawn(500, seed=4)
    best = (factor * logits(head_of(slice(None)), torch.from_numpy(new))).softmax(1).max(1)
    assert best.values.mean() == pytest.approx(np.mean(best.indices.numpy() == truth), abs=0.06)


def test_a_fold_never_learns_from_its_own_group_nor_asks_about_a_class_that_it_lacks():
    targets = np.repeat([0, 1, 0, 1, 0, 1, 2], 4)
    labels = Labels(targets, np.arange(28) // 4, list("abc"))

    def scores_of(references, queries):
        assert not set(labels.groups[references]) & set(labels.groups[queries])
        return np.zeros((len(queries), 3))

    scores = self_training.held_out_scores(labels, scores_of)
    assert np.isnan(scores[:, 0]).tolist() == (targets == 2).tolist()


@pytest.mark.parametrize("count", [10, 300])
def test_few_new_images_of_the_collections_kind_are_unfamiliar_and_others_all_are(count):
    rows, _ = drawn(count, seed=5)
    head = self_training.fit_familiarity(rows, np.arange(len(rows)))
    new = torch.from_numpy(drawn(500, seed=6)[0])
    assert 0 < (strangeness(head, new) > 1).float().mean() < 0.05
    assert (strangeness(head, new + 1.5) > 1).all()


def test_proposals_are_varied_and_doubted():
    rows, targets = drawn(200, seed=7)
    doubts = np.where(targets < 2, 1, 0.01)
    proposed = [members[0] for members in weighted_clusters(rows, doubts)]
    assert len(set(proposed)) == 100
    assert np.bincount(targets[proposed])[:2].min() > 30
