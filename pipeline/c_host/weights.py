"""The weights file: the bytes of each parameter, buffer and constant that the plan uses.

It has no header. The library knows its size and checksum, and each tensor's offset.
"""

import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from pipeline.dialects.host import Buffer
from pipeline.errors import UnsupportedError
from pipeline.runtime import tensors
from pipeline.runtime.graph import CompiledGraph

_ALIGNMENT = 256


class Weights:
    def __init__(self) -> None:
        self.size = 0
        self._parts: list[torch.Tensor] = []
        self._placed: dict[range, int] = {}  # so that tied weights are stored once

    def add(self, graph: CompiledGraph, state: Sequence[Any]) -> dict[int, int]:
        """Gives the offset of each of the plan's values that is a weight."""
        plan, given = graph.plan, dict(enumerate(state))
        for step in plan.named("host.constant"):
            given[step.results[0]] = graph.constants.get(step.attributes["key"])
        used = {v for step in plan.steps if step.name != "host.free" for v in step.operands}
        offsets, placed = {}, self._placed
        for value in sorted(given.keys() & {*used, *plan.outputs}):
            if not isinstance(buffer := plan.values[value], Buffer):
                continue
            tensor = given[value].detach().resolve_conj().resolve_neg()
            strides = tuple(map(int, buffer.strides))
            tensor = tensors.with_strides(tensor, tuple(tensor.shape), strides)
            span, storage = tensors.byte_range(tensor), tensor.untyped_storage()
            if graph.contract.reads_storage and len(span) != storage.nbytes():
                raise UnsupportedError(
                    "the program cannot run from C: it has as_strided, and a weight that is part "
                    "of a larger tensor; clone that weight"
                )
            if span not in placed:
                placed[span], start = self.size, span.start - storage.data_ptr()
                self._parts.append(tensors.bytes_of(storage)[start : start + len(span)])
                self.size += len(span) + -len(span) % _ALIGNMENT
            offsets[value] = placed[span]
        return offsets

    def _chunks(self) -> Iterator[Any]:
        for part in self._parts:
            yield part.cpu().numpy()
            yield bytes(-len(part) % _ALIGNMENT)

    def checksum(self) -> int:
        crc = 0
        for chunk in self._chunks():
            crc = zlib.crc32(chunk, crc)
        return crc

    def write(self, path: Path) -> None:
        with path.open("wb") as file:
            file.writelines(self._chunks())
