"""Small made-up pictures and data sets that are common in the field and easy to misread.

Each case says its "right" result in a sentence. A picture names its "file" and its "reference".
A layout names its "root", and how many "train" images, "val" images and "classes" there are.
"""

import io
import itertools
import json
import struct
import tarfile
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from messy_folder import draw_picture, encode
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin

Files = Mapping[str, bytes | str]
Expected = dict[str, dict[str, str | int]]

CLASSES = ("ash", "elm", "oak")
TRAIN, VAL = range(12), range(12, 18)  # the numbers of the images in each split
EXTRA_SAMPLES, GDAL_NODATA, PRIVATE = 338, 42113, 65000  # TIFF tags


def write(folder: Path, files: Files) -> None:
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(as_bytes(data))


def as_bytes(data: bytes | str) -> bytes:
    return data.encode() if isinstance(data, str) else data


def tiff(samples: NDArray[Any], no_data: int | None = None, **options: Any) -> bytes:
    buffer = io.BytesIO()
    tags = [] if no_data is None else [(GDAL_NODATA, "s", 0, str(no_data), True)]
    tifffile.imwrite(buffer, samples, metadata=None, extratags=tags, **options)
    return buffer.getvalue()


def tiff_of_4_bits(levels: NDArray[np.uint8], **options: Any) -> bytes:
    """Write two samples to a byte, then say so in the header."""
    buffer = io.BytesIO(tiff(levels[:, ::2] << 4 | levels[:, 1::2], **options))
    with tifffile.TiffFile(buffer) as file:
        file.pages.first.tags["ImageWidth"].overwrite(levels.shape[1])
        file.pages.first.tags["BitsPerSample"].overwrite(4)
    return buffer.getvalue()


def make_pictures(out: Path) -> Expected:
    expected: Expected = {}

    def case(name: str, data: bytes, look: NDArray[Any], right: str) -> None:
        file = "picture.png" if data.startswith(b"\x89PNG") else "picture.tif"
        write(
            out / name,
            {file: data, "reference.png": encode(Image.fromarray(look).convert("RGB"), "PNG")},
        )
        expected[name] = {
            "right": right,
            "file": f"{name}/{file}",
            "reference": f"{name}/reference.png",
        }

    picture = draw_picture()
    rgb, gray = np.asarray(picture), np.asarray(picture.convert("L"))
    levels = gray / 255

    for kind, samples in {"float32": levels, "int16": np.rint(levels * 3000 - 1000)}.items():
        data = tiff(samples.astype(kind), byteorder=">", compression="zlib")
        case(f"tiff_big_endian_{kind}", data, gray, "The same picture as in a little-endian file.")

    hole = np.zeros(gray.shape, bool)
    hole[:6, :6] = True
    for kind, value, samples in (
        ("float32", -9999, 200 + levels * 600),
        ("uint16", 65535, np.rint(levels * 4095)),
    ):
        data = tiff(np.where(hole, value, samples).astype(kind), no_data=value)
        right = f"GDAL_NODATA marks {value} as missing. It is black, and sets no range."
        case(f"tiff_no_data_{kind}", data, np.where(hole, 0, gray), right)

    data = tiff(np.dstack([rgb, gray[::-1]]), photometric="rgb", extrasamples=["unspecified"])
    case(
        "tiff_near_infrared",
        data,
        rgb,
        "The first three bands. A fourth of no stated meaning is not alpha.",
    )
    data = data.replace(struct.pack("=H", EXTRA_SAMPLES), struct.pack("=H", PRIVATE), 1)
    right = "No tag calls the fourth band alpha, so it is the first three bands."
    case("tiff_near_infrared_untagged", data, rgb, right)

    data = tiff(65535 - gray.astype(np.uint16) * 257, photometric="miniswhite", byteorder=">")
    case("tiff_white_is_zero", data, gray, "Zero is white, in either byte order.")

    colours, indices = np.unique(rgb.reshape(-1, 3), axis=0, return_inverse=True)
    palette = np.zeros((3, 65536), np.uint16)
    palette[:, : len(colours)] = colours.T.astype(np.uint16) * 257
    data = tiff(
        indices.reshape(gray.shape).astype(np.uint16), photometric="palette", colormap=palette
    )
    case("tiff_palette_16bit", data, rgb, "The palette's colours, not its indices as grey.")

    data = tiff_of_4_bits(gray >> 4, bigtiff=True, byteorder=">")
    case("tiff_4bit", data, (gray >> 4) * 17, "15 is white.")

    bands = np.dstack([np.roll(gray, 9 * band, axis=1) for band in range(13)])
    bands[..., 1:4] = rgb[..., ::-1]
    data = tiff(
        np.rint(bands / 255 * 4095).astype(np.uint16),
        photometric="minisblack",
        planarconfig="contig",
    )
    right = "Bands 4, 3 and 2 give the reference. A refusal says how to choose them."
    case("tiff_13_bands", data, rgb, right)

    text = PngImagePlugin.PngInfo()
    text.add_text("Comment", "a long history of edits\n" * 100_000, zip=True)
    right = "Metadata that unpacks to more than 1 MiB does not make the picture unreadable."
    case("png_large_text", encode(picture, "PNG", pnginfo=text), rgb, right)
    case("png_large_profile", encode(picture, "PNG", icc_profile=bytes(2 << 20)), rgb, right)
    return expected


