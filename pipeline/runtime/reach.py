"""Runs a backward graph as eager would, when the loss depends on only some of the outputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from pipeline import torch_private
from pipeline.torch_private import tangents

_Entry = Callable[[list[Any]], list[Any]]


@dataclass(frozen=True)
class Reach:
    """The tangents that reach each of a backward graph's gates, and each of its results.

    The graph's last arguments say for each gate whether any of its tangents is there.
    """

    gates: tuple[tuple[frozenset[int], torch.device], ...]
    results: tuple[frozenset[int], ...]

    def around(self, entry: _Entry) -> _Entry:
        with torch_private.unset_fake_temporarily(), torch.inference_mode(False):
            flags = {
                device: [torch.tensor(value, device=device) for value in (False, True)]
                for device in {device for _, device in self.gates}
            }

        def run(arguments: list[Any]) -> list[Any]:
            missing = tangents.missing()
            arguments += [flags[device][not own <= missing] for own, device in self.gates]
            if missing:
                tangents.withhold(self.results)
            return entry(arguments)

        return run
