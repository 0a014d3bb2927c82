"""One rank's life: meet the others, do the work, and make a failure read as one error."""

import pkgutil
import time
import traceback
from typing import Any

from simclr.distributed.devices import open_backend
from simclr.distributed.host import HostChannel
from simclr.distributed.placement import Placement
from simclr.distributed.rendezvous import meet
from simclr.errors import ReportedElsewhere, RunError

LOST_PEER_SIGNS = ("closed by peer", "reset by peer", "Broken pipe", "remote process exited")


def run_rank(target: str, argument: Any, device: str, placement: Placement) -> Any:
    work = pkgutil.resolve_name(target)
    if placement.world_size == 1:
        return work(open_backend(device, placement, HostChannel(), None), argument)
    host = HostChannel()
    try:
        store = meet(placement)
        host = HostChannel(store, placement.rank, placement.world_size)
        backend = open_backend(device, placement, host, store)
        result = work(backend, argument)
        backend.close()
    except Exception as error:
        if isinstance(error, ReportedElsewhere) or not host.is_first_to_fail():
            time.sleep(1)  # a launcher ends all ranks when one exits: let the cause be printed
            raise ReportedElsewhere("Another rank failed.") from error
        raise _with_rank(error, placement.rank) from error
    return result


def _with_rank(error: Exception, rank: int) -> RunError:
    if isinstance(error, RunError):
        return type(error)(f"[rank {rank}] {error}")
    if isinstance(error, RuntimeError) and any(sign in str(error) for sign in LOST_PEER_SIGNS):
        return RunError(f"[rank {rank}] Another rank has died. Its launcher may say why.")
    details = "".join(traceback.format_exception(error)).rstrip()
    return RunError(f"[rank {rank}] {type(error).__name__}: {error}\n{details}")
