"""Imports a functional ATen graph as a function of `graph` and `host` ops.

Each node becomes a view, the ops of its rule, or a call to PyTorch. The fake tensors in
`node.meta["val"]` say what eager would give, and so fix the layout of whatever reaches memory.
"""

import logging
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

import pipeline.frontend.rules  # noqa: F401 (registers them)
from pipeline import failures, ir
from pipeline.dialects import host
from pipeline.dialects.base import ELEMENT_BYTES
from pipeline.errors import PipelineError, UnsupportedError
from pipeline.frontend import dtypes, higher_order, user_kernels
from pipeline.frontend.aliases import view_inputs
from pipeline.frontend.builder import Builder
from pipeline.frontend.calls import (
    Arguments,
    Call,
    Constants,
    awaited_inputs,
    is_library,
    is_only_awaited,
)
from pipeline.frontend.fallbacks import fallback_reason
from pipeline.frontend.in_place import mark_in_place, writable
from pipeline.frontend.memory import Layout, Placed, Storage
from pipeline.frontend.registry import aten, prims, rule_for
from pipeline.frontend.symbols import Symbols, is_symbolic
from pipeline.frontend.tensor import Tensor
from pipeline.torch_private import higher_order_name

log = logging.getLogger(__name__)
CompileSubgraph = Callable[[GraphModule], Callable[..., Sequence[Any]]]


@dataclass(frozen=True)
class Imported:
    module: ir.Module
    constants: dict[str, Any]
    reasons: dict[tuple[str, str], str]  # for each fallback, by its target and its "file:line"


def import_graph(
    gm: GraphModule, device: torch.device | None, compile_subgraph: CompileSubgraph
) -> Imported:
    """Ops on `device` become kernels; PyTorch runs the others."""
    return Importer(gm, device, compile_subgraph).run()


def leaves(nested: Any) -> list[Any]:
    if isinstance(nested, dict):
        return leaves(list(nested.values()))
    if isinstance(nested, list | tuple):
        return [leaf for item in nested for leaf in leaves(item)]
    return [nested]


def _map_leaves(nested: Any, function: Callable[[Any], Any]) -> Any:
    return map_aggregate(nested, function)


