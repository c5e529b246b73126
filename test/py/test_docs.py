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


@by_name([page for page in PAGES if blocks(page, "python")])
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


def test_the_listings_show_ops_of_the_real_levels(capsys):
    page = ROOT / "docs" / "architecture.md"
    exec(blocks(page, "python")[0][0], {})
    printed, listings = capsys.readouterr().out, [text for text, _ in blocks(page, "mlir")]
    names = set(re.findall(r"\b(?:graph|host|kern|arith|tt)\.\w+", "".join(listings)))
    assert len(listings) == 4 and not [name for name in names if name not in printed]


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


def test_the_references_are_current():
    for path, text in runpy.run_path(str(ROOT / "tools" / "reference.py"))["pages"]().items():
        assert path.read_text("utf-8") == text, "run tools/reference.py"
