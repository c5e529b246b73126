"""Moves what depends on weights alone out of a graph, which takes the results as new arguments."""

import json
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch.fx import Graph, Node

from pipeline.frontend.building.calls import literal
from pipeline.frontend.fx.nodes import (
    fake_of,
    fakes_in,
    is_plain,
    is_view,
    map_leaves,
    readers,
    results,
    storages,
)
from pipeline.frontend.fx.registry import rule_for
from pipeline.frontend.fx.strides import is_distinct
from pipeline.frontend.fx.writes import Writes
from pipeline.frontend.rewrites.freezing.constants import constants, op_of
from pipeline.runtime.folding import Call, Folding, Recipe
from pipeline.torch_private import higher_order_name

# A result may be only so much larger than its weights. So quantised weights stay quantised.
_MOST_GROWTH, _SPARE_BYTES = 1.5, 256 << 10


def split(graph: Graph, weights: Sequence[Node]) -> Folding | None:
    """None if there is nothing to fold, and then the graph keeps its arguments."""
    writes = Writes(graph)
    known = constants(graph, weights, writes)
    folded, remaining = _divide(graph, known, writes)
    if not folded:
        return None
    numbers = {node: at for at, node in enumerate(graph.find_nodes(op="placeholder"))}
    recipes, first = [], next(iter(graph.nodes))
    for steps in _groups(folded):
        sources = [x for step in steps for x in step.all_input_nodes if x in numbers]
        sources, outputs = list(dict.fromkeys(sources)), [x for x in steps if x in folded]
        recipes.append((_recipe(sources, steps, outputs), sources, outputs))
    for node in (node for _, _, outputs in recipes for node in outputs):
        with graph.inserting_before(first):
            argument = graph.placeholder(f"folded_{node.name}")
        argument.meta["val"] = fake_of(node)
        node.replace_all_uses_with(argument)
    for node in sorted(known - remaining - numbers.keys(), reverse=True):
        graph.erase_node(node)
    # A launch asks for a writable address, which would count as a write to the weight.
    watched = storages([sources for _, sources, _ in recipes])
    shared, passed = [], []
    for node in numbers:
        if node in known and not node.users:
            graph.erase_node(node)
        elif node in known and storages(node) & watched and not writes.has_identity(node):
            shared.append(node)
        else:
            passed.append(node)
    for node in shared[::-1]:
        argument.append(node)
    return Folding(
        tuple((recipe, tuple(numbers[x] for x in sources)) for recipe, sources, _ in recipes),
        tuple(numbers[node] for node in shared),
        tuple(numbers[node] for node in passed),
    )


def _divide(graph: Graph, known: set[Node], writes: Writes) -> tuple[set[Node], set[Node]]:
    """Of the constants that the graph reads: those to fold, and those that it goes on computing."""
    sources: dict[Node, frozenset[Node]] = {}
    for node in sorted(known):
        own = [node] if node.op == "placeholder" else []
        sources[node] = frozenset(own).union(*map(sources.__getitem__, node.all_input_nodes))
    folded, remaining, expanding = set[Node](), set[Node](), set[Node]()
    for node in sorted(known, reverse=True):
        if node.op == "placeholder" or all(x in known and x not in remaining for x in node.users):
            continue
        # The kernel that expands a weight does the steps before that, too, at no cost.
        if not expanding.isdisjoint(node.users) and _is_cheap(node):
            expanding.add(node)
        elif sources[node] and _can_be_argument(node, writes):
            limit = _MOST_GROWTH * sum(fake_of(x).nbytes for x in sources[node]) + _SPARE_BYTES
            (folded if fake_of(node).nbytes <= limit else expanding).add(node)
        if node not in folded:
            remaining.add(node)
    return folded, remaining


def _is_alias(node: Any) -> bool:
    return is_view(node.args[0] if node.target is operator.getitem else node)


def _is_cheap(node: Node) -> bool:
    """Whether a kernel that reads `node` can compute it too, with no reduction."""
    if _is_alias(node):
        return True
    result, *operands = fakes = [fake_of(x) for x in (node, *node.all_input_nodes)]
    is_fusible = bool(rule_for(op_of(node))) and all(map(is_plain, fakes))
    return is_fusible and all(x.numel() <= result.numel() for x in operands)


def _can_be_argument(node: Node, writes: Writes) -> bool:
    """It must have memory of its own, which never reaches the caller, as it may through a loop."""
    fake = fake_of(node)
    if not is_plain(fake) or _is_alias(node) or writes.has_identity(node) or not is_distinct(fake):
        return False
    return not any(higher_order_name(reader.target) for reader in readers(node))


def _groups(folded: set[Node]) -> Iterator[list[Node]]:
    """The steps that compute `folded`, in groups that share nothing but weights."""
    steps = _reach(folded, lambda node: (x for x in node.all_input_nodes if x.op != "placeholder"))
    taken: set[Node] = set()
    for first in sorted(folded):
        if first not in taken:
            group = _reach({first}, lambda node: steps & {*node.all_input_nodes, *node.users})
            taken |= group
            yield sorted(group)


def _reach(start: set[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found, pending = set(start), list(start)
    while pending:
        new = set(neighbours(pending.pop())) - found
        found |= new
        pending += new
    return found


def _encoded(step: Node) -> str:
    operands = {x: {"operand": at} for at, x in enumerate(step.all_input_nodes)}
    arguments = step.args, step.kwargs
    return json.dumps(map_leaves(arguments, lambda x: operands.get(x) or literal(x)))


def _recipe(sources: list[Node], steps: list[Any], outputs: list[Node]) -> Recipe:
    numbers, calls = {node: at for at, node in enumerate(sources)}, []
    count = len(sources)
    for step in steps:
        if step.target is operator.getitem:
            numbers[step] = numbers[step.args[0]] + step.args[1]
            continue
        fakes = fakes_in(step)
        for at, pick in results(step):
            fakes[at] = fake_of(pick)
        encoded = _encoded(step)
        operands = tuple(numbers[operand] for operand in step.all_input_nodes)
        layouts = ((tuple(x.shape), x.stride(), str(x.dtype).removeprefix("torch.")) for x in fakes)
        calls.append(Call(str(op_of(step)), encoded, operands, tuple(layouts)))
        numbers[step], count = count, count + len(fakes)
    return Recipe(len(sources), tuple(calls), tuple(numbers[node] for node in outputs))
