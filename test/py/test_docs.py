"""The manual's examples run, its links lead somewhere, and its generated pages are current."""

import logging
import re
import runpy
import shlex
from pathlib import Path

import pytest

from pipeline.opt.driver import run as opt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:<!-- from (\S+) -->\n)?```(\w+)\n(.*?)```", re.S)


def blocks(page, language):
    """Each block's text, and the file that it quotes, if it does."""
    found = BLOCK.findall(page.read_text("utf-8"))
    return [(text, source) for source, kind, text in found if kind == language]


def by_name(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


# test_recipes.py runs that page, section by section.
@by_name([page for page in PAGES if blocks(page, "python") and page.name != "recipes.md"])
def test_examples(page, tmp_path, monkeypatch, caplog):
    """A page's Python runs as one file, and then its `pipeline-opt` commands."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging, "basicConfig", lambda: None)
    caplog.set_level(logging.NOTSET, "pipeline")  # restored afterwards
    for text, source in blocks(page, "python"):
        assert not source or text in (ROOT / source).read_text("utf-8"), f"{source} has changed"
    Path("page.py").write_text("\n".join(t for t, source in blocks(page, "python") if not source))
    runpy.run_path("page.py")
    for line in (line for text, _ in blocks(page, "sh") for line in text.splitlines()):
        if line.startswith("pipeline-opt "):
            assert opt(shlex.split(line, comments=True)[1:]) == 0, line


def test_the_example_of_a_lit_test(tmp_path):
    ((text, _),) = blocks(ROOT / "docs" / "opt.md", "mlir")
    (tmp_path / "test.mlir").write_text(text)
    assert opt([str(tmp_path / "test.mlir"), "--split-input-file", "--verify-diagnostics"]) == 0


@by_name(PAGES)
def test_links(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text("utf-8"))
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


@by_name(PAGES)
def test_the_files_that_a_page_names_exist(page):
    """A path may start at any folder, as `passes/order.py` does."""
    sources = ("pipeline", "test", "tools", "benchmarks", "examples")
    paths = (path for folder in sources for path in (ROOT / folder).rglob("*"))
    files = "".join(f"{path}\n{path.parent}\n" for path in paths)
    named = re.findall(r"`((?:\w+/)+(?:[\w-]+\.(?:py|mlir))?)`", page.read_text("utf-8"))
    assert not [name for name in named if f"/{name.rstrip('/')}\n" not in files]


@pytest.fixture(scope="module")
def reference():
    return runpy.run_path(str(ROOT / "tools" / "reference.py"))


def test_the_generated_pages_are_current(reference):
    for path, text in reference["pages"]().items():
        assert path.read_text("utf-8") == text, f"run tools/reference.py, and reread {path.name}"


def test_another_release_of_triton_leaves_its_listings_alone(reference, monkeypatch):
    monkeypatch.setattr("triton.__version__", "99.0.0")
    monkeypatch.setattr("pipeline.opt.emit.compiled", lambda *args: b"some other code")
    assert reference["walkthrough"]() == (ROOT / "docs" / "walkthrough.md").read_text("utf-8")
