"""Every command in the manual runs on small stand-ins, or is checked by the program that takes it.

Commands for a GPU, a TPU, a cluster or a bucket cannot run here, so their settings are composed.
"""

import argparse
import json
import re
import runpy
import shutil
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tifffile
from manual import (
    PAGES,
    arguments_of_simclr,
    code_spans,
    make_small_dinov2,
    name_of,
    shell_lines,
    tokens,
    words,
    write_files_of,
)
from processes import require
from tiny import REPOSITORY, command, last_checkpoint, overrides, readout_of, series, sources
from torch.distributed.run import get_args_parser

import simclr
from simclr.cli import SUMMARIES, main
from simclr.commands.sweep import split_sweep
from simclr.config.compose import compose_request
from simclr.config.user_files import user_config

NEEDS_MORE_THAN_A_CPU = re.compile(r"device=(cuda|xla)|://|=/|hydra/launcher=submitit")
# Other people's programs that set up a machine. The shell checks their syntax.
SETTING_UP = {"source", "cd", "curl", "ln", "micromamba", "apt-get", "tail", "head", "all()"}
INLINE = re.compile(r"(simclr|make|python|pip|sbatch|tensorboard) ")
RESULTS = {
    "train": ("metrics.jsonl", lambda path: has_learnt(path.parent)),
    "eval": ("eval-*.json", lambda path: 0 <= json.loads(path.read_text())["top1"] <= 1),
    "compare": ("*.json", lambda path: len(json.loads(path.read_text())["rows"]) >= 3),
    "embed": ("[!.]*.[np][pa][zr]*", lambda path: b"embedding" in path.read_bytes()),
    "classify": ("label_next.csv", lambda path: path.read_text().startswith('"path"')),
    "predict": ("*.csv", lambda path: path.read_text().count("\n") > 1),
    "neighbours": ("neighbours.csv", lambda path: path.read_text().count("\n") > 1),
    "export": ("model.*", lambda path: loads_as_a_model(path)),
    "report": ("*.html", lambda path: "data:image/jpeg" in path.read_text()),
    "inspect": ("pairs.png", lambda path: np.asarray(simclr.read_image(path)).std() > 0),
    "pack": ("*.tar", lambda path: len(sources(path)["train"]) > 0),
}
PARTS_OF_THE_PICTURES = {
    "train": "train",
    "test": "val",
    "labelled": "train",
    "unlabelled": "train/red",
    "new": "val/red",
}


