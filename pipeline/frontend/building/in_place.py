"""Finds the scatters of a functional graph that may overwrite their first operand.

Functionalization turns `cache[layer, :, step] = key` into

    row = select_scatter(select(cache, 0, layer), key, 1, step)
    new = select_scatter(cache, row, 0, layer)
    copy_(cache, new)

of which each line copies. Once both scatters are marked `in_place`, the first writes `key` into
`cache`, and the other lines find their source already where it belongs.
"""

import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from pipeline.frontend.building.calls import is_collective
from pipeline.frontend.fx import strides
from pipeline.frontend.fx.editing import new_fake, replace
from pipeline.frontend.fx.nodes import calls_of, is_aten, packet_of, storages
from pipeline.frontend.fx.registry import aten
from pipeline.torch_private import is_mutating

# Each op that replaces a view, and that view.
VIEW_SCATTERS = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
    aten.as_strided_scatter.default: aten.as_strided.default,
}
_INDEXED = {
    *(aten.index_put, aten._unsafe_index_put, aten._index_put_impl, aten.put),
    *(aten.scatter, aten.scatter_add, aten.scatter_reduce),
    *(aten.index_add, aten.index_copy, aten.index_fill, aten.index_reduce, aten.embedding_renorm),
}
# Views that lie within their source and name none of its elements twice.
_PLAIN_VIEWS = {
    *(aten.view, aten._unsafe_view, aten.alias, aten.detach, aten.squeeze, aten.unsqueeze),
    *(aten.permute, aten.transpose, aten.t, aten.slice, aten.select, aten.diagonal),
    *(aten.split, aten.split_with_sizes, aten.unbind, operator.getitem),
}
# Ops that do not read the elements of their first operand.
_BLIND = {aten.copy, aten.copy_, aten.fill, aten.zero, aten.sym_size, aten.sym_stride}
_FOR_CALLER = "for_caller"


def writable(x: torch.Tensor) -> torch.Tensor:
    """`x`, for a later op to change. It is marked as a scatter is, and is then no copy."""
    return x.new_empty_strided(x.shape, x.stride()).copy_(x)


def note_inference(graph: Graph) -> None:
    """Says that no output is saved for a backward graph, which later mutations must not reach."""
    graph.output_node().meta[_FOR_CALLER] = True


def mark_in_place(graph: Graph) -> None:
    """Sets `node.meta["in_place"]` on the scatters whose first operand is dead after them."""
    scatters = [n for n in graph.nodes if n.target in VIEW_SCATTERS or packet_of(n) in _INDEXED]
    for node in scatters:
        _absorb_restriding(node)
    if scatters := sorted([*scatters, *calls_of(graph, writable)]):
        memory = _Memory(graph)
        for node in scatters:
            node.meta["in_place"] = memory.may_overwrite(node) and _adopt_layout(node)
            if node.meta["in_place"]:
                memory.overwrite(node)


def _absorb_restriding(node: Node) -> None:
    """If a result is only copied to other strides, it takes those, and may then stay in place."""
    copies: list[Any] = [user for user in node.users if user.target is aten.copy.default]
    if len(copies) != 1 or (empty := _base(copies[0])).target is not aten.new_empty_strided.default:
        return
    if _base(empty) is node and len(empty.users) == 1 and len(node.users) == 2:
        old, new = node.meta["val"], copies[0].meta["val"]
        if old.dtype == new.dtype and statically_known_true(sym_eq(old.shape, new.shape)):
            node.meta["val"] = new
            replace(copies[0], node)
            node.graph.erase_node(empty)


def _base(node: Node) -> Any:
    return node.args[0] if node.args else None


def _is_view(node: Node) -> bool:
    """Whether `node` only names elements of its first operand, and reads none."""
    base = _base(node)
    pure = is_aten(node.target) and not is_mutating(node.target)
    if not isinstance(base, Node) or not (pure or node.target is operator.getitem):
        return False
    return bool(own := storages(node)) and own <= storages(base)


