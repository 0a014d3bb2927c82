import math

import pytest
import torch
from reference import textbook_nt_xent, textbook_several_views
from tiny import single_process
from torch.utils._python_dispatch import TorchDispatchMode

import simclr
from simclr.loss import TILE_ROWS, global_nt_xent


def views(dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(6, 5, generator=generator).to(dtype).requires_grad_() for _ in range(2)]


def test_value_and_gradient_follow_the_paper():
    pair = views()
    ours, textbook = simclr.nt_xent(*pair, 0.3), textbook_nt_xent(*pair, 0.3)
    torch.testing.assert_close(ours, textbook, rtol=0, atol=1e-12)
    torch.testing.assert_close(
        torch.autograd.grad(ours, pair), torch.autograd.grad(textbook, pair), rtol=0, atol=1e-12
    )


def test_equal_embeddings_give_the_chance_level():
    same = torch.ones(6, 5)
    assert simclr.nt_xent(same, same, 0.1).item() == pytest.approx(math.log(11))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_zero_rows_and_a_low_temperature_stay_finite(dtype):
    view_a, view_b = views(dtype)
    view_a.data[:2] = 0
    loss = simclr.nt_xent(view_a, view_b, 0.01)
    loss.backward()
    assert loss.dtype == torch.float32
    assert loss.isfinite() and view_a.grad.isfinite().all() and view_b.grad.isfinite().all()


def test_autocast_does_not_lower_the_precision():
    pair = views(torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        inside = simclr.nt_xent(*pair, 0.1)
    assert inside == simclr.nt_xent(*pair, 0.1)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"\(3, 2\) and \(4, 2\)"):
        simclr.nt_xent(torch.ones(3, 2), torch.ones(4, 2), 0.1)
    with pytest.raises(ValueError, match="temperature"):
        simclr.nt_xent(torch.ones(3, 2), torch.ones(3, 2), 0)


def plain_nt_xent(view_a, view_b, temperature):
    rows = torch.nn.functional.normalize(torch.cat([view_a, view_b]))
    logits = (rows @ rows.T / temperature).masked_fill(torch.eye(len(rows)).bool(), -torch.inf)
    return torch.nn.functional.cross_entropy(logits, torch.arange(len(rows)).roll(len(view_a)))


@pytest.mark.parametrize("images", [1, 128, 301])  # one pair, one whole tile, and a ragged third
@pytest.mark.parametrize("temperature", [0.01, 0.5])
def test_tiles_give_the_plain_value_and_gradient(images, temperature):
    pair = torch.randn(2, images, 8, dtype=torch.float64, requires_grad=True)
    ours, plain = (3 * loss(*pair, temperature) for loss in (simclr.nt_xent, plain_nt_xent))
    with torch.no_grad():
        assert 3 * simclr.nt_xent(*pair, temperature) == ours
    outcomes = [(loss, torch.autograd.grad(loss, pair)) for loss in (ours, plain)]
    torch.testing.assert_close(*outcomes, rtol=0, atol=1e-12)


def test_no_tensor_grows_with_the_square_of_the_batch():
    class Largest(TorchDispatchMode):
        numbers = 0

        def __torch_dispatch__(self, function, _, arguments=(), keywords=None):
            result = function(*arguments, **(keywords or {}))
            self.numbers = max(self.numbers, result.numel() if torch.is_tensor(result) else 0)
            return result

    with Largest() as largest:
        simclr.nt_xent(*torch.randn(2, 1000, 8, requires_grad=True)).backward()
    assert largest.numbers == TILE_ROWS * 2000


def test_the_views_and_a_learned_temperature_get_their_gradients():
    arguments = *views(), torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(simclr.nt_xent, arguments)


def test_only_a_partner_that_is_strictly_nearest_counts_as_found():
    rows = torch.tensor([[1.0, 0], [1, 0.1], [0, 1], [-1, 0], [0.1, 1], [0, -1]])
    assert global_nt_xent(rows, 0.1, single_process()).pair_accuracy == pytest.approx(2 / 6)
    assert global_nt_xent(torch.ones(6, 2), 0.1, single_process()).pair_accuracy == 0


# At 0.001, one partner's logit lies so far below another's that its exponential underflows.
@pytest.mark.parametrize("temperature", [0.2, 0.001])
@pytest.mark.parametrize(("images", "count"), [(4, 2), (5, 3), (TILE_ROWS // 7 + 1, 7), (1, 3)])
def test_several_views_follow_a_plain_version(images, count, temperature):
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(images, count, 5, generator=generator, dtype=torch.float64)
    rows.requires_grad_()
    ours = global_nt_xent(rows.flatten(0, 1), temperature, single_process(), count).loss
    plain = textbook_several_views(rows, temperature)
    torch.testing.assert_close(ours, plain, rtol=0, atol=1e-10)
    gradients = [torch.autograd.grad(loss, rows)[0] for loss in (ours, plain)]
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-10)


def test_each_partner_is_found_or_not_whatever_the_others_do():
    # The last view of the first image lies among those of the second.
    angles = torch.tensor([0, 0.1, 2.5, 3, 3.1, 3.2])
    rows = torch.stack([angles.cos(), angles.sin()], dim=1)
    assert global_nt_xent(rows, 0.1, single_process(), 3).pair_accuracy == pytest.approx(10 / 12)
