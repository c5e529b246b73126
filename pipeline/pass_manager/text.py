"""Passes as text, in the forms that `pipeline-opt` reads."""

from collections.abc import Sequence
from dataclasses import fields

from pipeline.pass_manager.base import Pass, Upstream
from pipeline.readable import spelt


def options_of(step: Pass | type[Pass]) -> dict[str, object]:
    return {f.name.replace("_", "-"): getattr(step, f.name) for f in fields(step)}


def text_of(step: Pass) -> str:
    if isinstance(step, Upstream):
        return step.text
    given = (
        f"{key}={spelt(value)}"
        for key, value in options_of(step).items()
        if value not in (False, "") or type(value) is int
    )
    return f"{step.name}{{{options}}}" if (options := " ".join(given)) else step.name


def pipeline_text(passes: Sequence[Pass]) -> str:
    return f"builtin.module({','.join(map(text_of, passes))})"


def reproducer(module_text: str, passes: Sequence[Pass]) -> str:
    """A file for `--run-reproducer`, in the form that MLIR writes."""
    quoted = pipeline_text(passes).replace('"', "\\22")
    resource = f'mlir_reproducer: {{ pipeline: "{quoted}" }}'
    return f"{module_text}\n{{-#\n  external_resources: {{ {resource} }}\n#-}}\n"
