"""Input that is far too deep, too long or too wide."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tiny import sources

from simclr.data.images.picture import PillowPicture
from simclr.data.preprocessing import Preprocessing
from simclr.errors import SettingsError
from simclr.evaluation import knn


def test_folders_may_be_nested_a_hundred_deep():
    deep = Path("root", *["a"] * 100)
    deep.mkdir(parents=True)
    (deep / "0.png").touch()
    assert len(sources("root")["train"]) == 1
    (deep / "a").mkdir()
    with pytest.raises(SettingsError, match="in root are nested more than 100 deep, at a/a/"):
        sources("root")


@pytest.mark.parametrize(
    ("length", "expected"),
    [(1_000_001, "Line 2 of list.txt has 1,000,005 bytes"), (99_000, "xx...")],
)
def test_a_long_line_gets_a_short_refusal(length, expected):
    Path("list.txt").write_text(f"title\n{'x' * length}.png\n")
    with pytest.raises(SettingsError, match=expected) as refusal:
        sources("list.txt")
    assert len(str(refusal.value)) < 500


@pytest.mark.parametrize("size", [(1400, 10), (7, 933), (12_000, 100)])
def test_cropping_a_long_image_first_gives_the_same_view(size, monkeypatch):
    # At full contrast, the order of Pillow's two passes shows, since it clips between them.
    noise = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    picture = PillowPicture(Image.fromarray(noise))
    preprocessing = Preprocessing(32, 0.875, [0] * 3, [1] * 3)
    cropped_first = preprocessing.view(picture)
    monkeypatch.setattr("simclr.data.preprocessing.MAX_RESIZED_ASPECT", 1000)
    assert cropped_first.equal(preprocessing.view(picture))


def test_scoring_in_chunks_changes_no_answer(monkeypatch):
    scores = torch.randn(23, 7, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(23) % 7
    monkeypatch.setattr(knn, "SCORES_AT_ONCE", 30)
    assert knn.ranked_in_chunks(scores.__getitem__, labels, 7).equal(knn.ranked(scores, labels))
