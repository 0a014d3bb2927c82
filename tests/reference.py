"""One step's loss and gradients in the plainest way: one process, one pass, torch's BatchNorm."""

import torch
from tiny import SETTINGS

from simclr.config.compose import compose_request
from simclr.config.schema import Config
from simclr.config.settings import unflatten
from simclr.data.augment import augment
from simclr.data.loader import ViewReader
from simclr.data.order import Order
from simclr.data.sources.index import build_index, open_index
from simclr.data.views import ViewSpec
from simclr.model.backbone import Network
from simclr.model.spec import ModelSpec
from simclr.training.build import pretraining_task
from simclr.training.step import Learner


def tiny_config(pictures, *more):
    return unflatten(compose_request([*SETTINGS, f"data.root={pictures}", *more]).settings, Config)


def first_batch(config, rows, dtype=torch.float64):
    source = open_index(build_index(config.data), config.data)["train"]
    order = Order(config.seed, len(source), config.train.batch_size)
    size = config.model.image_size
    patches = (size // config.model.patch_size) ** 2 if config.model.patch_drop else 0
    views = ViewSpec(2, ModelSpec.of_run(config).model_input, patches)
    return ViewReader(source, order, config.augment, views, dtype)((0, rows))[0]


def task_of(config):
    return pretraining_task(Network(config.model, config.projector, config.seed), config)


def learner_on(backend, config, micro_batch_size):
    task = task_of(config)
    sizes = dict.fromkeys(task.patch_drop.counts(), micro_batch_size)
    return Learner(task, config, sizes, 20, backend)


def textbook_nt_xent(view_a, view_b, temperature):
    """Equation 1 of the SimCLR paper, a term at a time."""
    views, count = torch.cat([view_a, view_b]), len(view_a)
    terms = []
    for i, view in enumerate(views):
        scores = (torch.cosine_similarity(view[None], views) / temperature).exp()
        others = sum(score for k, score in enumerate(scores) if k != i)
        terms.append(-torch.log(scores[(i + count) % (2 * count)] / others))
    return torch.stack(terms).mean()


def outcome(network, loss):
    gradients = {name: p.grad for name, p in network.named_parameters() if p.requires_grad}
    values = {"loss": loss, **gradients, **dict(network.named_buffers())}
    return {name: value.detach().cpu().clone() for name, value in values.items()}


def plain_step(config):
    network = Network(config.model, config.projector, config.seed).double()
    images = augment(*first_batch(config, range(config.train.batch_size))[:2], config.augment)
    features = network.backbone(images)
    share = config.loss.backbone_share
    loss = sum(
        weight * textbook_nt_xent(rows[0::2], rows[1::2], config.loss.temperature)
        for weight, rows in [(1 - share, network.projector(features)), (share, features)]
    )
    loss.backward()
    return outcome(network, loss)


def largest_error(actual, expected):
    assert actual.keys() == expected.keys()
    errors = [(actual[name] - expected[name]).abs().max().double() for name in expected]
    return torch.stack(errors).max().item()  # unlike Python's max, this keeps a NaN
