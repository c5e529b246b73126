"""How a user's `autograd.Function` or hook is joined to the graph around it."""

import pytest
import torch
from helpers import recording
from scenario_runs import MakesUp
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import pipeline

STRICT = {"fullgraph": True, "options": {"fallback": "error"}}


def function(forward, backward):
    passes = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Custom", (torch.autograd.Function,), passes)


def outcomes(fn, device):
    """The results and gradients when the loss uses every output, the first, and the last."""
    found = []
    for used in (slice(None), slice(1), slice(-1, None)):
        torch.manual_seed(0)
        leaves = [torch.randn(4, device=device, requires_grad=True) for _ in range(2)]
        outputs = fn(*leaves)
        terms = [(y * n).sin().sum() for n, y in enumerate(outputs[used], 2) if y.requires_grad]
        torch.autograd.backward(terms)
        found += [outputs, [y.requires_grad for y in outputs], [x.grad for x in leaves]]
    return found


def check(fn, device, settings=STRICT, reference=None):
    with recording() as record:
        got = outcomes(pipeline.compile(fn, **settings), device)
    assert record.launches
    assert_close(got, outcomes(reference or fn, device), rtol=1e-4, atol=1e-4)


def made_up(_, gradient, *others):
    """Unlike the derivative of any forward pass here."""
    return gradient * 2, gradient * 3 + sum(x.sum() for x in others if x is not None)


def added_in_place(_, a, b):
    product = a * b
    product += 1
    return product


def written_by_out(_, a, b):
    torch.mul(a, b, out=(product := torch.empty_like(a)))
    return product


ENDINGS = {
    "contiguous": lambda _, a, b: (a * b).contiguous(),
    "a needless cast": lambda _, a, b: (a.float() * b).to(a.dtype),
    "a method in place": lambda _, a, b: (a * b).add_(1),
    "an operator in place": added_in_place,
    "out": written_by_out,
    "after a transform": lambda _, a, b: torch.vmap(lambda x, y: x * y.sin())(a, b).contiguous(),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_last_op_may_return_its_input(device, ending):
    custom = function(ENDINGS[ending], made_up)
    check(lambda x, y: [custom.apply(x, y)], device)


def test_a_repeated_argument_gets_every_gradient(device):
    custom = function(
        lambda _, a, b, c, d: a * b * (2 if a is c else 3) + d,
        lambda _, g: (g.double(), g * 2, g.expand(4, -1), None),
    )
    check(lambda x, y: [custom.apply(h := x * 2, y, h, h)], device)


REGIONS = {
    "checkpoint": lambda fn, x: checkpoint(fn, x, use_reentrant=False),
    "cond": lambda fn, x: torch.cond(x.sum() < 99, fn, torch.sin, (x,)),
}


@pytest.mark.parametrize("region", REGIONS)
def test_a_function_may_lie_in_a_region(device, region):
    def twice(x):
        return custom.apply(x, x).sin()

    custom = function(ENDINGS["contiguous"], made_up)
    check(lambda x, _: [REGIONS[region](twice, x)], device, reference=lambda x, _: [twice(x)])


def test_a_precompiled_function_has_the_same_gradients(device):
    def fn(x, y):
        return [custom.apply(x, x) * y]

    custom = function(ENDINGS["contiguous"], made_up)
    examples = [torch.randn(4, device=device, requires_grad=True) for _ in range(2)]
    with torch._dynamo.config.patch(enable_aot_compile=True):
        precompiled = pipeline.compile(fn, **STRICT).aot_compile((examples, {}))
    assert_close(outcomes(precompiled, device), outcomes(fn, device))


def test_the_mark_of_no_gradient_counts_outputs_that_are_no_tensors(device):
    def forward(ctx, a, b):
        ctx.mark_non_differentiable(marked := a * 2)
        return 3, marked, a * b

    custom = function(forward, lambda _, __, unused, g: (g * 5 + unused, g * 7))
    check(lambda x, y: custom.apply(x, y)[1:], device)


def test_a_returned_input_may_be_marked_to_have_no_gradient(device):
    def forward(ctx, a, b):
        ctx.mark_non_differentiable(a)
        return a * b, a

    custom = function(forward, made_up)
    check(lambda x, y: [z * y for z in custom.apply(x, y)], device)


def test_a_tensor_in_a_container_keeps_the_history_that_it_has(device):
    def fn(x, y):
        product, inner = custom.apply(x, y)
        return product, inner["new"], x * 5, inner["given"] * 3

    custom = function(lambda _, a, b: (a * b, {"new": a * 2, "given": a}), made_up)
    check(fn, device)


def test_a_tensor_that_escapes_the_forward_pass_has_no_gradient(device):
    def forward(_, a, b, kept):
        kept.append(a * 5)
        return a * b

    custom = function(forward, lambda _, g: (g, g * 2, None))
    check(lambda x, y: (custom.apply(x, y, kept := []), kept[0] * x), device)


def test_an_output_may_be_a_view_of_another(device):
    custom = function(lambda _, a, b: (product := a * b, product[1:]), made_up)
    check(lambda x, y: custom.apply(x, y), device)


def test_a_dirty_input_may_be_returned_by_the_op_that_writes_it(device):
    def forward(ctx, a, b):
        ctx.mark_dirty(a)
        return a.mul_(b)

    custom = function(forward, made_up)
    check(lambda x, y: (custom.apply(h := x * 1, y), h * 3), device)


def test_one_tensor_may_be_returned_twice(device):
    custom = function(lambda _, a, b: (product := a * b, product), made_up)
    check(lambda x, y: custom.apply(x.sin(), y), device, {})
    torch._dynamo.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="returns one tensor twice"):
        check(lambda x, y: custom.apply(x, y), device)


