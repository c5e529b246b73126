"""Values that a `backward` or a hook reads, and that change before the backward pass."""

import dataclasses
import enum
import math
import os
import sys
from functools import partial, wraps
from operator import attrgetter
from types import ModuleType, SimpleNamespace

import pytest
import torch
from helpers import recording
from torch.autograd.function import once_differentiable
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import pipeline

STRICT = {"fullgraph": True, "options": {"fallback": "error"}}
HERE = sys.modules[__name__]

FLAG, SCALE, TENSOR, RULE = False, 2.0, torch.tensor(2.0), torch.neg
TABLE, HOLDER = {"scale": 2.0}, SimpleNamespace(scale=2.0)
settings = ModuleType("settings")
settings.scale = TENSOR.scale = 2.0


class Defaults:
    scale = 2.0


class Derived(Defaults):
    pass


class Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, rule, *kept):
        ctx.rule, ctx.kept = rule, kept
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return ctx.rule(gradient, *ctx.kept), None, *[None] * len(ctx.kept)


def in_function(x, rule, *kept):
    return Custom.apply(x.sin(), rule, *kept).cos()


def in_hook(x, rule, *kept):
    (y := x.sin()).register_hook(lambda g, rule=rule, kept=kept: rule(g, *kept))
    return y.cos()


either_way = pytest.mark.parametrize("apply", [in_function, in_hook])


def leaf(device):
    return torch.linspace(-1, 1, 4, device=device).requires_grad_()


def gradient(fn, device, change=lambda _: None):
    with pytest.MonkeyPatch.context() as patches:
        y = fn(x := leaf(device))
        change(patches)
        y.sum().backward()
    return x.grad


def times(g, scale):
    return g * scale


times.scale = 2.0

# The rule of the backward pass, what it is given at the call, and the change between the passes.
STATE = {
    "a flag": (lambda g: g * 3 if FLAG else g, (), lambda p: p.setattr(HERE, "FLAG", True)),
    "a global's item": (lambda g: g * TABLE["scale"], (), lambda p: p.setitem(TABLE, "scale", 3.0)),
    "by attrgetter": (
        lambda g, tensor: g * attrgetter("scale")(tensor),
        (TENSOR,),
        lambda p: p.setattr(TENSOR, "scale", 3.0),
    ),
    "a global's attribute": (
        lambda g: g * HOLDER.scale,
        (),
        lambda p: p.setattr(HOLDER, "scale", 3.0),
    ),
    "a given dictionary": (
        lambda g, table: g * table.get("scale"),
        (TABLE,),
        lambda p: p.setitem(TABLE, "scale", 3.0),
    ),
    "a global tensor": (
        lambda g: g * TENSOR,
        (),
        lambda p: p.setattr(HERE, "TENSOR", torch.tensor(3.0)),
    ),
    "a tensor's attribute": (
        lambda g, tensor: g * tensor.scale,
        (TENSOR,),
        lambda p: p.setattr(TENSOR, "scale", 3.0),
    ),
    "the environment": (
        lambda g: g * int(os.getenv("TEST_SCALE", "2")),
        (),
        lambda p: p.setenv("TEST_SCALE", "3"),
    ),
    "a given object": (
        lambda g, holder: g * holder.scale,
        (HOLDER,),
        lambda p: p.setattr(HOLDER, "scale", 3.0),
    ),
}


@either_way
@pytest.mark.parametrize("name", STATE)
def test_state_is_read_in_the_backward_pass(device, apply, name):
    rule, kept, change = STATE[name]

    def fn(x):
        return apply(x, rule, *kept)

    expected = gradient(fn, device, change)
    assert not torch.allclose(expected, gradient(fn, device))
    assert_close(gradient(pipeline.compile(fn), device, change), expected)


def refill(t):
    t.fill_(3.0)


def give_new_data(t):
    t.data = torch.full_like(t, 3.0)


@either_way
@pytest.mark.parametrize("change", [refill, give_new_data])
@pytest.mark.parametrize("part", [lambda t: t, lambda t: t.detach()[:4]], ids=["whole", "a view"])
def test_an_input_that_is_not_saved_is_read_in_the_backward_pass(device, apply, change, part):
    def fn(x, t):
        return apply(x, lambda g, t: g * (t * 2).sum(), part(t))

    def outcome(fn):
        t = torch.full((64,), 2.0, device=device)
        return gradient(partial(fn, t=t), device, lambda _: change(t))

    assert_close(outcome(pipeline.compile(fn)), outcome(fn))


