"""Triton's back end, from TTIR to a cubin. Every private name of Triton is used here.

The stages are run directly: `triton.compile` would hash the whole Triton library on first use, and
fail where its own cache cannot be written.
"""

import tempfile
from typing import Any

import triton
from triton import knobs
from triton._C.libtriton import get_cache_invalidating_env_vars, ir
from triton.backends.compiler import GPUTarget, Language
from triton.compiler.compiler import make_backend

from pipeline.targets.binary import Binary, Request
from pipeline.targets.gpu import MAX_EARLY_PROGRAMS, WARP, describe

# Eager neither contracts a multiply with another op's add, nor flushes denormals.
_OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
_WAIT = f"""{{
    .reg .u32 programs, count;
    .reg .pred few;
    griddepcontrol.wait;
    mov.u32 programs, %nctaid.x;
    mov.u32 count, %nctaid.y;
    mul.lo.u32 programs, programs, count;
    mov.u32 count, %nctaid.z;
    mul.lo.u32 programs, programs, count;
    setp.le.u32 few, programs, {MAX_EARLY_PROGRAMS};
    @few griddepcontrol.launch_dependents;
}}
"""


def fingerprint() -> str:
    """All that decides a binary, apart from the request."""
    settings = sorted(get_cache_invalidating_env_vars().items())
    tools = [knobs.getenv(f"TRITON_{t}_PATH") for t in ("PTXAS", "PTXAS_BLACKWELL", "LIBDEVICE")]
    return repr((triton.__version__, _OPTIONS, _WAIT, settings, tools, knobs.nvidia.ptxas_options))


def _wait_first(ptx: str) -> str:
    """Makes the kernel wait for the one before it, and then let the next one be launched.

    That hides the gap between two kernels. Nothing is read or written before the wait.
    """
    start = ptx.index("\n{\n", ptx.index(".visible .entry")) + 3
    return ptx[:start] + _WAIT + ptx[start:]


def compile_ttir(request: Request) -> Binary:
    """On invalid TTIR, Triton writes the details to stderr and raises a bare RuntimeError."""
    target = GPUTarget("cuda", describe(request.target).capability, WARP)
    backend = make_backend(target)
    options = backend.parse_options({"num_warps": request.warps, **_OPTIONS})
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    with tempfile.NamedTemporaryFile("w", suffix=".ttir", encoding="utf-8") as file:
        file.write(request.ttir)
        file.flush()
        code = ir.parse_mlir_module(file.name, context)
    code.context = context

    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, Language.TRITON)
    del stages["ttir"]  # the clean-up of what Triton's own front end emits
    metadata, made = {"target": target, **vars(options)}, {}
    for name, stage in stages.items():
        code = stage(code, metadata)
        if name == "ptx" and describe(request.target).starts_early:
            code = _wait_first(code)
        made[name] = code
    if metadata["global_scratch_size"] or metadata["profile_scratch_size"]:
        raise RuntimeError("the kernel needs scratch memory, which launches do not provide")
    threads = metadata["num_warps"] * WARP
    return Binary(metadata["name"], made["ptx"], made["cubin"], threads, metadata["shared"])
