"""`simclr embed`: the features of every image, written without ever holding them all."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, nn

from simclr import log
from simclr.commands.context import Context, command
from simclr.config.commands import EmbedConfig
from simclr.data.collection import Collection, joined
from simclr.data.images.picture import Array
from simclr.data.sources.parquet import require_pyarrow
from simclr.distributed.launch.watchdog import heartbeat
from simclr.errors import SettingsError
from simclr.files import is_unedited_output, write_output
from simclr.model.encoder import patch_features
from simclr.model.readout import with_readout
from simclr.model.spec import ModelSpec
from simclr.runs.outputs import is_list_of_skipped

# From the arrays of an .npz file to the columns of a Parquet file.
COLUMNS = {
    "paths": "path",
    "labels": "label",
    "boxes": "box",
    "frames": "frame",
    "embeddings": "embedding",
    "patches": "patches",
    "patch_boxes": "patch_box",
}
ROW_GROUP_BYTES = 64 * 2**20


@command
def embed(context: Context) -> None:
    config = context.settings(EmbedConfig)
    if config.out and not config.out.endswith((".npz", ".parquet")):
        raise SettingsError(f"out={config.out} must name an .npz or a .parquet file.")
    if config.out and config.out.endswith(".parquet"):
        require_pyarrow(Path(config.out))
    files = {"{out}": is_unedited_output, "{stem}.skipped.tsv": is_list_of_skipped}
    out = context.output("embeddings.npz", files)
    images = joined(context.open_images(config.data, every_split=True).values())
    weights = context.weights
    backbone = weights.backbone()
    model = with_readout(backbone, weights.readout)
    grid = None
    if config.patches:
        blank = torch.zeros(1, *weights.spec.preprocessing.shape).to(next(model.parameters()))
        grid = tuple(patch_features(backbone.eval(), blank).shape[1:])
        model = _WithPatches(model, backbone)
    extractor = context.extractor(model, weights.spec)
    rows, readable, *_ = extractor.features_on_disk(images, context.scratch_file(out.parent))

    def write() -> None:
        context.list_unreadable(extractor, out)
        arrays = {"embeddings": rows}
        kept = images.subset(readable)
        if grid:
            pooled, patches = np.split(rows, [-math.prod(grid)], axis=1)
            arrays = {"embeddings": pooled, "patches": patches.reshape(-1, *grid)}
            arrays["patch_boxes"] = _patch_boxes(kept, weights.spec, extractor.workers)
        if (places := kept.places()) is not None:
            arrays["boxes"] = places[:, :4]
            if places[:, 4].any():
                arrays["frames"] = places[:, 4]
        arrays["paths"] = _texts(kept.path, len(kept), context.scratch_file(out.parent))
        if (labels := kept.labels) is not None:
            names = [*kept.classes, ""]
            scratch = context.scratch_file(out.parent)
            arrays["labels"] = _texts(lambda index: names[labels[index]], len(kept), scratch)
        with context.backend.host.watchdog.allowing(3600), write_output(out) as file:
            if out.suffix == ".npz":
                np.savez(file, **arrays)  # type: ignore[arg-type]
            else:
                _write_parquet(arrays, file)
        width = arrays["embeddings"].shape[1]
        log.info(f"Wrote {len(kept):,} embeddings of {width} numbers to {out}")

    context.backend.host.from_first_rank(write)


class _WithPatches(nn.Module):
    """Its row for an image is the embedder's features, followed by those of each patch."""

    def __init__(self, embedder: nn.Module, backbone: nn.Module) -> None:
        super().__init__()
        self.embedder = embedder
        self.backbone = backbone

    def forward(self, images: Tensor) -> Tensor:
        patches = patch_features(self.backbone, images).flatten(1)
        return torch.cat([self.embedder(images), patches], dim=1)


def _patch_boxes(images: Collection, spec: ModelSpec, workers: int) -> Array:
    boxes = np.full((len(images), 4), np.nan, np.float32)
    for sizes, _ in images.read_in_workers(lambda picture: picture.size, workers):
        for index, size in sizes.items():
            part = images.manifest.part(images.rows[index])
            left, top, right, _ = part[0] if part else (0, 0, *size)
            scale = (right - left) / size[0]
            boxes[index] = scale * np.array(spec.patch_box(size)) + [left, top, left, top]
    return boxes


def _texts(text_of: Callable[[int], str], count: int, file: Any) -> Array:
    """An array on disk, since NumPy gives each text four bytes a letter of the longest."""
    longest = max(len(text_of(index)) for index in range(count))
    texts = np.memmap(file, f"U{max(1, longest)}", "w+", shape=count)
    for index in range(count):
        heartbeat()
        texts[index] = text_of(index)
    return texts


def _write_parquet(arrays: dict[str, Array], file: IO[bytes]) -> None:
    import pyarrow.parquet

    def column(chunk: Array) -> Any:
        if chunk.dtype.kind == "U":
            # Parquet's text must be UTF-8, which a file's name need not be.
            texts = [
                each.encode(errors="backslashreplace").decode() or None for each in chunk.tolist()
            ]
            return pyarrow.array(texts, pyarrow.string())
        values = pyarrow.array(chunk.ravel())
        for length in reversed(chunk.shape[1:]):
            values = pyarrow.FixedSizeListArray.from_arrays(values, length)
        return values

    def table(rows: slice) -> Any:
        present = [name for name in COLUMNS if name in arrays]
        return pyarrow.table({COLUMNS[name]: column(arrays[name][rows]) for name in present})

    length = max(1, ROW_GROUP_BYTES // sum(array[:1].nbytes for array in arrays.values()))
    with pyarrow.parquet.ParquetWriter(file, table(slice(1)).schema) as writer:
        for start in range(0, len(arrays["paths"]), length):
            writer.write_table(table(slice(start, start + length)))
