"""Keeps what an unused output would add out of the gradients.

Eager never runs the backward pass of such an output. A graph gets zeros for its tangent, and those
times an infinite slope are NaN. So where the terms of several outputs meet, each passes a *gate*,
which a flag closes. A gradient that no used output reaches is None.
"""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from pipeline.frontend.fx.editing import emit
from pipeline.frontend.fx.nodes import fake_of, fakes_in, is_plain, is_view, packet_of
from pipeline.frontend.fx.registry import aten
from pipeline.runtime.reach import Reach
from pipeline.torch_private import tangents

_ALWAYS = -1  # a tangent that is never missing
_JOINS = (aten.add, aten.cat, aten.stack)  # where autograd puts terms together
_ZEROS = (aten.zeros, aten.zeros_like, aten.new_zeros)


def add_gates(backward: Graph) -> Reach:
    """Gives the graph a further input for each flag."""
    reach = _reach(backward)
    stays_zero = set(tangents.placeholders(backward))  # since no saved tensor has a part in it
    count = len(stays_zero)
    flags: dict[tuple[frozenset[int], torch.device], Node] = {}
    for node in [node for node in backward.nodes if node in reach]:
        own, sources = reach[node], list(filter(_holds_tensors, node.all_input_nodes))
        # A sparse term cannot pass a gate, so its values do.
        is_last = len(own) < count and getattr(node.meta.get("val"), "is_sparse", False)
        gated = [x for x in sources if x in reach and (is_last or reach[x] != own)]
        gated = [x for x in gated if x not in stays_zero]
        gated = [x for x in gated if _ALWAYS not in reach[x] and _has_terms(fake_of(x))]
        for x in gated:
            key = reach[x], fake_of(x).device
            flags[key] = flags.get(key) or _new_flag(backward, fake_of(x))
            zero = emit(node, aten.new_zeros.default, flags[key], [], dtype=fake_of(x).dtype)
            node.replace_input_with(x, emit(node, aten.where.self, flags[key], x, zero))
        if all(x in stays_zero or x in gated for x in sources):
            stays_zero.add(node)
    results: Any = backward.output_node().args[0]
    return Reach(tuple(flags), tuple(reach.get(x, frozenset()) for x in results))


def _reach(backward: Graph) -> dict[Node, frozenset[int]]:
    """The tangents that each tensor depends on. Eager runs all of a step, or none of it."""
    reach = {x: frozenset([n]) for n, x in enumerate(tangents.placeholders(backward))}
    calls = [x for x in backward.nodes if x.op == "call_function" and _holds_tensors(x)]
    steps: dict[Any, frozenset[int]] = {}
    before = None
    while steps != before:
        before = dict(steps)
        for node in calls:
            if own := frozenset[int]().union(*(reach.get(x, ()) for x in node.all_input_nodes)):
                if packet_of(node) in _JOINS and _has_constant_term(node, reach):
                    own |= {_ALWAYS}
                step = tangents.step_of(node)
                reach[node] = steps[step] = own.union(steps.get(step, ()))
    return reach


def _has_constant_term(join: Node, reach: dict[Node, frozenset[int]]) -> bool:
    """A user's `Function` may make up a gradient, as for an auxiliary loss."""
    return any(
        x not in reach and _holds_tensors(x) and not _is_zero(x) for x in join.all_input_nodes
    )


def _is_zero(node: Node) -> bool:
    return _is_zero(node.all_input_nodes[0]) if is_view(node) else packet_of(node) in _ZEROS


def _holds_tensors(node: Node) -> bool:
    return any(isinstance(fake, torch.Tensor) for fake in fakes_in(node))


def _has_terms(fake: Any) -> bool:
    """The token that orders a graph's effects is an empty tensor."""
    is_real = is_plain(fake) and not statically_known_true(fake.numel() == 0)
    return is_real and (fake.is_floating_point() or fake.is_complex())


def _new_flag(graph: Graph, beside: Any) -> Node:
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        flag = graph.placeholder(f"is_used_{len(graph.nodes)}")
    with beside.fake_mode:
        flag.meta["val"] = beside.new_empty((), dtype=torch.bool)
    return flag
