"""Computes small constants once, where each call would spend a launch on them.

A constant that a kernel reads is usually no such case: computed in that kernel, it costs less than
a load. So this takes what a library call reads, which must be in memory.
"""

import torch
from torch.fx import GraphModule, Node

from pipeline import torch_private
from pipeline.frontend.building.calls import is_library
from pipeline.frontend.fx.nodes import fake_of, is_aten, is_plain, is_view, readers
from pipeline.frontend.rewrites import evaluation

_MOST_BYTES = 1 << 20  # that one constant keeps allocated


def fold_constants(gm: GraphModule) -> None:
    constants: dict[Node, None] = {}
    for node in gm.graph.nodes:
        is_pure = node.op == "call_function" and evaluation.is_deterministic(node.target)
        if is_pure and all(source in constants for source in evaluation.sources(node)):
            constants[node] = None
    for node in [node for node in constants if _is_worth_folding(node)][::-1]:
        try:
            _fold(gm, node, evaluation.evaluate(evaluation.recipe(node)))
        except evaluation.NotConstant:
            continue
    for node in reversed(constants):
        if not node.users:
            gm.graph.erase_node(node)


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


def _fold(gm: GraphModule, node: Node, value: torch.Tensor) -> None:
    if value.stride() != fake_of(node).stride():
        return
    name = f"_folded_{node.name}"
    gm.register_buffer(name, value)
    with gm.graph.inserting_before(node):
        constant = gm.graph.get_attr(name)
    constant.meta["val"] = fake_of(node)
    node.replace_all_uses_with(constant)