def _enclosing(node: Node) -> Iterator[Node]:
    """`node`, and each tensor of which it is a plain view."""
    yield node
    while packet_of(node) in _PLAIN_VIEWS and _is_view(node):
        if node.target is operator.getitem and not _is_view(_base(node)):
            return  # one of several results
        yield (node := _base(node))


def _same_view(a: Node, b: Node) -> bool:
    if a is b or a.target != b.target or not _is_view(a):
        return a is b
    return (a.args[1:], a.kwargs) == (b.args[1:], b.kwargs) and _same_view(_base(a), _base(b))


def _replaces(user: Node, part: Node) -> bool:
    """Whether `user` replaces a view of its first operand that holds all of `part`."""
    return user.target in VIEW_SCATTERS and any(
        view.target == VIEW_SCATTERS[user.target]
        and (view.args[1:], view.kwargs) == (user.args[2:], user.kwargs)
        and _same_view(_base(view), _base(user))
        for view in _enclosing(part)
    )


def _holds_on(node: Node) -> bool:
    """Whether an op may use its operands after it has returned, or return them unannounced."""
    if node.target is operator.getitem:
        node = _base(node)
    return is_collective(node.target) or node.target is torch.ops.higher_order.invoke_subgraph


def _adopt_layout(node: Node) -> bool:
    """Gives `node` the strides of its first operand. False if anything depends on its own."""
    base, result = _base(node).meta["val"], node.meta["val"]
    if strides.agree(strides.layout(base), result.stride()):
        return True
    if any(user.op == "output" or _is_view(user) for user in node.users):
        return False
    node.meta["val"] = new_fake(result, base.stride())
    return True


def _reads(user: Node, operand: Node) -> bool:
    is_blind = packet_of(user) in _BLIND and operand not in (*user.args[1:], *user.kwargs.values())
    return not is_blind and not _is_view(user)


class _Memory:
    """Which nodes share memory, counting the scatters that have been marked so far."""

    def __init__(self, graph: Graph) -> None:
        self.residents: dict[torch.UntypedStorage, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            if packet_of(node) is not aten.copy_:  # whose result is the input's final value
                for storage in storages(node):
                    self.residents[storage].append(node)
        self.home = {node: nodes for nodes in self.residents.values() for node in nodes}

    def overwrite(self, node: Node) -> None:
        shared = self.home[_base(node)]
        for resident in self.home[node]:
            shared.append(resident)
            self.home[resident] = shared

    def may_overwrite(self, node: Node) -> bool:
        base = _base(node)
        if base not in self.home or node not in self.home:
            return False
        *_, whole = _enclosing(base)
        if _is_view(whole) and whole.target is not operator.getitem:
            return False
        fake = whole.meta["val"]
        if not strides.is_distinct(fake) and not whole.meta.get("in_place"):
            return False
        residents = self.home[base]
        if any(_holds_on(user) for other in residents for user in (other, *other.users)):
            return False
        readers = self._readers(residents, after=node)
        if not all(_replaces(user, base) and user.args[1] not in residents for user in readers):
            return False
        if not readers and not statically_known_true(base.meta["val"].numel() == fake.numel()):
            return False  # the result would keep a larger tensor alive
        outside = [other for other in residents if other.op in ("placeholder", "get_attr")]
        return not outside or (len(outside) == 1 and self._is_replaced(outside[0], node))

    def _is_replaced(self, argument: Node, node: Node) -> bool:
        """Whether the graph overwrites `argument` anyway, once it is done with `node`."""
        copies = [u for u in argument.users if packet_of(u) is aten.copy_ and _base(u) is argument]
        if len(copies) != 1 or copies[0] < node:
            return False
        readers = self._readers(self.home[node], after=copies[0])
        if copies[0].args[1] in self.home[node]:  # then views of `node` are views of `argument`
            return all(reader.meta.get(_FOR_CALLER) for reader in readers)
        return not readers

    def _readers(self, residents: list[Node], after: Node) -> list[Node]:
        """The later nodes that read any of `residents`. The graph's output counts as one."""
        return [u for node in residents for u in node.users if u > after and _reads(u, node)]
