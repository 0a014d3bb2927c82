"""WebDataset's tar shards, indexed once so that any image can be read by its offset."""

import hashlib
import json
import os
import tarfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from simclr.data.folders import Tick, is_clutter, is_image
from simclr.durable import write_atomically
from simclr.errors import RunError, SettingsError
from simclr.user_cache import user_cache

FORMAT = 1  # of a shard's index, and of pack.json
MANIFEST = "pack.json"


class Sample(NamedTuple):
    name: str
    offset: int
    size: int
    label: str  # "" for none


def index_beside(shard: Path) -> Path:
    return shard.with_name(f"{shard.name}.json")


def write_index(path: Path, shard: Path, samples: list[Sample], **more: object) -> None:
    content = {"format": FORMAT, "bytes": shard.stat().st_size, "samples": samples, **more}
    with write_atomically(path, partial_name=f".{path.name}.{os.getpid()}") as file:
        file.write(json.dumps(content).encode())


def read_index(path: Path, shard: Path) -> list[Sample] | None:
    """None unless the index is there, and is this shard's."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        content = json.loads(path.read_bytes())
        if content["format"] > FORMAT:
            raise RunError(f"{path} has a newer format. Upgrade simclr-vit.")
        if content["bytes"] == shard.stat().st_size:
            return [Sample(*sample) for sample in content["samples"]]
    return None


def refuse_unfinished_pack(folder: Path) -> None:
    for manifest in (folder / MANIFEST, folder.parent / MANIFEST):
        with suppress(OSError, ValueError, KeyError, TypeError):
            if not json.loads(manifest.read_bytes())["finished"]:
                raise SettingsError(
                    f"Packing {manifest.parent} has not finished. Run that `simclr pack` again."
                )


def samples_of(shard: Path, tick: Tick) -> list[Sample]:
    """From the index that `simclr pack` left beside it, or else one in the user's cache."""
    status = shard.stat()
    identity = os.fsencode(f"{shard.resolve()} {status.st_size} {status.st_mtime_ns}")
    cached = user_cache() / "shards" / f"{hashlib.sha256(identity).hexdigest()[:24]}.json"
    for path in (index_beside(shard), cached):
        if (samples := read_index(path, shard)) is not None:
            return samples
    samples = _scan(shard, tick)
    with suppress(OSError):  # without a cache, the next new run scans again
        cached.parent.mkdir(parents=True, exist_ok=True)
        write_index(cached, shard, samples)
    return samples


def _scan(shard: Path, tick: Tick) -> list[Sample]:
    images: dict[str, tarfile.TarInfo] = {}
    labels: dict[str, str] = {}
    try:
        with tarfile.open(shard, "r:") as archive:
            for member in archive:
                tick()
                if not member.isfile() or any(map(is_clutter, member.name.split("/"))):
                    continue
                key, _, extension = member.name.rpartition(".")
                if is_image(member.name):
                    images[member.name] = member
                elif extension == "cls" and (file := archive.extractfile(member)):
                    labels[key] = file.read(1000).decode(errors="replace").strip()
    except tarfile.TarError as error:
        raise SettingsError(
            f"{shard} is not a whole, uncompressed tar file ({error}). Unzip it, or copy it again."
        ) from None
    keys = {name.rpartition(".")[0] for name in images}
    return [
        Sample(name, member.offset_data, member.size, labels.get(key, ""))
        for name, member in images.items()
        # 17.mask.png belongs to the sample 17.jpg.
        if (key := name.rpartition(".")[0]).rpartition(".")[0] not in keys
    ]
