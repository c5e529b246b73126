"""What an exported program consists of, as a record that can be called, saved or written as C."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch

from pipeline import forks
from pipeline.runtime.folding import Folder
from pipeline.runtime.graph import CompiledGraph, Entry

MOST_TRACES = 26  # which is every combination of three dynamic sizes
UNTRACED = (
    f"they are outside the declared range, or not among the {MOST_TRACES} combinations of 0 and 1 "
    "that export traces: give the dimensions that are never so small a min"
)


@dataclass(frozen=True)
class Interface:
    """How a call maps to the graph, whose arguments are the state and then the user's inputs."""

    inputs: Any  # the structure of `(args, kwargs)`
    outputs: Any
    keywords: tuple[str, ...]
    names: tuple[str, ...]  # of the input's leaves
    fixed: dict[int, Any]  # the leaves that tracing took as constants, which the graph lacks
    renewed: tuple[int, ...] = ()  # the outputs that must become objects of their own
    size_names: dict[str, str] = field(default_factory=dict)  # for a symbol, that of its `Dim`


@dataclass(frozen=True, eq=False)
class Exported:
    graph: CompiledGraph
    traced_state: list[Any]  # the parameters, buffers and constants
    interface: Interface
    small: "SmallSizes"
    target: str
    replays: bool  # as CUDA graphs
    entry_on: Callable[[torch.device], Entry]
    text_after: Callable[[str, bool], str] | None = None  # for `Program.ir`; a file keeps none
    # Compiles the same trace, on the present state, so that it needs no PyTorch. A file cannot.
    standalone: Callable[[], "Exported"] | None = None

    @property
    def state(self) -> list[Any]:
        """The graph's arguments before the inputs. A frozen one's are folded from the weights."""
        if not self.graph.folding:
            return self.traced_state
        inputs = len(self.input_names)
        arguments = self._folder([*self.traced_state, *[None] * inputs])
        return arguments[: len(arguments) - inputs]

    @forks.cached_property
    def _folder(self) -> Folder:
        assert self.graph.folding
        return Folder(self.graph.folding)

    @property
    def input_names(self) -> list[str]:
        """Of the graph's arguments that follow the state."""
        return list(self.graph.contract.names.values())


class Dimension(NamedTuple):
    input: int
    dim: int
    least: int  # of its declared sizes
    usual: int  # the size from which on the main program is right


# The size of each dimension, where `usual` stands for any larger one too.
Key: TypeAlias = tuple[int, ...]


@dataclass
class SmallSizes:
    """The further programs, for calls in which a dynamic size is 0 or 1."""

    dimensions: Sequence[Dimension] = ()
    # A program, the means to compile it when it is first needed, or why there is none.
    cases: dict[Key, Exported | partial[Exported | str] | str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._usual = tuple(dimension.usual for dimension in self.dimensions)

    def find(self, inputs: Sequence[Any], names: Sequence[str]) -> Exported | None:
        """The program for a call. None leaves it to the main one, which also names bad inputs."""
        try:
            sizes = [min(inputs[at].shape[dim], usual) for at, dim, _, usual in self.dimensions]
        except (AttributeError, IndexError, TypeError, RuntimeError):
            return None
        if (key := tuple(sizes)) == self._usual:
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

    def compile_all(self) -> Iterator[tuple[Key, Exported | str]]:
        return ((key, self._compiled(key)) for key in self.cases)

    def _compiled(self, key: Key) -> Exported | str:
        case: Any = self.cases[key]
        if isinstance(case, partial):
            case = self.cases[key] = case()
        return case
