"""An image's features depend on that image and the weights, by whatever way it comes in."""

import csv
import io
import json
import re
import shutil
import zipfile
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
import timm
import torch
from PIL import Image
from processes import module
from tiny import REPOSITORY

import simclr
from simclr.cli import main
from simclr.data.order import Stream, view_uniforms
from simclr.data.views import CROP_UNIFORMS, random_box

ON_CPU = ["device=cpu", "data.workers=0", "train.precision=fp32"]
# For each kind of image: its type, the bands that a file may have, and the range of its values.
KINDS = {
    "photos": ("uint8", (1, 3), (0, 256)),
    "photos, cropped": ("uint8", (1, 3), (0, 256)),
    "12 bits": ("uint16", (1, 3), (0, 4096)),
    "five bands of floats": ("float32", (5,), (-40, 900)),
    "four bands of bytes": ("uint8", (4,), (0, 256)),
}


def run(*typed):
    assert main([*map(str, typed)]) == 0


def embedded(weights, root, *more):
    run("embed", f"weights={weights}", f"data.root={root}", *ON_CPU, *more)
    return np.load("embeddings.npz")["embeddings"]


def assert_same(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


def save(folder, images):
    Path(folder).mkdir(parents=True)
    paths = [Path(folder, f"{number:02}.tif") for number in range(len(images))]
    for path, pixels in zip(paths, images, strict=True):
        options = {"planarconfig": "contig"} if pixels.ndim == 3 else {}
        colours = "rgb" if pixels.shape[2:] == (3,) else "minisblack"
        tifffile.imwrite(path, pixels, photometric=colours, **options)
    return paths


def random_images(generator, kind, count):
    dtype, bands, (low, high) = KINDS[kind]
    images = []
    for number in range(count):
        shape = *generator.integers(6, 70, 2), bands[number % len(bands)]
        brightest = low + generator.uniform(0.1, 1) * (high - low)
        pixels = generator.uniform(low, brightest, shape).astype(dtype)
        images.append(pixels[..., 0] if shape[2] == 1 else pixels)
    return images


def through_sources(weights, images, paths):
    """Yield the features from each kind of source, with the images in their order."""
    pyarrow = module("pyarrow.parquet") and module("pyarrow")
    Path("list.csv").write_text("\n".join(["path", *map(str, paths)]))
    with zipfile.ZipFile("set.zip", "w") as archive:
        for path in paths:
            archive.write(path, path.name)
    run("pack", "data.root=set", "out=shards", "data.workers=0")
    cells = [{"bytes": path.read_bytes(), "path": path.name} for path in paths]
    pyarrow.parquet.write_table(pyarrow.table({"image": cells}), "set.parquet")
    for root in ("list.csv", "set.zip", "shards", "set.parquet"):
        yield embedded(weights, root)
    Path(f"of_{Path.cwd().name}.py").write_text(
        "import glob\ndef load():\n    return sorted(glob.glob('set/*'))"
    )
    yield embedded(weights, f"python:of_{Path.cwd().name}:load")
    # Each is alone here, or beside one other, in an array and in a folder.
    for number, pixels in enumerate(images[:2]):
        np.save(f"{number}.npy", pixels[None])
        save(f"pair-{number}", [pixels, images[-1]])
    yield np.concatenate([embedded(weights, f"{number}.npy") for number in (0, 1)])
    yield np.stack([embedded(weights, f"pair-{number}")[0] for number in (0, 1)])


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_every_way_in_gives_the_same_features(kind, train, monkeypatch):
    runtime = module("onnxruntime")
    monkeypatch.syspath_prepend(".")
    generator = np.random.default_rng(list(KINDS).index(kind))
    save("trained-on", random_images(generator, kind, 12))
    crop = ["eval.crop_fraction=0.8"] * ("cropped" in kind)
    with torch.enable_grad():
        train("run", "data.root=trained-on", "train.steps=3", *crop)
    images = random_images(generator, kind, 10)
    paths = save("set", images)
    expected = embedded("run", "set", "patches=true")
    patches = np.load("embeddings.npz")["patches"]
    assert torch.pdist(torch.from_numpy(expected)).min() > 0.003
    for features in through_sources("run/backbone", images, paths):
        assert_same(features, expected[: len(features)])

    backbone = simclr.load("run")
    for given in (paths, images, map(torch.from_numpy, images), map(Path.read_bytes, paths)):
        assert_same(backbone.embed(given), expected)
    assert_same(np.concatenate([backbone.embed(each) for each in images]), expected)

    run("export", "weights=run", "format=onnx", "out=onnx")
    session = runtime.InferenceSession("onnx/model.onnx")
    for number, pixels in enumerate(images):
        stored = np.atleast_3d(pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32))
        features, of_patches = session.run(None, {"pixels": np.stack([stored, stored])})
        assert_same(features[1], expected[number])
        assert_same(of_patches[0], patches[number])
    run("export", "weights=run", "out=timm", "onnx=false")
    assert_same(embedded("timm", "set"), expected)
    transformers = module("transformers")
    code = main(["export", "weights=run", "format=transformers", "out=theirs", "onnx=false"])
    if "photos" not in kind:
        assert code == 2 and not Path("theirs").exists()
        return
    assert_same(embedded("theirs", "set"), expected)
    expected = embedded("run", "set", "features=backbone")
    photos = [Image.fromarray(pixels).convert("RGB") for pixels in images]
    model = timm.create_model("local-dir:timm", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    assert_same(model(torch.stack(list(map(prepare, photos)))), expected)
    processor = transformers.AutoImageProcessor.from_pretrained("theirs", backend="pil")
    model = transformers.AutoModel.from_pretrained("theirs")
    assert_same(model(**processor(photos, return_tensors="pt")).last_hidden_state[:, 0], expected)
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(None, {"pixels": np.zeros((1, 9, 9, 4), np.uint8)})


@pytest.fixture
def deep_tiles():
    generator = np.random.default_rng(0)
    for name, level in {"bright": 4000, "dark": 400}.items():
        save(f"tiles/{name}", generator.integers(0, level, (4, 20, 20), np.uint16))


def test_weights_without_a_range_ask_for_one_and_then_keep_to_it(unbroken, deep_tiles, capsys):
    for command in ("embed", "neighbours", "eval", "compare", "report"):
        assert main([command, f"weights={unbroken}/backbone", "data.root=tiles", *ON_CPU]) == 2
        assert "'data.value_range=[0,39" in capsys.readouterr().err
    with pytest.raises(simclr.Error, match="value_range="):
        simclr.load(unbroken).embed("tiles/dark/00.tif")
    both = embedded(unbroken, "tiles", "data.value_range=[0,4095]")
    assert_same(embedded(unbroken, "tiles/dark", "data.value_range=[0,4095]"), both[4:])
    backbone = simclr.load(unbroken, value_range=(0, 4095))
    assert_same(backbone.embed("tiles/dark/00.tif"), both[4:5])


def save_stack(path, slices):
    tifffile.imwrite(path, slices, imagej=True, metadata={"axes": "ZYX"})


def test_a_range_changes_no_8_bit_image_and_mixes_no_slices(unbroken):
    generator = np.random.default_rng(0)
    photos = generator.integers(0, 256, (4, 30, 20, 3), np.uint8)
    photos[0, :, :, 0] = 255
    paths = save("set", photos)
    tifffile.imwrite(paths[0], photos[0], extratags=[(42113, "s", 0, "255", True)])
    slices = generator.integers(0, 256, (5, 30, 20), np.uint8)
    save_stack("set/8.tif", slices)
    without = embedded(unbroken, "set")
    deep_slices = slices.astype(np.uint16) * 16
    save_stack("set/9.tif", deep_slices)
    backbone = simclr.load(unbroken, value_range=(0, 4080))
    assert_same(without[4:], backbone.embed(list(slices)))
    with_range = embedded(unbroken, "set", "data.value_range=[0,4080]")
    assert_same(with_range, np.concatenate([without, backbone.embed(list(deep_slices))]))
    # In Python, each file gives one row, which for a stack is that of its first slice.
    expected = without[[0, 1, 2, 3, 4, 4]]
    assert_same(backbone.embed(sorted(Path("set").iterdir())), expected)
    assert_same(backbone.embed(slices[0]), expected[-1:])
    save("bands", generator.integers(0, 4000, (2, 20, 20, 13), np.uint16))
    typed = [f"weights={unbroken}", "data.root=bands", "data.value_range=[0,4095]"]
    assert main(["embed", *typed, *ON_CPU]) == 2


def test_weights_with_a_range_keep_it_and_ask_about_a_stack(train, deep_tiles, capsys):
    train("run", "data.value_range=[0,4095]", "train.steps=1")
    assert_same(embedded("run/backbone", "tiles"), embedded("run", "tiles"))
    save_stack("tiles/dark/stack.tif", np.ones((5, 20, 20), np.uint16))
    assert main(["embed", "weights=run", "data.root=tiles", *ON_CPU]) == 2
    assert "'data.bands=[1,2,3]'" in capsys.readouterr().err
    with pytest.raises(simclr.Error, match="bands="):
        simclr.load("run").embed("tiles/dark/stack.tif")


def test_an_opened_image_gives_what_its_path_gives(unbroken):
    deep = np.random.default_rng(0).integers(0, 4096, (20, 30, 3), np.uint16)
    marked = {"extratags": [(42113, "s", 0, "200", True)]}
    Path("colour.png").write_bytes(imagecodecs.png_encode(deep))
    tifffile.imwrite("colour.tif", deep, compression="zlib")
    tifffile.imwrite("inverted.tif", deep[..., 0], photometric="miniswhite")
    tifffile.imwrite("gaps.tif", np.minimum(deep[..., 0], 200).astype(np.uint8), **marked)
    paths = ["colour.png", "colour.tif", "inverted.tif", "gaps.tif"]
    backbone = simclr.load(unbroken, value_range=(0, 4095))
    assert_same(backbone.embed(map(Image.open, paths)), backbone.embed(paths))


def test_a_report_scores_again_under_another_crop(train):
    train("run", "eval.every=20")

    def report(*more):
        run("report", "weights=run", "eval.crop_fraction=0.1", *more, *ON_CPU)
        return re.findall(r"[\d.]+%", Path("run/report.html").read_text())

    assert report() == report("model.image_size=16")


def test_a_prediction_depends_on_no_other_query(train, unbroken, deep_tiles, pictures):
    def predicted(root):
        run("predict", "weights=run", f"data.root={root}", "data.val_root=tiles", *ON_CPU)
        with open("predictions.csv") as file:
            return [row[1:] for row in csv.reader(file)][-4:]

    train("run", "data.root=tiles", "train.steps=1", "train.batch_size=8")
    assert predicted("tiles/dark") == predicted("tiles")
    assert {label for label, *_ in predicted("tiles/dark")} == {"dark"}
    assert (
        main(["predict", f"weights={unbroken}", f"data.root={pictures}", "data.val_root=tiles"])
        == 2
    )


def test_a_download_is_compared_on_the_bands_and_range_of_the_run(train, unbroken, capsys):
    generator = np.random.default_rng(0)
    for name in "ab":
        save(f"tiles/{name}", generator.integers(0, 900, (6, 20, 20, 5), np.uint16))
    train("run", "data.root=tiles", "data.bands=[4,3,2,5]", "train.steps=1")
    capsys.readouterr()
    run("compare", f"weights=run,{unbroken}/backbone", *ON_CPU)
    assert f"using 4, 3, 2. data.bands chooses ({unbroken}/backbone)" in capsys.readouterr().out
    assert main(["embed", f"weights={unbroken}", "data.root=tiles", "data.value_range=null"]) == 2
    assert "'data.bands=[1,2,3]'" in capsys.readouterr().err


@pytest.mark.parametrize("shape", [(40, 40), (20, 200), (300, 20)])
def test_a_mark_in_any_corner_is_seen_unless_a_crop_is_asked_for(unbroken, shape):
    images = np.full((5, *shape, 3), 128, np.uint8)
    for image, (row, column) in zip(images, [(0, 0), (0, -1), (-1, 0), (-1, -1)], strict=False):
        image[row, column] = 255
    save("set", images)
    whole = embedded(unbroken, "set")
    assert (whole[:4] != whole[4]).any(1).all()
    cropped = embedded(unbroken, "set", "eval.crop_fraction=0.5")
    np.testing.assert_allclose(cropped[:4], cropped[[4] * 4], rtol=0, atol=1e-6)
    assert_same(simclr.load(unbroken, crop_fraction=0.5).embed(images), cropped)


def test_training_reaches_the_ends_of_a_long_image():
    rows = view_uniforms(0, Stream.CROP, 0, np.arange(200), 1, CROP_UNIFORMS)[:, 0]

    def boxes(width, keep_aspect):
        return np.array([random_box(width, 60, (0.4, 1), row, keep_aspect) for row in rows])

    left, _, width, _ = boxes(600, keep_aspect=False).T
    assert left.min() < 6 and (left + width).max() > 594
    assert boxes(600, keep_aspect=True)[:, 0].min() == 260
    np.testing.assert_array_equal(boxes(80, keep_aspect=False), boxes(80, keep_aspect=True))


def test_stored_and_published_crops_stay_and_one_key_changes_them(train, pictures, capsys):
    released = REPOSITORY / "tests/fixtures/released/exported"
    embedded(released, pictures / "val")
    assert "the central 100.0% of the shorter side" in capsys.readouterr().out
    for recipe, crop in {"adapt": [1, "squash"], "imagenet_vit_s16": [0.875, "center"]}.items():
        typed = [f"recipe={recipe}", f"model.init={released}", f"data.root={pictures}"]
        more = ["train.steps=1", "train.batch_size=8", "projector.hidden_dim=8", "eval.every=0"]
        folder = simclr.train(*typed, *more, "log.report=false", *ON_CPU)
        recorded = json.loads((folder / "backbone/config.json").read_text())["pretrained_cfg"]
        assert [recorded["crop_pct"], recorded["crop_mode"]] == crop
    capsys.readouterr()
    typed = [f"weights={released}", "eval.crop_fraction=whole"]
    images = [f"data.root={pictures}", *ON_CPU]
    for command in ("eval", "compare", "neighbours", "report"):
        run(command, *typed, *images)
    run("predict", *typed, *images, f"data.val_root={pictures}/val")
    run("export", *typed, "onnx=false")
    assert capsys.readouterr().out.count("px, the whole image") == 6
    run("eval", f"weights={released}", *images)
    assert len(list(Path().glob("eval-knn-*.json"))) == 2


@pytest.mark.parametrize(
    ("crop", "box"), [("whole", [0, 0, 96, 32]), ("1", [32, 0, 64, 32]), ("0.5", [40, 8, 56, 24])]
)
def test_patches_line_up_with_a_mask_by_their_box(unbroken, crop, box):
    left, top, right, bottom = box
    marked = np.zeros((32, 96, 3), np.uint8)
    marked[top : (top + bottom) // 2, (left + right) // 2 : right] = 255
    paths = save("set", [marked, 0 * marked])
    embedded(unbroken, "set", "patches=true", f"eval.crop_fraction={crop}")
    written = np.load("embeddings.npz")
    assert written["patch_boxes"].tolist() == [box, box]
    change = np.abs(np.diff(written["patches"], axis=0)).sum(3)[0]
    assert np.unravel_index(change.argmax(), change.shape) == (0, 1)
    fraction = crop if crop == "whole" else float(crop)
    assert simclr.load(unbroken, crop_fraction=fraction).patch_box(paths[0]) == box


def test_an_array_is_read_in_its_one_plain_way_or_refused(unbroken):
    backbone = simclr.load(unbroken)
    grey = np.random.default_rng(0).integers(0, 256, (5, 64, 64), np.uint8)
    each = backbone.embed(list(grey))
    assert_same(backbone.embed(grey), each)
    assert_same(backbone.embed(grey[:2]), each[:2])
    assert_same(backbone.embed(grey / 255), each)
    for unclear in (grey[:3], grey[:4], np.zeros((64, 64, 13), np.uint8)):
        with pytest.raises(simclr.Error, match=r"Pass \[array\] for one, or list\(array\)"):
            backbone.embed(unclear)
    four = grey[:4].transpose(1, 2, 0)
    with pytest.raises(simclr.Error, match="bands="):
        backbone.embed(four)
    assert len(simclr.load(unbroken, bands=(1, 2, 3)).embed(four)) == 1
    assert len(simclr.load(unbroken, bands=(1, 2, 3)).embed(grey)) == 1
    np.save("one.npy", four)
    assert main(["embed", f"weights={unbroken}", "data.root=one.npy", *ON_CPU]) == 2
    with pytest.raises(simclr.Error, match="value_range="):
        backbone.embed(grey.astype(np.float32))
    small = grey[:, :16, :16]
    as_floats = simclr.load(unbroken, value_range=(0, 255)).embed(small.astype(np.float32))
    assert_same(as_floats, backbone.embed(small))


@pytest.mark.parametrize("kind", ["TIFF", "PNG"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_an_opened_image_with_an_orientation_is_upright(unbroken, kind, dtype):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 30)).astype(dtype)
    exif = Image.Exif()
    exif[274] = 6
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind, exif=exif)
    backbone = simclr.load(unbroken, value_range=(0, 255))
    expected = backbone.embed(np.rot90(pixels, -1))
    assert_same(backbone.embed([Image.open(file), file.getvalue()]), expected[[0, 0]])


def test_missing_data_is_black_in_8_bits_too():
    marked = {"extratags": [(42113, "s", 0, "255", True)]}
    tifffile.imwrite(
        "rgb.tif", np.array([[[255] * 3, [255, 9, 9]]], np.uint8), photometric="rgb", **marked
    )
    assert np.asarray(simclr.read_image("rgb.tif")).tolist() == [[[0, 0, 0], [255, 9, 9]]]
    palette = np.full((3, 256), 200 * 257, np.uint16)
    tifffile.imwrite("palette.tif", np.array([[255, 1]], np.uint8), colormap=palette, **marked)
    assert np.asarray(simclr.read_image("palette.tif")).tolist() == [[[0] * 3, [200] * 3]]


def test_dicoms_padding_range_is_black():
    pydicom = module("pydicom")
    scan = pydicom.Dataset()
    scan.SOPClassUID = pydicom.uid.CTImageStorage
    scan.set_pixel_data(np.array([[4095, 4000, 3990, 1023]], np.uint16), "MONOCHROME2", 12)
    scan.add_new("PixelPaddingValue", "US", 4095)
    scan.add_new("PixelPaddingRangeLimit", "US", 3990)
    scan.save_as("scan.dcm", enforce_file_format=True)
    assert np.asarray(simclr.read_image("scan.dcm"))[0, :, 0].tolist() == [0, 0, 0, 255]


def test_a_classifiers_onnx_file_gives_what_predict_gives(pictures):
    runtime = module("onnxruntime")
    shutil.copytree(REPOSITORY / "tests/fixtures/released/classifier", "classifier")
    run("export", "weights=classifier", "format=onnx")
    run("predict", "weights=classifier", f"data.root={pictures}/val", *ON_CPU)
    session = runtime.InferenceSession("exported/model.onnx")
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    with open("predictions.csv") as file:
        rows = list(csv.DictReader(file))
    for row, expected in zip(rows, embedded("classifier", pictures / "val"), strict=True):
        pixels = np.asarray(simclr.read_image(pictures / "val" / row["path"]))[None]
        features, probabilities = session.run(["features", "probabilities"], {"pixels": pixels})
        assert classes[probabilities.argmax()] == row["label"]
        assert_same(probabilities.max(), float(row["confidence"]))
        assert_same(features[0], expected)
