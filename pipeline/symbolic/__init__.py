"""Integer expressions for sizes and indices, and proofs about them."""

from pipeline.symbolic.bounds import INF, Bounds
from pipeline.symbolic.expr import (
    APPLY,
    Atom,
    Expr,
    ExprLike,
    ceildiv,
    dense_strides,
    dot,
    expr,
    join,
    maximum,
    minimum,
    parse,
    parse_list,
    product,
    symbol,
    unflatten,
)

__all__ = [
    "APPLY",
    "INF",
    "Atom",
    "Bounds",
    "Expr",
    "ExprLike",
    "ceildiv",
    "dense_strides",
    "dot",
    "expr",
    "join",
    "maximum",
    "minimum",
    "parse",
    "parse_list",
    "product",
    "symbol",
    "unflatten",
]
