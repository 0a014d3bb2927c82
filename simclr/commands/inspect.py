"""`simclr inspect`: read every image, and show what training would make of them."""

import functools
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from simclr.commands._shared import without_weights
from simclr.config.compose import Request
from simclr.config.schema import Config, InspectConfig
from simclr.config.settings import unflatten
from simclr.data.images.decode import Picture
from simclr.data.sources.base import Source, read_each
from simclr.data.sources.index import build_index, describe_index, open_index
from simclr.data.sources.shards import ShardSource, damaged_shards, index_beside
from simclr.data.workers import read_ahead
from simclr.distributed.backends.base import Backend
from simclr.distributed.backends.choose import choose_device
from simclr.reporting.figures import pair_sheet
from simclr.reporting.log import Counting, Log
from simclr.reporting.skipped import SkippedFile
from simclr.training import fitting

SHOWN = 10  # Long lists are cut to this many entries.


@without_weights
def inspect(request: Request, backend: Backend, log: Log) -> None:
    config = unflatten(request.settings, InspectConfig)
    index = build_index(config.data, backend.host.working_alone)
    sources = open_index(index, config.data)
    out = Path(config.out or "inspection")
    out.mkdir(parents=True, exist_ok=True)
    (out / "skipped.tsv").unlink(missing_ok=True)
    skipped = SkippedFile(out / "skipped.tsv")
    workers = config.data.workers if isinstance(config.data.workers, int) else backend.cpus
    readable = {}
    descriptions = describe_index(index, config.data)
    for (split, source), found in zip(sources.items(), descriptions, strict=True):
        log.info(f"{'found':<11}{found}")
        if isinstance(source, ShardSource):
            _verify(source, backend, log)
        measures = _measure(source, workers, skipped, backend, log)
        readable[split] = len(measures)
        for name, text in _summarise(source, measures).items():
            log.info(f"{name:<11}{text}")
    for name, reason in list(skipped.reasons.items())[:SHOWN]:
        log.info(f"{'skipped':<11}{name}: {reason}")
    if skipped.reasons:
        log.info(f"{'skipped':<11}{len(skipped.reasons):,} in all, listed in {skipped.path}")
    if readable["train"]:
        fitted = _fitted(config, request.typed, sources["train"], backend, log)
        pair_sheet(sources["train"], fitted).save(out / "pairs.png")
        log.info(
            f"{'pairs':<11}{out / 'pairs.png'}: training's first views, recipe {config.recipe}"
        )


def _verify(source: ShardSource, backend: Backend, log: Log) -> None:
    if source.checksums is None or (source.checksums < 0).all():
        log.info(f"{'checksums':<11}these shards have none")
        return
    packed = [shard for shard in source.shards if index_beside(shard).exists()]
    damaged = damaged_shards(packed, backend.host.raise_if_stopped)
    log.info(f"{'checksums':<11}{len(packed) - len(damaged):,} of {len(packed):,} shards are whole")
    for shard in damaged[:SHOWN]:
        log.warning(f"{shard} is damaged. The same `simclr pack` mends it.")


def _fitted(config: Config, typed: list[str], images: Source, backend: Backend, log: Log) -> Config:
    """Make the choices that `simclr train` would make on this host."""
    if not fitting.fits_itself(config):
        return config
    device = choose_device("auto")[0] if config.device == "auto" else config.device
    cpus = fitting.Cpus(backend.threads(), config.launch.nproc or 1) if device == "cpu" else None
    side = fitting.typical_side(images, backend.host.working_alone)
    fitted, lines = fitting.fit(config, typed, len(images), side, cpus)
    for line in lines:
        log.info(line)
    return fitted


def _measure(
    source: Source, workers: int, skipped: SkippedFile, backend: Backend, log: Log
) -> NDArray[np.float64]:
    """A row for each readable image: width, height, and each channel's mean and mean square."""
    everything = range(len(source))
    rows = [np.empty((0, 8))]
    tasks = (list(everything[start : start + 32]) for start in everything[::32])
    measure = functools.partial(read_each, source, _measure_one)
    results = read_ahead(measure, tasks, workers, 2 * workers)
    with closing(results), Counting(log, "reading", len(source)) as progress:
        for measured, failures in results:
            backend.host.raise_if_stopped()
            rows.append(np.array(list(measured.values())).reshape(-1, 8))
            skipped.add(failures)
            progress.add(len(measured) + len(failures))
    return np.concatenate(rows)


def _measure_one(picture: Picture) -> list[float]:
    shares = np.reshape(picture.decode().histogram(), (3, 256)) / np.prod(picture.size)
    levels = np.arange(256) / 255
    return [*picture.size, *(shares @ levels).tolist(), *(shares @ levels**2).tolist()]


def _summarise(source: Source, measures: NDArray[np.float64]) -> dict[str, str]:
    rows = {"readable": f"{len(measures):,} of {len(source):,}"}
    if len(measures):
        sizes = measures[np.argsort(measures[:, 0] * measures[:, 1]), :2].astype(int)
        picks = {"smallest": sizes[0], "median": sizes[len(sizes) // 2], "largest": sizes[-1]}
        mean, square = measures[:, 2:5].mean(0), measures[:, 5:].mean(0)
        rows["sizes"] = ", ".join(f"{name} {w}x{h}" for name, (w, h) in picks.items())
        rows["mean"] = " ".join(f"{value:.4f}" for value in mean)
        rows["std"] = " ".join(f"{value:.4f}" for value in np.sqrt((square - mean**2).clip(0)))
    if source.labels is not None:
        counts = Counter(source.labels.tolist()).most_common()
        named = [f"{source.classes[n] if n >= 0 else '(none)'} {count:,}" for n, count in counts]
        shown = named if len(named) <= 2 * SHOWN else [*named[:SHOWN], "...", *named[-SHOWN:]]
        rows["classes"] = ", ".join(shown)
    return rows
