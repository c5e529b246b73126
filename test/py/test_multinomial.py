"""`multinomial` draws each category as often as its weight says, and refuses what eager does."""

import math

import pytest
import torch

import pipeline
from pipeline.runtime.interpreter import DeviceAssertionError

ROWS = 2048


def sampler(count, replacement, dynamic=None, **options):
    def draw(weights):
        return torch.multinomial(weights, count, replacement)

    options = {"fallback": "error", **options}
    return pipeline.compile(draw, fullgraph=True, dynamic=dynamic, options=options)


def assert_shares(drawn, chances):
    for category, chance in enumerate(chances):
        found = (drawn == category).double().mean()
        assert abs(found - chance) <= 5 * math.sqrt(chance * (1 - chance) / drawn.numel())


@pytest.mark.parametrize(
    ("count", "replacement", "dtype", "scale"),
    [(1, False, torch.float32, 1e37), (4, True, torch.bfloat16, 2.0**-120)],
)
def test_categories_come_as_often_as_their_weights(device, count, replacement, dtype, scale):
    weights = (torch.tensor([0.0, 3, 0, 1, 4, 0], device=device) * scale).to(dtype)
    drawn = sampler(count, replacement)(weights.repeat(ROWS, 1))
    assert drawn.shape == (ROWS, count) and drawn.dtype == torch.int64
    assert_shares(drawn, [0, 3 / 8, 0, 1 / 8, 4 / 8, 0])


def test_without_replacement_each_draw_is_among_those_left(device):
    weights = torch.tensor([2.0, 0, 1, 1], device=device).repeat(ROWS, 1)
    first, second = sampler(2, False)(weights).T
    assert (first != second).all()
    assert_shares(first, [1 / 2, 0, 1 / 4, 1 / 4])
    assert_shares(second, [1 / 3, 0, 1 / 3, 1 / 3])


@pytest.mark.parametrize(
    ("count", "replacement"), [(1, False), pytest.param(3, True, marks=pytest.mark.slow)]
)
def test_one_graph_serves_every_number_of_categories(device, count, replacement):
    draw = sampler(count, replacement, dynamic=True)
    for size in (5, 7):
        with torch.compiler.set_stance("default" if size == 5 else "fail_on_recompile"):
            assert draw(torch.eye(size, device=device)[-1].clone()).tolist() == [size - 1] * count


@pytest.mark.parametrize(("count", "replacement"), [(1, False), (2, False), (2, True)])
def test_weights_that_are_no_distribution_fail_an_assertion(count, replacement):
    draw = sampler(count, replacement, interpret=True)
    for bad in ([1, -1], [0, 0], [1, math.nan], [1, math.inf]):
        with pytest.raises(DeviceAssertionError, match="weights of multinomial"):
            draw(torch.tensor([[1.0, 1.0], bad]))


def test_more_draws_than_categories_raise_eagers_error(device):
    with pytest.raises(RuntimeError, match="cannot sample n_sample"):
        sampler(3, False, fallback="allow")(torch.ones(2, device=device))


def test_nucleus_sampling_draws_from_the_nucleus(device):
    def sample(logits, temperature):
        ranked, order = (logits / temperature).sort(descending=True)
        chances = ranked.softmax(-1)
        kept = chances.masked_fill(chances.cumsum(-1) - chances > 0.7, 0)
        return order.gather(-1, torch.multinomial(kept, 1))

    logits = torch.tensor([0.1, 0.3, 0.1, 0.5], device=device).log().repeat(ROWS, 1) * 0.8
    fast = pipeline.compile(sample, fullgraph=True, options={"fallback": "error"})
    assert_shares(fast(logits, 0.8), [0, 3 / 8, 0, 5 / 8])
