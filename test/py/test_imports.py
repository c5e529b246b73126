"""The rules on imports that the layers in pyproject.toml cannot state: those on parts of torch."""

import ast
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "pipeline"


def names_in(source):
    """The dotted names that a module imports, or reaches through attributes."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


@pytest.mark.parametrize(
    ("pattern", "homes"),
    [
        (r"torch\.fx\b", {"frontend", "torch_private"}),
        (r"torch(?!\.ops\b)(\.\w+)*\._(?!_)", {"torch_private"}),
    ],
    ids=["FX", "private names"],
)
def test_a_part_of_torch_stays_at_home(pattern, homes):
    users = {
        path.relative_to(PACKAGE).parts[0]
        for path in PACKAGE.rglob("*.py")
        if any(re.match(pattern, name) for name in names_in(path.read_text("utf-8")))
    }
    assert users == homes