def pixels(n: int) -> NDArray[np.uint8]:
    return np.asarray(draw_picture().rotate(17 * n).resize((32, 32)))


def jpeg(n: int) -> bytes:
    return encode(Image.fromarray(pixels(n)), "JPEG")


def mask(n: int) -> bytes:
    return encode(Image.fromarray((pixels(n)[..., 0] > 128).astype(np.uint8) * 255), "PNG")


def label(n: int) -> str:
    return CLASSES[n % len(CLASSES)]


def each(numbers: Iterable[int], *members: str) -> dict[str, bytes | str]:
    """Files for each number. A name may hold {n} and {label}, and its extension says what."""
    files: dict[str, bytes | str] = {}
    for n, member in itertools.product(numbers, members):
        contents: Files = {
            "jpg": jpeg(n),
            "png": mask(n),
            "cls": str(n % len(CLASSES)),
            "json": f'{{"id": {n}}}',
        }
        name = member.format(n=f"{n:04}", label=label(n))
        files[name] = contents.get(
            name.rpartition(".")[2], f"A drawing, turned by {17 * n} degrees.\n"
        )
    return files


def lines(*rows: str) -> str:
    return "".join(f"{row}\n" for row in rows)


def tar(files: Files) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(as_bytes(data))
            archive.addfile(member, io.BytesIO(as_bytes(data)))
    return buffer.getvalue()


def zipped(files: Files) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def npz(**arrays: Any) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def parquet(numbers: range, **options: Any) -> bytes:
    import pyarrow.parquet

    rows = [
        {"image": {"bytes": jpeg(n), "path": f"{n:04}.jpg"}, "label": n % len(CLASSES)}
        for n in numbers
    ]
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": CLASSES}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist(rows, metadata=metadata), buffer, **options
    )
    return buffer.getvalue()


