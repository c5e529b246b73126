"""The `_foreach_*` ops: the rule for one tensor, applied to each."""

from functools import partial
from typing import Any

from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.tensor import Tensor
from pipeline.frontend.fx.registry import aten, rule, rule_for

_SAME_NAME = (
    *("abs", "neg", "sign", "reciprocal", "sqrt", "rsqrt", "ceil", "floor", "round", "trunc"),
    *("frac", "exp", "expm1", "log", "log2", "log10", "log1p", "sigmoid", "erf", "erfc", "lgamma"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"),
    *("maximum", "minimum", "clamp_min", "clamp_max", "max", "copy", "zero"),
)
_SINGLE = {
    **{getattr(aten, f"_foreach_{name}"): getattr(aten, name).default for name in _SAME_NAME},
    aten._foreach_add: aten.add.Tensor,
    aten._foreach_sub: aten.sub.Tensor,
    aten._foreach_mul: aten.mul.Tensor,
    aten._foreach_div: aten.div.Tensor,
    aten._foreach_pow: aten.pow.Tensor_Tensor,
    aten._foreach_lerp: aten.lerp.Tensor,
}


def _each(single: Any, g: Builder, *args: Any, **kwargs: Any) -> list[Tensor]:
    function, outs, results = rule_for(single), g.out, []
    assert function is not None
    for at, out in enumerate(outs):
        g.out = out
        own = (arg[at] if isinstance(arg, list | tuple) else arg for arg in args)
        results.append(function(g, *own, **kwargs))
    g.out = outs
    return results


for _op, _single in _SINGLE.items():
    rule(_op)(partial(_each, _single))


def _each_scaled(
    single: Any, g: Builder, xs: list[Tensor], a: list[Tensor], b: list[Tensor], value: Any = 1
) -> list[Tensor]:
    if isinstance(value, Tensor) and value.ndim:
        value = [value.select(0, at) for at in range(len(xs))]
    return _each(single, g, xs, a, b, value)


rule(aten._foreach_addcmul)(partial(_each_scaled, aten.addcmul.default))
rule(aten._foreach_addcdiv)(partial(_each_scaled, aten.addcdiv.default))


@rule(aten._foreach_norm)
def foreach_norm(g: Builder, xs: list[Tensor], order: Any = 2, dtype: Any = None) -> list[Tensor]:
    return _each(aten.linalg_vector_norm.default, g, xs, order)
