"""Copies, casts, and the mutation of inputs."""

from typing import Any

from pipeline.frontend.builder import Builder
from pipeline.frontend.in_place import writable
from pipeline.frontend.memory import Placed
from pipeline.frontend.registry import aten, prims, rule
from pipeline.frontend.tensor import Tensor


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
