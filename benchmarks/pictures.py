"""The images that the benchmarks read."""

import argparse
import itertools
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

SIZE = (500, 375)  # ImageNet's most common one


def add_photos_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--photos", type=Path, help="a folder of ImageNet's JPEGs, or the like")


def find_photos(folder: Path | None, scratch: Path) -> list[Path]:
    if folder is None:
        print("No --photos, so these figures are from made-up JPEGs of ImageNet's size.")
        return made_up(scratch / "made-up", 160, SIZE)
    found = (path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if photos := sorted(itertools.islice(found, 20_000)):
        return [photo.resolve() for photo in photos]
    raise SystemExit(f"There are no JPEGs in --photos {folder}.")


def made_up(folder: Path, count: int, size: tuple[int, int]) -> list[Path]:
    """Noise at several scales, which compresses about as a photo does."""
    generator = np.random.default_rng(0)

    def layer(scale: int) -> Image.Image:
        shape = size[1] // scale + 1, size[0] // scale + 1, 3
        return Image.fromarray(generator.integers(0, 256, shape, np.uint8)).resize(size)

    return _save((Image.blend(layer(32), layer(2), 0.3) for _ in range(count)), folder)


def twelve_megapixels(photos: list[Path], folder: Path, count: int) -> list[Path]:
    """Mosaics of 8 by 8 photos. An enlarged photo would lack a camera's detail, and decode fast."""
    tiles = itertools.cycle(photos)

    def mosaic() -> Image.Image:
        whole = Image.new("RGB", (8 * SIZE[0], 8 * SIZE[1]))
        for across, down in itertools.product(range(8), repeat=2):
            with Image.open(next(tiles)) as tile:
                whole.paste(tile.resize(SIZE), (across * SIZE[0], down * SIZE[1]))
        return whole

    return _save((mosaic() for _ in range(count)), folder)


def thirteen_bands(folder: Path, count: int) -> str:
    """Uncompressed tiles of noise, of the size and depth of BigEarthNet's."""
    folder.mkdir(parents=True)
    generator = np.random.default_rng(0)
    for number in range(count):
        tile = generator.integers(0, 10_000, (120, 120, 13), np.uint16)
        path = folder / f"{number}.tif"
        tifffile.imwrite(path, tile, photometric="minisblack", planarconfig="contig")
    return str(folder)


def as_parquet(photos: list[Path], path: Path, count: int) -> str:
    """In row groups of 100, as Hugging Face writes images."""
    import pyarrow.parquet

    repeated = itertools.islice(itertools.cycle(photos), count)
    rows = [{"image": {"bytes": photo.read_bytes(), "path": photo.name}} for photo in repeated]
    table = pyarrow.Table.from_pylist(rows)
    pyarrow.parquet.write_table(table, path, row_group_size=100, use_dictionary=False)
    return str(path)


def linked(photos: list[Path], folder: Path, count: int) -> str:
    """A folder of `count` images, in which the photos repeat."""
    folder.mkdir(parents=True)
    for number, photo in zip(range(count), itertools.cycle(photos)):
        (folder / f"{number}.jpg").symlink_to(photo)
    return str(folder)


def _save(images: Iterable[Image.Image], folder: Path) -> list[Path]:
    folder.mkdir(parents=True)
    for number, image in enumerate(images):
        image.save(folder / f"{number}.jpg", quality=90)
    return sorted(folder.iterdir())
