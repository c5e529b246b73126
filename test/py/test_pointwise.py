"""Pointwise ops, activations, factories and the `_foreach_*` ops."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_equal, check

import pipeline

INF, NAN = math.inf, math.nan
HARD = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 7.25, -100.0, 1e-3, INF, -INF, NAN]
FLOATS = [torch.float32, torch.bfloat16]


def pairs(values, device, dtype):
    x = torch.tensor(values, device=device).to(dtype)
    return x.repeat_interleave(len(x)), x.repeat(len(x))


def compiled(fn):
    return pipeline.compile(fn, fullgraph=True, options={"fallback": "error"})


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float16, torch.float64])
def test_arithmetic_is_exact(device, dtype):
    def fn(a, b):
        return (a + b) * a - b / a, a * 0.3, a + 2, 1 - b, -a, a.abs(), a < b, a >= 0.5, a != b

    check(fn, *pairs([*HARD, *torch.randn(20).tolist()], device, dtype), exact=True)


def test_scalars_round_as_on_cuda(device):
    x = torch.randn(500, device=device).bfloat16()
    wide = torch.randn(500, device=device)
    scale = torch.tensor(0.1, device=device)
    got = compiled(lambda x, wide, scale: (x + 0.1, wide / 3, x * scale))(x, wide, scale)
    want = (x.float() + 0.1).bfloat16(), wide * (1 / 3), x * scale.bfloat16()
    for ours, theirs in zip(got, want):
        assert_equal(ours, theirs, exact=True)


def test_multiply_adds_round_once(device):
    def fn(x, a, b):
        return x.add(a, alpha=0.375), x.addcmul(a, b), x.lerp(a, 0.375)

    x, a, b = torch.randn(3, 500, device=device)
    want = x + a.double() * 0.375, x + a.double() * b, x + (a - x).double() * 0.375
    for ours, theirs in zip(compiled(fn)(x, a, b), want):
        assert_equal(ours, theirs.float(), exact=True)


def test_float_division_and_selection(device):
    def fn(a, b):
        quotients = a // b, a.div(b, rounding_mode="trunc"), a % b, a.fmod(b), a // 0.25, a % -2
        extremes = a.maximum(b), a.minimum(b), a.fmax(b), a.fmin(b), a.clamp(-1, 2), a.clamp(min=b)
        chosen = a.where(a > b, 2.0), a.masked_fill(b < 0, -INF), a.heaviside(b), a.copysign(b)
        return quotients, extremes, chosen, a.logaddexp(b), a.logaddexp2(b), a.xlogy(b), a**b

    check(fn, *pairs(HARD, device, torch.float32))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int64])
def test_integers(device, dtype):
    def fn(a, b):
        d = b.where(b != 0, 3)
        quotients = a // d, a % d, a.fmod(d), a.div(d, rounding_mode="trunc")
        bits = a << b, a >> b, a & b, a | 5, a ^ b, ~a, a.logical_xor(b), a.signbit()
        return quotients, bits, a.sub(b, alpha=3), a * b + 200, a**5, a**b, -a, a.abs(), a.sign()

    check(fn, *pairs([0, 1, -1, 2, 7, 8, -9, 63, 64, 127, -127], device, dtype), exact=True)


def test_booleans(device):
    def fn(a, b):
        return a + b, a * b, a > b, a <= b, a.maximum(b), ~a ^ b, a + True, a * 2, a.sign()

    check(fn, *pairs([0, 1], device, torch.bool), exact=True)


def test_promotion(device):
    def fn(half, whole, small, zero_d):
        compared = half == 0.1, half == zero_d, whole > 2.5, whole == half, small < whole
        return compared, half + whole, small + whole, whole / small, whole * zero_d, small + 0.5

    half = torch.tensor([0.1, 256.0, 3.0], device=device).bfloat16()
    whole = torch.tensor([2, 257, -3], device=device)
    small = torch.tensor([200, 1, 4], device=device, dtype=torch.uint8)
    check(fn, half, whole, small, torch.tensor(0.1, device=device, dtype=torch.float64), exact=True)


@pytest.mark.parametrize("dtype", FLOATS)
def test_functions(device, dtype):
    names = "exp expm1 log log1p sqrt rsqrt sin tan acos tanh erf erfinv floor ceil round frac sign"
    names += " signbit isnan isinf isposinf isneginf nan_to_num logit reciprocal sigmoid deg2rad"
    functions = [getattr(torch, name) for name in names.split()]

    def fn(x):
        return [f(x) for f in functions], [x**n for n in (0, 1, 2, 3, -1, -2, 1.5)], 2**x

    check(fn, torch.tensor(HARD, device=device, dtype=dtype))


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float16, torch.float64])
def test_frexp(device, dtype):
    limits = torch.finfo(dtype)
    subnormal = [limits.tiny * limits.eps, limits.tiny * -0.75]
    x = torch.tensor([*HARD, *subnormal, limits.tiny, limits.max], device=device, dtype=dtype)
    check(lambda x: tuple(x.frexp()), x, exact=True)
    x = torch.randn(50, device=device, dtype=dtype, requires_grad=True)
    check(lambda x: x.frexp().mantissa, x, backward=True)


ACTIVATIONS = [
    *(F.relu, F.relu6, F.leaky_relu, F.elu, F.selu, F.celu, F.silu, F.mish, F.softplus, F.glu),
    *(F.hardswish, F.hardsigmoid, F.hardshrink, F.softshrink, F.logsigmoid, F.sigmoid, F.tanh),
    *(F.gelu, lambda x: F.gelu(x, approximate="tanh"), lambda x: F.prelu(x, x[0, :1])),
]


@pytest.mark.parametrize("dtype", FLOATS)
def test_activations_and_their_gradients(device, dtype):
    xs = [(torch.randn(4, 50, device=device) * 3).to(dtype).requires_grad_() for _ in ACTIVATIONS]
    check(lambda xs: [f(x) for f, x in zip(ACTIVATIONS, xs)], xs, backward=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_factories(device, dynamic):
    def fn(x):
        n, on = x.shape[0], {"device": x.device}
        filled = (
            torch.full((n, 2), n, **on),
            x.new_ones(3),
            torch.full_like(x, -0.0),
            x.new_zeros(n),
        )
        ramps = (
            torch.arange(n, **on),
            torch.arange(n, -3, -2, **on),
            torch.arange(0.5, 4, 0.3, **on),
        )
        spaced = torch.linspace(-1, 2, n, **on), torch.linspace(3, 4, 1, **on)
        return filled, ramps, spaced, torch.eye(n, 4, **on), x * n + x / n

    check(fn, torch.randn(7, 3, device=device), dynamic=dynamic)


def test_foreach(device):
    def fn(xs, ys, scale):
        torch._foreach_lerp_(xs, ys, 0.1)
        torch._foreach_addcmul_(xs, ys, ys, [0.5, 2.0, 1.0])
        torch._foreach_mul_(xs, scale)
        roots = torch._foreach_add(torch._foreach_sqrt(torch._foreach_abs(ys)), 1e-3)
        torch._foreach_addcdiv_(xs, ys, roots, -0.1)
        others = (
            torch._foreach_pow(2.0, ys),
            torch._foreach_clamp_min(ys, 0),
            torch.ops.aten._foreach_max(ys),
        )
        return others, torch._foreach_norm(xs), torch._foreach_sub(xs, ys, alpha=2)

    xs, ys = ([torch.randn(s, device=device) for s in ((5, 7), (), (33,))] for _ in range(2))
    check(fn, xs, ys, torch.tensor(0.7, device=device))
