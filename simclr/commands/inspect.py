"""`simclr inspect`: read every image, and show what training would make of them."""

import functools
import math
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin

from simclr.commands._shared import without_weights
from simclr.config.compose import Request
from simclr.config.schema import Config, InspectConfig
from simclr.config.settings import unflatten
from simclr.data.bands import RGB, Survey
from simclr.data.images.picture import FIRST_FRAME, Bands, Meaning, Picture
from simclr.data.sources.base import Source, read_each
from simclr.data.sources.folder import SIGNATURE, is_signed
from simclr.data.sources.index import build_index, describe_index, open_index
from simclr.data.sources.shards import ShardSource, damaged_shards, index_beside
from simclr.data.workers import read_ahead
from simclr.distributed.backends.base import Backend
from simclr.distributed.backends.choose import choose_device
from simclr.errors import RunError, SettingsError
from simclr.model.spec import ModelSpec
from simclr.reporting.figures import band_sheet, pair_sheet
from simclr.reporting.log import Counting, Log
from simclr.reporting.tables import SkippedFile
from simclr.training import fitting, scaling, settling

SHOWN = 10  # Long lists are cut to this many entries.


@without_weights
def inspect(request: Request, backend: Backend, log: Log) -> None:
    config: Config = unflatten(request.settings, InspectConfig)
    tick = backend.host.working_alone
    index = build_index(config.data, tick)
    sources = open_index(index, config.data)
    images = sources["train"]
    config, about_bands = settling.with_bands(config, request.typed, Survey(images, tick), None)
    given = ModelSpec.of_run(config).model_input
    out = Path(request.settings["out"] or "inspection")
    out.mkdir(parents=True, exist_ok=True)
    (out / "skipped.tsv").unlink(missing_ok=True)
    if is_signed(out / "bands.png"):
        (out / "bands.png").unlink()
    skipped = SkippedFile(out / "skipped.tsv")
    workers = config.data.workers if isinstance(config.data.workers, int) else backend.cpus
    readable = {}
    descriptions = describe_index(index, config.data)
    for (split, source), found in zip(sources.items(), descriptions, strict=True):
        log.row("found", found)
        if isinstance(source, ShardSource):
            _verify(source, backend, log)
        tally = _measure(source, given.bands, workers, skipped, backend, log)
        readable[split] = len(tally.sizes)
        for name, text in _summarise(source, tally).items():
            log.row(name, text)
    for name, reason in list(skipped.reasons.items())[:SHOWN]:
        log.row("skipped", f"{name}: {reason}")
    if skipped.reasons:
        log.row("skipped", f"{len(skipped.reasons):,} in all, listed in {skipped.path}")
    if not readable["train"]:
        raise RunError(f"No training image is readable. {skipped.path} says why.")
    for line in about_bands:
        log.info(line)
    fitted = _fitted(config, request.typed, images, backend, log)
    _save(pair_sheet(images, fitted, given.bands), out / "pairs.png")
    log.row("pairs", f"{out / 'pairs.png'}: training's first views, recipe {config.recipe}")
    if given.bands and (sheet := band_sheet(images, given)):
        _save(sheet, out / "bands.png")
        log.row("each band", f"{out / 'bands.png'}: a few images, band by band")


def _save(sheet: Image.Image, path: Path) -> None:
    """Sign the picture, so that it is never taken for one of the user's."""
    text = PngImagePlugin.PngInfo()
    text.add_text("Software", SIGNATURE)
    sheet.save(path, pnginfo=text)


def _verify(source: ShardSource, backend: Backend, log: Log) -> None:
    if source.checksums is None or (source.checksums < 0).all():
        log.row("checksums", "these shards have none")
        return
    packed = [shard for shard in source.shards if index_beside(shard).exists()]
    damaged = damaged_shards(packed, backend.host.raise_if_stopped)
    log.row("checksums", f"{len(packed) - len(damaged):,} of {len(packed):,} shards are whole")
    for shard in damaged[:SHOWN]:
        log.warning(f"{shard} is damaged. The same `simclr pack` mends it.")


def _fitted(config: Config, typed: list[str], images: Source, backend: Backend, log: Log) -> Config:
    """Make the choices that `simclr train` would make on this host."""
    device, count = choose_device("auto")
    if config.device not in ("auto", device):  # The run may be meant for another host.
        device, count = config.device, 1
    if fitting.fits_itself(config):
        cores = backend.threads() if device == "cpu" else None
        side = fitting.typical_side(images, backend.host.working_alone)
        config, lines = fitting.fit(config, typed, len(images), side, cores)
        for line in lines:
            log.info(line)
    devices = scaling.Devices.of(device, config.launch.nproc or count)
    with suppress(SettingsError):  # Images that are too few to train on can still be looked at.
        config = scaling.scale_new_run(config, typed, len(images), devices, log)
    return config


