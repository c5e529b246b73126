"""Splits a joint graph into forward and backward, and so decides what is saved between them.

PyTorch's min-cut partitioner does that, once it is told which ops our kernels fuse and which of
those are cheap to compute again.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.utils.checkpoint import CheckpointPolicy

from pipeline import cost
from pipeline.frontend import fx_compile, rewrites
from pipeline.frontend.building.calls import is_library
from pipeline.frontend.fx.nodes import calls_of, is_random, packet_of, results, storages
from pipeline.frontend.fx.registry import aten, prims, rule_for
from pipeline.frontend.importer.conjugates import compute_conjugates
from pipeline.frontend.rewrites.duplicates import merge_duplicates
from pipeline.frontend.rewrites.training import batch_normalized
from pipeline.frontend.rules.searches import assured
from pipeline.frontend.training import random, statistics
from pipeline.frontend.training.gates import drop_needless_ties
from pipeline.frontend.training.saved import Unsaved, save_old_values, separate_gradients
from pipeline.options import Options
from pipeline.targets.target import describe
from pipeline.torch_private import autograd

_VIEWS = {
    *(aten.view, aten._unsafe_view, aten.alias, aten.detach, aten.squeeze, aten.unsqueeze),
    *(aten.t, aten.transpose, aten.permute, aten.expand, aten.as_strided),
    *(aten.slice, aten.select, aten.split, aten.split_with_sizes, aten.unbind),
    *(aten.view_as_real, aten.view_as_complex),
}
# Besides the ops that PyTorch tags as pointwise. The partitioner itself keeps long reductions.
_CHEAP = {
    *(aten._to_copy, prims.convert_element_type, aten.copy, aten.lift_fresh_copy, aten.fill),
    *(aten.empty, aten.zeros, aten.ones, aten.full, aten.scalar_tensor, aten.arange, prims.iota),
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like),
    *(aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full),
    *(aten.sum, aten.mean, aten.amax, aten.amin, aten.any, aten.var, aten.var_mean),
    *(aten.index, aten.gather, aten.triu, aten.tril, aten.constant_pad_nd, aten.flip),
    *(aten.gelu, aten.silu, aten.mish, aten.softplus, aten.elu, aten.leaky_relu, aten.glu),
    *(aten.hardtanh, aten.hardswish, aten.hardsigmoid, aten.threshold, aten.masked_fill),
    *(aten._conj_physical, aten.native_dropout_backward, random.seeded, operator.getitem),
    *(statistics.softmax_from, statistics.normalized, batch_normalized, assured),
}


def partition(
    options: Options, captured: Graph, joint: GraphModule, inputs: Any, **settings: Any
) -> tuple[GraphModule, GraphModule]:
    drop_needless_ties(joint.graph)
    output_count = settings["num_fwd_outputs"]
    unsaved = Unsaved.of(joint.graph, output_count, autograd.weights_of(joint.graph, captured))
    compute_conjugates(joint.graph)  # so that no such view is saved
    merge_duplicates(joint.graph)
    device = fx_compile.main_device(joint)
    if has_kernels := fx_compile.has_kernels_on(device, options):
        random.split_seeds(joint, device)
    rewrites.for_training(joint, options)
    if has_kernels:
        statistics.split_statistics(joint.graph, device)
        _bound_weights(joint, cost.longest_nested_row(describe(fx_compile.target_of(device))))
    nodes = [node for node in joint.graph.nodes if node.op == "call_function"]
    cheap = {packet_of(node) for node in nodes if _is_cheap(node)}
    fused = cheap | {packet_of(node) for node in nodes if rule_for(node.target)}
    unsaved.spare_copies(joint.graph)
    unsaved.spare_partly_read(joint.graph)
    views = _VIEWS
    if storages(calls_of(joint.graph, aten.as_strided.default)) & unsaved.memory:
        # What is saved may be a copy, which lies elsewhere in its storage.
        cheap, views = cheap - {aten.as_strided}, views - {aten.as_strided}
    _save_between_checkpoints(joint.graph)
    config, changes = autograd.functorch_config, dict[str, Any](cse=False)
    if drawn := [node for node in nodes if _draws(node)]:
        # Under a memory budget the partitioner would draw them again, and get other numbers.
        for node in drawn:
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
        changes["activation_memory_budget"] = max(config.activation_memory_budget, 1e-9)
    with config.patch(changes), autograd.partitioner_ops(fused, cheap, views):
        graphs = autograd.min_cut_partition(joint, inputs, **settings)
    save_old_values(*graphs, output_count, unsaved.copied)
    separate_gradients(graphs[1])
    graphs[0].meta["shown"] = output_count
    graphs[0].meta["borrowed"] = unsaved.borrowed(graphs[0].graph, output_count)
    for graph in graphs:
        rewrites.after_partition(graph, options)
    return graphs


def _save_between_checkpoints(joint: Graph) -> None:
    """Has a checkpoint start from saved tensors, even from views of an earlier one's results.

    The partitioner marks only the tensor that a checkpoint takes, and never saves a view. It would
    run the whole row of checkpoints again at once.
    """
    ends = set()
    for node in filter(_is_repeated, joint.nodes):
        pending = node.all_input_nodes
        while pending:
            source = pending.pop()
            if _is_repeated(source) and source.meta["ac_graph_id"] < node.meta["ac_graph_id"]:
                ends.add(source)
            if packet_of(source) in _VIEWS or source.target is operator.getitem:
                pending += source.all_input_nodes[:1]
    for node in {*ends, *(pick for end in ends for _, pick in results(end))}:
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _is_repeated(node: Node) -> bool:
    policies = CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE
    return "ac_graph_id" in node.meta and node.meta.get("recompute") in policies


def _bound_weights(joint: GraphModule, longest: int) -> None:
    """Guards that a weight of symbolic length stays short enough for a program to hold a row.

    A norm's backward pass can then sum its weight's gradient in the one pass over the rows.
    """
    values = (node.meta.get("val") for node in joint.graph.find_nodes(op="placeholder"))
    floats = [x for x in values if isinstance(x, torch.Tensor) and x.is_floating_point()]
    widths = {str(x.shape[-1]) for x in floats if x.ndim > 1}
    for weight in floats:
        if weight.ndim == 1 and str(weight.shape[0]) in widths:
            guard_or_false(weight.shape[0] <= longest)


def _draws(node: Node) -> bool:
    target = node.target
    return target is random.new_seed or (is_random(target) and not is_library(target))


def _is_cheap(node: Node) -> bool:
    if packet_of(node) in _VIEWS or packet_of(node) in _CHEAP:
        return True
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_pointwise and not is_random(node.target) and rule_for(node.target) is not None
