"""List files as people, Windows and spreadsheets save them."""

import csv
import io
import random
import unicodedata
from pathlib import Path

import pytest
from tiny import described, names_and_labels, sources

from simclr.errors import SettingsError

NAMES = ["a/1.png", "a/with space.JPG", "b/café.png", "b/a,b;c.png", "it's #2 (1).tif", "2024.png"]


@pytest.fixture(autouse=True)
def files(tmp_path, _work_in_a_scratch_folder):
    for name in NAMES:
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).touch()


def read(text, encoding="utf-8"):
    Path("set/list.csv").write_bytes(text.encode(encoding))
    return names_and_labels(sources("set/list.csv")["train"])


@pytest.mark.parametrize("seed", range(150))
def test_any_ordinary_form_gives_the_same_images_and_labels(seed):
    chance = random.Random(seed)
    labels = chance.choice([["cat", "big dog"], ["0", "1"], ["é", "x, y"], [None]]) * 6
    expected = sorted(zip(NAMES, labels, strict=False))
    columns = ["path", *["label"] * bool(labels[0]), *["id"] * chance.randrange(2)]
    chance.shuffle(columns)
    slash, prefix = chance.choice("/\\"), chance.choice(["", "./"])
    rows = [
        [{"path": (prefix + name).replace("/", slash), "label": label, "id": n}[c] for c in columns]
        for n, (name, label) in enumerate(chance.sample(expected, len(expected)))
    ]
    if chance.random() < 0.5:
        rows.insert(0, [chance.choice([c, c.title(), f"my {c}"]) for c in columns])
    if chance.random() < 0.3:
        rows.insert(0, ["Holiday pictures", *[""] * (len(columns) - 1)])
    for _ in range(chance.randrange(3)):
        rows.insert(chance.randint(0, len(rows)), chance.choice([[], [""] * len(columns)]))
    text = io.StringIO()
    csv.writer(
        text,
        delimiter=chance.choice(",;\t"),
        lineterminator=chance.choice(["\n", "\r\n", "\r"]),
        quoting=chance.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ).writerows(rows)
    encoding = chance.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
    assert read(text.getvalue(), encoding) == expected


def test_plain_lines_may_hold_any_name():
    text = unicodedata.normalize("NFD", "\n".join(NAMES))
    assert read(text) == [(name, None) for name in sorted(NAMES)]


def test_a_label_may_follow_a_space_or_be_missing():
    assert read("a/1.png 3\na/with space.JPG 3\n2024.png big dog\n") == [
        *(("2024.png", "big dog"), ("a/1.png", "3"), ("a/with space.JPG", "3"))
    ]
    text = "file,y,target,label\n2024.png,1,1,x\na/1.png,1,1,\nb/café.png,2,2,y"
    assert [label for _, label in read(text)] == ["x", None, "y"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "names no image"),
        ("id,label\n17,cat\n", "extension included"),
        ("C:\\Users\\me\\1.png\n", r"such as C:\\Users.*do not exist"),
        ("a/1.png,x\n2024.png,y\ny,b/café.png\n", "Line 3 .* another column"),
        ('a/1.png,x\n2024.png,"y\nb/café.png,x\n', "not closed"),
    ],
)
def test_a_list_that_cannot_be_read_names_the_cause(text, message):
    with pytest.raises(SettingsError, match=message):
        read(text)


CLEAN = [("2024.png", "cat"), ("a/1.png", "dog"), ("b/café.png", "cat")]


@pytest.mark.parametrize(
    "text",
    [
        # R writes no header for its row names.
        '"path","label","site"\n"1","2024.png","cat","x"\n"2","a/1.png","dog","x"\n'
        '"3","b/café.png","cat","y"',
        '"site" "label" "path"\n"1" "x" "cat" "2024.png"\n"2" "x" "dog" "a/1.png"\n'
        '"3" "y" "cat" "b/café.png"',
        "site\tlabel\n2024.png\tx\tcat\na/1.png\tx\tdog\nb/café.png\ty\tcat",
        "path,label,site,\n1,2024.png,cat,x\n2,a/1.png,dog,x\n3,b/café.png,cat,y",
        '"path" "label" "site"\n"2024.png" "cat" "x"\n"a/1.png" "dog" "x"\n"b/café.png" "cat" "y"',
        "id,photo,site,label\n1,2024.png,x,cat\n2,a/1.png,x,dog\n3,b/café.png,y,cat",
        "id,photo,site,label\nr1,1,2024.png,x,cat\nr2,2,a/1.png,x,dog\nr3,3,b/café.png,y,cat",
        # These rows are one cell longer than their header too, but at the other end.
        "path,label\n2024.png,cat,x\na/1.png,dog,x\nb/café.png,cat,y",
        "path,site,label\n,x,cat\n2024.png,x,cat\na/1.png,x,dog\nb/café.png,y,cat",
        "mask,image,label\na/with space.JPG,2024.png,cat\n,a/1.png,dog\n,b/café.png,cat",
        "id,label\n2024,cat\n1,dog\ncafé,cat",
        ",img_id,label\n1,2024,cat\n2024,1,dog\n2,café,cat",
        "2024.png cat train\na/1.png dog train\nb/café.png cat train",
        "path,partition,kind\n2024.png,0,cat\na/1.png,0,dog\nb/café.png,2,cat",
        ",id,label\n0,2024.0,cat\n1,001,dog\n2,b/café,cat",
    ],
)
def test_other_programs_forms_give_the_same(text):
    assert read(text) == CLEAN


