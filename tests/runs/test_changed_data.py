"""Stored work is reused only for the images that it was made from."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tiny import REPOSITORY, assert_bit_identical, series, sources

from simclr.cli import main
from simclr.data import changes
from simclr.errors import SettingsError

FINE_TUNING = "protocol=finetune device=cpu train.steps=2 train.batch_size=8 data.workers=0".split()  # noqa: SIM905


def save_noise(path, seed, changed=slice(None), count=24):
    """The same labels for any seed. Only the `changed` images depend on it."""
    pixels = np.random.default_rng(0).integers(0, 256, (count, 16, 16, 3), np.uint8)
    pixels[changed] = np.random.default_rng(seed).integers(0, 256, pixels[changed].shape, np.uint8)
    np.savez(path, images=pixels, labels=np.arange(count) % 2)


def repaint(path):
    Image.open(path).rotate(180).save(path)


def write_list(rows):
    Path("own/list.csv").write_text("".join(f"{a},{b}\n" for a, b in [("path", "label"), *rows]))


@pytest.fixture
def own(pictures):
    return shutil.copytree(pictures, Path("own"))


@pytest.mark.parametrize("stop", ["train.stop_at_step=1", "train.steps=1"])
def test_one_overwritten_file_is_named_whether_or_not_the_run_has_finished(train, own, stop):
    train("run", "data.root=own", stop)
    repaint(own / "train/red/07.png")
    with pytest.raises(SettingsError, match=r"1 of the 50 .* train/red/07.png.*resume=never"):
        train("run", "data.root=own", stop)
    assert train("run", "data.root=own", stop, "resume=never").name == "run-2"


def test_every_image_of_an_array_in_memory_counts(train):
    save_noise("a.npz", 1, changed=slice(1, 2), count=1100)
    train("run", "data.root=a.npz", "train.steps=1")
    save_noise("a.npz", 2, changed=slice(1, 2), count=1100)
    with pytest.raises(SettingsError, match="such as images/1"):
        train("run", "data.root=a.npz", "train.steps=1")


@pytest.mark.parametrize(("prefixes", "said"), [("xx", "12 of the 12"), ("xy", "gone or changed")])
def test_other_shards_of_the_same_size_are_refused(train, prefixes, said):
    for seed, name in enumerate("ab"):
        Path(name).mkdir()
        for number in range(12):
            Image.new("RGB", (8, 8), (seed, number, 0)).save(f"{name}/{prefixes[seed]}{number}.bmp")
        assert main(["pack", f"data.root={name}", f"out={name}-shards", "data.workers=0"]) == 0
    train("run", "data.root=a-shards", "train.stop_at_step=1")
    with pytest.raises(SettingsError, match=said):
        train("run", "data.root=b-shards")


def test_a_file_that_breaks_or_is_mended_does_not_stop_the_run(train, own, pictures):
    (own / "train/red/00.png").write_bytes(b"broken")
    train("run", "data.root=own", "train.stop_at_step=8")
    shutil.copy(pictures / "train/red/00.png", own / "train/red/00.png")
    (own / "train/red/01.png").write_bytes(b"broken")
    assert "01.png" in (train("run", "data.root=own") / "skipped.tsv").read_text()


def test_a_finished_run_needs_its_images_no_more(train, own, capsys):
    train("run", "data.root=own", "train.steps=1")
    shutil.rmtree(own)
    train("run", "data.root=own", "train.steps=1")
    said = capsys.readouterr()
    assert "already finished" in said.out and "Cannot check that the images" in said.err


def test_corrected_labels_are_noted_and_used_and_change_no_weight(train, own, capsys):
    right = [(path.relative_to(own), path.parent.name) for path in sorted(own.glob("train/*/*"))]
    typed = ["data.root=own/list.csv", "eval.every=20"]
    write_list(right)
    expected = train("expected", *typed)
    write_list([(path, "red" if n % 2 else "green") for n, (path, _) in enumerate(right)])
    train("run", *typed, "train.stop_at_step=4")
    write_list(right)
    run = train("run", *typed)
    assert "24 labels have changed" in capsys.readouterr().out
    assert series(run) == series(expected)
    assert series(run, "knn_top1")[20] == series(expected, "knn_top1")[20]


def test_rows_that_leave_a_list_are_skipped_as_deleted_files_are(train, own):
    rows = [(path.relative_to(own), path.parent.name) for path in sorted(own.glob("train/*/*"))]
    write_list(rows)
    train("run", "data.root=own/list.csv", "train.stop_at_step=4")
    shutil.copytree("run", "expected")
    (own / rows[3][0]).rename("aside.png")
    train("expected", "data.root=own/list.csv")
    Path("aside.png").rename(own / rows[3][0])
    write_list(rows[:3] + rows[4:])
    assert_bit_identical(train("run", "data.root=own/list.csv"), "expected")
    assert "03.png\tit was removed" in Path("run/skipped.tsv").read_text()


def test_a_fingerprint_covers_512_evenly_spaced_images():
    np.save("many.npy", np.zeros((5111, 2, 2), np.uint8))
    indices = changes.fingerprint(sources("many.npy")["train"])[:, 0]
    assert indices.tolist() == list(range(0, 5111, 10))


def test_other_pixels_get_their_own_classifier(unbroken, capsys):
    def fine_tune(seed, *more):
        save_noise("a.npz", seed)
        typed = [f"weights={unbroken}", "data.root=a.npz", "out=a.json", *FINE_TUNING, *more]
        return main(["eval", *typed]), "".join(capsys.readouterr())

    assert "steps 0 to 2" in fine_tune(1)[1]
    assert "steps 0 to 2" in fine_tune(2)[1]
    assert "steps 2 to 2" in fine_tune(1)[1] and "steps 2 to 2" in fine_tune(2)[1]
    fine_tune(1, "run_dir=named")
    code, said = fine_tune(2, "run_dir=named")
    assert code == 2 and "differs in the content of the images" in said


def test_pack_refuses_a_folder_with_shards_of_another_source(capsys):
    typed = ["pack", "data.root=a.npz", "out=shards", "data.workers=0"]
    save_noise("a.npz", 1)
    assert main(typed) == main(typed) == 0
    save_noise("b.npz", 2)
    assert main([*typed, "data.root=b.npz"]) == 2
    assert "same names, but other content" in capsys.readouterr().err


def test_pack_leaves_shards_alone_that_record_no_content(capsys):
    shutil.copytree(REPOSITORY / "tests/fixtures/format-1", "old")
    before = Path("old/shards/shard-000000.tar").read_bytes()
    repaint("old/pictures/b/1.png")
    assert main(["pack", "data.root=old/pictures", "out=old/shards"]) == 2
    assert "Choose a new folder" in capsys.readouterr().err
    assert Path("old/shards/shard-000000.tar").read_bytes() == before
