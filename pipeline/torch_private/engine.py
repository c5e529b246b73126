"""Lets checks see autograd's graph before a backward pass runs, from `backward` or from `grad`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property
from graphlib import TopologicalSorter
from typing import Any

import torch
from torch._dynamo.eval_frame import skip_code
from torch.autograd.graph import GradientEdge

Edge = tuple[Any, int]  # a node of autograd's graph, and one of its outputs


def edge_of(x: Any) -> Edge:
    """It has no node if `x` is a leaf, or no tensor."""
    if isinstance(x, torch.Tensor):
        return x.grad_fn, x.output_nr
    return x[:2] if isinstance(x, GradientEdge) else (None, 0)


def behind(roots: Iterable[Edge]) -> Iterator[Edge]:
    """The edges that a backward pass goes on to."""
    seen = {node for node, _ in roots if node}
    pending = list(seen)
    while pending:
        for edge in pending.pop().next_functions:
            if node := edge[0]:
                yield edge
                if node not in seen:
                    seen.add(node)
                    pending.append(node)


def edges_from(roots: Iterable[Edge]) -> set[Edge]:
    """The roots that have a node, and all that is behind them."""
    starts = [edge for edge in roots if edge[0]]
    return {*starts, *behind(starts)}


def leading_to(roots: Sequence[Edge]) -> dict[Any, int]:
    """For each edge behind the roots and each node, a bit for each root that leads to it."""
    bits: dict[Any, int] = {}
    for bit, (node, _) in enumerate(roots):
        bits[node] = bits.get(node, 0) | 1 << bit
    edges = {node: node.next_functions for node, _ in edges_from(roots)}
    order = TopologicalSorter({node: [x for x, _ in own if x] for node, own in edges.items()})
    for node in reversed(list(order.static_order())):
        for edge in edges[node]:
            for key in (edge, edge[0]):
                bits[key] = bits.get(key, 0) | bits.get(node, 0)
    return bits


class Pass:
    """It is asked for the gradients of `inputs`. Without any, the whole graph runs."""

    def __init__(self, roots: Sequence[Any], inputs: Sequence[Any]) -> None:
        self.roots, self.inputs = list(map(edge_of, roots)), inputs

    @cached_property
    def taken(self) -> set[Edge]:
        return edges_from(self.roots)

    def asks_for_any(self, edges: Iterable[Edge]) -> bool:
        asked, leaves = set(map(edge_of, self.inputs)), set(map(id, self.inputs))
        return any(e in asked or id(getattr(e[0], "variable", None)) in leaves for e in edges)


Check = Callable[[Pass], AbstractContextManager[Any]]

_checks: list[Check] = []
_original = torch.autograd._engine_run_backward


def add(check: Check) -> None:
    """From now on, every backward pass of the process runs in that context."""
    if check not in _checks:
        _checks.append(check)
        torch.autograd._engine_run_backward = _run


def _run(t_outputs: Any, *args: Any, **kwargs: Any) -> Any:
    with _entered(t_outputs, args[3]):
        return _original(t_outputs, *args, **kwargs)


skip_code(_run.__code__)  # `disable` would also hold for what the pass calls


@torch.compiler.disable
def _entered(roots: Sequence[Any], inputs: Sequence[Any]) -> ExitStack:
    coming = Pass(roots, inputs)
    with ExitStack() as stack:
        for check in _checks:
            stack.enter_context(check(coming))
        return stack.pop_all()
