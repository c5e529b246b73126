"""A compiler for PyTorch programs: MLIR from the graph down to Triton IR."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from pipeline import collector
from pipeline.errors import InternalError, PipelineError, UnsupportedError

if TYPE_CHECKING:
    from pipeline.extensions import register_pass, register_rule
    from pipeline.frontend.backend import compile
    from pipeline.frontend.export import export
    from pipeline.program import Program, load
    from pipeline.report import explain

__all__ = [
    "InternalError",
    "PipelineError",
    "Program",
    "UnsupportedError",
    "compile",
    "explain",
    "export",
    "load",
    "register_pass",
    "register_rule",
]

# Imported on first use: the IR tools and the compile workers start faster without torch.
_HOMES = {
    "compile": "pipeline.frontend.backend",
    "explain": "pipeline.report",
    "export": "pipeline.frontend.export",
    "load": "pipeline.program",
    "register_pass": "pipeline.extensions",
    "register_rule": "pipeline.extensions",
    "Program": "pipeline.program",
}

if "torch" in sys.modules:  # `load_cache_artifacts` may come before any other use of this package
    importlib.import_module("pipeline.runtime.artifacts")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
    with collector.paused():
        return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
