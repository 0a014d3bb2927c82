import math

import pytest
import torch
from reference import textbook_nt_xent

import simclr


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
