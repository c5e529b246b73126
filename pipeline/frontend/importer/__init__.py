"""Imports a functional ATen graph as a function of `graph` and `host` ops.

Each node becomes a view, the ops of its rule, or a call to PyTorch. The fake tensors in
`node.meta["val"]` say what eager would give, and so fix the layout of whatever reaches memory.
"""

import logging
import operator
import re
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from pipeline import failures, ir
from pipeline.dialects import host
from pipeline.errors import PipelineError, UnsupportedError
from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.calls import Constants, is_library
from pipeline.frontend.building.in_place import mark_in_place, writable
from pipeline.frontend.building.memory import Layout, Placed, Storage
from pipeline.frontend.building.pairs import Pair, is_complex
from pipeline.frontend.building.symbols import Symbols, is_symbolic
from pipeline.frontend.building.tensor import Tensor
from pipeline.frontend.fx import dtypes
from pipeline.frontend.fx.nodes import leaves, map_leaves, packet_of
from pipeline.frontend.fx.registry import COMPLEX_RULES, RULES, aten, rule, rule_for
from pipeline.frontend.importer import associative_scan, higher_order, user_kernels
from pipeline.frontend.importer.aliases import is_forward, view_inputs
from pipeline.frontend.importer.call_importer import ITEM, OFFSET, CallImporter, CompileSubgraph
from pipeline.frontend.importer.conjugates import compute_conjugates
from pipeline.frontend.importer.rehearsal import rehearse
from pipeline.frontend.importer.unused_indices import assert_unused_indices
from pipeline.frontend.importer.values import Values, is_strided, shares_memory
from pipeline.frontend.rules.attention import scores
from pipeline.frontend.rules.products import GENERATED  # which registers all the rules
from pipeline.torch_private import is_mutating

log = logging.getLogger(__name__)


class Imported(NamedTuple):
    module: ir.Module
    constants: dict[str, Any]
    # For each fallback and product, by its target or "generated", and by its "file:line".
    reasons: dict[tuple[str, str], str]


