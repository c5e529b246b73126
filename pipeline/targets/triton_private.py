"""Triton's back end, from TTIR to a cubin. Every private name of Triton is used here.

The stages are run directly: `triton.compile` would hash the whole Triton library on first use, and
fail where its own cache cannot be written.
"""

import re
import shutil
import subprocess
import tempfile
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partialmethod
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import triton
from triton import knobs
from triton._C import libtriton
from triton._C.libtriton import get_cache_invalidating_env_vars, ir, passes
from triton.backends.compiler import GPUTarget, Language
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler.compiler import ASTSource, make_backend
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.autotuner import Autotuner
from triton.runtime.driver import driver
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction, create_function_from_signature
from triton.tools.tensor_descriptor import TensorDescriptor

from pipeline import forks
from pipeline.targets import early_start
from pipeline.targets.binary import Binary, Request
from pipeline.targets.cache import stamp
from pipeline.targets.target import describe

# Eager neither contracts a multiply with another op's add, nor flushes denormals.
_OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}

# ptxas 12.8 and 12.9 add 0 in place of a constant, if only one half of such a sum is used.
_PACKED_SUM = re.compile(r"\badd\.([su]16)x2\s+([^,]+),([^,]+),([^;]+);")
_TWO_SUMS = (
    r"{ .reg .b16 a<2>, b<2>; mov.b32 {a0, a1},\3; mov.b32 {b0, b1},\4; "
    r"add.\1 a0, a0, b0; add.\1 a1, a1, b1; mov.b32 \2, {a0, a1}; }"
)

# Triton releases Python's lock while it compiles, and takes locks of its own.
_lock = forks.waited_for(threading.RLock())


def fingerprint() -> str:
    """All that decides a binary, apart from the request."""
    variables = sorted(get_cache_invalidating_env_vars().items())
    groups = knobs.compilation, knobs.language, knobs.nvidia
    settings = {name: _setting(group, name) for group in groups for name in group.knob_descriptors}
    others = knobs.compilation.instrumentation_mode, knobs.runtime.override_arch
    # A hook may do anything to Triton's stages, so under one no two fingerprints are equal.
    hook = getattr(knobs.runtime, "add_stages_inspection_hook", None) and uuid.uuid4()
    edits = early_start.FINGERPRINT, _TWO_SUMS
    return repr((_build(), _OPTIONS, edits, variables, settings, others, hook))


def _setting(group: Any, name: str) -> Any:
    """A file that a setting names may be replaced. A tool is not run to ask for its version."""
    knob = group.knob_descriptors[name]
    is_tool = isinstance(knob, knobs.env_nvidia_tool)
    value = vars(group).get(name, knobs.getenv(knob.key)) if is_tool else getattr(group, name)
    if value and (is_tool or name.endswith("_path")):
        return stamp(shutil.which(value) or value)
    return value


@cache
def _build() -> Any:
    """Builds from source share a version, but not the sizes of their files."""
    backend = Path(triton.__file__).parent / "backends" / "nvidia"
    files = [Path(libtriton.__file__), backend / "compiler.py", *backend.glob("bin/ptxas*")]
    return triton.__version__, [path.stat().st_size for path in sorted(files)]


def _with_own_files(ttir: str) -> str:
    """Triton gives each line the file of the kernel's function, unless its location is a call."""
    files = dict(re.findall(r'^(#loc\d*) = loc\((".*"):\d+:\d+\)$', ttir, re.MULTILINE))
    if len(set(files.values())) < 2:
        return ttir
    named = re.compile(r'^(#loc\d*) = loc\((".*"\((#loc\d*)\))\)$', re.MULTILINE)
    own = re.findall(r"^  \}\) .* loc\((#loc\d*)\)$", ttir, re.MULTILINE)

    def as_call(found: re.Match[str]) -> str:
        is_call = found[3] in files and found[1] not in own
        return f"{found[1]} = loc(callsite({found[2]} at {found[3]}))" if is_call else found[0]

    return named.sub(as_call, ttir)


