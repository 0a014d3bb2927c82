"""`simclr predict`: a label for each image, from a classifier or from a backbone and labels."""

import dataclasses
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from simclr import log
from simclr.commands.context import Context, command
from simclr.config.commands import PredictConfig
from simclr.data.collection import describe_splits, joined
from simclr.data.sources.folder import MAPS
from simclr.errors import RunError, SettingsError
from simclr.evaluation.features import Extractor
from simclr.evaluation.lesson import Lesson
from simclr.files import is_unedited_output
from simclr.model.head import Head, logits
from simclr.reporting import maps
from simclr.reporting.predictions import columns_for, prediction_rows
from simclr.reporting.tables import writing_csv
from simclr.runs.outputs import is_list_of_skipped

ANSWERS = ".files.csv"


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
            f"{weights.source} has no classes. Make a classifier with `simclr classify`, or add "
            "labelled images to learn from, as data.val_root=LABELLED."
        )
    files = {"{out}": is_unedited_output, "{stem}.skipped.tsv": is_list_of_skipped}
    out = context.output("predictions.csv", files)
    queries = dataclasses.replace(config.data, val_root=None)
    splits = context.open_images(queries, every_split=True, purpose="to label")
    images = joined(splits.values())
    head = weights.head
    has_features = head or config.data.val_root
    model = weights.embedder() if has_features else weights.whole_model()
    extractor = context.extractor(model, weights.spec)
    if weights.classifier and not config.data.val_root:
        classes = weights.classifier[0]
    else:
        classes, head = _learn(context, config, extractor, out)

    has_parts = images.manifest.boxes is not None
    all_maps = list(maps.maps_of(images)) if has_parts else []
    if has_parts:
        context.output("predictions.csv", dict.fromkeys(_files_of(all_maps), is_unedited_output))

    guesses = np.full(len(images), -1)
    is_first = context.backend.rank == 0
    with writing_csv(out, columns_for(images)) if is_first else nullcontext() as table:
        for outputs, positions, _ in extractor.stream(images):
            guesses[positions.numpy()] = (logits(head, outputs) if head else outputs).argmax(1)
            if table:
                some = images.subset(positions.numpy())
                table.writerows(prediction_rows(some, outputs, classes, head))
        if guesses.max() < 0:
            raise RunError("No image is readable. `simclr inspect` says why.")
    context.list_unreadable(extractor, out)
    log.info(f"Wrote {np.sum(guesses >= 0):,} labels to {out}")

    def write_by_file() -> None:
        maps.write_answers(images, guesses, classes, out.with_suffix(ANSWERS))
        log.info(f"Wrote an answer for each file to {out.with_suffix(ANSWERS)}")
        for one in all_maps:
            preprocessing = weights.spec.preprocessing
            maps.write_map(images, one, guesses, classes, preprocessing, out.with_suffix(MAPS))
        if all_maps:
            log.info(f"Wrote the class maps to {out.with_suffix(MAPS)}")

    if has_parts:
        context.backend.host.from_first_rank(write_by_file)


def _files_of(all_maps: list[maps.Map]) -> list[str]:
    names = (one.name.replace("{", "{{").replace("}", "}}") for one in all_maps)
    of_maps = [f"{MAPS}/{name}{end}" for name in names for end in (".png", ".tif", ".geojson")]
    return [f"{{stem}}{name}" for name in (ANSWERS, *of_maps)]


def _learn(
    context: Context, config: PredictConfig, extractor: Extractor, out: Path
) -> tuple[list[str], Head]:
    """From all of data.val_root, whatever its splits. No query changes another's answer."""
    data = dataclasses.replace(config.data, root=config.data.val_root, val_root=None)
    splits = context.open_splits(data, every_split=True)
    describe_splits(splits, "labels")
    references = joined(splits.values())
    references.require_classes("simclr predict")
    context.check_images(references)
    found = extractor.features_on_disk(references, context.scratch_file(out.parent))
    lesson = Lesson.of(references, found)
    if lesson.labels is None:
        raise SettingsError(
            f"data.val_root={data.root} needs readable images of two classes. Point it at a folder "
            "for each class, or at a list with a label column."
        )
    head = context.backend.host.from_first_rank(lambda: lesson.fit()[0] | lesson.familiarity())
    return lesson.labels.classes, head
