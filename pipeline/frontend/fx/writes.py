"""Which tensors of a graph may share memory, and which nodes may write to it.

Every rewrite that moves, merges or repeats a read asks here. In an ATen graph the schemas and the
fake tensors tell exactly. In Dynamo's, a call is taken to write and to return all of its operands,
unless it is known not to. Version counters are of no use, since many writes leave them as they are.
"""

import inspect
import operator
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from pipeline import torch_private
from pipeline.frontend.fx.nodes import fakes_in, name_of, packet_of, storages
from pipeline.frontend.fx.registry import aten
from pipeline.torch_private import autograd

_ASSIGNMENTS = {
    *("setitem", "iadd", "isub", "imul", "imatmul", "itruediv", "idiv", "ifloordiv", "imod"),
    *("ipow", "iand", "ior", "ixor", "ilshift", "irshift"),
}
# These families update running statistics, of which their schemas say nothing.
_UNDECLARED = ("batch_norm", "instance_norm")
_DETACHING = ("detach", "_get_data_attr")
_PRODUCTS = ("matmul", "linear")  # whose result may be a view, but only of a new tensor
# The Python functions of these modules write only where an argument such as `inplace` says so.
_WRAPPERS = ("torch.nn.functional", "torch.functional")


class Writes:
    """Describes a graph as it is now. Nodes may be added later, if they only read."""

    def __init__(self, graph: Graph, inputs_may_overlap: bool = False) -> None:
        """AOTAutograd merges inputs that overlap. Before it, any two may do so in a later call."""
        self._parents: dict[Any, Any] = {}  # a forest, with a tree for each piece of memory
        self._inputs = [node for node in graph.nodes if node.op in ("placeholder", "get_attr")]
        targets: dict[Node, list[Node]] = {}
        held = graph.output_node().all_input_nodes
        has_schemas = not any("example_value" in node.meta for node in graph.nodes)
        for node in graph.nodes:
            self._join(node, *storages(node))
            if not node.op.startswith("call_"):
                continue
            if has_schemas:
                targets[node] = _declared_targets(node.target, node)
                held += _taken_by(node)
            else:
                targets[node] = _possible_targets(node)
                self._join(node, *_possible_sources(node))
            if name_of(node) == "set_":
                self._join(*_tensors_in(node.all_input_nodes))
        targets[graph.output_node()] = autograd.inputs_written_afterwards(graph)
        if inputs_may_overlap:
            self._join(*_tensors_in(self._inputs))
        self._held = set(map(self._memory, held))
        self._outside = set(map(self._memory, self._inputs))
        self._writers: dict[Any, list[Node]] = defaultdict(list)
        for node, written in targets.items():
            for target in written:
                self._writers[self._memory(target)].append(node)

    def _memory(self, item: Any) -> Any:
        while (parent := self._parents.get(item, item)) is not item:
            self._parents[item] = self._parents.get(parent, parent)
            item = parent
        return item

    def _join(self, *items: Any) -> None:
        for item in items[1:]:
            self._parents[self._memory(item)] = self._memory(items[0])

    def writers(self, node: Node) -> list[Node]:
        """The output is one for an input that AOTAutograd updates once the graph has run."""
        return self._writers.get(self._memory(node), [])

    def may_change(self, nodes: Iterable[Node], after: Node, before: Node | None = None) -> bool:
        return any(
            after < writer and (before is None or writer < before)
            for node in nodes
            for writer in self.writers(node)
        )

    def has_identity(self, node: Node) -> bool:
        """Whether it matters which memory holds a value: that is written, returned or kept."""
        return bool(self.writers(node)) or self._memory(node) in self._held

    def is_from_outside(self, node: Node) -> bool:
        """Whether the caller has this memory, and may write to it once the graph has run."""
        return self._memory(node) in self._outside

    def written_inputs(self) -> list[Node]:
        return [node for node in self._inputs if node.op == "placeholder" and self.writers(node)]


def _tensors_in(nested: Any) -> list[Node]:
    nodes: list[Node] = []
    map_arg(nested, nodes.append)
    return list(filter(_has_tensors, nodes))


def _has_tensors(node: Node) -> bool:
    """Dynamo leaves some values out, which may then be anything."""
    return any(fake is None or isinstance(fake, torch.Tensor) for fake in fakes_in(node))


def _declared_targets(op: Any, node: Node) -> list[Node]:
    return _tensors_in(torch_private.written_arguments(op, node.args, node.kwargs))


def _is_opaque(node: Node) -> bool:
    """A module, a higher-order op, a user's kernel, or any function that is not known."""
    if node.op != "call_function":
        return node.op == "call_module"
    target = node.target
    is_op = torch_private.is_overload(target) or hasattr(target, "overloads")
    is_wrapper = inspect.isfunction(target) and target.__module__ in _WRAPPERS
    return not (is_op or is_wrapper or torch_private.is_built_in(target))


def _possible_targets(node: Any) -> list[Node]:
    """What a call in Dynamo's graph may write to."""
    name, target, args, kwargs = name_of(node), node.target, node.args, node.kwargs
    given = kwargs
    if _is_opaque(node) or any(family in name for family in _UNDECLARED):
        return _tensors_in((args, kwargs))
    if name.strip("_") in _ASSIGNMENTS:
        return _tensors_in(args[:1])
    if target is getattr(operator, name, None):
        return []
    if inspect.isfunction(target):
        given = {**dict(zip(inspect.signature(target).parameters, args)), **kwargs}
    if given.get("max_norm") is not None:  # with which an embedding scales its table
        return _tensors_in((args, kwargs))
    packet = packet_of(node) if hasattr(packet_of(node), "overloads") else getattr(aten, name, None)
    ops = [getattr(packet, overload) for overload in getattr(packet, "overloads", list)()]
    found = [written for op in ops for written in _declared_targets(op, node)]
    if given.get("inplace") or (name.endswith("_") and not name.endswith("__")):
        found += _tensors_in(args[:1] or kwargs)
    return found + _tensors_in([given.get("out")])


def _possible_sources(node: Node) -> list[Node]:
    """The operands that a call in Dynamo's graph may return, though its fakes do not show it."""
    name, fakes = name_of(node), fakes_in(node)
    if not _has_tensors(node) or name == "setitem":
        return []
    # The fake of a dropout that drops nothing is a copy.
    if _is_opaque(node) or "dropout" in name or not storages(node):
        return _tensors_in((node.args, node.kwargs))
    # A later `set_` gives the fake of a view's base another storage.
    is_view = any(isinstance(x, torch.Tensor) and torch_private.is_view(x) for x in fakes)
    is_view = is_view and name not in _PRODUCTS
    return _tensors_in(node.args[:1]) if is_view or name in _DETACHING else []


def _taken_by(node: Node) -> list[Node]:
    """The operands of which a functional wrapper gives its op a copy to write to."""
    name, kwargs = torch_private.higher_order_name(node.target), node.kwargs
    if name == "triton_kernel_wrapper_functional":
        given: Any = kwargs
        return _tensors_in([given["kwargs"][key] for key in given["tensors_to_clone"]])
    if name == "auto_functionalized":
        return _tensors_in([kwargs[key] for key in torch_private.mutated_names(node.args[0])])
    return _tensors_in(kwargs.get("_all_bases"))
