"""A wheel holds the whole package and nothing else, and works outside the checkout."""

import subprocess
import sys
from pathlib import Path

TOOL = Path(__file__).parents[2] / "tools" / "check_install.py"


def test_a_wheel_works_outside_the_checkout():
    done = subprocess.run([sys.executable, TOOL, "--offline"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("The wheel works")
