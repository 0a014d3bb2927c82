"""device=xla on XLA's CPU device, against device=cpu. XLA itself runs only in subprocesses."""

import dataclasses
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from on_ranks import expected_collectives
from processes import running, steps_logged, wait_until
from reference import largest_error, outcome
from tiny import (
    ADAPT,
    BANDS,
    FAST,
    MULTI_CROP,
    TRAIN,
    command,
    last_checkpoint,
    overrides,
    readout_of,
    saved_steps,
    series,
)

import simclr
from simclr.cli import main
from simclr.config.compose import compose_request
from simclr.distributed.launch.placement import Job
from simclr.distributed.launch.spawn import launch
from simclr.errors import RunError
from simclr.training.step import Learner

# Without clipping, so that the gradients are raw. One block compiles faster.
FP32 = ["train.precision=fp32", "optim.clip_grad_norm=0", "model.depth=1"]
TEN_MORE = "train.stop_at_step=12"
PIECES = "train.micro_batch_size=2"
FAST_FP64 = [*FAST, *MULTI_CROP, "model.depth=1", "train.steps=8"]
FIVE_BANDS = [*BANDS, "model.depth=1", "train.steps=3"]
# The projector trains alone in steps 1 to 3.
ADAPTING = [*ADAPT, "train.steps=16", "train.stop_at_step=8", PIECES]


def request(*typed):
    return dataclasses.asdict(compose_request(typed))


def assert_only_warns_of_few_images(run):
    log = (run / "train.log").read_text()
    assert log.count("warning") == log.count("warning: 50 images are too few for 2 devices") == 1


def next_step_on_cpu(typed):
    """The loss and gradients of the first step that this command takes."""
    steps, plain = [], Learner.step

    def watched(learner, *arguments):
        figures = plain(learner, *arguments)
        found = outcome(learner.network, figures["loss"])
        steps.append(
            {k: v for k, v in found.items() if k not in dict(learner.network.named_buffers())}
        )
        return figures

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Learner, "step", watched)
        simclr.train(*typed)
    return steps[0]


@pytest.fixture(scope="module")
def cpu(pictures, tmp_path_factory):
    """A checkpoint at step 2, the step after it, and the run up to step 12."""
    out = tmp_path_factory.mktemp("cpu")
    # From trained weights. An untrained ViT's features are nearly equal, and BatchNorm then
    # magnifies rounding until fp32 on the CPU is itself 6e-5 away from fp64.
    trained = simclr.train(*overrides(pictures, out / "trained", *FP32, "train.steps=300"))
    typed = [*FP32, f"model.init={trained}", "train.stop_at_step=2"]
    start = simclr.train(*overrides(pictures, out / "start", *typed))
    shutil.copytree(start, out / "further")
    expected = next_step_on_cpu(overrides(pictures, out / "further", *FP32, TEN_MORE))
    return start, expected, out / "further"


@pytest.fixture(scope="module")
def launched(cpu, unbroken, pictures, tmp_path_factory):
    done = {}

    def on(replicas):
        if replicas in done:
            return done[replicas]
        out = tmp_path_factory.mktemp(f"on-{replicas}")
        runs = {
            "whole": [TEN_MORE, "eval.every=2", "checkpoint.every=3", "data.workers=1"],
            "pieces": [TEN_MORE, PIECES],
        }
        if replicas == 2:
            runs |= {"slice only": ["train.stop_at_step=3"], "poisoned": ["train.stop_at_step=5"]}
        for name in runs:
            shutil.copytree(cpu[0], out / name)
        runs = {n: request(*overrides(pictures, out / n, *FP32, *more)) for n, more in runs.items()}
        if replicas == 2:
            runs["fresh"] = request(*overrides(pictures, out / "fresh", *FP32, "train.steps=3"))
            runs["fast"] = request(*overrides(pictures, out / "fast", *FAST_FP64))
            runs["bands"] = request(*overrides(pictures, out / "bands", *FIVE_BANDS))
            typed = overrides(pictures, out / "adapted", *ADAPTING, f"model.init={unbroken}")
            runs["adapted"] = request(*typed)
        job = {"runs": runs, "poisoned": {"poisoned": 3}, "out": str(out)}
        # Replicas are threads, and Hydra composes for one at a time.
        job["check"] = dataclasses.asdict(compose_request([], "check"))
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("CPU_NUM_DEVICES", str(replicas))
            launch(Job("on_replicas:everything", job, "xla"), None)
        paths = [out / f"rank-{rank}.pt" for rank in range(replicas)]
        done[replicas] = out, [torch.load(path, weights_only=True) for path in paths]
        return done[replicas]

    return on


every_layout = pytest.mark.parametrize("replicas", [1, 2, 4])
both_ways = pytest.mark.parametrize("name", ["whole", "pieces"])


