"""What `simclr classify` tells its user, and how it takes back the labels that it has asked for."""

import math
import os
import re
import shlex
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from simclr import log
from simclr.config.schema import DataConfig
from simclr.data.collection import Collection
from simclr.data.images.picture import Array
from simclr.data.labels.classes import numbered_labels
from simclr.data.labels.table import Finder, Table
from simclr.errors import SettingsError, shortened
from simclr.evaluation.knn import ranked
from simclr.evaluation.lesson import Lesson
from simclr.evaluation.scores import UNSTEADINESS, Predictions
from simclr.evaluation.splits import Labels
from simclr.files import is_unedited_output
from simclr.model.head import Head, logits, strangeness
from simclr.reporting.gallery import Gallery, Row, Section
from simclr.reporting.measures import describe_recall
from simclr.reporting.predictions import columns_for, prediction_rows
from simclr.reporting.tables import as_path, as_text, writing_csv

LABEL_NEXT = "label_next.csv"
ANSWERS = "labels-{}.csv"  # A list that has been filled in is kept under this name.
ROOT = ".root"  # This file says whose images the lists name, since many have a 1.jpg.
AS_WRITTEN = DataConfig(
    label_column="label", split_column="none", group_column="none", label_type="classes"
)
SHOWN, SHOWN_OF_A_CLUSTER, PROPOSED_OUTLIERS = 24, 8, 10
ROWS_AT_ONCE = 4096


def with_answers(images: Collection, out: Path) -> tuple[list[str], Tensor]:
    """The classes and the labels, with those that the user has written into the lists in `out`."""
    names = [*images.classes, ""]
    texts = [""] * len(images) if images.labels is None else [names[n] for n in images.labels]
    lists = list(_kept_answers(out).values())
    if _is_filled_in(out / LABEL_NEXT):
        lists.append(out / LABEL_NEXT)
    root = os.fsencode(images.sources[0].root.resolve())
    if lists and (out / ROOT).exists() and (out / ROOT).read_bytes() != root:
        raise SettingsError(
            f"{lists[0]} labels the images of another data.root. Name another out. If the images "
            f"have only moved, delete {out / ROOT}."
        )
    index_of = {images.title(index): index for index in range(len(images) if lists else 0)}

    def name(cell: str) -> str | None:
        return next((each for each in (cell, cell.removeprefix("./")) if each in index_of), None)

    for path in lists:
        found = Table(path.read_bytes(), path, AS_WRITTEN).read(Finder(name))
        if found is None:
            raise SettingsError(f"{path} names none of these images. Move it, or name another out.")
        cells = zip(found.names, found.labels or [], strict=False)
        answers = {image: label for image, label in cells if image and label}
        for image, label in answers.items():
            texts[index_of[image]] = label
        passed_over = [note for note in found.notes if note.startswith("passed over")]
        log.row("labels", "; ".join([f"{len(answers):,} from {path}", *passed_over]))
    _, classes, numbers = numbered_labels(texts, images.manifest.splits[images.rows], "classes")
    return classes, torch.from_numpy(numbers)


def _kept_answers(out: Path) -> dict[int, Path]:
    found = (re.fullmatch(ANSWERS.format(r"(\d+)"), path.name) for path in out.glob("*.csv"))
    return dict(sorted((int(match[1]), out / match[0]) for match in found if match))


def _is_filled_in(path: Path) -> bool:
    return path.exists() and not is_unedited_output(path)


def _propose(images: Collection, reasons: Row, out: Path) -> str:
    """Write the list of images to label, and return a sentence that says what to do with it."""
    path = out / LABEL_NEXT
    if _is_filled_in(path):
        kept = out / ANSWERS.format(max(_kept_answers(out), default=0) + 1)
        path.rename(kept)
        log.row("labels", f"your {LABEL_NEXT} is now {kept}")
    (out / ROOT).write_bytes(os.fsencode(images.sources[0].root.resolve()))
    with writing_csv(path, ["path", "label", "reason"]) as table:
        table.writerows([as_path(images.title(n)), "", as_text(reasons[n])] for n in reasons)
    return f"Next, fill in the label column of {path}, and run the same command again."


