"""Reads and extends FX graphs, both Dynamo's and ATen ones, by their fake tensors."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from pipeline import torch_private
from pipeline.frontend.editing import insert, is_plain, packet_of
from pipeline.frontend.registry import rule_for

HALVES = (torch.float16, torch.bfloat16)


def fake_of(node: Any) -> Any:
    if not isinstance(node, Node):
        return node
    return node.meta.get("example_value", node.meta.get("val"))


def calls_of(graph: Graph, *targets: Any) -> list[Node]:
    return sorted(n for t in targets for n in graph.find_nodes(op="call_function", target=t))


def run(node: Node, args: Any, kwargs: Any) -> Any:
    """What `node` gives for these arguments."""
    if node.op == "call_method":
        return getattr(args[0], str(node.target))(*args[1:], **kwargs)
    return node.target(*args, **kwargs)  # type: ignore[operator]


def emit(before: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
    """Inserts an ATen op, and traces it for its fake result."""
    fakes: Any = map_arg(args, fake_of)
    mode = next(
        leaf.fake_mode for leaf in torch_private.pytree.tree_leaves(fakes) if is_plain(leaf)
    )
    with mode, torch.no_grad(), torch_private.disable_autocast():
        with torch_private.enable_python_dispatcher():
            fake = op(*fakes, **kwargs)
        return insert(before, op, args, fake, **kwargs)


def is_view(node: Node) -> bool:
    """Whether an ATen node names its first operand's memory."""
    return getattr(node.target, "is_view", False) or packet_of(node) is torch.ops.aten._unsafe_view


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


class Mutations:
    """Which tensors of a graph that is not yet functional are changed in place, at any time."""

    def __init__(self, graph: Graph) -> None:
        self._aliases: dict[torch.UntypedStorage, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            if is_plain(fake_of(node)):
                self._aliases[fake_of(node).untyped_storage()].append(node)

    def may_change(self, node: Node) -> bool:
        if not is_plain(fake_of(node)):
            return False
        return any(
            torch_private.was_written(fake_of(alias)) or any(map(_may_write, alias.users))
            for alias in self._aliases[fake_of(node).untyped_storage()]
        )


def _may_write(user: Node) -> bool:
    """Whether a node could write to its operand and leave no count of it."""
    if user.op == "call_module" or torch_private.higher_order_name(user.target):
        return True
    overloads = [user.target]
    if hasattr(user.target, "overloads"):
        overloads = [getattr(user.target, name) for name in user.target.overloads()]
    is_custom = [getattr(op, "namespace", "aten") != "aten" for op in overloads]
    written = (torch_private.written_arguments(op, user.args, user.kwargs) for op in overloads)
    return any(is_custom) and any(written)
