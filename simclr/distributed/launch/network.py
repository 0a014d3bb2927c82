"""The network between a job's hosts: which interface leads to the others, and whether it works."""

import ipaddress
import os
import selectors
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from simclr.distributed.host import HostChannel
from simclr.distributed.launch.placement import Placement

LOOPBACK = "127.0.0.1"
KEEPALIVE_PROBES = 3
MAX_KEEPALIVE_SECONDS = 32_767  # Linux accepts no more.


def own_addresses() -> list[str]:
    """Where other hosts may reach this one. The address of its name, if it has one, comes first."""
    interfaces = psutil.net_if_addrs().values()
    found = [each.address for own in interfaces for each in own if each.family == socket.AF_INET]
    with suppress(OSError):
        found.insert(0, socket.gethostbyname(socket.gethostname()))
    return [address for address in dict.fromkeys(found) if not _is_loopback(address)]


def choose_interface(store: Any, placement: Placement) -> str:
    """Point gloo and NCCL at the interface over which the hosts met, and return its address.

    Left alone, gloo takes the address of the host's name, which Debian makes 127.0.1.1, and NCCL
    takes the first interface, which may lead nowhere.
    """
    own, of_store = _route_to(store.underlying_store.host)
    is_remote = own != of_store and not _is_loopback(of_store)
    store.set(f"route/{placement.rank}", of_store if is_remote else "")
    if not is_remote:
        # Only a rank on another host knows which of this host's addresses can be reached.
        reached = store.multi_get([f"route/{rank}" for rank in range(placement.world_size)])
        own, _ = _route_to(next(filter(None, reached), b"").decode() or LOOPBACK)
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == own for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            if not _is_set_in_nccl_conf("NCCL_SOCKET_IFNAME"):
                os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")  # = asks for an exact match
    return own


def _route_to(host: str) -> tuple[str, str]:
    """The addresses of this end and of the other. Connecting a UDP socket sends nothing."""
    family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return probe.getsockname()[0], probe.getpeername()[0]


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _is_set_in_nccl_conf(key: str) -> bool:
    """A variable would override what a site has put into these files."""
    own = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    for path in (own, "/etc/nccl.conf"):
        with suppress(OSError):
            if b"\n" + key.encode() in b"\n" + Path(path).read_bytes():
                return True
    return False


@contextmanager
def watching_links(host: HostChannel, address: str, timeout: float) -> Iterator[None]:
    """End this process, and name the host, if one stops answering for half of `timeout`.

    Collectives wait for ever on a cut link. So each rank keeps an idle connection to rank 0, on
    which the two kernels exchange keepalive probes, however busy the ranks are.
    """
    names = dict(host.all_gather_objects((address, socket.gethostname())))
    links = _link_to_first_rank(host, address) if len(names) > 1 else []
    interval = int(min(max(1, timeout / 2 / (1 + KEEPALIVE_PROBES)), MAX_KEEPALIVE_SECONDS))
    selector = selectors.DefaultSelector()
    for link in links:
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, interval)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, KEEPALIVE_PROBES)
        peer = link.getpeername()[0]
        cause = (
            f"The network between {names[address]} ({address}) and {names.get(peer, 'a host')} "
            f"({peer}) has been silent for {interval * (1 + KEEPALIVE_PROBES)} seconds, so the "
            "link or a host is down. Once it is back, run the same command again."
        )
        selector.register(link, selectors.EVENT_READ, cause)
    threading.Thread(target=_watch, args=(selector, links, host.rank), daemon=True).start()
    try:
        yield
    finally:
        for link in links:
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)


def _link_to_first_rank(host: HostChannel, address: str) -> list[socket.socket]:
    if host.rank:
        where: Any = host.broadcast_object(None)
        return [socket.create_connection(where)]
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.create_server((address, 0), family=family, backlog=host.world_size) as listener:
        host.broadcast_object(listener.getsockname()[:2])
        return [listener.accept()[0] for _ in range(1, host.world_size)]


def _watch(selector: Any, links: list[socket.socket], rank: int) -> None:
    while selector.get_map():
        for key, _ in selector.select():
            try:
                cause = key.fileobj.recv(4096).decode()  # Rank 0 passes on what it has noticed.
            except ConnectionResetError:
                cause = ""
            except OSError:
                cause = key.data
            if not cause:  # The other rank has ended, which the collectives notice by themselves.
                selector.unregister(key.fileobj)
                key.fileobj.close()
                continue
            for link in links:
                with suppress(OSError):
                    link.sendall(cause.encode())
            try:
                os.write(2, f"error: [rank {rank}] {cause}\n".encode())
            finally:
                os._exit(1)
    selector.close()
