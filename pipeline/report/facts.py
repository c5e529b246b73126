"""What a report says, as plain data: read from compiled graphs and from the passes' remarks."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from pipeline import ir
from pipeline.dialects.base import ELEMENT_BYTES
from pipeline.frontend.fx_compile import Origin
from pipeline.pass_manager.manager import run_passes
from pipeline.passes.order import graph_passes, kernel_passes
from pipeline.report.breaks import Break, Uncompiled
from pipeline.report.capture import Capture
from pipeline.report.places import Line, Place, mlir_lines
from pipeline.report.times import Stopwatch, Time, estimate
from pipeline.runtime.graph import CompiledGraph, Subgraph
from pipeline.runtime.kernel import Kernel
from pipeline.targets.target import describe

# These have the place of whichever op first needed the data, which may be in another kernel.
_PLUMBING = ("kern.axis", "kern.part", "kern.pick", "kern.index", "kern.load", "kern.store")
_LEVEL_AFTER = {"tile": "tiled", "eliminate-masks": "optimised"}


class Mask(NamedTuple):
    removed: bool
    access: str
    condition: str
    reason: str


class Node(NamedTuple):
    """A launch or a call."""

    kind: str  # "kernel", "library", "fallback" or "host"
    name: str
    place: Place | None
    sources: list[int]  # the earlier nodes whose results it takes
    reason: str  # for a fallback or a product
    time: Time


@dataclass
class KernelFacts:
    kernel: Kernel
    launches: list[Place | None]
    measured: float | None  # microseconds
    is_users: bool = True
    tensor_core_bytes: int | None = None  # of the elements that it multiplies on those
    lines: dict[Place, list[str]] = field(default_factory=dict)  # with the ops fused from each
    schedule: str = ""
    products: list[str] = field(default_factory=list)  # why each is generated
    masks: list[Mask] = field(default_factory=list)
    apart: list[tuple[str, str]] = field(default_factory=list)  # a neighbour, and why
    levels: dict[str, list[Line]] = field(default_factory=dict)

    @property
    def time(self) -> Time:
        if self.measured is not None:
            return Time(self.measured, True)
        kernel, target = self.kernel, describe(self.kernel.target)
        return estimate(kernel.bytes_moved, kernel.flops, target, self.tensor_core_bytes)

    @property
    def floor(self) -> float:
        """The microseconds that its bytes take to move."""
        return self.kernel.bytes_moved / describe(self.kernel.target).bytes_per_us

    @property
    def other_places(self) -> list[Place]:
        """Equal code at several places makes one kernel, which has the lines of the first."""
        known = {self.launches[0], *self.lines}
        return [place for place in dict.fromkeys(self.launches) if place and place not in known]


@dataclass
class GraphFacts:
    title: str
    runs: int
    is_subgraph: bool  # which is taken to run once for each run of the graph that calls it
    kernels: list[KernelFacts]
    nodes: list[Node]
    levels: dict[str, list[Line]]


@dataclass
class Facts:
    name: str
    targets: list[str]
    graphs: list[GraphFacts]
    breaks: list[Break]  # the costliest first
    uncompiled: list[Uncompiled]


def read_facts(name: str, capture: Capture) -> Facts:
    found: list[GraphFacts] = []

    def add(graph: CompiledGraph, title: str, runs: int, is_subgraph: bool = False) -> None:
        found.append(GraphFacts(title, runs, is_subgraph, *_read_graph(capture, graph)))
        for name, inner in _subgraphs(graph):
            add(inner, f"{title}, {name}", runs, True)

    for number, frame in enumerate(capture.frames, 1):
        inner = {nested for graph in frame.graphs for nested in graph.with_subgraphs()[1:]}
        outer = [graph for graph in frame.graphs if graph not in inner]
        for graph, part in zip(outer, (" forward", " backward") if len(outer) > 1 else ("",)):
            add(graph, f"Graph {number}{part}", frame.runs)
    targets = sorted({origin.target for origin in capture.origins.values()})
    return Facts(name, targets, found, capture.breaks.by_cost(), capture.breaks.uncompiled)


def _subgraphs(graph: CompiledGraph) -> Iterator[tuple[str, CompiledGraph]]:
    inner = {key: x.graph for key, x in graph.constants.items() if isinstance(x, Subgraph)}
    numbers: Counter[str] = Counter()
    for step in graph.plan.named("host.call"):
        for key in re.findall(r'"constant": "(\w+)"', step.attributes["arguments"]):
            if key in inner:
                numbers[name := step.attributes["target"].removeprefix("higher_order.")] += 1
                yield f"subgraph {numbers[name]} of {name}", inner.pop(key)


def _read_graph(
    capture: Capture, graph: CompiledGraph
) -> tuple[list[KernelFacts], list[Node], dict[str, list[Line]]]:
    origin = capture.origins[graph]
    nodes = _nodes(graph, origin, capture.stopwatch)
    kernels: dict[str, KernelFacts] = {}
    for node in (node for node in nodes if node.kind == "kernel"):
        kernel = graph.kernels[node.name]
        facts = KernelFacts(kernel, [], capture.microseconds.get(kernel))
        kernels.setdefault(node.name, facts).launches.append(node.place)
    levels = _read_remarks(origin, kernels)
    nodes = [n._replace(time=kernels[n.name].time) if n.kind == "kernel" else n for n in nodes]
    return list(kernels.values()), nodes, levels


def _nodes(graph: CompiledGraph, origin: Origin, stopwatch: Stopwatch) -> list[Node]:
    nodes: list[Node] = []
    memory: dict[int, int] = {}
    writers: dict[int, int] = {}
    for step in graph.plan.steps:
        used, given = [memory.get(value, value) for value in step.operands], step.attributes
        if step.name == "host.view":
            memory[step.results[0]] = used[0]
        elif step.name in ("host.launch", "host.call"):
            sources = sorted({writers[value] for value in used if value in writers})
            kernel = given.get("kernel")
            changed = graph.kernels[kernel].written if kernel else given["writes"]
            writers |= dict.fromkeys([*step.results, *(used[at] for at in changed)], len(nodes))
            name = kernel or given["target"].removesuffix(".default")
            kind, place = given.get("kind", "kernel"), Place.parse(step.place)
            reason = origin.reasons.get((given.get("target", ""), step.place), "")
            time = (
                Time() if kernel else stopwatch.time_of_call(step, graph, describe(origin.target))
            )
            nodes.append(Node(kind, name, place, sources, reason, time))
    return nodes


def _read_remarks(origin: Origin, kernels: dict[str, KernelFacts]) -> dict[str, list[Line]]:
    """Fills in `kernels` from the passes' remarks, and returns the graph's own listings.

    Each remark is removed once it is read, since it would only clutter the listings.
    """
    # A remark may name "add_0", which later passes have made "add_0_1_over_0" or "add_0_x3".
    names = {re.sub(r"(?<=\d)(_\d+_over_\d+)?(_x\d+)?$", "", name): name for name in kernels}
    names |= {name: name for name in kernels}
    with ir.session():
        module = ir.parse(origin.text)
        imported = mlir_lines(module)
        run_passes(module, "import", graph_passes(origin.target, remarks=True), text=origin.text)
        for function in ir.top_level(module, "kern.func"):
            if facts := kernels.get(ir.get(function, "sym_name")):
                for remark in ir.take(function, "apart") or ():
                    facts.apart.append((names[remark["kernel"]], remark["reason"]))
                _read_kernel(function, origin, facts)
            ir.erase(function)
        return {"graph": imported, "host": mlir_lines(module)}


def _read_kernel(function: ir.Op, origin: Origin, facts: KernelFacts) -> None:
    facts.is_users, facts.lines = False, _fused_lines(function)
    for op in (op for op in ir.walk(function) if op.name == "kern.contract"):
        width = ELEMENT_BYTES[ir.type_of(op.operands[0])]
        if width < 4 or ir.get(op, "precision") == "tf32":
            facts.tensor_core_bytes = width
    reasons = origin.reasons.items()
    own = [(Place.parse(at), why) for (target, at), why in reasons if target == "generated"]
    facts.products = [why for place, why in own if place in facts.lines]
    module = ir.new_module(function)
    facts.levels["untiled"] = mlir_lines(module)
    for step in kernel_passes(origin.target, origin.options.schedule, remarks=True):
        run_passes(module, "untiled", [step])
        (function,) = ir.top_level(module, "kern.func")
        facts.schedule = ir.take(function, "schedule") or facts.schedule
        for remark in ir.take(function, "masks") or ():
            facts.masks.append(Mask._make(remark[key] for key in Mask._fields))
        if step.name in _LEVEL_AFTER:
            facts.levels[_LEVEL_AFTER[step.name]] = mlir_lines(module)
        if step.name == "eliminate-masks":
            break


def _fused_lines(function: ir.Op) -> dict[Place, list[str]]:
    ops = [op for op in ir.walk(function) if op.name != "arith.constant"]
    stores = [op.location for op in ops if op.name == "kern.store"]
    widened = [op for op in ops if op.name == "arith.extui" and op.location in stores]  # booleans
    work = [op for op in ops if op.name not in _PLUMBING and op not in widened]
    lines: dict[Place, dict[str, None]] = {}
    for op in work or ops:
        label, file, line = ir.source_of(op.location)
        if file:
            lines.setdefault(Place(file, line), {})[label] = None
    return {place: list(labels) for place, labels in lines.items()}
