"""Sweeps through Hydra's real launchers and sweepers."""

from pathlib import Path

import yaml
from processes import module, running, steps_logged, wait_until
from tiny import SETTINGS, TRAIN, assert_bit_identical, command, saved_steps, series


def test_joblib_runs_the_jobs_side_by_side(pictures, unbroken):
    module("hydra_plugins.hydra_joblib_launcher")
    typed = [*SETTINGS, f"data.root={pictures}", "seed=3,4", "run_dir=run", "data.workers=1"]
    result = command([*TRAIN, "-m", *typed, "hydra/launcher=joblib"], ".")
    assert result.returncode == 0, result.stderr
    assert_bit_identical("run", unbroken)
    assert series("run-2") != series("run")


def test_optuna_gets_each_runs_score_and_outlives_a_failure(pictures):
    module("hydra_plugins.hydra_optuna_sweeper")
    sweeper = "hydra:\n  mode: MULTIRUN\n  sweep: {dir: study}\n  sweeper:\n"
    sweeper += "    n_trials: 6\n    n_jobs: 1\n    sampler: {seed: 0}\n    params:\n"
    sweeper += "      optim.lr: interval(0.001,0.1)\n      model.heads: choice(2,3)\n"
    Path("tune.yaml").write_text(f"defaults: [_self_, override hydra/sweeper: optuna]\n{sweeper}")
    fixed = [each for each in SETTINGS if not each.startswith(("optim.lr", "model.heads"))]
    typed = [*fixed, f"data.root={pictures}", "train.steps=4", "eval.every=4"]
    result = command([*TRAIN, "-cd", ".", "-cn", "tune", *typed], ".")
    assert "of 6 jobs failed" in result.stderr and "raw pixels" in result.stdout, result.stderr
    best = yaml.safe_load(Path("study/optimization_results.yaml").read_text())["best_value"]
    scores = [series(run, "knn_balanced_accuracy")[4] for run in Path("runs").glob("demo-*")]
    assert best == max(scores) > min(scores)


def test_a_submitit_job_saves_and_requeues_when_it_is_warned(slurm, train, pictures):
    module("hydra_plugins.hydra_submitit_launcher")
    typed = [*SETTINGS, f"data.root={pictures}", "train.steps=300", "run_dir=run"]
    with running([*TRAIN, "-m", *typed, "hydra/launcher=submitit_slurm"]) as process:
        wait_until(lambda: steps_logged("run") > 1 or process.poll() is not None)
        (job,) = command(["squeue", "-h", "-o", "%i"], ".").stdout.split()
        (script,) = Path("multirun").rglob("*_submission.sh")
        assert "--signal=USR1@" in script.read_text()
        assert command(["scancel", "-s", "USR1", job], ".").returncode == 0
        assert process.wait(240) == 0, Path("output").read_text()
    assert len(saved_steps("run")) == 2 and "resuming at step" in Path("run/train.log").read_text()
    assert_bit_identical("run", train("whole", "train.steps=300"))
