"""Finds a softmax that is written by hand, and drops a maximum that is subtracted before one.

This works on Dynamo's graph, so that autograd sees the softmax, and on an exported one.
"""

from math import prod
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true as proved

from pipeline import torch_private
from pipeline.frontend.fx.editing import emit
from pipeline.frontend.fx.nodes import fake_of, is_aten, is_plain, name_of
from pipeline.frontend.fx.registry import aten
from pipeline.frontend.fx.writes import Writes
from pipeline.frontend.rewrites.attention.chains import is_last

_SOFTMAXES = ("softmax", "_softmax")
_DIVISIONS = ("truediv", "div")


def name_softmaxes(graph: Graph) -> bool:
    """Returns whether the graph has changed."""
    found = [(node, *match) for node in graph.nodes if (match := _logits(node))]
    writes = Writes(graph, inputs_may_overlap=True) if found else None
    new: dict[Node, Node] = {}
    for node, x, steps in found:
        assert writes
        if writes.may_change([x], min(steps), node) or any(map(writes.writers, steps)):
            continue
        x = new.get(x, x)
        if name_of(node) in _SOFTMAXES:
            node.update_arg(0, x)
            new[node] = node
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
    return not node.kwargs and [type(x) for x in node.args] == [Node] * count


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
        is_along = is_last(_arguments(node).get("dim"), node)
        return _unshifted(first, ("amax", "max", "logsumexp")) if is_along else None
    if _is_call(node, ("exp",), 1):
        found = _unshifted(first, ("logsumexp",), is_exact=True)
    elif _is_call(node, _DIVISIONS, 2) and _is_call(first, ("exp",), 1):
        total = _statistic(node.args[1], first, ("sum",), is_exact=True)
        found = _unshifted(first.args[0], ("amax", "max", "logsumexp")) if total else None
        found = found and (found[0], [*found[1], first, *total])
    else:
        return None
    is_alike = found and fake_of(found[0]).dtype == fake.dtype and _is_contiguous(fake)
    return found if is_alike else None


def _is_contiguous(x: torch.Tensor) -> bool:
    """As the result of a softmax is."""
    return all(
        proved(x.stride(dim) == prod(x.shape[dim + 1 :])) or proved(x.size(dim) == 1)
        for dim in range(x.ndim)
    )


def _arguments(node: Node) -> dict[str, Any]:
    return {**dict(zip(("input", "dim", "keepdim"), node.args)), **node.kwargs}


def _unshifted(node: Any, names: tuple[str, ...], is_exact: bool = False) -> Any:
    """For `x` less a statistic of each of its rows: `x`, and the steps from it."""
    if not _is_call(node, ("sub",), 2) or not is_plain(x := fake_of(node.args[0])):
        return None
    steps = _statistic(node.args[1], node.args[0], names, is_exact)
    return (node.args[0], [*steps, node]) if steps and x.dtype == fake_of(node).dtype else None


def _statistic(node: Any, x: Node, names: tuple[str, ...], is_exact: bool) -> list[Node]:
    """The steps by which `node` reduces each row of `x`. If `is_exact`, it has its gradient."""
    steps: list[Node] = []
    while isinstance(node, Node) and _is_own(node) and node is not x and node.args:
        steps.append(node)
        is_pick = name_of(node) in ("getitem", "getattr") and node.args[1] in (0, "values")
        is_pick = is_pick and not is_plain(fake_of(node.args[0]))
        if name_of(node) in names:
            given = _arguments(node)
            is_along = given.keys() == {"input", "dim", "keepdim"} and is_last(given["dim"], x)
            return steps if is_along and given["input"] is x and given["keepdim"] is True else []
        if not is_pick and (is_exact or name_of(node) != "detach"):
            break
        node = node.args[0]
    return []
