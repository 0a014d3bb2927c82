"""Pictures as people keep them."""

import json
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from messy_folder import draw_picture
from PIL import Image
from processes import module
from tiny import sources

import simclr
from simclr.config.schema import DataConfig
from simclr.data.images import decode

RGB = np.asarray(draw_picture())


def error(image, expected):
    assert image.mode == "RGB" and np.shape(image) == np.shape(expected)
    return np.abs(np.asarray(image, float) - np.asarray(expected)).mean()


def test_all_expectations_of_the_messy_folder(messy):
    expected = json.loads((messy / "expected.json").read_text())
    source = sources(messy / "images", tile="none")["train"]
    assert len(expected) == 54 and source.labels is None
    found = [source.name(index) for index in range(len(source))]
    assert found == sorted(name for name in expected if expected[name]["status"] != "ignored")
    for name in found:
        if expected[name]["status"] == "unreadable":
            with pytest.raises(simclr.Error, match="Cannot read"):
                simclr.read_image(messy / "images" / name)
        else:
            with Image.open(messy / expected[name]["reference"]) as reference:
                difference = error(simclr.read_image(messy / "images" / name), reference)
            assert difference <= expected[name]["tolerance"], name


def png(width, height, depth, content):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(content)) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + chunks


TWELVE_BITS = np.rint(RGB / 255 * 4095).astype(np.uint16)


@pytest.mark.parametrize(
    ("samples", "options"),
    [
        (TWELVE_BITS, {}),
        (TWELVE_BITS, {"byteorder": ">"}),
        (TWELVE_BITS, {"compression": "zlib"}),
        (TWELVE_BITS, {"tile": (32, 32)}),
        (np.dstack([TWELVE_BITS, np.full((120, 160), 65535, np.uint16)]), {"extrasamples": [2]}),
        (TWELVE_BITS.transpose(2, 0, 1), {"planarconfig": "separate"}),
        (RGB.transpose(2, 0, 1), {"planarconfig": "separate"}),
        ((RGB / 255).astype(np.float32), {}),
        (RGB * 2.5 - 100, {}),
        (np.rot90(TWELVE_BITS), {"extratags": [(274, "H", 1, 6)]}),
        (np.rot90(RGB), {"extratags": [(274, "H", 1, 6)]}),
        (np.rot90(RGB / 255), {"extratags": [(274, "H", 1, 6)]}),
    ],
)
def test_colour_tiffs(samples, options):
    tifffile.imwrite("a.tif", samples, photometric="rgb", **options)
    assert error(simclr.read_image("a.tif"), RGB) == 0
    with decode.opened("a.tif", DataConfig()) as picture:
        assert picture.size == (160, 120)


@pytest.mark.parametrize(
    ("dtype", "scale", "shift"),
    [("u4", 2**24, 0), ("i4", 1000, 0), ("i2", 10, -1000), ("i1", 1, -128), ("f8", 1 / 255, 0)],
)
def test_grey_tiffs(dtype, scale, shift):
    grey = RGB[..., 1].astype(np.int64)
    tifffile.imwrite("a.tif", (grey * scale + shift).astype(dtype))
    assert error(simclr.read_image("a.tif"), np.dstack([grey] * 3)) == 0


def test_a_deep_colour_png():
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in TWELVE_BITS)
    Path("a.png").write_bytes(png(160, 120, 16, rows))
    assert error(simclr.read_image("a.png"), RGB) == 0


def test_a_value_range_replaces_the_guess():
    Image.fromarray(np.array([[0, 100, 200, 700]], np.uint16)).save("a.png")
    with decode.opened("a.png", DataConfig(value_range=[100, 610])) as picture:
        assert np.asarray(picture.decode())[0, :, 0].tolist() == [0, 0, 50, 255]


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((8, 8, 13), {"photometric": "minisblack", "planarconfig": "contig"}),
        ((64, 48, 13), {}),
        ((5, 8, 8), {"imagej": True, "metadata": {"axes": "CYX"}}),
    ],
)
def test_bands_of_no_stated_colour_are_never_dropped(shape, options):
    tifffile.imwrite("a.tif", np.zeros(shape, np.uint8), **options)
    with pytest.raises(simclr.Error, match=r"(13|5) bands"):
        simclr.read_image("a.tif")


def test_the_pixel_limit_is_ours_and_is_read_from_the_header():
    Path("huge.png").write_bytes(png(30_000, 30_000, 8, b""))
    with pytest.raises(simclr.Error, match=r"30000 by 30000 pixels is more than data.max_pixels"):
        simclr.read_image("huge.png")
    Path("photo.png").write_bytes(png(16_320, 12_240, 8, b""))  # 200 megapixels
    with pytest.raises(simclr.Error, match="truncated"):  # so it was let through to be decoded
        simclr.read_image("photo.png")
    assert Image.MAX_IMAGE_PIXELS is not None


def test_heic_with_and_without_its_extra(monkeypatch):
    module("pillow_heif").from_pillow(draw_picture()).save("a.HEIC", quality=95)
    assert error(simclr.read_image("a.HEIC"), RGB) < 4
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.delitem(Image.OPEN, "HEIF")
    monkeypatch.setattr(decode, "_formats", decode._formats.__wrapped__)
    with pytest.raises(simclr.Error, match=r"\[heic\]"):
        simclr.read_image("a.HEIC")
