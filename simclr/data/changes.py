"""Whether images are still those that stored work was made from, and what has changed if not."""

import dataclasses
import os
from collections.abc import Container, Iterator
from typing import Any

import numpy as np

from simclr import files, log
from simclr.config.schema import DataConfig
from simclr.data.collection import Collection, Splits, open_splits, renumbered
from simclr.data.images.decode import checksum_of_image
from simclr.data.images.picture import Array, UnreadableImage
from simclr.data.manifest import ROOTS, Manifest, build_manifest
from simclr.data.roots import path_of
from simclr.distributed.launch.watchdog import heartbeat
from simclr.errors import SettingsError, UnclearLabels

SAMPLED_IMAGES = 512
UNREADABLE = -1


class OtherImages(SettingsError):
    """The images are not those of the stored work. The caller knows the cure."""


def fingerprint(images: Collection) -> Array:
    """A row of (index, checksum) for some evenly spaced images, or for all that are in memory.

    Only content counts, and no time or path, so a copy on another disk has the same fingerprint.
    """
    count = len(images) if images.source.is_in_memory else min(len(images), SAMPLED_IMAGES)
    indices = np.linspace(0, len(images) - 1, count).round().astype(np.int64).tolist()
    return np.array([(index, _checksum(images, index)) for index in indices], np.int64)


def content_checksum(images: Collection) -> int:
    return files.checksum([fingerprint(images)])


def with_fingerprint(splits: Splits) -> Manifest:
    """The splits' manifest, as a new run stores it."""
    parts = []
    for images in splits.values():
        indices, checksums = fingerprint(images).T
        parts.append(np.column_stack([images.rows[indices], checksums]))
    return dataclasses.replace(splits["train"].manifest, fingerprint=np.concatenate(parts))


def updated(stored: Manifest, config: DataConfig, skipped: Container[str]) -> Manifest:
    """A run's manifest with today's labels. Raise OtherImages unless the run can go on.

    An image that the run has `skipped` as unreadable may have been mended.
    """
    try:
        today = build_manifest(config)
    except UnclearLabels as error:  # The run has its splits already, and training needs no labels.
        log.warning(f"{error} The run keeps the labels that it began with.")
        unread: Any = dict.fromkeys(("label_column", "split_column", "group_column"), "none")
        plain = dataclasses.replace(config, folders="nothing", label_type="classes", **unread)
        return _with_rows_checked(stored, build_manifest(plain), config, skipped)[0]
    checked, rows_today = _with_rows_checked(stored, today, config, skipped)
    used = np.concatenate(list(stored.rows().values()))
    classes = sorted({*stored.classes, *today.classes})
    before = renumbered(checked.labels, stored.classes, classes)
    now = renumbered(today.labels, today.classes, classes)
    labels = np.where(rows_today < 0, before, now[rows_today])
    used_today = np.concatenate(list(today.rows().values()))
    if added := (~np.isin(used_today, rows_today)).sum():
        log.info(f"Ignoring {added:,} images that were added after this run began.")
    if relabelled := (labels != before)[used].sum():
        log.info(
            f"{relabelled:,} labels have changed since this run began. New scores use the new "
            "labels, and earlier ones stand. Training uses none."
        )
    return dataclasses.replace(
        checked,
        classes=classes,
        labels=labels,
        label_type=today.label_type,
        groups=None if today.groups is None else np.append(today.groups, -1)[rows_today],
        group_names=today.group_names,
        in_both_roots=today.in_both_roots,
    )


def _with_rows_checked(
    stored: Manifest, today: Manifest, config: DataConfig, skipped: Container[str]
) -> tuple[Manifest, Array]:
    """Mark the rows that are gone. Also return each row's place in today's manifest, or -1."""
    images_today = open_splits(today, config)["train"]
    rows_today = _rows_today(stored, today)
    removed: list[int] = []
    for rows in stored.rows().values():
        key = ROOTS[stored.root_numbers[rows[0]]]
        root = path_of(config, key)
        refusal = f"The images in data.{key}={root} are not the ones that this run started with"
        if changed := _changed_container(stored, today, key, rows, rows_today[rows] >= 0):
            raise OtherImages(f"{refusal}: {changed} is gone or changed.")
        # A run keeps a file that is still there, even if a new run would now pass it over.
        gone = rows[rows_today[rows] < 0].tolist()
        if stored.roots[key]["containers"]:
            gone = []
        elif root.is_dir():
            gone = [row for row in gone if not os.path.lexists(root / stored.name(row))]
        if config.skips_too_many(len(gone), len(rows)):
            first = stored.name(gone[0])
            raise OtherImages(f"{len(gone):,} of this run's images are gone, such as {first}.")
        removed += gone
        assert stored.fingerprint is not None
        compared = np.isin(stored.fingerprint[:, 0], rows[rows_today[rows] >= 0])
        sampled, checksums = stored.fingerprint[compared].T
        images = dataclasses.replace(images_today, rows=rows_today[sampled], labels=None)
        if altered := _altered(images, checksums, skipped):
            raise OtherImages(
                f"{refusal}: {len(altered):,} of the {len(images):,} that were compared have "
                f"other content, such as {altered[0]}."
            )
    if removed:
        log.info(f"{len(removed):,} of this run's images are gone, and will be skipped.")
    labels = stored.labels.copy()
    labels[removed] = -1
    return dataclasses.replace(stored, labels=labels, removed=set(removed)), rows_today


def _checksum(images: Collection, index: int) -> int:
    heartbeat()
    try:
        return checksum_of_image(images.stored(index))
    except (OSError, UnreadableImage):
        return UNREADABLE


def _rows_today(stored: Manifest, today: Manifest) -> Array:
    """Where each of the run's images is in today's manifest, or -1."""
    columns = ("name_bytes", "name_ends", "root_numbers", "locators", "boxes", "frames")
    if all(np.array_equal(getattr(stored, name), getattr(today, name)) for name in columns):
        return np.arange(len(stored.splits))
    row_of = {identity: row for row, identity in enumerate(_identities(today))}
    return np.fromiter((row_of.get(identity, -1) for identity in _identities(stored)), np.int64)


def _identities(manifest: Manifest) -> Iterator[tuple[object, ...]]:
    """A name alone may recur in another root, or in another shard."""
    containers = [list(root["containers"]) for root in manifest.roots.values()]
    for row, root in enumerate(manifest.root_numbers.tolist()):
        place = None
        if containers[root] and manifest.locators is not None:
            container, offset, *_ = manifest.locators[row].tolist()
            place = containers[root][container], offset
        yield root, manifest.name(row), place, manifest.part(row)


def _changed_container(
    stored: Manifest, today: Manifest, key: str, rows: Array, is_listed: Array
) -> str | None:
    before = stored.roots[key]
    now = today.roots[key]
    if now["kind"] != before["kind"]:
        return "their format"
    if not before["containers"] or stored.locators is None:
        return None
    containers = list(before["containers"].items())
    numbers = stored.locators[rows, 0]
    still_listed = set(np.unique(numbers[is_listed]))
    for number in np.unique(numbers):
        name, value = containers[number]
        if now["containers"].get(name) != value or number not in still_listed:
            return name or "the array"
    return None


def _altered(images: Collection, checksums: Array, skipped: Container[str]) -> list[str]:
    """Name the images with other content. One that is unreadable now is left to the loader."""
    return [
        images.name(index)
        for index, checksum in enumerate(checksums.tolist())
        if checksum not in (UNREADABLE, _checksum(images, index))
        and images.name(index) not in skipped
        and images.read_each(lambda picture: picture.values([1]), [index])[0]
    ]
