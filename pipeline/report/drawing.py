"""The fusion graph as SVG: a box for each launch and call, top to bottom in the order they run.

A result that only the next box takes is a straight arrow. Any other runs down a lane on the left.
"""

from collections.abc import Callable
from html import escape

from pipeline.report import text
from pipeline.report.facts import GraphFacts, Node
from pipeline.report.places import Place

_WIDTH, _BOX_HEIGHT, _PITCH, _MARGIN = 320, 38, 54, 8
_LANE, _ALL_LANES = 9, 72
_CHARACTER = 7  # the width of one, at most


def draw(graph: GraphFacts, links: Callable[[Node], str]) -> str:
    """`links` gives the attributes that tie a box to the rest of the page."""
    lanes = _lanes(graph.nodes)
    count = max(lanes.values(), default=-1) + 1
    gap = min(_LANE, _ALL_LANES / max(count, 1))
    left = _MARGIN + round(count * gap) + (10 if count else 0)
    width, parts = _WIDTH - _MARGIN - left, []
    for row, node in enumerate(graph.nodes):
        top = _top(row)
        for source in node.sources:
            bottom = _top(source) + _BOX_HEIGHT
            if source == row - 1:
                path = f"M{left + width // 2} {bottom}V{top}m-3.5 -6l3.5 6l3.5 -6"
            else:
                x, end = left - 14 - lanes[source] * gap, top + 12
                path = f"M{left} {bottom - 10}H{x + 4:.1f}q-4 0 -4 4V{end - 4}q0 4 4 4H{left}"
                path += "m-6 -3.5l6 3.5l-6 3.5"
            parts.append(f'<path d="{path}" data-ends="{source} {row}"/>')
    kernels = {facts.kernel.name: facts for facts in graph.kernels}
    for row, node in enumerate(graph.nodes):
        detail = _where(node.place) or node.kind
        if node.kind == "kernel" and not (facts := kernels[node.name]).is_users:
            ops = dict.fromkeys(op for labels in facts.lines.values() for op in labels)
            detail = f"{text.amount(facts.kernel.bytes_moved, 'B')}  {' '.join(ops)}"
        name, shown = (_fitted(words, width - 12) for words in (node.name, detail))
        parts.append(
            f'<g class="node {node.kind}" transform="translate({left} {_top(row)})" tabindex="0"'
            f' data-row="{row}"{links(node)}><title>{escape(node.name)}\n{escape(detail)}</title>'
            f'<rect width="{width}" height="{_BOX_HEIGHT}" rx="5"/><text x="8" y="16">{name}</text>'
            f'<text class="detail" x="8" y="31">{shown}</text></g>'
        )
    size = f'width="{_WIDTH}" height="{_top(len(graph.nodes))}"'
    return f'<svg {size} role="group" aria-label="Fusion graph">{"".join(parts)}</svg>'


def _top(row: int) -> int:
    return _MARGIN + row * _PITCH


def _where(place: Place | None) -> str:
    return str(place).rpartition("/")[2] if place else ""


def _fitted(words: str, width: int) -> str:
    most = width // _CHARACTER
    return escape(words if len(words) <= most else words[: most - 1] + "…")


def _lanes(nodes: list[Node]) -> dict[int, int]:
    """For each node whose result skips a row, the innermost lane that is free all the way."""
    ends = {s: row for row, node in enumerate(nodes) for s in node.sources if s < row - 1}
    lanes: dict[int, int] = {}
    busy_until: dict[int, int] = {}
    for source, end in sorted(ends.items()):
        lanes[source] = next(n for n in range(len(ends)) if busy_until.get(n, 0) <= source)
        busy_until[lanes[source]] = end
    return lanes
