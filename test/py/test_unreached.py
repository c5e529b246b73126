"""Eager code in front of a graph, on which only an unused output of that graph depends."""

import pytest
import torch
from helpers import check_steps
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import pipeline


@pytest.fixture
def randn(device):
    return lambda *shape: torch.randn(shape, device=device, requires_grad=True)


class AddsOne(torch.autograd.Function):
    """Its gradient is not zero where it gets zeros."""

    @staticmethod
    def forward(ctx, x, calls):
        ctx.calls = calls
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.calls.append(1)
        return gradient + 1, None


class Blocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return None


class Scales(torch.autograd.Function):
    """Autograd does not look into a list."""

    @staticmethod
    def forward(ctx, x, factors):
        return x * factors[0]

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def two_heads(h, x):
    return x * 2, h.exp()


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_reentrant_checkpoint_gives_no_gradient(randn, device, dynamic):
    def steps(fn):
        found = []
        for used in (0, 1, 0):
            layer, x = torch.nn.Linear(4, 4, device=device), randn(3, 4)
            fn(checkpoint(layer, x, use_reentrant=True), x)[used].sum().backward()
            found += [layer.bias.grad, x.grad]
            torch._dynamo.reset()  # so that the graphs come from the cache
        return found

    check_steps(steps, two_heads, dynamic)


USES = {
    "one output": lambda fn, h, x: fn(h, x)[0],
    "both outputs": lambda fn, h, x: sum(fn(h, x)),
    "behind other ops": lambda fn, h, x: fn(h.sin() + h.chunk(2)[0].sum(), x)[0],
    "also beside the graph": lambda fn, h, x: fn(h, x)[0] + h,
    "as both inputs": lambda fn, h, x: fn(h, h)[0],
    "unused by two calls": lambda fn, h, x: fn(h, fn(h, x)[0])[0],
    "used by one of two calls": lambda fn, h, x: fn(h, fn(h, x)[1])[0],
    "behind another graph": lambda fn, h, x: fn(fn(h, x)[1], x)[0],
    "blocked after the graph": lambda fn, h, x: Blocks.apply(fn(h, x)[1]) + x,
    "blocked beside the graph": lambda fn, h, x: fn(h, x)[0] + Blocks.apply(h),
}


@pytest.mark.parametrize("use", USES)
def test_a_function_runs_exactly_where_it_does_in_eager(randn, use):
    def steps(fn):
        w, x, calls = randn(4), randn(4), []
        USES[use](fn, AddsOne.apply(w, calls), x).sum().backward()
        return w.grad, x.grad, len(calls)

    check_steps(steps, two_heads)


def written_through_a_view(h, x):
    y = x * 1
    part = y[:2]
    y.add_(h)
    return part * 2, x.exp()


GRAPHS = {
    "detached": lambda h, x: (x * h.detach(), x + 1),
    "blocked": lambda h, x: (x * Blocks.apply(h), x + 1),
    "read by a function in a checkpoint": lambda h, x: (
        checkpoint(lambda: Scales.apply(x, [h]) * Scales.apply(x.sin(), [x]), use_reentrant=False),
    ),
    "read by a function": lambda h, x: (Scales.apply(x, [h]), x + 1),
    "blocked and unused": lambda h, x: (x + 1, x * Blocks.apply(h)),
    "views of one result": lambda h, x: (x * 2, *(h * x).chunk(2)),
    "a used view": lambda h, x: ((h * x)[1:], x * 2),
    "written": lambda h, x: (x * 2, h.mul_(3) + 1),
    "written through a view": written_through_a_view,
}


@pytest.mark.parametrize("graph", GRAPHS)
def test_the_graph_knows_which_inputs_an_output_leads_to(randn, graph):
    def steps(fn):
        w, x, calls = randn(4), randn(4), []
        fn(AddsOne.apply(w, calls), x)[0].sum().backward()
        return w.grad, x.grad, len(calls)

    check_steps(steps, GRAPHS[graph])


class ReadsModule(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, module):
        return x * module.bias, x + module.bias

    @staticmethod
    def backward(ctx, first, second):
        return first + second, None


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_function_gives_no_gradient_to_what_it_is_not_given(randn, device, needs_gradient):
    layer = torch.nn.Linear(4, 4, device=device)

    def steps(fn):
        x = randn(4).requires_grad_(needs_gradient)
        loss = fn(x).sum()
        return torch.autograd.grad(
            loss, [*layer.parameters(), *[x] * needs_gradient], allow_unused=True
        )

    check_steps(steps, lambda x: layer.weight @ sum(ReadsModule.apply(x, layer)))


def test_a_detached_input_has_no_edge_beside_a_subclass(randn):
    w, x, calls = randn(4), TwoTensor(randn(4).detach(), randn(4).detach()).requires_grad_(), []
    y = pipeline.compile(lambda h, x: x * h.detach(), fullgraph=True)(AddsOne.apply(w, calls), x)
    y.backward(torch.ones_like(y))
    assert w.grad is None and not calls and torch.equal(x.grad.a, w)


def test_a_later_pass_runs_what_an_earlier_one_skipped(randn):
    def steps(fn):
        w, x, calls, found = randn(4), randn(4), [], []
        w.register_hook(lambda gradient: gradient * 2)
        outputs = fn(AddsOne.apply(w, calls), x)
        for used in (0, 1, 0):
            loss = outputs[used].sum()
            found += torch.autograd.grad(loss, (w, x), retain_graph=True, allow_unused=True)
        return found, len(calls)

    check_steps(steps, two_heads)


def test_the_hooks_of_an_unreached_module_are_not_called(randn, device):
    def steps(fn):
        layer, x, calls = torch.nn.Linear(4, 4, device=device), randn(3, 4), []
        layer.register_full_backward_hook(lambda *_: calls.append(1))
        layer.weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
        for used in (0, 1):
            fn(layer(x), x)[used].sum().backward()
        return layer.weight.grad, len(calls)

    check_steps(steps, two_heads)
