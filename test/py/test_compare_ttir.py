"""The tool that compares the kernels of two checkouts."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def compare(*arguments):
    part = ["--only", "workloads/scalar_index/static", "workloads/bias_gelu_training/static"]
    command = [sys.executable, ROOT / "tools" / "compare_ttir.py", *arguments, *part]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@pytest.mark.slow
def test_a_changed_kernel_is_shown_and_a_moved_one_is_not(tmp_path):
    recorded = compare(ROOT, "--record", tmp_path / "record")
    assert recorded.returncode == 0 and "error" not in recorded.stdout, recorded.stderr

    package = shutil.copytree(ROOT / "pipeline", tmp_path / "other" / "pipeline")
    for path in package.rglob("*.py"):
        path.write_text("\n" + path.read_text("utf-8").replace("ex2.", "other."), "utf-8")
    done = compare(tmp_path / "record", package.parent)
    assert done.returncode == 1, done.stderr
    assert "bias_gelu_training/static differs" in done.stdout and "other.approx" in done.stdout
    assert "1 of 2 programs differ" in done.stdout
