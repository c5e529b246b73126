"""Exported programs at dynamic sizes of 0 and 1, which tracing takes never to occur."""

import itertools

import pytest
import torch
from helpers import assert_equal
from torch.export import Dim

import pipeline

STRICT = {"fallback": "error"}


def with_dynamic_rows(model, device, **limits):
    rows = {0: Dim("rows", max=64, **limits)}
    return pipeline.export(model, (torch.randn(6, 4, device=device),), None, [rows], options=STRICT)


def reloaded(program, folder):
    program.save(folder / "program")
    return pipeline.load(folder / "program")


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: x[:2].sum(0), id="slice"),
        pytest.param(lambda x: x.squeeze(0).relu(), id="squeeze"),
        pytest.param(lambda x: x * 2 if x.shape[0] > 1 else x * 3, id="branch"),
        pytest.param(lambda x: x.t().contiguous().mul_(2), id="copy"),
    ],
)
def test_each_size_gives_eagers_result(function, device):
    program = with_dynamic_rows(function, device)
    for rows in (3, 2, 1, 0):
        ours = torch.randn(rows, 4, device=device)
        eagers = ours.clone()
        torch.testing.assert_close((program(ours), ours), (function(eagers), eagers))


def test_a_size_at_which_eager_raises_is_refused(device, tmp_path):
    program, x = with_dynamic_rows(lambda x: x[1] * 2, device), torch.randn(2, 4, device=device)
    for each in (program, reloaded(program, tmp_path)):
        assert_equal(each(x), x[1] * 2)
        with pytest.raises(ValueError, match=r"dimension 0 of input 'x' is 1: .*IndexError"):
            each(x[:1])


def test_no_size_lets_a_read_pass_the_end(device):
    program = with_dynamic_rows(lambda x: x.select(0, 3) * 2, device)
    x = torch.randn(4, 4, device=device)
    assert_equal(program(x), x[3] * 2)
    for rows in range(4):
        with pytest.raises(ValueError, match="dimension 0 of input 'x'"):
            program(x[:rows])


@pytest.mark.parametrize("function", [lambda x: x.max(0), lambda x: x.min()], ids=["max", "min"])
def test_an_extreme_of_nothing_is_refused(function, device):
    program, x = with_dynamic_rows(function, device), torch.randn(2, 4, device=device)
    torch.testing.assert_close(program(x), function(x))
    with pytest.raises(ValueError, match=r"is 0: .*need an element"):
        program(x[:0])


@pytest.mark.parametrize("least", [1, 2])
def test_a_size_below_the_declared_range_is_refused(least, device):
    program, x = with_dynamic_rows(lambda x: x + 1, device, min=least), torch.ones(2, 4).to(device)
    assert_equal(program(x[:least]), x[:least] + 1)
    with pytest.raises(ValueError, match=rf">= {least}, but .*dimension 0 of input 'x'"):
        program(x[: least - 1])


def test_two_sizes_in_a_saved_program(device, tmp_path):
    def function(x, *, y):
        return (x[:, None] + y).flatten(0, 1)[1:].squeeze(0) * 2

    def rows(count):
        return torch.randn(count, 4, device=device)

    shapes = {"x": {0: Dim("n", max=8)}, "y": {0: Dim("m", min=1, max=8)}}
    program = pipeline.export(function, (rows(6),), {"y": rows(5)}, shapes, options=STRICT)
    loaded = reloaded(program, tmp_path)
    for n, m in itertools.product((0, 1, 3), (1, 4)):
        x, y = rows(n), rows(m)
        assert_equal(loaded(x, y=y), function(x, y=y))
    with pytest.raises(ValueError, match="<= 8"):
        loaded(rows(1), y=rows(9))


def test_a_size_that_is_derived_from_a_small_one(device):
    def function(x):
        return x[2:4].sum(0)

    x = torch.randn(8, 4, device=device)
    program = pipeline.export(function, (x,), None, [{0: 2 * Dim("half", max=8)}], options=STRICT)
    for rows in (0, 2, 4):
        assert_equal(program(x[:rows]), function(x[:rows]))
    with pytest.raises(ValueError, match="dimension 0 of input 'x' is 3"):
        program(x[:3])


def test_a_view_of_a_written_empty_input_is_another_object(device):
    program = with_dynamic_rows(lambda x: (x.relu_(), x.squeeze(1)), device)
    written, view = program(torch.ones(0, 4, device=device))
    assert view is not written and view.shape == written.shape == (0, 4)


class Total(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full((4,), 2.0))
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        self.total += x.sum(0)
        return self.total * self.weight * (1 if self.training else -1)


def test_all_sizes_share_the_state_of_the_model_as_it_was_exported(device, tmp_path):
    model = Total()
    program = with_dynamic_rows(model, "cpu")
    model.eval().double()
    for each in (reloaded(program, tmp_path), program):
        results = [each(torch.ones(rows, 4, device=device))[0].item() for rows in (1, 3, 0, 1)]
        assert results == [2, 8, 8, 10]


def test_a_small_size_is_compiled_under_the_modes_of_the_export(device):
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16):
        model, x = torch.nn.Linear(4, 4, device=device), torch.randn(1, 4, device=device)
        program, expected = with_dynamic_rows(model, device, min=1), model(x)
    torch.testing.assert_close(program(x), expected, atol=0.05, rtol=0)
