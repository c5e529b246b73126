"""A seeded share of PyTorch's operator suite. `tools/op_coverage.py` runs all of it."""

import runpy
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

coverage = SimpleNamespace(
    **runpy.run_path(str(Path(__file__).parents[2] / "tools/op_coverage.py"))
)


def test_share_equals_eager(device):
    results = coverage.run(lambda names: coverage.share(names, 100), device)
    assert coverage.failures(results) == []
    statuses = Counter(status for cases in results.values() for status, _ in cases.values())
    assert statuses["compiled"] > (statuses.total() - statuses["none"]) / 2


def test_table_lists_an_entry_under_its_worst_case():
    def cases(*statuses):
        return {case: (status, "") for case, status in zip(coverage.CASES, statuses)}

    results = {
        "add": cases("compiled", "compiled", "compiled", "compiled"),
        "lgamma": cases("compiled", "compiled", "none", "fallback"),
        "nextafter": cases("compiled", "fallback", "none", "none"),
        "sin": cases("compiled", "compiled", "compiled", "wrong"),
    }
    page = coverage.document(results, "cpu")
    assert "library calls only\n\n`add`, `lgamma`\\*\n" in page
    assert "left to PyTorch\n\n`nextafter`\n" in page
    assert "## Wrong result\n\n`sin`\n" in page
    assert coverage.failures(results) == ["sin gradient: wrong: "]
