"""Finds the inputs of an exported program that cannot be copied to their examples' strides.

Such a copy keeps the values. But strides also decide whether `reshape` or `contiguous` gives a
view or a new tensor, which shows once one of the two is written or both reach the caller. They
decide what `as_strided` reads too, and Python can ask for them. This reads the graph before it is
decomposed or made functional, in which tensors share a storage exactly where eager's do.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from typing import Any
from unittest.mock import patch

import torch
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import guard_or_false

from pipeline import torch_private
from pipeline.errors import UnsupportedError
from pipeline.frontend.fx.nodes import example_of, fake_of, packet_of, storage_list, storages
from pipeline.frontend.fx.registry import aten
from pipeline.frontend.importer import user_kernels
from pipeline.torch_private.exporting import FakeTensor

Storage = torch.UntypedStorage

# An op that does nothing and stays in the graph. Its keywords tell the marks apart.
_MARK = aten._assert_tensor_metadata
_MARKED = {
    "contiguous": set(),
    "is_contiguous": {"layout"},
    "stride": {"layout", "device"},
    "storage_offset": {"device"},
}
_MAY_COPY = {aten.contiguous, aten.reshape, aten.reshape_as, aten.flatten, aten.ravel}
_MAY_FAIL = {aten.view, aten.view_as, aten.view_as_real, aten.view_as_complex, aten.real, aten.imag}
_SETS_LAYOUT = {
    *(aten.linear, aten.matmul, aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.embedding),
    *(aten.contiguous, aten.layer_norm, aten.softmax, aten.log_softmax, aten.index_select),
    *(aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full),
}


@contextmanager
def marking_questions() -> Iterator[None]:
    """Leaves a mark in the graph where the model's Python calls a method that is not traced."""

    def marking(name: str) -> Callable[..., Any]:
        def method(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            result = getattr(torch.Tensor, name)(x, *args, **kwargs)
            if is_called_by_model() and (name != "contiguous" or result is x):
                _MARK.default(x, **{field: getattr(x, field) for field in _MARKED[name]})
            return result

        return method

    with ExitStack() as stack:
        for name in _MARKED:
            stack.enter_context(patch.object(FakeTensor, name, marking(name)))
        yield


def is_called_by_model() -> bool:
    """Whether export is tracing the model's own call of the function that asks."""
    if torch.compiler.is_dynamo_compiling() or get_proxy_mode() is None:
        return False
    package = sys._getframe(2).f_globals.get("__name__", "").partition(".")[0]
    return package not in ("torch", "pipeline")


def pinned_inputs(gm: GraphModule, inputs: list[Node]) -> dict[int, str]:
    """Of these placeholders, by number, those whose strides matter, and why."""
    nodes = list(_in_order(gm))
    # A user's kernel is given the strides that Python asked for, which are right for a copy.
    launches = any("triton" in torch_private.higher_order_name(node.target) for node in nodes)
    deciders: dict[Storage, set[int]] = defaultdict(set)  # the inputs that its layout follows
    for number, node in enumerate(inputs):
        for storage in storages(node):
            deciders[storage] = {number}
    uses = _Uses(gm, nodes)
    pinned: dict[int, str] = {}
    for time, node in enumerate(nodes):
        operands, op = storage_list(node.all_input_nodes), packet_of(node)
        for storage in storages(node):
            if storage not in deciders:
                follows = () if op in _SETS_LAYOUT else operands
                deciders[storage] = {number for x in follows for number in deciders[x]}
        if not operands:
            continue
        reason = ""
        if _marks(node, "is_contiguous") or (_marks(node, "stride") and not launches):
            reason = "the model asks for them"
        elif "as_strided" in str(op):
            reason = f"the model calls {op.__name__}"
        elif _may_copy(node) and uses.shows_copy(operands[0], time, op is _MARK):
            name = "contiguous" if op is _MARK else op.__name__
            reason = f"they decide whether {name} copies"
        elif op in _MAY_FAIL and operands[0] in uses.inputs and operands[0] in uses.outputs:
            reason = f"the model returns the result of {op.__name__}"
        for number in deciders[operands[0]] if reason else ():
            pinned.setdefault(number, reason)
    return pinned


def anchored_inputs(gm: GraphModule, inputs: list[Node]) -> dict[int, int]:
    """Of these placeholders, by number, those whose storage offset matters, with the example's."""
    numbers = {storage: number for number, node in enumerate(inputs) for storage in storages(node)}
    offsets: dict[int, Any] = {}
    for node in _in_order(gm):
        operands = storage_list(node.args[:1])
        if not operands or (number := numbers.get(operands[0])) is None:
            continue
        given, is_absolute = inputs[number].meta["val"], False
        if packet_of(node) is aten.as_strided:
            _require_inside(node.meta["val"], given, inputs[number].name)
            is_absolute = [*node.args[3:], node.kwargs.get("storage_offset")][0] is not None
        if is_absolute or _marks(node, "storage_offset"):
            offsets[number] = example_of(given.storage_offset())
    return offsets


def _require_inside(view: torch.Tensor, given: torch.Tensor, name: str) -> None:
    """With dynamic sizes, the comparisons become conditions of the program."""

    def span(x: torch.Tensor) -> tuple[Any, Any]:
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
        return x.storage_offset() * x.itemsize, (x.storage_offset() + last + 1) * x.itemsize

    (start, end), (first, limit) = span(view), span(given)
    if guard_or_false(view.numel() == 0):
        return
    if guard_or_false(start < first) or guard_or_false(end > limit):
        raise UnsupportedError(
            f"cannot export an as_strided that reaches outside input '{name}', since a call need "
            "not have that memory: pass the whole tensor"
        )


def _in_order(gm: GraphModule) -> Iterator[Node]:
    """The calls, among them those under `no_grad` and `autocast`, which are subgraphs."""
    for node in gm.graph.nodes:
        if node.op == "get_attr":
            if isinstance(inner := attrgetter(str(node.target))(gm), GraphModule):
                yield from _in_order(inner)
        elif node.op == "call_function":
            yield node


def _marks(node: Node, method: str) -> bool:
    is_mark = packet_of(node) is _MARK and not any(node.args[1:])
    return is_mark and node.kwargs.keys() == _MARKED[method]


def _may_copy(node: Node) -> bool:
    if packet_of(node) is aten.to:
        formats = [x for x in (*node.args, *node.kwargs.values()) if type(x) is torch.memory_format]
        return formats not in ([], [torch.preserve_format])
    return packet_of(node) in _MAY_COPY or _marks(node, "contiguous")


def written_storages(node: Node) -> set[Storage]:
    if torch_private.higher_order_name(node.target) == "triton_kernel_wrapper_mutation":
        given: Any = node.kwargs["kwargs"]
        names = user_kernels.written_names(map_arg(node.kwargs, fake_of))
        return storages([given[name] for name in (given if names is None else names)])
    return storages(torch_private.written_arguments(node.target, node.args, node.kwargs))


class _Uses:
    """When each storage is written, and which storages are one under some strides."""

    def __init__(self, gm: GraphModule, nodes: list[Node]) -> None:
        self.inputs = storages(gm.graph.find_nodes(op="placeholder"))
        self.outputs = storage_list(gm.graph.output_node().args)
        self._time = {node: time for time, node in enumerate(nodes)}
        self._last_write: dict[Storage, int] = {}
        self._holders: dict[Storage, list[Node]] = defaultdict(list)
        self._kin: dict[Storage, set[Storage]] = {}
        for time, node in enumerate(nodes):
            self._last_write.update(dict.fromkeys(written_storages(node), time))
            for storage in storages(node):
                self._holders[storage].append(node)
            if _may_copy(node):
                kin = {k for x in storages([node, node.args[0]]) for k in self._kin.get(x, {x})}
                self._kin.update(dict.fromkeys(kin, kin))

    def shows_copy(self, source: Storage, time: int, is_mark: bool) -> bool:
        """Whether it can be seen if the op at `time` copies `source`."""
        kin = self._kin[source]
        given = len(kin & self.inputs)
        earlier = [node for x in kin for node in self._holders[x] if self._time[node] < time]
        # A mark has no result of its own, so later uses of its operand may be uses of either.
        if not (given or is_mark or any(self._is_used(node, time) for node in earlier)):
            return False
        is_written = any(self._last_write.get(x, -1) > time for x in kin)
        return is_written or given + sum(x in kin for x in self.outputs) > 1

    def _is_used(self, node: Node, after: int) -> bool:
        readers = (user for user in node.users if packet_of(user) is not aten.sym_size)
        return any(self._time.get(user, after + 1) > after for user in readers)
