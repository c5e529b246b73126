"""Merges the nodes of a joint graph that compute the same, so that it is saved only once.

The partitioner's own pass for this imports all of Inductor, which takes longer than a compile.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from pipeline.frontend.editing import replace
from pipeline.torch_private import pytree

_TAGS = ("recompute", "ac_graph_id")  # of checkpointing


def merge_duplicates(graph: Graph) -> None:
    returned = {_storage(node.meta.get("val")) for node in graph.output_node().all_input_nodes}
    returned.discard(None)
    seen: dict[Any, Node] = {}
    moved: dict[Any, torch.Tensor] = {}  # for the storage of a dropped fake, the fake that stays

    def relocate(fake: Any) -> Any:
        kept = moved.get(_storage(fake))
        if kept is None or kept.dtype != fake.dtype:
            return fake
        return kept.as_strided(fake.shape, fake.stride(), fake.storage_offset())

    for node in list(graph.nodes):
        schema = getattr(node.target, "_schema", None)
        if schema is not None and schema.is_mutable:
            seen.clear()
        fakes = pytree.tree_leaves(node.meta.get("val"))
        if any(_storage(fake) in moved for fake in fakes):  # a view must stay one of its base
            node.meta["val"] = map_aggregate(node.meta["val"], relocate)
        if not _is_pure(node) or returned & set(map(_storage, fakes)):
            continue
        # Unlike equality, the text tells 1 from 1.0 and 0.0 from -0.0.
        key = node.target, repr((node.args, node.kwargs)), *map(node.meta.get, _TAGS)
        first = seen.setdefault(key, node)
        if first is not node:
            for old, new in zip(fakes, pytree.tree_leaves(first.meta["val"])):
                if _storage(old) not in (None, _storage(new)):
                    moved[_storage(old)] = new
            replace(node, first)


def _storage(fake: Any) -> torch.UntypedStorage | None:
    strided = isinstance(fake, torch.Tensor) and fake.layout == torch.strided
    return fake.untyped_storage() if strided else None


def _is_pure(node: Any) -> bool:
    if node.meta.get("val") is None or node.meta.get("unbacked_bindings"):
        return False
    if getattr(node.target, "namespace", None) not in ("aten", "prims"):
        return node.target is operator.getitem
    is_random = torch.Tag.nondeterministic_seeded in node.target.tags
    return not is_random and not node.target._schema.is_mutable
