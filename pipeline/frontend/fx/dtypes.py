"""PyTorch's dtypes as MLIR types."""

import torch

from pipeline.dialects.base import ELEMENT_BYTES
from pipeline.runtime.tensors import DTYPES

NAMES = {dtype: name for name, dtype in DTYPES.items()}
# The others only pass between calls.
IN_KERNELS = {dtype for dtype, name in NAMES.items() if name in ELEMENT_BYTES}


def compute_type(dtype: torch.dtype) -> torch.dtype:
    """The type in which eager computes an op on `dtype`: float32 for every narrower float."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def extreme(dtype: torch.dtype, highest: bool) -> float:
    """The largest or smallest value."""
    if dtype == torch.bool:
        return highest
    if dtype.is_floating_point:
        return float("inf" if highest else "-inf")
    return torch.iinfo(dtype).max if highest else torch.iinfo(dtype).min


def identity(dtype: torch.dtype, kind: str) -> float:
    """What a reduction by "sum", "prod", "max" or "min" starts from."""
    return {"sum": 0, "prod": 1}.get(kind, extreme(dtype, highest=kind == "min"))
