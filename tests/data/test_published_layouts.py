"""Data sets as Kaggle, Hugging Face, COCO, YOLO and WebDataset lay them out."""

import json
import shutil
import sys
from pathlib import Path

import field_cases
import numpy as np
import pytest
from field_cases import TRAIN, VAL, each, jpeg, label, mask, tar, write, zipped
from PIL import Image
from processes import module
from tiny import assert_bit_identical, described, names_and_labels, series, sources

import simclr
from simclr.cli import main
from simclr.data.images.picture import PillowPicture
from simclr.data.labels import layout
from simclr.data.sources import parquet
from simclr.errors import SettingsError

NOTES = {
    "images_and_masks": "passed over 12 masks",
    "img2dataset": "are batches, not classes (data.folders",
    "train_images_and_test_images": "if train.csv has the labels",
    "csv_boxes": "12 train (3 tags)",
    "shard_truncated": "train-000.tar ends early",
    "shard_field_with_dots": "passed over 12 .mask.v2.png",
    "npz_multi_label": " tags)",
}
# Where a case allows more than one result, this is ours.
IMAGES = {"shard_truncated": 6, "shard_two_views": 24, "shard_dotted_names": 12}


@pytest.fixture(scope="module")
def field(tmp_path_factory):
    module("pyarrow")
    return tmp_path_factory.mktemp("field")


def test_the_pictures_of_the_field(field):
    cases = field_cases.make_pictures(field)
    assert len(cases) == 12
    for name, case in cases.items():
        bands = [4, 3, 2] if name == "tiff_13_bands" else None
        image = np.asarray(simclr.read_image(field / case["file"], bands), float)
        with Image.open(field / case["reference"]) as reference:
            assert np.abs(image - np.asarray(reference)).mean() <= 1, name
    with pytest.raises(simclr.Error, match=r"13 bands.*data.bands=\[4,3,2\]"):
        simclr.read_image(field / cases["tiff_13_bands"]["file"])


def test_the_layouts_of_the_field(field):
    cases = field_cases.make_layouts(field)
    assert len(cases) == 22
    for name, case in cases.items():
        found = sources(field / case["root"])
        train = found["train"]
        assert len(train) == case.get("train", IMAGES.get(name)), name
        assert len(found.get("val", [])) == case.get("val", 0), name
        assert len(train.classes) == case.get("classes", len(train.classes)), name
        assert NOTES.get(name, "") in described(field / case["root"]), name
        assert train.read(len(train) - 1, lambda picture: picture.decode().size) == (32, 32)
        if set(train.classes) == set(field_cases.CLASSES):
            for path, given in names_and_labels(train):
                assert given == label(int(Path(path).stem)), name


def layout_of(*names, **keys):
    write(Path("root"), {name: mask(0) if name.endswith("png") else jpeg(0) for name in names})
    found = sources("root", **keys)
    return {split: names_and_labels(source) for split, source in found.items()}


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("ISIC_2019_Training_Input", "ISIC_2019_Test_Input"),
        ("data/TRAIN", "data/Valid"),
        ("train", "test_stg1"),
        ("trainA", "testA"),
        ("traindata", "testdata"),
        ("training", "evaluation"),
        ("train", "dev"),
        ("train/images", "valid/images"),
        ("images", "test_images"),
        ("bottle/train/good", "bottle/test/broken"),
    ],
)
def test_splits_as_people_name_them(train, val):
    found = layout_of(f"{train}/1.jpg", f"{val}/1.jpg")
    assert found == {"train": [(f"{train}/1.jpg", None)], "val": [(f"{val}/1.jpg", None)]}


@pytest.mark.parametrize(
    "classes",
    [
        ["mask", "no_mask"],
        ["with_mask", "without_mask"],
        ["gloves", "masks"],
        ["0", "1", "9"],
        ["c0", "c1"],
        ["bullet_train", "cat", "test_tube"],
    ],
)
def test_these_folders_remain_classes(classes):
    assert [
        name for _, name in layout_of(*(f"{each}/1.jpg" for each in classes))["train"]
    ] == classes


