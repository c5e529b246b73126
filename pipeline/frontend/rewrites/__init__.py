"""Rewrites of FX graphs that make library calls faster, or spare them work.

`before_tracing` sees Dynamo's graph, in which attention has no kernel yet. The others see a
functional ATen graph. Where they replace a node, the replacement keeps its fake tensor, so that
the views traced on it, and the strides of the graph's outputs, stay right.
"""

from collections.abc import Sequence

import torch
from torch.fx import GraphModule, Node

from pipeline.frontend import fx_compile
from pipeline.frontend.rewrites import standalone
from pipeline.frontend.rewrites.alignment import align_products
from pipeline.frontend.rewrites.attention import fuse_attention
from pipeline.frontend.rewrites.attention.arguments import simplify_attention
from pipeline.frontend.rewrites.attention.decoding import split_attention
from pipeline.frontend.rewrites.attention.steps import Policy
from pipeline.frontend.rewrites.channels_last import use_channels_last
from pipeline.frontend.rewrites.convolutions import embed_patches, lines_as_images, split_biases
from pipeline.frontend.rewrites.counters import gather_counters
from pipeline.frontend.rewrites.duplicates import merge_duplicates
from pipeline.frontend.rewrites.epilogues import (
    fuse_activations,
    join_residuals,
    split_matrix_biases,
)
from pipeline.frontend.rewrites.folding import fold_constants, fold_uploads
from pipeline.frontend.rewrites.freezing.batch_norms import fold_batch_norms
from pipeline.frontend.rewrites.freezing.siblings import join_siblings
from pipeline.frontend.rewrites.freezing.split import split
from pipeline.frontend.rewrites.freezing.windows import lay_out_windows
from pipeline.frontend.rewrites.products import choose_products
from pipeline.frontend.rewrites.training import recompute_relu_masks, slim_max_pools
from pipeline.options import Options
from pipeline.runtime.folding import Folding
from pipeline.targets.target import describe


def before_tracing(gm: GraphModule) -> None:
    if simplify_attention(gm.graph):
        gm.recompile()


def for_training(joint: GraphModule, options: Options) -> None:
    """Before the graph is partitioned, so that what is saved suits the backward pass too."""
    fold_uploads(joint)
    _fuse_attention(joint, options)
    if _suits_gpu_libraries(joint):
        recompute_relu_masks(joint.graph)
        slim_max_pools(joint.graph)
        gather_counters(joint.graph)
        _arrange_library_calls(joint, _target_of(joint))


def after_partition(gm: GraphModule, options: Options) -> None:
    """For the forward graph or the backward one. Only now is it known what each must store."""
    _choose_products(gm, _target_of(gm), options, _suits_gpu_libraries(gm))
    gm.recompile()


def for_inference(
    gm: GraphModule, options: Options, weights: Sequence[Node] = ()
) -> Folding | None:
    """With the option "freezing" the graph may take other arguments, which the result describes."""
    merge_duplicates(gm.graph)  # such as each layer's conversion of one mask
    fold_uploads(gm)
    if options.freezing:
        fold_batch_norms(gm.graph, weights)
    _fuse_attention(gm, options)
    if _suits_gpu_libraries(gm):
        _arrange_library_calls(gm, _target_of(gm), options)
        fuse_activations(gm.graph)
        join_residuals(gm.graph)
        gather_counters(gm.graph)
    else:
        _choose_products(gm, _target_of(gm), options, False)
    return _fold(gm, options, weights)


def for_export(
    gm: GraphModule,
    target: str,
    options: Options,
    weights: Sequence[Node],
    is_standalone: bool = False,
) -> Folding | None:
    """An exported program is for a GPU wherever it was traced, but must be right on any device.

    One that `is_standalone` is for C, which has no library but cuBLAS.
    """
    simplify_attention(gm.graph, is_exported=True)
    fold_uploads(gm)
    if options.freezing or is_standalone:
        merge_duplicates(gm.graph)  # so that siblings read one node, and layers one mask
    if options.freezing:
        fold_batch_norms(gm.graph, weights)
    policy = Policy(options.products, fx_compile.main_device(gm), is_exported=True)
    if is_standalone:
        standalone.open_calls(gm.graph, policy)
    if _is_on_one_device(gm):
        fuse_attention(gm, policy)
        _arrange_library_calls(gm, target, options)
    if is_standalone:
        standalone.generate_products(gm.graph, policy.device)
        fuse_activations(gm.graph)
    return _fold(gm, options, weights)


def _fold(gm: GraphModule, options: Options, weights: Sequence[Node]) -> Folding | None:
    """Comes last, to take in what the other rewrites do to weights."""
    folding = None
    if options.freezing:
        join_siblings(gm.graph, weights)
        lay_out_windows(gm.graph, weights)
        folding = split(gm.graph, weights)
    fold_constants(gm)
    return folding


def _suits_gpu_libraries(gm: GraphModule) -> bool:
    return fx_compile.main_device(gm).type == "cuda" and _is_on_one_device(gm)


def _is_on_one_device(gm: GraphModule) -> bool:
    """Whether all that matters is on the main device. An op on any other would be PyTorch's."""
    values = [node.meta.get("val") for node in gm.graph.nodes]
    floats = [x for x in values if isinstance(x, torch.Tensor) and x.is_floating_point()]
    devices = {x.device for x in floats if x.ndim and not x.is_meta}
    return devices == {fx_compile.main_device(gm)}


def _target_of(gm: GraphModule) -> str:
    return fx_compile.target_of(fx_compile.main_device(gm))


def _fuse_attention(gm: GraphModule, options: Options) -> None:
    if fx_compile.has_kernels_on(device := fx_compile.main_device(gm), options):
        is_wanted = options.products == "generate" or _suits_gpu_libraries(gm)
        fuse_attention(gm, Policy(options.products if is_wanted else "library", device))


def _choose_products(gm: GraphModule, target: str, options: Options, is_for_gpu: bool) -> None:
    """The interpreter is far slower than any library, so it runs a product only if it is told."""
    device = fx_compile.main_device(gm)
    is_told = options.products == "generate" and fx_compile.has_kernels_on(device, options)
    if is_for_gpu or is_told:
        split_attention(gm.graph, options.products)
        choose_products(gm.graph, device, describe(target), options.products)


def _arrange_library_calls(gm: GraphModule, target: str, options: Options | None = None) -> None:
    """With `options`, it first takes the products that kernels will run out of the library's."""
    embed_patches(gm.graph)
    lines_as_images(gm.graph)
    use_channels_last(gm.graph, describe(target))
    if options:
        _choose_products(gm, target, options, True)
    split_biases(gm.graph)
    split_matrix_biases(gm.graph)
    align_products(gm.graph)