def make_layouts(out: Path) -> Expected:
    expected: Expected = {}

    def case(name: str, files: Files, right: str, root: str = "", **numbers: int) -> None:
        write(out / name, files)
        expected[name] = {"right": right, "root": Path(name, root).as_posix(), **numbers}

    # Folders

    files = each(TRAIN, "images/{n}.jpg", "masks/{n}.png")
    case(
        "images_and_masks", files, "Masks are passed over, with a note.", train=12, val=0, classes=0
    )

    files = each(TRAIN, "train2017/{n}.jpg") | each(VAL, "val2017/{n}.jpg")
    for split, numbers in {"train2017": TRAIN, "val2017": VAL}.items():
        images = [{"id": n, "file_name": f"{n:04}.jpg"} for n in numbers]
        files[f"annotations/instances_{split}.json"] = json.dumps(
            {"images": images, "annotations": []}
        )
    case(
        "coco", files, "train2017 and val2017 are splits, not classes.", train=12, val=6, classes=0
    )

    files = each(TRAIN, "train_images/{n}.jpg") | each(VAL, "test_images/{n}.jpg")
    files["train.csv"] = lines("image_id,label", *(f"{n:04}.jpg,{label(n)}" for n in TRAIN))
    right = "The two folders are splits. The classes are the 3 of train.csv, or none."
    case("train_images_and_test_images", files, right, train=12, val=6)

    files = {}
    for batch, numbers in {"00000": TRAIN[:6], "00001": TRAIN[6:]}.items():
        files |= each(numbers, *(f"{batch}/{batch}{{n}}.{kind}" for kind in ("jpg", "txt", "json")))
        files[f"{batch}_stats.json"] = json.dumps({"count": 6, "successes": 6})
    case(
        "img2dataset",
        files,
        "The numbered folders are batches, not classes.",
        train=12,
        val=0,
        classes=0,
    )

    files = each(TRAIN, "Training/{label}/{n}.jpg") | each(VAL, "Testing/{label}/{n}.jpg")
    case(
        "training_and_testing",
        files,
        "Training and Testing are splits.",
        train=12,
        val=6,
        classes=3,
    )

    files = each(TRAIN, "images/train/{n}.jpg") | each(VAL, "images/val/{n}.jpg")
    for split, numbers in {"train": TRAIN, "val": VAL}.items():
        files |= {
            f"labels/{split}/{n:04}.txt": lines("0 0.3 0.3 0.2 0.2", "1 0.7 0.6 0.3 0.4")
            for n in numbers
        }
    files["data.yaml"] = lines("train: images/train", "val: images/val", "names: [ash, elm]")
    case(
        "yolo",
        files,
        "The splits lie under images. Boxes are no classes.",
        train=12,
        val=6,
        classes=0,
    )

    shard = tar(each(TRAIN, "{n}.jpg", "{n}.cls"))
    sheet, run = (
        {"inspection/pairs.png": encode(draw_picture(), "PNG")},
        {"runs/demo/run.json": '{"format": 1}'},
    )
    right = "With data.root=., what simclr itself wrote into the folder changes nothing."
    case(
        "own_output_in_classes",
        each(TRAIN, "{label}/{n}.jpg") | sheet,
        right,
        train=12,
        val=0,
        classes=3,
    )
    case(
        "own_output_beside_train",
        each(TRAIN, "train/{label}/{n}.jpg") | run,
        right,
        train=12,
        val=0,
        classes=3,
    )
    case("own_output_beside_shards", {"000.tar": shard} | sheet, right, train=12, val=0, classes=3)

    files = each(TRAIN, "train/{n}.jpg")
    rows = [json.dumps({"file_name": f"{n:04}.jpg", "label": label(n)}) for n in TRAIN]
    files["train/metadata.jsonl"] = lines(*rows)
    case("metadata_jsonl", files, "metadata.jsonl gives the labels.", train=12, val=0, classes=3)

    # Lists

    files = each([*TRAIN, *VAL], "photos/{n}.jpg")
    rows = [
        f"photos/{n:04}.jpg,{label(n)},{'train' if n in TRAIN else 'val'}" for n in (*TRAIN, *VAL)
    ]
    files["list.csv"] = lines("path,label,split", *rows)
    case(
        "csv_split_column",
        files,
        "Only rows marked train are trained on.",
        "list.csv",
        train=12,
        val=6,
        classes=3,
    )

    files = each(TRAIN, "train/{n}.jpg") | each(VAL, "test/{n}.jpg")
    files["train.csv"] = lines("id,label", *(f"{n:04},{label(n)}" for n in TRAIN))
    right = "Each id names a file in a folder beside the list."
    case("csv_bare_ids", files, right, "train.csv", train=12, val=0, classes=3)

    files = each(TRAIN, "photos/{n}.jpg")
    rows = [
        f"photos/{n:04}.jpg,{label(n + box)},{box},{n},20,30"
        for n in TRAIN
        for box in range(1 + n % 3)
    ]
    files["boxes.csv"] = lines("filename,class,xmin,ymin,xmax,ymax", *rows)
    right = "Each image counts once, and the classes of its boxes are its tags."
    case("csv_boxes", files, right, "boxes.csv", train=12, val=0, classes=3)

    # Shards

    files = {"train-000.tar": shard, "val-000.tar": tar(each(VAL, "{n}.jpg", "{n}.cls"))}
    case(
        "shards_of_two_splits",
        files,
        "The shards' names give the splits.",
        train=12,
        val=6,
        classes=3,
    )

    files = {"train-000.tar": shard[: shard.index(b"0006.jpg") + 100]}
    case(
        "shard_truncated",
        files,
        "A refusal or a warning names the shard, which ends within a member's header.",
    )

    files = {"000.tar": tar(each(TRAIN, "{n}.image.jpg", "{n}.label.cls"))}
    right = "A sample's key ends at the first dot of the base name."
    case(
        "shard_named_fields",
        files,
        f"{right} label.cls gives its label.",
        train=12,
        val=0,
        classes=3,
    )

    files = {"000.tar": tar(each(TRAIN, "{n}.jpg", "{n}.mask.v2.png", "{n}.cls"))}
    case(
        "shard_field_with_dots",
        files,
        f"{right} mask.v2.png is a field of it.",
        train=12,
        val=0,
        classes=3,
    )

    files = {"000.tar": tar(each(TRAIN, "{n}.left.jpg", "{n}.right.jpg", "{n}.cls"))}
    case(
        "shard_two_views",
        files,
        f"{right} Both views are used, or one with a note.",
        val=0,
        classes=3,
    )

    files = {"000.tar": tar({"scan.jpg": jpeg(0)} | each(TRAIN[1:], "scan.{n}.jpg"))}
    case(
        "shard_dotted_names",
        files,
        "All 12 images are used, or a note counts the 11 that are passed over.",
    )

    # Other containers

    files = {"trees.zip": zipped(each(TRAIN, "trees/{label}/{n}.jpg"))}
    case("zip", files, "Read as the folder that it holds.", "trees.zip", train=12, val=0, classes=3)

    several = np.array([[(n + 1) >> bit & 1 for bit in range(4)] for n in TRAIN], np.uint8)
    files = {
        "images.npz": npz(train_images=np.stack([pixels(n) for n in TRAIN]), train_labels=several)
    }
    right = "Labels of shape (N, K) are tags."
    case("npz_multi_label", files, right, "images.npz", train=12, val=0)

    files = {
        "data/train-00000-of-00001.parquet": parquet(TRAIN),
        "data/test-00000-of-00001.parquet": parquet(VAL),
    }
    right = "The columns image and label are read, and the files' names give the splits."
    case("parquet", files, right, train=12, val=6, classes=3)
    return expected
