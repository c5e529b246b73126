"""Outputs that share their memory, with a mutated input or with each other.

For a view of such an input, the functional graph views its new value. With symbolic sizes,
AOTAutograd then gives the caller a view of the input at the strides and offset of what the graph
returned. So the graph must return a view of the input itself, which also spares it a copy.
"""

from typing import Any, cast

from torch.fx import Graph, Node

from pipeline.frontend.fx.editing import insert, rebased
from pipeline.frontend.fx.nodes import calls_of, fake_of
from pipeline.frontend.fx.registry import aten
from pipeline.torch_private import autograd

_ALIASES = "aliases_of_inputs"


def note_aliases(graph: Graph) -> None:
    """Keeps what AOTAutograd knows of the forward graph that it has just traced."""
    inputs = list(graph.find_nodes(op="placeholder"))
    found = autograd.aliases_of_mutated_inputs(len(inputs))
    graph.output_node().meta[_ALIASES] = [(at, inputs[n].name, new) for at, n, new in found]


def part_from_differentiable(graph: Graph) -> None:
    """Were an output without a gradient the same object as one with, neither would have one."""
    output, needs = graph.output_node(), autograd.differentiable_outputs()
    results = list(cast(Any, output.args[0]))
    differentiable = {results[at] for at in needs if needs[at]}
    aliases: dict[Node, Node] = {}
    for at in needs:
        if not needs[at] and (node := results[at]) in differentiable:
            if node not in aliases:
                aliases[node] = insert(output, aten.alias.default, (node,), fake_of(node))
            results[at] = aliases[node]
    output.args = (tuple(results),)


def is_forward(output: Node) -> bool:
    return _ALIASES in output.meta


def view_inputs(graph: Graph) -> None:
    """Comes after `mark_in_place`, which would take the new views for reads of the old contents."""
    output = graph.output_node()
    if not (aliases := output.meta.get(_ALIASES)):
        return
    results = list(cast(Any, output.args[0]))
    written = {copy.args[0]: copy.args[1] for copy in calls_of(graph, aten.copy_.default)}
    inputs = {node.name: node for node in graph.find_nodes(op="placeholder")}
    for position, name, returned_at in aliases:
        base = inputs[name]
        new_value = written.get(base) if returned_at is None else results[returned_at]
        if new_value and results[position] is not new_value:
            results[position] = rebased(results[position], {new_value: base})
    output.args = (tuple(results),)
