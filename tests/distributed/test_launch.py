"""Starting ranks, and giving each its place, its GPU and its share of the host."""

import os
import signal
import socket
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch
from processes import free_port, wait_until
from tiny import TRAIN, command, overrides

from simclr import log
from simclr.distributed.backends import base
from simclr.distributed.backends.gpus import VisibleGpus, are_isolated, assign_gpus, idle_gpus
from simclr.distributed.host import HostChannel
from simclr.distributed.launch import rank as one_rank
from simclr.distributed.launch import signals, spawn
from simclr.distributed.launch.placement import Placement
from simclr.distributed.launch.rendezvous import meet
from simclr.errors import RunError, SettingsError


def test_an_error_on_every_rank_is_told_once(pictures, tmp_path):
    typed = overrides(pictures, "run", "launch.nproc=2", "train.batch_size=13")
    result = command([*TRAIN, *typed], tmp_path)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2 and "Use train.batch_size=12 or 14" in line


def warn_and_raise_on_rank_0(backend, _):
    with log.of_rank(backend.rank, backend.world_size):
        if backend.rank == 1:
            warnings.warn("look out", stacklevel=1)
        backend.host.barrier()
        if backend.rank == 0:
            raise ZeroDivisionError("the cause")
    with suppress(RuntimeError):
        backend.host.barrier()
    time.sleep(0.5)
    raise ValueError("a later failure, once the store has gone with rank 0")


def test_warnings_and_errors_carry_their_rank(capfd):
    with pytest.raises(RunError, match=r"^\[rank 0\] ZeroDivisionError: the cause\nTraceback"):
        spawn.launch(spawn.Job("test_launch:warn_and_raise_on_rank_0", None, "cpu"), 2)
    assert capfd.readouterr().err == "warning: [rank 1] look out\n"


BATCH_SCRIPT = "SLURM_JOB_ID=7 SLURM_NTASKS=16 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NODEID=0"
SRUN = f"{BATCH_SCRIPT} SLURM_STEP_ID=0 SLURM_NODEID=1"
TASK_PER_NODE = f"{SRUN} SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=1(x2)"
SIXTEEN_TASKS = "SLURM_STEP_NUM_TASKS=16 SLURM_STEP_TASKS_PER_NODE=8(x2)"
TASK_PER_GPU = f"{SRUN} {SIXTEEN_TASKS} SLURM_PROCID=13 SLURM_LOCALID=5"
TORCHRUN = "RANK=13 WORLD_SIZE=16 LOCAL_RANK=5 LOCAL_WORLD_SIZE=8"
OPEN_MPI = " ".join(
    f"OMPI_COMM_WORLD_{item}" for item in ("RANK=13", "SIZE=16", "LOCAL_RANK=5", "LOCAL_SIZE=8")
)
MPICH = "PMI_RANK=13 PMI_SIZE=16 MPI_LOCALRANKID=5 MPI_LOCALNRANKS=8"
ENROOT = "PYTORCH_VERSION=2.9 MASTER_PORT=61007 LOCAL_RANK=0"
ALONE = [(gpu, 8, gpu) for gpu in range(8)]


@pytest.mark.parametrize(
    ("variables", "visible", "expected"),
    [
        ("", 8, ALONE),
        (BATCH_SCRIPT, 8, ALONE),
        (f"{TASK_PER_GPU} SLURM_STEP_ID=4294967290", 8, ALONE),
        (f"{TASK_PER_GPU} SLURM_PTY_PORT=1", 8, ALONE),
        (TASK_PER_GPU, 8, [(13, 16, 5)]),
        (f"{TASK_PER_GPU} PMI_RANK=13 PMI_SIZE=16", 8, [(13, 16, 5)]),
        (f"{TASK_PER_GPU} SLURM_GPUS_PER_TASK=1", 1, [(13, 16, 0)]),
        (f"{TASK_PER_GPU} SLURM_GPUS_PER_TASK=a100:1", 8, [(13, 16, 5)]),
        (f"{TASK_PER_GPU} SLURM_GPUS_PER_TASK=2", 2, [(26, 32, 0), (27, 32, 1)]),
        (f"{TASK_PER_GPU} SLURM_GPUS_PER_TASK=2", 16, [(26, 32, 10), (27, 32, 11)]),
        (f"{TASK_PER_NODE} {ENROOT} RANK=1 WORLD_SIZE=2", 8, [(8 + n, 16, n) for n in range(8)]),
        (f"{TASK_PER_GPU} {ENROOT} RANK=13 WORLD_SIZE=16 LOCAL_RANK=5", 8, [(13, 16, 5)]),
        (f"{BATCH_SCRIPT} {ENROOT} RANK=0 WORLD_SIZE=1", 8, ALONE),
        (f"{BATCH_SCRIPT} {ENROOT} RANK=0 WORLD_SIZE=16", 8, [(0, 16, 0)]),  # set by hand
        (f"{TASK_PER_NODE} {ENROOT} RANK=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=1", 8, [(1, 2, 0)]),
        (TASK_PER_NODE, 8, [(8 + gpu, 16, gpu) for gpu in range(8)]),
        (f"{TASK_PER_NODE} SLURM_STEP_NUM_TASKS=3 SLURM_STEP_TASKS_PER_NODE=2,1", 2, [(1, 3, 0)]),
        *[
            (f"{outer} {inner}", 8, [(13, 16, 5)])
            for outer in ("", TASK_PER_NODE)
            for inner in (TORCHRUN, OPEN_MPI, MPICH)
        ],
    ],
)
def test_each_launcher_gives_the_right_rank_and_gpu(variables, visible, expected, monkeypatch):
    placements = []
    for assignment in variables.split():
        monkeypatch.setenv(*assignment.split("="))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    monkeypatch.setattr(one_rank, "run_rank", lambda _, place: placements.append(place))
    monkeypatch.setattr(spawn, "_start_child", lambda _, place, __: placements.append(place))
    monkeypatch.setattr(spawn, "_wait", lambda _: None)
    monkeypatch.setattr(spawn, "_conclude", lambda _: None)
    spawn.launch(spawn.Job("any:thing", None, "cuda"), None)
    gpus = assign_gpus([seeing(p.local_rank, "ABCDEFGHIJKLMNOP"[:visible]) for p in placements])
    assert [(p.rank, p.world_size, n) for p, n in zip(placements, gpus, strict=True)] == expected


