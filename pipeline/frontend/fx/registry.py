"""The table of op rules.

A rule takes `g`, a `Builder`, and the op's arguments, with a `Tensor` for a tensor or a symbolic
float and an `Expr` for a symbolic integer. It returns the op's results, which are then broadcast
and rounded to what eager gives. To leave this call to PyTorch, it raises `UnsupportedError`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from pipeline.torch_private import is_mutating

aten = torch.ops.aten
prims = torch.ops.prims

Rule = TypeVar("Rule", bound=Callable[..., Any])
Table = dict[Any, Callable[..., Any]]
RULES: Table = {}
COMPLEX_RULES: Table = {}  # for the calls that have a complex operand or result


def rule(*ops: Any, table: Table = RULES) -> Callable[[Rule], Rule]:
    """Registers a rule for overloads, or for every overload of a packet that mutates nothing."""

    def register(function: Rule) -> Rule:
        for op in ops:
            assert op not in table, f"{op} has two rules"
            table[op] = function
        return function

    return register


def rule_for(op: Any, table: Table = RULES) -> Callable[..., Any] | None:
    if op in table:
        return table[op]
    packet = getattr(op, "overloadpacket", None)
    return table[packet] if packet in table and not is_mutating(op) else None
