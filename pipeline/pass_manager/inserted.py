"""Passes that users insert among the compiler's own."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from pipeline import ir
from pipeline.errors import InvalidIRError, PipelineError
from pipeline.pass_manager.base import Pass


class UserPassError(PipelineError):
    """A user's pass raised an exception or left invalid IR, which is no bug in the compiler."""


@dataclass(frozen=True, eq=False)
class UserPass(Pass):
    function: Callable[[ir.Module], object]
    label: str
    after: str  # the first stage of this name

    __eq__, __hash__ = object.__eq__, object.__hash__  # a function may be inserted twice

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.label

    def run(self, module: ir.Module) -> None:
        try:
            self.function(module)
        except Exception as failure:
            message = f"your pass '{self.name}' failed with {type(failure).__name__}: {failure}"
            raise UserPassError(message) from failure
        try:
            ir.verify(module)
        except InvalidIRError as failure:
            raise UserPassError(f"your pass '{self.name}' left invalid IR: {failure}") from None


INSERTED: list[UserPass] = []


def with_inserted(passes: list[Pass], earlier: Iterable[str]) -> list[Pass]:
    """`passes`, each followed by the user's. Those after an `earlier` stage have run."""
    result, seen = [], set(earlier)
    for step in passes:
        result.append(step)
        if step.name not in seen:
            result += inserted_after(step.name)
        seen.add(step.name)
    return result


def inserted_after(stage: str) -> list[Pass]:
    return [step for step in INSERTED if step.after == stage]