@both_ways
@every_layout
def test_one_step_matches_a_single_cpu_process(launched, cpu, replicas, name):
    for results in launched(replicas)[1]:
        assert largest_error(results[name]["first"], cpu[1]) < 1e-4


def test_that_comparison_catches_a_slice_only_backward(launched, cpu):
    assert largest_error(launched(2)[1][0]["slice only"]["first"], cpu[1]) > 1e-2


@both_ways
@pytest.mark.parametrize("replicas", [2, 4])
def test_replicas_agree_after_ten_steps(launched, replicas, name):
    first, *others = (results[name] for results in launched(replicas)[1])
    assert len(first["steps"]) == 10
    assert [largest_error(other["weights"], first["weights"]) for other in others] == [0] * len(
        others
    )


@both_ways
@every_layout
def test_steps_neither_compile_again_nor_read_from_the_device(launched, replicas, name):
    """Steps 3 to 12 cross the end of warm-up and of two epochs, and each is logged."""
    out, (results, *_) = launched(replicas)
    steps = results[name]["steps"]
    assert {step["graphs"] for step in steps[2:]} == {steps[2]["graphs"]}
    assert {step["reads"] for step in steps} == {0}
    assert results["fallbacks"] == []
    log = (out / name / "train.log").read_text()
    assert "graphs in the first 3 steps" in log and "warning" not in log


@every_layout
def test_nested_collectives(launched, replicas):
    for rank, results in enumerate(launched(replicas)[1]):
        assert results["collectives"] == expected_collectives(rank, replicas)


def test_the_gather_and_its_backward_pass_are_xlas_own(launched):
    program = launched(2)[1][0]["program"]
    assert "all-gather(" in program and "reduce-scatter(" in program
    assert "all-reduce(" not in program


def test_a_tpus_process_gets_a_cache_and_few_workers(tmp_path):
    """With XLA's runtime never started: on the CPU it writes a cache that it cannot read."""
    script = """
import os, types
from simclr.distributed.backends import xla
xla.xr.device_type = lambda: "TPU"
xla.pjrt._run_thread_per_device = lambda *_: print(os.environ["XLA_PERSISTENT_CACHE_PATH"])
xla.XlaBackend.run_ranks(xla.Placement(local_rank=3), None)
print(xla.XlaBackend.default_workers(types.SimpleNamespace(_on_tpu=True, cpus=60)))
"""
    result = command([sys.executable, "-c", script], tmp_path, XDG_CACHE_HOME=str(tmp_path))
    assert result.stdout.split() == [f"{tmp_path}/simclr-vit/xla/3", "16"], result.stderr


@every_layout
def test_a_checkpoint_from_xla_resumes_on_the_cpu(launched, cpu, pictures, replicas):
    whole = launched(replicas)[0] / "whole"
    shutil.copytree(whole, "run")
    Path("run/checkpoints/step-00000012.pt").unlink()
    simclr.train(*overrides(pictures, "run", *FP32, "train.stop_at_step=11", "eval.every=2"))
    assert series("run")[10] == pytest.approx(series(whole)[10], abs=1e-4)
    assert series("run")[11] == pytest.approx(series(whole)[11], abs=1e-4)  # needs Adam's state
    assert series("run", "knn_top1")[10] == series(whole, "knn_top1")[10]


def test_a_fresh_run_on_replicas_starts_as_on_the_cpu_and_exports(launched, train):
    fresh = launched(2)[0] / "fresh"
    assert series(fresh)[1] == pytest.approx(
        series(train("cpu", *FP32, "train.steps=1"))[1], abs=1e-4
    )
    assert (fresh / "backbone/model.safetensors").exists()


def test_a_fast_recipe_follows_the_cpu_and_compiles_only_for_new_shapes(launched, train):
    out, (results, _) = launched(2)
    assert series(out / "fast") == pytest.approx(series(train("cpu", *FAST_FP64)), abs=1e-6)
    torch.testing.assert_close(readout_of(out / "fast"), readout_of("cpu"), rtol=0, atol=1e-4)
    graphs = [step["graphs"] for step in results["fast"]["steps"]]
    assert graphs[2] == graphs[3] < graphs[4] == graphs[6] < graphs[7]
    assert {step["reads"] for step in results["fast"]["steps"]} == {0}
    assert_only_warns_of_few_images(out / "fast")


def test_bands_follow_the_cpu(launched, train):
    expected = series(train("cpu", *FIVE_BANDS))
    assert series(launched(2)[0] / "bands") == pytest.approx(expected, abs=1e-6)


