"""`simclr predict`: a label for each image, from a classifier or from a backbone's neighbours."""

import dataclasses
import functools
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import Tensor

from simclr.commands._shared import Setup, command
from simclr.config.schema import PredictConfig
from simclr.data.sources.base import Subset
from simclr.data.sources.index import build_index, describe_index, open_index
from simclr.errors import RunError, SettingsError
from simclr.evaluation.features import Extractor
from simclr.evaluation.knn import Neighbours
from simclr.reporting.tables import as_path, as_text, writing_csv

Probabilities = Callable[[Tensor], Tensor]  # from the model's outputs to a row for each image


@command
def predict(setup: Setup) -> None:
    config = setup.settings(PredictConfig)
    weights = setup.weights
    out = Path(config.out or "predictions.csv")
    if out.suffix.lower() != ".csv":
        raise SettingsError(f"out={out} must name a .csv file.")
    if "data.root" not in setup.request.typed:
        raise SettingsError("Say which images to label, with data.root=FOLDER.")
    if not (weights.classifier or config.data.val_root):
        raise SettingsError(
            f"{weights.source} has no classes. Add data.val_root=LABELLED, whose nearest images "
            "then vote, or name the classifier folder of `simclr eval protocol=finetune`."
        )
    sources = setup.open_images(dataclasses.replace(config.data, val_root=None), every_split=True)
    model = weights.backbone() if config.data.val_root else weights.whole_model()
    extractor = setup.extractor(model, weights.spec, config.train, config.data)
    if weights.classifier and not config.data.val_root:
        classes = weights.classifier[0]
        probabilities: Probabilities = functools.partial(torch.softmax, dim=1)
    else:
        classes, probabilities = _by_neighbours(setup, config, extractor)

    count = 0
    columns = ["path", "label", "confidence"]
    with writing_csv(out, columns) if setup.backend.rank == 0 else nullcontext() as table:
        for source in sources.values():
            for outputs, positions in extractor.stream(source):
                count += len(outputs)
                if table is None or not len(outputs):
                    continue
                confidences, guesses = probabilities(outputs).max(1)
                rows = zip(positions.tolist(), guesses.tolist(), confidences.tolist(), strict=True)
                for position, guess, confidence in rows:
                    label = as_text(str(classes[guess]))
                    table.writerow([as_path(source.name(position)), label, round(confidence, 4)])
        if not count:
            raise RunError("No image is readable. `simclr inspect` says why.")
    setup.list_unreadable(extractor, out)
    setup.log.info(f"Wrote {count:,} labels to {out}")


def _by_neighbours(
    setup: Setup, config: PredictConfig, extractor: Extractor
) -> tuple[list[str], Probabilities]:
    """All labelled images of data.val_root vote, whatever their split."""
    host = setup.backend.host
    data = dataclasses.replace(config.data, root=config.data.val_root, val_root=None)
    index = host.from_first_rank(lambda: build_index(data, host.working_alone, every_split=True))
    for line in describe_index(index, data):
        setup.log.row("labels", line)
    sources = [each for each in open_index(index, data).values() if each.labels is not None]
    classes = sorted({name for source in sources for name in source.classes})
    references = []
    for source in sources:
        assert source.labels is not None
        labelled = Subset.of(source, (source.labels >= 0).nonzero()[0], classes)
        rows, positions = extractor.features(labelled)
        references.append((rows, labelled.labels_at(positions)))
    if not sum(len(rows) for rows, _ in references):
        raise SettingsError(
            f"data.val_root={data.root} has no readable images with labels. Point it at a folder "
            "for each class, or at a list with a label column."
        )

    def probabilities(queries: Tensor) -> Tensor:
        neighbours = Neighbours(queries, config.knn.neighbours)
        for rows, labels in references:
            neighbours.add(rows, labels)
        return neighbours.votes(slice(None), len(classes), config.knn.temperature)

    return classes, probabilities