def test_rows_without_an_image_are_counted_at_the_top_too():
    read("a.jp2\nb.ppm\n2024.png")
    assert "passed over 2 lines with no image, from line 1" in described("set/list.csv")


def test_labels_are_never_taken_for_ids():
    with pytest.raises(SettingsError, match="names no image"):
        read("id,label\nabsent,1\nmissing,2024")


def test_a_file_name_without_its_folder_is_found():
    assert read("image_id,label\n1.png,dog\ncafé.png,cat") == CLEAN[1:]


def test_an_id_means_the_file_of_the_lists_own_split():
    for name in ("train/0.jpg", "train/1.jpg", "test/0.jpg", "extra/7.jpg", "more/7.jpg"):
        Path("kaggle", name).parent.mkdir(parents=True, exist_ok=True)
        Path("kaggle", name).touch()
    Path("kaggle/train.csv").write_text("id,label\n0,7\n1,0\n")
    found = sources("kaggle/train.csv")["train"]
    assert names_and_labels(found) == [("train/0.jpg", "7"), ("train/1.jpg", "0")]
    Path("kaggle/train.csv").write_text("id,label\n7,cat\n")
    with pytest.raises(SettingsError, match=r"The id 7 .* fits both extra/7.jpg and more/7.jpg"):
        sources("kaggle/train.csv")


def test_numbers_are_one_class_however_they_are_written_and_na_is_none():
    text = "path,label\n2024.png,1\na/1.png,1.0\na/with space.JPG,NA\nb/café.png,2.000e+00"
    assert [label for _, label in read(text)] == ["1", "1", None, "2"]


@pytest.mark.parametrize(
    ("cells", "kind", "labels"),
    [
        (["cat", "dog", "cat dog"], "tags", ["cat", "dog", "cat|dog"]),
        (["0 5", "3", "3"], "tags", ["0|5", "3", "3"]),
        (['"3,0"', '"0,1,2"', "3"], "tags", ["0|3", "0|1|2", "3"]),
        (["b|a", "A", "a"], "tags", ["a|b", "a", "a"]),
        (["a; b", "c", "c"], "tags", ["a|b", "c", "c"]),
        (
            ["snow leopard", "leopard", "sea lion"],
            "classes",
            ["snow leopard", "leopard", "sea lion"],
        ),
        (["[1]", "[2]", "[2]"], "classes", ["1", "2", "2"]),
        (["0.25", "0.5", "1.75"], "numbers", ["0.25", "0.5", "1.75"]),
        (['"0,25"', '"0,5"', '"1,75"'], "numbers", ["0.25", "0.5", "1.75"]),
        (["cat", "Cat ", "cat"], "classes", ["cat", "cat", "cat"]),
        (["Sea_Lake", "sea lake", "Sea_Lake"], "classes", ["Sea_Lake"] * 3),
        (["A", "a", "b"], "classes", ["A", "a", "b"]),
        (["[unclear]", "cat", "dog"], "classes", ["[unclear]", "cat", "dog"]),
        (["01", "1", "1"], "classes", ["1", "1", "1"]),
        (["-1", "3", "4"], "classes", [None, "3", "4"]),
        (["-1", "cat", "dog"], "classes", [None, "cat", "dog"]),
        (["-1", "1", "1"], "classes", ["-1", "1", "1"]),
        (["-1", "20.5", "31.25"], "numbers", [None, "20.5", "31.25"]),
        (["AA", "Aa", "aa"], "classes", ["AA", "Aa", "aa"]),
    ],
)
def test_labels_are_classes_tags_or_numbers(cells, kind, labels):
    rows = [f"{name},{cell}" for (name, _), cell in zip(CLEAN, cells, strict=True)]
    assert [label for _, label in read("\n".join(["path,label", *rows]))] == labels
    assert sources("set/list.csv")["train"].manifest.label_type == kind


