"""Running one side of a benchmark in a process of its own, and comparing sides."""

import argparse
import json
import os
import pkgutil
import re
import resource
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

Figures = dict[str, float]


class Outcome(NamedTuple):
    result: Any
    cpu_seconds: float  # of the process and all that it started, imports included


def call(target: str, *arguments: Any, threads: int | None = 1, **keywords: Any) -> Outcome:
    """Call "module:function" with JSON arguments. One thread spends no CPU time on spinning."""
    environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    order = json.dumps([target, arguments, keywords])
    with tempfile.NamedTemporaryFile("r") as answer, tempfile.TemporaryFile("w+") as said:
        command = [sys.executable, "-m", "benchmarks.measure", order, answer.name]
        child = subprocess.Popen(command, env=environment, stdout=said, stderr=said)
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode:
            said.seek(0)
            raise SystemExit(f"{target} failed with code {child.returncode}:\n{said.read()}")
        return Outcome(json.load(answer), usage.ru_utime + usage.ru_stime)


def simclr(*typed: object) -> float:
    """Run a command on one thread, and return its CPU seconds."""
    arguments = list(map(str, typed))
    code, seconds = call("simclr.cli:main", arguments)
    if code:
        raise SystemExit(f"`simclr {' '.join(arguments)}` failed. Run it to see why.")
    return seconds


def cpu_seconds() -> float:
    """Of this process, and of those of its children that have ended."""
    both = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in both)


def peak_bytes() -> int:
    """Not getrusage's, which starts from the parent's."""
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def loss_cost(loss: Callable[[Any, Any], Any], batch_size: int) -> Figures:
    """Of a forward and backward pass in 256 dimensions: CPU time, and memory beyond the inputs."""
    import torch

    views = [torch.randn(batch_size, 256, requires_grad=True) for _ in range(2)]
    loss(views[0][:512].detach().requires_grad_(), views[1][:512].detach()).backward()
    before, began = peak_bytes(), cpu_seconds()
    loss(*views).backward()
    return {"seconds": cpu_seconds() - began, "bytes": peak_bytes() - before}


def in_turn(sides: Sequence[Callable[[], Figures]], rounds: int) -> Iterator[Figures]:
    """For each side, the medians of its figures. Taking turns spreads a host's moods evenly."""
    figures = [[side() for side in sides] for _ in range(rounds)]
    for own in zip(*figures, strict=True):
        yield {name: statistics.median(each[name] for each in own) for name in own[0]}


def data_options(description: str | None, data_sets: Collection[str]) -> argparse.Namespace:
    """Parse the command line of a benchmark that trains on these data sets."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=lambda text: Path(text).resolve())
    parser.add_argument("work", type=lambda text: Path(text).resolve(), help="keeps finished runs")
    parser.add_argument("--jobs", type=int, default=1, help="runs at once, a core each")
    options = parser.parse_args()
    if not all((options.data / name / "val").is_dir() for name in data_sets):
        parser.error(f"{options.data} must hold {', '.join(data_sets)}, with train/ and val/.")
    options.work.mkdir(parents=True, exist_ok=True)
    return options


def hold_out(root: Path, split: Path, every: int = 10) -> None:
    """Links to train/, with one image in `every` as val/: settings are chosen on this."""
    for number, image in enumerate(sorted((root / "train").glob("*/*"))):
        link = split / ("train" if number % every else "val") / image.parent.name / image.name
        if not link.is_symlink():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(image)


def kept(name: Path, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Measure once, and keep the figures in NAME.json, so that a stopped benchmark continues."""
    path = name.with_name(f"{name.name}.json")
    if not path.exists():
        path.write_text(json.dumps(measure()))
    print(f"{name.name:<48}{path.read_text()}", flush=True)
    return dict(json.loads(path.read_text()))


def summary(values: Sequence[float]) -> str:
    """The mean of the seeds' scores, and their range."""
    spread = f" ({min(values):.3f} to {max(values):.3f})" if len(values) > 1 else ""
    return f"{statistics.mean(values):.3f}{spread}"


def describe_host(*packages: str) -> str:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = (f"{name} {version(name)}" for name in ("torch", "timm", "pillow", *packages))
    cores = f"{len(os.sched_getaffinity(0))} cores of {cpu[1] if cpu else 'a CPU'}"
    return f"{cores}; {', '.join(versions)}"


if __name__ == "__main__":
    name, positional, named = json.loads(sys.argv[1])
    value = pkgutil.resolve_name(name)(*positional, **named)
    with open(sys.argv[2], "w") as file:
        json.dump(value, file, default=str)
