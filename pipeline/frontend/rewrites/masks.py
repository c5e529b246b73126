"""Proves that an attention mask keeps every score, or exactly the causal ones."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from pipeline import torch_private
from pipeline.frontend.fx.nodes import fake_of
from pipeline.frontend.fx.writes import Writes
from pipeline.frontend.rewrites import affine, evaluation

# Added to a score, anything up to this leaves it a weight of exactly zero.
_DROPS = -1e38


class Pattern(Enum):
    FULL = auto()
    CAUSAL = auto()


def pattern_of(mask: Node, writes: Writes) -> Pattern | None:
    """By analysis if that decides it, which is quick and holds at any size, or by evaluation."""
    try:
        steps = evaluation.recipe(mask)
        if any(map(writes.writers, steps)):
            return None
        if isinstance(fact := _analysed(steps), affine.Choice):
            return _pattern_of_fact(fact)
        values = evaluation.evaluate(steps)
    except evaluation.NotConstant:
        return None
    with torch_private.unset_fake_temporarily():
        return _pattern_of_values(values)


def _keeps(x: Any, is_boolean: bool) -> Any:
    return x if is_boolean else x == 0


def _drops(x: Any, is_boolean: bool) -> Any:
    return x == 0 if is_boolean else x <= _DROPS


def _analysed(steps: Sequence[Node]) -> affine.Fact | None:
    known: dict[int, affine.Known] = {}

    def on_op(op: Any, args: Any, kwargs: Any) -> Any:
        out = op(*args, **kwargs)
        if isinstance(out, Tensor):
            facts = torch_private.pytree.tree_map_only(Tensor, lambda x: known.get(id(x), x), args)
            if fact := affine.fact_of(op, facts, kwargs, out):
                known[id(out)] = affine.Known(out, fact)
        return out

    with fake_of(steps[-1]).fake_mode, torch_private.enable_python_dispatcher():
        result = known.get(id(evaluation.replay(steps, fake_of, on_op)))
    return result.fact if result else None


def _pattern_of_fact(fact: affine.Choice) -> Pattern | None:
    is_boolean, yes, no = isinstance(fact.yes, bool), fact.yes, fact.no
    if _keeps(yes, is_boolean) and _keeps(no, is_boolean):
        return Pattern.FULL
    if len(fact.conditions) != 1:
        return None
    (line,) = fact.conditions
    if _keeps(no, is_boolean):
        line, yes, no = line.scaled(-1, -1), no, yes
    is_lower = line.slopes[-2:] == (1, -1) and not any(line.slopes[:-2])
    is_causal = is_lower and statically_known_true(line.start == 0)
    return (
        Pattern.CAUSAL if is_causal and _keeps(yes, is_boolean) and _drops(no, is_boolean) else None
    )


def _pattern_of_values(mask: Tensor) -> Pattern | None:
    is_boolean = mask.dtype == torch.bool
    kept = _keeps(mask, is_boolean)
    if kept.all():
        return Pattern.FULL
    if mask.ndim < 2 or 1 in mask.shape[-2:]:  # broadcast, it is no triangle
        return None
    lower = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).tril()
    dropped = _drops(mask if is_boolean else mask.float(), is_boolean)
    return Pattern.CAUSAL if torch.where(lower, kept, dropped).all() else None
