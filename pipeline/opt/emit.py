"""`--emit`: from IR at any level to its kernels' TTIR, TritonGPU IR, PTX or cubin."""

from pipeline import ir
from pipeline.errors import InternalError
from pipeline.lower_to_ttir import limit_registers
from pipeline.opt import diagnostics
from pipeline.opt.diagnostics import Diagnostic, Failure
from pipeline.pass_manager.base import Pass
from pipeline.passes.order import graph_passes, kernel_passes, remaining_kernel_passes
from pipeline.targets.binary import Request

_TRITON_DEFAULT_WARPS = 4


def remaining_passes(module: ir.Module, target: str) -> list[Pass]:
    """The default pipeline, from the level of the module's least lowered part."""
    if any(op.name.startswith("graph.") for op in ir.walk(module.operation)):
        return graph_passes(target) + kernel_passes(target)
    kernels = ir.top_level(module, "kern.func")
    return remaining_kernel_passes(kernels, target) if kernels else []


def kernel_modules(module: ir.Module, name: str | None, only_one: bool) -> list[ir.Module]:
    """Each chosen `tt.func` in a module of its own, which is what Triton takes."""
    functions = ir.top_level(module, "tt.func")
    names = ", ".join(ir.get(function, "sym_name") for function in functions)
    chosen = [f for f in functions if name in (None, ir.get(f, "sym_name"))]
    if not functions:
        raise Failure(Diagnostic("the input has no kernel to emit"))
    if not chosen:
        raise Failure(Diagnostic(f"no kernel is named '{name}'; the kernels are {names}"))
    if only_one and len(chosen) > 1:
        raise Failure(Diagnostic(f"a cubin holds one kernel; choose with --kernel from {names}"))
    modules = [ir.new_module(function) for function in chosen]
    for alone in modules:
        ir.put(alone.operation, **dict(module.operation.attributes.items()))
        limit_registers(*ir.ops(alone.body))
    return modules


def compiled(alone: ir.Module, form: str, target: str) -> bytes:
    """What Triton makes of a kernel. The `form` is "ttgir", "ptx" or "cubin"."""
    from pipeline.targets import cubin, triton_private  # these load Triton

    (function,) = ir.ops(alone.body)
    warps = ir.get(function, "kern.warps", _TRITON_DEFAULT_WARPS)
    request = Request(ir.text(alone, locations=True), warps, target)
    try:
        binary = cubin.compile_one(request)  # for "ttgir" too, since this explains a failure
    except InternalError as error:
        raise Failure(diagnostics.at(function, str(error))) from None
    if form == "ttgir":
        return triton_private.ttgir_of(request).encode()
    return binary.cubin if form == "cubin" else binary.ptx.encode()
