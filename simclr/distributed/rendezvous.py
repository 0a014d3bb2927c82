"""How ranks find each other: a key-value store that all of them can reach."""

import functools
import itertools
import os
from datetime import timedelta

import torch.distributed as dist

from simclr.distributed.placement import Placement
from simclr.errors import RunError

TIMEOUT = timedelta(seconds=300)

_meetings = itertools.count()  # each job of a sweep meets anew, in the same store


def meet(placement: Placement) -> dist.Store:
    # torchrun's store outlives a restart, with the keys of the last attempt in it.
    return dist.PrefixStore(f"simclr/{placement.restarts}/{next(_meetings)}", _store(placement))


@functools.cache
def _store(placement: Placement) -> dist.Store:
    if placement.address is None or placement.port is None:
        raise RunError("RANK and WORLD_SIZE are set. Set MASTER_ADDR and MASTER_PORT as well.")
    launcher_serves = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return dist.TCPStore(
        placement.address,
        placement.port,
        is_master=placement.rank == 0 and not launcher_serves,
        timeout=TIMEOUT,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=placement.listen_fd,
    )
