"""Machines as people have them: old drivers and cards, no compiler, containers and Slurm."""

import os
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from cluster import output, sbatch, wait_for_end
from gpus import needs_the_stand_in, python, run
from manual import arguments_of_simclr, make_small_dinov2, shell_lines, words
from tiny import REPOSITORY, TRAIN

BRIEF = ["train.steps=2", "eval.every=0", "log.report=false", "run_dir=run"]
has_volta_kernels = "sm_70" in (torch._C._cuda_getArchFlags() if torch.version.cuda else "")


@needs_the_stand_in
@pytest.mark.parametrize(
    ("machine", "cause"),
    [
        (["h100", "--driver", "12020"], "driver supports CUDA 12.2, which is too old"),
        pytest.param(
            ["v100"],
            "no kernels for the Tesla V100-SXM2-16GB",
            marks=pytest.mark.skipif(has_volta_kernels, reason="this wheel runs on a V100"),
        ),
    ],
    ids=["driver", "card"],
)
def test_a_gpu_that_this_wheel_cannot_use_names_the_one_that_can(machine, cause):
    result = run([*python(1, *machine), TRAIN[1], *BRIEF])
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2 and cause in line and "/whl/cu126" in line


PROGRAM = """
import os, sys, torch, simclr

def settings():
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    return matmul.fp32_precision, cudnn.conv.fp32_precision, torch.cuda.get_rng_state().tolist()

os.environ["CC"] = "/no/such/compiler"
torch.set_float32_matmul_precision("medium")
before = settings()
simclr.train("device=cuda", "launch.nproc=1", *sys.argv[1:])
long = ["train.steps=1000000", "train.stop_at_step=1", "run_dir=long"]
simclr.train("device=cuda", "launch.nproc=1", *sys.argv[1:], *long)
assert settings() == before
assert torch.get_float32_matmul_precision() == "medium" and torch.backends.cudnn.allow_tf32

torch.set_float32_matmul_precision("highest")
torch.backends.cuda.matmul.fp32_precision = "tf32"  # the new way, which the old getters refuse
before = settings()
try:
    simclr.train("device=cuda", "launch.nproc=1", *sys.argv[1:], "run_dir=b", "train.compile=true")
except Exception as error:
    print(error)
assert settings() == before
"""


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    result = run([*python(), "-c", PROGRAM, *BRIEF], tmp_path_factory.mktemp("program"))
    assert result.returncode == 0, result.stderr
    return result


def test_a_program_gets_its_tf32_settings_back_and_needs_no_compiler(program):
    assert program.stdout.count("the run is too short to repay that") == 1
    assert program.stderr.count("Going on uncompiled") == 1 and "Finished." in program.stdout
    assert re.search(r"torch.compile failed: .* Set train.compile=false", program.stdout)


@pytest.fixture
def submit(slurm, tmp_path):
    """`simclr check` through slurm/train.sbatch, on two nodes with two GPUs each."""

    def check(options, *exports):
        wrapper = [*exports, f'exec {shlex.join(map(str, python(2, "t4")))} "$@"']
        Path("python").write_text("\n".join(["#!/bin/sh", *wrapper, ""]))
        Path("python").chmod(0o755)
        script, path = REPOSITORY / "slurm/train.sbatch", f"{tmp_path}:{os.environ['PATH']}"
        assert wait_for_end(sbatch(options, script, "check", PATH=path))[0] == "FAILED"
        assert "differs from the CPU's" in output(), output()  # as zeros must
        return re.findall(r"^rank \d .* device (cuda:\d)", output(), re.MULTILINE)

    return check


@needs_the_stand_in
def test_in_nvidias_container_one_task_uses_all_gpus_of_its_node(submit):
    enroot = "export PYTORCH_VERSION=2.9 RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=0"
    assert submit("--nodes=1 --ntasks=1 --gpus-per-node=2", enroot) == ["cuda:0", "cuda:1"]
    assert "idle" not in output() and "--cpus-per-task" in output()


@needs_the_stand_in
def test_gpus_per_task_leaves_the_tasks_each_others_gpus(submit):
    assert submit("--nodes=1 --ntasks=2 --gpus-per-task=1") == ["cuda:0", "cuda:1"]


@needs_the_stand_in
def test_a_bound_task_takes_its_gpu_and_an_idle_one_is_mentioned(submit):
    assert submit("--ntasks=1 --gpus-per-node=2", "export CUDA_VISIBLE_DEVICES=1") == ["cuda:0"]
    assert "uses 1 of the 2 GPUs" in output()


@needs_the_stand_in
def test_the_readmes_cluster_command_keeps_four_gpus_busy_without_compiling():
    (line,) = [each for each in shell_lines(REPOSITORY / "README.md") if each.startswith("sbatch")]
    typed = [each for each in arguments_of_simclr(words(line))[1:] if not each.startswith("data.")]
    make_small_dinov2()
    np.save("tiles.npy", np.zeros((8000, 16, 16, 3), np.uint8))
    brief = ["train.stop_at_step=1", "eval.every=0", "data.workers=0"]
    result = run([*python(4), TRAIN[1], *typed, "data.root=tiles.npy", *brief])
    assert result.returncode == 0, result.stderr
    assert "256 images, 64 a rank" in result.stdout and "2,015 steps" in result.stdout
    assert "not compiled, since the run is too short" in result.stdout
