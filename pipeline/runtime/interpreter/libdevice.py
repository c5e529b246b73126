"""The libdevice functions that kernels call. Those on f32 are computed in f64 and rounded."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from pipeline.runtime.interpreter.errors import Fault
from pipeline.runtime.interpreter.numbers import Array, bits

Function = Callable[..., Array]


def _by_torch(function: Callable[[torch.Tensor], torch.Tensor]) -> Function:
    return lambda x: function(torch.from_numpy(x)).numpy()


# These have exact results in their operands' own type.
_EXACT: dict[str, Any] = {
    name: getattr(np, name)
    for name in ("floor", "ceil", "trunc", "rint", "sqrt", "copysign", "nextafter", "fmod")
}
_SAME_NAME = "exp exp2 expm1 log log2 log10 log1p cbrt sin cos tan sinh cosh tanh hypot"
_INVERSES = "sin cos tan sinh cosh tanh tan2"
_SPECIAL, _BESSEL = "erf erfc erfcx erfinv", "j0 j1 y0 y1"
_ROUNDED: dict[str, Any] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in _INVERSES.split()},
    # `np.power` takes a square root for a lone exponent of 0.5, which differs at -0 and -inf.
    "pow": lambda x, y: np.power(*(np.array(v) for v in np.broadcast_arrays(x, y))),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    **{name: _by_torch(getattr(torch.special, name)) for name in _SPECIAL.split()},
    **{name: _by_torch(getattr(torch.special, f"bessel_{name}")) for name in _BESSEL.split()},
    "erfcinv": _by_torch(lambda x: torch.special.ndtri(x / 2) / -math.sqrt(2)),
    "lgamma": _by_torch(torch.lgamma),
    "normcdf": _by_torch(lambda x: torch.erfc(x / -math.sqrt(2)) / 2),
    "normcdfinv": _by_torch(torch.special.ndtri),
    "cyl_bessel_i0": _by_torch(torch.special.i0),
    "cyl_bessel_i1": _by_torch(torch.special.i1),
}
_BINARY = ("pow", "atan2", "hypot", "copysign", "nextafter", "fmod")


def function(name: str) -> Function:
    """The mathematical function of this name, on f32 or f64."""
    if name in _EXACT:
        return _EXACT[name]
    wide = _ROUNDED[name]
    return lambda *xs: wide(*[x.astype(np.float64) for x in xs]).astype(xs[0].dtype, copy=False)


# Each symbol's operand types, result type and meaning.
_SYMBOLS: dict[str, tuple[list[str], str, Function]] = {
    **{
        f"__nv_{name}{suffix}": ([type] * (1 + (name in _BINARY)), type, function(name))
        for name in (*_EXACT, *_ROUNDED)
        for suffix, type in (("f", "f32"), ("", "f64"))
    },
    "__nv_fsqrt_rn": (["f32"], "f32", np.sqrt),
    "__nv_dsqrt_rn": (["f64"], "f64", np.sqrt),
    "__nv_int2float_rn": (["i32"], "f32", lambda x: x.astype(np.float32)),
    "__nv_ll2float_rn": (["i64"], "f32", lambda x: x.astype(np.float32)),
    "__nv_uint2float_rn": (["i32"], "f32", lambda x: bits(x).astype(np.float32)),
    "__nv_ull2float_rn": (["i64"], "f32", lambda x: bits(x).astype(np.float32)),
}


def resolve(symbol: str, operands: Sequence[str], result: str) -> Function:
    """The function for a call. Triton compiles one of the wrong width in silence."""
    if symbol not in _SYMBOLS:
        raise Fault(f"unknown libdevice symbol {symbol}")
    takes, gives, meaning = _SYMBOLS[symbol]
    if (takes, gives) != (list(operands), result):
        wanted, found = f"({', '.join(takes)}) -> {gives}", f"({', '.join(operands)}) -> {result}"
        raise Fault(f"{symbol} has type {wanted}, but is called as {found}")
    return meaning
