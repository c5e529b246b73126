"""Turns an `ExportedProgram` back into a module and an example, to be traced like any other.

So it gets graphs for sizes of 0 and 1 too, and can leave the meta device.
"""

import inspect
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind
from torch.fx import GraphModule

from pipeline.frontend.export.sizes import Example
from pipeline.frontend.fx.nodes import example_of, fake_of, map_leaves
from pipeline.torch_private import pytree


def module_and_example(traced: ExportedProgram) -> tuple[torch.nn.Module, Example]:
    module, structure = traced.module(), traced.call_spec.in_spec
    pairs = zip(traced.graph_signature.input_specs, traced.graph.find_nodes(op="placeholder"))
    fakes = [
        spec.arg.value if isinstance(spec.arg, ConstantArgument) else fake_of(node)
        for spec, node in pairs
        if spec.kind == InputKind.USER_INPUT
    ]
    args, kwargs = pytree.tree_unflatten(map(_example, fakes), structure)
    positional, keywords = _nested(structure, (_dynamic(traced, fake) for fake in fakes))
    shapes = inspect.signature(module.forward).bind(*positional, **keywords).arguments
    return module, Example(args, kwargs, dict(shapes))


def _example(fake: Any) -> Any:
    if not isinstance(fake, torch.Tensor):
        return example_of(fake)
    shape, strides = ([*map(example_of, sizes)] for sizes in (fake.shape, fake.stride()))
    return torch.empty_strided(shape, strides, dtype=fake.dtype, device=fake.device)  # type: ignore[arg-type]


def _dynamic(traced: ExportedProgram, fake: Any) -> Any:
    """Only the ranges. The module asserts how its sizes are related, and tracing sees that."""
    if isinstance(fake, torch.Tensor):
        return [_dynamic(traced, size) or Dim.STATIC for size in fake.shape]
    if not isinstance(fake, torch.SymInt) or fake.node.expr.is_number:
        return None
    size = fake.node.expr
    limits = traced.range_constraints.get(size) or fake.node.shape_env.bound_sympy(size)
    ends = {"min": limits.lower, "max": limits.upper}
    return Dim.AUTO(**{end: int(value) for end, value in ends.items() if value.is_Integer})


def _nested(structure: Any, parts: Iterator[Any]) -> Any:
    """As `dynamic_shapes` nests them, where a list stands for any class of a user's."""
    if structure.is_leaf():
        return next(parts)
    children = [_nested(child, parts) for child in structure.children()]
    if structure.type not in pytree.BUILTIN_TYPES:
        return children
    return pytree.SUPPORTED_NODES[structure.type].unflatten_fn(children, structure.context)


def leave_meta(module: GraphModule, device: torch.device) -> None:
    """A graph that was traced on the meta device names it in its ops."""

    def moved(value: Any) -> Any:
        return device if isinstance(value, torch.device) and value.type == "meta" else value

    for name, child in module.named_children():
        if isinstance(child, GraphModule):  # which the user's program has too
            setattr(module, name, child := deepcopy(child))
            leave_meta(child, device)
    for node in module.graph.nodes:
        node.args, node.kwargs = map_leaves((node.args, node.kwargs), moved)
    module.recompile()