@pytest.fixture(scope="module")
def stand_ins(pictures, tmp_path_factory):
    """A folder with all that the manual's commands name."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("stand-ins"))
        make_small_dinov2()
        for name in ("pictures", "photos", "eurosat", "cifar10"):
            shutil.copytree(pictures, name)
        for name, part in PARTS_OF_THE_PICTURES.items():
            shutil.copytree(pictures / part, name)
        rows = [f"{path},{path.parent.name}\n" for path in Path("labelled").glob("*/*")]
        Path("train.csv").write_text("".join(["path,species\n", *rows]))
        Path("mine.py").write_text("import numpy\nload = lambda: numpy.load('tiles.npy')\n")
        tiles = np.random.default_rng(0).integers(0, 3000, (8, 28, 28, 13), np.uint16)
        np.save("tiles.npy", tiles)
        for folder, images in {"tiles": tiles, "scans": tiles[..., 0]}.items():
            Path(folder).mkdir()
            for number, image in enumerate(images):
                tifffile.imwrite(f"{folder}/{number}.tif", image)
        for seed, name in enumerate(("one", "two")):
            simclr.train(*overrides(pictures, f"runs/{name}", f"seed={seed}"))
        # From untrained weights, some step scores above the start, and so leaves best.pt.
        simclr.train(*overrides(pictures, "untrained", "train.stop_at_step=0"))
        simclr.train(*overrides(pictures, "runs/mine", "model.init=untrained", "eval.every=1"))
        assert main(["inspect", f"data.root={pictures}", "data.workers=0"]) == 0
        assert main(["classify", "weights=runs/one", "data.workers=0"]) == 0
        tifffile.imwrite("scene.tif", (tiles[..., :3] >> 4).astype(np.uint8).reshape(112, 56, 3))
        simclr.evaluate(
            "weights=runs/one", "protocol=finetune", "train.steps=2", "run_dir=runs/tuned"
        )
        return Path.cwd()


def commands():
    for page in PAGES:
        # test_tutorial.py runs the tutorial's blocks, in their order.
        lines = [] if page.name == "tutorial.md" else shell_lines(page)
        lines += [span for span in code_spans(page) if INLINE.match(span)]
        for line in dict.fromkeys(lines):
            yield pytest.param(page, line, id=f"{name_of(page)}: {' '.join(line.split())[:70]}")


@pytest.mark.parametrize(("page", "line"), list(commands()))
def test_a_command(page, line, stand_ins, monkeypatch):
    shutil.copytree(stand_ins, ".", dirs_exist_ok=True)
    write_files_of(page)
    monkeypatch.setenv("DATA", "pictures")
    check(line.removeprefix("!"), is_whole=line not in code_spans(page))


def test_the_hydra_pages_files_take_effect(pictures, monkeypatch):
    page = REPOSITORY / "docs/hydra.md"
    write_files_of(page)
    monkeypatch.setenv("DATA", str(pictures))
    Path("pictures").symlink_to(pictures)
    before_sweeps = page.read_text().partition("## Sweeps")[0]
    lines = re.findall(r"^simclr (train [^#\n]*)", before_sweeps, re.MULTILINE)
    assert len(lines) == 4
    quick = ["device=cpu", "data.workers=0", "train.stop_at_step=0", "eval.every=0"]
    for number, line in enumerate(lines):
        run = f"runs/{number or 'mine'}"
        assert main([*words(line), *quick, f"run_dir={run}"]) == 0
        assert last_checkpoint(run)["settings"]["augment.upright"] is False


def test_every_block_says_its_language():
    """A block of commands without one would go unchecked."""
    languages = {each.info for page in PAGES for each in tokens(page) if each.type == "fence"}
    assert languages <= {"sh", "python", "yaml", "csv", "text"}


def check(line, is_whole=True):
    assert command(["bash", "-n", "-c", line], ".").returncode == 0
    typed = words(re.sub(r"( \d?[<>]+\S+)+ &$", "", line))
    if "&&" in typed:
        for part in line.split(" && "):
            check(part)
        return
    program = Path(typed[0]).name
    arguments = arguments_of_simclr(typed)
    if program == "all":  # docs/tpu.md defines this, to run a line on each host.
        check(typed[1])
    elif arguments is not None:
        check_launcher(program, typed)
        is_plain = program in ("simclr", "python") and not NEEDS_MORE_THAN_A_CPU.search(line)
        check_simclr(arguments, runs=is_plain and is_whole)
    elif program == "make":
        assert command(["make", "--dry-run", *typed[1:]], REPOSITORY).returncode == 0
    elif program == "pip":
        check_extras(typed)
    elif program == "python":
        check_python(typed[1:])
    elif program == "tensorboard":
        assert typed[1] in command([sys.executable, "-m", "tensorboard.main", "-h"], ".").stdout
    else:
        assert program in SETTING_UP, f"Say here how to check {program}."


def check_simclr(arguments, runs):
    name, *typed = arguments
    assert name in SUMMARIES
    if runs:
        short = made_short(name, typed)
        before = files_and_times()
        assert main([name, *typed, *short]) == 0
        check_results(name, [path for path, _ in files_and_times() - before])
    elif "-m" in typed:
        sweep = split_sweep([each for each in typed if each != "-m"], name)
        user_config(name, sweep.places, sweep.choices)
        compose_request(sweep.fixed, name)
    else:
        assert main([name, *typed, "--cfg", "job"]) == 0


def files_and_times():
    return {(path, path.stat().st_mtime_ns) for path in Path().rglob("*") if path.is_file()}


def check_results(name, written):
    """The command has written its result, which opens and is not empty."""
    if name == "check":
        assert not written
        return
    pattern, is_good = RESULTS[name]
    results = [path for path in written if path.match(pattern)]
    assert results and all(map(is_good, results))


def has_learnt(run):
    """A run without steps has no loss, and ends with a readout."""
    losses = list(series(run).values())
    return np.isfinite(losses[-1]) if losses else readout_of(run)["weight"].isfinite().all()


def loads_as_a_model(path):
    if path.suffix == ".onnx":
        return onnxruntime.InferenceSession(path).get_inputs()[0].name == "pixels"
    return simclr.load(path.parent).model


def made_short(name, typed):
    """Keys that let a command end within seconds, and leave its own as they are."""
    keys = dict(each.split("=", 1) for each in typed if "=" in each)
    if "run_dir" in keys:
        shutil.rmtree(keys["run_dir"], ignore_errors=True)
    if name == "classify":
        shutil.rmtree("classified")
    if keys.get("data.root") == "shards":
        assert main(["pack", "data.root=pictures", "out=shards"]) == 0
    if name == "eval" and keys.get("protocol") == "finetune":
        return ["train.steps=2"]
    if name != "train":
        return []
    short = [f"train.stop_at_step={21 if 'resume=runs/mine' in typed else 1}", "eval.max_images=8"]
    if "train.minutes" in keys:
        short.append("train.minutes=0.01")
    if "hydra/sweeper" in keys:
        short += ["hydra.sweeper.n_trials=2", "hydra.sweeper.n_jobs=1"]
    return short


def check_launcher(program, typed):
    if program == "torchrun":
        assert get_args_parser().parse_args(typed[1:]).training_script == "train.py"
    if program == "sbatch":
        require("sbatch")
        options = typed[1 : typed.index("slurm/train.sbatch")]
        # With --version last, it reads the options and needs no cluster.
        Path("slurm.conf").write_text("ClusterName=none\nSlurmctldHost=localhost\n")
        result = command(["sbatch", *options, "--version"], ".", SLURM_CONF="slurm.conf")
        assert result.returncode == 0, result.stderr


def check_extras(typed):
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    assert typed[1] == "install"
    wanted = re.fullmatch(r"\.(?:\[(.*)\])?", typed[-1])[1]
    assert set(wanted.split(",") if wanted else []) <= set(project["optional-dependencies"])


class Parsed(Exception):
    """A script has accepted its arguments."""


def check_python(typed):
    if typed[:2] == ["-m", "venv"]:
        return
    if typed[:2] == ["-m", "pytest"]:
        assert (REPOSITORY / typed[2]).exists()
        return
    is_module = typed[0] == "-m"
    name, *arguments = typed[1:] if is_module else typed
    script = REPOSITORY / (f"{name.replace('.', '/')}.py" if is_module else name)
    source = script.read_text()
    if "argparse" not in source and "data_options" not in source:
        assert not arguments or "sys.argv" in source
        return
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser):
        parse(parser, arguments)
        raise Parsed

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Parsed):
        patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
        runpy.run_path(script, run_name="__main__")
