"""Keeps what an unused output would add out of the gradients.

Eager never runs the backward pass of such an output. A graph gets zeros for its tangent, and those
times an infinite slope are NaN. So where the terms of several outputs meet, each passes a *gate*,
which a flag closes. A gradient that no used output reaches is None.
"""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from pipeline.frontend.fx.editing import emit, replace
from pipeline.frontend.fx.nodes import calls_of, fake_of, fakes_in, is_plain
from pipeline.frontend.fx.registry import aten
from pipeline.runtime.reach import Reach
from pipeline.torch_private import tangents
from pipeline.torch_private.ties import tied

_IS_USERS = "is_users_gradient"  # which need not be zero where its tangents are


def drop_needless_ties(joint: Graph) -> None:
    """Most gradients depend on their tangents anyway, and a tie would be in the way of rewrites."""
    if ties := calls_of(joint, tied):
        reach = reach_of(joint, by_steps=False)
        for tie in ties:
            tie.meta[_IS_USERS] = True
            if reach.get(gradient := tie.args[0]) == reach.get(tie):
                gradient.meta[_IS_USERS] = True
                replace(tie, gradient)


def add_gates(backward: Graph) -> Reach:
    """Gives the graph a further input for each flag."""
    reach = reach_of(backward)
    stays_zero = set(tangents.placeholders(backward))  # since no saved tensor has a part in it
    count = len(stays_zero)
    flags: dict[tuple[frozenset[int], torch.device], Node] = {}
    for node in [node for node in backward.nodes if node in reach]:
        own, sources = reach[node], list(filter(_holds_tensors, node.all_input_nodes))
        # A sparse term cannot pass a gate, so its values do.
        is_last = len(own) < count and getattr(node.meta.get("val"), "is_sparse", False)
        gated = [x for x in sources if x in reach and (is_last or reach[x] != own)]
        gated = [x for x in gated if x not in stays_zero and _has_terms(fake_of(x))]
        for x in gated:
            key = reach[x], fake_of(x).device
            flags[key] = flags.get(key) or _new_flag(backward, fake_of(x))
            zero = emit(node, aten.new_zeros.default, flags[key], [], dtype=fake_of(x).dtype)
            node.replace_input_with(x, emit(node, aten.where.self, flags[key], x, zero))
        if _IS_USERS not in node.meta and all(x in stays_zero or x in gated for x in sources):
            stays_zero.add(node)
    results: Any = backward.output_node().args[0]
    found = Reach(tuple(flags), tuple(reach.get(x, frozenset()) for x in results))
    for tie in calls_of(backward, tied):
        replace(tie, tie.args[0])
    return found


def reach_of(backward: Graph, by_steps: bool = True) -> dict[Node, frozenset[int]]:
    """The tangents that each tensor depends on. Eager runs all of a step, or none of it."""
    reach = {x: frozenset([n]) for n, x in enumerate(tangents.placeholders(backward))}
    calls = [x for x in backward.nodes if x.op == "call_function" and _holds_tensors(x)]
    steps: dict[Any, frozenset[int]] = {}
    before = None
    while steps != before:
        before = dict(steps)
        for node in calls:
            if own := frozenset[int]().union(*(reach.get(x, ()) for x in node.all_input_nodes)):
                step = tangents.step_of(node) if by_steps else node
                reach[node] = steps[step] = own.union(steps.get(step, ()))
    return reach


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
