"""How much of this host's CPUs and memory a rank may use."""

import os
import socket
from collections.abc import Iterator
from pathlib import Path

from simclr.distributed.host import HostChannel

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def ranks_on_this_host(host: HostChannel) -> int:
    return host.all_gather_objects(socket.gethostname()).count(socket.gethostname())


def cpu_share(host: HostChannel) -> int:
    """Each CPU is split between the ranks that may run on it, whether they are pinned or not."""
    affinity = getattr(os, "sched_getaffinity", lambda _: range(os.cpu_count() or 1))
    name, mine = socket.gethostname(), sorted(affinity(0))
    ranks = host.all_gather_objects((name, mine))
    neighbours = [set(cpus) for their_host, cpus in ranks if their_host == name]
    share = sum(1 / sum(cpu in cpus for cpus in neighbours) for cpu in mine)
    return max(1, int(min(share, _cpu_quota() / len(neighbours)) + 1e-6))


def host_memory() -> int:
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for folder in _cgroups("memory"):
        limits += _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes")
    return min(limits)


def _cpu_quota() -> float:
    quota = float("inf")
    for folder in _cgroups("cpu"):
        old_style = _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        for numbers in (_numbers(folder / "cpu.max"), old_style):
            if len(numbers) == 2:  # with no limit, only the period is a number
                quota = min(quota, numbers[0] / numbers[1])
    return quota


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in versions 1 and 2: any may hold the limit."""
    for line in _read(OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (CGROUP_ROOT / controllers / group for group in (own, *own.parents))


def _numbers(path: Path) -> list[int]:
    return [int(word) for word in _read(path).split() if word.isdigit()]


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
