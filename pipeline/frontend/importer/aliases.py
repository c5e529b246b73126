"""Outputs that are views of a mutated input.

The functional graph views the input's new value instead. With symbolic sizes, AOTAutograd then
gives the caller a view of the input at the strides and offset of what the graph returned. So the
graph must return a view of the input itself, which also spares it a copy.
"""

import operator
from typing import Any, cast

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from pipeline import torch_private
from pipeline.frontend.fx import editing
from pipeline.frontend.fx.registry import aten

_ALIASES = "aliases_of_inputs"


def note_aliases(graph: Graph) -> None:
    """Keeps what AOTAutograd knows of the forward graph that it has just traced."""
    input_count = len(graph.find_nodes(op="placeholder"))
    graph.output_node().meta[_ALIASES] = torch_private.aliases_of_mutated_inputs(input_count)


def is_forward(output: Node) -> bool:
    return _ALIASES in output.meta


def view_inputs(graph: Graph) -> None:
    """Comes after `mark_in_place`, which would take the new views for reads of the old contents."""
    output, inputs = graph.output_node(), graph.find_nodes(op="placeholder")
    aliases = output.meta.get(_ALIASES)
    if not aliases:
        return
    results = list(cast(Any, output.args[0]))
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    written = {copy.args[0]: copy.args[1] for copy in copies}
    for position, number, returned_at in aliases:
        base = inputs[number]
        new_value = written.get(base) if returned_at is None else results[returned_at]
        views = _views_between(new_value, results[position])
        for view in views:
            args, kwargs = (base, *view.args[1:]), view.kwargs
            fakes, settings = map_arg((args, kwargs), lambda node: node.meta["val"])
            base = editing.insert(
                output, view.target, args, view.target(*fakes, **settings), **kwargs
            )
        if views:
            results[position] = base
    output.args = (tuple(results),)


def _views_between(base: Node | None, node: Node) -> list[Any]:
    """The views that lead from `base` to `node`, in order, or none if there is no such chain."""
    views: list[Node] = []
    while node is not base:
        if not (node.target is operator.getitem or getattr(node.target, "is_view", False)):
            return []
        views.insert(0, node)
        node = node.all_input_nodes[0]
    return views
