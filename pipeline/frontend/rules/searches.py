"""The steps with which attention finds what a mask from data keeps, as `attention.py` has its own.

A comparison `a <relation> b` has a `b` that varies along `dim`, and an `a` that varies along the
other dimension of the scores. It is decided for whole blocks, from the extremes of both.
"""

from math import inf
from typing import Any

import torch

from pipeline import symbolic
from pipeline.dialects.graph import position
from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.positions import coordinate
from pipeline.frontend.building.tensor import Tensor
from pipeline.frontend.fx.registry import rule

_BLOCK = 32  # positions that a search decides together


def kept_range(kept: Any, at: Any, dim: int, is_end: bool) -> torch.Tensor:
    """The first of the positions `at` that a mask keeps, or the one after the last."""
    if is_end:
        return (kept * (at + 1)).amax(dim, keepdim=True)
    return at.where(kept, at.size(dim)).amin(dim, keepdim=True)


@rule(kept_range)
def _kept_range(g: Builder, kept: Tensor, at: Tensor, dim: int, is_end: bool) -> Tensor:
    if is_end:
        return kept.where(at + 1, 0).reduce("max", [dim], final=True)
    return kept.where(at, at.shape[dim]).reduce("min", [dim], final=True)


def matched_range(a: Any, relation: str, b: Any, at: Any, dim: int, is_end: bool) -> torch.Tensor:
    """The `kept_range` of a comparison. It may be wider."""
    return kept_range(getattr(torch, relation)(a, b), at, dim, is_end)


@rule(matched_range)
def _matched_range(
    g: Builder, a: Tensor, relation: str, b: Tensor, at: Tensor, dim: int, is_end: bool
) -> Tensor:
    may, size = _of_blocks(a, relation, b, dim, False), b.shape[dim]
    start = _starts(g, may, dim)
    if is_end:
        return _of_rows(may.where(start + _BLOCK, 0), "max", a, dim)
    return _of_rows(may.where(start, size), "min", a, dim)


def assured(mask: Any, a: Any, relation: str, b: Any, dim: int, is_negated: bool) -> torch.Tensor:
    """The `mask`, which is the comparison or its opposite.

    A kernel need not compute it in the first run of blocks where the comparison holds throughout.
    """
    return mask.clone()


@rule(assured)
def _assured(
    g: Builder, mask: Tensor, a: Tensor, relation: str, b: Tensor, dim: int, is_negated: bool
) -> Tensor:
    must, size = _of_blocks(a, relation, b, dim, True), b.shape[dim]
    start = _starts(g, must, dim)
    firsts = must.where(start, size)
    ends = (~must & (start > firsts.reduce("min", [dim], final=True))).where(start, size)
    first, end = (_of_rows(x, "min", a, dim) for x in (firsts, ends))
    at = coordinate(g, mask.shape, position(mask.ndim)[dim])
    is_open = (at < first.to(at.dtype)).apply("implied") | (at >= end.to(at.dtype)).apply("implied")
    return mask & is_open if is_negated else mask | ~is_open


def _extremes(x: Tensor, dim: int) -> list[Tensor]:
    if x.ndim < -dim or x.shape[dim] == 1:
        return [x, x]
    shape, (*index, lane), size = list(x.shape), position(x.ndim + 1), x.shape[dim]
    shape[dim] = symbolic.ceildiv(size, _BLOCK)
    index[dim] = symbolic.minimum(index[dim] * _BLOCK + lane, size - 1)
    blocks = x.view([*shape, _BLOCK], index)
    return [blocks.reduce(kind, -1).squeeze(-1) for kind in ("min", "max")]


def _of_blocks(a: Tensor, relation: str, b: Tensor, dim: int, is_for_all: bool) -> Tensor:
    """Whether the comparison can hold in a pair of blocks, or whether it must."""
    order = -1 if is_for_all else 1
    (a_low, a_high), (low, high) = _extremes(a, -3 - dim)[::order], _extremes(b, dim)[::order]
    holds = {"lt": a_low < high, "le": a_low <= high, "gt": a_high > low, "ge": a_high >= low}
    return holds["le"] & holds["ge"] if relation == "eq" else holds[relation]


def _starts(g: Builder, blocks: Tensor, dim: int) -> Tensor:
    return coordinate(g, blocks.shape, position(blocks.ndim)[dim] * _BLOCK).to(torch.int32)


def _of_rows(blocks: Tensor, kind: str, a: Tensor, dim: int) -> Tensor:
    """The "min" or the "max" along `dim`, for each position of `a` that a block stands for."""
    found, other = blocks.reduce(kind, [dim], final=True), -3 - dim
    if a.ndim < -other:
        return found
    shape, index = list(found.shape), list(position(found.ndim))
    shape[other], index[other] = a.shape[other], index[other] // _BLOCK
    return found.g.stored(found.view(shape, index))  # its readers need not divide their axis


def within(x: Any, first: Any, end: Any, dim: int) -> torch.Tensor:
    """Scores that are -inf outside a `kept_range`, which a kernel then need not visit."""
    return x.clone()


@rule(within)
def _within(g: Builder, x: Tensor, first: Tensor, end: Tensor, dim: int) -> Tensor:
    at = coordinate(g, x.shape, position(x.ndim)[dim])
    return ((at >= first.to(at.dtype)) & (at < end.to(at.dtype))).apply("implied").where(x, -inf)
