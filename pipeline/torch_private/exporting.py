"""The private names of PyTorch that only `export` needs."""

import logging
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo.convert_frame import compile_lock as compile_lock  # held while Dynamo traces
from torch._export.utils import _collect_all_valid_cia_ops, _get_decomp_for_cia
from torch._subclasses import FakeTensor as FakeTensor
from torch.export.dynamic_shapes import _combine_args, _tree_map_with_path
from torch.fx import Node

from pipeline.torch_private import python_text, pytree


def composite_decompositions() -> dict[Any, Callable[..., Any]]:
    """The ops that are defined by other ops. AOTAutograd expands them, but export must be told."""
    return {op: _get_decomp_for_cia(op) for op in _collect_all_valid_cia_ops()}


def keeping_copies() -> Any:
    """Export would put the source of `buffer.copy_(source)` in the buffer's place.

    That has other memory, may have another dtype or shape, and may be written later.
    """
    name = "_remove_unnecessary_copy_op_pass"
    return patch.object(torch.export.exported_program, name, lambda *unchanged: unchanged)


def quiet_failures() -> Any:
    """A fake op logs a traceback before it raises, even if the caller expects it to."""
    return patch.object(logging.getLogger(FakeTensor.__module__), "disabled", True)


def map_dynamic_shapes(
    function: Callable[[Any, Any], Any], module: Any, args: Any, kwargs: Any, shapes: Any
) -> Any:
    """Dynamic shapes in which each input has `function(input, its part of shapes)`."""
    inputs: Any = _combine_args(module, args, kwargs)
    if not shapes:
        return _tree_map_with_path(lambda _, x: function(x, None), inputs)
    if not isinstance(shapes, dict):
        inputs = type(shapes)(inputs.values())
    return _tree_map_with_path(lambda _, x, part: function(x, part), inputs, shapes)


def size_conditions(
    traced: torch.export.ExportedProgram, pinned: list[Node]
) -> tuple[tuple[set[str], str], ...]:
    """What an exported graph assumes of its sizes: each condition's symbols, and its Python.

    Tracing takes symbolic strides to be at least 2 as well, which matters for `pinned` inputs.
    """
    values = pytree.tree_leaves([node.meta.get("val") for node in traced.graph.nodes])
    mode = torch._guards.detect_fake_mode(values)
    env = mode and mode.shape_env
    if not env:
        return ()
    guards = [env.replace(guard.expr) for guard in env.guards]
    for size, declared in traced.range_constraints.items():
        for allowed in (declared, env.bound_sympy(size)):
            guards += [size >= allowed.lower] if allowed.lower.is_Integer else []
            guards += [size <= allowed.upper] if allowed.upper.is_Integer else []
    inputs = [node.meta.get("val") for node in traced.graph.find_nodes(op="placeholder")]
    sizes: list[Any] = [size for x in inputs if isinstance(x, torch.Tensor) for size in x.shape]
    sizes += [stride for node in pinned for stride in node.meta["val"].stride()]
    terms = [env.replace(size.node.expr) for size in sizes if isinstance(size, torch.SymInt)]
    guards += [term >= 2 for term in terms]
    return tuple(
        ({s.name for s in g.free_symbols}, python_text(g))
        for g in dict.fromkeys(guards)
        if g.free_symbols
    )


def transient_buffers(model: torch.nn.Module) -> frozenset[str]:
    """The names of those that are not persistent."""
    modules = model.named_modules(remove_duplicate=False)
    return frozenset(
        f"{prefix}.{name}".removeprefix(".")
        for prefix, module in modules
        for name in module._non_persistent_buffers_set
    )


def is_assignment(node: Node) -> bool:
    """Whether export added this copy for `self.buffer = new`. A model's own has another name."""
    return node.target is torch.ops.aten.copy_.default and node.name.startswith("copy__default")
