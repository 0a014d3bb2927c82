"""Scenes, slides and stacks, read in parts. Their formats' own libraries say what is right."""

import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from processes import module
from tiny import assert_bit_identical, assert_same_losses, described, sources

from simclr.cli import main
from simclr.data.images import parts
from simclr.data.images.picture import UnreadableImage
from simclr.errors import SettingsError

NOISE = np.random.default_rng(0).integers(1, 60_000, (100, 140, 5), np.uint16)
RGB = (NOISE[..., :3] >> 9).astype(np.uint8) + 1
ON_CPU = ["device=cpu", "data.workers=0"]


def run(*typed):
    assert main([*map(str, typed), *ON_CPU]) == 0


def rows_of(path):
    with open(path) as file:
        return list(csv.DictReader(file))


def values_of(images, index, **more):
    return images.read(index, lambda each: each.values(range(1, each.bands + 1)), **more)


def assert_tiles_are(images, frames):
    """`frames` holds the whole file, as (frames, height, width, bands)."""
    covered = np.zeros(frames.shape[:3], bool)
    for index, (left, top, right, bottom, frame) in enumerate(images.places()):
        window = frame, slice(top, bottom), slice(left, right)
        np.testing.assert_array_equal(values_of(images, index), frames[window])
        covered[window] = True
    assert covered.all()


def write_scene(path, pixels, transform=None, tags=(), overviews=(), **options):
    rasterio = module("rasterio")
    height, width, count = pixels.shape
    options = {"crs": "EPSG:32633", "tiled": True, "blockxsize": 32, "blockysize": 32} | options
    transform = transform or rasterio.Affine(10, 0, 500_000, 0, -10, 6_000_000)
    with rasterio.open(
        path, "w", "GTiff", width, height, count, dtype=pixels.dtype, transform=transform, **options
    ) as scene:
        scene.update_tags(**dict(tags))
        scene.write(pixels.transpose(2, 0, 1))
        scene.build_overviews(overviews)


@pytest.mark.parametrize(
    "options",
    [
        {"compress": "deflate", "predictor": 2},
        {"compress": "lzw", "interleave": "band", "bigtiff": "yes"},
        {"compress": "zstd", "tiled": False, "blockysize": 7},
        {"tiled": False, "endianness": "big", "interleave": "band"},
        {},
    ],
)
def test_a_tile_is_the_scenes_window(options):
    write_scene("scene.tif", NOISE, **options)
    images = sources("scene.tif", tile=48)["train"]
    assert len(images) == 9 and images.places()[-1].tolist() == [92, 52, 140, 100, 0]
    assert_tiles_are(images, NOISE[None])


def test_a_slide_is_cut_unasked_as_openslide_reads_it_and_loses_its_glass():
    openslide = module("openslide")
    pixels = np.full((768, 1024, 3), 243, np.uint8)
    pixels[256:512, 512:] = np.asarray(Image.fromarray(RGB).resize((512, 256)))
    description = "Aperio Image Library\n1024x768|AppMag = 20|MPP = 0.5"
    options = {"tile": (240, 240), "compression": "jpeg", "subsampling": (1, 1), "metadata": None}
    Path("slides").mkdir()
    with tifffile.TiffWriter("slides/a.svs") as file:
        file.write(pixels, description=description, **options)
        file.write(pixels[::8, ::8], description=description, metadata=None)
        file.write(pixels[::2, ::2], description=description, **options)
    assert "2 train (no labels)" in described("slides") and "10 empty tiles" in described("slides")
    slide = openslide.OpenSlide("slides/a.svs")
    for more, level, corner in (({}, 0, [512, 256]), ({"pixel_size": 1}, 1, [512, 0])):
        images = sources("slides", **more)["train"]
        assert images.places()[0, :3].tolist() == [*corner, corner[0] + 256 * 2**level]
        expected = slide.read_region(corner, level, (256, 256)).convert("RGB")
        np.testing.assert_array_equal(values_of(images, 0), expected)


@pytest.mark.parametrize("most_decoded", [10**9, 0])
@pytest.mark.parametrize("options", [{"nodata": 7, "sparse_ok": True}, {"compress": "deflate"}])
def test_tiles_without_data_are_left_out(monkeypatch, options, most_decoded):
    monkeypatch.setattr(parts, "MAX_DECODED", most_decoded)
    pixels = np.full((96, 128, 1), options.get("nodata", 0), np.uint16)
    pixels[32:64, 64:96] = pixels[33, 101] = 9
    write_scene("scene.tif", pixels, **options)
    assert sources("scene.tif", tile=32)["train"].places()[:, :2].tolist() == [[64, 32], [96, 32]]


