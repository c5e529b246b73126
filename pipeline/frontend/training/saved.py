"""Copies what a partitioned graph hands to autograd, where sharing its memory would be wrong."""

import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from pipeline.frontend.fx.editing import insert, new_fake
from pipeline.frontend.fx.nodes import example_of, fake_of, is_backward, is_plain, storages
from pipeline.frontend.fx.registry import aten
from pipeline.frontend.fx.strides import is_distinct
from pipeline.frontend.fx.writes import Writes
from pipeline.torch_private import autograd
from pipeline.torch_private.ties import tied

_MOST_STATE_BYTES = 1 << 16  # up to which a copy costs no more than its launch


def unsaved_state(joint: Graph) -> set[torch.UntypedStorage]:
    """The small inputs, such as counters and averages, that eager's backward pass does not read.

    The caller is free to update these before that pass.
    """
    state: set[torch.UntypedStorage] = set()
    for node in autograd.inputs_without_gradients(joint):
        if is_plain(fake := fake_of(node)) and (size := example_of(fake.numel())):
            is_number = fake.is_cpu and fake.dtype == torch.float64 and not fake.ndim
            if size * fake.itemsize <= _MOST_STATE_BYTES and not is_number:
                state |= storages(node)
    for node in joint.nodes if state else ():
        if (is_backward(node) or "ac_graph_id" in node.meta) and storages(node):
            state -= storages(node.all_input_nodes)
    return state


def save_old_values(
    forward: GraphModule, backward: GraphModule, output_count: int, state: set[torch.UntypedStorage]
) -> None:
    """The partitioner may save an input that is then overwritten, or a view of one."""
    writes = Writes(forward.graph)
    output: Any = forward.graph.output_node()
    candidates = [node for node in output.args[0][output_count:] if is_plain(fake_of(node))]
    at_risk = {n for n in candidates if writes.may_change([n], after=n) or storages(n) & state}
    if not at_risk:
        return
    later_writes = Writes(backward.graph)
    received = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    results = list(output.args[0][:output_count])
    for saved in output.args[0][output_count:]:
        if saved not in at_risk:
            results.append(saved)
            continue
        # An input that the backward pass updates as well is saved itself, for that alone.
        original = received[saved.name]
        if updates := later_writes.writers(original):
            results.append(saved)
            if set(original.users) <= set(updates):
                continue
            with backward.graph.inserting_after(original):
                old = backward.graph.placeholder(f"old_{saved.name}")
            original.replace_all_uses_with(old, lambda user: user not in updates)
            old.meta = dict(original.meta)
        results.append(_copy(saved))
    output.args = (tuple(results),)
    forward.recompile()
    backward.recompile()


def separate_gradients(backward: GraphModule) -> None:
    """Autograd keeps a gradient as `.grad` if nothing else refers to it, as eager's views do."""
    output = backward.graph.output_node()
    views = [node for node in output.all_input_nodes if _is_view(node)]
    viewed = storages(views)
    for node in output.all_input_nodes:
        if is_plain(fake_of(node)) and node not in views and storages(node) & viewed:
            output.replace_input_with(node, _copy(node))
            backward.recompile()


def _is_view(node: Node) -> bool:
    if node.target is tied:  # which will be dropped
        return _is_view(node.all_input_nodes[0])
    op: Any = node.all_input_nodes[0] if node.target is operator.getitem else node
    return bool(storages(node) & storages(op.all_input_nodes))


def _copy(node: Node) -> Node:
    """A copy that is made at once, in the same strides unless elements share memory in those."""
    fake, place = fake_of(node), node.next
    while place.op == "placeholder":
        place = place.next
    with fake.fake_mode:
        fake = new_fake(fake, fake.stride()) if is_distinct(fake) else torch.empty_like(fake)
    copy = insert(place, aten.clone.default, (node,), fake)
    copy.meta = {**node.meta, "val": fake}
    return copy