@pytest.mark.parametrize(
    "folders",
    [["batch_1", "batch_2"], ["day1", "day2"], ["2024/05", "2024/06"], ["100CANON", "101CANON"]],
)
def test_batches_are_no_classes_unless_the_user_says_so(folders):
    names = [f"{each}/1.jpg" for each in folders]
    assert layout_of(*names)["train"] == [(name, None) for name in names]
    assert len(sources("root", folders="classes")["train"].classes) == 2


def test_numbers_that_recur_in_two_splits_are_classes():
    found = layout_of(*(f"{split}/0000{n}/1.jpg" for split in ("train", "test") for n in (0, 1)))
    assert [name for _, name in found["val"]] == ["00000", "00001"]


@pytest.mark.parametrize(
    ("image", "masks"),
    [
        ("tiles/1.jpg", ["masks/1.png"]),
        ("JPEGImages/1.jpg", ["SegmentationClass/1.png", "SegmentationObject/1.png"]),
        ("train/1.jpg", ["train_masks/1_mask.png"]),
        ("benign (1).jpg", ["benign (1)_mask.png", "benign (1)_mask_1.png"]),
        ("17_sat.jpg", ["17_mask.png"]),
        ("1.jpg", ["ground_truth/1.png"]),
    ],
)
def test_masks_are_passed_over_unless_the_user_says_so(image, masks):
    assert layout_of(image, *masks) == {"train": [(image, None)]}
    assert f"passed over {len(masks)} masks" in described("root")
    assert len(sources("root", folders="nothing")["train"]) == 1 + len(masks)


def test_classes_may_hold_images_beside_masks():
    names = [f"{each}/{kind}/1.png" for each in ("covid", "normal") for kind in ("images", "masks")]
    assert layout_of(*names) == {"train": [(names[0], "covid"), (names[2], "normal")]}


def test_a_list_of_test_images_alone_means_those():
    files = each(VAL, "test/{n}.jpg")
    write(Path("root"), files | {"list.txt": "\n".join(files)})
    assert len(sources("root/list.txt")["train"]) == len(VAL)


@pytest.mark.parametrize(
    ("files", "root"),
    [
        (each(TRAIN, "cats/{n}.jpg") | each(VAL, "test/{n}.jpg"), ""),
        ({"all.tar": tar(each(TRAIN, "train/{n}.jpg") | each(VAL, "test/{n}.jpg"))}, "all.tar"),
    ],
)
def test_test_images_are_never_trained_on(files, root):
    write(Path("root"), files)
    assert len(sources(Path("root", root))["train"]) == len(TRAIN)


def test_embed_takes_every_split(unbroken):
    files = each(TRAIN, "Training/{n}.jpg") | each(
        VAL, "Validation/{n}.jpg", "Testing/{n}.jpg", "more/{n}.jpg"
    )
    write(Path("root"), files)
    assert main(["embed", f"weights={unbroken}", "data.root=root", "data.workers=0"]) == 0
    assert sorted(np.load("embeddings.npz")["paths"]) == sorted(files)


def test_broken_metadata_is_refused_and_boxes_are_passed_over():
    write(Path("root"), each(TRAIN, "{n}.jpg") | {"metadata.jsonl": "{broken"})
    with pytest.raises(SettingsError, match=r"Line 1 of metadata.jsonl .* data.folders=nothing"):
        sources("root")
    assert "12 train (no labels)" in described("root", folders="nothing")
    rows = [json.dumps({"file_name": f"{n:04}.jpg", "objects": {"bbox": [[n]]}}) for n in TRAIN]
    write(Path("root"), {"metadata.jsonl": "\n".join(rows)})
    assert "12 train (no labels)" in described("root")


def test_metadata_holds_rows_out_and_its_guess_yields_to_class_folders():
    rows = [f"{label(n)}/{n:04}.jpg,cc{n % 2},{['train', 'dev', 'other'][n // 4]}" for n in TRAIN]
    table = field_cases.lines("file_name,license,split", *rows)
    write(Path("root"), each(TRAIN, "{label}/{n}.jpg") | {"metadata.csv": table})
    found = sources("root")
    assert (len(found["train"]), len(found["val"])) == (4, 4)
    assert found["train"].classes == list(field_cases.CLASSES)
    assert len(sources("root", folders="nothing")["train"]) == 12


