"""The option "freezing" at run time: keeps what depends on weights alone, while they stay the same.

PyTorch runs the recipes, so they need no compile and suit every target. Graphs that have the same
recipe for the same weights share its results. Those are freed with the graphs, or with a weight.
"""

import logging
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch

from pipeline import forks, torch_private
from pipeline.runtime import calls, cuda, tensors
from pipeline.runtime.source import Source, tuple_of
from pipeline.runtime.tensors import Sizes, Tensor
from pipeline.torch_private.watching import is_marked, mark, unwatched

log = logging.getLogger(__name__)


class Call(NamedTuple):
    """An ATen op of a recipe. Its `target` and `arguments` are as in a `host.call`."""

    target: str
    arguments: str
    operands: tuple[int, ...]
    results: tuple[tuple[Sizes, Sizes, str], ...]  # the shape, strides and dtype of each


class Recipe(NamedTuple):
    """Its values are numbered: first the weights, and then the results of each call."""

    weight_count: int
    calls: tuple[Call, ...]
    outputs: tuple[int, ...]


class Folding(NamedTuple):
    """How the arguments that were traced become those of a frozen graph.

    The graph takes the outputs of the `recipes`, then the `shared` arguments, then the `passed`.
    """

    recipes: tuple[tuple[Recipe, tuple[int, ...]], ...]  # each with the arguments that it reads
    shared: tuple[int, ...]  # weights that the graph reads too
    passed: tuple[int, ...]

    def source(self, number: int) -> int:
        """Of an argument that the graph is passed, the number among those that were traced."""
        folded = sum(len(recipe.outputs) for recipe, _ in self.recipes)
        return self.passed[number - folded - len(self.shared)]


@cache
def _function(recipe: Recipe, traced: torch.device | None, device: torch.device | None) -> Any:
    def place(name: str) -> torch.device:
        return device if device and torch.device(name) == traced else torch.device(name)

    source, count = Source(), recipe.weight_count
    source.line(f"{tuple_of(f'_v{value}' for value in range(count))} = _arguments")
    for call in recipe.calls:
        operands = [f"_v{value}" for value in call.operands]
        function = source.refer(calls.resolve(call.target, {}), call.target)
        result = f"{function}({calls.arguments(source, call.arguments, operands, {}, place)})"
        names = tuple_of(f"_v{count + at}" for at in range(len(call.results)))
        source.line(f"{names} = {source.refer(_as_traced)}({result}, {source.refer(call)})")
        count += len(call.results)
    source.line(f"return {tuple_of(f'_v{value}' for value in recipe.outputs)}")
    exec(compile(source.text(), "<pipeline folding>", "exec"), source.globals)
    return source.globals["main"]


def _as_traced(result: Any, call: Call) -> Iterator[Tensor]:
    for x, (shape, strides, dtype) in zip(tensors.leaves(result), call.results, strict=True):
        yield tensors.conform_result(
            x, shape, strides, getattr(torch, dtype), x.device, call.target
        )


@dataclass(eq=False)
class _Folded:
    """The outputs of one recipe, for one set of weights."""

    values: Sequence[Tensor] = ()
    is_fresh: bool = False


@dataclass(eq=False)
class _Prepared:
    """All that a graph needs of one set of weights."""

    arguments: list[Tensor]
    folded: list[_Folded]
    finalizers: list[Any]
    is_fresh: bool = True


_lock = forks.waited_for(threading.RLock())
_folded: weakref.WeakValueDictionary[Any, _Folded] = weakref.WeakValueDictionary()
# For each storage, what a write to it makes stale.
_dependents: weakref.WeakKeyDictionary[Any, weakref.WeakSet[Any]] = weakref.WeakKeyDictionary()


