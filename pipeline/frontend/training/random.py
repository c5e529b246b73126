"""Splits the random ops of a graph into one seed and pure functions of it.

The backward graph can then draw the same numbers again, from the saved seed alone. A graph without
gradients is split in the same way, so that checkpointing may run one in place of the other.
"""

from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.checkpoint import CheckpointPolicy

from pipeline.frontend.building.builder import SEED_RANGE, Builder
from pipeline.frontend.building.tensor import Tensor
from pipeline.frontend.fx import dtypes
from pipeline.frontend.fx.editing import insert, replace
from pipeline.frontend.fx.nodes import calls_of, is_backward, packet_of, results
from pipeline.frontend.fx.registry import aten, rule, rule_for

# Ops that take nothing but a shape and a type from their first operand.
_LIKE = {
    *(aten.rand_like, aten.randn_like, aten.randint_like, aten.random, aten.uniform),
    *(aten.normal_functional, aten.log_normal, aten.exponential, aten.geometric, aten.cauchy),
}
_RANDOM = {*_LIKE, aten.rand, aten.randn, aten.randint, aten.normal, aten.bernoulli}


def new_seed(device: torch.device) -> torch.Tensor:
    return torch.randint(*SEED_RANGE, (), device=device)


def seeded(op: Any, seed: torch.Tensor, number: int, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    """`op`, drawing from the stream `number` of `seed`. This body runs if the op's rule refuses."""
    with torch.random.fork_rng([seed.device] if seed.is_cuda else []):
        gpus = torch.cuda.default_generators
        generator = gpus[seed.device.index] if seed.is_cuda else torch.default_generator
        generator.manual_seed((int(seed) + number) % 2**63)
        return op(*args, **kwargs)


@rule(new_seed)
def _new_seed(g: Builder, device: torch.device) -> Tensor:
    return g.new_seed()


@rule(seeded)
def _seeded(g: Builder, op: Any, seed: Tensor, number: int, *args: Any, **kwargs: Any) -> Any:
    function = rule_for(op)
    assert function is not None
    g.given_stream = seed, number
    try:
        return function(g, *args, **kwargs)
    finally:
        g.given_stream = None


def split_seeds(gm: GraphModule, device: torch.device) -> None:
    """Rewrites the forward ops on `device`. One in the backward graph draws anew on every run."""
    graph = gm.graph
    for node in calls_of(graph, torch.ops.higher_order.invoke_subgraph):
        split_seeds(getattr(gm, node.args[0].target), device)
    for node in calls_of(graph, aten.native_dropout.default):
        if not is_backward(node):
            _split_dropout(node, device)
    seed = None
    for number, node in enumerate([node for node in graph.nodes if _is_fused(node, device)], 1):
        fake = node.meta["val"]
        if seed is None:
            seed = insert(node, new_seed, (device,), fake.new_empty((), dtype=torch.int64))
            seed.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        args = node.args
        is_mask = node.target is aten.bernoulli.p
        if is_mask or node.target is aten.bernoulli.Tensor or packet_of(node) in _LIKE:
            args = (_template(node, args[0], args[0].meta["val"]), *args[1:])
        drawn = insert(node, seeded, (node.target, seed, number, *args), fake, **node.kwargs)
        if not (is_mask and _fills_counters(fake)):
            drawn.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
        replace(node, drawn)


def _is_fused(node: Node, device: torch.device) -> bool:
    if packet_of(node) not in _RANDOM or not rule_for(node.target):
        return False
    fake = node.meta["val"]
    is_real = fake.dtype in dtypes.NAMES and not fake.is_complex()
    uses_default = node.kwargs.get("generator") is None
    return fake.device == device and is_real and uses_default and not is_backward(node)


def _fills_counters(fake: torch.Tensor) -> bool:
    """Whether rows hold whole runs of the generator, so that drawing again beats reading back."""
    steps = zip(fake.shape, fake.stride())
    return any(statically_known_true((step == 1) & (size % 4 == 0)) for size, step in steps)


def _template(before: Node, source: Node, fake: torch.Tensor) -> Node:
    """An empty tensor of the shape of `source`, which does not keep that one alive."""
    sizes = [
        size if isinstance(size, int) else insert(before, aten.sym_size.int, (source, dim), size)
        for dim, size in enumerate(fake.shape)
    ]
    empty, settings = fake.new_empty(fake.shape), {"dtype": fake.dtype, "device": fake.device}
    return insert(before, aten.empty.memory_format, (sizes,), empty, **settings)


def _split_dropout(node: Any, device: torch.device) -> None:
    (x, p, train), (result, kept) = node.args, node.meta["val"]
    if result.device != device or train is False or not (isinstance(p, float) and 0 < p < 1):
        return
    if not result.is_floating_point():
        return
    mask = insert(node, aten.bernoulli.p, (_template(node, x, kept), 1 - p), kept)
    scaled = insert(node, aten.native_dropout_backward.default, (x, mask, 1 / (1 - p)), result)
    for number, pick in results(node):
        replace(pick, (scaled, mask)[number])
    node.graph.erase_node(node)
