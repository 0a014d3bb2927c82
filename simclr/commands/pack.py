"""`simclr pack`: write a source as WebDataset shards, each with its index."""

import functools
import hashlib
import io
import json
import os
import tarfile
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from simclr import log
from simclr.commands.context import Context, command
from simclr.config.commands import PackConfig
from simclr.data.changes import content_checksum
from simclr.data.collection import Collection, Splits, describe_splits
from simclr.data.images.decode import checksum_of_image
from simclr.data.images.picture import ArrayPicture, Picture, UnreadableImage
from simclr.data.images.tiff import as_tiff
from simclr.data.labels.layout import held_out_by_path
from simclr.data.labels.names import is_clutter, is_image
from simclr.data.manifest import SPLITS, VAL
from simclr.data.sources import shards
from simclr.data.workers import read_ahead
from simclr.distributed.launch.watchdog import heartbeat
from simclr.errors import RunError, SettingsError
from simclr.files import (
    checksum,
    checksum_of_file,
    remove_partial_files,
    write_atomically,
    write_json,
)
from simclr.reporting.progress import Progress
from simclr.reporting.tables import write_skipped

JPEG_QUALITY = 90

Shard = tuple[Path, str, range]  # Its file, and the split and rows that it holds.


@command
def pack(context: Context) -> None:
    backend = context.backend
    config = context.settings(PackConfig)
    if config.out is None:
        raise SettingsError("Say where the shards go, with out=FOLDER.")
    out = context.output(config.out, {"{out}": None})
    splits = context.open_splits(config.data, every_split=True)
    describe_splits(splits)
    if isinstance(config.data.bands, list):
        log.info("Shards keep every band. Choose data.bands when you train on them.")
    main: Splits = {split: splits[split] for split in ("train", "val") if split in splits}
    record = {
        "format": shards.FORMAT,
        "source": os.path.abspath(splits["train"].source.root),
        "contents": _names_and_settings(main, config),
        "pixels": [content_checksum(collection) for collection in main.values()],
    }
    _begin(out, record)

    if "test" in splits and splits["test"].manifest.splits[splits["test"].rows[0]] == VAL:
        splits["val"], splits["test"] = splits["test"], splits["val"]  # The test split is scored.
    # A folder called train keeps a path such as test/1.jpg from holding its image out.
    names = list(map(splits["train"].name, range(len(splits["train"]))))
    has_folders = len(splits) > 1 or any(held_out_by_path(names))
    plan = []
    for split, collection in splits.items():
        folder = out / split if has_folders else out
        for number, start in enumerate(range(0, len(collection), config.images_per_shard)):
            rows = range(len(collection))[start : start + config.images_per_shard]
            plan.append((folder / f"shard-{number:06d}.tar", split, rows))
    missing = [task for task in plan if not _is_up_to_date(splits, task)]
    if outdated := [shard for shard, *_ in missing if shards.index_beside(shard).exists()]:
        log.info(
            f"Packing {len(outdated):,} outdated or damaged shards again, such as {outdated[0]}."
        )
    if missing:
        write_json(out / shards.PACK_RECORD, record | {"finished": False})
    packed = (shard for name in ("", *SPLITS) for shard in (out / name).glob("shard-??????.tar"))
    for shard in set(packed) - {shard for shard, *_ in plan}:  # Their images have left the source.
        shard.unlink()
        shards.index_beside(shard).unlink(missing_ok=True)
    workers = config.data.workers if isinstance(config.data.workers, int) else backend.cpus
    write = functools.partial(_write_shard, splits, config)
    with (
        closing(read_ahead(write, missing, workers, workers)) as written,
        Progress("packing", sum(len(rows) for *_, rows in missing)) as progress,
        backend.host.watchdog.allowing(3600),  # A shard of large photos takes minutes.
    ):
        for count in written:
            progress.add(count)
            backend.host.raise_if_stopped()

    skipped: dict[str, str] = {}
    for shard, *_ in plan:
        skipped.update(json.loads(shards.index_beside(shard).read_bytes())["skipped"])
    write_skipped(out / "skipped.tsv", skipped)
    write_json(out / shards.PACK_RECORD, record | {"finished": True})
    log.info(f"Packed {len(plan):,} shards. Train on them with data.root={out}")


def _names_and_settings(splits: Splits, config: PackConfig) -> str:
    data = config.data
    settings = config.short_side, config.images_per_shard, data.value_range, data.max_pixels
    digest = hashlib.sha256(repr(settings).encode())
    for collection in splits.values():
        digest.update(repr(collection.classes).encode())
        digest.update(np.asarray(collection.labels, float).tobytes())
        for number in range(len(collection)):
            digest.update(os.fsencode(collection.name(number)) + b"\0")
    return digest.hexdigest()


