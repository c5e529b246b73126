"""Merges the nodes of a graph that compute the same, so that it is computed and saved only once.

The partitioner's own pass for this imports all of Inductor, which takes longer than a compile.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from pipeline.frontend.fx.editing import replace
from pipeline.frontend.fx.nodes import fakes_in, is_random, storage_of
from pipeline.frontend.fx.writes import Writes
from pipeline.torch_private import is_mutating

_TAGS = ("recompute", "ac_graph_id")  # of checkpointing


def merge_duplicates(graph: Graph) -> None:
    writes = Writes(graph)
    seen: dict[Any, Node] = {}
    moved: dict[Any, torch.Tensor] = {}  # for the storage of a dropped fake, the fake that stays

    def relocate(fake: Any) -> Any:
        kept = moved.get(storage_of(fake))
        if kept is None or kept.dtype != fake.dtype:
            return fake
        return kept.as_strided(fake.shape, fake.stride(), fake.storage_offset())

    for node in list(graph.nodes):
        fakes = fakes_in(node)
        if any(storage_of(fake) in moved for fake in fakes):  # a view must stay one of its base
            node.meta["val"] = map_aggregate(node.meta["val"], relocate)
        if not _is_pure(node) or writes.has_identity(node):
            continue
        # Unlike equality, the text tells 1 from 1.0 and 0.0 from -0.0.
        key = node.target, repr((node.args, node.kwargs)), *map(node.meta.get, _TAGS)
        first = seen.setdefault(key, node)
        if first is not node and writes.may_change(node.all_input_nodes, first, before=node):
            seen[key] = node
        elif first is not node:
            for old, new in zip(fakes, fakes_in(first)):
                if storage_of(old) not in (None, storage_of(new)):
                    moved[storage_of(old)] = new
            replace(node, first)


def _is_pure(node: Any) -> bool:
    if node.meta.get("val") is None or node.meta.get("unbacked_bindings"):
        return False
    if getattr(node.target, "namespace", None) not in ("aten", "prims"):
        return node.target is operator.getitem
    return not is_random(node.target) and not is_mutating(node.target)
