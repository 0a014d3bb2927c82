"""WebDataset's tar shards, indexed once so that any image can be read by its offset."""

import hashlib
import json
import os
import tarfile
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from braceexpand import braceexpand

from simclr import migrate
from simclr.config.schema import DataConfig
from simclr.data.images.picture import UnreadableImage
from simclr.data.labels import layout
from simclr.data.labels.names import is_clutter, is_image, label_of
from simclr.data.sources.base import Listing, Source, passed_over
from simclr.distributed.launch.watchdog import heartbeat
from simclr.errors import DamagedFile, SettingsError
from simclr.files import checksum, checksum_of_file, read_json, user_cache, write_text

FORMAT = 1  # This is the version of a shard's index, and of pack.json.
PACK_RECORD = "pack.json"
NO_CHECKSUM = -1  # Only `simclr pack` records any.


class Sample(NamedTuple):
    name: str
    offset: int
    size: int
    label: str
    checksum: int = NO_CHECKSUM
    group: str = ""


# These are a shard's samples, a count of its other members by field, and whether it ends early.
Contents = tuple[list[Sample], dict[str, int], bool]


class ShardSource(Source):
    """A locator holds the shard, and the image's offset, size and checksum."""

    kind = "shards"
    extensions = (".tar",)

    @classmethod
    def scan(cls, root: Path, config: DataConfig) -> Listing:
        refuse_unfinished_pack(root.parent)
        names = list(braceexpand(root.name)) if is_pattern(root) else [root.name]
        return list_shards(root.parent, names)

    def read(self, name: str, locator: list[int]) -> bytes:
        number, offset, size, recorded = locator
        shard = self.containers[number]
        with open(os.path.join(self.folder, shard), "rb", buffering=0) as file:
            content = os.pread(file.fileno(), size, offset)
        if recorded not in (NO_CHECKSUM, checksum([content])):
            raise UnreadableImage(f"it is damaged in {shard}. The same `simclr pack` mends it")
        return content


def is_pattern(root: Path) -> bool:
    return "{" in root.name and "}" in root.name and not root.exists()


def list_shards(folder: Path, shards: list[str]) -> Listing:
    others: Counter[str] = Counter()
    cut_short = []
    every: list[Sample] = []
    splits: list[str] = []
    locators = []
    for number, shard in enumerate(shards):
        if not (folder / shard).is_file():
            raise SettingsError(f"The shard {folder / shard} does not exist. Check the pattern.")
        heartbeat()
        samples, left, ends_early = _contents(folder / shard)
        others.update(left)
        if ends_early:
            cut_short.append(shard)
        every += samples
        # `simclr pack` keeps there what lay beside the splits.
        splits += ["other" if shard.startswith("other/shard-") else ""] * len(samples)
        rows = [(number, sample.offset, sample.size, sample.checksum) for sample in samples]
        locators.append(np.array(rows, np.int64).reshape(-1, 4))
    notes = [f"{len(shards):,} shards"]
    if cut_short:
        listed = ", ".join(cut_short[:8])
        notes.append(f"{listed} ends early, so images may be missing: copy it again")
    notes += passed_over({f".{field}": count for field, count in others.items()})
    sizes = {shard: (folder / shard).stat().st_size for shard in shards}
    names = [sample.name for sample in every]
    labels = [sample.label for sample in every]
    groups = [sample.group for sample in every]
    where = ShardSource.kind, sizes, np.concatenate(locators)
    return Listing(names, labels, splits, notes, *where, groups=groups)


def index_beside(shard: Path) -> Path:
    return shard.with_name(f"{shard.name}.json")


def write_index(path: Path, shard: Path, samples: list[Sample], **more: object) -> None:
    content = {
        "format": FORMAT,
        "bytes": shard.stat().st_size,
        "samples": [sample[:4] for sample in samples],
        "checksums": [sample.checksum for sample in samples],
        "groups": [sample.group for sample in samples],
        **more,
    }
    write_text(path, json.dumps(content | {"own_checksum": _checksum_of(content)}))


