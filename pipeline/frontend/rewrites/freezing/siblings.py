"""Joins the library's products of one input with several weights, such as Q, K and V, into one.

Each result becomes some columns of the joint one, so its readers must take any strides. Siblings
that a kernel of ours computes share that kernel already.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch.fx import Graph, Node, map_arg

from pipeline.frontend.fx.editing import emit, insert, replace, traced
from pipeline.frontend.fx.nodes import (
    calls_of,
    fake_of,
    is_aten,
    is_plain,
    is_view,
    name_of,
    packet_of,
    readers,
)
from pipeline.frontend.fx.registry import aten, rule_for
from pipeline.frontend.fx.writes import Writes
from pipeline.frontend.rewrites.freezing.constants import constants
from pipeline.runtime.products import ALIGNMENT

_MOST_JOINED = 4  # since all of the result stays allocated until the last part is read
_PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm)


def join_siblings(graph: Graph, weights: Sequence[Node]) -> None:
    writes = Writes(graph)
    known = constants(graph, weights, writes)
    families: dict[Node, list[Node]] = defaultdict(list)
    for node in calls_of(graph, aten.mm.default, aten.addmm.default):
        *bias, x, weight = node.args
        is_linear = x not in known and known.issuperset([weight, *bias]) and not node.kwargs
        is_free = not writes.writers(x) and not writes.has_identity(node)
        if is_linear and is_free and _may_be_columns(node):
            families[x].append(node)
    for family in families.values():
        for start in range(0, len(family) - 1, _MOST_JOINED):
            _join(family[start : start + _MOST_JOINED])


def _may_be_columns(node: Any) -> bool:
    fake = fake_of(node)
    if not is_plain(fake) or fake.size(1) * fake.itemsize % ALIGNMENT:
        return False
    if any(fake_of(bias).shape != fake.shape[1:] for bias in node.args[:-2]):
        return False
    wider = traced(node, aten.new_empty.default, (node, [fake.size(0), 2 * fake.size(1)]), {})
    columns = traced(node, aten.slice.Tensor, (wider, 1, 0, fake.size(1)), {})
    return all(map(_takes_any_strides, readers(node))) and _views(node, columns) is not None


def _takes_any_strides(reader: Node) -> bool:
    is_attention = is_aten(reader.target) and "scaled_dot_product" in name_of(reader)
    is_ours = bool(rule_for(reader.target)) and "as_strided" not in name_of(reader)
    return is_ours or is_attention or packet_of(reader) in _PRODUCTS


def _views(node: Node, fake: Any) -> dict[Node, Any] | None:
    """The fakes of a node and its views, if it had the layout of `fake`. None if one has none."""
    fakes, pending = {node: fake}, [node]
    while pending:
        base = pending.pop()
        for view in base.users:
            if not is_view(view) and not isinstance(fakes[base], list | tuple):
                continue
            if "as_strided" in name_of(view):
                return None
            arguments = map_arg((view.args, view.kwargs), lambda x: fakes.get(x, x))
            op = aten.view.default if view.target is aten._unsafe_view.default else view.target
            try:
                fakes[view] = traced(view, op, *arguments)
            except (RuntimeError, ValueError):
                return None
            pending.append(view)
    return fakes


def _join(products: list[Any]) -> None:
    first, widths = products[0], [fake_of(node).size(1) for node in products]
    for node in products[1:]:
        for operand in (*node.args[:-2], node.args[-1]):
            _hoist(operand, first)
    rows = [emit(first, aten.t.default, node.args[-1]) for node in products]
    operands = first.args[-2], emit(first, aten.t.default, emit(first, aten.cat.default, rows))
    if any(node.target is aten.addmm.default for node in products):
        biases = [
            node.args[0] if len(node.args) == 3 else emit(first, aten.new_zeros.default, row, [n])
            for node, row, n in zip(products, rows, widths)
        ]
        joint = emit(first, aten.addmm.default, emit(first, aten.cat.default, biases), *operands)
    else:
        joint = emit(first, aten.mm.default, *operands)
    for at, node in enumerate(products):
        arguments = joint, 1, sum(widths[:at]), sum(widths[: at + 1])
        fakes = _views(node, traced(node, aten.slice.Tensor, arguments, {}))
        assert fakes is not None
        for view, fake in fakes.items():
            view.meta["val"] = fake
        replace(node, insert(node, aten.slice.Tensor, arguments, fakes[node]))


def _hoist(constant: Node, before: Node) -> None:
    late, pending = set(), [constant]
    while pending:
        if (node := pending.pop()) > before and node not in late:
            late.add(node)
            pending += node.all_input_nodes
    for node in sorted(late):
        before.prepend(node)
