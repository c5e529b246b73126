"""Proves that an attention mask keeps every score, the causal ones, or some of each row."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true as proved

from pipeline import ir, torch_private
from pipeline.analysis.positions import Fact, Positions
from pipeline.dialects.graph import position
from pipeline.frontend.fx.editing import emit
from pipeline.frontend.fx.nodes import fake_of, fakes_in, hint_of, is_plain, leaves, packet_of
from pipeline.frontend.fx.registry import aten, rule_for
from pipeline.frontend.fx.writes import Writes
from pipeline.frontend.importer import Importer
from pipeline.frontend.rewrites import evaluation
from pipeline.symbolic import Expr

# Added to a score, anything up to this leaves it a weight of exactly zero.
_DROPS = -1e38
_CONVERTED = -6e4  # PyTorch gives cuDNN the lowest float16 for the False of a boolean mask
_LONGEST_RECIPE = 256  # nodes


class Pattern(Enum):
    FULL = auto()
    CAUSAL = auto()


def pattern_of(mask: Node, writes: Writes | None) -> Pattern | None:
    """By analysis if that decides it, which is quick and holds at any size, or by evaluation."""
    try:
        steps = evaluation.recipe(mask)
        if writes and any(map(writes.writers, steps)):
            return None
        if (fact := _analysed(*_recorded(steps))) and (
            found := _pattern_of_fact(fact, fake_of(mask))
        ):
            return found
        values = evaluation.evaluate(steps)
    except evaluation.NotConstant:
        return None
    with torch_private.unset_fake_temporarily():
        return _pattern_of_values(values)


def from_positions(mask: Node) -> list[Node]:
    """The steps of a matrix that is made from positions and from far smaller tensors, in order."""
    fake = fake_of(mask)
    if not is_plain(fake) or fake.ndim < 2 or not all(map(hint_of, fake.stride()[-2:])):
        return []
    steps, pending, size = set[Node](), {mask}, hint_of(fake.size(-2)) * hint_of(fake.size(-1))
    while pending and len(steps) < _LONGEST_RECIPE:
        pending.remove(node := max(pending))
        if evaluation.is_deterministic(node.target) and rule_for(node.target):
            steps.add(node)
            pending.update(evaluation.sources(node))
        elif any(2 * hint_of(x.numel()) >= size for x in fakes_in(node) if is_plain(x)):
            return []
    has_positions = any(packet_of(step) in (aten.arange, aten.tril, aten.triu) for step in steps)
    return sorted(steps) if has_positions and not pending else []


def depends_on_data(mask: Node) -> bool:
    try:
        return not evaluation.recipe(mask)
    except evaluation.NotConstant:
        return True


def unexpanded(x: Any) -> Node:
    return unexpanded(x.args[0]) if x.target is aten.expand.default else x


def hiding_limit(mask: Node) -> float:
    """Up to which the numbers of an added mask hide their scores, however large those are."""
    source = unexpanded(mask)
    *_, (_, origin) = source.meta.get("source_fn_stack") or [(None, None)]
    is_converted = origin is torch.nn.functional.scaled_dot_product_attention
    return _CONVERTED if is_converted and source.target is aten.where.self else _DROPS


def outweighed(at: Callable[..., Any], mask: Node) -> Node:
    """Where an added mask hides a score, given the greatest number of its row."""
    shared = unexpanded(mask)
    top = at(aten._to_copy.default, at(aten.amax.default, shared, [-1], True), dtype=torch.float32)
    return at(aten.lt.Tensor, shared, at(aten.add.Tensor, top, hiding_limit(mask)))


def with_infinities(mask: Node, before: Node) -> Node:
    """An added mask whose lowest numbers are -inf, if each row keeps a score that outweighs them.

    A kernel can then skip their blocks.
    """
    if "keeps_each_row" not in mask.meta:  # every layer may ask
        mask.meta["keeps_each_row"] = _keeps_each_row(mask)
    if not mask.meta["keeps_each_row"]:
        return mask
    is_low = emit(before, aten.le.Scalar, mask, hiding_limit(mask))
    return emit(before, aten.masked_fill.Scalar, mask, is_low, -torch.inf)


def _keeps_each_row(mask: Node) -> bool:
    """False too if it has no such number. It must be in a functional graph."""
    try:
        steps = evaluation.recipe(mask)
        numbers = (x for step in steps for x in leaves(step.args) if isinstance(x, int | float))
        if not any(-torch.inf < number <= hiding_limit(mask) for number in numbers):
            return False
        fact = _analysed(*_recorded(steps))
        if fact and _keeps_diagonal(fact, fake_of(mask)):
            return True
        values = evaluation.evaluate(steps)
    except evaluation.NotConstant:
        return False
    with torch_private.unset_fake_temporarily():
        return bool((values == 0).any(-1).all())


def _keeps_diagonal(fact: Fact, mask: Tensor) -> bool:
    if mask.ndim < 2 or not proved(mask.size(-2) <= mask.size(-1)):
        return False
    *_, row, column = position(mask.ndim)
    margins = [margin.substitute({str(column): row}).constant for margin in fact.margins]
    if None in margins:
        return False
    return (fact.yes if all((margin or 0) >= 0 for margin in margins) else fact.no) == 0


def _keeps(x: Any, is_boolean: bool) -> Any:
    return x if is_boolean else x == 0


def _drops(x: Any, is_boolean: bool) -> Any:
    return x == 0 if is_boolean else x <= _DROPS


def _recorded(steps: Sequence[Node]) -> tuple[Graph, Node]:
    """The ATen ops that the steps come to, and the node of their result."""
    graph, nodes = Graph(), dict[int, Node]()

    def added(node: Node, fake: Any) -> Node:
        node.meta["val"], nodes[id(fake)] = fake, node
        return node

    def node_of(fake: Tensor) -> Node:
        return nodes.get(id(fake)) or added(graph.placeholder(f"unknown{len(nodes)}"), fake)

    def on_op(op: Any, args: Any, kwargs: Any) -> Any:
        out = op(*args, **kwargs)
        if isinstance(out, Tensor):
            operands = torch_private.pytree.tree_map_only(Tensor, node_of, (args, kwargs))
            added(graph.call_function(op, *operands), out)
        return out

    with fake_of(steps[-1]).fake_mode, torch_private.enable_python_dispatcher():
        result = node_of(evaluation.replay(steps, fake_of, on_op))
    graph.output(())
    return graph, result


def _analysed(graph: Graph, mask: Node) -> Fact | None:
    with ir.session():
        importer = Importer(GraphModule({}, graph), fake_of(mask).device, _no_subgraph)
        importer.run()
        value = importer.values[mask].value
        return Positions(importer.function).facts.get(value)


def _no_subgraph(_: GraphModule) -> Any:
    raise evaluation.NotConstant


def _pattern_of_fact(fact: Fact, mask: Tensor) -> Pattern | None:
    is_boolean = mask.dtype == torch.bool
    yes, no = (x.constant if isinstance(x, Expr) else x for x in fact[:2])
    if _keeps(yes, is_boolean) and _keeps(no, is_boolean):
        return Pattern.FULL
    if len(fact.margins) != 1 or mask.ndim < 2 or None in (yes, no):
        return None
    (margin,), (*_, row, column) = fact.margins, position(mask.ndim)
    if _keeps(no, is_boolean):
        margin, yes, no = -margin - 1, no, yes
    is_causal = margin == row - column and _keeps(yes, is_boolean) and _drops(no, is_boolean)
    return Pattern.CAUSAL if is_causal else None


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
