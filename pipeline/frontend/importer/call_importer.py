"""Imports a node that is no view and that no rule covers, as a `host.call` for PyTorch to run."""

import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from pipeline import ir
from pipeline.dialects import host
from pipeline.frontend.building import calls
from pipeline.frontend.building.calls import Arguments, Call, Constants
from pipeline.frontend.building.memory import Placed
from pipeline.frontend.building.symbols import is_symbolic
from pipeline.frontend.fx.nodes import leaves, map_leaves
from pipeline.frontend.fx.registry import aten, prims
from pipeline.frontend.importer import higher_order, user_kernels
from pipeline.frontend.importer.fallbacks import fallback_reason
from pipeline.frontend.importer.values import Values, shares_memory
from pipeline.torch_private import higher_order_name, is_overload, written_arguments

CompileSubgraph = Callable[[GraphModule], Callable[..., Sequence[Any]]]

ITEM = aten._local_scalar_dense.default
OFFSET = aten.sym_storage_offset.default


class CallImporter:
    def __init__(
        self, values: Values, constants: Constants, compile_subgraph: CompileSubgraph
    ) -> None:
        self.values, self.constants = values, constants
        self.g, self.symbols, self.device = values.g, values.symbols, values.g.device
        self.compile_subgraph = cache(compile_subgraph)
        self.numbers: dict[Node, ir.Value] = {}  # the numbers that calls have returned
        self.reasons: dict[tuple[str, str], str] = {}  # as in `Imported`

    def call(self, node: Node, refusal: str) -> Any:
        """Has PyTorch compute `node`'s value. A `refusal` says why its rule did not."""
        call, fake = self._describe(node), node.meta.get("val")
        fakes = [] if fake is None else leaves(fake)
        arguments = Arguments(self.symbols, self.constants, call.args, call.kwargs)
        declared = leaves(written_arguments(call.target, call.args, call.kwargs))
        written = [*call.written, *(x for x in declared if isinstance(x, Placed))]
        inputs = [(n.meta.get("val"), self.values[n]) for n in node.all_input_nodes]
        aliases = [
            next((arguments.position(v) for f, v in inputs if shares_memory(f, leaf)), -1)
            for leaf in fakes
        ]
        # A transfer reads its inputs until it has been waited for.
        awaited = self.values.lookup(calls.awaited_inputs(node))
        arguments.sources += [x for x in awaited if isinstance(x, Placed)]
        if calls.is_only_awaited(node):
            # Bringing a result to its traced strides would read it before it has arrived.
            fake = map_leaves(fake, lambda leaf: object())
            fakes = leaves(fake)
        kind = call.kind or self._kind(call.target, [*fakes, *(f for f, _ in inputs)])
        if kind == "fallback" and getattr(call.target, "is_view", False) and -1 not in aliases:
            kind = "host"  # a view at a place that depends on data
        types = list(map(self.values.type_of, fakes))
        writes = list(map(arguments.position, written))
        op = self._emit(call._replace(kind=kind), arguments, types, writes=writes, aliases=aliases)
        for tensor in written:
            tensor.storage.mutated()
        if kind == "fallback":
            _, file, line = ir.source_of(op.location)
            key = ir.get(op, "target"), f"{file}:{line}" if file else ""
            self.reasons[key] = refusal or fallback_reason(node, self.device)
        if is_symbolic(fake):
            self.numbers[node] = op.result
        if fake is None:
            return None
        results = iter(op.results)
        return map_leaves(fake, lambda leaf: self._result(next(results), leaf))

    def _describe(self, node: Node) -> Call:
        args, kwargs = self.values.lookup((node.args, node.kwargs))
        if node.target is user_kernels.launch:
            return user_kernels.describe_call(args, kwargs, self.symbols, self.constants)
        if name := higher_order_name(node.target):
            return higher_order.describe_call(name, args, kwargs, self.compile_subgraph)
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
        args, kwargs = map_arg((number.args, number.kwargs), self._as_run)
        call = Call(number.target, args, kwargs, kind="host")
        arguments = Arguments(self.symbols, self.constants, args, kwargs)
        self.numbers[number] = self._emit(call, arguments, [host.OBJECT]).result
        return self.numbers[number]

    def _emit(self, call: Call, given: Arguments, types: list[str], **effects: Any) -> ir.Op:
        target = str(call.target)
        if not is_overload(call.target):
            target = self.constants.add(call.target, call.name or call.target.__name__)
        return self.g.call(target, call.kind, given.encoded, given.operands, types, **effects)

    def _result(self, value: ir.Value, fake: Any) -> Any:
        return None if fake is None else self.values.wrap(value, fake)

    def _kind(self, target: Any, values: list[Any]) -> str:
        tensors = [value for value in leaves(values) if isinstance(value, torch.Tensor)]
        if calls.is_library(target):
            return "library"
        on_host = all(
            t.device.type == "cpu" and t.device != self.device and not t.ndim for t in tensors
        )
        return "host" if on_host or target in (ITEM, OFFSET) else "fallback"
