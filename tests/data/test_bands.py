"""Images of any number of bands and any depth, from the file to the exported backbone."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
import timm
import torch
from PIL import Image
from processes import module
from tiny import (
    MULTI_CROP,
    REPOSITORY,
    SETTINGS,
    assert_bit_identical,
    last_checkpoint,
    series,
    sources,
)

import simclr
from simclr.cli import main
from simclr.config.schema import AugmentConfig, DataConfig
from simclr.data.augment import augment
from simclr.data.augment_parameters import AUGMENT_UNIFORMS, draw, pack_for_bands
from simclr.data.bands import ImageStatistics
from simclr.data.images.decode import opened
from simclr.data.images.picture import Bands
from simclr.data.preprocessing import Preprocessing
from simclr.errors import SettingsError

CUBE = np.random.default_rng(0).integers(0, 60_000, (40, 30, 5), np.uint16)
PLANES = CUBE.transpose(2, 0, 1)
ON_CPU = ["device=cpu", "data.workers=0"]


def run(*typed):
    assert main([*map(str, typed)]) == 0


def stored(folder):
    return last_checkpoint(folder)["settings"]


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    """Six bands. The classes differ only in the fifth, and the first three are noise."""
    root = tmp_path_factory.mktemp("tiles")
    generator = np.random.default_rng(0)
    for split, count in {"train": 30, "val": 20}.items():
        for name, level in {"dry": 1000, "wet": 2000}.items():
            (root / split / name).mkdir(parents=True)
            for number in range(count):
                tile = generator.normal(1500, 200, (24, 24, 6)) + generator.normal(0, 50, 6)
                tile[..., 4] += level - 1500
                path = root / split / name / f"{number:02}.tif"
                tifffile.imwrite(path, tile.astype(np.uint16), planarconfig="contig")
    return root


@pytest.mark.parametrize(
    ("samples", "options"),
    [
        (CUBE, {"planarconfig": "contig", "compression": "lzw"}),
        (CUBE, {"planarconfig": "contig", "tile": (16, 16), "byteorder": ">", "bigtiff": True}),
        (CUBE, {}),
        (PLANES, {"planarconfig": "separate"}),
        (PLANES, {}),
        (PLANES, {"metadata": None}),
        (PLANES, {"imagej": True, "metadata": {"axes": "CYX"}}),
        (np.stack([PLANES, PLANES // 2]), {"ome": True, "metadata": {"axes": "ZCYX"}}),
        (np.stack([PLANES, PLANES // 2], 1), {"ome": True, "metadata": {"axes": "CTYX"}}),
    ],
)
def test_bands_are_found_however_a_tiff_holds_them(samples, options):
    tifffile.imwrite("a.tif", samples, photometric="minisblack", **options)
    with opened("a.tif", DataConfig()) as picture:
        assert (picture.size, picture.bands) == ((30, 40), 5)
        np.testing.assert_array_equal(picture.values([5, 1]), CUBE[..., [4, 0]])


def test_a_palette_does_not_hide_imagejs_channels():
    planes = (PLANES >> 8).astype(np.uint8)
    tint = np.arange(256, dtype=np.uint16) * np.array([[257], [0], [0]], np.uint16)
    tifffile.imwrite("a.tif", planes, imagej=True, colormap=tint, metadata={"axes": "CYX"})
    with opened("a.tif", DataConfig()) as picture:
        np.testing.assert_array_equal(picture.values([5])[..., 0], planes[4])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tiff_is_turned_as_pillow_turns_it(orientation):
    pixels = (CUBE[..., :3] >> 8).astype(np.uint8)
    tifffile.imwrite("a.tif", pixels, extratags=[(274, "H", 1, orientation)])
    with Image.open("a.tif") as expected:
        expected.load()
        np.testing.assert_array_equal(simclr.read_image("a.tif"), expected)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "YCbCr"])
def test_an_everyday_tiff_is_read_as_pillow_reads_it(mode):
    image = Image.fromarray((CUBE[..., :4] >> 8).astype(np.uint8))
    image = (image if "A" in mode else image.convert("RGB")).convert(mode)
    image.save("a.tif", compression="group4" if mode == "1" else "tiff_lzw")
    with Image.open("a.tif") as saved:
        white = Image.new("RGBA", saved.size, "white")
        expected = Image.alpha_composite(white, saved.convert("RGBA")).convert("RGB")
    np.testing.assert_array_equal(simclr.read_image("a.tif"), expected)


@pytest.mark.parametrize("bands_first", [False, True])
def test_an_array_may_have_any_bands(bands_first):
    np.save("a.npy", np.stack([PLANES if bands_first else CUBE] * 2))
    values = sources("a.npy")["train"].read(1, lambda picture: picture.values([1, 2, 3, 4, 5]))
    np.testing.assert_array_equal(values, CUBE)


def test_one_range_serves_all_images_at_full_precision_and_without_missing_values():
    Path("set").mkdir()
    for name, level in {"forest": 590, "forest-too": 591, "roofs": 6500}.items():
        tile = np.full((8, 8), level, np.uint16)
        tile[0] = 65535
        tile[1, 0] = 0
        tifffile.imwrite(f"set/{name}.tif", tile, extratags=[(42113, "s", 0, "65535", True)])
    images = sources("set")["train"]
    survey = ImageStatistics(images)
    assert survey.value_range([1]) == [0, 6500]
    bands = Bands([1], [0, 6500])
    mean, _ = survey.mean_and_std(bands)
    assert mean == pytest.approx([(590 + 591 + 6500) / 3 / 6500 * 55 / 56])
    views = [images.read(n, Preprocessing(8, 1, [0], [1], bands=bands).view) for n in range(3)]
    assert [round(6500 * view[4, 4].item()) for view in views] == [591, 590, 6500]
    assert not views[2][0].any()


@pytest.mark.parametrize(("white", "dtype"), [(1, "f4"), (255, "f8"), (255, "i8")])
def test_pictures_that_were_saved_deep_keep_their_black_and_white(white, dtype):
    pixels = np.random.default_rng(0).uniform(0.2, 0.9, (3, 8, 8, 3))
    np.save("a.npy", (white * pixels).astype(dtype))
    assert ImageStatistics(sources("a.npy")["train"]).value_range([1, 2, 3]) == [0, white]


def test_a_hot_pixel_does_not_set_the_range():
    pixels = np.random.default_rng(0).integers(300, 700, (8, 32, 32), np.uint16)
    pixels[0, 0, 0] = 65535
    np.save("a.npy", pixels)
    low, high = ImageStatistics(sources("a.npy")["train"]).value_range([1])
    assert low == 300 and 699 <= high <= 800


def test_each_band_gets_a_gain_of_its_own_and_no_grey():
    config = AugmentConfig(flip_p=0, jitter_p=1, brightness=0, contrast=0, grey_p=1, blur_p=0)
    generator = np.random.default_rng(0)
    drawn = draw(config, generator.random((50, AUGMENT_UNIFORMS)))
    packed = torch.from_numpy(pack_for_bands(drawn, config, generator.random((50, 5))))
    crops = torch.from_numpy(generator.random((50, 4, 4, 5)))
    gains = augment(crops, packed, config, [0] * 5, [1] * 5) / crops.permute(0, 3, 1, 2)
    assert gains.std((2, 3)).max() < 1e-9
    assert 0.9 <= gains.min() < 0.91 and 1.09 < gains.max() <= 1.1
    assert gains[..., 0, 0].std(1).min() > 0.005


def test_the_backbone_separates_classes_that_differ_in_the_fifth_band(train, tiles, capsys):
    def accuracy(name, *typed):
        train(name, f"data.root={tiles}", "eval.every=20", "model.structured_start=true", *typed)
        return series(name, "knn_top1")[20]

    assert accuracy("all") >= 0.95
    assert "have 6 bands; using 1 to 6" in capsys.readouterr().out
    assert accuracy("three", "data.bands=[3,2,1]") <= 0.75


def test_a_run_on_bands_resumes_exactly_and_any_workers_give_it(train, tiles):
    typed = [f"data.root={tiles}", "data.bands=all", "augment.upright=false", *MULTI_CROP]
    train("run", *typed, "train.steps=4", "train.stop_at_step=2", "data.workers=2")
    resumed = train("run", *typed, "train.steps=4")
    assert_bit_identical(resumed, train("whole", *typed, "train.steps=4"))
    parts = train("parts", *typed, "train.steps=4", "train.micro_batch_size=5")
    assert series(parts) == pytest.approx(series(resumed), abs=1e-9)


def test_every_command_works_with_bands(train, tiles):
    module("onnxruntime")
    train("run", f"data.root={tiles}", "data.bands=[5,1,2,6]", "train.steps=2", "log.report=true")
    train("rgb", "train.steps=1")
    assert Path("run/report.html").exists()
    description = json.loads(Path("run/backbone/config.json").read_text())
    low, high = description["value_range"]
    given = description["pretrained_cfg"]
    assert description["bands"] == [5, 1, 2, 6] and len(given["std"]) == 4

    tile = tifffile.imread(tiles / "train/dry/00.tif")[4:20, 4:20]
    Path("one").mkdir()
    tifffile.imwrite("one/0.tif", tile, planarconfig="contig")
    description["pretrained_cfg"]["crop_pct"] = 1
    Path("run/backbone/config.json").write_text(json.dumps(description))
    run("embed", "weights=run/backbone", "data.root=one", "features=backbone", *ON_CPU)
    scaled = ((tile[..., [4, 0, 1, 5]] - low) / (high - low)).clip(0, 1)
    batch = torch.tensor((scaled - given["mean"]) / given["std"]).permute(2, 0, 1)[None].float()
    model = timm.create_model("local-dir:run/backbone", pretrained=True).eval()
    embedded = np.load("embeddings.npz")["embeddings"]
    np.testing.assert_allclose(embedded, model(batch).detach(), atol=1e-4)

    run("compare", "weights=run,rgb", f"data.root={tiles}", *ON_CPU)
    scores = {
        row["name"]: row["top1"] for row in json.loads(Path("comparison.json").read_text())["rows"]
    }
    # The weights for RGB see the run's first three bands, and so the fifth too.
    assert min(scores["run"], scores["colour statistics"], scores["rgb"]) > 0.9
    run("eval", "weights=run", "protocol=finetune", "train.steps=2", "train.batch_size=12", *ON_CPU)
    run("export", "weights=run", "onnx=true")
    assert "px of bands 5, 1, 2, 6" in Path("exported/README.md").read_text()
    assert main(["embed", "weights=run", "data.bands=[1,2]", *ON_CPU]) == 2


@pytest.mark.parametrize("short_side", [None, 15])
def test_pack_keeps_bands_and_depth(short_side):
    np.save("a.npy", np.stack([CUBE, np.full_like(CUBE, 1234)]))
    run("pack", "data.root=a.npy", "out=shards", f"short_side={short_side or 'null'}", ON_CPU[1])
    images = sources("shards")["train"]
    first, second = (images.read(n, lambda each: each.values([1, 2, 3, 4, 5])) for n in (0, 1))
    assert (second == 1234).all()
    assert first.shape == (20, 15, 5) if short_side else (first == CUBE).all()


@pytest.mark.parametrize(("bands", "as_rgb"), [("[3,2,1,5,6]", "[3,2,1]"), ("[5]", "[5,5,5]")])
def test_rgb_weights_start_with_the_features_that_they_had(train, unbroken, tiles, bands, as_rgb):
    typed = [f"data.root={tiles}", "data.value_range=[0,3000]"]
    init = [
        f"model.init={unbroken}/backbone",
        "recipe=adapt",
        "train.steps=4",
        "eval.crop_fraction=1",
    ]
    train("run", *typed, *init, f"data.bands={bands}")
    typed.append("features=backbone")
    run("embed", "weights=run/start", *typed, "out=ours.npz", *ON_CPU)
    run("embed", f"weights={unbroken}/backbone", *typed, f"data.bands={as_rgb}", *ON_CPU)
    ours, theirs = (np.load(name)["embeddings"] for name in ("ours.npz", "embeddings.npz"))
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
    if len(bands) > 3:
        assert last_checkpoint("run")["model"]["backbone.patch_embed.proj.weight"][:, 3:].any()
        with pytest.raises(SettingsError, match="would never see band 5"):
            train("frozen", *typed[:2], *init, f"data.bands={bands}", "model.trained_blocks=1")


def test_a_stored_run_keeps_its_guessed_depths(train, monkeypatch):
    levels = np.random.default_rng(0).integers(0, 256, (12, 16, 16))
    np.save("deep.npy", levels * np.arange(1, 13)[:, None, None])
    typed = ["data.root=deep.npy", "train.steps=4"]
    with monkeypatch.context() as earlier:
        earlier.setattr(ImageStatistics, "is_deep", False)
        unbroken = train("whole", *typed)
        train("run", *typed, "train.stop_at_step=1")
    assert_bit_identical(train("run", *typed), unbroken)
    assert stored("run")["data.bands"] is None
    assert stored(train("new", *typed))["data.bands"] == [1, 2, 3]


def test_a_stored_run_on_bands_continues_with_its_maths():
    fixture = REPOSITORY / "tests/fixtures/format-1-bands"
    shutil.copytree(fixture / "stopped", "run")
    simclr.train("run_dir=run", "device=cpu", f"data.root={fixture / 'tiles.npy'}")
    # Crops are resized in fp32, whose last bits depend on the CPU.
    assert series("run") == pytest.approx(series(fixture / "finished"), rel=1e-4)
    assert len(series("run")) == 6


def test_a_band_that_the_images_lack_is_refused(train, tiles):
    with pytest.raises(SettingsError, match="Band 7 is needed, and most of these images have 6"):
        train("run", f"data.root={tiles}", "data.bands=[7,1,2]")


def test_pages_are_bands_only_if_every_file_has_as_many(train, capsys):
    for root, counts in {"bands": [5] * 12, "stacks": range(5, 17)}.items():
        Path(root).mkdir()
        for number, count in enumerate(counts):
            tifffile.imwrite(f"{root}/{number}.tif", np.zeros((count, 20, 20), np.uint8))
        train(f"{root}-run", f"data.root={root}", "train.steps=1")
    said = capsys.readouterr().out
    assert "5 pages, taken as bands" in said and "each frame of 12 stacks" in said


def test_inspect_shows_bands_depth_and_rules(tiles, capsys):
    run("inspect", *SETTINGS, f"data.root={tiles}", "data.value_range=[0,1600]")
    said = capsys.readouterr().out
    values = np.stack([tifffile.imread(path) for path in tiles.glob("train/*/*")])
    assert (
        f"60 with 6 bands of 16 bits (uint16), raw range {values.min()} to {values.max()}" in said
    )
    assert "60 clipped to the range" in said
    with Image.open("inspection/bands.png") as sheet:
        assert sheet.size == (6 * 100 + 4, 4 * 100 + 4)


def test_inspect_fails_when_nothing_is_readable(capsys):
    Path("set").mkdir()
    Path("set/0.png").write_text("no picture")
    assert main(["inspect", "data.root=set", "data.workers=0"]) == 1
    assert "No training image is readable" in capsys.readouterr().err


def write_dicom(path, pixels, interpretation, **tags):
    pydicom = module("pydicom")
    scan = pydicom.Dataset()
    scan.SOPClassUID = pydicom.uid.CTImageStorage
    scan.set_pixel_data(pixels, interpretation, 12)
    scan.update(tags)
    scan.save_as(path, enforce_file_format=True)


def test_dicom_is_rescaled_inverted_and_found_without_an_extension(monkeypatch):
    Path("scans").mkdir()
    pixels = np.array([[0, 500], [1000, 4000]], np.uint16)
    tags = {"RescaleSlope": 2, "RescaleIntercept": -1000}
    write_dicom("scans/IM0001", pixels, "MONOCHROME2", **tags)
    write_dicom("scans/1.2.840.2", pixels, "MONOCHROME1", **tags)
    images = sources("scans")["train"]
    window = Bands([1], [-1000, 1000])
    inverted, plain = (images.read(n, lambda each: each.scaled(window).ravel()) for n in (0, 1))
    assert plain.tolist() == [0, 0.5, 1, 1] and inverted.tolist() == [1, 0.5, 0, 0]
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(simclr.Error, match=r"\[dicom\]"):
        simclr.read_image("scans/IM0001")