@pytest.mark.parametrize("odd", ["#DIV/0!", '"1,234.5"', '"1,234"', "about 3"])
def test_an_unclear_value_among_numbers_is_refused(odd):
    with pytest.raises(SettingsError, match=f"numbers, but one is {odd.strip(chr(34))}"):
        read(f"path,target\n2024.png,0.5\na/1.png,950.25\nb/café.png,{odd}")


@pytest.mark.parametrize(
    ("header", "cells", "labels"),
    [
        ("tags", ["clear road", "haze water", "cloudy"], ["clear|road", "haze|water", "cloudy"]),
        ("tags", ['"3,0"', '"1,2"', "3"], ["0|3", "1|2", "3"]),
        ("cat,dog", ["1,0", "0,1", ","], ["cat", "dog", None]),
        ("crack,rust", ["1,0", "0,1", "0,0"], ["crack", "rust", "|"]),
    ],
)
def test_headers_and_zeros_tell_tags_from_classes(header, cells, labels):
    rows = [f"{name},{cell}" for (name, _), cell in zip(CLEAN, cells, strict=True)]
    assert [label for _, label in read("\n".join([f"img_path,{header}", *rows]))] == labels


@pytest.mark.parametrize(
    ("header", "cells", "splits"),
    [
        ("set", ["train", "test", "unlabeled"], [0, 2, 0]),
        ("split", ["train", "test", "NA"], [0, 2, 0]),
        ("mode", ["train", "test", "extra"], [0, 2, 3]),
        ("is_valid", ["False", "True", "False"], [0, 1, 0]),
        ("is_training_img", ["1", "0", "1"], [0, 2, 0]),
        ("is_val,is_test", ["0,0", "1,0", "0,1"], [0, 1, 2]),
    ],
)
def test_other_ways_to_mark_a_split(header, cells, splits):
    rows = [f"{name},1,{cell}" for (name, _), cell in zip(CLEAN, cells, strict=True)]
    read("\n".join([f"path,malignant,{header}", *rows]))
    manifest = sources("set/list.csv")["train"].manifest
    assert manifest.splits.tolist() == splits and manifest.classes == ["1"]


def test_minus_one_beside_zero_and_one_is_refused_until_the_user_says():
    with pytest.raises(SettingsError, match=r"-1, 0 and 1.* data.label_type=classes"):
        read("path,label\n2024.png,-1\na/1.png,0\nb/café.png,1")
    assert sources("set/list.csv", label_type="classes")["train"].classes == ["-1", "0", "1"]


def test_an_image_in_two_rows_has_both_labels_unless_that_looks_like_a_slip():
    assert read("a/1.png,x\n2024.png,y\na/1.png,y\n") == [("2024.png", "y"), ("a/1.png", "x|y")]
    for number in range(30):
        Path(f"set/{number}.png").touch()
    with pytest.raises(SettingsError, match=r"Lines 8 and 31 .* different labels"):
        read("".join(f"{number}.png,x\n" for number in range(30)) + "7.png,y")


def test_a_split_column_holds_images_out():
    read("2024.png,Train\na/1.png,TEST\nb/café.png,valid\na/with space.JPG,\nb/café.png,train")
    found = sources("set/list.csv")
    assert names_and_labels(found["train"]) == [("2024.png", None), ("a/with space.JPG", None)]
    assert names_and_labels(found["val"]) == [("b/café.png", None)]
    said = described("set/list.csv")
    assert "passed over 1 test images, such as a/1.png" in said
    assert len(sources("set/list.csv", split_column="none")["train"]) == 4


def test_users_may_name_the_columns():
    read("Scan,Before,Kind,label,When\n2024.png,a/1.png,x,1,train\na/1.png,b/café.png,y,2,test")
    typed = {"path_column": "before", "label_column": 3, "split_column": "none"}
    found = sources("set/list.csv", **typed)["train"]
    assert names_and_labels(found) == [("a/1.png", "x"), ("b/café.png", "y")]
    with pytest.raises(SettingsError, match=r"data.label_column=sort is not in .* Scan, Before"):
        sources("set/list.csv", label_column="sort")
    with pytest.raises(SettingsError, match=r"data.path_column=Kind names no image"):
        sources("set/list.csv", path_column="Kind")
    with pytest.raises(SettingsError, match=r"data.split_column=Kind names no split"):
        sources("set/list.csv", split_column="Kind")