def test_a_parquet_file_named_test_is_held_out_whatever_its_columns_say():
    pyarrow = module("pyarrow")
    Path("hub").mkdir()
    table = pyarrow.table({"image": [jpeg(0), jpeg(1)], "split": ["train", "train"]})
    for name in ("train", "testdev"):
        module("pyarrow.parquet").write_table(table, f"hub/{name}-0.parquet")
    assert [len(each) for each in sources("hub").values()] == [2, 2]


def test_what_inspect_writes_among_the_images_is_not_read():
    write(Path("root"), each(TRAIN, "{label}/{n}.jpg"))
    before = described("root")
    assert main(["inspect", "data.root=root", "data.workers=0"]) == 0
    shutil.copytree("inspection", "root", dirs_exist_ok=True)
    assert described("root") == before


def test_a_run_that_began_on_masks_and_test_shards_goes_on_with_them(train, monkeypatch):
    """As one did that began before these were told apart."""
    write(Path("folder"), each(TRAIN, "images/{n}.jpg", "masks/{n}.png"))
    shard = tar(each(TRAIN, "{n}.jpg", "{n}.mask.v2.png"))
    write(Path("shards"), {"train-0.tar": shard, "test-0.tar": shard})
    for root in ("folder", "shards"):
        typed = [f"data.root={root}", "train.steps=4"]
        with monkeypatch.context() as earlier:
            earlier.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
            earlier.setattr(layout, "MASK_WORDS", set())
            earlier.setattr(layout, "SPLIT_WORDS", {})
            earlier.setattr("simclr.data.sources.shards._pictures_among", list)
            unbroken = train(f"{root}-whole", *typed)
            train(f"{root}-run", *typed, "train.stop_at_step=1")
        assert len(sources(root)["train"]) == 12
        assert_bit_identical(train(f"{root}-run", *typed), unbroken)


@pytest.mark.parametrize("root", ["set.zip", "hub", "paths.parquet", "packed"])
def test_a_container_gives_the_run_of_its_files_and_resumes_exactly(train, root):
    pyarrow = module("pyarrow")
    numbers = range(30)
    files = each(numbers, "{n}.jpg")
    write(Path("files"), files)
    table = field_cases.parquet(numbers, row_group_size=7)
    write(Path(), {"set.zip": zipped(files), "hub/data/train-0.parquet": table})
    paths = pyarrow.table({"image": [f"files/{name}" for name in files]})
    pyarrow.parquet.write_table(paths, "paths.parquet")
    if root == "packed":
        assert main(["pack", "data.root=hub", "out=packed", "data.workers=0"]) == 0
    typed = [f"data.root={root}", "train.steps=4", "data.workers=2"]
    train("run", *typed, "train.stop_at_step=1")
    assert series(train("run", *typed)) == series(
        train("plain", "data.root=files", "train.steps=4")
    )


def test_parquet_says_when_it_is_slow_cut_or_lacks_its_extra(monkeypatch):
    module("pyarrow")
    write(Path("hub"), {"train.parquet": field_cases.parquet(TRAIN), "cover.png": mask(0)})
    assert "12 train (3 classes)" in described("hub") and "pack" not in described("hub")
    monkeypatch.setattr(parquet, "CACHE_BYTES", 100)
    assert "its whole row group. `simclr pack" in described("hub")
    Path("cut.parquet").write_bytes(Path("hub/train.parquet").read_bytes()[:-9])
    with pytest.raises(SettingsError, match=r"cut.parquet is not a whole Parquet file"):
        sources("cut.parquet")
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(SettingsError, match=r"\[parquet\]"):
        sources("hub")


def test_a_damaged_member_of_a_zip_is_one_unreadable_image():
    content = bytearray(zipped(each(TRAIN, "{n}.jpg")))
    content[200] ^= 1
    Path("set.zip").write_bytes(content)
    images = sources("set.zip")["train"]
    with pytest.raises(ValueError, match="cannot be unpacked"):
        images.read(0, PillowPicture.decode)
    assert images.read(1, PillowPicture.decode).size == (32, 32)
