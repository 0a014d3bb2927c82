"""Each file under a root lands in the right split with the right label, or is counted."""

import csv
import io
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from field_cases import CLASSES, TRAIN, VAL, each, label, lines, npz, pixels, tar, write, zipped
from processes import module
from tiny import described, names_and_labels, sources

import simclr
from simclr.cli import main
from simclr.config.schema import DataConfig
from simclr.data.images.picture import PillowPicture
from simclr.data.manifest import SPLITS, build_manifest
from simclr.errors import SettingsError

SPARE = range(18, 24)
FLAT = each([*TRAIN, *VAL, *SPARE], "images/{n}.jpg")
SPLIT = each(TRAIN, "train/{label}/{n}.jpg") | each(VAL, "val/{label}/{n}.jpg")


def listed(root, **keys):
    """Each image's number, with its split and its label."""
    found = build_manifest(DataConfig(str(root), **keys))
    rows = [row for row, split in enumerate(found.splits) if SPLITS[split] != "mask"]
    numbers = [int(Path(found.name(row)).stem[-4:]) for row in rows]
    assert len(set(numbers)) == len(numbers)
    return {
        number: (SPLITS[found.splits[row]], found.label(row))
        for number, row in zip(numbers, rows, strict=True)
    }


def marked(numbers, split, is_labelled=True):
    return {n: (split, label(n) if is_labelled else "") for n in numbers}


def table(form, *parts, header=None):
    rows = [
        form.format(n=f"{n:04}", label=label(n) if split else "", split=split, hot=one_hot(n))
        for numbers, split in parts
        for n in numbers
    ]
    return lines(*filter(None, [header]), *rows)


def one_hot(n):
    return ",".join(str(int(name == label(n))) for name in CLASSES)


@pytest.mark.parametrize("name", ["unlabeled", "Unlabelled", "no_label", "not annotated"])
def test_a_folder_of_unlabelled_images_trains_and_is_no_class(name):
    write(Path("splits"), SPLIT | each(SPARE, name + "/{n}.jpg"))
    write(Path("classes"), each(TRAIN, "{label}/{n}.jpg") | each(SPARE, name + "/{n}.jpg"))
    expected = marked(TRAIN, "train") | marked(SPARE, "train", is_labelled=False)
    assert listed("classes") == expected
    assert listed("splits") == expected | marked(VAL, "val")


def test_a_folder_that_all_images_lie_in_takes_no_label_away():
    files = SPLIT | each(SPARE, "unlabelled/{n}.jpg")
    write(Path("set"), {f"labelled and unlabelled/{name}": files[name] for name in files})
    unlabelled = marked(SPARE, "train", is_labelled=False)
    assert listed("set") == marked(TRAIN, "train") | marked(VAL, "val") | unlabelled


@pytest.mark.parametrize(
    ("form", "header"),
    [
        ("images/{n}.jpg,{label},{split}", "path,label,split"),
        ("images/{n}.jpg;{split};{label}", None),
        ("images/{n}.jpg {split} {label}", None),
        ("{n} {label} {split}", None),
        ("/content/drive/set/images/{n}.jpg,{label},{split}", "image,choice,set"),
        ("D:\\photos\\{n}.jpg,{label},{split}", "File,Class,Split"),
    ],
)
def test_rows_without_a_split_or_a_label_train(form, header):
    text = table(form, (TRAIN, "train"), (VAL, "test"), (SPARE, ""), header=header)
    write(Path("set"), FLAT | {"list.csv": text})
    unlabelled = marked(SPARE, "train", is_labelled=False)
    assert listed("set/list.csv") == marked(TRAIN, "train") | marked(VAL, "test") | unlabelled


@pytest.mark.parametrize(
    ("form", "header"),
    [
        ("images/{n}.jpg {label} 0.{n}", None),
        ("images/{n}.jpg,{hot}", f"image,{','.join(CLASSES)}"),
        ("1,/data/upload/7/images/{n}.jpg,{label}", "annotator,image,choice"),
    ],
)
def test_labels_among_other_columns(form, header):
    write(Path("set"), FLAT | {"list.csv": table(form, (TRAIN, "train"), header=header)})
    assert listed("set/list.csv") == marked(TRAIN, "train")


def test_a_label_of_several_words_may_follow_an_id():
    write(Path("set"), FLAT | {"list.txt": table("{n} old {label} tree", (TRAIN, "train"))})
    assert listed("set/list.txt") == {n: ("train", f"old {label(n)} tree") for n in TRAIN}


def test_another_machines_test_images_are_not_taken_for_training_images():
    text = table("/input/test/{n}.jpg,{label}", (TRAIN, "train"))
    write(Path("set"), each(TRAIN, "train/{n}.jpg") | {"list.csv": text})
    with pytest.raises(SettingsError, match="do not exist"):
        sources("set/list.csv")


