"""`simclr inspect`: read every image, and show what training would make of them."""

import dataclasses
import functools
import math
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin

from simclr import log
from simclr.commands.context import Context, command
from simclr.config.schema import Config
from simclr.data.bands import RGB
from simclr.data.collection import Collection, Splits, split_lines
from simclr.data.images.picture import FIRST_FRAME, Bands, Meaning, Picture
from simclr.data.labels.names import NO_LABEL
from simclr.data.manifest import SPLITS
from simclr.data.roots import addresses
from simclr.data.sources.folder import SIGNATURE, is_signed
from simclr.data.sources.shards import NO_CHECKSUM, index_beside, is_whole
from simclr.distributed.backends.choose import choose_device
from simclr.distributed.launch.watchdog import heartbeat
from simclr.errors import RunError
from simclr.files import is_unedited_output, write_atomically
from simclr.model.spec import ModelSpec
from simclr.plan import pretraining
from simclr.reporting.figures import band_sheet, pair_sheet
from simclr.reporting.predictions import PLACE
from simclr.reporting.progress import Progress
from simclr.reporting.tables import as_text, write_skipped, writing_csv
from simclr.runs.locate import default_name, locate
from simclr.runs.outputs import is_list_of_skipped

FILES = {
    "{out}/pairs.png": is_signed,
    "{out}/bands.png": is_signed,
    "{out}/skipped.tsv": is_list_of_skipped,
}
SHOWN = 10  # Long lists are cut to this many entries.


@command
def inspect(context: Context) -> None:
    out = context.output("inspection", FILES)
    config, splits = _plan(context)
    images = splits["train"]
    preprocessing = ModelSpec.of_run(config).preprocessing
    (out / "bands.png").unlink(missing_ok=True)
    skipped: dict[str, str] = {}
    if images.source.kind != "noise":
        _write_manifest(images, out)
    workers = config.data.workers if isinstance(config.data.workers, int) else context.backend.cpus
    readable = {}
    for (split, collection), found in zip(splits.items(), split_lines(splits), strict=True):
        log.row("found", found)
        if collection.source.kind == "shards":
            _verify_shards(collection)
        tally = _measure(collection, preprocessing.bands, workers, skipped)
        readable[split] = len(tally.sizes)
        _summarise(collection, tally)
    for name, reason in list(skipped.items())[:SHOWN]:
        log.row("skipped", f"{name}: {reason}")
    write_skipped(out / "skipped.tsv", skipped)
    if not readable["train"]:
        raise RunError(f"No training image is readable. {out / 'skipped.tsv'} says why.")
    _save(pair_sheet(images, config, preprocessing.bands), out / "pairs.png")
    log.row("pairs", f"{out / 'pairs.png'}: training's first views, recipe {config.recipe}")
    if preprocessing.bands and (sheet := band_sheet(images, preprocessing)):
        _save(sheet, out / "bands.png")
        log.row("each band", f"{out / 'bands.png'}: a few images, band by band")


def _write_manifest(images: Collection, out: Path) -> None:
    """List every image with its label, split and group, unless the user has edited that list."""
    path = out / "manifest.csv"
    if path.exists() and not is_unedited_output(path):
        log.row("manifest", f"{path} keeps your edits. For a new one, name another out.")
        return
    if path.exists() and any(path.resolve() == each.root.resolve() for each in images.sources):
        return
    manifest = images.manifest
    columns = ["path", "label", "split", "group", *PLACE * (manifest.boxes is not None)]
    with writing_csv(path, columns) as table:
        for row, address in enumerate(_addresses(images)):
            heartbeat()
            texts = manifest.label(row), manifest.group(row)
            label, group = (f"'{each}" if each in NO_LABEL else as_text(each) for each in texts)
            place = []
            if part := manifest.part(row):
                place = [*part[0], max(0, part[1])]
            table.writerow([address, label, SPLITS[manifest.splits[row]], group, *place])
    log.row("manifest", f"{path}: correct any label, split or group, and give it as data.root")


def _addresses(images: Collection) -> Iterator[str]:
    """A list can name the files of both roots, or else the images inside data.root alone."""
    manifest = images.manifest
    for number, source in enumerate(images.sources):
        names = list(map(manifest.name, np.flatnonzero(manifest.root_numbers == number).tolist()))
        if source.kind == "files" and images.sources[0].kind == "files":
            yield from (os.path.abspath(source.folder / name) for name in names)
        elif number == 0:
            root = os.path.abspath(source.root) if source.kind != "python" else str(source.root)
            yield from addresses(root, names, source.containers, manifest.locators)


