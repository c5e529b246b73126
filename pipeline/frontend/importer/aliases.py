"""Outputs that are views of a mutated input.

The functional graph views the input's new value instead. With symbolic sizes, AOTAutograd then
gives the caller a view of the input at the strides and offset of what the graph returned. So the
graph must return a view of the input itself, which also spares it a copy.
"""

from typing import Any, cast

from torch.fx import Graph, Node

from pipeline.frontend.fx.editing import rebased
from pipeline.frontend.fx.nodes import calls_of
from pipeline.frontend.fx.registry import aten
from pipeline.torch_private import autograd

_ALIASES = "aliases_of_inputs"


def note_aliases(graph: Graph) -> None:
    """Keeps what AOTAutograd knows of the forward graph that it has just traced."""
    input_count = len(graph.find_nodes(op="placeholder"))
    graph.output_node().meta[_ALIASES] = autograd.aliases_of_mutated_inputs(input_count)


def is_forward(output: Node) -> bool:
    return _ALIASES in output.meta


def view_inputs(graph: Graph) -> None:
    """Comes after `mark_in_place`, which would take the new views for reads of the old contents."""
    output, inputs = graph.output_node(), graph.find_nodes(op="placeholder")
    if not (aliases := output.meta.get(_ALIASES)):
        return
    results = list(cast(Any, output.args[0]))
    written = {copy.args[0]: copy.args[1] for copy in calls_of(graph, aten.copy_.default)}
    for position, number, returned_at in aliases:
        base = inputs[number]
        new_value = written.get(base) if returned_at is None else results[returned_at]
        if new_value and results[position] is not new_value:
            results[position] = rebased(results[position], {new_value: base})
    output.args = (tuple(results),)
