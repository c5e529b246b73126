"""Writes docs/dialects.md and docs/passes.md, and the listings of docs/walkthrough.md."""

import argparse
import ast
import importlib
import inspect
import io
import re
import sys
from collections.abc import Iterator
from contextlib import chdir, redirect_stderr
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

import triton

from pipeline import ir
from pipeline.opt.driver import run as pipeline_opt
from pipeline.pass_manager import remarks
from pipeline.pass_manager.text import options_of
from pipeline.passes.order import graph_passes, kernel_passes
from pipeline.passes.registry import PASSES
from pipeline.readable import spelt

DOCS = Path(__file__).resolve().parents[1] / "docs"
_NOTICE = "`python tools/reference.py` writes this page from the definitions in `pipeline/`."
_FIELD_KINDS = ("Operand", "Result", "Region")

# A listing shows a part of its source, which is a stage of `program.ir` or flags of `pipeline-opt`.
_LISTING = re.compile(r"(<!-- listing: (\w+) of (.+?) -->\n```\w+\n).*?(```)", re.S)
_PARTS = {
    "module": r"(?s)^func\.func.*",
    "host": r"(?s)^func\.func.*?^}\n",
    "kernel": r"(?s)^kern\.func.*",
    "body": r"(?s)^(?:kern|tt)\.func.*?^{\n(.*)^}",
    "report": r"(?s).+",
    "layouts": r"^ *(#blocked = .*\n|.*\btt\.load .*\n)",
    "accesses": r"^\s*(.*(?:\.global\.\w.*\[|sqrt\.).*\n)",
}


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
            words = [f"`{word}`" for word in getattr(module, name)]
            if name == "POINTWISE":
                words = [
                    *(word for word in words if word[1:-1] not in module.MATH | module.FAST),
                    "and all of MATH and FAST",
                ]
            yield f"**{name}**: {', '.join(words)}. {comment}".strip()


def passes() -> Iterator[str]:
    yield (
        f"# Passes\n\n{_NOTICE}\nEach pass is a flag of [`pipeline-opt`](opt.md). The sketches "
        "here are simplified, and the\n[walkthrough](walkthrough.md) has real output. The "
        "[glossary](glossary.md) defines the words."
    )
    for title, order in (("a graph", graph_passes), ("each kernel", kernel_passes)):
        yield f"These run on {title}: {', '.join(f'`{step.name}`' for step in order('sm_90'))}."
    for name, cls in PASSES.items():
        yield f"## {name}\n\n{inspect.getdoc(sys.modules[cls.__module__])}"
        if options := options_of(cls):
            yield f"Options: {', '.join(f'`{key}={spelt(v)}`' for key, v in options.items())}."
    yield f"## Remarks\n\n{inspect.getdoc(remarks)}"


def walkthrough() -> str:
    """The page with its listings renewed. Triton's are renewed only by its pinned release."""
    page = (DOCS / "walkthrough.md").read_text("utf-8")
    pins = (DOCS.parent / "constraints.txt").read_text("utf-8").split()
    names: dict[str, Any] = {"print": lambda text: None}  # the example's, which prints nothing here

    def renewed(listing: re.Match[str]) -> str:
        start, part, source, end = listing.groups()
        if "--emit" in source and f"triton=={triton.__version__}" not in pins:
            return listing[0]
        found = re.findall(_PARTS[part], _output(names["program"], source), re.M)
        if not found:
            raise ValueError(f"the output of {source} has no {part}")
        return start + re.sub(r" *\t", " ", "".join(found)) + end

    with TemporaryDirectory() as folder, chdir(folder):
        example = page.partition("```python\n")[2].partition("```")[0]
        exec(example, names)
        return _LISTING.sub(renewed, page)


def _output(program: Any, source: str) -> str:
    if not source.startswith("--"):
        return program.ir(after=source, readable=True)
    with redirect_stderr(io.StringIO()) as report:
        status = pipeline_opt(["graph.mlir", *source.split(), "-o", "output"])
    if status:
        raise RuntimeError(report.getvalue())
    return Path("output").read_text("utf-8") if "--emit" in source else report.getvalue()


def pages() -> dict[Path, str]:
    with ir.session():
        texts = {part.__name__: "\n\n".join(part()) + "\n" for part in (dialects, passes)}
    texts["walkthrough"] = walkthrough()
    return {DOCS / f"{name}.md": text for name, text in texts.items()}


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    for path, text in pages().items():
        path.write_text(text, "utf-8")
