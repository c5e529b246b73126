"""The further programs that an exported one holds, for calls in which a dynamic size is 0 or 1."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from pipeline.runtime.program import Program

MOST_TRACES = 26  # which is every combination of three dynamic sizes
UNTRACED = (
    f"they are outside the declared range, or not among the {MOST_TRACES} combinations of 0 and 1 "
    "that export traces: give the dimensions that are never so small a min"
)


class Dimension(NamedTuple):
    input: int
    dim: int
    least: int  # of its declared sizes
    usual: int  # the size from which on the main program is right


# The size of each dimension, where `usual` stands for any larger one too.
Key: TypeAlias = tuple[int, ...]


@dataclass
class SmallSizes:
    dimensions: Sequence[Dimension] = ()
    # A program, the means to compile it when it is first needed, or why there is none.
    cases: "dict[Key, Program | partial[Program | str] | str]" = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._usual = tuple(dimension.usual for dimension in self.dimensions)

    def find(self, inputs: Sequence[Any], names: Sequence[str]) -> "Program | None":
        """The program for a call. None leaves it to the main one, which also names bad inputs."""
        try:
            key = tuple(
                [min(inputs[at].shape[dim], usual) for at, dim, _, usual in self.dimensions]
            )
        except (AttributeError, IndexError, TypeError, RuntimeError):
            return None
        if key == self._usual:
            return None
        found = self._compiled(key) if key in self.cases else UNTRACED
        if not isinstance(found, str):
            return found
        for size, (at, dim, least, _) in zip(key, self.dimensions):
            if size < least:
                place = f"dimension {dim} of {names[at]}"
                raise ValueError(f"the program requires a size >= {least}, but {place} is {size}")
        raise ValueError(self.refusal(key, names, found))

    def refusal(self, key: Key, names: Sequence[str], reason: str) -> str:
        sizes = " and ".join(
            f"dimension {dim} of {names[at]} is {size}"
            for size, (at, dim, _, usual) in zip(key, self.dimensions)
            if size < usual
        )
        return f"the program refuses sizes where {sizes}: {reason}"

    def compile_all(self) -> "Iterator[tuple[Key, Program | str]]":
        return ((key, self._compiled(key)) for key in self.cases)

    def _compiled(self, key: Key) -> "Program | str":
        case: Any = self.cases[key]
        if isinstance(case, partial):
            case = self.cases[key] = case()
        return case
