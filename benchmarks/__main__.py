"""`make bench`: CPU time and memory beside lightly. Run nothing else meanwhile."""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks import pictures
from benchmarks.measure import Figures, call, describe_host, in_turn

PEER, OURS = "benchmarks.peer:", "benchmarks.ours:"
TRAINING_STEPS = 16


def side(target: str, *arguments: object) -> Callable[[], Figures]:
    return lambda: dict(call(target, *arguments).result)


def show(measure: str, peer: Figures, ours: Figures) -> None:
    theirs, own = 1000 * peer["seconds"], 1000 * ours["seconds"]
    print(f"{measure:<54}{theirs:>10,.2f}{own:>10,.2f}{theirs / own:>7.1f}", flush=True)


def loader(options: argparse.Namespace, scratch: Path) -> None:
    photos = pictures.find_photos(options.photos, scratch)
    jpegs, shards = pictures.linked(photos, scratch / "jpegs", 1280), str(scratch / "shards")
    packing = ["pack", f"data.root={jpegs}", f"out={shards}", "short_side=256"]
    if call("simclr.cli:main", packing).result:
        raise SystemExit("`simclr pack` failed on these photos. Run it to see why.")
    sides = [side(PEER + "load", jpegs, 64)]
    # More epochs for the faster sides, so that starting a worker weighs alike in all.
    ways = (jpegs, 64, 4), (shards, 64, 8), (jpegs, 64, 2, True)
    sides += [side(OURS + "load", *way) for way in ways]
    table = pictures.as_parquet(photos, scratch / "train.parquet", 1280)
    sides += [side(OURS + "load", table, 64, 4), side(OURS + "load_past_the_cache", table, 64)]
    peer, from_jpegs, from_shards, distorted, cached, uncached = in_turn(sides, options.rounds)
    show("An image, from a JPEG to 224 px", peer, from_jpegs)
    show("  ours from shards at 256 px", peer, from_shards)
    show("  ours with colour and blur", peer, distorted)
    show("  ours from Parquet that fits the cache", peer, cached)
    show("  ours from Parquet that does not", peer, uncached)

    tiles = pictures.thirteen_bands(scratch / "tiles", 640)
    sides = [side(owner + "load_bands", tiles, 64) for owner in (PEER, OURS)]
    show("A TIFF of 13 bands, against tifffile and torchvision", *in_turn(sides, options.rounds))

    mosaics = pictures.twelve_megapixels(photos, scratch / "mosaics", 5)
    large = pictures.linked(mosaics, scratch / "large", 96)
    sides = [side(PEER + "load", large, 32), side(OURS + "load", large, 32, 2)]
    show("An image, from a JPEG of 12 megapixels", *in_turn(sides, options.rounds))


def training(options: argparse.Namespace, scratch: Path) -> None:
    if (root := options.cifar10) is None:
        print("No --cifar10, so this figure is from made-up JPEGs of its size.")
        pictures.made_up((root := scratch / "cifar10") / "train", 4096, (32, 32))

    def per_image(target: str, *arguments: object) -> Callable[[], Figures]:
        return lambda: {"seconds": call(target, str(root), 256, *arguments).result / 256}

    sides = [
        per_image(PEER + "train", 1e-3, TRAINING_STEPS),
        per_image(OURS + "train", TRAINING_STEPS, "fp32"),
        per_image(OURS + "train", TRAINING_STEPS, "auto"),
    ]
    peer, in_fp32, by_default = in_turn(sides, options.rounds)
    show("An image, in whole training with the same maths", peer, in_fp32)
    show("The same, with our default precision", peer, by_default)


def loss(options: argparse.Namespace, _: Path) -> None:
    peer, ours = in_turn([side(owner + "loss", 8192) for owner in (PEER, OURS)], options.rounds)
    show("NT-Xent at batch 8,192, forward and backward", peer, ours)
    print(
        f"Its extra memory: {peer['bytes'] / 1e6:,.0f} MB, and ours {ours['bytes'] / 1e6:,.0f} MB"
    )


def memory(*_: object) -> None:
    for batch in (16_384, 32_768):
        extra = call(OURS + "loss", batch, threads=None).result["bytes"]
        print(f"NT-Xent's extra memory at batch {batch:,}: {extra / 1e6:,.0f} MB", flush=True)
    small, large = (call(OURS + "step_memory", n, threads=None).result for n in (256, 2048))
    for name, counted in (("the process", 0), ("less its imports", 1)):
        low, high = ((each["bytes"] - counted * each["imports"]) / 1e6 for each in (small, large))
        print(
            f"A ViT-S/16 step's peak at batch 256 and 2,048, {name}: "
            f"{low:,.0f} and {high:,.0f} MB, {high / low:.2f} times"
        )


def main() -> None:
    parts = {part.__name__: part for part in (loader, training, loss, memory)}
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    pictures.add_photos_option(parser)
    parser.add_argument("--cifar10", type=Path, help="class folders under train/")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--only", choices=parts)
    options = parser.parse_args()
    if options.cifar10 and not (options.cifar10 / "train").is_dir():
        parser.error(f"{options.cifar10} must hold train/.")
    print(describe_host("lightly"))
    print(f"{f'CPU ms, medians of {options.rounds}':<54}{'lightly':>10}{'ours':>10}{'ratio':>7}")
    with tempfile.TemporaryDirectory() as scratch:
        for name in [options.only] if options.only else parts:
            parts[name](options, Path(scratch))


if __name__ == "__main__":
    main()
