"""Assertions on a tensor's value, which the device checks with no synchronisation."""

import torch

from pipeline.errors import UnsupportedError
from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.memory import Placed
from pipeline.frontend.building.tensor import Tensor
from pipeline.frontend.fx.registry import aten, rule


@rule(aten._assert_async.msg)
def assert_async(g: Builder, x: Placed, message: str) -> list[Tensor]:
    if x.numel != 1 or x.layout.device != g.device:
        raise UnsupportedError("an operand that is not one element on the kernels' device")
    g.require(x.to(torch.bool), message)
    return []
