"""Guards that Dynamo leaves out, without which a graph would run on what it was not made for."""

from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource, GradSource, is_from_optimizer_source
from torch._guards import TracingContext
from torch.fx import GraphModule

from pipeline.torch_private import is_dense


def guard_modules() -> None:
    """Has Dynamo's new guards check each module's tensors and hooks in every call.

    To save 0.7 us a tensor, they would miss a new hook, and a weight that gets other strides,
    another dtype or another device, as from `to`.
    """
    torch._dynamo.config.skip_tensor_guards_with_matching_dict_tags = False
    torch._dynamo.config.skip_nnmodule_hook_guards = False


def guard_layouts(gm: GraphModule) -> None:
    """Dynamo checks only that an optimizer's tensors are the same objects, and have gradients."""
    if not TracingContext.try_get():
        return
    for node in gm.graph.find_nodes(op="placeholder"):
        source = getattr(node.meta.get("grapharg"), "source", None)
        is_gradient = isinstance(source, GradSource) and is_from_optimizer_source(source)
        if source and is_gradient and is_dense(node.meta["grapharg"].example):
            install_guard(source.make_guard(GuardBuilder.TENSOR_MATCH))
    own = list(filter(is_dense, [*gm.parameters(), *gm.buffers()]))

    def build(builder: Any, _: Any) -> None:
        guards: Any = torch._C._dynamo.guards.TensorGuards
        check = guards(*own, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        reason = ["the sizes, strides, dtypes and devices of the graph's own tensors"]
        builder.guard_manager.root.add_lambda_guard(lambda _: check(*own), reason, None)

    if own:
        install_guard(GlobalStateSource().make_guard(build))


def guard_forward_mode() -> bool:
    """Whether inputs may be dual tensors. Dynamo compiles again when the answer changes."""
    if TracingContext.try_get():
        install_guard(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))
    return torch.autograd.forward_ad._current_level >= 0


def keep_graphs_in_order() -> None:
    """Has Dynamo try a function's graphs from the oldest on, and not from the last one used."""
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]
