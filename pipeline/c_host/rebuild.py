"""The build of a program that C runs, with what timing on a GPU chose for the first one."""

from collections.abc import Iterator
from typing import Any

from pipeline.dialects.kern import Facts
from pipeline.runtime.exported import Exported
from pipeline.runtime.kernel import Kernel


def for_c(program: Exported) -> Exported:
    """A program from a file cannot be built again, so it must do as it is."""
    if not program.standalone:
        return program
    again = program.standalone()
    if timed := [kernel for kernel in _kernels(program) if kernel.tuned]:
        list(again.small.compile_all())
        for kernel in _kernels(again):
            for old in timed:
                _inherit(kernel, old)
    return again


def _kernels(program: Exported) -> Iterator[Kernel]:
    for each in (program, *program.small.cases.values()):
        if isinstance(each, Exported):
            yield from each.graph.kernels.values()


def _inherit(new: Kernel, old: Kernel) -> None:
    if _outline(new) == _outline(old):
        for (facts, values), winner in old.tuned.items():
            if _code(new, facts) == _code(old, facts):
                new.tuned[facts, values] = winner


def _outline(kernel: Kernel) -> tuple[Any, ...]:
    return kernel.types, kernel.flops, kernel.bytes_moved, kernel.keyed, kernel.configs


def _code(kernel: Kernel, facts: tuple[Facts, ...]) -> tuple[Any, ...]:
    """Without the name, which counts the kernels before it."""
    variant = kernel.lower(facts)
    return variant.ttir.replace(kernel.name, ""), str(variant.grid), variant.sources
