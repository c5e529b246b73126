"""`scan`, `map` and `associative_scan`, whose steps are the user's own code."""

import pytest
import torch
from helpers import recording
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops import map as map_rows
from torch._subclasses import FakeTensorMode
from torch.export import Dim

import pipeline

STRICT = {"fallback": "error"}


def assert_like(plain, fn, *args, dynamic=False, options=STRICT):
    """Compares values and gradients with those of a Python loop."""

    def outcome(function):
        results = function(*args)
        sources = [x for x in args if x.requires_grad]
        loss = sum(y.sin().sum() for y in results if y.requires_grad)
        return results, sources and torch.autograd.grad(loss, sources)

    with recording() as record:
        got = outcome(pipeline.compile(fn, fullgraph=True, dynamic=dynamic, options=options))
    torch.testing.assert_close(got, outcome(plain), rtol=1e-4, atol=1e-4)
    assert record.kernels
    return record


def looped(step, state, xs):
    ys = []
    for x in xs:
        state, y = step(state, x)
        ys.append(y)
    return state, torch.stack(ys)


def recurrence(run):
    def fn(state, xs, gain):
        def step(state, x):
            state = (state * gain + x).tanh()
            return state, state.sum(0)

        return run(step, state, xs.transpose(0, 1))

    return fn


@pytest.mark.parametrize(("dynamic", "trains"), [(False, True), (True, False)])
def test_scan_runs_a_compiled_body(device, dynamic, trains):
    shapes = [(2, 3), (2, 5, 3), (3,)]
    args = [torch.randn(shape, device=device, requires_grad=trains) for shape in shapes]
    assert_like(recurrence(looped), recurrence(scan), *args, dynamic=dynamic)


def test_a_scan_is_saved_for_every_length(device, tmp_path):
    def arguments(length):
        return [torch.randn(shape, device=device) for shape in [(2, 3), (2, length, 3), (3,)]]

    sizes = [None, {1: Dim("length", max=64)}, None]
    program = pipeline.export(recurrence(scan), tuple(arguments(5)), None, sizes, options=STRICT)
    program.save(tmp_path / "scan.pipeline")
    args = arguments(7)
    loaded = pipeline.load(tmp_path / "scan.pipeline")
    torch.testing.assert_close(tuple(loaded(*args)), recurrence(looped)(*args))


def test_map_runs_a_compiled_body(device):
    def fn(x, w):
        return (map_rows(lambda row, w: (row * w).cumsum(0), x, w),)

    x, w = (torch.randn(shape, device=device, requires_grad=True) for shape in [(4, 3), (3,)])
    assert_like(lambda x, w: ((x * w).cumsum(1),), fn, x, w)


def combined(combine, *xs):
    """The pointwise form. Its public function takes only CUDA tensors."""
    return tuple(torch.ops.higher_order.associative_scan(combine, xs, ()))


def in_order(combine, *xs):
    states = [[x[0] for x in xs]]
    for row in list(zip(*xs))[1:]:
        states.append(combine(*states[-1], *row))
    return tuple(map(torch.stack, zip(*states)))


def affine(gain, offset, next_gain, next_offset):
    """Of a linear recurrence. It is not commutative, and 0 is not its identity."""
    return gain * next_gain, offset * next_gain + next_offset


@pytest.mark.parametrize(("shape", "dynamic"), [((9, 3), False), ((9000,), True)])
def test_associative_scan_is_one_kernel(device, shape, dynamic):
    def fn(run):
        return lambda gate, x: run(affine, gate.sigmoid(), x * 2)

    args = [torch.randn(shape, device=device) for _ in range(2)]
    record = assert_like(fn(in_order), fn(combined), *args, dynamic=dynamic)
    assert (record.launches, record.calls) == (1, [])


def test_the_gradient_of_an_associative_scan_compiles(device):
    def fn(run):
        return lambda x: run(lambda a, b: (a + b - a * b,), x / 4)

    assert_like(fn(in_order), fn(combined), torch.rand(9, 3, device=device, requires_grad=True))


def test_a_combiner_may_mix_types_and_use_any_pointwise_op(device):
    def restarting(flag, count, mean, next_flag, next_count, next_mean):
        total = count + next_count
        both = mean + -(mean - next_mean) * next_count / total
        return (
            flag | next_flag,
            next_count.where(next_flag, total),
            next_mean.where(next_flag, both),
        )

    def fn(run):
        return lambda x: run(restarting, x > 1, torch.ones_like(x, dtype=torch.uint8), x)

    assert_like(fn(in_order), fn(combined), torch.randn(40, 2, device=device))


def test_a_combiner_with_an_op_that_has_no_rule_is_left_to_pytorch(device):
    def fn(run):
        return lambda x: run(lambda a, b: (torch.gcd(a, b),), x * 6)

    x = torch.tensor([12, 8, 6, 3], device=device)
    record = assert_like(fn(in_order), fn(combined), x, options={})
    assert record.fallbacks == ["higher_order.associative_scan"]


def test_the_public_function_compiles_for_a_gpu():
    def fn(x):
        return associative_scan(lambda a, b: torch.logaddexp(a, b), x, 1, reverse=True)

    with FakeTensorMode():
        example = torch.empty(8, 40, device="cuda", dtype=torch.bfloat16)
    program = pipeline.export(fn, (example,), target="sm_90", options=STRICT)
    assert program.kernels and all(kernel.binary for kernel in program.kernels)
