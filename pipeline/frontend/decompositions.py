"""The ops that PyTorch's own decompositions break up for us.

Tracing one costs about a millisecond for each op that it makes, and it need not round as eager
does. So this is for the long tail; what models commonly use has a rule.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import pipeline.frontend.rules  # noqa: F401 (registers them)
from pipeline.frontend import decomposed_structural
from pipeline.frontend.registry import aten, rule_for
from pipeline.frontend.tracing import AMENDED
from pipeline.frontend.user_rules import USER_RULES
from pipeline.torch_private import get_decompositions

OPS = [
    aten._chunk_cat,
    aten._euclidean_dist,
    aten._weight_norm_interface,
    aten.addr,
    aten.dist,
    aten.isin,
    aten.ldexp,
    aten.linalg_cross,
    aten.mvlgamma,
    aten.norm,
    aten.renorm,
    aten.rrelu_with_noise_backward,
    aten.trace,
    aten.vdot,
]


def _unique(x: Any, sorted: bool = True, return_inverse: bool = False) -> Any:
    """Tracing takes this op's size from a run on zeros, but knows that `_unique2`'s is unknown."""
    return aten._unique2(x, sorted, return_inverse)[:2]


def decompositions() -> dict[Any, Callable[..., Any]]:
    """The table for AOTAutograd and export."""
    return _own_decompositions() | USER_RULES


@cache
def _own_decompositions() -> dict[Any, Callable[..., Any]]:
    """A rule wins over a decomposition."""
    table = get_decompositions([*OPS, *decomposed_structural.OPS])
    table[aten._unique.default] = _unique
    return {op: function for op, function in table.items() if rule_for(op) is None} | AMENDED
