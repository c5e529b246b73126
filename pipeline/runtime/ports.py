"""What a program takes and returns, as `Program.inputs` and `Program.outputs` describe it."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from pipeline.dialects.host import Buffer
from pipeline.runtime.exported import Exported
from pipeline.runtime.tensors import DTYPES
from pipeline.symbolic import Bounds, Expr


class Size(NamedTuple):
    """A dynamic size. Those of one name are equal, and a `max` of None is no limit."""

    name: str
    min: int
    max: int | None


class Port(NamedTuple):
    """An input or an output. The `dtype` is None for what is no tensor, such as an integer."""

    name: str
    dtype: torch.dtype | None
    shape: tuple[int | Size, ...]


def describe(program: Exported) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
    """The inputs and the outputs, each in the order of its leaves."""
    plan = program.graph.plan
    names = [name.removeprefix("input '").removesuffix("'") for name in program.input_names]
    inputs = list(zip(names, plan.values[plan.argument_count - len(names) : plan.argument_count]))
    outputs = zip(
        _leaf_names(program.interface.outputs), map(plan.values.__getitem__, plan.outputs)
    )
    labels = {
        str(size): f"{name}.shape[{dim}]"
        for name, contents in inputs[::-1]
        for dim, size in [*enumerate(getattr(contents, "shape", ()))][::-1]
        if size.constant is None
    }
    labels |= {str(contents): name for name, contents in inputs if isinstance(contents, Expr)}
    labels |= program.interface.size_names
    bounds = _bounds(program, [contents for _, contents in inputs])

    def size_of(size: Expr) -> int | Size:
        if size.constant is not None:
            return size.constant
        low, high = bounds.interval(size)
        name = re.sub(r"\w+", lambda word: labels.get(word[0], word[0]), str(size))
        return Size(name, int(max(low, 0)), None if high == math.inf else int(high))

    def port(name: str, contents: Any) -> Port:
        if not isinstance(contents, Buffer):
            return Port(name, None, ())
        return Port(name, DTYPES[contents.dtype], tuple(map(size_of, contents.shape)))

    return tuple(port(*pair) for pair in inputs), tuple(port(*pair) for pair in outputs)


def _bounds(program: Exported, inputs: list[Any]) -> Bounds:
    """The main graph takes sizes from 2 on, and the others those that the model can run."""
    symbols, small = program.graph.plan.symbols, program.small
    least = {name: known.get("min") for name, known in symbols.items()}
    for size in (size for contents in inputs for size in getattr(contents, "shape", ())):
        least |= {name: max(least[name] or 0, 2) for name in size.symbols}
    keys = [key for key, case in small.cases.items() if not isinstance(case, str)]
    for at, dimension in enumerate(small.dimensions):
        size = inputs[dimension.input].shape[dimension.dim]
        if solvable := size.linear_in_unknown(()):
            name, slope, rest = solvable
            smallest = min((key[at] for key in keys), default=dimension.usual)
            least[name] = (smallest - int(rest)) // int(slope)
    bounds = Bounds()
    for name, known in symbols.items():
        bounds.declare(name, least[name], known.get("max"))
    return bounds


def _leaf_names(structure: Any, name: str = "") -> Iterator[str]:
    """Such as "logits" for an item of a dict, and "output_0" for one of a tuple."""
    if structure.is_leaf():
        yield name or "output"
        return
    children, keys = structure.children(), getattr(structure.context, "_fields", structure.context)
    has_names = isinstance(keys, list | tuple) and [*map(type, keys)] == [str] * len(children)
    for at, child in enumerate(children):
        parts = (name, keys[at]) if has_names else (name or "output", str(at))
        yield from _leaf_names(child, "_".join(filter(None, parts)))
