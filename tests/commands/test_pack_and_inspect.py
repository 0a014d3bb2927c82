import glob
import io
import os
import shutil
import signal
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from processes import module
from reference import first_batch, tiny_config
from tiny import SETTINGS, assert_bit_identical, names_and_labels, sources

import simclr
from simclr.cli import main
from simclr.commands import pack
from simclr.config.schema import IMAGENET_MEAN, IMAGENET_STD
from simclr.data.augment import augment
from simclr.data.sources import shards
from simclr.errors import DamagedFile, SettingsError


@pytest.fixture
def webdataset():
    return module("webdataset")


def pack_into(out, root, *more):
    return main(["pack", f"data.root={root}", f"out={out}", "images_per_shard=16", *more])


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*.*")}


def test_a_folder_its_list_and_its_shards_give_one_run(train, pictures):
    expected = train("folder", "eval.every=10")
    for split in ("train", "val"):
        lines = [f"{path},{path.parent.name}\n" for path in (pictures / split).rglob("*.png")]
        Path(f"{split}.csv").write_text("".join(lines))
    assert pack_into("shards", pictures) == 0
    for name, *data in [
        ("list", "data.root=train.csv", "data.val_root=val.csv"),
        ("packed", "data.root=shards", "data.workers=1"),
        (
            "pattern",
            "data.root=shards/train/shard-{000000..000003}.tar",
            "data.val_root=shards/val",
        ),
    ]:
        train(name, "eval.every=10", *data, "train.stop_at_step=7")
        assert_bit_identical(train(name, "eval.every=10", *data), expected)


def test_webdataset_reads_our_shards(pictures, webdataset):
    pack_into("shards", pictures / "train")
    dataset = webdataset.WebDataset("shards/shard-{000000..000003}.tar", shardshuffle=False)
    files = sorted((pictures / "train").rglob("*.png"))
    for (image, label), path in zip(
        dataset.decode("pil").to_tuple("png", "cls"), files, strict=True
    ):
        assert image.tobytes() == simclr.read_image(path).tobytes()
        assert ["green", "red"][label] == path.parent.name


def test_class_numbers_agree_between_splits(pictures):
    shutil.copytree(pictures, "copy")
    shutil.copytree("copy/train/red", "copy/train/blue")
    pack_into("shards", "copy")
    for index in Path("shards").rglob("*.tar.json"):
        index.unlink()
    assert sources("shards")["val"].classes == ["1", "2"]


def test_we_read_its_shards_and_index_them_once(webdataset, monkeypatch):
    images = np.random.default_rng(0).integers(0, 256, (5, 8, 8, 3), dtype=np.uint8)
    Path("theirs").mkdir()
    with webdataset.ShardWriter("theirs/%d.tar", maxcount=2) as writer:
        for number, image in enumerate(images):
            sample = {"png": image, "mask.png": image * 0, "cls": number % 2, "txt": "caption"}
            writer.write({"__key__": f"{'deep/' * 30}{number}", **sample})
    sources("theirs")
    monkeypatch.setattr(shards, "_scan", None)
    source = sources("theirs/{0..2}.tar")["train"]
    assert [label for _, label in names_and_labels(source)] == list("01010")
    assert np.array_equal([Image.open(io.BytesIO(source.stored(i))) for i in range(5)], images)
    with pytest.raises(SettingsError, match=r"3.tar does not exist"):
        sources("theirs/{0..3}.tar")


def test_an_interrupted_pack_is_not_trained_on_and_goes_on(pictures, monkeypatch):
    pack_into("whole", pictures)
    written, write = [], pack._write_shard

    def signalling(*arguments):
        written.append(arguments[-1][0])
        if len(written) == 2:
            signal.raise_signal(signal.SIGTERM)
        return write(*arguments)

    monkeypatch.setattr(pack, "_write_shard", signalling)
    assert pack_into("parts", pictures, "data.workers=0") == 75
    with pytest.raises(SettingsError, match="has not finished"):
        sources("parts")
    assert pack_into("parts", pictures, "data.workers=0") == 0
    assert len(written) == len(set(written)) == 5 and contents("parts") == contents("whole")
    assert pack_into("parts", pictures, "short_side=8") == 2


def test_packing_scales_down_and_leaves_out_what_is_unreadable(messy):
    assert pack_into("shards", messy / "images", "short_side=60") == 0
    source = sources("shards")["train"]
    sizes = {Image.open(io.BytesIO(source.stored(index))).size for index in range(len(source))}
    assert len(source) == 45 and sizes == {(80, 60), (1, 1), (4000, 20)}
    assert len(Path("shards/skipped.tsv").read_text().splitlines()) == 1 + 4


def test_damaged_shards_are_named(train, pictures):
    pack_into("shards", pictures / "train")
    train("run", "data.root=shards", "train.stop_at_step=1")
    os.truncate("shards/shard-000001.tar", 3000)
    with pytest.raises(DamagedFile, match=r"shard-000001.tar.*`simclr pack` mends"):
        train("run", "data.root=shards")
    tarfile.open("zipped.tar", "w:gz").close()
    with pytest.raises(SettingsError, match="uncompressed"):
        sources("zipped.tar")


def test_inspect_reports_what_is_there(messy, capsys):
    assert main(["inspect", f"data.root={messy / 'images'}"]) == 0
    said = capsys.readouterr().out
    assert "found      49 train (" in said
    assert "45 of 49" in said and "smallest 1x1, median 160x120, largest 4000x20" in said
    assert "broken/empty.jpg: empty file" in said
    assert sorted(glob.glob("*", root_dir="inspection")) == [
        "manifest.csv",
        "pairs.png",
        "skipped.tsv",
    ]


def test_inspect_gives_true_statistics_and_trainings_own_pairs(pictures, capsys):
    assert main(["inspect", *SETTINGS, f"data.root={pictures}", "out=seen"]) == 0
    said = capsys.readouterr().out
    images = [np.asarray(Image.open(path)) / 255 for path in (pictures / "train").rglob("*.png")]
    mean, square = (np.mean([(image**p).mean((0, 1)) for image in images], 0) for p in (1, 2))
    for values in (mean, np.sqrt(square - mean**2)):
        assert " ".join(f"{value:.4f}" for value in values) in said
    assert "green 25, red 25" in said

    config = tiny_config(pictures)
    pair = augment(*first_batch(config, range(1))[:2], config.augment).permute(0, 2, 3, 1)
    expected = (
        torch.cat(list(pair), dim=1) * torch.tensor(IMAGENET_STD) + torch.tensor(IMAGENET_MEAN)
    ) * 255
    shown = np.asarray(Image.open("seen/pairs.png"))[4:100:6, 4:196:6]
    np.testing.assert_allclose(shown, expected, atol=0.51)