def test_a_table_of_classes_in_each_split_labels_its_images():
    header = f"filename, {', '.join(CLASSES)}"
    for numbers, split in ((TRAIN, "train"), (VAL, "valid")):
        text = table("{n}.jpg,{hot}", (numbers, split), header=header)
        write(Path("set", split), each(numbers, "{n}.jpg") | {"_classes.csv": text})
    assert listed("set") == marked(TRAIN, "train") | marked(VAL, "val")


@pytest.mark.parametrize("mask", ["{n}.png", "{n}_gtmask.png", "{n}_labelIds.png"])
def test_masks_beside_their_images_are_counted(mask):
    write(Path("set"), each(TRAIN, "{n}.jpg", mask))
    assert [name for name, _ in names_and_labels(sources("set")["train"])] == [
        *each(TRAIN, "{n}.jpg")
    ]
    assert "passed over 12 masks" in described("set")


def test_a_stray_quote_in_the_metadata_is_refused_by_its_line():
    text = table("{n}.jpg,{split}", (TRAIN, "train"), (VAL, "test"), header="file_name,split")
    files = each([*TRAIN, *VAL], "{n}.jpg")
    write(Path("set"), files | {"metadata.csv": text.replace("0003.jpg,", '0003.jpg,"')})
    with pytest.raises(SettingsError, match=r"line 5 of metadata.csv, a quotation mark"):
        sources("set")


def test_class_folders_may_be_unequally_deep():
    ways = ["Fruit/Apple/Gala", "Fruit/Kiwi", "Fruit/Apple/Red", "Vegetables/Pepper/Red"]
    write(Path("set"), {f"{way}/000{n}.jpg": b"" for n, way in enumerate(ways)})
    assert "add data.folders=classes" in described("set")
    labels = [listed("set", folders="classes")[n][1] for n in range(4)]
    assert labels == ["Gala", "Kiwi", *ways[2:]]


@pytest.mark.parametrize("spell", [str.title, str.upper, "{} ".format])
def test_the_classes_of_two_splits_match_however_they_are_spelt(spell):
    write(Path("set"), SPLIT)
    for name in CLASSES[1:]:
        Path("set/val", name).rename(Path("set/val", spell(name)))
    assert listed("set") == marked(TRAIN, "train") | marked(VAL, "val")


def test_a_split_with_one_class_keeps_its_labels():
    write(Path("set"), SPLIT)
    for name in CLASSES[1:]:
        shutil.rmtree(f"set/val/{name}")
    assert listed("set") == marked(TRAIN, "train") | marked(VAL[::3], "val")


def three_arrays(form):
    parts = {"train": TRAIN, "val": VAL, "test": SPARE[:3]}
    return npz(
        **{form.format("x", split): np.stack(list(map(pixels, parts[split]))) for split in parts},
        **{form.format("y", split): np.array(parts[split]) % 3 for split in parts},
    )


@pytest.mark.parametrize("root", ["folders", "set.npz"])
def test_three_splits_are_kept_apart_embedded_and_packed(root, unbroken):
    write(Path("folders"), SPLIT | each(SPARE[:3], "test/{label}/{n}.jpg"))
    write(Path(), {"set.npz": three_arrays("{}_{}")})
    assert main(["pack", f"data.root={root}", "out=packed", "data.workers=0"]) == 0
    for source in (root, "packed"):
        assert np.bincount(build_manifest(DataConfig(source)).splits).tolist() == [12, 6, 3]
        assert main(["embed", f"weights={unbroken}", f"data.root={source}", "data.workers=0"]) == 0
        assert len(np.load("embeddings.npz")["embeddings"]) == 21


def test_a_held_out_folder_with_a_longer_name_is_known_by_its_classes():
    files = each(TRAIN, "train/{label}/{n}.jpg") | each(VAL, "test_hard/{label}/{n}.jpg")
    write(Path("set"), files | each(SPARE, "extra/{n}.jpg"))
    expected = marked(TRAIN, "train") | marked(VAL, "test") | marked(SPARE, "other", False)
    assert listed("set") == expected


def test_shards_keep_the_splits_whatever_the_paths_and_labels_say():
    files = each(TRAIN, "train/{label}/{n}.jpg") | each(VAL, "test/{label}/{n}.jpg")
    write(Path("set"), files | each(SPARE, "val/{n}.jpg"))
    Path("all.csv").write_text("".join(f"set/{path},train\n" for path in files))
    for root in ("set", "all.csv"):
        assert main(["pack", f"data.root={root}", f"out={root}-shards", "data.workers=0"]) == 0
        assert listed(f"{root}-shards") == listed(root)


def test_packing_again_takes_an_edited_image(capsys):
    write(Path("set"), each(range(100), "{n}.jpg"))
    typed = ["pack", "data.root=set", "out=packed", "images_per_shard=40", "data.workers=0"]
    assert main(typed) == 0
    untouched = os.stat("packed/shard-000000.tar").st_mtime_ns
    shutil.copy("set/0003.jpg", "set/0057.jpg")
    assert main(typed) == 0 and "Packing 1 outdated" in capsys.readouterr().out
    images = sources("packed")["train"]
    assert images.read(57, PillowPicture.decode) == images.read(3, PillowPicture.decode)
    assert os.stat("packed/shard-000000.tar").st_mtime_ns == untouched