def read_index(path: Path, shard: Path) -> dict[str, Any] | None:
    """Return None if the index is missing, damaged or another shard's."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        index = dict(json.loads(path.read_bytes()))
        recorded = index.pop("own_checksum", None)
        if recorded in (None, _checksum_of(index)) and index["bytes"] == shard.stat().st_size:
            migrate.refuse_newer(index["format"], path, FORMAT)
            index = migrate.shard_index(index, is_sealed=recorded is not None)
            rows = zip(index["samples"], index["checksums"], index["groups"], strict=True)
            return index | {"samples": [Sample._make([*first, *rest]) for first, *rest in rows]}
    return None


def _checksum_of(content: dict[str, object]) -> int:
    return checksum([json.dumps(content).encode()])


def is_whole(shard: Path) -> bool:
    """Read all of a shard, and compare it with what `simclr pack` has recorded."""
    heartbeat()
    if (index := read_index(index_beside(shard), shard)) is None:
        return False
    with open(shard, "rb") as file:
        return index["shard_checksum"] in (NO_CHECKSUM, checksum_of_file(file))


def read_pack_record(folder: Path) -> dict[str, Any]:
    return read_json(folder / PACK_RECORD, "Run `simclr pack` again, with a new folder as out.")


def refuse_unfinished_pack(folder: Path) -> None:
    for place in (folder, folder.parent):
        # Another program's file may have that name, and the shards can do without it.
        with suppress(OSError, DamagedFile):
            if read_pack_record(place).get("finished") is False:
                raise SettingsError(
                    f"Packing {place} has not finished. Run that `simclr pack` again."
                )


def _contents(shard: Path) -> Contents:
    """List a shard's samples from the index of `simclr pack`, the user's cache, or a new scan."""
    status = shard.stat()
    identity = os.fsencode(f"{shard.resolve()} {status.st_size} {status.st_mtime_ns} fields")
    cached = user_cache() / "shards" / f"{hashlib.sha256(identity).hexdigest()[:24]}.json"
    if index := read_index(index_beside(shard), shard):
        return index["samples"], {}, False
    # A scan would find other names and labels than those that were packed.
    if index_beside(shard).exists() and any((n / PACK_RECORD).exists() for n in shard.parents[:2]):
        raise DamagedFile(
            f"{shard} or its index {index_beside(shard).name} is damaged. "
            "The same `simclr pack` mends it."
        )
    if index := read_index(cached, shard):
        return index["samples"], index["passed_over"], index["ends_early"]
    samples, others, ends_early = _scan(shard)
    with suppress(OSError):  # Without a cache, the next new run scans again.
        write_index(cached, shard, samples, passed_over=others, ends_early=ends_early)
    return samples, others, ends_early


def _scan(shard: Path) -> Contents:
    """A sample's key ends at the first dot of a file's name, and the rest is a field."""
    images: dict[str, dict[str, tarfile.TarInfo]] = defaultdict(dict)  # by key, then by field
    labels: dict[str, dict[str, str]] = defaultdict(dict)
    others: Counter[str] = Counter()
    try:
        with open(shard, "rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
            for member in archive:
                heartbeat()
                if member.isdir() or any(map(is_clutter, member.name.split("/"))):
                    continue
                folder, slash, name = member.name.rpartition("/")
                stem, _, field = name.partition(".")
                key = folder + slash + stem
                if member.isfile() and is_image(name):
                    if field in images[key]:
                        others[f"{field} repeats"] += 1
                    images[key][field] = member
                elif name.lower().endswith(".cls") and member.isfile():
                    content = os.pread(file.fileno(), min(member.size, 1000), member.offset_data)
                    labels[key][field[:-3]] = label_of(content.decode(errors="replace").strip())
                else:
                    others[name.rpartition(".")[2][:20]] += 1
            # tarfile takes a header that is cut or damaged for the end, where zeros belong.
            ends_early = os.pread(file.fileno(), 512, archive.offset) != bytes(512)
    except tarfile.TarError as error:
        raise SettingsError(
            f"{shard} is not a whole, uncompressed tar file ({error}). Unzip it, or copy it again."
        ) from None
    samples = []
    for key, fields in images.items():
        used = _pictures_among(list(fields))
        others.update(field for field in fields if field not in used)
        for field in used:
            own = labels[key]
            # left.jpg takes the label in left.cls, or else the sample's plain one, or else any.
            shared = own.get("", next(iter(own.values()), ""))
            label = own.get(field[: field.rfind(".") + 1], shared)
            member = fields[field]
            samples.append(Sample(member.name, member.offset_data, member.size, label))
    others += Counter(cls=len(labels.keys() - images.keys()))
    return sorted(samples, key=lambda each: each.offset), dict(others), ends_early


def _pictures_among(fields: list[str]) -> list[str]:
    """Beside a plain jpg, depth.png only describes it. left.jpg and right.jpg both count."""
    has_plain = any("." not in field for field in fields)
    pictures = [
        field
        for field in fields
        if not (layout.names_a_mask(field) or (has_plain and "." in field and field[0].isalpha()))
    ]
    return pictures or fields