def test_only_large_scenes_are_cut_unasked_and_a_file_is_a_group():
    Path("set/a").mkdir(parents=True)
    Path("set/b").mkdir()
    large = np.ones((300, 1100, 3), np.uint8)
    write_scene("set/a/large.tif", large, compress="deflate")
    write_scene("set/b/small.tif", large[:, :600], compress="deflate")
    Image.fromarray(large).save("set/b/photo.png")
    images = sources("set")["train"]
    assert images.labels.tolist() == [0] * 10 + [1, 1] and len(set(images.groups)) == 3
    assert images.places()[-2:, 2].tolist() == [1100, 600]
    assert len(sources("set", tile="none")["train"]) == 3
    assert len(sources("set", tile=300)["train"]) == 10
    with pytest.raises(SettingsError, match=r"b/photo\.png does not record its pixels' size"):
        sources("set", pixel_size=20)


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ("TZCYX", {"imagej": True}),
        ("TZCYX", {"imagej": True, "truncate": True}),
        ("CTZYX", {"ome": True, "compression": "zlib"}),
    ],
)
def test_each_slice_and_moment_is_an_image_with_its_channels(axes, options):
    stack = np.stack([NOISE // (n + 1) for n in range(6)])
    stored = np.einsum(f"TZYXC->{axes}", stack.reshape(2, 3, *NOISE.shape))
    tifffile.imwrite("a.tif", stored, photometric="minisblack", metadata={"axes": axes}, **options)
    assert len(sources("a.tif")["train"]) == 6
    assert_tiles_are(sources("a.tif")["train"], stack)
    assert_tiles_are(sources("a.tif", tile=64)["train"], stack)


def test_films_volumes_and_plain_pages_are_stacks():
    pydicom, nibabel = module("pydicom"), module("nibabel")
    frames = NOISE.transpose(2, 0, 1) >> 4
    film = pydicom.Dataset()
    film.SOPClassUID = pydicom.uid.CTImageStorage
    film.set_pixel_data(frames, "MONOCHROME2", 12)
    film.save_as("film.dcm", enforce_file_format=True)
    nibabel.save(nibabel.Nifti1Image(frames.T, np.eye(4)), "volume.nii.gz")
    nibabel.save(nibabel.Nifti2Image(frames.T[:, :, None], np.eye(4)), "series.nii")
    for frame in frames:
        tifffile.imwrite("pages.tif", frame, append=True)
    for name in ("film.dcm", "volume.nii.gz", "series.nii", "pages.tif"):
        assert_tiles_are(sources(name)["train"], frames[..., None])
        assert_tiles_are(sources(name, tile=64)["train"], frames[..., None])
    assert_tiles_are(sources("pages.tif", tile=64, bands="all")["train"], (NOISE >> 4)[None])


@pytest.mark.parametrize(
    "table",
    [
        "path,left,top,right,bottom,label\na.png,0,0,140,64,wide\na.png,32,32,64,64,small",
        "Boxes\nFile;Class;X;Y;Width;Height\n\na.png;small;33,5;33;30;30\na.png;wide;0;0;140;64",
    ],
)
def test_a_table_labels_boxes_and_inspects_own_table_keeps_them(table):
    Image.fromarray(RGB).save("a.png")
    Path("boxes.csv").write_text(table)
    expected = [[1] * 5, [1, 0, 1, 1, 1], [-1] * 5, [-1] * 5]
    run("inspect", "data.root=boxes.csv", "data.tile=32")
    for root in ("boxes.csv", "inspection/manifest.csv"):
        images = sources(root, tile=32)["train"]
        assert images.classes == ["small", "wide"]
        assert images.labels.reshape(4, 5).tolist() == expected
    splits = sources("a.png", "boxes.csv", tile=32)
    assert (len(splits["train"]), len(splits["val"])) == (20, 10)


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        ("a.png,500000,6000000,500100,6000100,,x", "line 2 is no part of a.png"),
        ("a.png,0.1,0.1,0.5,0.5,,x", "in pixels"),
        ("a.png,0,0,lots,32,,x", "line 2 is no part"),
        ("a.png,0,0,32,32,1,x", "Count frames from 0"),
        ("a.png,0,0,16,16,,x\na.png,16,16,32,32,,y", "Lines 2 and 3 give one tile"),
    ],
)
def test_a_box_that_cannot_be_meant_is_refused(lines, said):
    Image.fromarray(RGB).save("a.png")
    Path("boxes.csv").write_text(f"path,xmin,ymin,xmax,ymax,frame,label\n{lines}")
    with pytest.raises(SettingsError, match=said):
        sources("boxes.csv", tile=32)


