"""What a pass is."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import ClassVar

from pipeline import ir


@dataclass(frozen=True)
class Pass:
    """A rewrite of a module in place. Its fields are its options, and its module documents it."""

    name: ClassVar[str]

    def __post_init__(self) -> None:
        for option in fields(self):
            value, words = getattr(self, option.name), option.metadata.get("words")
            if words and value and value not in words:
                raise ValueError(f"option '{option.name}' takes {', '.join(words)}; not '{value}'")

    def run(self, module: ir.Module) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class KernelPass(Pass):
    """A pass that treats each `kern.func` by itself."""

    def run(self, module: ir.Module) -> None:
        for kernel in ir.top_level(module, "kern.func"):
            self.run_on_kernel(kernel)

    def run_on_kernel(self, kernel: ir.Op) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Upstream(Pass):
    """One of MLIR's own passes, in its textual form, such as "cse"."""

    text: str

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.text.partition("{")[0]

    def run(self, module: ir.Module) -> None:
        ir.run_upstream(module, self.text)


def one_of(*words: str) -> str:
    """Declares an option that is one of `words`, or else empty."""
    return field(default="", metadata={"words": words})


def show(function: ir.Op, lines: Iterable[str]) -> None:
    """Writes what a pass was asked to print about a function to standard error."""
    print(f"@{ir.get(function, 'sym_name')}", *lines, sep="\n  ", file=sys.stderr)
