"""What a pass is."""

from dataclasses import dataclass
from typing import ClassVar

from pipeline import ir


@dataclass(frozen=True)
class Pass:
    """A rewrite of a module in place. Its fields are its options, and its module documents it."""

    name: ClassVar[str]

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
