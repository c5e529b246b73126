"""The ops that PyTorch's own decompositions break up for us.

Tracing one costs about a millisecond for each op that it makes, and it need not round as eager
does. So this is for the long tail; what models commonly use has a rule.
"""

from collections.abc import Callable
from functools import cache, partial
from math import prod
from string import ascii_lowercase
from typing import Any

from torch.fx.experimental.symbolic_shapes import guard_or_false

import pipeline.frontend.rules  # noqa: F401 (registers them)
from pipeline.frontend.capture import user_rules
from pipeline.frontend.capture.fake_strides import decomposed
from pipeline.frontend.capture.sampling import multinomial, rrelu
from pipeline.frontend.capture.tracing import AMENDED
from pipeline.frontend.fx.registry import aten, rule_for
from pipeline.frontend.importer.rehearsal import refusal
from pipeline.torch_private.tracing import get_decompositions

_MOST_BETWEEN_PRODUCTS = 1 << 26  # elements. Eager's loop needs no such memory
_OPS = [
    *(aten._euclidean_dist, aten._weight_norm_interface, aten.dist, aten.norm, aten.renorm),
    *(aten.addr, aten.linalg_cross, aten.trace, aten.vdot),
    *(aten.isin, aten.ldexp, aten.mvlgamma, aten.rrelu_with_noise_backward),
    *(aten._chunk_cat, aten.as_strided_copy, aten.block_diag, aten.channel_shuffle, aten.rot90),
    *(aten.affine_grid_generator, aten.grid_sampler_2d, aten.col2im, aten.im2col),
    *(aten.multi_margin_loss, aten.multilabel_margin_loss_forward),
    *(aten.soft_margin_loss, aten.soft_margin_loss_backward),
]


def _unique(x: Any, sorted: bool = True, return_inverse: bool = False) -> Any:
    """Tracing takes this op's size from a run on zeros, but knows that `_unique2`'s is unknown."""
    return aten._unique2(x, sorted, return_inverse)[:2]


def _check_status(status: Any, name: str, is_matrix: bool) -> None:
    """Tracing drops this op, which has no result, but keeps an assertion."""
    aten._assert_async.msg((status == 0).all(), f"{name} failed on a singular or indefinite matrix")


def _assert_async(condition: Any) -> None:
    """Tracing keeps only the form that has a message."""
    aten._assert_async.msg(condition, "a false value")


def _trilinear(a: Any, b: Any, c: Any, *dims: Any, unroll_dim: int = 1) -> Any:
    """`bilinear` and its gradients as two products. Eager makes two for each output feature."""
    *missing, summed = dims[:4]
    letters = ascii_lowercase[: a.ndim + len(missing[0])]
    first, second, third, result = (
        "".join(x for dim, x in enumerate(letters) if {dim, dim - len(letters)}.isdisjoint(left))
        for left in (*missing, summed)
    )
    sizes = dict(zip(first + second + third, (*a.shape, *b.shape, *c.shape)))
    between = (sizes[x] for x in set(first + second) & set(third + result))
    if len(sizes) < len(letters) or not guard_or_false(prod(between) <= _MOST_BETWEEN_PRODUCTS):
        return NotImplemented
    return aten.einsum(f"{first},{second},{third}->{result}", [a, b, c]).contiguous()


def _unless_refused(op: Any, decomposition: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A call that eager refuses stays whole, for PyTorch to raise its error."""
    if refusal(op, args, kwargs):
        return NotImplemented
    return decomposed(op, decomposition, *args, **kwargs)


def decompositions() -> dict[Any, Callable[..., Any]]:
    """The table for AOTAutograd and export."""
    return _own_decompositions() | user_rules.decompositions()


@cache
def _own_decompositions() -> dict[Any, Callable[..., Any]]:
    """A rule wins over a decomposition."""
    table = get_decompositions(_OPS)
    table[aten._unique.default] = _unique
    table[aten._assert_async.default] = _assert_async
    table[aten._linalg_check_errors.default] = _check_status
    table[aten.multinomial.default] = multinomial
    table[aten.rrelu_with_noise_functional.default] = rrelu
    table[aten._trilinear.default] = _trilinear
    kept = (op for op in table if rule_for(op) is None)
    return {op: partial(_unless_refused, op, table[op]) for op in kept} | AMENDED