def test_a_buffer_that_each_call_updates_is_read_as_the_last_one_left_it(device):
    def fn(x, count):
        return in_function(x, times, count.add_(1))

    def outcome(fn):
        count = torch.zeros((), device=device)
        return gradient(lambda x: fn(x, count) + fn(x, count), device)

    assert_close(outcome(pipeline.compile(fn)), outcome(fn))


class Accumulating(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, g):
        x, weight = ctx.saved_tensors
        if weight.grad is None:
            return g * weight, None
        weight.grad.add_(g * x)
        return g * weight, None


@pytest.mark.parametrize("has_gradient", [False, True])
def test_the_gradient_of_a_saved_weight_is_read_in_the_backward_pass(device, has_gradient):
    def fn(x, weight):
        return Accumulating.apply(x.sin(), weight).cos()

    def outcome(fn):
        weight = leaf(device)
        weight.grad = torch.zeros_like(weight) if has_gradient else None
        y = fn(leaf(device), weight)
        weight.grad = torch.ones_like(weight)
        y.sum().backward()
        return weight.grad

    assert_close(outcome(pipeline.compile(fn)), outcome(fn))


class Branching(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(weight)
        return x * 1

    @staticmethod
    def backward(ctx, g):
        return g * 3 if ctx.saved_tensors[0].requires_grad else g, None


@pytest.mark.parametrize("at_call", [False, True])
def test_whether_a_saved_weight_is_frozen_is_read_in_the_backward_pass(device, at_call):
    def fn(x, weight):
        return Branching.apply(x.sin(), weight).cos()

    def outcome(fn):
        weight = leaf(device).requires_grad_(at_call)
        return gradient(
            partial(fn, weight=weight), device, lambda _: weight.requires_grad_(not at_call)
        )

    assert_close(outcome(pipeline.compile(fn)), outcome(fn))


class Tripling:
    apply = staticmethod(lambda g: g * 3)


class Halving:
    apply = staticmethod(lambda g: g / 2)


@either_way
@pytest.mark.parametrize(
    ("old", "new", "use"),
    [
        (Tripling.apply, Halving.apply, lambda code, g: code(g)),
        (Tripling, Halving, lambda code, g: code.apply(g)),
        (torch, torch.special, lambda code, g: g * len(code.__name__)),
    ],
    ids=["a function", "a class", "a module"],
)
def test_code_in_an_enclosing_variable_is_read_in_the_backward_pass(device, apply, old, new, use):
    def outcome(wrap):
        code = old

        def rebind(_):
            nonlocal code
            code = new

        def fn(x):
            return apply(x, lambda g, use=use: use(code, g))

        return gradient(wrap(fn), device, rebind)

    assert_close(outcome(pipeline.compile), outcome(lambda fn: fn))


class Counting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.passes = 0
        return x * 1

    @staticmethod
    def backward(ctx, g):
        ctx.passes += 1
        return g * ctx.passes


def test_a_backward_pass_may_leave_a_value_for_the_next(device):
    def fn(x):
        return Counting.apply(x.sin()).cos().sum()

    def outcome(fn):
        y = fn(x := leaf(device))
        return [torch.autograd.grad(y, x, retain_graph=True) for _ in range(2)]

    assert_close(outcome(pipeline.compile(fn)), outcome(fn))


def in_dtype_of_product(g):
    product = g[:, None] @ g[None]
    return g.to(product.dtype) @ product


def by_autocast(g):
    return g * 3 if torch.is_autocast_enabled(g.device.type) else g


@either_way
@pytest.mark.parametrize("rule", [in_dtype_of_product, by_autocast])
def test_the_backward_pass_is_traced_outside_autocast(device, apply, rule):
    @torch.autocast(torch.device(device).type)
    def fn(x):
        return apply(x, rule)

    assert_close(gradient(pipeline.compile(fn, **STRICT), device), gradient(fn, device))


def test_the_backward_pass_may_ask_for_the_forward_autocast(device):
    kind = torch.device(device).type

    class Casting(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type=kind)
        def forward(ctx, x):
            return x * 1

        @staticmethod
        @torch.amp.custom_bwd(device_type=kind)
        def backward(ctx, g):
            return by_autocast(g) * (g[None] @ g[:, None]).element_size()

    @torch.autocast(kind)
    def fn(x):
        return Casting.apply(x.sin()).cos()

    assert_close(gradient(pipeline.compile(fn, **STRICT), device), gradient(fn, device))


class Scaled(torch.nn.Module):
    def __init__(self, hook_of):
        super().__init__()
        self.scale, self.hook_of = 2.0, hook_of

    def scaled(self, g):
        return g * self.scale

    def forward(self, x):
        (y := x.sin()).register_hook(self.hook_of(self))
        return y.cos()


@pytest.mark.parametrize(
    "hook_of",
    [lambda m: m.scaled, lambda m: lambda g: g * m.scale, lambda m: partial(Scaled.scaled, m)],
    ids=["a method", "a closure", "a partial"],
)
def test_a_hook_reads_its_module_in_the_backward_pass(device, hook_of):
    model = Scaled(hook_of)

    def change(patches):
        patches.setattr(model, "scale", 3.0)

    assert_close(gradient(pipeline.compile(model), device, change), gradient(model, device, change))


def rebinds_in_a_loop(x):
    for scale in (2.0, 3.0):
        (x := x.sin()).register_hook(lambda g: g * scale)  # noqa: B023
    return x


def appends_afterwards(x):
    y = in_function(x, lambda g, scales: g * scales[-1], scales := [2.0])
    scales.append(3.0)
    return y


@pytest.mark.parametrize("fn", [rebinds_in_a_loop, appends_afterwards])
def test_the_function_itself_may_change_what_is_read(device, fn):
    assert_close(gradient(pipeline.compile(fn), device), gradient(fn, device))


# The rule, then the owner, name and new value of the variable that it reads.
VARIABLES = {
    "a number": (lambda g: g * SCALE, HERE, "SCALE", 3.0),
    "a tensor": (lambda g: g * TENSOR, HERE, "TENSOR", torch.tensor(3.0)),
    "a function": (lambda g: RULE(g), HERE, "RULE", torch.abs),
    "of a module": (lambda g: g * settings.scale, settings, "scale", 3.0),
    "of a function": (lambda g: g * times.scale, times, "scale", 3.0),
    "of a base class": (lambda g: g * Derived.scale, Defaults, "scale", 3.0),
    "by getattr": (lambda g: g * getattr(Derived, "scale", 1), Derived, "scale", 3.0),
}


@either_way
@pytest.mark.parametrize("name", VARIABLES)
def test_a_changed_constant_is_an_error(device, apply, name):
    rule, owner, variable, value = VARIABLES[name]

    def fn(x):
        return apply(x, rule)

    compiled = pipeline.compile(fn, fullgraph=True)
    with pytest.raises(pipeline.UnsupportedError, match=rf"\.{variable} has changed"):
        gradient(compiled, device, lambda patches: patches.setattr(owner, variable, value))
    assert_close(gradient(compiled, device), gradient(fn, device))


@either_way
def test_a_decorated_function_that_is_replaced_is_an_error(device, apply):
    rule = Tripling.apply

    @wraps(rule)
    def decorated(g):
        return rule(g)

    def rebind(_):
        nonlocal rule
        rule = Halving.apply

    def fn(x):
        return apply(x, decorated)

    compiled = pipeline.compile(fn)
    with pytest.raises(pipeline.UnsupportedError, match=r"\.rule has changed"):
        gradient(compiled, device, rebind)
    assert_close(gradient(compiled, device), gradient(fn, device))


def scaled(x):
    return in_function(x, lambda g: g * SCALE)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_the_function_may_assign_a_global_before_the_call(device, monkeypatch, fullgraph):
    def fn(x):
        global SCALE
        SCALE = 3.0
        return scaled(x)

    monkeypatch.setattr(HERE, "SCALE", 2.0)
    assert_close(gradient(pipeline.compile(fn, fullgraph=fullgraph), device), gradient(fn, device))


def test_an_assignment_later_in_the_graph_is_a_change(device, monkeypatch):
    def fn(x):
        global SCALE
        y, SCALE = scaled(x), 3.0
        return y

    monkeypatch.setattr(HERE, "SCALE", 2.0)
    with pytest.raises(pipeline.UnsupportedError, match="SCALE has changed"):
        gradient(pipeline.compile(fn), device)


def written_to_an_input(x):
    pipeline.compile(lambda x, y: y.copy_(scaled(x)).detach())(x, y := x * 1)
    return y


@pytest.mark.parametrize(
    "fn",
    [
        pipeline.compile(scaled),
        pipeline.compile(lambda x: checkpoint(scaled, x, use_reentrant=False)),
        pipeline.compile(lambda x: scaled(x).view(2, 2).t()),
        written_to_an_input,
    ],
    ids=["by default", "in a checkpoint", "behind a view", "written to an input"],
)
def test_the_check_finds_every_way_out_of_the_graph(device, fn):
    with pytest.raises(pipeline.UnsupportedError, match="SCALE has changed"):
        gradient(fn, device, lambda patches: patches.setattr(HERE, "SCALE", 3.0))


@pytest.mark.parametrize("dynamic", [False, True])
def test_each_call_is_checked_against_its_own_value(device, monkeypatch, dynamic):
    compiled = pipeline.compile(scaled, dynamic=dynamic, **STRICT)
    early = compiled(leaf(device))
    monkeypatch.setattr(HERE, "SCALE", 3.0)
    equal = gradient(compiled, device, lambda patches: patches.setattr(HERE, "SCALE", float("3")))
    assert_close(equal, gradient(scaled, device))
    with pytest.raises(pipeline.UnsupportedError, match="SCALE has changed"):
        early.sum().backward()


def test_a_backward_pass_within_compiled_code_is_checked(device, monkeypatch):
    def step(x, scale):
        global SCALE
        y, SCALE = scaled(x), scale
        y.sum().backward()
        return x.grad

    monkeypatch.setattr(HERE, "SCALE", 2.0)
    compiled = pipeline.compile(step)
    assert_close(compiled(leaf(device), 2.0), step(leaf(device), 2.0))
    with pytest.raises(pipeline.UnsupportedError, match="SCALE has changed"):
        compiled(leaf(device), 3.0)


def disabled(x):
    return torch.compiler.disable(Custom.apply)(x.sin(), lambda g: g * SCALE).cos()


@pytest.mark.parametrize("fn", [lambda x: in_function(x, times, SCALE), disabled])
def test_the_advice_of_the_error_works(device, fn):
    def change(patches):
        patches.setattr(HERE, "SCALE", 3.0)

    assert_close(gradient(pipeline.compile(fn), device, change), gradient(fn, device, change))


class Mode(enum.Enum):
    FAST = 1


@dataclasses.dataclass(frozen=True)
class Frozen:
    scale: float


def contiguous(backward):
    @wraps(backward)
    def wrapped(ctx, *gradients, **others):
        return backward(ctx, *[g.contiguous() for g in gradients], **others)

    return wrapped


class Usual(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, frozen, mode):
        ctx.save_for_backward(x)
        ctx.sizes, ctx.frozen, ctx.mode, ctx.mask = list(x.shape), frozen, mode, x > 0
        return x.sin()

    @staticmethod
    @once_differentiable
    @contiguous
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        terms = [g * n for n in (math.pi, SCALE, Derived.scale, ctx.frozen.scale)]
        slope = torch.nn.functional.silu(x).to(torch.float32) * torch.finfo(x.dtype).bits
        g = sum(terms) if ctx.mode is Mode.FAST and ctx.needs_input_grad[0] else g
        mask, ctx.mask = ctx.mask, None
        return (g * slope * mask).view(ctx.sizes), None, None


def test_constants_do_not_break_the_graph(device):
    frozen = Frozen(5.0)

    def fn(x):
        return Usual.apply(x, frozen, Mode.FAST) + 1

    with recording() as record:
        got = gradient(pipeline.compile(fn, options={"fallback": "error"}), device)
    assert record.launches == 2
    assert_close(got, gradient(fn, device))