def _begin(out: Path, record: dict[str, Any]) -> None:
    """Refuse a folder with other work."""
    path = out / shards.PACK_RECORD
    if not path.exists():
        if out.exists() and not all(map(is_clutter, os.listdir(out))):
            raise SettingsError(f"out={out} holds other files. Choose a new folder.")
        write_json(path, record | {"finished": False})
    stored = shards.read_pack_record(out)
    if stored.get("contents") != record["contents"]:
        raise SettingsError(
            f"out={out} holds other files, or shards of other images or settings. "
            "Choose a new folder."
        )
    if stored.get("source") != record["source"] and stored.get("pixels") != record["pixels"]:
        raise SettingsError(
            f"out={out} holds shards of another source, whose images have the same names, but "
            "other content. Choose a new folder, or delete that one."
        )
    remove_partial_files(out, "**/shard-*")


def _is_up_to_date(splits: Splits, task: Shard) -> bool:
    shard, split, rows = task
    index = shards.read_index(shards.index_beside(shard), shard)
    return bool(index and index["stamp"] == _stamp(splits[split], rows) and shards.is_whole(shard))


def _stamp(images: Collection, rows: range) -> int:
    """It changes with any image's name, label, group or content. A file's times stand for that."""
    described = []
    for index, row in zip(rows, images.rows[rows], strict=True):
        heartbeat()
        described += [images.name(index), images.manifest.label(row), images.manifest.group(row)]
        with suppress(OSError, UnreadableImage):
            if isinstance(stored := images.stored(index), str):
                status = os.stat(stored)
                described.append(f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")
            else:
                described.append(str(checksum_of_image(stored)))
    return checksum([repr(described).encode()])


def _write_shard(splits: Splits, config: PackConfig, task: Shard) -> int:
    shard, split, rows = task
    collection = splits[split]
    stamp = _stamp(collection, rows)  # It comes first, so that an edit during the work shows.
    samples = []
    failures = []
    # A class gets the same number in all splits.
    classes = dict.fromkeys(name for each in splits.values() for name in each.classes)
    numbers = {name: number for number, name in enumerate(classes)}
    with (
        write_atomically(shard) as file,
        tarfile.open(fileobj=file, mode="w", format=tarfile.USTAR_FORMAT) as archive,
    ):
        for row in rows:
            try:
                encode = functools.partial(_encode, collection, row, config)
                extension, content = collection.read(row, encode)
            except UnreadableImage as error:
                failures.append((collection.name(row), str(error)))
                continue
            name = collection.manifest.label(collection.rows[row])
            offset = _add(archive, f"{row:09d}{extension}", content)
            if name:
                _add(archive, f"{row:09d}.cls", str(numbers[name]).encode())
            group = collection.manifest.group(collection.rows[row])
            described = offset, len(content), name, checksum([content]), group
            samples.append(shards.Sample(collection.name(row), *described))
        if len(rows) >= 100 and config.data.skips_too_many(len(failures), len(rows)):
            raise RunError(
                f"{len(failures)} of a shard's {len(rows)} images were unreadable, such as "
                f"{': '.join(failures[0])}. Check their disk, or raise data.max_skipped."
            )
    with open(shard, "rb") as file:
        of_shard = checksum_of_file(file)
    index = shards.index_beside(shard)
    shards.write_index(
        index, shard, samples, skipped=failures, shard_checksum=of_shard, stamp=stamp
    )
    return len(rows)


def _encode(
    collection: Collection, row: int, config: PackConfig, picture: Picture
) -> tuple[str, bytes]:
    factor = min(picture.size) / config.short_side if config.short_side else 1
    size = round(picture.size[0] / factor), round(picture.size[1] / factor)
    stored = collection.stored(row)
    has_no_file = isinstance(stored, np.ndarray) or collection.manifest.part(collection.rows[row])
    buffer = io.BytesIO()
    # Even a file that is only copied gets decoded, to prove that it is readable.
    if isinstance(picture, ArrayPicture) and _needs_tiff(picture, config):
        picture.samples()
        if factor > 1 or has_no_file:
            return ".tif", as_tiff(picture, size if factor > 1 else picture.size)
    elif factor > 1:
        small = picture.decode(spare_factor=factor / 2).resize(size, Image.Resampling.BICUBIC)
        small.save(buffer, "JPEG", quality=JPEG_QUALITY)
        return ".jpg", buffer.getvalue()
    else:
        image = picture.decode()
    if has_no_file or isinstance(stored, np.ndarray):
        image.save(buffer, "PNG")
        return ".png", buffer.getvalue()
    extension = os.path.splitext(collection.name(row))[1].lower()
    if not is_image(extension):
        extension = ".dcm" if picture.format == "DICOM" else f".{picture.format}".lower()
    extension = ".jpg" if extension in (".jpeg", ".jpe", ".jfif", ".mpo") else extension
    return extension, stored if isinstance(stored, bytes) else Path(stored).read_bytes()


def _needs_tiff(picture: ArrayPicture, config: PackConfig) -> bool:
    """Whether 8-bit RGB would lose bands or depth. A stated data.value_range asks for 8 bits."""
    if picture.bands not in (1, 3) or picture.read_first_page:
        return True
    return picture.is_deep and config.data.value_range is None


def _add(archive: tarfile.TarFile, name: str, content: bytes) -> int:
    """Append a file to the archive, and return the offset at which its content starts."""
    member = tarfile.TarInfo(name)
    offset = archive.offset + tarfile.BLOCKSIZE
    member.size = len(content)
    archive.addfile(member, io.BytesIO(content))
    return offset
