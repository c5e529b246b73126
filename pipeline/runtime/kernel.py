"""A kernel and its variants, each compiled when a launch first needs it."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from pipeline import forks
from pipeline.dialects.kern import Facts
from pipeline.dialects.symbols import ARGUMENT
from pipeline.errors import InvalidIRError, UnsupportedError
from pipeline.runtime.tensors import Tensor
from pipeline.symbolic import Expr
from pipeline.targets import cubin
from pipeline.targets.binary import Binary, Request
from pipeline.targets.target import describe

_MOST_TRIES = 8

# The launches that autotuning treats as one: their facts, and the values of the `keyed` arguments.
Situation: TypeAlias = tuple[tuple[Facts, ...], tuple[Any, ...]]


@dataclass
class Variant:
    """A kernel's TTIR under one set of facts about its arguments."""

    ttir: str
    signature: tuple[str, ...]  # the type of each argument
    grid: tuple[Expr, ...]
    warps: int
    dump_folder: Path | None = None
    binaries: dict[str, Binary] = field(default_factory=dict)
    # What each entry of the signature gets: a launch's argument, such as "a3", or a number.
    sources: tuple[str | int | float, ...] = ()
    options: tuple[tuple[str, int | None], ...] = ()  # Triton's, for a user's kernel
    config: int = 0  # which of a user's autotuning configs it has
    next: Callable[[], "Variant"] | None = None  # makes it with the next schedule of the ranking

    def __post_init__(self) -> None:
        self.sources = self.sources or tuple(map(ARGUMENT, range(len(self.signature))))

    def parameters_for(self, arguments: Sequence[Any]) -> list[Any]:
        values = {ARGUMENT(number): value for number, value in enumerate(arguments)}
        return [values[x] if isinstance(x, str) else x for x in self.sources]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "interpreter"}

    def grid_for(self, arguments: Sequence[Any]) -> tuple[int, ...]:
        values = {ARGUMENT(number): value for number, value in enumerate(arguments)}
        return tuple(size.evaluate(values) for size in self.grid)

    def binary(self, target: str) -> Binary:
        if target not in self.binaries:
            assemble([self], target)
        return self.binaries[target]

    @forks.cached_property
    def interpreter(self) -> Any:
        from pipeline.runtime.interpreter import Interpreter

        try:
            return Interpreter(self.ttir)
        except InvalidIRError as failure:
            if missing := re.search(r"unregistered operation ('.+?')", str(failure)):
                message = f"the interpreter lacks {missing[1]}: run this kernel on a GPU"
                raise UnsupportedError(message) from None
            raise


def assemble(variants: Iterable[Variant], target: str) -> None:
    """Makes the binaries that `variants` lack for `target`, in parallel."""
    lacking: list[Variant] = []

    def requests() -> Iterator[Request]:
        for variant in variants:
            if target not in variant.binaries:
                lacking.append(variant)
                yield Request(variant.ttir, variant.warps, target, variant.options)

    binaries = cubin.compile_all(requests())
    for variant, binary in zip(lacking, binaries, strict=True):
        # A user's kernel may have other configs that fit, so its tuner decides.
        binary = binary if variant.options else _fitting(variant, binary, target)
        variant.binaries[target] = binary
        if variant.dump_folder:
            (variant.dump_folder / f"{target}.ptx").write_text(binary.ptx)
            (variant.dump_folder / f"{target}.cubin").write_bytes(binary.cubin)


def _fitting(variant: Variant, binary: Binary, target: str) -> Binary:
    """The model only estimates the shared memory of a schedule, so the next may have to serve."""
    most, tries = describe(target).shared_bytes, _MOST_TRIES
    while binary.shared_bytes > most and variant.next and (tries := tries - 1):
        other = variant.next()
        vars(variant).clear()
        vars(variant).update(vars(other))
        (binary,) = cubin.compile_all([Request(other.ttir, other.warps, target, other.options)])
    if binary.shared_bytes > most:
        raise UnsupportedError(
            f"the kernel {binary.name} needs {binary.shared_bytes} bytes of shared memory, "
            f"and {target} has {most}"
        )
    return binary


@dataclass(eq=False, repr=False)
class Kernel:
    """A generated kernel. Its code and figures are those for the example inputs."""

    name: str
    flops: int
    bytes_moved: int
    target: str
    types: tuple[str, ...]  # of the `kern.func`'s arguments: pointers, then scalars
    example_facts: tuple[Facts, ...]
    lower: Callable[[tuple[Facts, ...]], Variant]
    fine: tuple[int, ...] = ()  # the arguments whose facts are narrow
    written: tuple[int, ...] = ()  # the pointers that it stores through
    variants: dict[tuple[Facts, ...], Variant] = field(default_factory=dict)
    # For autotuning: `lower` with other schedules, what those made, and the winners.
    alternatives: tuple[Callable[[tuple[Facts, ...]], Variant], ...] = ()
    candidates: dict[Situation, dict[int, Variant]] = field(default_factory=dict)
    tuned: dict[Situation, Variant] = field(default_factory=dict)
    keyed: tuple[int, ...] = ()  # the arguments that a user's kernel is tuned for each value of
    configs: str = ""  # a user's kernel has these, in words, in place of schedules

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "candidates": {}}

    def __repr__(self) -> str:
        return f"Kernel({self.name}, flops={self.flops}, bytes_moved={self.bytes_moved})"

    @property
    def ttir(self) -> str:
        return self.variant(self.example_facts).ttir

    @property
    def ptx(self) -> str:
        return self.variant(self.example_facts).binary(self.target).ptx

    @property
    def binary(self) -> bytes:
        return self.variant(self.example_facts).binary(self.target).cubin

    def variant(self, facts: tuple[Facts, ...]) -> Variant:
        if facts not in self.variants:
            self.variants[facts] = self.lower(facts)
        return self.variants[facts]

    def variant_for(self, arguments: Sequence[Any]) -> Variant:
        """The variant for a launch on these addresses and scalars."""
        situation = self.situation_of(arguments)
        return self.tuned.get(situation) or self.variant(situation[0])

    def situation_of(self, arguments: Sequence[Any]) -> Situation:
        return self.facts_for(arguments), tuple(int(arguments[at]) for at in self.keyed)

    def facts_for(self, arguments: Sequence[Any]) -> tuple[Facts, ...]:
        pairs = enumerate(zip(self.types, arguments, strict=True))
        return tuple(_facts(*pair, at in self.fine) for at, pair in pairs)

    def interpret(self, buffers: Sequence[Tensor], scalars: Sequence[Any]) -> None:
        arguments = [*(buffer.data_ptr() for buffer in buffers), *scalars]
        variant = self.variant_for(arguments)
        grid = variant.grid_for(arguments)
        if min(grid) > 0:
            variant.interpreter.launch(grid, variant.parameters_for([*buffers, *scalars]))


def _facts(type: str, value: Any, fine: bool) -> Facts:
    if type.startswith("!kern.ptr"):
        return Facts.of_address(value)
    return Facts.of_size(int(value), fine) if type == "index" else Facts()
