"""A wheel holds the whole package and nothing else, and works outside the checkout."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TOOL = ROOT / "tools" / "check_install.py"


@pytest.mark.parametrize("kind", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_install_works_outside_the_checkout(kind):
    if kind == "git" and not (ROOT / ".git").exists():
        pytest.skip("this copy is no git repository")
    command = [sys.executable, TOOL, "--offline", "--only", kind]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(f"The {kind}")


@pytest.mark.parametrize("own", ["pipeline.py", "pipeline/__init__.py"])
def test_a_users_own_pipeline_is_named_in_the_error_and_is_not_run(tmp_path, own):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    entry = project["entry-points"]["torch_dynamo_backends"]["pipeline"]
    (tmp_path / own).parent.mkdir(exist_ok=True)
    (tmp_path / own).write_text("print('ran')")
    (script := tmp_path / "train.py").write_text(f"import pkgutil; pkgutil.resolve_name({entry!r})")
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert f"{tmp_path / own} hides the package" in done.stderr and not done.stdout
