"""A report in words. The page shows the same rows."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pipeline.report.costs import Cost, Costs
from pipeline.report.facts import Facts, GraphFacts, KernelFacts, Mask, Node
from pipeline.report.places import Place

_WIDTH = 100
_LABEL_WIDTH = 15
_MOST_LISTED = 4
_MOST_RANKED = 8
_KINDS = {
    "kernel": "kernels",
    "library": "library calls",
    "fallback": "fallbacks",
    "uncompiled": "ops outside graphs",
}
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
    for heading, rows in overview(facts):
        lines += ["", heading, *_table(rows)]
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
    if time >= 10_000:
        return f"{time / 1000:.1f} ms"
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
    runs = f"; runs {graph.runs} times" if graph.runs > 1 and not graph.is_subgraph else ""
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
    if facts.measured is not None:
        time = f"{_microseconds(facts.measured)} from a cold L2"
        if facts.floor:
            time += f", {facts.measured / facts.floor:.2f} times the floor"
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


def overview(facts: Facts) -> Iterator[tuple[str, list[Row]]]:
    """The sections that a report opens with."""
    costs = Costs(facts)

    def share(time: float) -> str:
        percent = 100 * time / costs.microseconds
        return f"{percent:.0f}%" if percent >= 1 else "under 1%"

    def ranking(ranked: list[Cost], has_reasons: bool) -> Iterator[Row]:
        for rank, cost in enumerate(ranked[:_MOST_RANKED], 1):
            label = f"{rank}. {_microseconds(cost.microseconds)}"
            words = cost.name + (f" x{cost.count}" if cost.count > 1 else "")
            words += f", {share(cost.microseconds)}"
            if cost.graph is None or len(facts.graphs) > 1:
                words += f", in {cost.graph or 'no graph'}"
            yield Row(label, words, cost.place)
            if has_reasons and cost.reason:
                yield Row(label, f"because {cost.reason}")
        if rest := ranked[_MOST_RANKED:]:
            time = sum(cost.microseconds for cost in rest)
            yield Row(f"{len(rest)} more", f"{_microseconds(time)}, {share(time)}")

    if costs.ranked:
        kinds = sorted(costs.by_kind.items(), key=lambda pair: -pair[1])
        by_kind = ", ".join(f"{_KINDS[kind]} {share(time)}" for kind, time in kinds if time)
        how = "estimated from bytes and FLOP"
        if costs.measured_microseconds:
            how = f"{share(costs.measured_microseconds)} of it measured"
        heading = f"Where the time goes: {_microseconds(costs.microseconds)}, {how}"
        yield heading, [Row("by kind", by_kind), *ranking(costs.ranked, False)]
    if costs.fallbacks:
        yield "The fallbacks that cost most", list(ranking(costs.fallbacks, True))
    if facts.breaks:
        yield "Graph breaks, the costliest first", list(_break_rows(facts))


def _break_rows(facts: Facts) -> Iterator[Row]:
    for found in facts.breaks:
        yield from (_quote("at", found.place), Row("because", found.reason))
        effects = []
        if found.ended_runs:
            stored = amount(found.stored_bytes, "B")
            effects.append(f"ends {count(found.ended_runs, 'graph run')}, with {stored} of results")
        if found.uncompiled:
            effects.append(f"leaves {count(len(found.uncompiled), 'op')} outside graphs")
        if effects:
            yield Row("costs", f"{_microseconds(found.microseconds)}: it {', and '.join(effects)}")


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
