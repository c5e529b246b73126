"""Finds at run time between which positions a mask from data keeps anything.

Each condition that the mask joins by "and" gives a range of its own. One that compares a number of
the query with a number of the key, as packed documents do, is decided for whole blocks from their
extremes, and is not computed in the blocks that it keeps whole. Any other is tried at each score.
Conditions on positions are left to `analysis/bands.py`.
"""

from collections.abc import Iterable, Iterator
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true as proved

from pipeline.frontend.fx.editing import insert, traced
from pipeline.frontend.fx.nodes import fake_of, name_of
from pipeline.frontend.fx.registry import aten
from pipeline.frontend.rewrites.attention import masks
from pipeline.frontend.rewrites.attention.steps import Emit, positions
from pipeline.frontend.rules import searches as rules

_OPPOSITE = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt"}
_MIRRORED = {"eq": "eq", "lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}
_JOINS = {False: ("bitwise_and", "logical_and"), True: ("bitwise_or", "logical_or")}
_INTEGERS = (torch.int32, torch.int64)


class _Condition(NamedTuple):
    """A mask keeps only where this holds."""

    mask: Any
    is_negated: bool = False
    added: tuple[int, ...] = ()  # the dimensions that it is then unsqueezed at, from the last


def skipping(at: Emit, scores: Node, kept: Node, dims: Iterable[int]) -> Node:
    """The same scores, which a kernel visits only in a range along each of `dims`, -1 or -2."""
    for dim in dims:
        where = positions(at, scores, dim)
        if ranges := [_range(at, each, where, dim) for each in _conditions(_Condition(kept))]:
            firsts, ends = zip(*ranges)
            first = reduce(partial(at, aten.maximum.default), firsts)
            end = reduce(partial(at, aten.minimum.default), ends)
            scores = at(rules.within, scores, first, end, dim)
        note_comparisons(kept, dim)
    return scores


def note_comparisons(kept: Node, dim: int) -> None:
    """Those of a mask that a kernel will sweep along `dim`, for `assure_comparisons`."""
    for mask, is_negated, _ in _conditions(_Condition(kept)):
        mask.meta["swept"] = {*mask.meta.get("swept", ()), (dim, is_negated)}


def assure_comparisons(graph: Graph) -> None:
    """Comes after all `skipping`, since the attention of several layers may read one mask."""
    for mask in [node for node in graph.nodes if "swept" in node.meta]:
        for dim, is_negated in sorted(mask.meta.pop("swept")):
            if compared := _comparison(mask, is_negated, dim):
                args, users = (mask, *compared, dim, is_negated), list(mask.users)
                new = insert(mask, rules.assured, args, traced(mask, rules.assured, args, {}))
                mask.append(new)
                for user in users:
                    user.replace_input_with(mask, new)


def _is_boolean(node: Any) -> bool:
    return isinstance(node, Node) and getattr(fake_of(node), "dtype", None) == torch.bool


def _conditions(whole: _Condition) -> Iterator[_Condition]:
    """The parts that it joins by "and", as far as they depend on data."""
    mask, is_negated, added = whole
    name, rank = name_of(mask), fake_of(mask).ndim
    are_masks = all(map(_is_boolean, mask.args))
    if not masks.depends_on_data(mask):
        return
    if name in ("bitwise_not", "logical_not") and are_masks:
        yield from _conditions(_Condition(mask.args[0], not is_negated, added))
    elif name in ("expand", "alias") or (name in _JOINS[is_negated] and are_masks):
        for part in filter(_is_boolean, mask.args):
            yield from _conditions(whole._replace(mask=part))
    elif name == "unsqueeze" and (dim := mask.args[1] % rank - rank) < -2:
        yield from _conditions(_Condition(mask.args[0], is_negated, (dim, *added)))
    else:
        yield whole


def _range(at: Emit, condition: _Condition, where: Node, dim: int) -> list[Node]:
    """The first position and the end."""
    mask, is_negated, added = condition
    if compared := _comparison(mask, is_negated, dim):
        search = partial(at, rules.matched_range, *compared)
    else:
        kept = at(aten.logical_not.default, mask) if is_negated else mask
        search = partial(at, rules.kept_range, kept)
    unsqueezed = partial(reduce, partial(at, aten.unsqueeze.default), added)
    return [unsqueezed(search(where, dim, is_end)) for is_end in (False, True)]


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
