"""Small questions about FX nodes, and edits that keep each node's `meta` right."""

import operator
from typing import Any

import torch
from torch.fx import Node

from pipeline import torch_private

# What a node's replacement inherits: its source line, and how the partitioner must treat it.
_INHERITED = ("stack_trace", "recompute", "ac_graph_id", "partitioner_tag", "has_backward_hook")


def insert(before: Node, target: Any, args: tuple[Any, ...], fake: Any, **kwargs: Any) -> Node:
    """A node that does part of the work of `before`, and whose result is like `fake`."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    node.meta = {key: before.meta[key] for key in _INHERITED if key in before.meta}
    node.meta["val"] = fake
    return node


def replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def results(node: Node) -> list[tuple[int, Node]]:
    """The nodes that pick one of a node's several results, each with the result's number."""
    picks: list[Any] = [user for user in node.users if user.target is operator.getitem]
    return [(pick.args[1], pick) for pick in picks]


def packet_of(node: Node) -> Any:
    """An op without its overload, such as `aten.add`. Any other target is itself."""
    return getattr(node.target, "overloadpacket", node.target)


def name_of(node: Node) -> str:
    """Such as "add", for an ATen op, a function and a method alike."""
    return str(getattr(packet_of(node), "__name__", node.target))


def fake_of(node: Any) -> Any:
    """In Dynamo's graphs and in ATen ones."""
    if not isinstance(node, Node):
        return node
    return node.meta.get("example_value", node.meta.get("val"))


def is_random(target: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


def is_plain(value: Any) -> bool:
    """Whether `value` stands for a strided tensor, of no subclass and under no `vmap`."""
    return torch_private.is_plain_fake(value) and value.layout == torch.strided


def example_of(number: Any) -> int | None:
    """A size or stride in the call that was traced. None if it depends on data."""
    return number.node.hint if isinstance(number, torch.SymInt) else number


def storage_of(fake: Any) -> torch.UntypedStorage | None:
    """Fake tensors share a storage where the real ones will."""
    is_strided = isinstance(fake, torch.Tensor) and fake.layout == torch.strided
    return fake.untyped_storage() if is_strided else None


def is_backward(node: Node) -> bool:
    """Whether a node of a joint graph was traced while computing gradients."""
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")
