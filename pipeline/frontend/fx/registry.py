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
RULES: dict[Any, Callable[..., Any]] = {}


def rule(*ops: Any) -> Callable[[Rule], Rule]:
    """Registers a rule for overloads, or for every overload of a packet that mutates nothing."""

    def register(function: Rule) -> Rule:
        for op in ops:
            assert op not in RULES, f"{op} has two rules"
            RULES[op] = function
        return function

    return register


def rule_for(op: Any) -> Callable[..., Any] | None:
    if op in RULES:
        return RULES[op]
    packet = getattr(op, "overloadpacket", None)
    return RULES[packet] if packet in RULES and not is_mutating(op) else None
