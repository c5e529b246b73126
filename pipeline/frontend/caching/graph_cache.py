"""Whole graphs on disk, so that a warm start skips AOTAutograd's tracing, the passes and Triton.

Whatever goes wrong in here, the graph is just compiled. The logger of this module says why.
"""

import logging
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache as memoize
from typing import Any

import torch
from torch.fx import GraphModule

from pipeline import torch_private
from pipeline.frontend.caching import graph_key
from pipeline.frontend.caching.patches import NoKeyError
from pipeline.frontend.capture.overlaps import Written
from pipeline.options import Options
from pipeline.runtime import artifacts  # noqa: F401 (has PyTorch save and load our entries)
from pipeline.runtime.graph import CompiledGraph, Entry, observers
from pipeline.targets import cache
from pipeline.torch_private import caching
from pipeline.torch_private.histories import Histories

log = logging.getLogger(__name__)


@dataclass
class Compiled:
    """All that a graph of Dynamo's compiles to."""

    graphs: list[CompiledGraph] = field(default_factory=list)  # forward, then backward
    is_bare: bool = False  # AOTAutograd's wrappers are left out
    versioned: list[int] = field(default_factory=list)  # the inputs that a bare graph mutates
    written: Written = Written()  # noqa: RUF009
    histories: Histories = field(default_factory=Histories)
    record: Any = None  # from which the wrappers are rebuilt
    guards: str | None = None  # what the compile assumed of the symbolic sizes
    restart: set[str] | None = None  # in place of all that: the floats that must be constants


@contextmanager
def _harmless(action: str) -> Iterator[None]:
    try:
        with torch_private.unset_fake_temporarily():
            yield
    except caching.Restart:
        raise
    except Exception as reason:
        log.info("a graph is not %s: %r", action, reason)


class Slot:
    """The place of one graph in the cache. Without a key, it is empty and keeps nothing."""

    def __init__(self) -> None:
        self._key: str | None = None
        self.compiled = Compiled()  # what was loaded, or else for a trace to fill in

    def find(self, gm: GraphModule, inputs: Sequence[Any], options: Options) -> None:
        with _harmless("cached"):
            self._sizes = [x for x in inputs if isinstance(x, torch.SymInt) and x.node.has_hint()]
            self._guard_count = len(caching.shape_environment().guards)
            self._compiler = graph_key.compiler_state()
            self._key = graph_key.key_of(gm, inputs, options, self._compiler)

    def load(self, entry_of: Callable[[CompiledGraph], Entry]) -> Callable[..., Any] | None:
        payload = self._key and cache.read("graphs", self._key)
        if not payload:
            return None
        with _harmless("loaded"):
            compiled: Compiled = pickle.loads(payload)
            # The key holds the sizes, so the guards are true. Evaluating them hands them to Dynamo.
            env = caching.shape_environment()
            if compiled.guards and not env.evaluate_guards_expression(compiled.guards, self._sizes):
                return None
            if compiled.restart:
                caching.constant_floats().update(compiled.restart)
                raise caching.Restart
            function, self.compiled = revive(compiled, entry_of), compiled
            return function
        return None

    @contextmanager
    def keeping(self, compiled: Compiled) -> Iterator[None]:
        """Around a trace that fills in `compiled`. Its backward graph may come much later."""
        if self._key is None:
            yield
            return
        pending: list[Callable[[], Any]] = []
        has_guards = False

        def keep(record: Callable[[], Any]) -> None:
            if not has_guards:
                pending.append(record)
                return
            with _harmless("cached"):  # a user's pass, patch or mode may have come since
                if graph_key.compiler_state().triton != self._compiler.triton:
                    raise NoKeyError("Triton's settings have changed since the forward graph")
                self._save(compiled, record)

        try:
            with caching.autograd_records(keep):
                yield
        except caching.Restart:
            self._save(Compiled(restart=caching.constant_floats()), lambda: None)
            raise
        with _harmless("cached"):
            compiled.guards, has_guards = self._guards(), True
            for record in pending:
                self._save(compiled, record)

    def _guards(self) -> str | None:
        env = caching.shape_environment()
        known = {symbol for size in self._sizes for symbol in size.node._expr.free_symbols}
        if any(guard.expr.free_symbols - known for guard in env.guards[self._guard_count :]):
            raise NoKeyError("it guards a number that is no integer input")
        guards = env.get_pruned_guards(self._sizes)
        return env.produce_guards_expression(self._sizes, guards=guards) if self._sizes else None

    def _save(self, compiled: Compiled, record: Callable[[], Any]) -> None:
        with _harmless("cached"):
            compiled.record = None if compiled.is_bare else record()
            if self._key and cache.is_source_unchanged():
                cache.write("graphs", self._key, pickle.dumps(compiled))


def revive(compiled: Compiled, entry_of: Callable[[CompiledGraph], Entry]) -> Callable[..., Any]:
    def announce(number: int) -> None:
        for graph in reversed(compiled.graphs[number].with_subgraphs()):
            for observer in observers:
                observer(graph)

    @memoize
    def backward_entry() -> Entry:
        announce(1)
        return entry_of(compiled.graphs[1])

    def backward(arguments: list[Any]) -> list[Any]:
        return backward_entry()(arguments)

    forward = entry_of(compiled.graphs[0])
    if compiled.is_bare:
        function = unboxed(forward, compiled.versioned)
    else:
        trains = len(compiled.graphs) > 1
        function = caching.from_autograd_record(compiled.record, forward, trains and backward)
        function = compiled.histories.around(function)
    announce(0)
    return function


def unboxed(entry: Entry, versioned: list[int]) -> Callable[..., Any]:
    def mutating(*arguments: Any) -> list[Any]:
        torch.autograd.graph.increment_version(map(arguments.__getitem__, versioned))
        return entry(list(arguments))

    return mutating if versioned else lambda *arguments: entry(list(arguments))
