"""How ranks find each other: a key-value store that rank 0 serves and all others reach."""

import functools
import hashlib
import json
import os
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from simclr.distributed.launch.network import LOOPBACK, own_addresses
from simclr.distributed.launch.placement import Placement
from simclr.errors import RunError
from simclr.files import user_cache


def meet(placement: Placement, timeout: float) -> dist.Store:
    """Wait for all ranks, then return a store that holds no keys from an earlier attempt."""
    attempts = _until(time.monotonic() + timeout)
    with ExitStack() as stack:
        if placement.rank == 0:
            store = _serve(placement, stack)
            name = _call_roll(store, placement, attempts, timeout)
        else:
            store, name = _answer_roll(placement, attempts, timeout)
    store.set_timeout(timedelta(seconds=timeout))
    return dist.PrefixStore(name, store)


def _until(deadline: float) -> Iterator[None]:
    while time.monotonic() < deadline:
        yield
        time.sleep(0.05)


def _failure(problem: str, timeout: float) -> RunError:
    return RunError(
        f"The ranks did not find each other within launch.timeout={timeout:g} seconds: {problem}. "
        "Set MASTER_ADDR to an address of rank 0's host that all hosts reach, "
        "and MASTER_PORT to a free port there."
    )


# torchrun's store outlives a restart, and a sweep's jobs share one, so old keys may be in it.
# Each rank therefore asks with a fresh token, and rank 0 answers with this meeting's name.


def _call_roll(
    store: dist.Store, placement: Placement, attempts: Iterator[None], timeout: float
) -> str:
    name = uuid.uuid4().hex
    missing = list(range(1, placement.world_size))
    for _ in attempts:
        missing = [rank for rank in missing if not store.check([f"{name}/here/{rank}"])]
        if not missing:
            return name
        for question in (f"simclr/question/{rank}" for rank in missing):
            if store.check([question]):
                store.set(store.get(question).decode(), f"{name} {placement.world_size}")
    raise _failure(f"{len(missing)} never reached rank 0, such as rank {missing[0]}", timeout)


def _answer_roll(
    placement: Placement, attempts: Iterator[None], timeout: float
) -> tuple[dist.Store, str]:
    for _ in attempts:
        if (store := _connect(placement)) is None:
            continue
        token = uuid.uuid4().hex
        store.set(f"simclr/question/{placement.rank}", token)
        if not any(store.check([token]) for _ in attempts):
            break
        name, world_size = store.get(token).decode().split()
        if int(world_size) != placement.world_size:
            raise RunError(
                f"This host counts {placement.world_size} ranks, and rank 0's counts {world_size}. "
                "Give all hosts equally many GPUs, or start one task for each GPU."
            )
        store.set(f"{name}/here/{placement.rank}", "")
        return store, name
    tried = ", ".join(f"{host}:{port}" for host, port in _candidates(placement))
    notes = " or ".join(str(path.parent) for path in _notes(placement))
    problem = f"rank 0 did not answer at {tried}" if tried else f"rank 0 left no address in {notes}"
    raise _failure(problem, timeout)


def _serve(placement: Placement, stack: ExitStack) -> dist.Store:
    if placement.address and placement.port:
        return _given_store(placement)
    one_host = placement.local_size == placement.world_size and not placement.address
    listener = _listen(LOOPBACK if one_host else "", placement.port or 0)
    port = listener.getsockname()[1]
    store = _server(port, listener.detach())
    hosts = [placement.address or LOOPBACK]
    if not (one_host or placement.address):
        hosts = [socket.gethostname(), *own_addresses()]  # The other hosts may not know its name.
    for note in _notes(placement):
        with suppress(OSError):  # One of the folders is enough.
            note.parent.mkdir(parents=True, exist_ok=True)
            stack.callback(_remove, note)
            note.write_text(json.dumps([(host, port) for host in hosts]))
    return store


# The store is kept for a sweep's next job, whose other ranks may arrive before rank 0.
@functools.cache
def _given_store(placement: Placement) -> dist.Store:
    assert placement.address and placement.port
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and placement.listen_fd is None:
        return dist.TCPStore(placement.address, placement.port)
    fd = placement.listen_fd
    return _server(placement.port, _listen("", placement.port).detach() if fd is None else fd)


def _listen(address: str, port: int) -> socket.socket:
    both = not address and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    try:
        return socket.create_server((address, port), family=family, dualstack_ipv6=both)
    except OSError as error:
        raise RunError(f"Cannot listen on port {port}: {error}. Change MASTER_PORT.") from None


def _server(port: int, fd: int) -> dist.Store:
    return dist.TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=fd
    )


def _connect(placement: Placement) -> dist.Store | None:
    for host, port in _candidates(placement):
        # Probe with a plain socket first, since TCPStore would keep retrying and log errors.
        with suppress(OSError, dist.DistError):
            with socket.create_connection((host, port), timeout=3) as probe:
                address = probe.getpeername()[0]
            return dist.TCPStore(address, port, timeout=timedelta(seconds=30))
    return None


def _candidates(placement: Placement) -> list[tuple[str, int]]:
    if placement.address and placement.port:
        return [(placement.address, placement.port)]
    for note in _notes(placement):
        with suppress(OSError, ValueError):  # It may not be there yet, or be half written.
            os.listdir(note.parent)  # This makes NFS forget that the file was missing.
            return [(host, port) for host, port in json.loads(note.read_text())]
    return []


def _notes(placement: Placement) -> list[Path]:
    """List the files where rank 0 writes its address. Most clusters share one of their folders."""
    name = hashlib.sha256(os.fsencode(placement.meeting)).hexdigest()[:16]
    return [folder / f".simclr-rendezvous-{name}" for folder in (user_cache(), Path.cwd())]


def _remove(note: Path) -> None:
    with suppress(OSError):
        note.unlink()
