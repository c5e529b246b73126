"""What an exported program's outputs share with its inputs, in the example's strides and others."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils import _pytree as pytree

import pipeline
from pipeline.errors import UnsupportedError

STRICT = {"fallback": "error"}
LAYOUTS = {
    "contiguous": lambda memory: memory[:16].view(4, 4),
    "transposed": lambda memory: memory[:16].view(4, 4).t(),
    "with gaps": lambda memory: memory.view(4, 8)[:, 2:6],
}


def effects(function, layout, device):
    """The results and the input's memory, after the call and after a write to each result."""
    memory = torch.arange(32.0, device=device)
    results = pytree.tree_leaves(function(LAYOUTS[layout](memory)))
    seen = [[x.clone() for x in (memory, *results)]]
    for result in results:
        result.add_(1)
        seen.append([x.clone() for x in (memory, *results)])
    return seen


def export(function, layout, device):
    example = LAYOUTS[layout](torch.ones(32, device=device))
    return pipeline.export(function, (example,), options=STRICT)


def write_through_a_view(x):
    return x[0].mul_(2), x


def write_a_copy(x):
    y = x * 2
    x.copy_(y)
    return y


def write_a_temporary_or_its_copy(x):
    y = x * 2
    y.contiguous().add_(1)
    return y


def write_after_a_reshape(x):
    y = x.reshape(-1)
    x.add_(1)
    return y * 2


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: x.mul_(2), id="the written input"),
        pytest.param(lambda x: x.mul_(2).unbind(1)[1:3], id="views of it"),
        pytest.param(lambda x: (x, x[1:], x.diagonal(), x.t()[1:3, ::2]), id="views"),
        pytest.param(lambda x: x.data.mul_(2)[1], id="data"),
        pytest.param(lambda x: (x + 1, x + 1, x.clone()), id="equal values"),
        pytest.param(lambda x: x.contiguous().reshape(-1) * 2, id="a copy that is only read"),
        pytest.param(lambda x: (x * 2).flatten().add_(1), id="a copy of a dead value"),
        write_through_a_view,
        write_a_copy,
    ],
)
def test_any_strides_give_eagers_sharing(function, device):
    program = export(function, "contiguous", device)
    for layout in LAYOUTS:
        ours, eagers = (effects(each, layout, device) for each in (program, function))
        torch.testing.assert_close(ours, eagers)


@pytest.mark.parametrize("layouts", [("contiguous", "transposed"), ("transposed", "contiguous")])
@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: x.contiguous().mul_(2), id="contiguous"),
        pytest.param(lambda x: x.flatten(), id="flatten"),
        pytest.param(lambda x: x.as_strided((2, 2), (1, 4)) * 2, id="as_strided"),
        pytest.param(lambda x: x * (2 if x.is_contiguous() else 3), id="is_contiguous"),
        write_a_temporary_or_its_copy,
        write_after_a_reshape,
    ],
)
def test_other_strides_are_refused_where_they_show(function, layouts, device):
    traced, other = layouts
    program = export(function, traced, device)
    torch.testing.assert_close(effects(program, traced, device), effects(function, traced, device))
    with pytest.raises(ValueError, match="input 'x' must have the strides"):
        effects(program, other, device)


def test_a_view_of_a_whole_tensor_is_another_object(device, tmp_path):
    def function(x):
        y = x + 1
        return x.mul_(2), x.squeeze(0), y, y, y.view_as(y)

    program, x = export(function, "contiguous", device), torch.ones(4, 4, device=device)
    program.save(tmp_path / "program")
    for each in (program, pipeline.load(tmp_path / "program")):
        written, squeezed, y, same, view = each(x)
        assert written is x and squeezed is not x and same is y and view is not y
        assert squeezed.is_set_to(x) and view.is_set_to(y)


def test_autograd_sees_a_write_to_a_returned_input_of_other_strides(device):
    program = pipeline.export(lambda x: (x, x * 2), (torch.ones(1, 4, device=device),))
    x = torch.ones(4, 1, device=device).t()
    loss = (x * torch.ones_like(x, requires_grad=True)).sum()
    program(x)[0].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_loaded_program_does_the_same(device, tmp_path):
    def function(x, y):
        return x.mul_(2)[1], y.as_strided((2,), (1,), 1)

    x, y = torch.ones(4, 4, device=device), torch.arange(9.0, device=device)
    pipeline.export(function, (x, y[:4]), options=STRICT).save(tmp_path / "program")
    loaded = pipeline.load(tmp_path / "program")
    column, pair = loaded(x.t(), y[:4])
    column.zero_()
    assert x[0].tolist() == [2, 0, 2, 2] and pair.tolist() == [1, 2]
    for other, message in [(y[:8:2], "must have the strides"), (y[4:8], "storage offset 0, not 4")]:
        with pytest.raises(ValueError, match=message):
            loaded(x, other)


def test_an_assignment_leaves_the_old_buffer_as_it_was(device):
    class Delay(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("last", torch.zeros(4, device=device))

        def forward(self, x):
            old, self.last = self.last, self.last + x
            return old, self.last

    x, model = torch.ones(4, device=device), Delay()
    program = pipeline.export(Delay(), (x,), options=STRICT)
    torch.testing.assert_close([program(x) for _ in range(3)], [model(x) for _ in range(3)])


def test_what_a_call_could_not_repeat_is_refused_at_export():
    x = torch.ones(8, 4)[:4]
    with pytest.raises(UnsupportedError, match="reaches outside input 'x'"):
        pipeline.export(lambda x: x.as_strided((20,), (1,)) * 2, (x,))
    with pytest.raises(UnsupportedError, match="changes the shape or strides of 'x'"):
        pipeline.export(lambda x: x.t_() * 2, (x,))
    with pytest.raises(UnsupportedError, match=r"assignment to a tensor's \.data"):
        pipeline.export(lambda x: setattr(x, "data", x + 1), (x,))


def test_a_buffer_that_is_written_through_another_object(device):
    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.cache = SimpleNamespace(total=torch.zeros(3, device=device))
            self.register_buffer("total", self.cache.total)

        def forward(self, x):
            self.cache.total.add_(x)
            return self.total * 2

    model, x = Counting(), torch.arange(3.0, device=device)
    program = pipeline.export(model, (x,), options={"fallback": "error"})
    assert not model.total.any()
    torch.testing.assert_close([program(x), program(x), model.total], [2 * x, 4 * x, 2 * x])


def return_the_source(a, b, c):
    a.copy_(b)
    return b, b[0], a


def copy_to_both(a, b, c):
    new = c * 2
    return a.copy_(new), b.copy_(new)[1], new


def copy_and_then_write_the_source(a, b, c):
    b.copy_(a)
    return b, a.add_(c)


def broadcast_and_round(a, b, c):
    return a.copy_(c[1]).sum(), b.copy_(c.double() / 3).double() * 3 - c


def swap(a, b, c):
    old = a.clone()
    return a.copy_(b)[0], b.copy_(old), old


@pytest.mark.parametrize(
    "function",
    [return_the_source, copy_to_both, copy_and_then_write_the_source, broadcast_and_round, swap],
)
def test_a_buffer_stays_apart_from_what_is_copied_into_it(function, device):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = (
                torch.nn.Buffer(torch.full((4,), n, device=device)) for n in (1.0, 2.0)
            )

        def forward(self, x):
            return function(self.a, self.b, x[0])

    program = pipeline.export(Model(), (torch.ones(4, 4, device=device),), options=STRICT)
    model = Model()
    for _ in range(2):
        torch.testing.assert_close(*(effects(x, "contiguous", device) for x in (program, model)))
