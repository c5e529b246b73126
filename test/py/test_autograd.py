"""What autograd does with the outputs of a compiled graph, where it sees one node and not many."""

import pytest
import torch
from helpers import check_steps, recording
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor

import pipeline
from pipeline.errors import UnsupportedError


@pytest.fixture
def randn(device):
    return lambda *shape: torch.randn(shape, device=device, requires_grad=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_unused_output_adds_nothing_to_a_gradient(randn, dynamic):
    def fn(x, w, head):
        y = x @ w
        return y.sum(), y.square().sum().log(), y.abs().sqrt() * head

    def steps(fn):
        gradients = []
        for used, scale in [([0], 0), ([1, 2], 1), ([0, 1], 1), ([0], 0)]:
            if used == [0, 1]:
                torch._dynamo.reset()  # so that the graphs come from the cache
            inputs = (randn(4, 6) * scale).detach().requires_grad_(), randn(6, 6), randn(6)
            outputs = fn(*inputs)
            sum(outputs[at].sum() for at in used).backward()
            gradients += [x.grad for x in inputs]
        return gradients

    check_steps(steps, fn, dynamic)


# PyTorch's formulas give `y` zeros that are not computed from the gradient of the result.
CONSTANT_SLOPES = {
    "an empty part of a cat": lambda x, y: torch.cat([x, y[4:]]),
    "a power of zero": lambda x, y: y**0,
    "the sign of copysign": torch.copysign,
}


@pytest.mark.parametrize("name", CONSTANT_SLOPES)
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_constant_gradient_counts_only_if_its_output_is_used(randn, device, name, is_shared):
    def fn(x, w):
        return x * 2 + (w if is_shared else 1), CONSTANT_SLOPES[name](x, w.sqrt())

    def steps(fn):
        gradients = []
        for used, value in [(0, 0.0), (1, 1.0)]:  # at zero, the root's slope makes NaN of zeros
            inputs = randn(4), torch.full((4,), value, device=device, requires_grad=True)
            gradients += torch.autograd.grad(fn(*inputs)[used].sum(), inputs, allow_unused=True)
        return gradients

    check_steps(steps, fn)


def test_a_graph_that_leads_only_to_an_unused_output_gives_no_gradient(randn):
    x, w = randn(4), randn(4)
    root = pipeline.compile(lambda x, w: (x * w * 0).sqrt(), fullgraph=True)(x, w)
    used, _ = pipeline.compile(lambda x, root: (x * 2, root.log()), fullgraph=True)(x, root)
    used.sum().backward()
    assert x.grad.tolist() == [2] * 4 and w.grad is None


def test_an_unused_output_adds_nothing_beside_a_frozen_subclass(device):
    x = torch.zeros(4, device=device, requires_grad=True)
    fn = pipeline.compile(lambda w, x: (w * 2, x * 2, x.sqrt()), fullgraph=True)
    fn(TwoTensor(x.detach() + 1, x.detach() + 2), x)[1].sum().backward()
    assert x.grad.tolist() == [2] * 4


def test_an_unused_output_adds_nothing_beside_the_gradient_of_a_subclass(device):
    x, v = (torch.zeros(4, device=device, requires_grad=True) for _ in range(2))
    w = TwoTensor(x.detach() + 1, x.detach() + 2).requires_grad_()
    fn = pipeline.compile(lambda w, x, v: (w * 2, x * 2, x.sqrt() + v), fullgraph=True)
    first, second, _ = fn(w, x, v)
    torch.autograd.backward([first.sum(), second.sum()])
    assert x.grad.tolist() == w.grad.b.tolist() == [2] * 4 and v.grad is None


def test_an_unused_output_adds_nothing_to_a_sparse_gradient(device):
    def fn(w, rows):
        used, unused = (torch.nn.functional.embedding(rows + n, w, sparse=True) for n in (0, 1))
        return used * 2, unused.sqrt()

    def steps(fn):
        w = torch.zeros(3, 2, device=device, requires_grad=True)
        fn(w, torch.arange(2, device=device))[0].sum().backward()
        return w.grad.to_dense()

    check_steps(steps, fn, fallback="allow")


def test_a_compiled_function_may_run_the_backward_pass_itself(device):
    def step(x):
        used, unused = x * 2, x.sqrt()
        used.sum().backward()
        return unused

    x = torch.zeros(4, device=device, requires_grad=True)
    pipeline.compile(step, options={"fallback": "error"})(x)
    assert x.grad.tolist() == [2] * 4


def test_compiled_autograd_takes_a_graph_whole(randn):
    x = randn(4)
    with torch._dynamo.compiled_autograd._enable(pipeline.compile(fullgraph=True)):
        pipeline.compile(lambda x: (x.sin().sum(), x.exp()), fullgraph=True)(x)[0].backward()
    torch.testing.assert_close(x.grad, x.cos())


def test_a_graph_with_one_output_has_no_gates(randn):
    with recording() as record:
        pipeline.compile(lambda x: x.sin() * x.exp(), fullgraph=True)(randn(4)).sum().backward()
    assert record.graphs[1].reach.gates == ()


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(w)
        return x * 2, w * 2

    @staticmethod
    def backward(ctx, first, second):
        decayed = second + ctx.saved_tensors[0]
        return first * decayed, decayed


class PassesOneOn(Pair):
    @staticmethod
    def backward(ctx, first, second):
        return first, second + ctx.saved_tensors[0]


@pytest.mark.parametrize("function", [Pair, PassesOneOn])
def test_a_function_runs_whole_if_one_of_its_outputs_is_used(randn, function):
    def steps(fn):
        inputs = randn(4), randn(4)
        return torch.autograd.grad(fn(*inputs)[0].sum(), inputs)

    check_steps(steps, lambda x, w: function.apply(x, w))


class AddsLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, loss):
        ctx.like = loss.detach()
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, torch.ones_like(ctx.like)


