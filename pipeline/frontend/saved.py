"""Copies what a partitioned graph hands to autograd, where sharing its memory would be wrong."""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from pipeline.frontend.editing import fake_of, insert, is_plain
from pipeline.frontend.positions import has_distinct_elements
from pipeline.frontend.registry import aten
from pipeline.frontend.writes import Writes, storages


def save_old_values(forward: GraphModule, backward: GraphModule, output_count: int) -> None:
    """The partitioner may save an input that the forward pass overwrites, or a view of one."""
    writes = Writes(forward.graph)
    if not writes.written_inputs():
        return
    later_writes = Writes(backward.graph)
    received = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    output: Any = forward.graph.output_node()
    results = list(output.args[0][:output_count])
    for saved in output.args[0][output_count:]:
        if not (is_plain(fake_of(saved)) and writes.may_change([saved], after=saved)):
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
    viewed = {storage for view in views for storage in storages(view)}
    for node in output.all_input_nodes:
        if is_plain(fake_of(node)) and node not in views and storages(node) & viewed:
            output.replace_input_with(node, _copy(node))
            backward.recompile()


def _is_view(node: Node) -> bool:
    op: Any = node.all_input_nodes[0] if node.target is operator.getitem else node
    return any(storages(node) & storages(operand) for operand in op.all_input_nodes)


def _copy(node: Node) -> Node:
    """A copy that is made at once, in the same strides unless elements share memory in those."""
    fake, place = fake_of(node), node.next
    while place.op == "placeholder":
        place = place.next
    shape, strides = fake.shape, fake.stride()
    is_distinct = has_distinct_elements(shape, strides, lambda n: statically_known_true(n >= 0))
    with fake.fake_mode:
        fake = fake.new_empty_strided(shape, strides) if is_distinct else torch.empty_like(fake)
    copy = insert(place, aten.clone.default, (node,), fake)
    copy.meta = {**node.meta, "val": fake}
    return copy
