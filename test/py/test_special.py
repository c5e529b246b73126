"""Special functions that are built from simpler ones, over their ranges and at their edges."""

import math
from functools import partial

import pytest
import torch
from helpers import check
from torch import special

import pipeline

EDGES = [0.0, -0.0, 1, 2, 8, -1, -3, 1e-20, 1e20, math.inf, -math.inf, math.nan]
FUNCTIONS = {
    "digamma": torch.digamma,
    **{f"polygamma{n}": partial(torch.polygamma, n) for n in (2, 5)},
    **{name: getattr(special, name) for name in ("i0e", "i1e")},
    "k0": special.modified_bessel_k0,
    "scaled_k1": special.scaled_modified_bessel_k1,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_values_are_near_those_of_float64(device, dtype):
    names = [name for name in FUNCTIONS if dtype == torch.float32 or "gamma" in name]

    def fn(x):
        return {name: FUNCTIONS[name](x) for name in names}

    spread = torch.cat([torch.rand(2000) * 26 - 13, torch.logspace(-4, 3, 200)]).to(dtype)
    x = torch.cat([spread, torch.tensor(EDGES, dtype=dtype)]).to(device)
    got = pipeline.compile(fn, fullgraph=True, options={"fallback": "error"})(x)
    want, own, eps = fn(x.double()), fn(x), torch.finfo(dtype).eps
    slack = 1e-9 if dtype == torch.float64 else 64 * eps  # eager loses digits near the poles
    for name in names:
        wanted = want[name].to(dtype).where(own[name].isfinite(), own[name])
        torch.testing.assert_close(
            got[name], wanted, rtol=slack, atol=slack, equal_nan=True, msg=f"{name}: {{}}".format
        )


def test_the_gradients_of_lgamma_and_digamma_compile(device):
    x = (torch.rand(64, device=device) * 8 + 0.1).requires_grad_()
    check(lambda x: (x.lgamma(), (-x).digamma().detach(), x.digamma()), x, backward=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_nextafter_in_16_bits(device, dtype):
    limits = torch.finfo(dtype)
    values = [0.0, 1, limits.tiny * limits.eps, limits.max, math.inf, math.nan]
    x = torch.tensor([*values, *(-value for value in values)], dtype=dtype, device=device)
    check(lambda x: torch.nextafter(x[:, None], x), x)