def _without_assembly_lines(ptx: str) -> str:
    """Triton 3.8 numbers the lines of a load's assembly as if they were the user's next lines."""
    assembly = r"(?s)// begin inline asm\n.*?// end inline asm"
    return re.sub(assembly, lambda found: re.sub(r"\n\t\.loc\t.*", "", found[0]), ptx)


@cache
def compiles_for(target: str) -> bool:
    """Asks the assembler, since LLVM ends the process on a GPU that it does not know."""
    assembler = get_ptxas(describe(target).capability).path
    return f"'{target}'" in subprocess.check_output([assembler, "--help"], text=True)


def _target(name: str) -> Any:
    return GPUTarget("cuda", describe(name).capability, describe(name).warp)


def _context(backend: Any) -> Any:
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    return context


def _prepared(request: Request) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """The parsed kernel, Triton's stages in order, and the metadata that they read and add to."""
    target = _target(request.target)
    backend = make_backend(target)
    given = dict(request.options or _OPTIONS)
    options = backend.parse_options({"num_warps": request.warps, **given})
    context = _context(backend)
    with tempfile.NamedTemporaryFile("w", suffix=".ttir", encoding="utf-8") as file:
        file.write(request.ttir if request.options else _with_own_files(request.ttir))
        file.flush()
        code = ir.parse_mlir_module(file.name, context)
    code.context = context

    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, Language.TRITON)
    del stages["ttir"]  # the clean-up of what Triton's own front end emits
    return code, stages, {"target": target, **vars(options)}


def ttgir_of(request: Request) -> str:
    """TritonGPU IR, in which each tensor has its layout over threads."""
    code, stages, metadata = _prepared(request)
    return stages["ttgir"](code, metadata).str_nodebug()


def compile_ttir(request: Request) -> Binary:
    """On invalid TTIR, Triton writes the details to stderr and raises a bare RuntimeError."""
    with _lock:
        return _compile_ttir(request)


def compile_with_second_try(request: Request) -> Binary:
    """For a process that does nothing else, since it may change Triton for a while.

    Triton's pass that removes layout conversions breaks a few valid kernels: it moves a use above
    its value. Without that pass they are slower, but right.
    """
    try:
        return compile_ttir(request)
    except RuntimeError as failure:
        if "PassManager" not in str(failure):
            raise
    from unittest.mock import patch  # which takes long to import

    with patch.object(passes.ttgpuir, "add_remove_layout_conversions", lambda _: None):
        return compile_ttir(request)


def _compile_ttir(request: Request) -> Binary:
    parsed, stages, metadata = _prepared(request)  # `parsed` keeps Triton's context alive
    code, made, waits = parsed, {}, describe(request.target).starts_early
    for name, stage in stages.items():
        code = stage(code, metadata)
        if name == "ptx":
            code = _PACKED_SUM.sub(_TWO_SUMS, _without_assembly_lines(code))
            code = code.encode("ascii", "replace").decode()  # ptxas refuses "é.py" in a comment
            code = early_start.wait_first(code, request.ttir, metadata["name"]) if waits else code
        made[name] = code
    if metadata["global_scratch_size"] or metadata["profile_scratch_size"]:
        raise RuntimeError("the kernel needs scratch memory, which launches do not provide")
    threads = metadata["num_warps"] * describe(request.target).warp
    return Binary(metadata["name"], made["ptx"], made["cubin"], threads, metadata["shared"], waits)


# Users' kernels. A JITFunction is a kernel, and an Autotuner wraps one.

KERNEL_CLASSES = JITFunction, InterpretedFunction  # every launch goes through their `run`


def split_autotuner(kernel: Any) -> tuple[Any, list[dict[str, Any]]]:
    """The `@triton.jit` function, and the keywords that each of its configs adds to a call."""
    if isinstance(kernel, Autotuner):
        return kernel.fn, [config.all_kwargs() for config in kernel.configs]
    return kernel, [{}]