class Folder:
    """Gives a frozen graph its arguments, where `device` stands in for the device `traced`."""

    def __init__(
        self,
        folding: Folding,
        traced: torch.device | None = None,
        device: torch.device | None = None,
    ) -> None:
        self._folding, self._devices = folding, (traced, device)
        read = (number for _, numbers in folding.recipes for number in numbers)
        self.weights = tensors.picker(sorted({*read, *folding.shared}))
        self._passed = tensors.picker(folding.passed)
        # Repeated blocks call one graph, each with weights of its own.
        self._prepared: dict[Any, _Prepared] = {}

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        return [*self._leading(arguments), *self._passed(arguments)]

    def before(self, entry: Callable[[list[Any]], list[Any]]) -> Callable[[list[Any]], list[Any]]:
        # The caller's list keeps the shared weights allocated.
        return lambda arguments: entry(self(arguments))

    def _leading(self, arguments: Sequence[Any]) -> list[Tensor]:
        weights = self.weights(arguments)
        key = *map(id, map(Tensor.untyped_storage, weights)), *map(Tensor.storage_offset, weights)
        found = self._prepared.get(key)
        if found and all(map(is_marked, weights)) and found.is_fresh:
            return found.arguments
        gpus = {x.device for x in weights if x.is_cuda}
        with _lock, _plain_ops():
            if gpus and cuda.is_capturing():  # the ops will run at each replay, and not now
                return self._computed(arguments)
            found = self._prepare(key, arguments)
            for gpu in gpus:  # since the next call may come on another stream
                torch.cuda.current_stream(gpu).synchronize()
            self._prepared[key] = found
            return found.arguments

    def _computed(self, arguments: Sequence[Any]) -> list[Tensor]:
        values = (
            _function(recipe, *self._devices)([arguments[number] for number in numbers])
            for recipe, numbers in self._folding.recipes
        )
        shared = [arguments[number] for number in self._folding.shared]
        return [x for outputs in values for x in outputs] + shared

    def _prepare(self, key: Any, arguments: Sequence[Any]) -> _Prepared:
        weights = self.weights(arguments)
        written = {x.untyped_storage() for x in weights if not is_marked(x)}
        for storage in written:  # marking it again would hide the write from other graphs
            for dependent in _dependents.get(storage, ()):
                dependent.is_fresh = False
        log.debug("folding, since %d weights are new or may have been written", len(written))
        folded = [
            self._fresh(recipe, [arguments[number] for number in numbers])
            for recipe, numbers in self._folding.recipes
        ]
        for weight in weights:
            mark(weight)
        if not all(map(is_marked, weights)):
            log.info("a weight is folded at each call, since PyTorch does not own its memory")
        values = [x for each in folded for x in each.values]
        values += [unwatched(arguments[number]) for number in self._folding.shared]
        owner = weakref.ref(self)

        def forget(_: Any) -> None:
            if folder := owner():
                folder._prepared.pop(key, None)

        finalizers = [weakref.ref(x.untyped_storage(), forget) for x in weights]
        return _depending(_Prepared(values, folded, finalizers), weights)

    def _fresh(self, recipe: Recipe, weights: list[Tensor]) -> _Folded:
        storages = [weakref.ref(x.untyped_storage()) for x in weights]
        places = [(x.dtype, x.storage_offset(), x.shape, x.stride(), x.is_neg()) for x in weights]
        folded = _folded.setdefault((recipe, *storages, *places), _Folded())
        if folded.is_fresh:
            return folded
        values = _function(recipe, *self._devices)(weights)
        if folded.values:  # at the addresses that CUDA graphs have recorded
            for old, new in zip(folded.values, values):
                old.copy_(new)
        else:  # a replay does not copy a parameter, even one that moves
            folded.values = [torch.nn.Parameter(x, requires_grad=False) for x in values]
        folded.is_fresh = True
        return _depending(folded, weights)


def _depending(dependent: Any, weights: Sequence[Tensor]) -> Any:
    for weight in weights:
        _dependents.setdefault(weight.untyped_storage(), weakref.WeakSet()).add(dependent)
    return dependent


@contextmanager
def _plain_ops() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad(), torch_private.untraced():
        yield
