"""Each recipe's step at world size 16, on devices that hold no data.

Both refuse to mix in a CPU tensor, and both raise where the host would read a value.
"""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from simclr import loss
from simclr.config import Config, unflatten
from simclr.data.distortions import COLUMNS
from simclr.data.loader import Views
from simclr.distributed.host import HostChannel
from simclr.distributed.placement import Placement
from simclr.distributed.torch_backend import CudaBackend
from simclr.model.network import Network
from simclr.overrides import compose_request, options_of
from simclr.training import step

WORLD_SIZE, RANK = 16, 13
every_recipe = pytest.mark.parametrize("recipe", options_of("recipe"))


@pytest.fixture(autouse=True)
def gpus(monkeypatch):
    properties = SimpleNamespace(name="none", major=9, total_memory=80 * 2**30)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.cuda, "manual_seed", lambda _: None)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    monkeypatch.setattr("torch.cuda.amp.common.amp_definitely_not_available", lambda: False)
    dist.init_process_group("fake", store=FakeStore(), rank=RANK, world_size=WORLD_SIZE)
    yield
    dist.destroy_process_group()


def build(recipe, *more):
    # Three blocks have all kinds of operation that twelve have, and meta kernels are slow.
    typed = [f"recipe={recipe}", "model.depth=3", "train.compile=false", *more]
    config = unflatten(compose_request(typed).settings, Config)
    with torch.device("meta"):
        return config, Network(config.model, config.projector, 0)


def take_step(config, network, device):
    placement = Placement(rank=RANK, world_size=WORLD_SIZE)
    backend = CudaBackend(placement, HostChannel(), torch.device(device))
    backend.replicate = lambda module: module  # DDP needs real tensors
    views, size = 2 * config.train.batch_size // WORLD_SIZE, config.model.image_size
    learner = step.Learner(network, config, views // 4 + 1, backend, 100)  # two uneven pieces
    batch = Views(
        torch.empty(views, size, size, 3, dtype=torch.uint8, device=device),
        torch.empty(views, COLUMNS, device=device),
        torch.empty(views, learner.patch_drop.patches, dtype=torch.int64, device=device),
    )
    return learner.step(batch, 0, 1e-3)


@pytest.fixture
def on_meta(monkeypatch):
    # Only the check is missing there: the fused kernel itself has a meta version.
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", id)
    return lambda recipe: take_step(*build(recipe, "train.precision=fp32"), "meta")


@every_recipe
def test_a_whole_step_on_meta(on_meta, recipe):
    assert {figure.device.type for figure in on_meta(recipe).values()} == {"meta"}


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (lambda rows: rows * rows.sum().item(), "item"),
        (lambda rows: rows * torch.ones(rows.shape), "device"),
    ],
)
def test_that_step_catches_a_host_sync_and_a_stray_tensor(on_meta, monkeypatch, fault, complaint):
    plain = step.global_nt_xent
    monkeypatch.setattr(step, "global_nt_xent", lambda rows, *rest: plain(fault(rows), *rest))
    with pytest.raises(RuntimeError, match=complaint):
        on_meta("demo")


@every_recipe
def test_a_bf16_step_without_backward_on_fake_cuda(monkeypatch, recipe):
    config, network = build(recipe)
    seen, tf32 = [], []

    def watched_matmul(*arguments):
        tf32.append(torch.backends.cuda.matmul.allow_tf32)
        return torch.matmul(*arguments)

    monkeypatch.setattr(loss, "matmul", watched_matmul)
    network.projector.register_forward_hook(lambda _, __, output: seen.append(output.dtype))

    def backward(*_):  # autograd's engine asks the driver for streams
        tf32.append(torch.backends.cuda.matmul.allow_tf32)
        for parameter in network.parameters():
            parameter.grad = torch.empty_like(parameter) if parameter.requires_grad else None

    monkeypatch.setattr(torch.Tensor, "backward", backward)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        for module in network.modules():
            for held in (module._parameters, module._buffers):
                for name, value in held.items():
                    if value is not None:
                        fake = torch.empty(value.shape, dtype=value.dtype, device="cuda:0")
                        held[name] = fake.requires_grad_(value.requires_grad)
        network.to = lambda *_: network
        figures = take_step(config, network, "cuda:0")
    assert {str(figure.device) for figure in figures.values()} == {"cuda:0"}
    assert seen == [torch.bfloat16] and figures["loss"].dtype == torch.float32
    # Off for the loss, on for the rest of the step, and off again after it.
    assert (tf32[0], tf32[-1], torch.backends.cuda.matmul.allow_tf32) == (False, True, False)
