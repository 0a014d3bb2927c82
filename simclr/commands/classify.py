"""`simclr classify`: from a few labels to a classifier, its predictions, and what to label next."""

import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from simclr import log
from simclr.commands import classification, fine_tuning
from simclr.commands.classification import LABEL_NEXT
from simclr.commands.context import Context, command
from simclr.config.commands import ClassifyConfig
from simclr.data.collection import Collection, Splits, joined
from simclr.data.images.picture import Array
from simclr.data.manifest import TEST, VAL
from simclr.evaluation.features import OnDisk
from simclr.evaluation.lesson import Lesson
from simclr.evaluation.self_training import UNCALIBRATED, held_out_scores
from simclr.evaluation.splits import FOLDS, labelled_images
from simclr.files import is_unedited_output
from simclr.model.head import Head
from simclr.model.timm_folder import HEAD_FILE, write_timm_folder
from simclr.runs.outputs import is_list_of_skipped, starts_with
from simclr.runs.weights import Weights

FILES = {
    "{out}/classifier/config.json": starts_with(f'.*"head": "{HEAD_FILE}"'),
    "{out}/predictions.csv": is_unedited_output,
    "{out}/index.html": is_unedited_output,
    "{out}/predictions.skipped.tsv": is_list_of_skipped,
    f"{{out}}/{LABEL_NEXT}": Path.is_file,  # Once it is filled in, it is read and kept.
}
ENOUGH_TO_FINE_TUNE = 20  # These are labels a class, on average.
MINUTES_ON_ACCELERATORS = 10


@command
def classify(context: Context) -> None:
    config = context.settings(ClassifyConfig)
    weights = context.weights
    # The classifier is a timm folder, which has timm's rounding, and records how to cut files.
    tiling = weights.spec.preprocessing.cutting(config.data.tile, config.data.pixel_size).tiling
    weights = replace(weights, spec=weights.spec.but(rounds_down=False, tiling=tiling))
    host = context.backend.host
    out = context.output("classified", FILES)
    splits = context.open_images(config.data, every_split=True)
    images, is_held_out = _with_roles(splits)
    images.require_classes("simclr classify")
    classes, labels = host.from_first_rank(lambda: classification.with_answers(images, out))
    images = replace(images, classes=classes, labels=labels.numpy() if classes else None)

    def embedded(weights: Weights) -> Lesson:
        extractor = context.extractor(weights.embedder(adds_own_features=True), weights.spec)
        found = extractor.features_on_disk(images, context.scratch_file(out))
        context.list_unreadable(extractor, out / "predictions.csv")
        return Lesson.of(images, found, is_held_out)

    began = time.monotonic()
    lesson = embedded(weights)
    an_image = host.broadcast_object(time.monotonic() - began) / len(images)
    held_out = None
    if _has_enough_to_fine_tune(context, config, lesson, an_image):
        held_out = _fine_tuning_if_better(context, weights, lesson)
    if held_out is not None:
        weights = _fine_tuned(context, weights, lesson, np.arange(len(lesson.labelled)))
        lesson = embedded(weights)
    with host.watchdog.allowing(3600):
        host.from_first_rank(lambda: _conclude(weights, lesson, held_out, out))


def _with_roles(splits: Splits) -> tuple[Collection, Array]:
    """All images, and which are held out: val and test, unless val has the only labels."""
    images = joined(splits.values())
    is_held_out = np.isin(images.manifest.splits[images.rows], (VAL, TEST))
    train, val = labelled_images(splits)
    if train or not val:
        return images, is_held_out
    is_val = np.isin(images.rows, splits["val"].rows)
    if images.labels is not None:  # Folders of data.root with other names are days or cameras.
        is_class = np.isin(images.labels, images.labels[is_val])
        images = replace(images, labels=np.where(is_class, images.labels, -1))
    return images, is_held_out & ~is_val


