"""Says why an op is left to PyTorch, where no rule has said so itself."""

import torch
from torch.fx import Node

from pipeline.frontend.building.pairs import is_complex
from pipeline.frontend.fx import dtypes
from pipeline.frontend.fx.nodes import fakes_in
from pipeline.frontend.fx.registry import COMPLEX_RULES, rule_for


def fallback_reason(node: Node, device: torch.device | None) -> str:
    """`device` is the one whose ops become kernels."""
    if device is None:
        return "where there is a GPU, PyTorch runs the ops on CPU tensors"
    if node.meta.get("unbacked_bindings"):
        return "the size of its result depends on the data"
    results, inputs = fakes_in(node), fakes_in(node.all_input_nodes)
    for tensor in (x for x in (*results, *inputs) if isinstance(x, torch.Tensor)):
        if tensor.layout != torch.strided or tensor.is_nested:
            return "kernels take only dense tensors"
        if tensor.dtype.to_real() not in dtypes.IN_KERNELS:
            return f"kernels do not compute in {tensor.dtype}"
        is_number = tensor.is_cpu and not tensor.ndim and all(tensor is not x for x in results)
        if tensor.device != device and not is_number:
            return f"it has a tensor on {tensor.device}, and this graph's kernels run on {device}"
    if any(map(is_complex, (*results, *inputs))) and not rule_for(node.target, COMPLEX_RULES):
        return "the compiler has no rule for it on complex numbers"
    if rule_for(node.target) is None:
        return "the compiler has no rule for it"
    return "its rule does not cover these arguments"