def without_zeros(ctx, a, b):
    ctx.set_materialize_grads(False)
    return a * 2, b * 3


def doubled_if_given(_, *gradients):
    return tuple(x if x is None else x * 2 for x in gradients)


def test_a_backward_pass_that_asks_for_none_is_given_it(device):
    custom = function(without_zeros, doubled_if_given)
    check(lambda x, y: [z.cos() for z in custom.apply(x.sin(), y.sin())], device, {})


def test_a_full_graph_takes_a_backward_pass_that_asks_for_none(device):
    custom = function(without_zeros, doubled_if_given)
    check(lambda x, y: [torch.mul(*custom.apply(x, y))], device)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("is_given", [False, True])
def test_a_reentrant_checkpoint_is_a_function(device, is_given):
    def fn(x, y):
        given = x if is_given else x.detach()
        direct, inner = checkpoint(lambda z: (z * y, [z.sin()]), given, use_reentrant=True)
        return direct * x, inner[0] * y

    check(fn, device, {})


def reentrant(body, *args):
    return checkpoint(body, *args, use_reentrant=True)


def written_afterwards(x, y):
    first, second = reentrant(lambda a, b: (a + 1, b * 2), x, y)
    return first.mul_(3), second[1:]


ONE_NODE = {
    "an index": lambda x, y: (reentrant(lambda a, b: a[b.long() % 4], x, y),),
    "an unread argument": lambda x, y: (reentrant(lambda a, _: a.sin(), x, y),),
    "two results": lambda x, y: reentrant(lambda a, b: (a.sin(), b.cos()), x, y),
    "a dropped result": lambda x, y: reentrant(lambda a, b: (a.sin(), b.cos()), x, y)[:1],
    "a weight of one result": lambda x, y: reentrant(lambda a: (a.sin(), a * y), x),
    "a constant result": lambda x, y: reentrant(lambda a: (a * y, a.detach() + 1, a > 0), x),
    "an argument as a result": lambda x, y: reentrant(lambda a, b: (a * 2, b), x, y),
    "a view as a result": lambda x, y: reentrant(lambda a, b: (a * 2, b[1:]), x, y),
    "a result twice": lambda x, y: reentrant(lambda a, b: (c := a * 2, b * 3, c), x, y),
    "written afterwards": written_afterwards,
    "in a row": lambda x, y: reentrant(
        lambda a, b: (a * 2, b.sin()), *reentrant(lambda a, b: (a.cos(), b * 3), x, y)
    ),
}


@pytest.mark.parametrize("name", ONE_NODE)
@pytest.mark.parametrize("front", ["none", "in the graph", "before the graph"])
def test_a_reentrant_checkpoint_joins_each_result_to_each_argument(device, name, front):
    def behind(fn):
        return lambda x, y: fn(x, MakesUp.apply(y))

    def run(compile):
        if front == "before the graph":
            return outcomes(behind(compile(ONE_NODE[name])), device)
        return outcomes(
            compile(ONE_NODE[name] if front == "none" else behind(ONE_NODE[name])), device
        )

    with recording() as record:
        got = run(lambda fn: pipeline.compile(fn, **STRICT))
    assert record.launches
    assert_close(got, run(lambda fn: fn), rtol=1e-4, atol=1e-4)


def two_hooks(h, _):
    h.register_hook(lambda g: g * 3)
    h.register_hook(lambda g: g + 1)


def by_another_name(h, _):
    h.to(h.dtype).register_hook(lambda g: g * 3)


def between_writes(h, y):
    h.mul_(2).register_hook(lambda g: g * 3 + 1)
    h.add_(y)


def with_a_later_tensor(h, y):
    scale = y.cos()
    h.register_hook(lambda g: g * scale)


def removed(h, _):
    h.register_hook(lambda g: g * 3).remove()


@pytest.mark.parametrize(
    "register", [two_hooks, by_another_name, between_writes, with_a_later_tensor, removed]
)
def test_a_hook_on_a_computed_tensor(device, register):
    def fn(x, y):
        register(h := x * y, y)
        return h.sin(), x * 2

    check(fn, device)


def test_a_hook_on_another_name_of_an_input_sees_its_whole_gradient(device):
    def fn(x, y):
        x.contiguous().register_hook(lambda g: g * 3)
        return x * y

    def with_another_use(inner):
        return lambda x, y: [inner(h := x * 2, y) + h]

    got = outcomes(with_another_use(pipeline.compile(fn)), device)
    assert_close(got, outcomes(with_another_use(fn), device))


def test_a_hook_on_a_tensor_without_gradients_is_an_error(device):
    def fn(x):
        (y := x * 2).register_hook(torch.neg)
        return y

    with pytest.raises(RuntimeError, match="doesn't require gradient"):
        pipeline.compile(fn)(torch.ones(4, device=device))
