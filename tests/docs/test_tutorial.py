"""The tutorial's commands, word for word, on a few made-up tiles and a tiny DINOv2."""

import csv
import re
import sys
from pathlib import Path

import numpy as np
from manual import blocks, make_small_dinov2, shell_lines, words
from PIL import Image
from processes import module
from tiny import REPOSITORY

from examples import eurosat
from simclr.cli import main

PAGE = REPOSITORY / "docs/tutorial.md"
TILES_OF_A_CLASS = {"labelled": 24, "test": 100, "new": 2, "unlabelled": 240}
# These lines say how the run went, which is another matter on other tiles.
OUTCOMES = ("Better than", "Next, ", "The lowest recall", "warning: The run scores", '"')


def make_download():
    """torchvision downloads nothing if this folder exists."""
    generator = np.random.default_rng(0)
    for channel, name in enumerate(("Forest", "River")):
        folder = Path("tutorial/eurosat/2750", name)
        folder.mkdir(parents=True)
        for number in range(sum(TILES_OF_A_CLASS.values())):
            pixels = generator.integers(0, 128, (64, 64, 3), np.uint8)
            pixels[..., channel] += 127
            Image.fromarray(pixels).save(folder / f"{name}_{number}.jpg")


def without_numbers(line):
    return " ".join(re.sub(r"(better|worse|no clear difference), p.*|\S*\d\S*", "", line).split())


def test_the_tutorial_runs_and_prints_what_it_shows(monkeypatch, capsys):
    module("onnxscript")
    make_download()
    monkeypatch.setattr(eurosat, "TILES_OF_A_CLASS", TILES_OF_A_CLASS)
    activate, script, enter, *commands = map(words, shell_lines(PAGE))
    assert activate == ["source", ".venv/bin/activate"]
    assert script[:2] == ["python", "examples/eurosat.py"] and enter[0] == "cd"
    monkeypatch.setattr(sys, "argv", script[1:])
    eurosat.main()
    monkeypatch.chdir(enter[1])
    tiles = [path.name for name in TILES_OF_A_CLASS for path in Path(name).rglob("*.jpg")]
    assert len(set(tiles)) == len(tiles) == 2 * sum(TILES_OF_A_CLASS.values())

    make_small_dinov2()
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    for program, *arguments in commands:
        if program == "head":
            assert Path(arguments[-1]).read_text().startswith('"path","label","confidence"')
        else:
            assert program == "simclr" and main(arguments) == 0
    (example,) = blocks(PAGE, "python")
    exec(example, {})

    said = capsys.readouterr().out.splitlines()
    shown = "".join(blocks(PAGE, "text")).splitlines()
    expected = {without_numbers(line) for line in shown if not line.startswith(("...", *OUTCOMES))}
    printed = "\n".join(map(without_numbers, said))
    assert [line for line in expected if line not in printed] == []
    assert re.fullmatch(r"Forest_\d+\.jpg is most like Forest_\d+\.jpg", said[-1])
    with open("predictions.csv") as file:
        labels = [row["label"] for row in csv.DictReader(file)]
    assert labels == ["Forest", "Forest", "River", "River"]
    assert Path("runs/tiles/report.html").exists() and Path("inspection/pairs.png").exists()
