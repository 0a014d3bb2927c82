import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import timm.optim
import torch
from reference import flops_per_image, task_of
from tiny import REPOSITORY, last_checkpoint, series, single_process
from torch.utils.flop_counter import FlopCounterMode

import simclr
from simclr.config.compose import compose_request
from simclr.config.schema import Config, OptimConfig
from simclr.config.settings import unflatten
from simclr.distributed.host import HostChannel
from simclr.training.muon import Muon, orthogonalise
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
    return build_optimizer(
        tensors, OptimConfig("muon", lr=0.1, weight_decay=0.2), "fp64", single_process()
    )


def test_it_keeps_the_singular_vectors_and_evens_out_the_values():
    (matrix,) = matrices = torch.randn(1, 10, 40, dtype=torch.float64)
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    core = left.T @ orthogonalise(matrices, torch.float64)[0] @ right.T
    torch.testing.assert_close(core, core.diag().diag(), rtol=0, atol=1e-12)
    assert (core.diag() - 1).abs().max() < 0.05
    assert not orthogonalise(torch.zeros(1, 4, 4), torch.float32).any()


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
    (names,) = (group["params"] for group in last_checkpoint("run")["optimizer"]["param_groups"])
    for number, state in theirs.items():
        name = "momentum_buffer" if state["use_muon"] else "exp_avg_sq"
        torch.testing.assert_close(ours[names[number]][name], state[name], rtol=0, atol=1e-9)
    assert (simclr.train(*typed) / "backbone").exists()


def test_a_large_matrix_is_orthogonalised_in_strips(monkeypatch):
    monkeypatch.setattr("simclr.training.muon.MAX_SIDE", 8)
    monkeypatch.setattr("simclr.training.muon.STRIP_ROWS", 4)
    whole = torch.randn(10, 12, dtype=torch.float64)
    strips = [strip.clone() for strip in whole.split(4)]
    whole.grad = torch.randn_like(whole)
    expected = [
        strip * (1 - 0.1 * 0.2)
        - 0.1 * 0.2 * 12**0.5 * orthogonalise(gradient[None], whole.dtype)[0]
        for strip, gradient in zip(strips, whole.grad.split(4), strict=True)
    ]
    muon([whole]).step()
    torch.testing.assert_close(whole, torch.cat(expected), rtol=0, atol=1e-12)


@pytest.mark.parametrize("ranks", [2, 7])
def test_ranks_that_share_the_matrices_take_the_step_of_one(ranks, monkeypatch):
    """Two ranks gather the three matrices of one size, and seven are so many that they sum them."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    alone, *on_ranks = (parameters() for _ in range(1 + ranks))
    for tensors in (alone, *on_ranks):
        give_gradients(tensors, 0)

    def step(rank):
        channel = HostChannel(store, rank, ranks)
        channel.rank_on_device = torch.tensor([rank])
        Muon(on_ranks[rank], 0.1, False, channel, weight_decay=0.2).step()
        channel.barrier()

    with ThreadPoolExecutor(ranks) as pool:
        list(pool.map(step, range(ranks)))
    muon(alone).step()
    for tensors in on_ranks:
        torch.testing.assert_close(tensors, alone, rtol=0, atol=1e-12)


@pytest.mark.parametrize(("recipe", "ranks"), [("folder", 1), ("imagenet_vit_b16_fast", 64)])
def test_it_takes_under_5_percent_of_a_ranks_arithmetic(recipe, ranks):
    config = unflatten(compose_request([f"recipe={recipe}"]).settings, Config)
    with torch.device("meta"):
        task = task_of(config)
        per_image = flops_per_image(task, kept=98)  # the schedule's cheapest step
        rank = SimpleNamespace(world_size=ranks, rank_on_device=torch.zeros(1, dtype=torch.int64))
    rank.sum_tensor = torch.clone
    rank.stack_tensor = lambda tensor: tensor.expand(ranks, *tensor.shape)
    trained = [parameter for parameter in task.network.parameters() if parameter.requires_grad]
    for parameter in trained:
        parameter.grad = torch.empty_like(parameter)
    with FlopCounterMode(display=False) as counter:
        Muon(trained, 0.1, True, rank).step()
    share = counter.get_total_flops() / (per_image * config.train.batch_size / ranks)
    assert 0.01 < share < 0.05
