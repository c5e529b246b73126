"""Copies what a partitioned graph hands to autograd, where sharing its memory would be wrong."""

import operator
from collections import defaultdict
from dataclasses import dataclass
from itertools import filterfalse
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from pipeline.frontend.fx.editing import insert, new_fake
from pipeline.frontend.fx.nodes import example_of, fake_of, is_backward, is_plain, readers, storages
from pipeline.frontend.fx.registry import aten
from pipeline.frontend.fx.strides import is_distinct
from pipeline.frontend.fx.writes import Writes
from pipeline.frontend.training.gates import reach_of
from pipeline.torch_private import autograd, pytree, tangents
from pipeline.torch_private.ties import tied

_MOST_COPIED_BYTES = 1 << 16  # up to which a copy costs no more than its launch


@dataclass
class Unsaved:
    """The memory of the inputs and outputs that eager's backward pass does not read.

    The caller is free to overwrite it before that pass. Where ours reads it, the forward graph
    makes a copy of the `copied` part, and the rest is borrowed. `partly` has the memory that eager
    reads only for some tangents, with their numbers.
    """

    memory: set[torch.UntypedStorage]
    copied: set[torch.UntypedStorage]
    partly: dict[torch.UntypedStorage, set[int]]

    @classmethod
    def of(cls, joint: Graph, output_count: int, weights: list[Node]) -> "Unsaved":
        results = pytree.tree_leaves(joint.output_node().args[0])
        outputs = [x for x in results[:output_count] if isinstance(x, Node)]
        inputs = [x for x in joint.find_nodes(op="placeholder") if not _is_number(x)]
        # A gradient may hold an input itself, as a jagged one does its offsets.
        memory = storages(inputs + outputs) - storages(results[output_count:])
        steps: set[Node] = set()  # of that pass, with those that a checkpoint runs again for it
        served, read = _served(joint), defaultdict[torch.UntypedStorage, set[int]](set)
        for node in reversed(joint.nodes):
            is_repeated = "ac_graph_id" in node.meta and not steps.isdisjoint(node.users)
            if (is_backward(node) or is_repeated) and storages(node):
                steps.add(node)
                for storage in storages(node.all_input_nodes) & memory:
                    read[storage] |= served[node]
        memory -= read.keys()
        count = len(tangents.placeholders(joint))
        partly = {storage: own for storage, own in read.items() if len(own) < count}
        # Optimizers, collectives and batch norms write to these with no word to autograd.
        small = storages(list(filter(_is_small, autograd.inputs_without_gradients(joint))))
        small |= storages(list(filter(_is_small, outputs))) - storages(inputs)
        return cls(memory, memory & (storages(weights) | small), partly)

    def spare_copies(self, joint: Graph) -> None:
        """Keeps the partitioner from computing anything again from a large weight."""
        for weight in joint.find_nodes(op="placeholder"):
            if storages(weight) & self.copied and not _is_small(weight):
                for reader in filterfalse(is_backward, readers(weight)):
                    reader.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)

    def spare_partly_read(self, joint: Graph) -> None:
        """Keeps it from computing again from such memory for a tangent that eager would not."""
        served = _served(joint) if self.partly else {}
        for node in filterfalse(is_backward, served):
            for storage in (storages(node.all_input_nodes) - storages(node)) & self.partly.keys():
                if storages(node) and not served[node] <= self.partly[storage]:
                    node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)

    def borrowed(self, forward: Graph, output_count: int) -> tuple[int, ...]:
        """The positions of the saved tensors that still lie in this memory."""
        results: Any = forward.output_node().args[0]
        saved = enumerate(results[output_count:], output_count)
        return tuple(at for at, x in saved if is_plain(fake_of(x)) and storages(x) & self.memory)


def _served(joint: Graph) -> dict[Node, frozenset[int]]:
    """For each node, the tangents whose backward passes it is part of, or has a part in."""
    served = reach_of(joint, by_steps=False)
    for node in reversed(joint.nodes):
        if node not in served:
            served[node] = frozenset[int]().union(*(served[user] for user in node.users))
    return served


def _is_number(node: Node) -> bool:
    """Dynamo makes such a tensor of a dynamic float."""
    fake = fake_of(node)
    return is_plain(fake) and fake.is_cpu and fake.dtype == torch.float64 and not fake.ndim


def _is_small(node: Node) -> bool:
    size = example_of(fake.numel()) if is_plain(fake := fake_of(node)) else None
    return size is not None and size * fake.itemsize <= _MOST_COPIED_BYTES


def save_old_values(
    forward: GraphModule, backward: GraphModule, output_count: int, state: set[torch.UntypedStorage]
) -> None:
    """The partitioner may save what the graph overwrites, or `state` that its caller may."""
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
