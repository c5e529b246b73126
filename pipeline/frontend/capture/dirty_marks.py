"""Keeps the effect of `ctx.mark_dirty` in a user's `autograd.Function`, which Dynamo drops."""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from pipeline import torch_private
from pipeline.frontend.fx.writes import Writes
from pipeline.torch_private import autograd
from pipeline.torch_private.function_wiring import identity


def keep_dirty_marks(gm: GraphModule) -> None:
    """Gives an input that a user's `Function` marks dirty the history of that function's result."""
    if not autograd.has_traced(torch.autograd.function.FunctionCtx.mark_dirty):
        return
    for module in gm.modules():
        if isinstance(module, GraphModule):
            for node in list(module.graph.nodes):
                if torch_private.higher_order_name(node.target) == "autograd_function_apply":
                    _write_back(node, getattr(module, node.args[0].target))
            module.recompile()


def _write_back(call: Node, forward: GraphModule) -> None:
    """An input that is both written and returned must be dirty."""
    graph, written = call.graph, Writes(forward.graph).written_inputs()
    given = zip(forward.graph.find_nodes(op="placeholder"), call.args[2:])
    dirty = {identity(x): operand for x, operand in given if x in written}
    returned: Any = forward.graph.output_node().args[0]
    for at, result in enumerate(returned[0]):
        if tensor := dirty.get(identity(result)):
            for taken in [user for user in call.users if user.args[1:] == (at,)]:
                taken.replace_all_uses_with(tensor)  # type: ignore[arg-type]
            with graph.inserting_before(call.next):
                taken = graph.call_function(operator.getitem, (call, at))
                graph.call_method("copy_", (tensor, graph.call_method("clone", (taken,))))