def test_a_damaged_tile_costs_that_tile_alone_even_when_its_neighbours_shift():
    write_scene("scene.tif", NOISE[:96, :128], compress="deflate")
    with tifffile.TiffFile("scene.tif") as tiff, open("scene.tif", "r+b") as file:
        os.pwrite(file.fileno(), bytes(99), tiff.pages.first.dataoffsets[5])
    images = sources("scene.tif", tile=32)["train"]
    _, failures = images.read_each(lambda picture: picture.values([1]), range(12))
    assert [name for name, _ in failures] == ["scene.tif#32,32,64,64"]
    np.testing.assert_array_equal(values_of(images, 6, shift=-0.25), NOISE[32:64, 64:96])
    np.testing.assert_array_equal(values_of(images, 6, shift=-0.75), NOISE[32:64, 72:104])
    np.testing.assert_array_equal(values_of(images, 6, shift=0.25), NOISE[24:56, 64:96])
    with pytest.raises(UnreadableImage):
        values_of(images, 5, shift=0.9)


def test_many_files_keep_no_handle_open_and_the_caches_bounded(monkeypatch):
    monkeypatch.setattr(parts, "CACHE_BYTES", 200_000)
    Path("set").mkdir()
    write_scene("set/0.tif", NOISE, compress="deflate")
    for number in range(1, 40):
        shutil.copy("set/0.tif", f"set/{number}.tif")
    before = len(os.listdir("/proc/self/fd"))
    images = sources("set", tile=64)["train"]
    assert len(images.read_all(lambda picture: picture.size)) == 240
    assert len(os.listdir("/proc/self/fd")) <= before
    for cache in (parts._headers, parts._pixels):
        assert 0 < sum(each.nbytes for each in cache._values.values()) <= 200_000


def test_the_three_promises_hold_with_tiles(train):
    smooth = Image.fromarray(2 * RGB[:15, :21]).resize((140, 140))
    write_scene("scene.tif", np.asarray(smooth), compress="deflate")
    typed = ["data.root=scene.tif", "data.tile=20"]
    train("plain", *typed)
    train("stopped", *typed, "train.stop_at_step=7")
    assert_bit_identical(train("stopped", *typed), "plain")
    layout = ["launch.nproc=2", "data.workers=1", "train.micro_batch_size=4"]
    assert_same_losses(train("spread", *typed, *layout), "plain")

    run("embed", "weights=plain/backbone", "data.root=scene.tif")
    assert main(["pack", *typed, "out=shards", "data.workers=0"]) == 0
    run("embed", "weights=plain", "data.root=shards", "out=packed.npz")
    tiles, packed = np.load("embeddings.npz"), np.load("packed.npz")
    assert tiles["boxes"][8].tolist() == [20, 20, 40, 40] and "frames" not in tiles
    np.testing.assert_array_equal(tiles["embeddings"], packed["embeddings"])


@pytest.mark.parametrize("kind", ["area", "point", "turned", "photo"])
def test_a_few_boxes_give_a_class_map_that_lies_on_the_scene(unbroken, kind):
    rasterio = module("rasterio")
    truth = np.random.default_rng(1).integers(0, 2, (6, 8))
    truth[0] = 0, 0, 0, 0, 1, 1, 1, 1
    colours = np.array([[0, 0, 120], [120, 0, 0]], np.uint8)[truth].repeat(16, 0).repeat(16, 1)
    pixels = RGB[:96, :128] // 4 + colours
    name = "a.png" if kind == "photo" else "a.tif"
    turned = rasterio.Affine(8, 6, 500_000, 6, -8, 6_000_000) if kind == "turned" else None
    write_scene("a.tif", pixels, turned, {"AREA_OR_POINT": "Point" if kind == "point" else "Area"})
    Image.fromarray(pixels).save("a.png")
    lines = [f"{name},{16 * n},0,{16 * n + 16},16,{['$a_<', 'b'][n // 4]}\n" for n in range(8)]
    Path("boxes.csv").write_text("".join(["path,left,top,right,bottom,label\n", *lines]))
    run("classify", f"weights={unbroken}", "data.root=boxes.csv", "data.tile=16")
    run("predict", "weights=classified", f"data.root={name}")

    rows = rows_of("predictions.csv")
    assert [row["label"] == "b" for row in rows] == truth.ravel().tolist()
    assert [rows[9][edge] for edge in ("left", "top", "right", "frame")] == ["16", "16", "32", "0"]
    (answer,) = rows_of("predictions.files.csv")
    assert float(answer["share"]) == round(np.bincount(truth.ravel()).max() / 48, 4)
    assert np.asarray(Image.open(f"predictions.maps/{name}.png")).std() > 0
    if kind == "photo":
        tile = json.loads(Path("predictions.maps/a.png.geojson").read_text())["features"][4]
        assert tile["geometry"]["coordinates"][0][::2] == [[64, 0], [80, 16], [64, 0]]
        assert tile["properties"]["classification"]["name"] == "b"
        return
    with rasterio.open("a.tif") as scene, rasterio.open("predictions.maps/a.tif.tif") as found:
        assert found.crs == scene.crs and json.loads(found.tags()["classes"]) == ["$a_<", "b"]
        assert found.transform.almost_equals(scene.transform @ rasterio.Affine.scale(16))
        np.testing.assert_array_equal(found.read(1), truth)