def with_own_loss(x, w):
    loss = w.square().sum()
    return AddsLoss.apply(x * w, loss), loss


def with_loss_of_a_part(x, w):
    first, second = w.sin().chunk(2)
    return AddsLoss.apply(x * 2, first), second.exp()


@pytest.mark.parametrize("fn", [with_own_loss, with_loss_of_a_part])
def test_a_gradient_that_a_function_makes_up_outlives_an_unused_output(randn, fn):
    def steps(fn):
        inputs = randn(4), randn(4)
        return torch.autograd.grad(fn(*inputs)[0].sum(), inputs)

    check_steps(steps, fn)


class MakesUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, form):
        ctx.form = form
        ctx.save_for_backward(w)
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient, MADE_UP[ctx.form](gradient, *ctx.saved_tensors), None


MADE_UP = {
    "constant": lambda gradient, w: torch.ones_like(w),
    "expanded": lambda gradient, w: w.new_ones(1).expand_as(w),
    "saved": lambda gradient, w: w,
    "shaped like the tangent": lambda gradient, w: torch.ones_like(gradient),
    "added": lambda gradient, w: gradient + 1,
}


@pytest.mark.parametrize("form", MADE_UP)
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_gradient_that_a_function_makes_up_counts_only_if_it_runs(randn, form, is_shared):
    def fn(x, w):
        return x * (w if is_shared else 2), MakesUp.apply(x, w, form)

    def steps(fn):
        inputs = randn(4), randn(4)
        return [
            torch.autograd.grad(fn(*inputs)[n].sum(), inputs, allow_unused=True) for n in (0, 1)
        ]

    check_steps(steps, fn)


def test_a_function_does_not_run_because_another_one_does(randn):
    def steps(fn):
        inputs = randn(4), randn(4), randn(4)
        return torch.autograd.grad(fn(*inputs)[0].sum(), inputs, allow_unused=True)

    check_steps(steps, lambda x, *weights: [MakesUp.apply(x, w, "added") for w in weights])


def test_a_function_may_make_up_the_gradient_of_a_subclass(randn):
    def steps(fn):
        w, found = TwoTensor(randn(4).detach(), randn(4).detach()).requires_grad_(), []
        for n in (0, 1):
            (gradient,) = torch.autograd.grad(fn(randn(4), w)[n].sum(), w, allow_unused=True)
            found.append(gradient if gradient is None else (gradient.a, gradient.b))
        return found

    check_steps(steps, lambda x, w: (x * 2, MakesUp.apply(x, w, "constant")))


def test_compiled_autograd_takes_a_gradient_that_a_function_makes_up(randn):
    x, w = randn(4), randn(4)
    fn = pipeline.compile(lambda x, w: MakesUp.apply(x, w, "constant").sum(), fullgraph=True)
    with torch._dynamo.compiled_autograd._enable(pipeline.compile(fullgraph=True)):
        fn(x, w).backward()
    assert x.grad.tolist() == w.grad.tolist() == [1] * 4


@pytest.mark.parametrize("reader", ["without memory", "sparse"])
def test_a_tangent_may_be_no_plain_tensor(randn, device, reader):
    def steps(fn):
        y, rows = fn(x := randn(5, 3)), torch.tensor([1, 1], device=device)
        z = torch.nn.functional.embedding(rows, y, sparse=True) if reader == "sparse" else y.sgn()
        return torch.autograd.grad(z.sum(), x)[0].to_dense()

    check_steps(steps, lambda x: x * x)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def hooked(x):
    view = (y := x * 2)[1:]
    view.register_hook(lambda gradient: gradient * 5)
    return y, view


def viewed_without_gradients(x):
    y = x * 2
    with torch.no_grad():
        return y, y[1:], x[2:]


HISTORIES = {
    "a function": lambda x: ((y := x * 2), Reversed.apply(y)),
    "a function and a view": lambda x: ((y := x * 2), Reversed.apply(y)[1:], Reversed.apply(x)[1:]),
    "a hook": hooked,
    "no_grad": viewed_without_gradients,
}