def _location(node: Node) -> ir.Location:
    """The op's name, at the innermost line that is the user's and not PyTorch's."""
    label = getattr(packet_of(node), "__name__", node.name)
    frames = re.findall(r'File "([^"]+)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(torch.__path__[0] + "/")] or frames
    if not own:
        return ir.source_location(label)
    file, line = own[-1]
    return ir.source_location(label, file, int(line))


def _is_known_number(node: Node, fake: Any) -> bool:
    """Whether a node's result is a number that follows from the sizes, with no call to get it."""
    if not (is_symbolic(fake) or isinstance(fake, int | float)):
        return False
    if node.target is OFFSET and isinstance(fake, torch.SymInt) and not fake.node.has_hint():
        return False  # no buffer's type holds its offset, so nothing else binds it
    return not node.meta.get("unbacked_bindings") and node.target is not ITEM


class Importer:
    """Ops on `device` become kernels; PyTorch runs the others."""

    def __init__(
        self, gm: GraphModule, device: torch.device | None, compile_subgraph: CompileSubgraph
    ) -> None:
        self.gm = gm
        self.module = ir.new_module()
        top = ir.Builder(self.module.body)
        self.function = top.op("func.func", attributes={"sym_name": "main"}, regions=1)
        self.block = top.block(self.function)
        self.build = ir.Builder(self.block)
        self.symbols, self.constants = Symbols(self.build), Constants()
        self.g = Builder(self.build, self.symbols, device)
        self.values = Values(self.g)
        self.calls = CallImporter(self.values, self.constants, compile_subgraph)

    def run(self) -> Imported:
        higher_order.unwrap(self.gm.graph)
        user_kernels.unwrap(self.gm.graph, self.g.device)
        compute_conjugates(self.gm.graph)
        mark_in_place(self.gm.graph)
        view_inputs(self.gm.graph)
        for node in self.gm.graph.nodes:
            self.build.location = _location(node)
            if "why" in node.meta and (
                is_library(node.target) or node.target in (scores, *GENERATED.values())
            ):
                _, file, line = ir.source_of(self.build.location)
                target = str(node.target) if is_library(node.target) else "generated"
                self.calls.reasons[target, f"{file}:{line}" if file else ""] = node.meta["why"]
            try:
                self.values[node] = getattr(self, f"_{node.op}")(node)
            except PipelineError:
                raise
            except Exception as failure:
                raise self._internal_error(node, failure) from failure
        assert_unused_indices(self.block, self.g)
        ir.put(self.function, symbols=self.symbols.known, device=str(self.g.device))
        return Imported(self.module, self.constants.table, self.calls.reasons)

    def _internal_error(self, node: Node, failure: Exception) -> PipelineError:
        what = f"the import of {node.target} failed with {type(failure).__name__}: {failure}"
        lines = failures.lines_in(str(_location(node)))
        return failures.internal_error(what, lines, self.gm.print_readable(False))

    # One method for each kind of node, named after its `op`

    def _placeholder(self, node: Node) -> Any:
        fake = node.meta.get("val")
        type = ir.type_(self.values.type_of(fake))
        return self.values.wrap(self.block.add_argument(type, self.build.location), fake)

    def _get_attr(self, node: Node) -> Any:
        constant = operator.attrgetter(str(node.target))(self.gm)
        if not isinstance(constant, torch.Tensor):
            return constant
        key = self.constants.add(constant)
        value = self.build.value("host.constant", [], self.values.type_of(constant), key=key)
        return self.values.wrap(value, constant)

    def _output(self, node: Node) -> None:
        results = [self._returned(value) for value in leaves(self.values.lookup(node.args[0]))]
        if is_forward(node):
            results = self._told_apart(leaves(node.args[0]), results)
        self.build.op("func.return", results)
        types = ir.function_type(self.block.arguments.types, (result.type for result in results))
        ir.put(self.function, function_type=types)

    def _told_apart(self, nodes: list[Any], results: list[ir.Value]) -> list[ir.Value]:
        """A tensor and its alias are one buffer, but must be two objects for the caller."""
        objects: dict[Node, ir.Value] = {}
        seen: set[tuple[Storage, Any, Any]] = set()
        for number, node in enumerate(nodes):
            x = self.values.get(node) if isinstance(node, Node) else None
            if isinstance(x, Placed) and node not in objects:
                if (place := (x.storage, x.layout, x.offset)) in seen:
                    objects[node] = x.new_view(output=number)  # which keeps `cse` from merging them
                else:
                    objects[node] = results[number]
                seen.add(place)
        return [objects.get(node, result) for node, result in zip(nodes, results)]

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
            return self.values.lookup(node.args[0])[node.args[1]]
        if node.target is aten._assert_tensor_metadata.default:
            return None  # tracing has checked it
        if node.target is user_kernels.allocate:
            buffer = self.build.value("host.alloc", [], self.values.type_of(fake))
            return self.values.wrap(buffer, fake)
        if node.target is writable and node.meta["in_place"]:
            return self.values.lookup(node.args[0])
        if _is_known_number(node, fake):
            return fake
        refusal = ""
        for attempt in (self._view, self._apply_rule):
            try:
                if (result := attempt(node, fake)) is not None:
                    return result
            except UnsupportedError as reason:
                log.debug("%s is left to PyTorch: %s", node.target, reason)
                refusal = f"its rule does not cover this case: {reason}"
        return self.calls.call(node, refusal)

    # Views

    def _view(self, node: Node, fake: Any) -> Any:
        """The value of a node that only names its first operand's memory; None for any other."""
        base = node.args[0] if node.args else None
        if not isinstance(base, Node) or not isinstance(source := self.values[base], Placed):
            return None
        if getattr(node.target, "namespace", "") not in ("aten", "prims"):
            return None
        views = leaves(fake)
        if not views or is_mutating(node.target) or node.meta.get("unbacked_bindings"):
            return None
        base_fake = base.meta["val"]
        if not all(is_strided(view) and shares_memory(view, base_fake) for view in views):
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
            placed = source.strided(self.values.layout(view), offset)
            if tensor is not None:
                placed = Placed(self.g, placed.storage, placed.layout, placed.offset, tensor.value)
            results.append(placed)
            if node.target is aten.as_strided.default and placed.seems_to_leave_storage():
                self.calls.call(node, "")  # only for its check, which tracing skips
        return results if isinstance(fake, list | tuple) else results[0]

    # Rules

    def _in_kernels(self, value: Any) -> bool:
        """Whether a kernel can read or compute `value`, a fake tensor or an argument."""
        if isinstance(value, Placed):
            device = value.layout.device
            reachable = device == self.g.device or (
                device.type == "cpu" and not value.shape and not is_complex(value)
            )
        elif isinstance(value, torch.Tensor):
            reachable = is_strided(value) and value.device == self.g.device
        else:
            return not isinstance(value, ir.Value)
        return reachable and value.dtype.to_real() in dtypes.IN_KERNELS

    def _rule_argument(self, value: Any) -> Any:
        if not is_symbolic(value):
            return value
        number = self.symbols.expr(value)
        if isinstance(value, torch.SymInt):
            return number if number.constant is None else number.constant
        dtype = torch.float64 if isinstance(value, torch.SymFloat) else torch.int64
        return self.g.op("scalar", [], (), dtype, symbol=str(number))

    def _run_rule(self, node: Node, fake: Any) -> Any:
        """What the op's rule gives. None if there is none, or if no kernel can reach its data."""
        args, kwargs = self.values.lookup((node.args, node.kwargs))
        values = leaves([args, kwargs, fake])
        function = rule_for(node.target, COMPLEX_RULES if any(map(is_complex, values)) else RULES)
        if function is None or node.meta.get("unbacked_bindings"):
            return None
        if not all(map(self._in_kernels, values)):
            return None
        g = self.g
        g.out = map_leaves(fake, lambda x: self.values.layout(x) if is_strided(x) else None)
        g.node, g.in_place, g.destinations = node, node.meta.get("in_place", False), []
        outs = leaves(g.out)
        rehearse(g, node)
        if all(out is not None and 0 in out.shape for out in outs):
            return map_leaves(g.out, lambda out: g.full(out.shape, 0, out.dtype.to_real()))
        args, kwargs = map_leaves((args, kwargs), self._rule_argument)
        return function(g, *args, **kwargs)

    def _apply_rule(self, node: Node, fake: Any) -> Any:
        result = self._run_rule(node, fake)
        if result is None or fake is None:
            return result
        if not isinstance(fake, list | tuple):
            return self._place(result, self.g.out)
        return [self._place(*pair) for pair in zip(result, self.g.out, strict=True)]

    def _place(self, result: Tensor | Pair | None, out: Layout | None) -> Placed | None:
        """A rule's result, with the shape, dtype and strides that eager gives it."""
        if result is None or out is None:
            return None
        if isinstance(result, Placed) and result in self.g.destinations and result.has_layout(out):
            return Placed(self.g, result.storage, out, result.offset)
        if isinstance(result, Pair):
            return result.placed(out)
        if is_complex(out):
            return Pair.of(self.g, result, result.dtype).placed(out)
        if 0 in out.shape:
            result = self.g.full(out.shape, 0, out.dtype)
        value = result.to(out.dtype).expand(out.shape).value
        return Placed(self.g, Storage(out, computed=value), value=value)


@rule(torch.ops.higher_order.associative_scan)
def _associative_scan(g: Builder, combiner: GraphModule, xs: Any, captured: Any) -> Any:
    def refuse(_: GraphModule) -> Any:
        raise UnsupportedError("a combiner with control flow")

    importer = Importer(combiner, g.device, refuse)
    importer.run()
    return associative_scan.scan(g, importer.block, xs, captured)