def test_a_transparent_tile_is_empty_and_a_damaged_one_does_not_decide_on_alpha():
    pixels = np.full((160, 160, 4), [255, 255, 255, 0], np.uint8)
    pixels[:32, :64] = 9, 9, 9, 255
    write_scene("a.tif", pixels, compress="deflate", photometric="rgb", alpha="yes")
    assert len(sources("a.tif", tile=32)["train"]) == 2
    with tifffile.TiffFile("a.tif") as tiff, open("a.tif", "r+b") as file:
        os.pwrite(file.fileno(), bytes(9), tiff.pages.first.dataoffsets[12])
    assert values_of(sources("a.tif", tile=32)["train"], 0).shape == (32, 32, 3)


def test_inspects_table_keeps_the_labels_and_splits_of_tiles_in_a_zip_file_and_in_two_roots():
    Image.fromarray(RGB).resize((140, 140)).save("a.png")
    shutil.make_archive("set", "zip", ".", "a.png")
    lines = "{0},96,96,128,128,y\n{0},96,108,128,140,x\n{0},108,96,140,128,y\n{0},108,108,140,140,y"
    for root, name in (("a.png", "a.png"), (None, "set.zip::a.png")):
        Path("boxes.csv").write_text(f"path,left,top,right,bottom,label\n{lines.format(name)}")
        roots = (
            [f"data.root={root}", "data.val_root=boxes.csv"] if root else ["data.root=boxes.csv"]
        )
        run("inspect", *roots, "data.tile=32")
        images = sources("inspection/manifest.csv", tile=32)["val" if root else "train"]
        assert images.labels[-2:].tolist() == [0, 1] and images.classes == ["x", "y"]


def test_a_frame_column_neither_hides_a_slip_nor_drops_the_files_patient():
    for number in range(40):
        Image.fromarray(RGB[:4, :4]).save(f"{number}.png")
    lines = ["path,frame,label", *(f"{number}.png,{number},x" for number in range(40)), "7.png,7,y"]
    Path("list.csv").write_text("\n".join(lines))
    with pytest.raises(SettingsError, match="Lines 9 and 42"):
        sources("list.csv")
    pydicom = module("pydicom")
    for number in range(4):
        film = pydicom.Dataset()
        film.update({"SOPClassUID": pydicom.uid.CTImageStorage, "PatientID": f"P{number // 2}"})
        film.set_pixel_data(RGB.transpose(2, 0, 1), "MONOCHROME2", 8)
        film.save_as(f"{number}.dcm", enforce_file_format=True)
    Path("list.csv").write_text("\n".join([lines[0], *(f"{n}.dcm,1,x" for n in range(4))]))
    assert sources("list.csv")["train"].groups.tolist() == [0] * 6 + [1] * 6


def test_a_classifier_reads_files_as_it_was_taught_them(unbroken):
    for number, name in enumerate("aabb"):
        Path("set", name).mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(f"set/{name}/{number}.tif", NOISE.transpose(2, 0, 1) >> number)
    for tile, rows in {"auto": 20, "none": 4}.items():
        typed = [f"weights={unbroken}", "data.value_range=[0,60000]", f"data.tile={tile}"]
        run("classify", *typed, "data.root=set")
        run("predict", "weights=classified", "data.root=set")
        assert len(rows_of("predictions.csv")) == rows
