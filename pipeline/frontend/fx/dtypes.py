"""PyTorch's dtypes as MLIR types."""

import torch

# Those of `dialects.base.ELEMENT_BYTES` can be in kernels; the rest only pass between calls.
NAMES = {
    torch.bool: "i1",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.uint8: "ui8",
    torch.uint16: "ui16",
    torch.uint32: "ui32",
    torch.uint64: "ui64",
    torch.float8_e4m3fn: "f8E4M3FN",
    torch.float8_e5m2: "f8E5M2",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.complex64: "complex<f32>",
    torch.complex128: "complex<f64>",
}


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