def seeing(local_rank, gpus, numbers=None, allocated=0, host="node"):
    return VisibleGpus(
        host, local_rank, list(gpus), gpus if numbers is None else numbers, allocated
    )


@pytest.mark.parametrize(
    ("seen", "taken"),
    [
        (["ABCD"] * 4, "ABCD"),
        (["A", "B", "C"], "ABC"),  # --gpus-per-task=1
        (["AB", "AB", "CD", "CD"], "ABCD"),  # --gpu-bind=closest
        (["AB", "CD", "AB", "CD"], "ADBC"),  # with tasks dealt to the sockets in turn
        (["AB", "A"], "BA"),
    ],
)
def test_each_rank_gets_a_gpu_of_its_own_however_they_are_bound(seen, taken):
    by_rank = [seeing(*each) for each in enumerate(seen)]
    assert "".join(map(str.__getitem__, seen, assign_gpus(by_rank))) == taken
    assert not idle_gpus(by_rank) and not are_isolated(by_rank)


def test_idle_and_isolated_gpus_are_noticed():
    assert "1 of the 2 GPUs on b" in idle_gpus([seeing(0, "A"), seeing(0, "BC", host="b")])[0]
    assert "1 of the 8 GPUs" in idle_gpus([seeing(0, "A", allocated=8)])[0]
    assert are_isolated([seeing(0, "A", "0"), seeing(1, "B", "0")])
    assert not are_isolated([seeing(0, "A", "0"), seeing(0, "B", "0", host="b")])


def test_more_processes_than_gpus_are_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    with pytest.raises(SettingsError, match="4 are visible"):
        spawn.launch(spawn.Job("any:thing", None, "cuda"), 5)
    with pytest.raises(SettingsError, match=r"3 processes on node need a GPU each.*-bind=none"):
        assign_gpus([seeing(*each) for each in enumerate(["AB", "AB", "AB", "CD"])])


def meet_in_threads(*placements):
    with ThreadPoolExecutor(len(placements)) as pool:
        return [pool.submit(meet, placement, 2) for placement in placements]


@pytest.mark.parametrize("given", [False, True])
def test_two_jobs_on_one_host_do_not_collide(given):
    placements = []
    for job in "ab":
        place = {"address": "127.0.0.1", "port": free_port()} if given else {"meeting": job}
        placements += [Placement("srun", rank, 2, rank, 2, **place) for rank in (1, 0)]
    a1, a0, b1, b0 = (future.result() for future in meet_in_threads(*placements))
    a0.set("job", "a")
    b0.set("job", "b")
    assert (a1.get("job"), b1.get("job")) == (b"a", b"b")
    assert os.listdir() == []


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("given", [False, True])
def test_a_rank_that_finds_nobody_names_the_override(rank, given):
    place = {"address": "127.0.0.1", "port": free_port()} if given else {}
    with pytest.raises(RunError, match=r"within launch.timeout=0.2 .*MASTER_ADDR.*MASTER_PORT"):
        meet(Placement("srun", rank, 2, rank, 2, **place), 0.2)


def test_hosts_that_count_different_ranks_say_so():
    _, other = meet_in_threads(Placement("srun", 0, 2, 0, 2), Placement("srun", 1, 4, 1, 4))
    assert "equally many GPUs" in str(other.exception())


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
    monkeypatch.setattr(base, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(base, "OWN_CGROUPS", tmp_path / "self")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert (base.host_memory(), base.cpu_share(HostChannel())) == (5000, 3)


@pytest.mark.parametrize(("neighbour", "share"), [(range(12), 6), (range(12, 24), 12)])
def test_cpus_are_shared_unless_ranks_are_pinned(neighbour, share, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12), raising=False)
    monkeypatch.setattr(base, "_cpu_quota", lambda: float("inf"))
    others = [(socket.gethostname(), neighbour), ("another host", range(12))]
    host = SimpleNamespace(all_gather_objects=lambda own: [own, *others])
    assert base.cpu_share(host) == share


def test_a_child_notes_a_signal_that_reaches_another_thread():
    def rank():
        time.sleep(0.1)  # The main thread is asleep by then.
        signal.pthread_kill(threading.get_ident(), signal.SIGTERM)
        wait_until(signals.received, seconds=10)
        return signals.received()

    with signals.listening(is_child=True), ThreadPoolExecutor() as threads:
        assert threads.submit(rank).result() == signal.SIGTERM