def _is_strided(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested:
        return False
    return value.dtype in dtypes.NAMES and not value.is_conj() and not value.is_neg()


def _shares_memory(a: Any, b: Any) -> bool:
    tensors = all(isinstance(t, torch.Tensor) and t.layout == torch.strided for t in (a, b))
    return tensors and a.untyped_storage() is b.untyped_storage()


def _location(node: Node) -> ir.Location:
    label = getattr(getattr(node.target, "overloadpacket", node.target), "__name__", node.name)
    frames = re.findall(r'File "([^"]+)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(torch.__path__[0] + "/")] or frames
    return (
        ir.source_location(label, own[-1][0], int(own[-1][1])) if own else ir.source_location(label)
    )


class Importer:
    """`values` holds, for each node: a `Placed`, a number, an opaque `ir.Value`, or a list."""

    def __init__(
        self, gm: GraphModule, device: torch.device | None, compile_subgraph: CompileSubgraph
    ) -> None:
        self.gm, self.compile_subgraph = gm, cache(compile_subgraph)
        self.module = ir.new_module()
        top = ir.Builder(self.module.body)
        self.function = top.op("func.func", attributes={"sym_name": "main"}, regions=1)
        self.block = top.block(self.function)
        self.build = ir.Builder(self.block)
        self.symbols, self.constants = Symbols(self.build), Constants()
        self.g = Builder(self.build, self.symbols, device)
        self.values: dict[Node, Any] = {}
        self.numbers: dict[Node, ir.Value] = {}  # the numbers that calls have returned
        self.reasons: dict[tuple[str, str], str] = {}

    def run(self) -> Imported:
        higher_order.unwrap(self.gm.graph)
        user_kernels.unwrap(self.gm.graph, self.g.device)
        mark_in_place(self.gm.graph)
        view_inputs(self.gm.graph)
        for node in self.gm.graph.nodes:
            self.build.location = _location(node)
            try:
                self.values[node] = getattr(self, f"_{node.op}")(node)
            except PipelineError:
                raise
            except Exception as failure:
                what = (
                    f"the import of {node.target} failed with {type(failure).__name__}: {failure}"
                )
                lines = failures.lines_in(str(_location(node)))
                raise failures.internal_error(
                    what, lines, self.gm.print_readable(False)
                ) from failure
        ir.put(self.function, symbols=self.symbols.known, device=str(self.g.device))
        return Imported(self.module, self.constants.table, self.reasons)

    # Types

    def layout(self, fake: torch.Tensor) -> Layout:
        shape, strides = (tuple(map(self.symbols.expr, n)) for n in (fake.shape, fake.stride()))
        return Layout(shape, strides, fake.dtype, fake.device)

    def type_of(self, fake: Any) -> str:
        if _is_strided(fake):
            return self.layout(fake).type
        return host.scalar_type(self.symbols.expr(fake)) if is_symbolic(fake) else host.OBJECT

    def wrap(self, value: ir.Value, fake: Any) -> Any:
        """What `values` holds for an argument or a result of type `type_of(fake)`."""
        if _is_strided(fake):
            return Placed(self.g, Storage(self.layout(fake), value))
        return fake if is_symbolic(fake) or isinstance(fake, int | float) else value

    # Nodes

    def _placeholder(self, node: Node) -> Any:
        fake = node.meta.get("val")
        type = ir.type_(self.type_of(fake))
        return self.wrap(self.block.add_argument(type, self.build.location), fake)

    def _get_attr(self, node: Node) -> Any:
        constant = operator.attrgetter(str(node.target))(self.gm)
        if not isinstance(constant, torch.Tensor):
            return constant
        key = self.constants.add(constant)
        return self.wrap(
            self.build.value("host.constant", [], self.type_of(constant), key=key), constant
        )

    def _output(self, node: Node) -> None:
        results = [self._returned(value) for value in leaves(self._lookup(node.args[0]))]
        self.build.op("func.return", results)
        types = ir.function_type(self.block.arguments.types, (result.type for result in results))
        ir.put(self.function, function_type=types)

    def _returned(self, value: Any) -> ir.Value:
        if isinstance(value, Placed | ir.Value):
            return value.buffer if isinstance(value, Placed) else value
        if is_symbolic(value):
            number = self.symbols.expr(value)
            return self.build.value("host.eval", [], host.scalar_type(number), code=str(number))
        key = "" if value is None else self.constants.add(value)
        return self.build.value("host.constant", [], host.OBJECT, key=key)

    def _call_function(self, node: Node) -> Any:
        fake = node.meta.get("val")
        if node.target is operator.getitem:
            return self._lookup(node.args[0])[node.args[1]]
        if node.target is aten._assert_tensor_metadata.default:
            return None  # tracing has checked it
        if node.target is user_kernels.allocate:
            return self.wrap(self.build.value("host.alloc", [], self.type_of(fake)), fake)
        if node.target is writable and node.meta["in_place"]:
            return self._lookup(node.args[0])
        if is_symbolic(fake) or isinstance(fake, int | float):
            reads_data = node.meta.get("unbacked_bindings") or node.target is _ITEM
            if (
                node.target is _OFFSET
                and isinstance(fake, torch.SymInt)
                and not fake.node.has_hint()
            ):
                reads_data = True  # no buffer's type holds its offset, so nothing else binds it
            if not reads_data:
                return fake
        refusal = ""
        for attempt in (self._view, self._apply_rule):
            try:
                if (result := attempt(node, fake)) is not None:
                    return result
            except UnsupportedError as reason:
                log.debug("%s is left to PyTorch: %s", node.target, reason)
                refusal = f"its rule does not cover this case: {reason}"
        return self.call(self._describe_call(node), node, refusal)

    def _lookup(self, arguments: Any) -> Any:
        return map_arg(arguments, self.values.__getitem__)

    # Views

    def _view(self, node: Node, fake: Any) -> Any:
        base = node.args[0] if node.args else None
        if not isinstance(base, Node) or not isinstance(source := self.values[base], Placed):
            return None
        schema, views = getattr(node.target, "_schema", None), leaves(fake)
        if schema is None or schema.is_mutable or node.meta.get("unbacked_bindings"):
            return None
        if schema.name.split("::")[0] not in ("aten", "prims") or not views:
            return None
        base_fake = base.meta["val"]
        if not all(_is_strided(view) and _shares_memory(view, base_fake) for view in views):
            return None
        computed: list[Any] = [None] * len(views)
        if source.storage.computed is not None:
            try:
                if (result := self._run_rule(node, fake)) is not None:
                    computed = leaves(result)
            except UnsupportedError as reason:
                log.debug("%s reads memory: %s", node.target, reason)
        start = self.symbols.expr(base_fake.storage_offset()) * base_fake.itemsize
        results = []
        for view, tensor in zip(views, computed):
            offset = self.symbols.expr(view.storage_offset()) - start // view.itemsize
            placed = source.strided(self.layout(view), offset)
            if tensor is not None:
                placed = Placed(self.g, placed.storage, placed.layout, placed.offset, tensor.value)
            results.append(placed)
        return results if isinstance(fake, list | tuple) else results[0]

    # Rules

    def _in_kernels(self, value: Any) -> bool:
        """Whether a kernel can read or compute `value`, a fake tensor or an argument."""
        if isinstance(value, Placed):
            device = value.layout.device
            reachable = device == self.g.device or (device.type == "cpu" and not value.shape)
        elif isinstance(value, torch.Tensor):
            reachable = _is_strided(value) and value.device == self.g.device
        else:
            return not isinstance(value, ir.Value)
        return reachable and dtypes.NAMES[value.dtype] in ELEMENT_BYTES

    def _rule_argument(self, value: Any) -> Any:
        if not is_symbolic(value):
            return value
        number = self.symbols.expr(value)
        if isinstance(value, torch.SymInt):
            return number if number.constant is None else number.constant
        dtype = torch.float64 if isinstance(value, torch.SymFloat) else torch.int64
        return self.g.op("scalar", [], (), dtype, symbol=str(number))

    def _run_rule(self, node: Node, fake: Any) -> Any:
        function = rule_for(node.target)
        if function is None or node.meta.get("unbacked_bindings"):
            return None
        args, kwargs = self._lookup((node.args, node.kwargs))
        if not all(map(self._in_kernels, leaves([args, list(kwargs.values()), fake]))):
            return None
        g = self.g
        g.out = _map_leaves(fake, lambda leaf: self.layout(leaf) if _is_strided(leaf) else None)
        g.node, g.in_place, g.destinations = node, node.meta.get("in_place", False), []
        outs = leaves(g.out)
        if all(out is not None and 0 in out.shape for out in outs):
            return _map_leaves(g.out, lambda out: g.full(out.shape, 0, out.dtype))
        args, kwargs = _map_leaves((args, kwargs), self._rule_argument)
        return function(g, *args, **kwargs)

    def _apply_rule(self, node: Node, fake: Any) -> Any:
        result = self._run_rule(node, fake)
        if result is None:
            return None
        if not isinstance(fake, list | tuple):
            return self._place(result, self.g.out)
        return [self._place(*pair) for pair in zip(result, self.g.out, strict=True)]

    def _place(self, result: Tensor | None, out: Layout | None) -> Placed | None:
        if result is None or out is None:
            return None
        if isinstance(result, Placed) and result in self.g.destinations and result.has_layout(out):
            return Placed(self.g, result.storage, out, result.offset)
        if 0 in out.shape:
            result = self.g.full(out.shape, 0, out.dtype)
        value = result.to(out.dtype).expand(out.shape).value
        return Placed(self.g, Storage(out, computed=value), value=value)

    # Calls

    def _describe_call(self, node: Node) -> Call:
        args, kwargs = self._lookup((node.args, node.kwargs))
        if node.target is user_kernels.launch:
            return user_kernels.describe_call(args, kwargs, self.symbols, self.constants)
        if higher_order_name(node.target):
            return higher_order.describe_call(node.target, args, kwargs, self.compile_subgraph)
        if node.target is aten._assert_scalar.default:
            return Call(node.target, (self._as_run(node.args[0]), *args[1:]), kwargs)
        if node.target is prims.convert_element_type.default:  # which is slow, being in Python
            return Call(aten._to_copy.default, args[:1], {"dtype": args[1]})
        return Call(node.target, args, kwargs)

    def _as_run(self, number: Any) -> Any:
        """A number, by its own ops. Its fake is of no use in an assertion, which it assumes."""
        if not isinstance(number, Node):
            return number
        if number in self.numbers:
            return self.numbers[number]
        is_computed = number.op == "call_function" and number.target is not operator.getitem
        if not is_computed or isinstance(self.values[number], Placed | ir.Value):
            return self.values[number]
        sources = [self.values[source] for source in number.all_input_nodes]
        if any(isinstance(x, Placed) and x.storage.buffer is None for x in sources):
            return self.values[number]
        call = Call(number.target, *map_arg((number.args, number.kwargs), self._as_run))
        arguments = Arguments(self.symbols, self.constants, call.args, call.kwargs)
        self.numbers[number] = self._emit(call, "host", arguments, [host.OBJECT], [], [-1]).result
        return self.numbers[number]

    def call(self, call: Call, node: Node, refusal: str = "") -> Any:
        """Has PyTorch compute `node`'s value."""
        fake = node.meta.get("val")
        fakes = [] if fake is None else leaves(fake)
        arguments = Arguments(self.symbols, self.constants, call.args, call.kwargs)
        written = [*call.written, *_written(call.target, call.args, call.kwargs)]
        inputs = [(n.meta.get("val"), self.values[n]) for n in node.all_input_nodes]
        aliases = [
            next((arguments.position(v) for f, v in inputs if _shares_memory(f, leaf)), -1)
            for leaf in fakes
        ]
        # A transfer reads its inputs until it has been waited for.
        arguments.sources += [
            x for x in self._lookup(awaited_inputs(node)) if isinstance(x, Placed)
        ]
        if is_only_awaited(node):
            # Bringing a result to its traced strides would read it before it has arrived.
            fake = _map_leaves(fake, lambda leaf: object())
            fakes = leaves(fake)
        kind = call.kind or self._kind(call.target, [*fakes, *(f for f, _ in inputs)])
        if kind == "fallback" and getattr(call.target, "is_view", False) and -1 not in aliases:
            kind = "host"  # a view at a place that depends on data
        types = list(map(self.type_of, fakes))
        op = self._emit(call, kind, arguments, types, written, aliases)
        if kind == "fallback":
            _, file, line = ir.source_of(op.location)
            key = ir.get(op, "target"), f"{file}:{line}" if file else ""
            self.reasons[key] = refusal or fallback_reason(node, self.g.device)
        if is_symbolic(fake):
            self.numbers[node] = op.result
        if fake is None:
            return None
        results = iter(op.results)
        return _map_leaves(fake, lambda leaf: self._result(next(results), leaf))

    def _emit(
        self,
        call: Call,
        kind: str,
        arguments: Arguments,
        types: list[str],
        written: list[Placed],
        aliases: list[int],
    ) -> ir.Op:
        target = str(call.target)
        if not hasattr(call.target, "_schema"):
            target = self.constants.add(call.target, call.name or call.target.__name__)
        attributes = {
            "target": target,
            "kind": kind,
            "arguments": arguments.json,
            "writes": [arguments.position(tensor) for tensor in written],
            "aliases": aliases,
        }
        op = self.build.op("host.call", arguments.operands, types, attributes)
        for tensor in written:
            tensor.storage.mutated()
        return op

    def _result(self, value: ir.Value, fake: Any) -> Any:
        return None if fake is None else self.wrap(value, fake)

    def _kind(self, target: Any, values: list[Any]) -> str:
        tensors = [value for value in leaves(values) if isinstance(value, torch.Tensor)]
        if is_library(target):
            return "library"
        on_host = all(
            t.device.type == "cpu" and t.device != self.g.device and not t.ndim for t in tensors
        )
        return "host" if on_host or target in (_ITEM, _OFFSET) else "fallback"


_ITEM = aten._local_scalar_dense.default
_OFFSET = aten.sym_storage_offset.default


def _written(target: Any, args: Any, kwargs: Any) -> list[Placed]:
    """The arguments that a call changes."""
    declared = target._schema.arguments if hasattr(target, "_schema") else []
    given = {**dict(zip((argument.name for argument in declared), args)), **kwargs}
    changed = [given.get(a.name) for a in declared if a.alias_info and a.alias_info.is_write]
    return [leaf for leaf in leaves(changed) if isinstance(leaf, Placed)]
