"""Finds a softmax that is written by hand, and drops a maximum that is subtracted before one.

This works on Dynamo's graph, so that autograd sees the softmax, and on an exported one.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from pipeline import torch_private
from pipeline.frontend.fx.editing import emit
from pipeline.frontend.fx.nodes import fake_of, is_aten, is_plain, name_of
from pipeline.frontend.fx.registry import aten
from pipeline.frontend.fx.strides import agree, contiguous, layout
from pipeline.frontend.fx.writes import Writes
from pipeline.frontend.rewrites.attention.chains import is_last

_SOFTMAXES = ("softmax", "_softmax")
_DIVISIONS = ("truediv", "div")


def name_softmaxes(graph: Graph) -> bool:
    """Returns whether the graph has changed."""
    if not (found := [(node, *match) for node in graph.nodes if (match := _logits(node))]):
        return False
    writes, new = Writes(graph, inputs_may_overlap=True), dict[Node, Node]()
    for node, x, steps in found:
        if writes.may_change([x], min(steps), node) or any(map(writes.writers, steps)):
            continue
        x = new.get(x, x)
        if name_of(node) in _SOFTMAXES:
            node.update_arg(0, x)
            new[node] = node
        elif fake_of(node).requires_grad and writes.has_identity(node):
            continue  # autograd would save it, and a write to it would spoil the gradient
        else:
            node.replace_all_uses_with(new.setdefault(node, _softmax(x, node)))
        for step in sorted([node, *steps], reverse=True):
            if not step.users:
                graph.erase_node(step)
    return bool(new)


def _softmax(x: Node, node: Node) -> Node:
    if "example_value" not in node.meta:
        return emit(node, aten._softmax.default, x, -1, False)
    with node.graph.inserting_before(node):
        call = node.graph.call_method("softmax", (x, -1), {"dtype": fake_of(node).dtype})
    call.meta = dict(node.meta)
    return call


def _is_call(node: Any, names: tuple[str, ...], count: int) -> bool:
    """Of PyTorch's own op, on so many nodes and nothing else."""
    if not isinstance(node, Node) or name_of(node) not in names or not _is_own(node):
        return False
    return not node.kwargs and [type(x) for x in node.args] == [Node] * count and _is_alike(node)


def _is_alike(node: Node) -> bool:
    """Whether neither autocast nor `no_grad` has made it differ from its first operand."""
    result, x = fake_of(node), fake_of(node.args[0])
    are_plain = is_plain(result) and is_plain(x)
    return are_plain and (result.dtype, result.requires_grad) == (x.dtype, x.requires_grad)


def _is_own(node: Node) -> bool:
    """A user's function may have any name."""
    is_known = is_aten(node.target) or node.target is torch.nn.functional.softmax
    return node.op == "call_method" or is_known or torch_private.is_built_in(node.target)


def _logits(node: Any) -> tuple[Node, list[Node]] | None:
    """The tensor of which `node` is the softmax, and the steps between the two."""
    fake = fake_of(node)
    if not is_plain(fake) or not fake.is_floating_point() or not fake.ndim or not node.args:
        return None
    first = node.args[0]
    if name_of(node) in _SOFTMAXES and _is_own(node):
        return _unshifted(first) if is_last(_arguments(node).get("dim"), node) else None
    if not _is_call(node, _DIVISIONS, 2) or not _is_call(first, ("exp",), 1):
        return None
    total, found = node.args[1], _unshifted(first.args[0])
    if not found or not _reduces(total, first, ("sum",)) or not total.args or not _is_alike(total):
        return None
    is_contiguous = agree(layout(fake), contiguous(fake.shape))  # as a softmax's result is
    return (found[0], [*found[1], first, total]) if is_contiguous else None


def _arguments(node: Node) -> dict[str, Any]:
    return {**dict(zip(("input", "dim", "keepdim"), node.args)), **node.kwargs}


def _unshifted(node: Any) -> Any:
    """For `x` less the maximum of each of its rows: `x`, and the steps from it."""
    if not _is_call(node, ("sub",), 2):
        return None
    (x, top), steps = node.args, [node]
    while _is_own(top) and top is not x and _is_pick(top):
        steps.append(top)
        top = top.args[0]
    return (x, [top, *steps]) if _reduces(top, x, ("amax", "max")) else None


def _is_pick(node: Any) -> bool:
    if name_of(node) in ("getitem", "getattr") and not is_plain(fake_of(node.args[0])):
        return node.args[1] in (0, "values")
    return name_of(node) == "detach" and bool(node.args)


def _reduces(node: Node, x: Node, names: tuple[str, ...]) -> bool:
    given = _arguments(node)
    if name_of(node) not in names or given.keys() != {"input", "dim", "keepdim"}:
        return False
    is_along = given["input"] is x and is_last(given["dim"], x)
    return _is_own(node) and is_along and given["keepdim"] is True
