"""Picks the anchors: values computed in one place. Any other is recomputed by each of its users.

An anchor costs memory traffic only if some user ends up in another kernel.
"""

from bisect import bisect_right
from dataclasses import dataclass

from pipeline import symbolic
from pipeline.dialects import graph
from pipeline.dialects.base import ELEMENT_BYTES
from pipeline.passes.fuse.program import Def, Program
from pipeline.symbolic import INF, Bounds

# In instructions for one element.
_COSTS = {
    **dict.fromkeys(graph.MATH, 20),
    **dict.fromkeys(("sin", "cos", "tan", "pow", "lgamma", "philox"), 45),
    **dict.fromkeys(("exp", "fast_exp", "exp2", "div", "rem", "sqrt"), 8),
    **dict.fromkeys(("rsqrt", "floor", "ceil", "trunc", "rint"), 2),
}
_SHARED_COST = 100  # the most that each of several users recomputes
_BROADCAST_COST = 40  # the most that is recomputed along a broadcast
_BROADCAST_INPUTS = 6
_TINY_BYTES, _TINY_COST = 1 << 14, 3
_MAX_INPUTS = 24
_MAX_DEPTH = 64  # bounds the recursion in `steps`


@dataclass(frozen=True)
class _Recipe:
    """What recomputing a value takes."""

    inputs: dict[Def, float]  # bytes read from each buffer or anchor
    cost: int = 0
    depth: int = 0
    expires: float = INF  # the position of the first op that overwrites an input


def choose_anchors(program: Program) -> None:
    defs = [item for item in program.items if isinstance(item, Def)]
    bounds = program.bounds
    _find_homes(defs)
    uses, broadcast = _count_uses(defs, bounds)
    recipes: dict[Def, _Recipe] = {}
    for value in defs:
        for result in value.results:
            recipes[result] = _Recipe({result: _bytes(result, bounds)})
        if not value.dtype:
            continue
        recipe, size = _recipe(value, recipes, bounds), _bytes(value, bounds)
        overwritten = any(user.order >= recipe.expires for user in value.users)
        computes = value.kind not in ("view", "read") and recipe.cost > 0
        too_deep = recipe.depth > _MAX_DEPTH
        value.anchor = overwritten or too_deep
        value.anchor |= computes and _pays(value, recipe, size, uses[value], broadcast[value])
        recipes[value] = _Recipe({value: size}) if value.anchor else recipe


def _pays(value: Def, recipe: _Recipe, size: int, uses: int, broadcast: bool) -> bool:
    if len(recipe.inputs) > _MAX_INPUTS:
        return True
    if broadcast and (recipe.cost > _BROADCAST_COST or len(recipe.inputs) > _BROADCAST_INPUTS):
        return True
    if broadcast and not value.home and size <= _TINY_BYTES and recipe.cost <= _TINY_COST:
        return False  # such as a channel's scale, which is not worth a launch
    # Reading a value back moves its size once if it is stored anyway, and else twice at most.
    reading_back = size if value.home else 1.5 * size
    return uses > 1 and (sum(recipe.inputs.values()) >= reading_back or recipe.cost > _SHARED_COST)


def _elements(value: Def, bounds: Bounds) -> int:
    return bounds.hint(symbolic.product(value.shape))


def _bytes(value: Def, bounds: Bounds) -> int:
    return _elements(value, bounds) * ELEMENT_BYTES[value.dtype]


def _find_homes(defs: list[Def]) -> None:
    for write in defs:
        if write.kind == "write" and write.place:
            memory, value = write.place.memory, write.operands[0]
            if memory.fresh and len(memory.writes) == 1 and value.shape == write.shape:
                value.home = value.home or write


def _count_uses(defs: list[Def], bounds: Bounds) -> tuple[dict[Def, int], dict[Def, bool]]:
    """How many ops use each value, and whether one repeats its elements, both through views."""
    uses: dict[Def, int] = {}
    broadcast: dict[Def, bool] = {}
    elements: dict[Def, int] = {}
    for value in reversed(defs):
        elements[value] = _elements(value, bounds)
        uses[value] = sum(uses[user] if user.kind == "view" else 1 for user in value.users)
        broadcast[value] = any(
            (user.kind == "view" and broadcast[user])
            or (user.kind not in ("pad", "cat") and elements[user] >= 2 * elements[value])
            for user in value.users
        )
    return uses, broadcast


def _recipe(value: Def, recipes: dict[Def, _Recipe], bounds: Bounds) -> _Recipe:
    if value.kind == "read" and value.place:
        writes, buffer = value.place.memory.writes, value.place.buffer
        later = bisect_right(writes, value.order)
        stored = symbolic.product(
            n for n, stride in zip(buffer.shape, buffer.strides) if stride != 0
        )
        size = bounds.hint(stored) * ELEMENT_BYTES[value.dtype]
        return _Recipe({value: size}, expires=writes[later] if later < len(writes) else INF)
    inputs: dict[Def, float] = {}
    parts = {operand: recipes[operand] for operand in value.operands}
    elements = _elements(value, bounds)
    for part in parts.values():
        for source, read in part.inputs.items():
            inputs[source] = max(
                inputs.get(source, 0), min(read, elements * ELEMENT_BYTES[source.dtype])
            )
    own = (
        0
        if value.kind in ("view", "constant", "scalar")
        else _COSTS.get(value.attributes.get("fn", ""), 1)
    )
    return _Recipe(
        inputs,
        own + sum(part.cost for part in parts.values()),
        1 + max((part.depth for part in parts.values()), default=0),
        min((part.expires for part in parts.values()), default=INF),
    )
