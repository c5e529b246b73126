"""A report as one HTML page, which loads nothing else.

Users' text reaches the page only through `escape`, and never its script, which is fixed. Whatever
comes from one line of source has that line's number in `data-at`.
"""

import base64
import hashlib
import linecache
import textwrap
from collections.abc import Iterable
from html import escape
from importlib import resources
from itertools import groupby

from pipeline.report import drawing, text
from pipeline.report.facts import Facts, GraphFacts, KernelFacts, Node
from pipeline.report.places import Line, Place, ptx_lines, short_path, ttir_lines
from pipeline.runtime.kernel import assemble

# Each pane's heading, and whether it is open at first.
_PANES = {
    "source": ("Source", True),
    "graph": ("Graph", True),
    "host": ("Host", False),
    "untiled": ("Untiled", False),
    "tiled": ("Tiled", False),
    "optimised": ("Optimised", False),
    "ttir": ("TTIR", True),
    "ptx": ("PTX", True),
}
_CONTEXT_LINES = 4


def render(facts: Facts) -> str:
    kernels = [each.kernel for graph in facts.graphs for each in graph.kernels]
    for target in facts.targets:
        assemble((k.variant(k.example_facts) for k in kernels if k.target == target), target)
    return _Page(facts).render()


class _Page:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.numbers: dict[Place, int] = {}
        self.listings: dict[str, list[str]] = {name: [] for name in _PANES}
        self.cards: list[str] = []

    def render(self) -> str:
        facts = self.facts
        drawings = [self._graph(number, graph) for number, graph in enumerate(facts.graphs)]
        overview = "".join(self._table(*section) for section in text.overview(facts))
        self.listings["source"] = self._sources()
        choices = "".join(
            f'<option value="{number}">{escape(graph.title)}</option>'
            for number, graph in enumerate(facts.graphs)
        )
        switches = "".join(
            f'<label><input type="checkbox" value="{name}"{" checked" * is_open}>{heading}</label>'
            for name, (heading, is_open) in _PANES.items()
        )
        panes = "".join(
            f'<section class="pane" id="{name}"><h2>{heading}</h2>'
            f'<div class="scroll">{"".join(self.listings[name])}</div></section>'
            for name, (heading, _) in _PANES.items()
        )
        folder = resources.files(__package__)
        style, script = ((folder / name).read_text("utf-8") for name in ("page.css", "page.js"))
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
        return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(facts.name)} - pipeline</title><style>{style}</style></head><body>
<header><h1>{escape(facts.name)}</h1><p>{escape(text.summary(facts))}</p></header>
<nav><select aria-label="Graph">{choices}</select>
<p class="key"><b class="kernel">kernel</b><b class="library">library call</b>\
<b class="fallback">fallback</b></p>
<div class="scroll">{"".join(drawings)}</div></nav>
<aside><div id="overview">{overview}</div>{"".join(self.cards)}</aside>
<form>{switches}<label><input type="checkbox" id="wrap">Wrap lines</label>
<span id="status">Choose a line to see its matches.</span></form>
<main>{panes}</main><script>{script}</script></body></html>
"""

    def _at(self, place: Place | None) -> str:
        return f' data-at="{self.numbers.setdefault(place, len(self.numbers))}"' if place else ""

    def _graph(self, number: int, graph: GraphFacts) -> str:
        """Adds a graph's listings and cards, and returns its drawing."""
        owner = f' data-graph="{number}" hidden'  # or the browser would first lay out every one
        for level, lines in graph.levels.items():
            self._list(level, owner, lines)
        keys = {each.kernel.name: f"{number}.{at}" for at, each in enumerate(graph.kernels)}
        for kernel in graph.kernels:
            self._kernel(f' data-kernel="{keys[kernel.kernel.name]}" hidden', kernel)
        tables = "".join(self._table(*section) for section in text.call_rows(graph))
        heading = f"<h2>{escape(graph.title)} <small>{text.graph_summary(graph)}</small></h2>"
        self.cards.append(f'<div class="calls"{owner}>{heading}{tables}</div>')
        first_lines = {k.kernel.name: next(iter(k.lines), None) for k in graph.kernels}
        own_places = {k.kernel.name: k.other_places for k in graph.kernels}

        def links(node: Node) -> str:
            if node.kind != "kernel":
                return self._at(node.place)
            is_elsewhere = node.place in own_places[node.name]
            place = node.place if is_elsewhere else first_lines[node.name] or node.place
            return f' data-opens="{keys[node.name]}"{self._at(place)}'

        return f"<div{owner}>{drawing.draw(graph, links)}</div>"

    def _kernel(self, owner: str, facts: KernelFacts) -> None:
        kernel = facts.kernel
        for level, lines in facts.levels.items():
            self._list(level, owner, lines)
        ttir = ttir_lines(kernel.ttir, facts.is_users)
        self._list("ttir", owner, ttir)
        self._list("ptx", owner, ptx_lines(kernel.ptx, sorted({at for _, at in ttir if at})))
        heading = f"<h2>{escape(kernel.name)} <small>{text.figures(facts)}</small></h2>"
        self.cards.append(f"<div{owner}>{heading}{self._table('', text.kernel_rows(facts))}</div>")

    def _list(self, pane: str, owner: str, lines: Iterable[Line]) -> None:
        rows = "".join(f"<p{self._at(place)}>{escape(code)}</p>" for code, place in lines)
        self.listings[pane].append(f'<div class="code"{owner}>{rows}</div>')

    def _table(self, heading: str, rows: Iterable[text.Row]) -> str:
        parts, last = [f"<h3>{heading}</h3>" if heading else "", "<table>"], ""
        for label, words, place in rows:
            cell = escape(words)
            if place:
                cell = f"<span>{escape(str(place))}</span> <code>{cell}</code>"
            shown, last = escape(label) if label != last else "", label
            parts.append(f"<tr{self._at(place)}><th>{shown}</th><td>{cell}</td></tr>")
        return "".join([*parts, "</table>"])

    def _sources(self) -> list[str]:
        """Of each file, the lines that the page refers to and a few around them."""
        files: dict[str, set[int]] = {}
        for file, line in self.numbers:
            around = range(max(1, line - _CONTEXT_LINES), line + _CONTEXT_LINES + 1)
            files.setdefault(file, set()).update(around)
        return [self._source(file, sorted(numbers)) for file, numbers in files.items()]

    def _source_line(self, place: Place, code: str) -> str:
        link = self._at(place) if place in self.numbers else ""
        return f"<p{link}><i>{place.line}</i>{escape(code)}</p>"

    def _source(self, file: str, numbers: list[int]) -> str:
        excerpts = []
        for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
            places = [Place(file, number) for _, number in run]
            places = [at for at in places if at in self.numbers or linecache.getline(*at)]
            code = textwrap.dedent("\n".join(linecache.getline(*at).rstrip() for at in places))
            excerpts.append("".join(map(self._source_line, places, code.split("\n"))))
        heading = f'<h3 title="{escape(file)}">{escape(short_path(file))}</h3>'
        return f'<div class="code">{heading}{"<hr>".join(excerpts)}</div>'