def test_adapting_follows_the_cpu_and_compiles_only_when_the_backbone_joins(
    launched, train, unbroken
):
    out, (results, _) = launched(2)
    typed = [*ADAPTING, f"model.init={unbroken}"]
    expected = series(train("cpu", *typed, "train.stop_at_step=10"))
    shutil.copytree(out / "adapted", "further")
    assert series(train("further", *typed, "train.stop_at_step=10")) == pytest.approx(
        expected, abs=1e-6
    )
    graphs = [step["graphs"] for step in results["adapted"]["steps"]]
    assert graphs[2] < graphs[3] and graphs[5] == graphs[7]
    assert {step["reads"] for step in results["adapted"]["steps"]} == {0}
    assert_only_warns_of_few_images(out / "adapted")


def test_one_replicas_bad_step_is_skipped_by_all(launched):
    out, ranks = launched(2)
    assert series(out / "poisoned", "skipped_steps") == {1: 0, 2: 0, 3: 0, 4: 1, 5: 1}
    assert (
        last_checkpoint(out / "poisoned")["optimizer"]["state"]["backbone.cls_token"]["step"] == 4
    )
    assert largest_error(*(results["poisoned"]["weights"] for results in ranks)) == 0


def test_a_failing_replica_ends_the_others(monkeypatch):
    monkeypatch.setenv("CPU_NUM_DEVICES", "2")
    with pytest.raises(RunError, match=r"^\[rank 1\] ZeroDivisionError: the cause"):
        launch(Job("on_replicas:last_rank_fails", None, "xla"), None)


LAUNCHER = """
import json, sys
sys.path += json.loads(sys.argv[2])
from simclr.distributed.launch.placement import Job
from simclr.distributed.launch.spawn import launch
from simclr.errors import Interrupted
try:
    launch(Job("on_replicas:endless", json.loads(sys.argv[1]), "xla"), None)
except Interrupted as interruption:
    sys.exit(interruption.exit_code)
"""


@pytest.mark.parametrize("replicas", [1, 2])
def test_sigterm_to_the_launcher_saves(pictures, monkeypatch, replicas):
    monkeypatch.setenv("CPU_NUM_DEVICES", str(replicas))
    typed = overrides(pictures, "run", *FP32, "device=xla", "train.steps=100000")
    in_turns = [sys.executable, "-c", LAUNCHER, json.dumps(request(*typed)), json.dumps(sys.path)]
    with running([*TRAIN, *typed] if replicas == 1 else in_turns) as process:
        wait_until(lambda: steps_logged("run") >= 3 or process.poll(), 300)
        process.terminate()
        assert process.wait(60) == 75, Path("output").read_text()
    assert saved_steps("run") == [max(series("run"))]


def test_a_time_budget_leaves_the_run_of_its_steps(pictures, unbroken, train):
    typed = [*ADAPT, f"model.init={unbroken}", "train.stop_at_step=2", "projector.warmup=0"]
    on_xla = overrides(pictures, "run", *typed, "device=xla", "train.minutes=2")
    simclr.train(*(each for each in on_xla if each != "train.steps=20"))
    steps = last_checkpoint("run")["total_steps"]
    expected = series(train("cpu", *typed, f"train.steps={steps}"))
    assert series("run") == pytest.approx(expected, abs=1e-6)


def test_the_demo_trains_in_bf16(tmp_path):
    typed = ["device=xla", "run_dir=run", "train.steps=30", "train.precision=bf16"]
    result = command([*TRAIN, *typed], tmp_path, timeout=600)
    assert result.returncode == 0 and "warning" not in result.stderr, result.stderr
    assert series("run")[30] < series("run")[1] - 0.5
    assert list(series("run", "knn_top1")) == [0, 30]
    assert Path("run/report.html").exists()


def test_embedding_and_fine_tuning_match_the_cpu(cpu, unbroken):
    for device in ("cpu", "xla"):
        typed = [f"weights={cpu[0]}", f"device={device}"]
        with_readout = [f"weights={unbroken}", f"device={device}"]
        assert main(["embed", *with_readout, f"out={device}.npz"]) == 0
        short = [
            "train.steps=2",
            "train.batch_size=12",
            "train.micro_batch_size=6",
            "optim.lr=1e-6",
        ]
        assert (
            main(["eval", *typed, "protocol=finetune", *short, f"run_dir={device}", "out=a.json"])
            == 0
        )
    assert series("xla") == pytest.approx(series("cpu"), abs=1e-4)
    np.testing.assert_allclose(
        *(np.load(f"{d}.npz")["embeddings"] for d in ("xla", "cpu")), atol=1e-4
    )


def test_extreme_rates_compile_nothing_dropout_is_replayed_and_slow_operations_are_reported(
    pictures, capfd
):
    job = Job("on_one_device:replay_and_misbehave", str(pictures), "xla")
    assert launch(job, None) == {"late graphs": 0, "replayed": True, "varies": True}
    said = capfd.readouterr().err
    assert "Compiling goes on" in said and "fall back to the CPU, which is slow: aten::" in said
