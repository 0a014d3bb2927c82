"""The tutorial's commands, word for word, on fewer tiles and with a tiny DINOv2."""

import csv
import re
import sys
from pathlib import Path

import tifffile
from manual import blocks, make_small_dinov2, shell_lines, words
from tiny import REPOSITORY

from examples import tutorial
from simclr.cli import main

PAGE = REPOSITORY / "docs/tutorial.md"
# These lines say how the run went, which is another matter with another model.
OUTCOMES = ("The lowest recall", '"')


def without_numbers(line):
    return " ".join(re.sub(r"(better|worse|no clear difference), p.*|\S*\d\S*", "", line).split())


def test_the_tutorial_runs_and_prints_what_it_shows(monkeypatch, capsys):
    monkeypatch.setattr(tutorial, "UNLABELLED", 30)
    monkeypatch.setattr(tutorial, "TESTED", 5)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    activate, *commands = map(words, shell_lines(PAGE))
    assert activate == ["source", ".venv/bin/activate"]
    for program, *arguments in commands:
        if program == "cd":
            monkeypatch.chdir(arguments[0])
            make_small_dinov2()
        elif program == "python":
            assert arguments[0].endswith("examples/tutorial.py")
            monkeypatch.setattr(sys, "argv", arguments)
            tutorial.main()
        elif program == "head":
            assert Path(arguments[-1]).read_text().splitlines()[0] in PAGE.read_text()
        else:
            assert program == "simclr" and main(arguments) == 0

    shown = "".join(blocks(PAGE, "text")).splitlines()
    expected = {without_numbers(line) for line in shown if not line.startswith(("...", *OUTCOMES))}
    printed = "\n".join(map(without_numbers, capsys.readouterr().out.splitlines()))
    assert [line for line in expected if line not in printed] == []
    with open("classified/predictions.csv") as file:
        right = [row["path"].startswith(row["label"]) for row in csv.DictReader(file)]
    assert len(right) == 190 and sum(right) > 57  # That is three times what guessing gets.
    assert tifffile.imread("predictions.maps/scene.tif.tif").shape == (20, 20)
