"""Edits of ATen graphs that keep each node's `meta` right."""

import operator
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch.fx import Node, map_arg

from pipeline.frontend.fx.nodes import fake_of, leaves
from pipeline.torch_private import disable_autocast, enable_python_dispatcher

# What a node's replacement inherits: its source line, how the partitioner must treat it, and why
# a product is not generated.
_INHERITED = (
    "stack_trace",
    "recompute",
    "ac_graph_id",
    "partitioner_tag",
    "has_backward_hook",
    "why",
)


def insert(before: Node, target: Any, args: tuple[Any, ...], fake: Any, /, **kwargs: Any) -> Node:
    """A node that does part of the work of `before`, and whose result is like `fake`."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    node.meta = {key: before.meta[key] for key in _INHERITED if key in before.meta}
    node.meta["val"] = fake
    return node


def traced(near: Node, op: Any, args: Any, kwargs: Any) -> Any:
    """The fake result of `op`, in the graph that has the node `near`."""
    args, kwargs = map_arg((args, kwargs), fake_of)
    fakes = chain(leaves(args), map(fake_of, near.graph.nodes))
    mode = next(fake.fake_mode for fake in fakes if hasattr(fake, "fake_mode"))
    with mode, torch.no_grad(), disable_autocast(), enable_python_dispatcher():
        return op(*args, **kwargs)


def emit(before: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
    """Inserts an ATen op, and traces it for its fake result."""
    return insert(before, op, args, traced(before, op, args, kwargs), **kwargs)


def new_fake(like: Any, strides: Sequence[Any]) -> torch.Tensor:
    """A fake tensor with a storage of its own."""
    with like.fake_mode:
        return like.new_empty_strided(like.shape, strides)


def replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def rebased(node: Any, bases: Mapping[Node, Node]) -> Node:
    """If `node` views a key of `bases`, the same view of its value, made at the graph's end."""
    is_view = node.target is operator.getitem or getattr(node.target, "is_view", False)
    if node in bases or not is_view:
        return bases.get(node, node)
    if (base := rebased(node.args[0], bases)) is node.args[0]:
        return node
    return emit(node.graph.output_node(), node.target, base, *node.args[1:], **node.kwargs)
