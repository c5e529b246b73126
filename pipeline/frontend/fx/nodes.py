"""Reads and extends FX graphs, both Dynamo's and ATen ones, by their fake tensors."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from pipeline import torch_private
from pipeline.frontend.fx.editing import fake_of, insert, is_plain, packet_of
from pipeline.frontend.fx.registry import rule_for

HALVES = (torch.float16, torch.bfloat16)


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