class _Measure(NamedTuple):
    size: tuple[int, int]
    form: str
    least: float
    most: float
    moments: NDArray[np.float64]  # For each channel, the mean and the mean square.
    rules: list[str]


@dataclass
class _Tally:
    sizes: list[tuple[int, int]] = field(default_factory=list)
    forms: Counter[str] = field(default_factory=Counter)
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)  # for each form
    sums: Any = 0
    counts: Any = 0
    rules: Counter[str] = field(default_factory=Counter)

    def add(self, measure: _Measure) -> None:
        self.sizes.append(measure.size)
        self.forms[measure.form] += 1
        least, most = self.ranges.get(measure.form, (math.inf, -math.inf))
        self.ranges[measure.form] = min(least, measure.least), max(most, measure.most)
        self.sums += np.nan_to_num(measure.moments)
        self.counts += np.isfinite(measure.moments)
        self.rules.update(measure.rules)


def _measure(
    source: Source,
    bands: Bands | None,
    workers: int,
    skipped: SkippedFile,
    backend: Backend,
    log: Log,
) -> _Tally:
    everything = range(len(source))
    tally = _Tally()
    tasks = (list(everything[start : start + 32]) for start in everything[::32])
    measure = functools.partial(read_each, source, functools.partial(_measure_one, bands))
    results = read_ahead(measure, tasks, workers, 2 * workers)
    with closing(results), Counting(log, "reading", len(source)) as progress:
        for measured, failures in results:
            backend.host.raise_if_stopped()
            for each in measured.values():
                tally.add(each)
            skipped.add(failures)
            progress.add(len(measured) + len(failures))
    return tally


def _measure_one(bands: Bands | None, picture: Picture) -> _Measure:
    if bands:
        values = picture.values(bands.numbers)
        scaled = np.ma.masked_array(picture.scaled(bands), np.isnan(values), np.float64)
        moments = np.array([(scaled**power).mean((0, 1)).filled(np.nan) for power in (1, 2)])
    else:
        shares = np.reshape(picture.decode().histogram(), (3, 256)) / np.prod(picture.size)
        levels = np.arange(256) / 255
        moments = np.array([shares @ levels, shares @ levels**2])
        values = np.flatnonzero(shares.any(0))
        if picture.is_deep:
            values = picture.values(RGB if picture.bands > 2 else [1])
    finite = values[np.isfinite(values)]
    least = float(finite.min()) if finite.size else math.inf
    most = float(finite.max()) if finite.size else -math.inf
    low, high = (bands and bands.value_range) or (-math.inf, math.inf)
    is_stack = picture.meaning in (Meaning.PAGES, Meaning.FRAMES)
    applies = {
        FIRST_FRAME: is_stack and not (bands and max(bands.numbers) > 1),
        "cut to three bands": not (bands or is_stack) and picture.bands > 3,
        "black where data is missing": np.isnan(values).any(),
        "clipped to the range": picture.is_deep and (least < low or most > high),
        "reduced to 8 bits": picture.is_deep and not bands,
    }
    rules = [*picture.rules(), *(rule for rule in applies if applies[rule])]
    count = "1 band" if picture.bands == 1 else f"{picture.bands} bands"
    form = f"{count} of {8 * picture.dtype.itemsize} bits ({picture.dtype.name})"
    return _Measure(picture.size, form, least, most, moments, rules)


def _summarise(source: Source, tally: _Tally) -> dict[str, str]:
    rows = {"readable": f"{len(tally.sizes):,} of {len(source):,}"}
    if tally.sizes:
        sizes = sorted(tally.sizes, key=math.prod)
        picks = {"smallest": sizes[0], "median": sizes[len(sizes) // 2], "largest": sizes[-1]}
        mean, square = tally.sums / tally.counts.clip(1)
        rows["sizes"] = ", ".join(f"{name} {w}x{h}" for name, (w, h) in picks.items())
        rows["stored as"] = "; ".join(
            "{:,} with {}, raw range {:g} to {:g}".format(count, form, *tally.ranges[form])
            for form, count in tally.forms.most_common(SHOWN)
        )
        rows["altered"] = (
            "; ".join(f"{n:,} {rule}" for rule, n in tally.rules.most_common()) or "none"
        )
        rows["mean"] = " ".join(f"{value:.4f}" for value in mean)
        rows["std"] = " ".join(f"{value:.4f}" for value in np.sqrt((square - mean**2).clip(0)))
    if source.labels is not None:
        counts = Counter(source.labels.tolist()).most_common()
        named = [f"{source.classes[n] if n >= 0 else '(none)'} {count:,}" for n, count in counts]
        shown = named if len(named) <= 2 * SHOWN else [*named[:SHOWN], "...", *named[-SHOWN:]]
        rows["classes"] = ", ".join(shown)
    return rows
