"""Writes docs/dialects.md and docs/passes.md from the definitions of the dialects and passes."""

import argparse
import ast
import importlib
import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from pipeline import ir
from pipeline.pass_manager import remarks
from pipeline.pass_manager.text import options_of
from pipeline.passes.order import graph_passes, kernel_passes
from pipeline.passes.registry import PASSES
from pipeline.readable import spelt

DOCS = Path(__file__).resolve().parents[1] / "docs"
_NOTICE = "`python tools/reference.py` writes this page from the definitions in `pipeline/`."
_FIELD_KINDS = ("Operand", "Result", "Region")


def dialects() -> Iterator[str]:
    legend = "Ops print in MLIR's generic form. `...` marks any number of values."
    yield f"# Dialects\n\n{_NOTICE}\n{legend}"
    for name in ("graph", "host", "kern", "tt"):
        module = importlib.import_module(f"pipeline.dialects.{name}")
        yield f"## {name}\n\n{inspect.getdoc(module)}"
        yield from _vocabulary(module)
        rows = [_row(name, node) for node in _tree(module).body if isinstance(node, ast.ClassDef)]
        header = "| Op or type | Operands | Attributes | Results | Meaning |\n|---|---|---|---|---|"
        yield "\n".join([header, *filter(None, rows)])


def _tree(module: ModuleType) -> ast.Module:
    return ast.parse(inspect.getsource(module))


def _row(dialect: str, node: ast.ClassDef) -> str | None:
    base = ast.unparse(node.bases[0]) if node.bases else ""
    if base not in ("Dialect.Operation", "Dialect.Type"):
        return None
    name = next(ast.literal_eval(word.value) for word in node.keywords if word.arg == "name")
    columns: dict[str, list[str]] = {"Operand": [], "Attribute": [], "Result": [], "Region": []}
    for field in (item for item in node.body if isinstance(item, ast.AnnAssign)):
        declared = ast.unparse(field.annotation)
        kind = next((kind for kind in _FIELD_KINDS if kind in declared), "Attribute")
        many = declared in ("Operands", "Results") or declared.startswith("Sequence")
        columns[kind].append(f"`{ast.unparse(field.target)}`" + "..." * many)
    columns["Attribute"] += [f"the region {region}" for region in columns.pop("Region")]
    title = f"`{'!' * (base == 'Dialect.Type')}{dialect}.{name}`"
    meaning = " ".join((ast.get_docstring(node) or "").split()).replace("|", "\\|")
    return f"| {' | '.join([title, *map(', '.join, columns.values()), meaning])} |"


def _vocabulary(module: ModuleType) -> Iterator[str]:
    """The names that attributes may take, each table under the comment that stands above it."""
    lines, tables = inspect.getsource(module).splitlines(), getattr(module, "VOCABULARY", ())
    for node in _tree(module).body:
        if isinstance(node, ast.Assign) and (name := ast.unparse(node.targets[0])) in tables:
            above = re.search(r"(?:^#.*\n)*\Z", "\n".join(lines[: node.lineno - 1]) + "\n", re.M)
            comment = " ".join(above[0].replace("#", " ").split()) if above else ""
            words = ", ".join(f"`{word}`" for word in getattr(module, name))
            yield f"**{name}**: {words}. {comment}".strip()


def passes() -> Iterator[str]:
    yield f"# Passes\n\n{_NOTICE}\nEach is a flag of [`pipeline-opt`](opt.md)."
    for title, order in (("On a graph", graph_passes), ("On each kernel", kernel_passes)):
        yield f"{title}: {', '.join(f'`{step.name}`' for step in order('sm_90'))}."
    for name, cls in PASSES.items():
        yield f"## {name}\n\n{inspect.getdoc(sys.modules[cls.__module__])}"
        if options := options_of(cls):
            yield f"Options: {', '.join(f'`{key}={spelt(v)}`' for key, v in options.items())}."
    yield f"## Remarks\n\n{inspect.getdoc(remarks)}"


def pages() -> dict[Path, str]:
    with ir.session():
        return {
            DOCS / f"{part.__name__}.md": "\n\n".join(part()) + "\n" for part in (dialects, passes)
        }


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    for path, text in pages().items():
        path.write_text(text, "utf-8")
