"""The cheaper arithmetic of bfloat16 and float16, tried on each of the 65,536 arguments."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import check

import pipeline
from pipeline.targets.target import TARGETS
from pipeline.targets.triton_private import compiles_for

aten = torch.ops.aten
halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def every(dtype, device):
    return torch.arange(-(2**15), 2**15, device=device).short().view(dtype)


def compiled(fn):
    return pipeline.compile(fn, fullgraph=True, options={"fallback": "error"})


def exact_gelu(x):
    """PyTorch's own cancels for a negative argument, even in float64. So does its tanh form."""
    return x * torch.erfc(-x / math.sqrt(2)) / 2


def exact_tanh_gelu(x):
    return x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


# Each function, and its exact form on float64.
FUNCTIONS = {
    "exp": (torch.exp, torch.exp),
    "tanh": (torch.tanh, torch.tanh),
    "sigmoid": (torch.sigmoid, torch.sigmoid),
    "logsigmoid": (F.logsigmoid, F.logsigmoid),
    "softplus": (F.softplus, F.softplus),
    "silu": (F.silu, F.silu),
    "mish": (F.mish, F.mish),
    "gelu": (F.gelu, exact_gelu),
    "tanh_gelu": (partial(F.gelu, approximate="tanh"), exact_tanh_gelu),
}
BACKWARD = {
    "silu": aten.silu_backward,
    "mish": aten.mish_backward,
    "gelu": aten.gelu_backward,
    "tanh_gelu": partial(aten.gelu_backward, approximate="tanh"),
}


def units_off(got, exact):
    """The error in units in the last place of `exact`, and 0 where `got` is `exact` rounded."""
    limits, nearest = torch.finfo(got.dtype), exact.to(got.dtype)
    unit = exact.abs().clamp(min=limits.tiny).log2().floor().exp2() * limits.eps
    error = ((got.double() - exact).abs() / unit).nan_to_num(math.inf, math.inf)
    return error.masked_fill((got == nearest) | (got.isnan() & exact.isnan()), 0)


@halves
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_within_one_unit_or_no_worse_than_eager(device, dtype, name):
    (fn, exact_fn), x = FUNCTIONS[name], every(dtype, device)
    got, eager, exact = compiled(lambda x: fn(x))(x), fn(x), exact_fn(x.double())
    error = units_off(got, exact)
    wrong = (error > units_off(eager, exact).clamp(min=1)) | error.isinf()
    same_sign = (got.signbit() == exact.signbit()) | (got.signbit() == eager.signbit())
    wrong |= ~(same_sign | exact.isnan())
    assert not wrong.any(), x[wrong]


@halves
@pytest.mark.parametrize("name", BACKWARD)
def test_a_slope_is_within_one_unit_but_for_what_cancels_in_float32(device, dtype, name):
    x = every(dtype, device)
    x = x[x.double().abs() < 1e12]  # beyond it, the cube overflows in eager too
    got = compiled(lambda grad, x: BACKWARD[name](grad, x))(torch.ones_like(x), x)
    wide = x.double().requires_grad_()
    (exact,) = torch.autograd.grad(FUNCTIONS[name][1](wide).sum(), wide)
    wrong = (units_off(got, exact) > 1) & ~((got.double() - exact).abs() < 2**-21)
    assert not wrong.any(), x[wrong]


def exact_ops(x, y):
    rounded = (x.float() * 1.3).to(x.dtype).float()
    return x.float(), rounded, x.clamp(0.5, 3), x.maximum(y), x.minimum(y), x < y, x >= y, x != y


@halves
def test_conversions_extremes_and_comparisons_are_exact(device, dtype):
    x = every(dtype, device)
    check(exact_ops, x, x.roll(12345), exact=True)


@pytest.mark.parametrize("target", TARGETS)
def test_every_target_has_the_instructions(target):
    if not compiles_for(target):
        pytest.skip(f"this release of Triton cannot compile for {target}")

    def fn(*pairs):
        return [(exact_ops(x, y), x.tanh().exp(), F.silu(x), y.softmax(0)) for x, y in pairs]

    pairs = [torch.empty(2, 512, dtype=dtype).unbind() for dtype in (torch.bfloat16, torch.float16)]
    kernels = pipeline.export(fn, tuple(pairs), target=target).kernels
    assert all(kernel.binary.startswith(b"\x7fELF") for kernel in kernels)
    assert "tanh.approx" in "".join(kernel.ptx for kernel in kernels)