def _save(sheet: Image.Image, path: Path) -> None:
    """Sign the picture, so that it is never taken for one of the user's."""
    text = PngImagePlugin.PngInfo()
    text.add_text("Software", SIGNATURE)
    with write_atomically(path) as file:
        sheet.save(file, "PNG", pnginfo=text)


def _verify_shards(images: Collection) -> None:
    assert images.manifest.locators is not None
    numbers = np.unique(images.manifest.locators[images.rows, 0])
    shards = [images.source.folder / images.source.containers[number] for number in numbers]
    packed = [shard for shard in shards if index_beside(shard).exists()]
    if (images.manifest.locators[images.rows, 3] == NO_CHECKSUM).all():
        log.row("checksums", "these shards have none")
        return
    damaged = [shard for shard in packed if not is_whole(shard)]
    log.row("checksums", f"{len(packed) - len(damaged):,} of {len(packed):,} shards are whole")
    for shard in damaged[:SHOWN]:
        log.warning(f"{shard} is damaged. The same `simclr pack` mends it.")


def _plan(context: Context) -> tuple[Config, Splits]:
    """Print the plan that `simclr train` would run with these keys, and return its settings."""
    request = context.request
    request.settings.pop("out")
    request.overrides.pop("out", None)
    run = locate(request, default_name(request), context.backend, stack=None)
    config = pretraining.config_before_rules(request, run)
    initial = context.initial_weights(config, run)
    splits = context.open_splits(config.data, every_split=True)
    device, count = choose_device("auto")
    if config.device not in ("auto", device):  # The run may be meant for another host.
        device, count = config.device, 1
    facts = context.facts(len(splits["train"]), initial)
    facts = dataclasses.replace(facts, device=device, ranks=config.launch.nproc or count)
    log.row("plan", "this is what `simclr train` would do with these keys. Nothing trains now")
    config = pretraining.plan_pretraining(config, run, splits["train"], facts).config
    log.row("run folder", run.location)
    log.row("model", f"{ModelSpec.of_run(config).summary()}; recipe {config.recipe}")
    if config.train.minutes and initial:
        log.row("open", "given labels, training may still choose a smaller image size and depth")
    return config, splits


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
    images: Collection, bands: Bands | None, workers: int, skipped: dict[str, str]
) -> _Tally:
    tally = _Tally()
    measure = functools.partial(_measure_one, bands)
    with Progress("reading", len(images)) as progress:
        for measured, failures in images.read_in_workers(measure, workers):
            for each in measured.values():
                tally.add(each)
            skipped.update(failures)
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


def _summarise(collection: Collection, tally: _Tally) -> None:
    log.row("readable", f"{len(tally.sizes):,} of {len(collection):,}")
    if tally.sizes:
        sizes = sorted(tally.sizes, key=math.prod)
        picks = {"smallest": sizes[0], "median": sizes[len(sizes) // 2], "largest": sizes[-1]}
        log.row("sizes", ", ".join(f"{name} {w}x{h}" for name, (w, h) in picks.items()))
        forms = (
            "{:,} with {}, raw range {:g} to {:g}".format(count, form, *tally.ranges[form])
            for form, count in tally.forms.most_common(SHOWN)
        )
        log.row("stored as", "; ".join(forms))
        rules = (f"{count:,} {rule}" for rule, count in tally.rules.most_common())
        log.row("altered", "; ".join(rules) or "none")
        mean, square = tally.sums / tally.counts.clip(1)
        log.row("mean", " ".join(f"{value:.4f}" for value in mean))
        log.row("std", " ".join(f"{value:.4f}" for value in np.sqrt((square - mean**2).clip(0))))
    if collection.labels is not None and collection.manifest.label_type != "numbers":
        counts = Counter(collection.labels.tolist()).most_common()
        named = [
            f"{collection.classes[n] if n >= 0 else '(none)'} {count:,}" for n, count in counts
        ]
        shown = named if len(named) <= 2 * SHOWN else [*named[:SHOWN], "...", *named[-SHOWN:]]
        log.row("classes", ", ".join(shown))
