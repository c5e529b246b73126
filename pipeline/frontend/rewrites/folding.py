"""Computes small constants once, where each call would spend a launch on them.

A constant that a kernel reads is usually no such case: computed in that kernel, it costs less than
a load. So this takes what a library call reads, which must be in memory, and what a model builds
on the CPU and then copies to the GPU, which makes each call wait for the host.
"""

from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from typing import Any

import torch
from torch.fx import GraphModule, Node

from pipeline import torch_private
from pipeline.frontend.building.calls import is_library
from pipeline.frontend.fx.editing import insert, new_fake, replace
from pipeline.frontend.fx.nodes import calls_of, fake_of, is_aten, is_plain, is_view, readers
from pipeline.frontend.fx.registry import aten
from pipeline.frontend.rewrites import evaluation
from pipeline.frontend.rewrites.duplicates import merge_duplicates

# The bytes that one constant keeps allocated.
_MOST_BYTES = 1 << 20
_MOST_UPLOADED_BYTES = 16 << 20


def fold_constants(gm: GraphModule) -> None:
    _fold_all(gm, _is_worth_folding, lambda _, constant: constant)


def _fold_literals(gm: GraphModule) -> None:
    """A `torch.tensor(0.0)` that `where` chooses becomes a number, so that its mask is known."""
    for literal in calls_of(gm.graph, aten.lift_fresh_copy.default):
        node = next(filter(_is_upload, literal.users), literal)
        source, fake = literal.args[0], fake_of(node)
        is_chosen = {user.target for user in node.users} == {aten.where.self}
        value: Any = attrgetter(source.target)(gm) if source.op == "get_attr" else None
        is_known = type(value) is torch.Tensor and not value.is_meta and not value.ndim
        if is_chosen and is_known and value.is_floating_point():
            with torch_private.unset_fake_temporarily():
                number = value.item()
            settings = {"dtype": fake.dtype, "device": fake.device}
            replace(node, insert(node, aten.scalar_tensor.default, (number,), fake, **settings))
            if node is not literal and not literal.users:
                gm.graph.erase_node(literal)


def fold_uploads(gm: GraphModule) -> None:
    """Its readers get a copy, which they may write to or return. A kernel needs none in memory."""
    _fold_literals(gm)

    def copy(node: Node, constant: Node) -> Node:
        return insert(node, aten.clone.default, (constant,), fake_of(node))

    if any(map(_is_upload, gm.graph.find_nodes(op="call_function", target=aten._to_copy.default))):
        merge_duplicates(gm.graph)  # each layer may build the same mask
        _fold_all(gm, _is_upload, copy)


def _fold_all(
    gm: GraphModule, is_wanted: Callable[[Node], bool], use: Callable[[Node, Node], Node]
) -> None:
    """`use` gives the replacement of a node, from the node and its constant."""
    constants: dict[Node, None] = {}
    for node in gm.graph.nodes:
        is_pure = node.op == "call_function" and evaluation.is_deterministic(node.target)
        if is_pure and all(source in constants for source in evaluation.sources(node)):
            constants[node] = None
    for node in [node for node in constants if is_wanted(node)][::-1]:
        with suppress(evaluation.NotConstant):
            node.replace_all_uses_with(use(node, _constant(gm, node)))
    for node in reversed(constants):
        if not node.users:
            gm.graph.erase_node(node)


def _is_upload(node: Node) -> bool:
    if node.target is not aten._to_copy.default:
        return False
    source, fake = fake_of(node.args[0]), fake_of(node)
    is_copied = is_plain(fake) and source.is_cpu and not fake.is_cpu
    return is_copied and evaluation.is_static(fake) and fake.nbytes <= _MOST_UPLOADED_BYTES


def _is_worth_folding(node: Node) -> bool:
    fake = fake_of(node)
    if is_view(node) or not is_plain(fake) or not evaluation.is_static(fake):
        return False
    # Any other reader could return the constant, or write to it.
    only_library = {_only_reads(reader) for reader in readers(node)} == {True}
    return only_library and fake.nbytes <= _MOST_BYTES


def _only_reads(node: Node) -> bool:
    op = node.target
    return is_aten(op) and is_library(op) and not torch_private.is_mutating(op)


def _constant(gm: GraphModule, node: Node) -> Node:
    value, fake = evaluation.evaluate(evaluation.recipe(node)), fake_of(node)
    if value.stride() != fake.stride():
        raise evaluation.NotConstant
    name = f"_folded_{node.name}"
    gm.register_buffer(name, value)
    with gm.graph.inserting_before(node):
        constant = gm.graph.get_attr(name)
    constant.meta["val"] = new_fake(fake, fake.stride()) if _is_upload(node) else fake
    return constant
