"""torch.compile, the default on a GPU, here on the CPU: with DDP, uneven pieces and dropout."""

import functools

import pytest
import torch
from reference import first_batch, largest_error, learner_on, outcome, tiny_config
from tiny import ADAPT, MULTI_CROP

from simclr.config.compose import compose_request, options_of
from simclr.config.schema import Config
from simclr.config.settings import unflatten
from simclr.data.augment import augment, augment_sparingly
from simclr.data.augment_parameters import COLUMNS
from simclr.distributed.launch.placement import Job
from simclr.distributed.launch.spawn import launch
from simclr.model.backbone import build_backbone
from simclr.model.encoder import Encoder, PatchDrop


def compare(backend, job):
    pictures, more, steps = job
    torch._dynamo.utils.counters.clear()
    outcomes = []
    for wanted in ("false", "true"):
        typed = [f"train.compile={wanted}", "model.drop_path=0.5", "train.precision=fp32"]
        # Wide enough for several of DDP's buckets, which split the graph.
        config = tiny_config(pictures, *typed, *more, "model.width=256")
        learner = learner_on(backend, config, 4)
        views = first_batch(config, range(6 * backend.rank, 6 * backend.rank + 6), torch.float32)
        for step in steps:  # DDP rearranges its buckets after its first
            loss = learner.step(views, step, lr=0)["loss"]
        outcomes.append(outcome(learner.network, loss))
    counters = torch._dynamo.utils.counters
    return largest_error(*outcomes), counters["stats"]["unique_graphs"]


@pytest.mark.parametrize(
    ("more", "steps"), [(["model.patch_drop=0.5", *MULTI_CROP], [0, 1]), (ADAPT, [3, 4, 5])]
)
def test_a_compiled_step_matches_the_plain_one(pictures, more, steps):
    # The watchdog hears nothing while the graphs compile, which takes minutes on a busy host.
    job = Job("test_compiled:compare", [str(pictures), more, steps], "cpu", timeout=1800)
    error, graphs = launch(job, 2)
    assert graphs >= 4 and error < 1e-4


@pytest.mark.parametrize("recipe", options_of("recipe"))
@pytest.mark.parametrize("checkpointing", [False, True])
def test_each_recipes_backbone_and_augmentation_are_one_graph_each(recipe, checkpointing):
    config = unflatten(compose_request([f"recipe={recipe}", "model.depth=2"]).settings, Config)
    backbone, size = build_backbone(config.model), config.model.image_size
    backbone.set_grad_checkpointing(checkpointing)
    torch._dynamo.reset()
    whole = functools.partial(torch.compile, fullgraph=True, dynamic=False, backend="eager")
    crops = torch.zeros(2, size, size, 3, dtype=torch.uint8)
    images = whole(augment)(crops, torch.ones(2, COLUMNS), config.augment, [0] * 3, [1] * 3)
    encode = whole(Encoder(backbone))
    for kept in PatchDrop.of(backbone, config.model.patch_drop, config.model.image_size).counts():
        patches = kept and torch.arange(kept).expand(2, -1)
        with torch.autocast("cpu", torch.bfloat16):
            torch.testing.assert_close(encode(images, patches), Encoder(backbone)(images, patches))


@pytest.mark.parametrize(("bands", "columns"), [(5, 10), (3, COLUMNS)])
def test_floats_are_augmented_in_one_graph(bands, columns):
    arguments = torch.rand(2, 8, 8, bands), torch.rand(2, columns), Config().augment
    statistics = [0.5] * bands, [0.1] * bands
    compiled = torch.compile(augment, fullgraph=True, dynamic=False)
    expected = augment(*arguments, *statistics)
    torch.testing.assert_close(compiled(*arguments, *statistics), expected, rtol=0, atol=1e-4)


def test_that_check_catches_a_graph_break():
    crops, packed = torch.zeros(2, 8, 8, 3, dtype=torch.uint8), torch.ones(2, COLUMNS)
    branching = torch.compile(augment_sparingly, fullgraph=True, backend="eager")
    with pytest.raises(torch._dynamo.exc.TorchDynamoException):
        branching(crops, packed, config=Config().augment)
