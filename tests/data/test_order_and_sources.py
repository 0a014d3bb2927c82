import functools
import hashlib
import io
import random
import tarfile
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tiny import described, series, sources

from simclr.data.order import Order
from simclr.data.sources import builtin
from simclr.errors import RunError, SettingsError
from simclr.evaluation.splits import labelled_images
from simclr.files import SAMPLE


def folder_of(*names):
    for name in names:
        Path("root", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(Path("root", name), "PNG")
    return "root"


@pytest.mark.parametrize("images", [2, 5, 16, 17, 1000, 4097])
def test_each_epoch_is_a_permutation(images):
    order = Order(0, images, images)
    epochs = [order.indices(step, range(images)).tolist() for step in range(12)]
    assert all(sorted(epoch) == list(range(images)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) >= (12 if images > 5 else 2)


def test_any_image_is_as_likely_at_any_place():
    order = Order(0, 10, 10)
    epochs = np.array([order.indices(step, range(10)) for step in range(1000)])
    shares = (epochs[:, :, None] == np.arange(10)).mean(0)
    np.testing.assert_allclose(shares, 0.1, atol=0.04)  # 4 sigma


@pytest.mark.parametrize("seed", range(25))
def test_any_number_of_ranks_splits_an_epoch_without_overlap(seed):
    chance = random.Random(seed)
    ranks, local, epoch = chance.randint(1, 16), chance.randint(1, 9), chance.randrange(1000)
    order = Order(chance.getrandbits(63), chance.randint(ranks * local, 900), ranks * local)
    seen = []
    for step in range(epoch * order.steps_per_epoch, (epoch + 1) * order.steps_per_epoch):
        shares = [order.indices(step, range(r * local, (r + 1) * local)) for r in range(ranks)]
        assert np.concatenate(shares).tolist() == order.indices(step, range(ranks * local)).tolist()
        seen += np.concatenate(shares).tolist()
    assert len(set(seen)) == len(seen) > order.images - order.batch_size
    assert set(seen) <= set(range(order.images))


def test_batches_are_full_and_an_epoch_repeats_no_image():
    order = Order(0, 50, 12)
    seen = np.concatenate([order.indices(step, range(12)) for step in range(4, 8)])
    assert order.steps_per_epoch == 4 and len(set(seen)) == 48


@pytest.mark.parametrize(
    ("names", "classes"),
    [
        (["cat/1.png", "dog/2.JPG"], ["cat", "dog"]),
        (["bus/1.png", "train/2.png"], ["bus", "train"]),
        (["train/cat/1.png", "train/dog/2.png"], ["cat", "dog"]),
        (["1.png", "2.png"], []),
        (["2023/05/1.png", "2024/06/2.png"], []),
        (["1.png", "more/2.png"], []),
    ],
)
def test_classes_come_only_from_class_folders(names, classes):
    (train,) = sources(folder_of(*names, ".hidden/3.png", "notes.txt")).values()
    assert [train.name(index) for index in range(len(train))] == names
    assert train.classes == classes


def test_classes_are_matched_by_name_across_splits():
    names = [f"train/{name}/1.png" for name in "abc"] + ["test/b/1.png", "test/c/1.png"]
    found = sources(folder_of(*names))
    _, queries = labelled_images(found)
    assert queries.labels.tolist() == [1, 2]


def test_what_lies_beside_the_splits_is_mentioned():
    root = folder_of("train/1.png", "val/1.png", "test/1.png", "unlabeled/1.png")
    assert "2 train (no labels) in root; passed over 1 test images" in described(root)


def test_val_root_gives_the_validation_split(pictures):
    found = sources(pictures / "train", str(pictures / "val"))
    assert [len(found["train"]), len(found["val"])] == [50, 12]


def test_the_bundled_sample():
    found = sources(None)
    assert np.bincount(found["train"].labels).tolist() == [600] * 10
    assert np.bincount(found["val"].labels).tolist() == [100] * 10
    assert SAMPLE.stat().st_size < 4e6


@pytest.mark.parametrize("name", ["a.npz", "channels-first.npz", "mapped.npy"])
def test_an_array_trains_as_its_files_do(train, name):
    pixels = np.random.default_rng(0).integers(0, 256, (12, 20, 24, 3), dtype=np.uint8)
    np.savez("a.npz", pixels)
    np.savez("channels-first.npz", pixels.transpose(0, 3, 1, 2))
    np.save("mapped.npy", pixels)
    assert not sources("mapped.npy")["train"].source.is_in_memory
    Path("flat").mkdir()
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(f"flat/{number:02}.png")
    runs = [
        train(f"{root}-run", f"data.root={root}", "train.steps=2", "eval.every=1")
        for root in (name, "flat")
    ]
    assert series(runs[0]) == series(runs[1])
    assert series(runs[0], "knn_top1") == {}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": np.zeros((4, 8, 8), complex)}, "are complex128"),
        ({"images": np.zeros((4, 8, 8, 5, 2), np.uint8)}, r"shape \(4, 8, 8, 5, 2\)"),
        ({"images": np.zeros((4, 8, 8), np.uint8), "labels": np.zeros(3)}, "there are 4 images"),
        ({"images": np.array([{}])}, "plain numbers"),
        ({"a": np.zeros(1), "b": np.zeros(1)}, "Name the images"),
    ],
)
def test_a_wrong_array_is_explained(arrays, message):
    np.savez("a.npz", **arrays)
    with pytest.raises(SettingsError, match=message):
        sources("a.npz")


def test_a_missing_or_empty_folder_is_explained(tmp_path):
    with pytest.raises(SettingsError, match="nowhere does not exist"):
        sources("nowhere")
    with pytest.raises(SettingsError, match="no images in"):
        sources(tmp_path)


def test_links_bring_in_each_folder_once_and_nothing_above():
    folder_of("a/real/1.png", "b/2.png")
    for name, target in {"alias": "real", "up": "..", "itself": "itself"}.items():
        Path("root/a", name).symlink_to(target)
    source = sources("root/a")["train"]
    assert [source.name(index) for index in range(len(source))] == ["real/1.png"]


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_cifar10_is_fetched_or_says_what_to_do(train, monkeypatch, tmp_path, site):
    """From a local server, with an archive in the published layout."""
    records = np.random.default_rng(0).integers(0, 3, (6, 4, 3073), dtype=np.uint8)
    names = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    with tarfile.open("published.tar.gz", "w:gz") as archive:
        for name, content in zip(names, records, strict=True):
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}.bin")
            member.size = content.nbytes
            archive.addfile(member, io.BytesIO(content.tobytes()))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(builtin, "CIFAR10_URL", f"{site}/absent")
    typed = ["run", "data.builtin=cifar10", "data.root=null", "train.steps=1"]
    with pytest.raises(RunError, match=r"Cannot download CIFAR-10.*save it as.*set data.root"):
        train(*typed)
    monkeypatch.setattr(builtin, "CIFAR10_URL", f"{site}/published.tar.gz")
    checksum = hashlib.md5(Path("published.tar.gz").read_bytes()).hexdigest()
    monkeypatch.setattr(builtin, "CIFAR10_MD5", checksum)
    assert "20 train (3 classes) in CIFAR-10" in (train(*typed) / "train.log").read_text()
    val = sources(builtin.builtin_path("cifar10"))["val"]
    assert val.stored(2)[0, 1].tolist() == records[5, 2, 2::1024].tolist()
