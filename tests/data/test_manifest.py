"""Every source's rows become splits, labels and groups by the same rules."""

import dataclasses
import io
from pathlib import Path

import numpy as np
import pytest
import torch
from field_cases import jpeg, tar, write, zipped
from tiny import names_and_labels, sources

from simclr.config.schema import DataConfig
from simclr.data import manifest
from simclr.data.manifest import SPLITS, Manifest, build_manifest
from simclr.data.sources.base import Listing

MARKS = {"Training": ["a", "b", "a"], "Valid": ["b", "a"], "Testing": ["a", "b", "b", "a"]}
FILES = {
    f"{mark}/{label}/{number}.jpg": jpeg(number)
    for mark, labels in MARKS.items()
    for number, label in enumerate(labels)
}


def make(kind):
    write(Path("folder"), FILES)
    if kind == "set.zip":
        write(Path(), {kind: zipped(FILES)})
    elif kind == "list.csv":
        rows = [f"folder/{name},{name.split('/')[1]},{name.split('/')[0]}\n" for name in FILES]
        Path(kind).write_text("".join(["path,label,split\n", *rows]))
    elif kind == "shards":
        for mark, labels in MARKS.items():
            members = {f"{n}.jpg": jpeg(n) for n in range(len(labels))}
            members |= {f"{n}.cls": label.encode() for n, label in enumerate(labels)}
            write(Path(kind), {f"{mark}-0.tar": tar(members)})
    elif kind == "set.npz":
        arrays = {}
        for split, labels in zip(SPLITS, MARKS.values(), strict=False):
            arrays[f"x_{split}"] = np.zeros((len(labels), 8, 8), np.uint8)
            arrays[f"y_{split}"] = np.array(labels)
        np.savez(kind, **arrays)


@pytest.mark.parametrize("root", ["folder", "set.zip", "list.csv", "shards", "set.npz"])
def test_three_splits_are_kept_apart_and_the_validation_split_scores(root):
    make(root)
    found = build_manifest(DataConfig(root))
    for number, expected in enumerate(MARKS.values()):
        labels = [found.classes[label] for label in found.labels[found.splits == number]]
        assert sorted(labels) == sorted(expected)
    assert {split: len(images) for split, images in sources(root).items()} == {"train": 3, "val": 2}


def test_an_image_that_data_val_root_scores_is_no_reference():
    write(Path("root"), {f"{label}/{n}.jpg": jpeg(n) for label in "ab" for n in range(2)})
    Path("checked.csv").write_text("root/a/0.jpg,a\nroot/b/1.jpg,b\n")
    found = sources("root", "checked.csv")
    assert [label for _, label in names_and_labels(found["train"])] == [None, "a", "b", None]


def stored_and_loaded(found):
    file = io.BytesIO()
    torch.save(found.as_stored(), file)
    size = file.tell()
    file.seek(0)
    return Manifest.of_stored(torch.load(file, weights_only=True)), size


def test_a_row_has_room_for_a_group_a_box_and_a_frame():
    listing = Listing(["scene.tif", "scene.tif", "other.tif"], groups=["p2", "p2", "p1"])
    found = manifest.join({"root": listing}, np.zeros(3, np.uint8), DataConfig())
    boxes = np.arange(12).reshape(3, 4)
    found, _ = stored_and_loaded(dataclasses.replace(found, boxes=boxes, frames=np.arange(3)))
    assert found.groups.tolist() == [1, 1, 0] and found.name(1) == "scene.tif"
    assert found.boxes.tolist() == boxes.tolist() and found.frames.tolist() == [0, 1, 2]


def test_an_image_takes_14_bytes_beside_its_name():
    names = [f"n{n % 1000:08}/n{n % 1000:08}_{n:05}.JPEG" for n in range(50_000)]
    listing = Listing(names, [name[:9] for name in names])
    found = manifest.join({"root": listing}, np.zeros(50_000, np.uint8), DataConfig())
    _, size = stored_and_loaded(found)
    assert size / len(names) == pytest.approx(len(names[0]) + 14, abs=0.5)
