import shutil

import pytest
import timm.optim
import torch
from tiny import REPOSITORY, last_checkpoint, series, single_process

import simclr
from simclr.config import OptimConfig
from simclr.training.muon import orthogonalise
from simclr.training.optimizer import build_optimizer, step_if

SHAPES = [(8, 24), (8, 24), (24, 8), (6, 3, 2, 2), (8,), (1, 5, 8), (8, 1, 3, 3), (2, 8)]


def parameters():
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in SHAPES]


def give_gradients(tensors, seed, factor=1):
    torch.manual_seed(seed)
    for tensor in tensors:
        tensor.grad = torch.randn_like(tensor) * factor


def muon(tensors):
    return build_optimizer(tensors, OptimConfig("muon", lr=0.1, weight_decay=0.2), "fp64")


def test_it_keeps_the_singular_vectors_and_evens_out_the_values():
    (matrix,) = matrices = torch.randn(1, 40, 10, dtype=torch.float64)
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    core = left.T @ orthogonalise(matrices, torch.float64)[0] @ right.T
    torch.testing.assert_close(core, core.diag().diag(), rtol=0, atol=1e-12)
    assert (core.diag() - 1).abs().max() < 0.05
    assert not orthogonalise(torch.zeros(1, 4, 4), torch.float32).any()


@pytest.mark.skipif(not hasattr(timm.optim, "Muon"), reason="this timm is older")
def test_it_is_timms_update_in_the_runs_precision(monkeypatch):
    theirs = timm.optim.muon.zeropower_via_newtonschulz
    monkeypatch.setattr(
        timm.optim.muon,
        "zeropower_via_newtonschulz",
        lambda *given, **named: theirs(*given, **named | {"dtype": torch.float64}),
    )
    ours, timms = parameters(), parameters()
    optimizers = muon(ours), timm.optim.create_optimizer_v2(timms, "muon", 0.1, 0.2)
    for step in range(4):
        for tensors, optimizer in zip((ours, timms), optimizers, strict=True):
            give_gradients(tensors, step)
            optimizer.step()
    torch.testing.assert_close(ours, timms, rtol=0, atol=1e-6)


def test_a_step_that_is_not_finite_leaves_no_trace():
    outcomes = []
    for factors in ([1, 1], [torch.nan, 1, torch.inf, 1]):
        optimizer = muon(tensors := parameters())
        for factor in factors:
            give_gradients(tensors, 0, factor)
            step_if(torch.tensor(factor == 1), optimizer, 0.1, single_process())
        outcomes.append((tensors, optimizer.state_dict()["state"]))
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


def test_a_run_with_timms_state_continues():
    fixtures = REPOSITORY / "tests/fixtures"
    finished = fixtures / "format-1-muon/finished"
    shutil.copytree(fixtures / "format-1-muon/stopped", "run")
    typed = ["run_dir=run", "device=cpu", f"data.root={fixtures / 'format-1/pictures'}"]
    simclr.train(*typed, "train.stop_at_step=4")
    assert series("run")[4] == pytest.approx(series(finished)[4], abs=1e-9)
    # What follows differs by the rounding of bf16, in which timm orthogonalised. This does not.
    ours, theirs = (last_checkpoint(run)["optimizer"]["state"] for run in ("run", finished))
    for number, state in theirs.items():
        name = "momentum_buffer" if state["use_muon"] else "exp_avg_sq"
        torch.testing.assert_close(ours[number][name], state[name], rtol=0, atol=1e-9)
    assert (simclr.train(*typed) / "backbone").exists()
