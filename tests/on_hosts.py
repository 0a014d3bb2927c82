"""What each of test_hosts.py's ranks measures on its host: `python -m on_hosts PICTURES`."""

import json
import socket
import sys
from pathlib import Path

import psutil
import torch
from tiny import overrides, train_on

from simclr.distributed.launch.placement import Job
from simclr.distributed.launch.spawn import launch

WIDTH, DEPTH, BATCH, VIEWS, HIDDEN_LAYERS = 192, 3, 48, 2, 2
MODEL = [f"model.width={WIDTH}", f"model.depth={DEPTH}", f"train.batch_size={BATCH}"]
# In each case, another part of the traffic is large enough that an excess in it would show.
CASES = {
    "gradients": {"output": 8, "hidden": 24, "optimizer": "adamw"},
    "gather": {"output": 32768, "hidden": 24, "optimizer": "adamw"},
    "muon": {"output": 3, "hidden": 3, "optimizer": "muon"},
}
NUMBER_BYTES = 4
SEGMENT_BYTES = 1448  # TCP carries so many in one Ethernet frame.


def bytes_of_a_step(backend, pictures, name, output, hidden, optimizer):
    """Return what this host sends, and what it must. Two lengths cancel all but the steps."""
    typed = [f"projector.output_dim={output}", f"projector.hidden_dim={hidden}"]
    typed += [*MODEL, f"optim.name={optimizer}", "train.precision=fp32", "log.every=100"]
    sent = {}
    for steps in (2, 6):
        before = bytes_sent(backend)
        run = train_on(
            backend, *overrides(pictures, f"{name}-{steps}", *typed, f"train.steps={steps}")
        )
        sent[steps] = bytes_sent(backend) - before
    (checkpoint,) = run.glob("checkpoints/step-*.pt")
    tensors = torch.load(checkpoint, weights_only=True)["model"]
    trained = sum(each.numel() for key, each in tensors.items() if "running" not in key)

    others = backend.world_size - 1
    # The best all-reduce sends each other rank its part of the sum twice: to add, and when added.
    gradients = 2 * others * trained / backend.world_size
    # A rank's embeddings go to all others, and as many gradients come back.
    gather = 2 * others * BATCH * VIEWS * output / backend.world_size
    # Each rank orthogonalises a share of the blocks' matrices, and sends it to all others.
    muon = others * 12 * DEPTH * WIDTH**2 / backend.world_size if optimizer == "muon" else 0
    if optimizer == "muon":  # The patch embedding is square too, and makes each rank do one more.
        muon += others * WIDTH**2
    return (sent[6] - sent[2]) / 4, NUMBER_BYTES * (gradients + gather + muon)


def bytes_sent(backend):
    """Without what TCP sends twice, as it does whenever a busy machine reorders the packets."""
    backend.host.barrier()
    sent = psutil.net_io_counters(pernic=True)["fabric0"].bytes_sent
    lines = Path("/proc/net/snmp").read_text().splitlines()
    names, counts = (line.split() for line in lines if line.startswith("Tcp:"))
    backend.host.barrier()
    return sent - SEGMENT_BYTES * int(counts[names.index("RetransSegs")])


def nccl_address():
    """The real NCCL opens its bootstrap's socket when it is asked for an id, even with no GPU."""

    def listening():
        return {each.laddr for each in psutil.Process().net_connections() if not each.raddr}

    before = listening()
    torch.cuda.nccl.unique_id()
    (opened,) = listening() - before
    return opened.ip


def measure(backend, pictures):
    results = {name: bytes_of_a_step(backend, pictures, name, **CASES[name]) for name in CASES}
    results["nccl"] = nccl_address()
    Path(f"{socket.gethostname()}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    launch(Job("on_hosts:measure", sys.argv[1], "cpu"), None)
