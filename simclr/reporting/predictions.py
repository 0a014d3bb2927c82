"""The table of predictions that `simclr classify` and `simclr predict` write."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from simclr.data.collection import Collection
from simclr.model.head import Head, logits, strangeness
from simclr.reporting.tables import as_path, as_text

COLUMNS = ["path", "label", "confidence", "runner_up", "runner_up_confidence", "unfamiliar"]
PLACE = ["left", "top", "right", "bottom", "frame"]


def columns_for(images: Collection) -> list[str]:
    return COLUMNS + PLACE * (images.manifest.boxes is not None)


def prediction_rows(
    images: Collection, outputs: Tensor, classes: list[str], head: Head | None
) -> Iterator[list[Any]]:
    """`outputs` are the images' features, or without a head their logits."""
    probabilities = (logits(head, outputs) if head else outputs).softmax(1)
    confidences, guesses = (each.tolist() for each in probabilities.topk(min(2, len(classes))))
    unfamiliar: list[Any] = [""] * len(images)
    if head and "whitening" in head:
        unfamiliar = (strangeness(head, outputs) > 1).int().tolist()
    places = images.places()
    for index in range(len(images)):
        answers: list[Any] = [""] * 4
        for rank, guess in enumerate(guesses[index]):
            answers[2 * rank] = as_text(str(classes[guess]))
            answers[2 * rank + 1] = round(confidences[index][rank], 4)
        place = [] if places is None else places[index].tolist()
        yield [as_path(images.path(index)), *answers, unfamiliar[index], *place]
