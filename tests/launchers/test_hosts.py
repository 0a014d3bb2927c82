"""Jobs that cross a network, between hosts whose own names resolve to 127.0.1.1."""

import json
import os
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from hosts import network_of
from processes import running, wait_until
from tiny import REPOSITORY, TRAIN, assert_bit_identical, assert_same_losses, overrides, saved_steps

TIMEOUT = 30


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    with network_of(["alder", "birch", "cedar"], tmp_path_factory.mktemp("network")) as made:
        yield made


@contextmanager
def job(hosts, program, **variables):
    """A task on each host, with the variables that srun gives it. Each writes to HOST.err."""
    step = {"SLURM_STEP_ID": 0, "SLURM_LOCALID": 0, "SLURM_STEP_NUM_TASKS": len(hosts)}
    step["SLURM_STEP_TASKS_PER_NODE"] = f"1(x{len(hosts)})"
    step["PYTHONPATH"] = f"{REPOSITORY}:{REPOSITORY / 'tests'}"
    with ExitStack() as stack:
        tasks = []
        for number, host in enumerate(hosts):
            own = step | {"SLURM_PROCID": number, "SLURM_NODEID": number} | variables
            command = host.command(*(f"{key}={value}" for key, value in own.items()), *program)
            tasks.append(stack.enter_context(running(command, f"{host.name}.err")))
        yield tasks


def errors_of(hosts):
    return [Path(f"{host.name}.err").read_text() for host in hosts]


def finish(hosts, program, **variables):
    with job(hosts, program, **variables) as tasks:
        assert [task.wait(180) for task in tasks] == [0] * len(hosts), errors_of(hosts)


def test_two_hosts_give_the_run_of_one_process_and_survive_a_cut_link(network, pictures, unbroken):
    """The second host has a disk of its own, and so learns of the first by MASTER_ADDR."""
    hosts = alder, birch = network.hosts[:2]
    Path("disk").mkdir()
    birch.hide(Path("disk").resolve())
    meeting = {"MASTER_ADDR": alder.name, "MASTER_PORT": 29500}

    def program(run_dir):
        typed = overrides(pictures, run_dir, "checkpoint.every=3", f"launch.timeout={TIMEOUT}")
        return [sys.executable, REPOSITORY / "tests/paced.py", "train", *typed]

    finish(hosts, program("disk/whole"), **meeting)
    assert_same_losses("disk/whole", unbroken)

    Path("slow").touch()
    with job(hosts, program("disk/cut"), **meeting) as tasks:
        wait_until(lambda: saved_steps("disk/cut"))
        with network.cut_off(birch):
            deadline = time.monotonic() + TIMEOUT
            assert [task.wait(deadline - time.monotonic()) for task in tasks] == [1, 1]
    for error in errors_of(hosts):
        (line,) = [line for line in error.splitlines() if line.startswith("error:")]
        assert "alder (198.18.0.1)" in line and "birch (198.18.0.2)" in line
        assert "link or a host is down" in line
    assert max(saved_steps("disk/cut")) < 20

    Path("slow").unlink()
    finish(hosts, program("disk/cut"), **meeting)
    assert "resuming at step" in Path("disk/cut/train.log").read_text()
    assert_bit_identical("disk/cut", "disk/whole")
    assert os.listdir(f"/proc/{birch.pid}/root{Path('disk').resolve()}") == []


def test_every_rank_hears_of_a_cut_between_two_other_hosts(network, pictures):
    hosts = network.hosts
    typed = overrides(pictures, "run", "train.steps=1000000", f"launch.timeout={TIMEOUT}")
    with job(hosts, [*TRAIN, *typed, "checkpoint.every=3"]) as tasks:
        wait_until(lambda: saved_steps("run"))
        with network.cut_off(hosts[2]):
            deadline = time.monotonic() + TIMEOUT
            assert [task.wait(deadline - time.monotonic()) for task in tasks] == [1, 1, 1]
    assert all("cedar (198.18.0.3)" in error for error in errors_of(hosts)), errors_of(hosts)


@pytest.fixture(scope="module")
def measured(network, pictures, tmp_path_factory):
    """One launch of on_hosts.py with no variable set, on hosts that do not know each other."""
    folder = tmp_path_factory.mktemp("measured")
    hosts = network.hosts
    known = hosts[2].etc_hosts.read_text()
    hosts[2].etc_hosts.write_text("127.0.0.1 localhost\n127.0.1.1 cedar\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        finish(hosts, [sys.executable, "-m", "on_hosts", pictures])
    hosts[2].etc_hosts.write_text(known)
    return [json.loads((folder / f"{host.name}.json").read_text()) for host in hosts]


def test_nccl_listens_on_the_interface_that_leads_to_the_other_hosts(network, measured):
    assert [each["nccl"] for each in measured] == [host.address for host in network.hosts]


@pytest.mark.parametrize("case", ["gradients", "gather", "muon"])
def test_a_step_sends_little_more_than_it_must(measured, case):
    for results in measured:
        sent, needed = results[case]
        assert needed <= sent < 1.05 * needed
