"""For `torch.compile(...).aot_compile`: a compiled graph that PyTorch can save with its guards.

It is stored as an entry of the disk cache is, but with no key, so it may call a user's op. What
cannot be saved is refused at once, since saving begins by emptying the user's file.
"""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from pipeline.errors import PipelineError, UnsupportedError
from pipeline.frontend.caching.graph_cache import Compiled, Slot, revive
from pipeline.frontend.capture import overlaps
from pipeline.options import Options
from pipeline.runtime.graph import CompiledGraph, Entry
from pipeline.targets import cache
from pipeline.torch_private import PLAIN_TYPES, caching, guards

EntryMaker = Callable[[Options, CompiledGraph], Entry]


def _release() -> bytes:
    return cache.key_of(torch.__version__).encode()


def _refusal(reason: object) -> UnsupportedError:
    return UnsupportedError(f"aot_compile cannot store this function: {reason}")


class _Recording(Slot):
    @contextmanager
    def keeping(self, compiled: Compiled) -> Iterator[None]:
        records: list[Callable[[], Any]] = []
        with caching.without_autograd_cache(), caching.autograd_records(records.append):
            yield
        try:
            compiled.record = None if compiled.is_bare else records[-1]()
        except Exception as reason:
            raise _refusal(reason) from reason


class Precompiled(caching.SerializableCallable):
    def __init__(
        self,
        compiled: Compiled,
        options: Options,
        entry_of: EntryMaker,
        watch: overlaps.Watch | None,
        state: dict[str, int],
        run: Callable[..., Any] | None = None,
    ) -> None:
        guards.guard_held_by_dynamo()
        self._stored = compiled, options, entry_of, watch, state
        self._watch, self._state = watch, state
        self._run = run or revive(compiled, partial(entry_of, options))

    def __call__(self, *inputs: Any) -> Any:
        if (state := guards.unsaved_state()) != self._state:
            changed = next(name for name in state if state[name] != self._state[name])
            raise UnsupportedError(f"{changed} has changed since aot_compile")
        if self._watch and self._watch.key_of(inputs) != self._watch.traced:
            raise UnsupportedError(
                "the inputs do not lie in memory as those of aot_compile did: one that is written "
                "overlaps another, or one of as_strided has another offset"
            )
        return self._run(*inputs)

    @classmethod
    def serialize_compile_artifacts(cls, fn: "Precompiled") -> bytes:
        return _release() + pickle.dumps(fn._stored)

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> "Precompiled":
        if not data.startswith(release := _release()):
            raise PipelineError(
                "this function was saved with another release of pipeline or of torch: "
                "run aot_compile again"
            )
        return cls(*pickle.loads(data[len(release) :]))


def precompile(
    gm: GraphModule,
    inputs: Sequence[Any],
    options: Options,
    trace: Callable[[GraphModule, Sequence[Any], Options, Slot], Callable[..., Any]],
    entry_of: EntryMaker,
) -> Precompiled:
    if guards.guard_forward_mode():
        raise _refusal("kernels have no forward-mode derivatives")
    for x in inputs:
        if type(x) not in (*PLAIN_TYPES, int, torch.SymInt):
            raise _refusal(f"an input is a {type(x).__name__}, and no plain tensor or integer")
    try:
        run = trace(gm, inputs, options, slot := _Recording())
    except caching.Restart:  # which only `torch.compile` itself heeds
        raise _refusal("an op needs a float to be constant, so leave out dynamic=True") from None
    graphs = (inner for graph in slot.compiled.graphs for inner in graph.with_subgraphs())
    if users := [name for graph in graphs for name, k in graph.kernels.items() if k.configs]:
        raise _refusal(f"it launches your Triton kernel {users[0]}; pipeline.export can save that")
    written, watch = slot.compiled.written, None
    if written.positions or overlaps.anchored_positions(gm):
        watch = overlaps.Watch(gm, inputs, written)
        if watch.traced is None or written.is_merged:
            raise _refusal("it writes to an input that shares memory with another")
    function = Precompiled(slot.compiled, options, entry_of, watch, guards.unsaved_state(), run)
    try:
        Precompiled.serialize_compile_artifacts(function)
    except Exception as reason:
        raise _refusal(reason) from reason
    return function
