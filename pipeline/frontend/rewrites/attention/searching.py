"""Finds at run time between which positions a mask from data keeps anything.

Each condition that the mask joins by "and" gives a range of its own. One that compares a number of
the query with a number of the key, as packed documents do, is decided for whole blocks from their
extremes. Any other is tried at each score. Conditions on positions are left to `analysis/bands.py`.
"""

from collections.abc import Iterable, Iterator
from functools import partial, reduce
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true as proved

from pipeline.frontend.fx.nodes import fake_of, name_of
from pipeline.frontend.fx.registry import aten
from pipeline.frontend.rewrites.attention import masks
from pipeline.frontend.rewrites.attention.steps import Emit, positions
from pipeline.frontend.rules import attention as rules

_OPPOSITE = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt"}
_MIRRORED = {"eq": "eq", "lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}
_JOINS = {False: ("bitwise_and", "logical_and"), True: ("bitwise_or", "logical_or")}
_INTEGERS = (torch.int32, torch.int64)

Ends = list[Node]  # the first position and the end


def skipping(at: Emit, scores: Node, kept: Node, dims: Iterable[int]) -> Node:
    """The same scores, which a kernel visits only in a range along each of `dims`, -1 or -2."""
    for dim in dims:
        if ranges := list(_ranges(at, kept, False, positions(at, scores, dim), dim)):
            firsts, ends = zip(*ranges)
            first = reduce(partial(at, aten.maximum.default), firsts)
            end = reduce(partial(at, aten.minimum.default), ends)
            scores = at(rules.within, scores, first, end, dim)
    return scores


def _is_boolean(node: Any) -> bool:
    return isinstance(node, Node) and getattr(fake_of(node), "dtype", None) == torch.bool


def _ranges(at: Emit, mask: Any, is_negated: bool, where: Node, dim: int) -> Iterator[Ends]:
    name, rank = name_of(mask), fake_of(mask).ndim
    are_masks = all(map(_is_boolean, mask.args))
    if not masks.depends_on_data(mask):
        return
    if name in ("bitwise_not", "logical_not") and are_masks:
        yield from _ranges(at, mask.args[0], not is_negated, where, dim)
    elif name in ("expand", "alias") or (name in _JOINS[is_negated] and are_masks):
        for part in filter(_is_boolean, mask.args):
            yield from _ranges(at, part, is_negated, where, dim)
    elif name == "unsqueeze" and mask.args[1] % rank < rank - 2:
        for ends in _ranges(at, mask.args[0], is_negated, where, dim):
            yield [at(mask.target, end, mask.args[1] % rank - rank) for end in ends]
    elif compared := _comparison(mask, is_negated, dim):
        yield [at(rules.matched_range, *compared, where, dim, end) for end in (False, True)]
    else:
        kept = at(aten.logical_not.default, mask) if is_negated else mask
        yield [at(rules.kept_range, kept, where, dim, end) for end in (False, True)]


def _comparison(mask: Any, is_negated: bool, dim: int) -> tuple[Node, str, Node] | None:
    """Of integers, of which the first stays the same along `dim` and the second along the other."""
    name, fakes = name_of(mask), [fake_of(x) for x in mask.args if isinstance(x, Node)]
    if (
        name not in _OPPOSITE
        or [getattr(x, "dtype", None) in _INTEGERS for x in fakes] != [True] * 2
    ):
        return None

    def is_fixed(x: Any, dim: int) -> bool:
        return x.ndim < -dim or proved(x.size(dim) == 1)

    relation, (a, b) = _OPPOSITE[name] if is_negated else name, mask.args
    for fixed, how, other in [(a, relation, b), (b, _MIRRORED.get(relation), a)]:
        x, y = fake_of(fixed), fake_of(other)
        are_apart = is_fixed(x, dim) and is_fixed(y, -3 - dim) and not is_fixed(y, dim)
        if are_apart and how in _MIRRORED and x.dtype == y.dtype:
            return fixed, how, other
    return None
