"""Which nodes of a graph have the same value in every call, as long as the weights do."""

import operator
from collections.abc import Iterable
from typing import Any

from torch.fx import Graph, Node

from pipeline import torch_private
from pipeline.frontend.building.calls import is_literal
from pipeline.frontend.fx.nodes import fakes_in, is_aten, is_plain, is_random, leaves
from pipeline.frontend.fx.writes import Writes
from pipeline.frontend.rewrites.evaluation import is_static
from pipeline.frontend.rules.products import GENERATED

_LIBRARY_OPS = {twin: op for op, twin in GENERATED.items()}


def constants(graph: Graph, weights: Iterable[Node], writes: Writes) -> set[Node]:
    """A weight that the graph writes to is none, nor is anything in memory that it writes to."""
    found = {node for node in weights if _is_fixed(node, writes)}
    for node in graph.nodes:
        if found.issuperset(node.all_input_nodes) and _is_pure(node) and _is_fixed(node, writes):
            found.add(node)
    return found


def op_of(node: Node) -> Any:
    """The op by which PyTorch computes a node."""
    return _LIBRARY_OPS.get(node.target, node.target)  # type: ignore[arg-type]


def _is_fixed(node: Node, writes: Writes) -> bool:
    fakes = fakes_in(node)
    is_dense = all(is_plain(x) and is_static(x) and not x.is_conj() for x in fakes)
    return bool(fakes) and is_dense and not writes.writers(node)


def _is_pure(node: Node) -> bool:
    if node.target is operator.getitem:
        return True
    op, arguments = op_of(node), leaves((node.args, node.kwargs))
    if not is_aten(op) or is_random(op) or torch_private.is_mutating(op):
        return False
    return all(isinstance(x, Node) or is_literal(x) for x in arguments)
