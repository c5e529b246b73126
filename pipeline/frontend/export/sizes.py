"""The examples with which to trace a model again, for dynamic sizes of 0 and 1.

Tracing takes each dynamic size to be at least 2, and records nothing of what it concludes from
that: whether `x[:2]` has two rows, whether `squeeze` drops a dimension, which branch Python takes.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, count, islice, product
from typing import Any, NamedTuple

import torch
from torch.export import Dim

from pipeline.runtime.exported import MOST_TRACES, Dimension, Key
from pipeline.torch_private import pytree
from pipeline.torch_private.exporting import map_dynamic_shapes


class Example(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dynamic_shapes: Any


class _Symbol(NamedTuple):
    symbol: Any
    dimension: Dimension  # one that shows it
    small: dict[int, int]  # its declared values that tracing left out, and that dimension's sizes


class SmallExamples:
    """`fakes` are what tracing made of the leaves of `example`, and `inputs` those not constant."""

    def __init__(
        self, module: torch.nn.Module, example: Example, fakes: Sequence[Any], inputs: Sequence[int]
    ) -> None:
        self._module, self._example = module, example
        leaves = pytree.tree_leaves((example.args, example.kwargs))
        self._fakes = {id(x): fake for x, fake in zip(leaves, fakes) if torch.is_tensor(x)}
        declared: dict[int, Any] = {}
        map_dynamic_shapes(lambda x, part: declared.update({id(x): part}), module, *example)
        shown: dict[Any, list[tuple[Any, int, int, int]]] = {}
        self.names: dict[str, str] = {}  # for a symbol, the name of its `Dim`
        for number, x in enumerate(leaves[at] for at in inputs):
            for dim, size in enumerate(self._fakes[id(x)].shape if id(x) in self._fakes else ()):
                if isinstance(size, torch.SymInt) and len(size.node.expr.free_symbols) == 1:
                    given = _dim_of(declared[id(x)], dim)
                    least = getattr(given, "min", None) or 0
                    (symbol,) = size.node.expr.free_symbols
                    if isinstance(root := getattr(given, "root", given), Dim):
                        self.names[symbol.name] = root.__name__
                    shown.setdefault(symbol, []).append((size.node.expr, least, number, dim))
        self._symbols = [found for pair in shown.items() if (found := _small_values(*pair))]
        self.dimensions = tuple(symbol.dimension for symbol in self._symbols)

    def __iter__(self) -> Iterator[tuple[Key, Example]]:
        for values in islice(self._combinations(), MOST_TRACES):
            key = (s.small.get(values.get(s.symbol, -1), s.dimension.usual) for s in self._symbols)
            yield tuple(key), self._example_for(values)

    def _combinations(self) -> Iterator[dict[Any, int]]:
        """The likeliest come first: those with few small sizes, where a 0 counts as two."""
        for rarity in range(1, 2 * len(self._symbols) + 1):
            for number in range((rarity + 1) // 2, rarity + 1):
                for chosen in combinations(self._symbols, number):
                    for values in product(*(symbol.small for symbol in chosen)):
                        if number + values.count(0) == rarity:
                            yield {s.symbol: value for s, value in zip(chosen, values)}

    def _example_for(self, values: Mapping[Any, int]) -> Example:
        def resized(x: torch.Tensor) -> torch.Tensor:
            fake = self._fakes[id(x)]
            shape = [_evaluate(size, values) for size in fake.shape]
            if shape == list(x.shape):
                return x
            nonzero = {symbol: max(value, 1) for symbol, value in values.items()}
            return x.new_empty_strided(shape, [_evaluate(step, nonzero) for step in fake.stride()])

        def still_dynamic(x: Any, part: Any) -> Any:
            if id(x) not in self._fakes:
                return part
            return {
                dim: _lenient(_dim_of(part, dim))
                for dim, size in enumerate(self._fakes[id(x)].shape)
                if isinstance(size, torch.SymInt) and size.node.expr.free_symbols - values.keys()
            }

        args, kwargs = pytree.tree_map_only(torch.Tensor, resized, tuple(self._example[:2]))
        shapes = map_dynamic_shapes(still_dynamic, self._module, *self._example)
        return Example(args, kwargs, shapes)


def _dim_of(part: Any, dim: int) -> Any:
    return part.get(dim) if isinstance(part, dict) else part[dim] if part else None


def _lenient(declared: Any) -> Any:
    """The same range, in which what tracing now needs of a size is a condition and no error."""
    ends = {end: getattr(declared, end, None) for end in ("min", "max")}
    return Dim.AUTO(**{end: value for end, value in ends.items() if type(value) is int})


def _small_values(symbol: Any, shown: list[tuple[Any, int, int, int]]) -> _Symbol | None:
    """`shown` has each size that follows from `symbol`, its declared least, input and dimension."""
    size, _, number, dim = min(shown, key=lambda item: item[0] != symbol)
    small: dict[int, int] = {}
    for value in count():
        sizes = [(int(term.xreplace({symbol: value})), least) for term, least, *_ in shown]
        here = int(size.xreplace({symbol: value}))
        if value >= 2 and all(found >= 2 for found, _ in sizes):
            break
        if all(found >= least for found, least in sizes):
            small[value] = here
    if not small:
        return None
    return _Symbol(symbol, Dimension(number, dim, min(small.values()), here), small)


def _evaluate(number: Any, values: Mapping[Any, int]) -> int:
    """A size or stride, where the symbols without a value keep the example's."""
    if not isinstance(number, torch.SymInt):
        return number
    hints = number.node.shape_env.backed_var_to_val
    return int(number.node.expr.xreplace({**hints, **values}))