@pytest.mark.parametrize("name", HISTORIES)
def test_a_returned_view_keeps_its_own_backward_pass(randn, name):
    def steps(fn):
        outputs = fn(x := randn(4))
        sum(n * y.square().sum() for n, y in enumerate(outputs, 2)).backward()
        return outputs, x.grad, outputs[0].untyped_storage() is outputs[1].untyped_storage()

    check_steps(steps, HISTORIES[name])


def test_a_view_that_was_made_with_gradients_has_them_under_no_grad(randn):
    def fn(x):
        with torch.enable_grad():
            return (y := x * 2), y[1:], x[2:]

    def steps(fn):
        with torch.no_grad():
            _, *views = fn(x := randn(4))
        return torch.autograd.grad(torch.cat(views).sum(), x)

    check_steps(steps, fn)


def test_a_region_without_autocast_has_its_gradient_in_float32(randn, device):
    def fn(x):
        with torch.autocast(device, enabled=False):
            return (x @ x).square().sum()

    def steps(fn):
        with torch.autocast(device, torch.bfloat16):
            loss = fn(x := randn(8, 8))
        return torch.autograd.grad(loss, x)

    check_steps(steps, fn)


def test_a_dual_tensor_keeps_its_tangent(device):
    def steps(fn):
        fn(x := torch.randn(4, device=device))
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(fn(forward_ad.make_dual(x, x.cos()))).tangent

    check_steps(steps, lambda x: x.sin() * 2, fallback="allow")
    with pytest.raises(Exception, match="no forward-mode derivatives") as caught:
        check_steps(steps, lambda x: x.sin() * 3)
    assert isinstance(caught.value.inner_exception, UnsupportedError)


def test_a_second_derivative_is_refused_and_never_zero(randn):
    x, w = randn(3, 4), randn(4, 4).detach()
    y = pipeline.compile(lambda x, w: (x @ w).tanh().sum(), fullgraph=True)(x, w)
    (slope,) = torch.autograd.grad(y, x, create_graph=True)
    torch.testing.assert_close(slope, torch.autograd.grad((x @ w).tanh().sum(), x)[0])
    with pytest.raises(RuntimeError, match="does not currently support double backward"):
        (slope.square().sum() + x.sum()).backward()


@pytest.mark.parametrize("kind", ["leaf", "result", "subclass"])
def test_a_second_derivative_is_refused_where_autograd_would_not_meet_it(randn, kind):
    x, w = randn(4), randn(4)
    if kind == "subclass":
        x = TwoTensor(x.detach(), x.detach() + 1).requires_grad_()
    x = x + 1 if kind == "result" else x
    y = pipeline.compile(lambda x: (x * 2).tanh(), fullgraph=True)(x)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="does not currently support double backward"):
        torch.autograd.grad(slope.sum() + x.sum(), x)
    torch.testing.assert_close(torch.autograd.grad((slope * w).sum(), w)[0], slope)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bias):
        ctx.mark_dirty(x.mul_(2).add_(bias))
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return 7 * gradient * ctx.saved_tensors[0], gradient


def dirties_an_input(x, bias):
    Doubled.apply(x, bias)
    return x.sin()


def dirties_a_view(x, bias):
    y = x.cos()
    return Doubled.apply(y[0], bias[0]).sin() + y


def dirties_a_constant(x, bias):
    y = torch.ones_like(x)
    Doubled.apply(y, bias)
    return x * y


@pytest.mark.parametrize("fn", [dirties_an_input, dirties_a_view, dirties_a_constant])
def test_a_tensor_that_a_function_marks_dirty_gets_its_backward_pass(randn, fn):
    def steps(fn):
        leaves = randn(3, 4), randn(3, 4)
        x = leaves[0] * 1
        y = fn(x, leaves[1])
        return x, y, torch.autograd.grad((x * y).sum(), leaves)

    check_steps(steps, fn)


@pytest.mark.parametrize("before", [False, True])
def test_a_new_grad_mode_outlasts_the_graph(randn, before):
    def fn(x):
        torch.set_grad_enabled(not before)
        return x.detach() * 2

    for _ in range(2):  # the second graph comes from the cache
        torch._dynamo.reset()
        with torch.set_grad_enabled(before):
            pipeline.compile(fn, fullgraph=True, options={"fallback": "error"})(randn(3))
            assert torch.is_grad_enabled() != before


def test_a_grad_mode_ends_with_its_inference_mode(device):
    def fn(x):
        with torch.inference_mode(), torch.no_grad():
            return x * 2

    with torch.enable_grad():
        pipeline.compile(fn, fullgraph=True)(torch.ones(3, device=device))
        assert torch.is_grad_enabled()


def test_an_inference_tensor_can_be_written_only_in_inference_mode(device):
    fast = pipeline.compile(lambda x: x.add_(1) * 2, fullgraph=True)
    fast(torch.ones(3, device=device))
    with torch.inference_mode():
        x = torch.ones(3, device=device)
        assert fast(x).tolist() == [4, 4, 4]
    with pytest.raises(RuntimeError, match="Inplace update to inference tensor"):
        fast(x)