def _parts(weights: Weights, lesson: Lesson) -> tuple[Lesson, Lesson]:
    """With the features that the weights deliver, and with timm's own, which may be the same."""
    if weights.readout is None:
        return lesson, lesson
    width = len(weights.readout["weight"])
    return replace(lesson, columns=(0, width)), replace(lesson, columns=(width, None))


def _conclude(weights: Weights, lesson: Lesson, of_tuning: Array | None, out: Path) -> None:
    delivered, own = _parts(weights, lesson)
    head = delivered.familiarity()
    if lesson.labels is None:
        page = classification.without_labels(delivered, head, out)
    else:
        log.row("learning", f"from {len(lesson.labelled):,} labels, and from the other images")
        if of_tuning is not None:  # Its folds have been scored without teaching themselves.
            delivered = replace(delivered, unlabelled=lesson.unlabelled[:0])
        fitted, held_out = delivered.fit(of_tuning)
        head |= fitted
        classes = lesson.labels.classes
        weights = weights.with_heads(classes, head, own.fit()[0] if weights.readout else head)
        tensors = weights.whole_model().state_dict()
        write_timm_folder(tensors, weights.spec, out / "classifier", classes, weights.readout, head)
        page = classification.with_labels(delivered, head, held_out, out)
    page.write(out / "index.html", lesson.images, weights.spec.preprocessing)
    log.info(*page.summary, f"Look at {out / 'index.html'}")


def _has_enough_to_fine_tune(
    context: Context, config: ClassifyConfig, lesson: Lesson, an_image: float
) -> bool:
    labels = len(lesson.labelled)
    if lesson.labels is None or labels < ENOUGH_TO_FINE_TUNE * len(lesson.labels.classes):
        return False
    # The folds and the last run together train on each image FOLDS times an epoch.
    passes = FOLDS * labels * (fine_tuning.PASSES_AN_IMAGE + 1) + len(lesson.images)
    needed = passes * an_image / 60
    by_default = 0 if context.backend.device.type == "cpu" else MINUTES_ON_ACCELERATORS
    if needed > (config.train.minutes or by_default):
        log.row("advice", f"to try fine-tuning as well, add train.minutes={1.2 * needed + 1:.0f}")
        return False
    return True


def _fine_tuning_if_better(context: Context, weights: Weights, lesson: Lesson) -> Array | None:
    """Return its held-out scores if they beat those of the frozen backbone."""
    labels = lesson.labels
    assert labels is not None
    host = context.backend.host
    labelled = lesson.images.subset(lesson.labelled)

    def scores_of(references: Array, queries: Array) -> Array:
        tuned = _fine_tuned(context, weights, lesson, references)
        rows = context.extractor(tuned.embedder(), tuned.spec).features(labelled).rows.numpy()
        every = np.arange(len(labelled))
        again = Lesson(labelled, OnDisk(rows, every, every), every, every[:0], every[:0])
        return again.scores_of(references, queries)

    def score_of_frozen() -> float:
        scores = held_out_scores(labels, _parts(weights, lesson)[0].scores_of)
        return classification.predictions_of(labels, scores).score()

    frozen = host.from_first_rank(score_of_frozen)
    held_out = held_out_scores(labels, scores_of)
    tuned = host.broadcast_object(classification.predictions_of(labels, held_out).score())
    kept = "the fine-tuned backbone" if tuned > frozen else "the backbone as it is"
    log.row("chosen", f"{kept}: fine-tuning scores {tuned:.1%} against {frozen:.1%}")
    return held_out if tuned > frozen else None


def _fine_tuned(context: Context, weights: Weights, lesson: Lesson, references: Array) -> Weights:
    assert lesson.labels is not None
    classes = lesson.labels.classes

    def heads() -> list[Head]:
        fitted = (part.head_of(references) for part in _parts(weights, lesson))
        return [{name: UNCALIBRATED * head[name] for name in head} for head in fitted]

    start = weights.with_heads(classes, *context.backend.host.from_first_rank(heads))
    log.row("training", f"fine-tuning on {len(references):,} images")
    images = lesson.images.subset(lesson.labelled[references]).with_classes(classes)
    return fine_tuning.in_memory(context, start, images)
