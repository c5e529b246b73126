"""Small questions about FX nodes and their fake tensors, in Dynamo's graphs and in ATen ones."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from pipeline.frontend.fx.registry import aten, rule_for
from pipeline.torch_private import is_plain_fake

HALVES = (torch.float16, torch.bfloat16)
map_leaves: Any = map_aggregate  # visits what `leaves` lists, and keeps the nesting


def calls_of(graph: Graph, *targets: Any) -> list[Any]:
    return sorted(n for t in targets for n in graph.find_nodes(op="call_function", target=t))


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
    if not isinstance(node, Node):
        return node
    return node.meta.get("example_value", node.meta.get("val"))


def leaves(nested: Any) -> list[Any]:
    if isinstance(nested, dict):
        return leaves(list(nested.values()))
    if isinstance(nested, list | tuple):
        return [leaf for item in nested for leaf in leaves(item)]
    return [nested]


def fakes_in(nested: Any) -> list[Any]:
    """Each value that these nodes stand for. A node with several results has one for each."""
    return leaves([fake_of(x) for x in leaves(nested) if isinstance(x, Node)])


def is_aten(target: Any) -> bool:
    return getattr(target, "namespace", "") == "aten"


def is_random(target: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


def is_plain(value: Any) -> bool:
    """Whether `value` stands for a strided tensor, of no subclass and under no `vmap`."""
    return is_plain_fake(value) and value.layout == torch.strided


def example_of(number: Any) -> int | None:
    """A size or stride in the call that was traced. None if it depends on data."""
    return number.node.hint if isinstance(number, torch.SymInt) else number


def hint_of(size: Any) -> int:
    """A size in the traced call, without a guard; 0 if it depends on data."""
    return int(example_of(size) or 0)


def storage_of(fake: Any) -> torch.UntypedStorage | None:
    """Fake tensors share a storage where the real ones will."""
    is_strided = isinstance(fake, torch.Tensor) and fake.layout == torch.strided
    return torch.func.debug_unwrap(fake).untyped_storage() if is_strided else None


def storage_list(nested: Any) -> list[torch.UntypedStorage]:
    """Those of the fake tensors that a node or several stand for, in order and with repeats."""
    return [found for fake in fakes_in(nested) if (found := storage_of(fake)) is not None]


def storages(nested: Any) -> set[torch.UntypedStorage]:
    return set(storage_list(nested))


def is_backward(node: Node) -> bool:
    """Whether a node of a joint graph was traced while computing gradients."""
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def is_view(node: Node) -> bool:
    """Whether an ATen node names its first operand's memory."""
    return getattr(node.target, "is_view", False) or packet_of(node) is aten._unsafe_view


def readers(node: Node) -> Iterator[Node]:
    """The users of an ATen node and of its views, other than views and queries of sizes."""
    for user in node.users:
        is_pick = isinstance(fake_of(node), list | tuple)
        if is_view(user) or is_pick:
            yield from readers(user)
        elif not isinstance(fake_of(user), int | torch.SymInt):
            yield user


def is_fused(node: Node) -> bool:
    """Whether only our kernels read an ATen node, which then needs no memory of its own."""
    return all(rule_for(reader.target) for reader in readers(node))
