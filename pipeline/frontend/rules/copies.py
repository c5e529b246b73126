"""Copies, casts, and the mutation of inputs."""

from typing import Any

from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.in_place import writable
from pipeline.frontend.building.memory import Placed
from pipeline.frontend.building.tensor import Tensor
from pipeline.frontend.fx.registry import aten, prims, rule


@rule(aten.clone, aten._to_copy, aten.lift_fresh_copy, prims.convert_element_type, prims.clone)
def clone(g: Builder, x: Tensor, *_: Any, **layout_and_dtype: Any) -> Tensor:
    return x


@rule(writable)
def own_copy(g: Builder, x: Tensor) -> Tensor:
    return g.writable(x)


@rule(aten.copy.default)
def copy(g: Builder, target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    return g.tensor(source, target.dtype)


@rule(aten.copy_.default)
def copy_(g: Builder, target: Placed, source: Any, non_blocking: bool = False) -> Tensor:
    g.write(target, source)
    g.destinations.append(target)
    return target
