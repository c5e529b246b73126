"""A report as dictionaries, lists, strings and numbers."""

from typing import Any

from pipeline.report.breaks import Break
from pipeline.report.costs import Cost, Costs
from pipeline.report.facts import Facts, GraphFacts, KernelFacts, Node
from pipeline.report.places import Place

Data = dict[str, Any]


def render(facts: Facts) -> Data:
    costs = Costs(facts)
    return {
        "name": facts.name,
        "targets": list(facts.targets),
        "summary": {
            "microseconds": costs.microseconds,
            "measured_microseconds": costs.measured_microseconds,
            "by_kind": costs.by_kind,
            "costs": list(map(_cost, costs.ranked)),
            "fallbacks": list(map(_cost, costs.fallbacks)),
        },
        "graph_breaks": list(map(_break, facts.breaks)),
        "graphs": list(map(_graph, facts.graphs)),
    }


def _place(place: Place | None) -> Data | None:
    return place and {"file": place.file, "line": place.line, "text": place.text}


def _cost(cost: Cost) -> Data:
    return vars(cost) | {"place": _place(cost.place)}


def _break(found: Break) -> Data:
    return {
        "place": _place(found.place),
        "reason": found.reason,
        "microseconds": found.microseconds,
        "ended_runs": found.ended_runs,
        "stored_bytes": found.stored_bytes,
        "uncompiled_ops": len(found.uncompiled),
    }


def _graph(graph: GraphFacts) -> Data:
    return {
        "title": graph.title,
        "runs": None if graph.is_subgraph else graph.runs,
        "kernels": list(map(_kernel, graph.kernels)),
        "steps": list(map(_step, graph.nodes)),
    }


def _step(node: Node) -> Data:
    return {
        "kind": node.kind,
        "name": node.name,
        "place": _place(node.place),
        "reason": node.reason,
        "reads": list(node.sources),
        **node.time._asdict(),
    }


def _kernel(facts: KernelFacts) -> Data:
    kernel, is_known = facts.kernel, not facts.is_users
    return {
        "name": kernel.name,
        "launches": len(facts.launches),
        "flops": kernel.flops if is_known else None,
        "bytes_moved": kernel.bytes_moved if is_known else None,
        **facts.time._asdict(),
        "floor_microseconds": facts.floor if is_known else None,
        "source": list(map(_place, facts.lines or facts.launches[:1])),
        "also_used_at": list(map(_place, facts.other_places)),
        "products": list(facts.products),
        "schedule": facts.schedule,
        "masks": [mask._asdict() for mask in facts.masks],
        "not_fused_with": [{"kernel": k, "reason": why} for k, why in dict.fromkeys(facts.apart)],
    }