def without_labels(lesson: Lesson, head: Head, out: Path) -> Gallery:
    sample = lesson.unlabelled
    found = lesson.clusters(None)
    typical = {own[0]: f"typical of {len(own) / len(sample):.1%} of the images" for own in found}
    strangest = _strangest_first(lesson, head)
    odd = strangest[np.isin(strangest, np.setdiff1d(sample, list(typical)))]
    count = min(PROPOSED_OUTLIERS, len(sample) // 10)
    reasons = typical | dict.fromkeys(odd[:count], "an outlier")
    next_step = _propose(lesson.images, reasons, out)
    # The others lie evenly from a cluster's centre to its edge, and so show how pure it is.
    spread = (own[:: math.ceil(len(own) / SHOWN_OF_A_CLUSTER)] for own in found)
    rows = [{index: typical.get(index, "") for index in own} for own in spread]
    text = f"Each row is a cluster, the largest first. Its first image is in {LABEL_NEXT}."
    summary = "There is no classifier yet, since it needs labels of two classes."
    sections = [Section("Clusters", text, rows), _outliers(strangest)]
    return Gallery("What to label", [summary, next_step], sections)


def with_labels(lesson: Lesson, head: Head, held_out: Array, out: Path) -> Gallery:
    """Also write the predictions. `held_out` has the labelled images' cross-validated logits."""
    images = lesson.images
    labels = lesson.labels
    assert labels is not None
    others = np.flatnonzero(~images.has_label)
    guesses: Counter[int] = Counter()
    with writing_csv(out / "predictions.csv", columns_for(images)) as table:
        for some in _chunks(others):
            rows = torch.from_numpy(lesson.features(some))
            table.writerows(prediction_rows(images.subset(some), rows, labels.classes, head))
            guesses.update(logits(head, rows).argmax(1).tolist())

    cross_validated = predictions_of(labels, held_out)
    scored = cross_validated
    method = "by cross-validation" + ("" if images.manifest.groups is None else " by group")
    if len(lesson.tested):
        tested = _of_each(lesson, lesson.tested, lambda rows: logits(head, rows))
        scored = predictions_of(Labels.of(images.subset(lesson.tested)), tested)
        method = "from your validation or test split"
    result = scored.summary() if len(set(scored.targets)) > 1 else {}
    summary = ["The accuracy and confidence are unknown. Label two images or groups of each class."]
    if result:
        low, high = result["balanced_accuracy_low"], result["balanced_accuracy_high"]
        summary = [
            f"Expect a balanced accuracy of {result['balanced_accuracy']:.1%} ({low:.1%} to "
            f"{high:.1%}). That is measured on {len(scored):,} labelled images, {method}.",
            *describe_recall(result),
        ]
        if missing := [name for name in labels.classes if name not in result["recall"]]:
            names = shortened(", ".join(missing))
            summary.append(f"That leaves out the classes with too few labels: {names}.")
    summary += [
        f"Wrote {len(others):,} labels to {out / 'predictions.csv'}. For other images, run: "
        f"simclr predict weights={shlex.quote(str(out))} data.root=NEW"
    ]
    doubted = _doubted(lesson, head, labels.classes)
    next_step = _propose(images, doubted, out)
    sections = [
        Section(
            "Labels that look wrong",
            "A classifier that has not seen these labels disagrees with them. The surest is first.",
            [_suspects(lesson, cross_validated)],
        ),
        Section(
            "What to label next",
            f"The classifier is unsure of these. {LABEL_NEXT} lists them in the same order.",
            [doubted],
        ),
        _outliers(_strangest_first(lesson, head)),
    ]
    table = _table_of_classes(labels, result.get("recall", {}), guesses)
    return Gallery("Classifier", summary + [next_step] * bool(doubted), sections, table)


def predictions_of(labels: Labels, scores: Array) -> Predictions:
    """Of the rows that are not NaN."""
    scored = np.flatnonzero(~np.isnan(scores[:, 0]))
    outputs = ranked(torch.from_numpy(scores[scored]), torch.from_numpy(labels.numbers[scored]))
    return Predictions(labels, scored, outputs.numpy(), len(scores), UNSTEADINESS["linear"])


def _table_of_classes(
    labels: Labels, recall: dict[str, float], guesses: Counter[int]
) -> list[list[str]]:
    taught = Counter(labels.numbers.tolist())
    rows = [["Class", "Labels", "Recall", "Predictions"]]
    for number, name in enumerate(labels.classes):
        share = f"{recall[name]:.0%}" if name in recall else ""
        rows.append([name, f"{taught[number]:,}", share, f"{guesses[number]:,}"])
    return rows


def _doubted(lesson: Lesson, head: Head, classes: list[str]) -> Row:
    proposed = np.array([members[0] for members in lesson.clusters(head)], np.int64)
    guesses = _of_each(lesson, proposed, lambda rows: logits(head, rows).topk(2).indices)
    reasons = (f"{classes[first]} or {classes[second]}" for first, second in guesses)
    return dict(zip(proposed, reasons, strict=True))


def _suspects(lesson: Lesson, scored: Predictions) -> Row:
    assert lesson.labels is not None
    classes = lesson.labels.classes
    confidences = scored.outputs[:, 2]
    wrong = np.flatnonzero((scored.guesses != scored.targets) & (confidences > 0.5))
    return {
        lesson.labelled[scored.images[row]]: f"{classes[scored.targets[row]]}, but looks like "
        f"{classes[scored.guesses[row]]} ({confidences[row]:.0%})"
        for row in wrong[np.argsort(-confidences[wrong])][:SHOWN]
    }


def _strangest_first(lesson: Lesson, head: Head) -> Array:
    every = np.arange(len(lesson.images))
    return np.argsort(-_of_each(lesson, every, lambda rows: strangeness(head, rows)))


def _outliers(strangest: Array) -> Section:
    furthest = strangest[: min(SHOWN, len(strangest) // 10)]
    text = "These are least like the others. They may be of a rare class, or not belong here."
    return Section("Outliers", text, [dict.fromkeys(furthest, "")])


def _of_each(lesson: Lesson, indices: Array, compute: Callable[[Tensor], Tensor]) -> Array:
    parts = [compute(torch.from_numpy(lesson.features(some))) for some in _chunks(indices)]
    return torch.cat(parts).numpy()


def _chunks(indices: Array) -> list[Array]:
    return np.array_split(indices, 1 + len(indices) // ROWS_AT_ONCE)
