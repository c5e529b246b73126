"""A report in words. The page shows the same rows."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pipeline.report.facts import Facts, GraphFacts, KernelFacts, Mask, Node
from pipeline.report.places import Place

_WIDTH = 100
_LABEL_WIDTH = 15
_MOST_LISTED = 4
_CALL_HEADINGS = {
    "fallback": "Fell back to PyTorch",
    "library": "Library calls",
    "host": "Computed on the host",
}


class Row(NamedTuple):
    label: str
    text: str
    place: Place | None = None  # if the row quotes that line of source


def render(facts: Facts) -> str:
    lines = textwrap.wrap(f"{facts.name}: {summary(facts)}", _WIDTH, subsequent_indent="  ")
    if facts.breaks:
        lines += ["", "Graph breaks", *_table(break_rows(facts))]
    for graph in facts.graphs:
        lines += ["", f"== {graph.title}: {graph_summary(graph)}"]
        for kernel in graph.kernels:
            lines += ["", f"{kernel.kernel.name}: {figures(kernel)}", *_table(kernel_rows(kernel))]
        for heading, rows in call_rows(graph):
            lines += ["", heading, *_table(rows)]
    return "\n".join(lines)


def _table(rows: Iterable[Row]) -> Iterator[str]:
    last, margin = "", " " * (2 + _LABEL_WIDTH)
    for label, text, place in rows:
        start = margin if label == last else f"  {label:<{_LABEL_WIDTH - 1}} "
        if len(start) > len(margin):
            yield start.rstrip()
            start = margin
        if place:
            yield f"{start}{place}  {text}".rstrip()
        else:
            wrapper = textwrap.TextWrapper(_WIDTH, start, margin + "  ", break_long_words=False)
            yield from wrapper.wrap(text)
        last = label


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "es" if noun.endswith("ch") else "s")


def amount(number: float, unit: str) -> str:
    prefixes = ["", *"kMGTP"]
    while number >= 999.5 and len(prefixes) > 1:
        number, prefixes = number / 1000, prefixes[1:]
    return f"{number:.3g} {prefixes[0]}{unit}"


def _microseconds(time: float) -> str:
    return f"{time:.0f} us" if time >= 100 else f"{time:.1f} us" if time >= 1 else f"{time:.2g} us"


def _totals(graphs: list[GraphFacts]) -> str:
    kernels = [kernel for graph in graphs for kernel in graph.kernels]
    launches = sum(len(kernel.launches) for kernel in kernels)
    kinds = Counter(node.kind for graph in graphs for node in graph.nodes)
    made = f"{count(len(kernels), 'kernel')} in {count(launches, 'launch')}"
    calls = f"{count(kinds['library'], 'library call')}, {count(kinds['fallback'], 'fallback')}"
    return f"{made if kernels else 'no kernels'}, {calls}"


def summary(facts: Facts) -> str:
    if not facts.graphs:
        return "Dynamo captured no tensor operations, so nothing is compiled."
    graphs = f"{count(len(facts.graphs), 'graph')} for {' and '.join(facts.targets)}"
    breaks = f", {count(len(facts.breaks), 'graph break')}" if facts.breaks else ""
    return f"{graphs}, {_totals(facts.graphs)}{breaks}"


def graph_summary(graph: GraphFacts) -> str:
    moved = sum(k.kernel.bytes_moved * len(k.launches) for k in graph.kernels)
    traffic = f"; kernels move {amount(moved, 'B')}" if moved else ""
    runs = f"; runs {graph.runs} times" if graph.runs and graph.runs > 1 else ""
    return _totals([graph]) + traffic + runs


def figures(facts: KernelFacts) -> str:
    launches, kernel = count(len(facts.launches), "launch"), facts.kernel
    if facts.is_users:
        return f"your Triton kernel, {launches}"
    return f"{launches} of {amount(kernel.flops, 'FLOP')} and {amount(kernel.bytes_moved, 'B')}"


def _quote(label: str, place: Place | None) -> Row:
    return Row(label, place.text, place) if place else Row(label, "(no source line)")


def kernel_rows(facts: KernelFacts) -> Iterator[Row]:
    for place in facts.lines or facts.launches[:1]:
        yield _quote("source", place)
    for place in facts.other_places:
        yield _quote("also used at", place)
    yield from (Row("product", f"generated, because {why}") for why in facts.products)
    if facts.schedule:
        yield Row("schedule", facts.schedule)
    if facts.microseconds is not None:
        time = f"{_microseconds(facts.microseconds)} from a cold L2"
        if facts.floor:
            time += f", {facts.microseconds / facts.floor:.2f} times the floor"
            time += f" of {_microseconds(facts.floor)}"
        yield Row("time", time)
    for label, removed in (("masks removed", True), ("masks kept", False)):
        yield from (Row(label, text) for text in _masks(facts, removed))
    neighbours: dict[str, list[str]] = {}
    for name, reason in dict.fromkeys(facts.apart):
        who = "its own other launches" if name == facts.kernel.name else name
        neighbours.setdefault(reason, []).append(who)
    for reason, names in neighbours.items():
        yield Row("not fused with", f"{_some(names)}: {reason}")


def _masks(facts: KernelFacts, removed: bool) -> Iterator[str]:
    """One sentence for each reason."""
    groups: dict[str, list[Mask]] = {}
    for mask in facts.masks:
        if mask.removed == removed:
            groups.setdefault(mask.reason, []).append(mask)
    for reason, masks in groups.items():
        conditions = _some(list(dict.fromkeys(mask.condition for mask in masks)))
        accesses = list(dict.fromkeys(mask.access for mask in masks))
        if len(accesses) > 2:
            kinds = Counter(access.partition(" ")[0] for access in accesses)
            accesses = [count(number, kind) for kind, number in kinds.items()]
        yield f"{conditions} ({', '.join(accesses)}): {reason}"


def _some(items: list[str]) -> str:
    more = len(items) - _MOST_LISTED
    return ", ".join(items[:_MOST_LISTED]) + f" and {more} more" if more > 1 else ", ".join(items)


def break_rows(facts: Facts) -> Iterator[Row]:
    for place, reason in facts.breaks:
        yield from (_quote("at", place), Row("because", reason))


def call_rows(graph: GraphFacts) -> Iterator[tuple[str, list[Row]]]:
    for kind, heading in _CALL_HEADINGS.items():
        groups: dict[tuple[str, str], list[Node]] = {}
        for call in graph.nodes:
            if call.kind == kind:
                groups.setdefault((call.name, call.reason), []).append(call)
        rows = []
        for (target, reason), calls in groups.items():
            label = target + (f" x{len(calls)}" if len(calls) > 1 else "")
            rows += [_quote(label, place) for place in dict.fromkeys(c.place for c in calls)]
            rows += [Row(label, f"because {reason}")] if reason else []
        if rows:
            yield heading, rows
