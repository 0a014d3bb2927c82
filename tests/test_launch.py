"""Starting ranks, and giving each its place, its GPU and its share of the host."""

import os
import socket
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
from tiny import REPOSITORY, TRAIN, assert_same_losses, command, overrides

from simclr.distributed import launch, resources
from simclr.distributed.host import HostChannel
from simclr.distributed.placement import find_placement
from simclr.errors import RunError, SettingsError
from simclr.reporting.log import Log


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def test_torchrun_on_two_nodes_gives_the_same_run(pictures, unbroken, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    train = [str(REPOSITORY / "train.py"), *overrides(pictures, "run")]
    nodes = []
    for node in "01":  # each in a folder of its own, as if they shared no disk
        (tmp_path / node).mkdir()
        nodes.append(subprocess.Popen([*torchrun, f"--node-rank={node}", *train], cwd=node))
    try:
        assert [node.wait(180) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert_same_losses("0/run", unbroken)
    assert os.listdir("1") == []


def test_an_error_on_every_rank_is_told_once(pictures, tmp_path):
    typed = overrides(pictures, "run", "launch.nproc=2", "train.batch_size=13")
    result = command([*TRAIN, *typed], tmp_path)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2 and "Use train.batch_size=12 or 14" in line


def warn_and_raise_on_rank_1(backend, _):
    with Log(backend.rank, backend.world_size).catching_warnings():
        if backend.rank == 1:
            warnings.warn("look out", stacklevel=1)
            raise ZeroDivisionError("the cause")
    backend.barrier()


def test_warnings_and_errors_carry_their_rank(capfd):
    with pytest.raises(RunError, match=r"^\[rank 1\] ZeroDivisionError: the cause\nTraceback"):
        launch.launch("test_launch:warn_and_raise_on_rank_1", None, "cpu", 2)
    assert capfd.readouterr().err == "warning: [rank 1] look out\n"


def test_cuda_starts_a_process_for_each_visible_gpu(monkeypatch):
    placements = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(launch, "_start_child", lambda _, place, *__: placements.append(place))
    monkeypatch.setattr(launch, "_wait", lambda *_: None)
    monkeypatch.setattr(launch, "_conclude", lambda *_: None)
    launch.launch("any:thing", None, "cuda", None)
    assert [(p.rank, p.world_size, p.gpu_index(4)) for p in placements] == [
        (rank, 4, rank) for rank in range(4)
    ]
    with pytest.raises(SettingsError, match="4 are visible"):
        launch.launch("any:thing", None, "cuda", 5)


def test_torchrun_picks_the_gpu_by_local_rank():
    variables = {"RANK": "13", "WORLD_SIZE": "16", "LOCAL_RANK": "5", "LOCAL_WORLD_SIZE": "8"}
    placement = find_placement(variables)
    assert (placement.rank, placement.world_size, placement.gpu_index(8)) == (13, 16, 5)
    with pytest.raises(SettingsError, match="need a GPU each"):
        placement.gpu_index(4)


@pytest.mark.parametrize(
    "files",
    [
        {"self": "0::/job/step", "job/memory.max": "5000", "job/step/memory.max": "max"}
        | {"job/cpu.max": "300000 100000", "job/step/cpu.max": "max 100000"},
        {"self": "4:memory:/job\n2:cpu,cpuacct:/job", "memory/job/memory.limit_in_bytes": "5000"}
        | {"cpu,cpuacct/cpu.cfs_quota_us": "300000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
    ],
)
def test_cgroup_limits_count(files, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "OWN_CGROUPS", tmp_path / "self")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert (resources.host_memory(), resources.cpu_share(HostChannel())) == (5000, 3)


@pytest.mark.parametrize(("neighbour", "share"), [(range(12), 6), (range(12, 24), 12)])
def test_cpus_are_shared_unless_ranks_are_pinned(neighbour, share, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12), raising=False)
    monkeypatch.setattr(resources, "_cpu_quota", lambda: float("inf"))
    others = [(socket.gethostname(), neighbour), ("another host", range(12))]
    host = SimpleNamespace(all_gather_objects=lambda own: [own, *others])
    assert resources.cpu_share(host) == share
