"""One step's loss and gradients in the plainest way: one process, one pass, torch's BatchNorm."""

import dataclasses
import itertools

import torch
from tiny import SETTINGS
from torch.nn.functional import interpolate

from simclr.config.compose import compose_request
from simclr.config.schema import Config
from simclr.config.settings import unflatten
from simclr.data.augment import augment
from simclr.data.collection import open_splits
from simclr.data.loader import ViewReader
from simclr.data.manifest import build_manifest
from simclr.data.order import Order
from simclr.model.backbone import Network, build_backbone
from simclr.training import throughput
from simclr.training.build import pretraining_task
from simclr.training.step import Learner


def tiny_config(pictures, *more):
    return unflatten(compose_request([*SETTINGS, f"data.root={pictures}", *more]).settings, Config)


def first_batch(config, rows, dtype=torch.float64):
    source = open_splits(build_manifest(config.data), config.data)["train"]
    order = Order(config.seed, len(source), config.train.batch_size)
    return ViewReader(source, order, config.augment, task_of(config).views, dtype)((0, rows))[0]


def task_of(config):
    return pretraining_task(Network(config.model, config.projector, config.seed), config)


def flops_per_image(task, kept=None):
    return sum(throughput.flops_per_image(task, kept))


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


def textbook_several_views(embeddings, temperature):
    """Of (images, views, D). Each partner of a view stands alone against the other images."""
    terms = []
    for image, views in enumerate(embeddings):
        negatives = torch.cat([embeddings[:image], embeddings[image + 1 :]]).flatten(0, 1)
        for view, partner in itertools.permutations(views, 2):
            candidates = torch.cat([partner[None], negatives])
            logits = torch.cosine_similarity(view[None], candidates) / temperature
            terms.append(logits.logsumexp(0) - logits[0])
    return torch.stack(terms).mean()


def features_of_small_views(backbone, images, config):
    """From timm's own model of that size, with the backbone's weights and resampled positions."""
    size = images.shape[-1]
    model = build_backbone(dataclasses.replace(config.model, image_size=size))
    of_class, of_patches = backbone.pos_embed[:, :1], backbone.pos_embed[:, 1:]
    grid = of_patches.mT.unflatten(2, backbone.patch_embed.grid_size)
    grid = interpolate(grid, model.patch_embed.grid_size, mode="bicubic", antialias=True)
    positions = torch.cat([of_class, grid.flatten(2).mT], dim=1)
    weights = dict(backbone.named_parameters()) | {"pos_embed": positions}
    return torch.func.functional_call(model, weights, images)


def plain_step(config):
    network = Network(config.model, config.projector, config.seed).double()
    count = config.train.batch_size
    batch = first_batch(config, range(count))
    images = augment(batch.crops, batch.augmentations, config.augment)
    features = network.backbone(images)
    if config.projector.sees_patches:
        patches = network.backbone.forward_features(images)[:, network.backbone.num_prefix_tokens :]
        features = torch.cat([features, patches.mean(1)], dim=1)
    features = features.unflatten(0, (count, -1))
    if config.views.small:
        images = augment(batch.small_crops, batch.small_augmentations, config.augment)
        small = features_of_small_views(network.backbone, images, config)
        features = torch.cat([features, small.unflatten(0, (count, -1))], dim=1)
    projected = network.projector(features.flatten(0, 1)).unflatten(0, (count, -1))

    def contrast(rows):
        if rows.shape[1] == 2:
            return textbook_nt_xent(rows[:, 0], rows[:, 1], config.loss.temperature)
        return textbook_several_views(rows, config.loss.temperature)

    share = config.loss.backbone_share
    loss = (1 - share) * contrast(projected) + share * contrast(features)
    loss.backward()
    return outcome(network, loss)


def largest_error(actual, expected):
    assert actual.keys() == expected.keys()
    errors = [(actual[name] - expected[name]).abs().max().double() for name in expected]
    return torch.stack(errors).max().item()  # unlike Python's max, this keeps a NaN
