"""Programs whose result depends on which tensors share memory, and on what writes to it."""

import itertools

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from helpers import check, check_steps, recording

import pipeline

attend = F.scaled_dot_product_attention


@pytest.fixture
def randn(device):
    return lambda *shape, grad=False: torch.randn(shape, device=device, requires_grad=grad)


@triton.jit
def _add_to(target, source, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    tl.store(target + at, tl.load(target + at) + tl.load(source + at))


@triton.jit
def _fill_both(x, first, second, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    value = tl.load(x + at)
    tl.store(first + at, value + 1)
    tl.store(second + at, value * 2)


@torch.library.triton_op("test_aliasing::add_to", mutates_args=["target"])
def through_a_kernel(target: torch.Tensor, source: torch.Tensor) -> None:
    torch.library.wrap_triton(_add_to)[(1,)](target, source, target.numel())


@torch.library.triton_op("test_aliasing::fill_both", mutates_args=())
def fill_both(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    first, second = torch.zeros_like(x), torch.zeros_like(x)
    torch.library.wrap_triton(_fill_both)[(1,)](x, first, second, 8)
    return first, second


# What eager runs where there is no GPU.
through_a_kernel.register_kernel("cpu")(lambda target, source: through_foreach(target, source))
fill_both.register_kernel("cpu")(lambda x: (x + 1, x * 2))


@torch.library.custom_op("test_aliasing::shift", mutates_args=["target"])
def through_a_custom_op(target: torch.Tensor, source: torch.Tensor) -> None:
    target += source


@torch.library.custom_op("test_aliasing::shift_both", mutates_args=["first", "second"])
def shift_both(x: torch.Tensor, first: torch.Tensor, second: torch.Tensor) -> None:
    first += x
    second -= x


def through_foreach(target, source):
    torch._foreach_add_([target], [source])


def through_eval_dropout(target, source):
    F.dropout(target, 0.5, training=False).add_(source)


def through_data(target, source):
    target.data.add_(source)


def through_out(target, source):
    torch.add(source, 1, out=target)


def through_a_view(target, source):
    target.flatten().split(2)[1][:] = source.flatten()[:2]


def through_an_activation(target, source):
    F.hardtanh(target, 0.25, 0.5, True)


def through_running_statistics(target, source):
    rows = torch.stack([source.flatten(), source.flatten() * 3])
    F.batch_norm(rows, target.view(-1), rows[0] * 0 + 1, training=True)


@torch.compiler.allow_in_graph
def through_an_opaque_function(target, source):
    torch._foreach_add_([target], [source])
    return source


def by_assigning_data(target, source):
    target.data = source.clone()


WRITES = [
    *(through_foreach, through_eval_dropout, through_data, through_out, through_a_view),
    *(through_an_activation, through_running_statistics, through_an_opaque_function),
    *(through_a_kernel, through_a_custom_op),
]


# Equal values in memory of their own


def test_equal_allocations_that_are_written_stay_apart(randn):
    def fn(x):
        first, second = torch.zeros_like(x), torch.zeros_like(x)
        shift_both(x, first, second)
        return first - 2 * second, fill_both(x)

    check_steps(lambda fn: fn(randn(8)), fn, fallback="allow")


def test_equal_allocations_assigned_to_data_share_no_memory(randn):
    def fn(a, b, x):
        a.data = torch.zeros_like(x)
        b.data = torch.zeros_like(x)
        return x + 1

    def steps(fn):
        a, b = randn(4), randn(4)
        fn(a, b, randn(4))
        a.add_(1)
        return a, b

    check_steps(steps, fn, fallback="allow")


# Identity


@pytest.mark.parametrize("grad", [False, True])
def test_outputs_are_one_object_and_share_memory_where_eagers_do(randn, grad):
    def fn(x):
        y, z = x.sin(), x.cos()
        aliases = y, y.detach(), y.detach(), y.view(4, 4), y[1:], y[1:], z.t(), z.t(), z.t().t()
        return *aliases, x.sin(), x.sin(), x.clone(), x * 1, x.detach(), x[:], x.contiguous()

    def steps(fn):
        tensors = [x := randn(4, 4, grad=grad), *fn(x)]
        pairs = list(itertools.combinations(tensors, 2))
        return [(a is b, a.untyped_storage() is b.untyped_storage()) for a, b in pairs], tensors

    check_steps(steps, fn)


@pytest.mark.parametrize("grad", [False, True])
def test_detached_outputs_get_their_own_gradients(randn, grad):
    def fn(x):
        y = x.sin()
        return y.sum(), y.detach(), y.detach(), y.detach()

    def steps(fn):
        _, a, b, constant = fn(randn(4, grad=grad))
        (a.requires_grad_() * 2 + b.requires_grad_() * constant).sum().backward()
        return a.grad, b.grad, constant.requires_grad

    check_steps(steps, fn)


def pairs(x):
    return torch.view_as_complex(x.view(x.shape[0], -1, 2))


def transposed_in_place(y, x):
    row = y[0]
    return y.t_(), y[0], row


def given_a_gradient(y, x):
    z = (y := torch.zeros_like(x)).t().detach().add_(x * x)
    return z[1:], z[:2], y


def given_a_gradient_whole(y, x):
    return (y := torch.zeros_like(x)).detach().add_(x * x)[1:], y


RETURNED_VIEWS = {
    "beside its detached twin": lambda y, x: (y.t(), y.t().detach(), y[1:], y.detach()[1:]),
    "of a base that is transposed": transposed_in_place,
    "of a detached view": given_a_gradient,
    "of a detached tensor": given_a_gradient_whole,
    "in another dtype": lambda y, x: (y, x.detach().view(x.shape[0], -1).view(torch.float64)),
    "as complex": lambda y, x: (y, pairs(y), pairs(x), pairs(x).conj(), pairs(y).conj().imag),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", RETURNED_VIEWS)
def test_a_returned_view_has_eagers_values_and_gradient(randn, name, dynamic):
    def steps(fn):
        results = []
        for _ in range(2):  # the second graph comes from the cache
            torch._dynamo.reset()
            outputs = fn(x := randn(4, 4, grad=True))
            loss = sum((y * y).sum().abs() for y in outputs if y.requires_grad)
            results += [*outputs, [y.requires_grad for y in outputs], torch.autograd.grad(loss, x)]
        return results

    check_steps(steps, lambda x: RETURNED_VIEWS[name](x * 2, x), dynamic)


def test_a_written_input_that_overlaps_another_is_returned_as_it_is(randn):
    def steps(fn):
        whole = randn(3, 6)
        return fn(whole[1:], whole), whole

    check_steps(steps, lambda a, b: (a.add_(1), b * 2))


@pytest.mark.parametrize("is_later", [False, True])
def test_autograd_sees_a_write_to_inputs_that_overlap_and_are_no_views(randn, is_later):
    fn, x = pipeline.compile(lambda a, b: (a.add_(1)[1:], b * 2), fullgraph=True), randn(4)
    part, _ = fn(x, x.detach())
    loss = (x * randn(4, grad=True)).sum()
    part.zero_() if is_later else fn(x, x.detach())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("is_later", [False, True])
def test_a_written_weight_that_overlaps_an_input_is_returned_itself(device, is_later):
    fn = pipeline.compile(lambda x, w: (w.mul_(2), w[:2], x + 1), fullgraph=True)
    w = torch.ones(4, device=device, requires_grad=True)
    with torch.no_grad():
        if is_later:
            fn(torch.ones_like(w), w)
        whole, part, _ = fn(w.detach(), w)
    assert whole is w and part.requires_grad
    loss = (w * w).sum()
    part.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_autograd_sees_a_write_through_another_output(randn):
    y, row = pipeline.compile(lambda x: ((y := x.sin()), y[0]), fullgraph=True)(randn(2, 4))
    loss = (y * randn(4, grad=True)).sum()
    row.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_two_gradients_share_no_memory(randn):
    def steps(fn):
        a, b = randn(16, grad=True), randn(4, 4, grad=True)
        for _ in range(2):
            fn(a, b).backward()
        return a.grad, b.grad

    check_steps(steps, lambda a, b: (a.view(4, 4) + b).sin().sum())


# Attention


@pytest.mark.parametrize("write", WRITES)
def test_attention_sees_a_write_to_its_mask_or_to_repeated_keys(randn, device, write):
    def fn(q, k, bias, change):
        mask = torch.zeros(4, 4, device=device)
        keys = k.repeat_interleave(2, 1)
        write(mask, bias)
        write(k, change)
        return attend(q, q, q, mask), attend(q, keys, keys)

    def steps(fn):
        return fn(randn(1, 4, 4, 8), randn(1, 2, 4, 8), randn(4, 4), randn(1, 2, 4, 8))

    check_steps(steps, fn, fallback="allow")


def test_grouped_attention_reads_the_keys_that_were_repeated(randn):
    def fn(q, k, change):
        wide = k[:, :, None].expand(1, 2, 2, 4, 8)
        keys = k.repeat_interleave(2, 1)
        by_assigning_data(k, change)
        values = wide.reshape(1, 4, 4, 8)
        return attend(q, keys, keys), attend(q, values, values)

    steps = lambda fn: fn(*(randn(1, heads, 4, 8) for heads in (4, 2, 2)))  # noqa: E731
    check_steps(steps, fn, fallback="allow")


def test_grouped_attention_when_the_keys_overlap_a_written_input_later(randn):
    def fn(q, k, other):
        keys = k.repeat_interleave(2, 1)
        other.add_(1)
        return attend(q, keys, keys)

    def steps(fn):
        q, k = randn(1, 4, 4, 8), randn(1, 2, 4, 8)
        return fn(q, k, k.clone()), fn(q, k, k[:])

    check_steps(steps, fn)


# Inputs that overlap


@pytest.mark.parametrize("write", WRITES)
def test_a_written_input_may_overlap_another_in_a_later_call(randn, write):
    def fn(a, b, change):
        write(a, change)
        return a + b.flip(0)

    def steps(fn):
        fn(randn(4), randn(4), randn(4))
        a = randn(4)
        return fn(a, a[:], randn(4)), a

    check_steps(steps, fn, fallback="allow")


@pytest.mark.parametrize("grad", [False, True])
def test_a_written_input_may_overlap_a_parameter_in_a_later_call(randn, grad):
    def fn(x, weight):
        x.add_(1)
        return x + weight

    @torch.set_grad_enabled(grad)
    def steps(fn):
        weight = torch.nn.Parameter(randn(4))
        fn(randn(4), weight)
        return fn(weight.detach(), weight), weight

    for _ in range(2):  # the second graph comes from the cache
        torch._dynamo.reset()
        check_steps(steps, fn, fallback="allow" if grad else "error")


@pytest.mark.parametrize("alias", [lambda weight: weight, torch.detach])
def test_a_written_input_may_be_one_of_many_weights_in_a_later_call(randn, alias):
    def fn(x, weights):
        x.add_(1)
        return x + sum(weights).flip(0)

    @torch.no_grad()
    def steps(fn):
        x, *weights = (torch.nn.Parameter(randn(4)) for _ in range(12))
        return fn(alias(x), weights), fn(alias(weights[5]), weights), weights

    check_steps(steps, fn)


def update_then_read(a, b):
    a.add_(1)
    return b * 2


@pytest.mark.parametrize("dynamic", [False, True])
def test_inputs_of_one_storage_may_move_or_part(randn, dynamic):
    def steps(fn):
        whole = randn(8, 2, 4)
        results = [fn(whole[a : a + 2, :, ::2], whole[b, 0, ::3]) for a, b in [(0, 4), (2, 7)]]
        return results, fn(randn(2, 2, 4)[:, :, ::2], randn(4)[::3]), whole

    check_steps(steps, update_then_read, dynamic=dynamic)


def test_overlaps_that_tracing_refuses_go_to_pytorch(randn):
    def steps(fn):
        a = randn(4)
        return fn(a, a.view(torch.int32)), fn(a, a.clone().view(torch.int32)), a

    with recording() as record:
        check_steps(steps, update_then_read, fallback="allow")
    assert len(record.graphs) == 1


def test_a_written_parameter_within_a_larger_storage_overlaps_an_input(randn):
    @torch.no_grad()
    def steps(fn):
        weight = torch.nn.Parameter(randn(9)[:4])
        return fn(weight, weight.detach()), weight

    check_steps(steps, update_then_read, fallback="allow")


def test_a_returned_view_of_overlapping_inputs_does_not_take_their_whole_storage(randn):
    def fn(a, b):
        a.add_(1)
        return b[-9:], a @ b

    def steps(fn):
        a = randn(9)[:4].detach()
        return fn(a, a.detach())

    check_steps(steps, fn, fallback="allow")


class Tagged(torch.Tensor):
    pass


def update_then_flip(a, b):
    a.add_(1)
    return a + b.flip(0)


def test_inputs_of_a_subclass_may_overlap_in_a_later_call(randn):
    def steps(fn):
        a, b = (randn(4).as_subclass(Tagged) for _ in range(2))
        return fn(a, b), fn(a, a[:])

    check_steps(steps, update_then_flip)


def test_inputs_may_overlap_on_two_storages(randn):
    def steps(fn):
        whole = randn(6)
        a, b = (torch.from_dlpack(part) for part in (whole[:4], whole[2:]))
        return fn(a, b), fn(a, randn(4)), fn(a, b), whole

    check_steps(steps, update_then_flip, fallback="allow")


def test_inputs_may_overlap_in_a_later_call_under_autocast(randn, device):
    def fn(a, b):
        with torch.autocast(device):
            return update_then_flip(a, b)

    check_steps(lambda fn: (fn(a := randn(4), randn(4)), fn(a, a[:])), fn, fallback="allow")


def read_strided(*view):
    def fn(x):
        x.add_(100)
        return x.as_strided(*view) * 2

    return fn


@pytest.mark.parametrize(
    ("fn", "part"),
    [
        (read_strided((2, 2), (6, 1)), lambda whole: whole[:, :4]),
        (read_strided((3,), (1,), 7), lambda whole: whole[1:]),
        (read_strided((9,), (2,)), lambda whole: whole[:2]),
        (lambda x: x.as_strided((6,), (1,)).add_(100) * 2, lambda whole: whole[:, :4]),
    ],
)
def test_as_strided_with_a_write_to_part_of_a_storage(device, fn, part):
    def steps(fn):
        whole = torch.arange(24.0, device=device).view(4, 6)
        return fn(part(whole)), whole

    check_steps(steps, fn, fallback="allow")
    torch._dynamo.reset()
    with pytest.raises(Exception, match="cannot trace the use of as_strided"):
        check_steps(steps, fn)


def test_as_strided_within_a_written_input_is_compiled(device):
    check(read_strided((2, 2), (5, 2)), torch.arange(24.0, device=device)[6:18], exact=True)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("writes", [False, True])
def test_as_strided_counts_from_the_storage_of_each_call(device, writes, dynamic):
    def steps(fn):
        whole = torch.arange(24.0, device=device)
        return [fn(whole[start : start + 8]) for start in (0, 2, 3, 0)], whole

    view = (3,), (1,), 4
    fn = read_strided(*view) if writes else lambda x: x.as_strided(*view) * 2
    check_steps(steps, fn, dynamic=dynamic, fallback="allow" if writes else "error")


@pytest.mark.parametrize("dynamic", [False, True])
def test_inputs_may_be_aliases_of_any_kind(randn, dynamic):
    def steps(fn):
        a = randn(4)
        pairs = (a[:], a[:]), (a.detach(), a[:]), (a, a.detach()), (a, a.clone())
        return [fn(*pair) for pair in pairs], a

    check_steps(steps, update_then_read, dynamic=dynamic, fallback="allow")


def test_a_view_stays_on_the_memory_that_an_input_had_before_its_data_was_assigned(device):
    def fn(x, new):
        row = x[0].add_(5)
        x.data = new + 1
        return row, x * 2

    x, new = torch.zeros(2, 3, device=device), torch.ones(2, 3, device=device)
    old = x.detach()
    row, doubled = pipeline.compile(fn)(x, new)
    assert row.eq(5).all() and old[0].eq(5).all() and x.eq(2).all() and doubled.eq(4).all()