def tuning_keys(kernel: Any) -> list[str]:
    """The parameters for each of whose values `@triton.autotune` times the configs anew."""
    return list(kernel.keys) if isinstance(kernel, Autotuner) else []


def current_target() -> str:
    return f"sm_{driver.active.get_current_target().arch}"


def descriptor(tensor: Any, block: tuple[int, ...]) -> Any:
    """A tensor descriptor for compiling a kernel, whose sizes and strides mean nothing."""
    return TensorDescriptor(tensor, list(block), [16] * (len(block) - 1) + [1], list(block))


def is_gluon(function: Any) -> bool:
    return function.is_gluon()


def constexpr_names(function: Any) -> set[str]:
    return {parameter.name for parameter in function.params if parameter.is_constexpr}


@contextmanager
def without_gpu(target: str) -> Iterator[None]:
    """Answers PyTorch, which asks for the current GPU to find out what a kernel writes."""
    saved = driver._active
    driver.set_active(SimpleNamespace(get_current_target=lambda: _target(target)))
    try:
        yield
    finally:
        driver.set_active(saved)


@contextmanager
def redirected_launches(wrap: Callable[[Any], Any]) -> Iterator[None]:
    """On this thread, `kernel[grid](...)` becomes `wrap(kernel)[grid](...)`."""
    thread, saved = threading.current_thread(), {k: k.run for k in (JITFunction, Autotuner)}

    def run(kernel: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is not thread or kwargs.get("warmup"):
            return original(kernel, *args, **kwargs)
        kwargs.pop("warmup", None)
        return wrap(kernel)[kwargs.pop("grid")](*args, **kwargs)

    for kind, original in saved.items():
        kind.run = partialmethod(run, original)
    try:
        yield
    finally:
        for kind, original in saved.items():
            kind.run = original


class _Specialised(NamedTuple):
    module: Any
    context: Any
    arguments: list[Any]  # of the entry function
    signature: dict[str, Any]  # of the parameters that are left
    warps: int
    options: tuple[tuple[str, int | None], ...]


def _specialise(
    function: Any, values: dict[str, Any], multiples: dict[str, int], target: str
) -> _Specialised:
    backend = make_backend(_target(target))
    bind = create_function_from_signature(function.signature, function.params, backend)
    bound, kinds, given = bind(**values)
    given.setdefault("debug", bool(function.debug or knobs.runtime.debug))
    options, signature, constexprs, claims = function._pack_args(backend, given, bound, kinds, None)
    for parameter in function.params:
        declines = parameter.do_not_specialize or parameter.do_not_specialize_on_alignment
        if multiples.get(parameter.name, 1) > 1 and not declines:
            claims[(parameter.num,)] = [["tt.divisibility", multiples[parameter.name]]]
    context = _context(backend)
    helpers = backend.get_codegen_implementation(options), backend.get_module_map()
    front_end = GluonASTSource if function.is_gluon() else ASTSource
    source = front_end(function, signature, constexprs, claims)
    module = source.make_ir(_target(target), options, *helpers, context)
    if not function.is_gluon():
        module = backend.make_ttir(module, {}, options, describe(target).capability)
    entry = module.get_function(module.get_entry_func_name())
    arguments = [entry.args(at) for at in range(entry.get_num_args())]
    left = {name: type for name, type in signature.items() if type != "constexpr"}
    settings = tuple(sorted({"num_stages": options.num_stages, **given}.items()))
    return _Specialised(module, context, arguments, left, options.num_warps, settings)


def user_ttir(
    function: Any, values: dict[str, Any], multiples: dict[str, int], target: str
) -> tuple[Request, dict[str, str]]:
    """Specialises a kernel as Triton would for a call with `values`, which may include options.

    `multiples` adds divisors of integers. Also gives the type of each parameter that is left.
    """
    made = _specialise(function, values, multiples, target)
    request = Request(_generic_text(made.module, made.context), made.warps, target, made.options)
    types = [str(argument.get_type()) for argument in made.arguments]
    return request, dict(zip(made.signature, types, strict=True))


class Survey(NamedTuple):
    written: frozenset[str]  # the parameters that the kernel may write through
    types: frozenset[str]  # of its arguments
    needs_scratch: bool  # memory, which only Triton's own launches provide


# What the ops that take a pointer do with it, by the last part of their names. Any other may write.
_READING = {"load", "descriptor_load", "descriptor_gather", "async_copy_global_to_local", "print"}
_DERIVING = {
    *("addptr", "splat", "broadcast", "expand_dims", "reshape", "trans", "bitcast", "select"),
    *("convert_layout", "make_tensor_descriptor", "make_tensor_ptr", "advance"),
}


def survey(function: Any, values: dict[str, Any], target: str) -> Survey:
    """What a kernel does in a call with `values`."""
    made = _specialise(function, values, {}, target)
    flows: dict[int, list[int]] = defaultdict(list)  # to each value from those it is made of
    ends: dict[int, tuple[list[int], list[int]]] = {}  # what each region takes, and what it yields
    stored: list[int] = []
    names: set[str] = set()

    def visit(op: Any) -> None:
        dialect, _, name = op.get_name().partition(".")
        names.add(name)
        operands = [op.get_operand(at).id() for at in range(op.get_num_operands())]
        results = [op.get_result(at).id() for at in range(op.get_num_results())]
        if dialect == "scf" and name in ("yield", "condition"):
            block = op.get_block()
            taken = [block.get_argument(at).id() for at in range(block.get_num_arguments())]
            ends[block.get_parent().id()] = taken, operands
        elif dialect == "scf":  # whose lists of values all line up at their ends
            regions = map(op.get_region, range(op.get_num_regions()))
            inner = [ends.get(region.id(), ([], [])) for region in regions]
            for sources in (operands, *(yielded for _, yielded in inner)):
                for sinks in (results, *(taken for taken, _ in inner)):
                    for source, sink in zip(sources[::-1], sinks[::-1]):
                        flows[sink].append(source)
        elif name in _DERIVING:
            flows[results[0]] += operands
        elif name not in _READING:
            stored.extend(operands)

    made.module.walk(visit)
    reached: set[int] = set()
    while stored:
        reached.add(value := stored.pop())
        stored += flows.pop(value, ())
    types = {argument.id(): str(argument.get_type()) for argument in made.arguments}
    pointers = [value for value, type in types.items() if type[0] == "!"]
    tensors = [name for name, type in made.signature.items() if str(type).startswith(("*", "tens"))]
    written = (name for name, value in zip(tensors, pointers, strict=True) if value in reached)
    return Survey(frozenset(written), frozenset(types.values()), "make_tensor_descriptor" in names)


def _generic_text(module: Any, context: Any) -> str:
    """A module in MLIR's generic form, which the interpreter can parse too.

    The bindings have no flag for that, but MLIR prints so whatever fails to verify.
    """
    build = ir.builder(context)
    type = build.get_function_ty([], [])
    invalid = build.get_or_insert_function(module, "invalid.", type, "private", False)
    invalid.add_entry_block()  # which lacks a terminator
    module.push_back(invalid)
    text = re.sub(r'\n *"tt\.func"[^\n]*"invalid\."(?s:.*?)\}\)[^\n]*', "", module.str(), count=1)
    lines = text.split("\n")
    # Our `tt` dialect has no properties. Both parsers take them among the attributes, which follow
    # an op's regions.
    for at, line in enumerate(lines):
        if found := re.fullmatch(r'( *)([^"]*"tt\.\w+"\([^)]*\)) <\{(.*?)\}>( .*)', line):
            indent, head, properties, rest = found.groups()
            head = indent + head
            if rest == " ({":
                lines[at], head = head + rest, indent + "})"
                at = next(end for end in range(at, len(lines)) if lines[end].startswith(head))
                rest = lines[at].removeprefix(head)
            rest = ", " + rest[2:] if rest.startswith(" {") else "}" + rest
            lines[at] = f"{head} {{{properties}{rest}"
    return "\n".join(lines)
