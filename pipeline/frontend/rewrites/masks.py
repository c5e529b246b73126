"""Proves that an attention mask keeps every score, or exactly the causal ones."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from pipeline import ir, torch_private
from pipeline.analysis.positions import Fact, Positions
from pipeline.dialects.graph import position
from pipeline.frontend.fx.nodes import fake_of
from pipeline.frontend.fx.writes import Writes
from pipeline.frontend.importer import Importer
from pipeline.frontend.rewrites import evaluation
from pipeline.symbolic import Expr

# Added to a score, anything up to this leaves it a weight of exactly zero.
_DROPS = -1e38


class Pattern(Enum):
    FULL = auto()
    CAUSAL = auto()


def pattern_of(mask: Node, writes: Writes) -> Pattern | None:
    """By analysis if that decides it, which is quick and holds at any size, or by evaluation."""
    try:
        steps = evaluation.recipe(mask)
        if any(map(writes.writers, steps)):
            return None
        if (fact := _analysed(*_recorded(steps))) and (
            found := _pattern_of_fact(fact, fake_of(mask))
        ):
            return found
        values = evaluation.evaluate(steps)
    except evaluation.NotConstant:
        return None
    with torch_private.unset_fake_temporarily():
        return _pattern_of_values(values)


def _keeps(x: Any, is_boolean: bool) -> Any:
    return x if is_boolean else x == 0


def _drops(x: Any, is_boolean: bool) -> Any:
    return x == 0 if is_boolean else x <= _DROPS


def _recorded(steps: Sequence[Node]) -> tuple[Graph, Node]:
    """The ATen ops that the steps come to, and the node of their result."""
    graph, nodes = Graph(), dict[int, Node]()

    def added(node: Node, fake: Any) -> Node:
        node.meta["val"], nodes[id(fake)] = fake, node
        return node

    def node_of(fake: Tensor) -> Node:
        return nodes.get(id(fake)) or added(graph.placeholder(f"unknown{len(nodes)}"), fake)

    def on_op(op: Any, args: Any, kwargs: Any) -> Any:
        out = op(*args, **kwargs)
        if isinstance(out, Tensor):
            operands = torch_private.pytree.tree_map_only(Tensor, node_of, (args, kwargs))
            added(graph.call_function(op, *operands), out)
        return out

    with fake_of(steps[-1]).fake_mode, torch_private.enable_python_dispatcher():
        result = node_of(evaluation.replay(steps, fake_of, on_op))
    graph.output(())
    return graph, result


def _analysed(graph: Graph, mask: Node) -> Fact | None:
    with ir.session():
        importer = Importer(GraphModule({}, graph), fake_of(mask).device, _no_subgraph)
        importer.run()
        value = importer.values[mask].value
        return Positions(importer.function).facts.get(value)


def _no_subgraph(_: GraphModule) -> Any:
    raise evaluation.NotConstant


def _pattern_of_fact(fact: Fact, mask: Tensor) -> Pattern | None:
    is_boolean = mask.dtype == torch.bool
    yes, no = (x.constant if isinstance(x, Expr) else x for x in fact[:2])
    if _keeps(yes, is_boolean) and _keeps(no, is_boolean):
        return Pattern.FULL
    if len(fact.margins) != 1 or mask.ndim < 2 or None in (yes, no):
        return None
    (margin,), (*_, row, column) = fact.margins, position(mask.ndim)
    if _keeps(no, is_boolean):
        margin, yes, no = -margin - 1, no, yes
    is_causal = margin == row - column and _keeps(yes, is_boolean) and _drops(no, is_boolean)
    return Pattern.CAUSAL if is_causal else None


def _pattern_of_values(mask: Tensor) -> Pattern | None:
    is_boolean = mask.dtype == torch.bool
    kept = _keeps(mask, is_boolean)
    if kept.all():
        return Pattern.FULL
    if mask.ndim < 2 or 1 in mask.shape[-2:]:  # broadcast, it is no triangle
        return None
    lower = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).tril()
    dropped = _drops(mask if is_boolean else mask.float(), is_boolean)
    return Pattern.CAUSAL if torch.where(lower, kept, dropped).all() else None
