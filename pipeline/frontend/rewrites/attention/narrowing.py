"""Finds the operands of attention that were widened from 16 bits, which tensor cores can take.

That is how code asks for scores in float32, and how PyTorch writes out a call that it has no kernel
for. The product of such operands is the same in 16 bits, since its sum is in float32.
"""

from math import prod
from typing import Any

import torch
from torch.fx import Node

from pipeline.frontend.fx.editing import emit, insert
from pipeline.frontend.fx.nodes import HALVES, fake_of, packet_of, readers
from pipeline.frontend.fx.registry import aten
from pipeline.frontend.rewrites.attention.chains import RESHAPES, TRANSPOSES, factor_of, is_cast


def _widening(operand: Any) -> list[Any]:
    """The steps that make an operand of a tensor of 16 bits, from its cast on."""
    steps = [operand]
    while packet_of(steps[0]) in (*RESHAPES, *TRANSPOSES) or factor_of(steps[0]):
        steps.insert(0, steps[0].args[0])
    is_wide = all(fake_of(step).dtype == torch.float32 for step in steps)
    return steps if is_wide and is_cast(steps[0]) and _source(steps).dtype in HALVES else []


def _source(steps: list[Any]) -> Any:
    return fake_of(steps[0].args[0])


def narrow_dtype(products: list[Any], second: Any) -> torch.dtype | None:
    """The one of all operands, if the `second` product has it, or is only ever rounded to it."""
    operands = [x for product in products for x in product.args[-2:]]
    if fake_of(second).dtype == torch.float32:
        operands.append(second.args[1])
        dtypes = {fake_of(u).dtype if is_cast(u) else None for u in readers(second)}
    else:
        dtypes = {fake_of(second).dtype}
    if not all(chains := list(map(_widening, operands))) or any(
        map(factor_of, _widening(second.args[1]))
    ):
        return None
    dtype, *others = dtypes | {_source(steps).dtype for steps in chains}
    return None if others else dtype


def narrowed(operand: Node, before: Node) -> tuple[Node, float]:
    """In 16 bits again, and the factor that it then lacks."""
    if not (steps := _widening(operand)):
        return operand, 1
    x = steps[0].args[0]
    for step in steps:
        if packet_of(step) in (*RESHAPES, *TRANSPOSES) and packet_of(step) is not aten.clone:
            x = emit(before, step.target, x, *step.args[1:], **step.kwargs)
        else:  # with the strides that the views after it were traced for
            with (like := fake_of(step)).fake_mode:
                fake = _source(steps).new_empty_strided(like.shape, like.stride())
            x = insert(before, aten.clone.default, (x,), fake)
    return x, prod(filter(None, map(factor_of, steps)))
