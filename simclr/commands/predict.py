"""`simclr predict`: a label for each image, from a classifier or from a backbone's neighbours."""

import dataclasses
import functools
from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor

from simclr import log
from simclr.commands.context import Context, command
from simclr.config.commands import PredictConfig
from simclr.data.collection import describe_splits, joined
from simclr.errors import RunError, SettingsError
from simclr.evaluation.features import Extractor
from simclr.evaluation.knn import Neighbours
from simclr.files import is_unedited_output
from simclr.reporting.tables import as_path, as_text, writing_csv
from simclr.runs.outputs import is_list_of_skipped

COLUMNS = ["path", "label", "confidence"]
Probabilities = Callable[[Tensor], Tensor]  # It turns a model's outputs into a row for each image.


@command
def predict(context: Context) -> None:
    config = context.settings(PredictConfig)
    weights = context.weights
    if config.out and not config.out.lower().endswith(".csv"):
        raise SettingsError(f"out={config.out} must name a .csv file.")
    if "data.root" not in context.request.overrides:
        raise SettingsError("Say which images to label, with data.root=FOLDER.")
    if not (weights.classifier or config.data.val_root):
        raise SettingsError(
            f"{weights.source} has no classes. Add data.val_root=LABELLED, whose nearest images "
            "then vote, or name the classifier folder of `simclr eval protocol=finetune`."
        )
    files = {"{out}": is_unedited_output, "{stem}.skipped.tsv": is_list_of_skipped}
    out = context.output("predictions.csv", files)
    splits = context.open_images(dataclasses.replace(config.data, val_root=None), every_split=True)
    images = joined(splits.values())
    model = weights.backbone() if config.data.val_root else weights.whole_model()
    extractor = context.extractor(model, weights.spec)
    if weights.classifier and not config.data.val_root:
        classes = weights.classifier[0]
        probabilities: Probabilities = functools.partial(torch.softmax, dim=1)
    else:
        classes, probabilities = _by_neighbours(context, config, extractor)

    count = 0
    with writing_csv(out, COLUMNS) if context.backend.rank == 0 else nullcontext() as table:
        for outputs, positions, _ in extractor.stream(images):
            count += len(outputs)
            if table is None or not len(outputs):
                continue
            confidences, guesses = probabilities(outputs).max(1)
            rows = zip(positions.tolist(), guesses.tolist(), confidences.tolist(), strict=True)
            for position, guess, confidence in rows:
                label = as_text(str(classes[guess]))
                table.writerow([as_path(images.name(position)), label, round(confidence, 4)])
        if not count:
            raise RunError("No image is readable. `simclr inspect` says why.")
    context.list_unreadable(extractor, out)
    log.info(f"Wrote {count:,} labels to {out}")


def _by_neighbours(
    context: Context, config: PredictConfig, extractor: Extractor
) -> tuple[list[str], Probabilities]:
    """All labelled images of data.val_root vote, whatever their split."""
    data = dataclasses.replace(config.data, root=config.data.val_root, val_root=None)
    splits = context.open_splits(data, every_split=True)
    describe_splits(splits, "labels")
    references = joined(splits.values()).labelled()
    if references:
        context.check_images(references)
        references.require_classes("simclr predict")
    found = extractor.features(references) if references else None
    if references is None or found is None or not len(found.rows):
        raise SettingsError(
            f"data.val_root={data.root} has no readable images with labels. Point it at a folder "
            "for each class, or at a list with a label column."
        )

    def probabilities(queries: Tensor) -> Tensor:
        neighbours = Neighbours(queries, config.knn.neighbours)
        neighbours.add(found.rows, references.labels_at(found.positions))
        return neighbours.votes(slice(None), len(references.classes), config.knn.temperature)

    return references.classes, probabilities
