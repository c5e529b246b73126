"""A compiled graph: its plan, kernels and constants, and the functions that run them."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import torch

from pipeline import progress
from pipeline.runtime import autotune, capturable, codegen, cuda, replay
from pipeline.runtime.folding import Folding
from pipeline.runtime.kernel import Kernel, Variant, assemble
from pipeline.runtime.plan import Plan
from pipeline.runtime.reach import Reach

Entry: TypeAlias = Callable[[list[Any]], list[Any]]


@dataclass(eq=False)
class CompiledGraph:
    plan: Plan
    kernels: dict[str, Kernel]
    constants: dict[str, Any]
    contract: codegen.Contract
    device: torch.device | None  # the one whose ops became kernels
    dump_folder: Path | None = None
    probe: codegen.Probe | None = None  # `explain` sets one, before the first `entry`
    folding: Folding | None = None  # which gives a frozen graph its arguments
    reach: Reach | None = None  # which gives a backward graph its last arguments
    borrowed: tuple[int, ...] = ()  # the results that a forward graph saves in its caller's memory
    _entries: dict[torch.device | None, Entry] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_entries": {}}

    @property
    def fallbacks(self) -> list[str]:
        """The ops that are left to PyTorch, library calls aside, each named once."""
        steps = (step for graph in self.with_subgraphs() for step in graph.plan.fallbacks)
        return list(dict.fromkeys(step.attributes["target"] for step in steps))

    def with_subgraphs(self) -> list["CompiledGraph"]:
        inner = [value.graph for value in self.constants.values() if isinstance(value, Subgraph)]
        return [self, *(nested for graph in inner for nested in graph.with_subgraphs())]

    def entry(self, device: torch.device | None = None) -> Entry:
        """The function that runs the graph. With a `device`, that one stands in for its own."""
        device = device or self.device
        if device not in self._entries:
            self._entries[device] = self._build(device)
        return self._entries[device]

    def replaying_entry(self, device: torch.device | None = None) -> Entry:
        """Like `entry`, but it replays CUDA graphs where it can."""
        device = device or self.device
        entry = self.entry(device)
        return self._replaying(entry, device.index) if device and device.type == "cuda" else entry

    def _replaying(self, entry: Entry, gpu: int) -> Entry:
        assert self.device is not None
        if reason := capturable.obstacle(self.plan, self.constants, self.device):
            replay.report(reason)
            return entry
        inputs = capturable.inputs(self.plan, self.kernels, self.contract, self.device)
        draws = capturable.draws_random_numbers(self.plan, self.constants)
        return replay.Replayer(entry, inputs, draws, gpu)

    def assemble(self, target: str) -> None:
        """Makes each kernel's binary for the example inputs."""

        def variants() -> Iterator[Variant]:
            for number, kernel in enumerate(self.kernels.values(), 1):
                progress.note(f"kernel {number} of {len(self.kernels)}")
                yield kernel.variant(kernel.example_facts)

        with progress.shown("kernels"):
            assemble(variants(), target)

    def _build(self, device: torch.device | None) -> Entry:
        if device is not None and device.type == "cuda":
            self.assemble(cuda.target_of(device.index))
            autotune.prepare(self.kernels.values(), device.index)
        elif self.kernels and not self.probe:
            _announce_interpreter()
        parts = self.plan, self.kernels, self.constants, self.contract
        source = codegen.Generator(*parts, self.device, device, self.probe).run()
        text, file = source.text(), "<pipeline host code>"
        if self.dump_folder:
            file = str(self.dump_folder / f"host_{device.type if device else 'eager'}.py")
            Path(file).write_text(text)
        exec(compile(text, file, "exec"), source.globals)
        return source.globals["main"]


@dataclass(frozen=True)
class Subgraph:
    """A branch or the body of a loop, as a constant of the graph that calls it."""

    graph: CompiledGraph

    def __call__(self, *arguments: Any) -> list[Any]:
        device = self.graph.device
        if device is not None and device.type == "cpu":  # an exported program may have moved
            device = next((x.device for x in arguments if getattr(x, "is_cuda", False)), device)
        return self.graph.entry(device)(list(arguments))


# The driver tells each of every graph that it compiles. Tests and benchmarks count kernels by this.
observers: list[Callable[[CompiledGraph], None]] = []


@cache
def _announce_interpreter() -> None:
    logging.getLogger("pipeline").warning(
        "pipeline: kernels on CPU tensors run in an interpreter, which is for checking, not speed"
    )
