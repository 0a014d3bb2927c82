"""torch.compile, the default on a GPU, here on the CPU: with DDP, uneven pieces and dropout."""

import torch
from reference import first_batch, largest_error, outcome, tiny_config

from simclr.distributed.launch import Job, launch
from simclr.model.network import Network
from simclr.training.step import Learner


def compare(backend, pictures):
    torch._dynamo.utils.counters.clear()
    outcomes = []
    for wanted in ("false", "true"):
        typed = [f"train.compile={wanted}", "model.drop_path=0.5", "train.precision=fp32"]
        config = tiny_config(pictures, *typed)
        learner = Learner(Network(config.model, config.projector, 0), config, 4, backend)
        views = first_batch(config, range(6 * backend.rank, 6 * backend.rank + 6), torch.float32)
        for step in range(2):  # DDP rearranges its buckets after the first
            loss = learner.step(views, step, lr=0)["loss"]
        outcomes.append(outcome(learner.network, loss))
    counters = torch._dynamo.utils.counters
    return largest_error(*outcomes), counters["stats"]["unique_graphs"]


def test_a_compiled_step_matches_the_plain_one(pictures):
    error, graphs = launch(Job("test_compiled:compare", str(pictures), "cpu"), 2)
    assert graphs >= 4 and error < 1e-4