def test_a_manifest_keeps_a_class_that_is_called_as_a_missing_value_is():
    write(Path("set"), each(TRAIN, "NA/{n}.jpg") | each(VAL, "EU/{n}.jpg"))
    assert main(["inspect", "data.root=set", "data.workers=0"]) == 0
    assert listed("inspection/manifest.csv")[TRAIN[0]] == ("train", "NA")


@pytest.mark.parametrize("root", ["set", "set.zip", "set.tar"])
def test_a_corrected_manifest_is_a_source(root):
    files = each(TRAIN, "batch_1/{n}.jpg") | each(VAL, "batch_2/{n}.jpg")
    write(Path("set"), files)
    write(Path(), {"set.zip": zipped(files), "set.tar": tar(files)})
    inspect = ["inspect", f"data.root={root}", "data.workers=0"]
    assert main(inspect) == 0
    path = Path("inspection/manifest.csv")
    assert listed(path) == listed(root) == marked([*TRAIN, *VAL], "train", is_labelled=False)

    rows = list(csv.reader(path.read_text("utf-8-sig").splitlines()))
    for n, row in enumerate(rows[1:]):
        row[1:] = label(n), "val" if n in VAL else "train", f"site {n // 2}"
    with open(path, "w", encoding="utf-16", newline="") as file:
        csv.writer(file, delimiter=";").writerows([rows[0], *reversed(rows[2:])])
    assert main(inspect) == 0  # It leaves the corrections alone.
    assert listed(path) == marked(TRAIN[1:], "train") | marked(VAL, "val")
    images = sources(path)["val"]
    assert len(images.manifest.group_names) == 9
    original = sources("set")["train"].read(VAL[0], PillowPicture.decode)
    assert images.read(0, PillowPicture.decode) == original


def test_a_fourth_band_that_its_writer_calls_alpha_is_a_band_unless_it_cuts_out():
    infrared = pixels(5)[..., :1] // 2 + 20
    cut_out = np.full_like(infrared, 255)
    cut_out[:8] = 0
    for name, band in (("bands.tif", infrared), ("cut.tif", cut_out)):
        tifffile.imwrite(name, np.dstack([pixels(0), band]), photometric="rgb")
    assert (np.asarray(simclr.read_image("bands.tif")) == pixels(0)).all()
    assert (np.asarray(simclr.read_image("bands.tif", [4, 4, 4])) == infrared).all()
    assert (np.asarray(simclr.read_image("cut.tif")) == np.where(cut_out, pixels(0), 255)).all()


def dicom(n, syntax="ExplicitVRLittleEndian", **tags):
    pydicom = module("pydicom")
    scan = pydicom.Dataset()
    scan.SOPClassUID = pydicom.uid.CTImageStorage
    scan.set_pixel_data(pixels(n)[..., 0].astype(np.uint16) * 16, "MONOCHROME2", 12)
    scan.update(tags)
    scan.file_meta.TransferSyntaxUID = getattr(pydicom.uid, syntax)
    file = io.BytesIO()
    scan.save_as(file, enforce_file_format=True)
    return file.getvalue()


def test_deflated_dicom_and_dicom_without_a_preamble_are_the_same_picture():
    files = {"plain.dcm": dicom(0), "deflated.dcm": dicom(0, "DeflatedExplicitVRLittleEndian")}
    write(Path(), files | {"bare.dcm": dicom(0)[132:]})
    for name in ("deflated.dcm", "bare.dcm"):
        assert simclr.read_image(name) == simclr.read_image("plain.dcm")


def test_dicom_files_are_grouped_by_their_patient():
    write(Path("set"), {f"{label(n)}/{n:04}.dcm": dicom(n, PatientID=f"p{n // 6}") for n in TRAIN})
    found = build_manifest(DataConfig("set"))
    for row in TRAIN:
        assert found.group(row) == f"p{int(Path(found.name(row)).stem) // 6}"
    assert build_manifest(DataConfig("set", group_column="none")).groups is None


@pytest.mark.parametrize(
    ("header", "keys"),
    [
        ("patient_id", {}),
        ("Patient ID", {}),
        ("SubjectID", {}),
        ("slide", {}),
        ("scene", {}),
        ("tree", {"group_column": "tree"}),
    ],
)
def test_a_column_of_groups_is_found_by_its_header_and_survives_packing(header, keys):
    rows = [f"images/{n:04}.jpg,g{n // 4},{label(n)}" for n in TRAIN]
    write(Path("set"), FLAT | {"list.csv": lines(f"path,{header},diagnosis", *rows)})
    typed = [f"data.{key}={value}" for key, value in keys.items()]
    assert main(["pack", "data.root=set/list.csv", "out=packed", "data.workers=0", *typed]) == 0
    for found in map(build_manifest, (DataConfig("set/list.csv", **keys), DataConfig("packed"))):
        assert [(found.group(n), found.label(n)) for n in TRAIN] == [
            (f"g{n // 4}", label(n)) for n in TRAIN
        ]
