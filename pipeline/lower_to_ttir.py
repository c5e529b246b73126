"""Lowers each tiled kernel, with its indices lowered, to Triton IR.

Each value gets exactly the shape of the tile axes that it varies along, and is broadcast only where
it meets a value that varies along more. A uniform value stays a scalar.

    %lane = kern.lane {axis = 0}           %lane = tt.make_range : tensor<128xi32>
    %i = arith.addi %base, %lane     ->    %i = arith.addi (tt.splat %base), %lane
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline import ir, symbolic
from pipeline.analysis.runs import broken_runs
from pipeline.analysis.uniformity import UNIFORM, Axes, Uniformity
from pipeline.dialects import graph, kern, tt
from pipeline.dialects.base import is_float
from pipeline.pass_manager.base import KernelPass
from pipeline.scalar_code.combiners import combine
from pipeline.scalar_code.indexing import compare
from pipeline.targets.target import DEFAULT, Target

# Of Triton's `MemSemantic`, `MemSyncScope` and `EvictionPolicy`.
_RELAXED, _DEVICE_SCOPE, _EVICT_FIRST = 1, 1, 2


@dataclass(frozen=True)
class LowerToTtir(KernelPass):
    """Replaces each tiled `kern.func` by a `tt.func`."""

    name = "lower-to-ttir"
    target: Target = DEFAULT

    def run_on_kernel(self, kernel: ir.Op) -> None:
        if not kern.is_tiled(kernel):
            raise ir.error(kernel, "must be tiled before it is lowered")
        Lowering(kernel, self.target).run()
        ir.erase(kernel)


def limit_registers(function: ir.Op) -> None:
    """Triton reads a function's limit from its module, which must hold no other."""
    if registers := ir.get(function, "kern.registers"):
        ir.put(function.parent, **{"ttg.maxnreg": _i32(registers)})


def _i32(number: int) -> Any:
    return ir.mlir.IntegerAttr.get(ir.type_("i32"), number)


def _element(value: ir.Value) -> str:
    return ir.type_of(value).replace("!kern.", "!tt.")


class Lowering:
    """`lowered` holds, for each value, its new one and the axes that this has."""

    def __init__(self, kernel: ir.Op, target: Target) -> None:
        self.kernel, self.target, self.launch = kernel, target, kern.launch_of(kernel)
        self.varies, self.tile = Uniformity(kernel), self.launch.tile
        self.build = ir.Builder(kernel, kernel.location)
        self.broken = broken_runs(kernel, self.varies)
        self.lowered: dict[ir.Value, tuple[ir.Value, Axes]] = {}
        self.ahead: dict[ir.Value, ir.Value] = {}  # the sums that an earlier one has taken along

    def run(self) -> None:
        kernel, arguments = self.kernel, list(ir.body(self.kernel).arguments)
        types = [ir.type_(_element(argument)) for argument in arguments]
        claims = [f.multiple & -f.multiple for f in kern.facts_of(kernel)]
        attributes = {
            "sym_name": ir.get(kernel, "sym_name"),
            "function_type": ir.function_type(types),
            "arg_attrs": [{"tt.divisibility": _i32(n)} if n > 1 else {} for n in claims],
            "kern.grid": symbolic.join(self.launch.grid),
            "kern.warps": self.launch.warps,
        }
        function = self.build.op("tt.func", attributes=attributes, regions=1)
        if registers := self.launch.registers:
            ir.put(function, **{"kern.registers": registers})
        if weights := ir.get(kernel, "weights"):
            ir.put(function, **{"kern.weights": list(weights)})
        if len(ir.ops(kernel.block)) == 2:  # this kernel, in its two forms
            limit_registers(function)
        block = self.build.block(function, types)
        self.define(arguments, self.within_limits(block))
        self.block(ir.body(kernel), block)
        ir.Builder(block, kernel.location).op("tt.return")

    def within_limits(self, block: ir.Block) -> list[ir.Value]:
        """The arguments, with each ragged row length clamped to the range that it is in anyway.

        That shows the range to LLVM. A thread holds several lanes, and LLVM can then drop the mask
        of each that is live in all threads, and the registers of each that is live in none.
        """
        values, build = list(block.arguments), ir.Builder(block, self.kernel.location)
        every = kern.facts_of(self.kernel)
        for at in ir.get(self.kernel, "fine", ()):
            facts = every[at]
            for name, limit in (("minsi", facts.max), ("maxsi", facts.min)):
                if facts.multiple == 1 and limit is not None:
                    values[at] = build.arith(name, values[at], limit)
        return values

    def block(self, old: ir.Block, new: ir.Block, yields: Sequence[Axes] = ()) -> None:
        outer, self.build = self.build, ir.Builder(new)
        for op in ir.ops(old):
            name, self.build.location = op.name, op.location
            if name == "scf.yield":
                self.build.op(name, list(map(self.at, op.operands, yields)))
                continue
            if any(ir.type_of(value) == "index" for value in (*op.operands, *op.results)):
                raise ir.error(op, "has a value of type index; run lower-indices first")
            if name not in RULES and not name.startswith(("arith.", "math.")):
                raise ir.error(op, "has no lowering to Triton IR")
            results = RULES.get(name, _same_op)(self, op)
            if len(results) == 1 and op.results[0] in self.broken:
                results = [self.disguised(results[0], self.varies[op.result])]
            self.define(op.results, results)
        self.build = outer

    def disguised(self, value: ir.Value, axes: Axes) -> ir.Value:
        """`-1 - ~value`, of which Triton knows no divisor. LLVM folds it back."""
        ones = self.constant(-1, tt.element_of(value), axes)
        return self.build.arith("subi", ones, self.build.arith("xori", value, ones))

    def define(self, old: Iterable[ir.Value], new: Iterable[ir.Value]) -> None:
        for value, lowered in zip(old, new):
            self.lowered[value] = (lowered, self.varies[value])

    def lanes(self, op: ir.Op) -> Axes:
        """The axes that an op names, less those of a single lane."""
        return frozenset(axis for axis in ir.get(op, "axes", ()) if self.tile[axis] > 1)

    def shaped(self, element: str, axes: Axes) -> str:
        return _tensor([self.tile[axis] for axis in sorted(axes)], element)

    def at(self, value: ir.Value, axes: Axes) -> ir.Value:
        """The lowered `value`, broadcast to `axes`."""
        return self.spread(*self.lowered[value], axes)

    def spread(self, value: ir.Value, own: Axes, axes: Axes) -> ir.Value:
        if own == axes:
            return value
        element = tt.element_of(value)
        if not own:
            return self.build.value("tt.splat", [value], self.shaped(element, axes))
        shape = list(tt.shape_of(value))
        for dim, axis in enumerate(sorted(axes)):
            if axis not in own:
                shape.insert(dim, 1)
                type = _tensor(shape, element)
                value = self.build.value("tt.expand_dims", [value], type, axis=_i32(dim))
        return self.build.value("tt.broadcast", [value], self.shaped(element, axes))

    def constant(self, number: float, element: str, axes: Axes) -> ir.Value:
        return self.spread(self.build.constant(number, element), UNIFORM, axes)

    def elementwise(self, name: str, op: ir.Op, *extra: float, **attributes: Any) -> list[ir.Value]:
        axes = self.varies[op.results[0]]
        operands = [self.at(operand, axes) for operand in op.operands]
        operands += [self.constant(number, _element(op.result), axes) for number in extra]
        types = [self.shaped(_element(result), axes) for result in op.results]
        return list(self.build.op(name, operands, types, attributes).results)

    def address(self, op: ir.Op, axes: Axes) -> tuple[ir.Value, list[ir.Value]]:
        """The pointers of a load or a store, and its mask unless that is true."""
        pointer, offset, mask = list(op.operands)[:3]
        base = self.at(pointer, axes)
        pointers = self.build.value("tt.addptr", [base, self.at(offset, axes)], base.type)
        return pointers, [] if ir.constant_of(mask) else [self.at(mask, axes)]


def _tensor(shape: Sequence[int], element: str) -> str:
    return f"tensor<{'x'.join(map(str, shape))}x{element}>" if shape else element


Rule = Callable[[Lowering, ir.Op], Sequence[ir.Value]]
RULES: dict[str, Rule] = {}


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _same_op(to: Lowering, op: ir.Op) -> Sequence[ir.Value]:
    """Flags are dropped: Triton rejects some, and none may loosen the arithmetic."""
    kept = {name: attr for name, attr in op.attributes.items() if name in ("value", "predicate")}
    return to.elementwise(op.name, op, **kept)


def _libdevice(to: Lowering, op: ir.Op, fn: str) -> Sequence[ir.Value]:
    type = ir.type_of(op.operands[0])
    if (symbol := to.target.math_symbol(fn, type)) is None:
        raise ir.error(op, f"has no function '{fn}' on {type}")
    callee: dict[str, Any] = {"libname": "", "libpath": "", "symbol": symbol}
    return to.elementwise("tt.extern_elementwise", op, **callee, pure=True)


def _instruction(to: Lowering, name: str, x: ir.Value) -> ir.Value:
    """One of `tt.ASSEMBLY`, on a lowered value."""
    form: dict[str, Any] = {"constraints": "=r,r", "packed_element": _i32(1), "pure": True}
    text = tt.ASSEMBLY[name]
    return to.build.value("tt.elementwise_inline_asm", [x], x.type, asm_string=text, **form)


@_rule("kern.math")
def _math(to: Lowering, op: ir.Op) -> Sequence[ir.Value]:
    fn, axes = ir.get(op, "fn"), to.varies[op.result]
    if fn == "mulhi":
        return to.elementwise("tt.mulhiui", op)
    is_single = ir.type_of(op.result) == "f32"
    if fn == "fast_div":
        return _times_reciprocal(to, op) if is_single else to.elementwise("arith.divf", op)
    if fn not in graph.FAST or not is_single:
        return _libdevice(to, op, fn.removeprefix("fast_"))
    x = to.at(op.operands[0], axes)
    if fn != "fast_exp":
        return [_instruction(to, fn.removeprefix("fast_"), x)]
    # The square root is normal wherever the result is not 0, so the instruction flushes nothing.
    exponent = to.build.arith("mulf", x, to.constant(math.log2(math.e) / 2, "f32", axes))
    root = _instruction(to, "exp2", exponent)
    return [to.build.arith("mulf", root, root)]


def _times_reciprocal(to: Lowering, op: ir.Op) -> Sequence[ir.Value]:
    """The reciprocal has only the divisor's axes, so a row's is taken once."""
    (dividend, divisor), axes = op.operands, to.varies[op.result]
    if number := ir.constant_of(divisor):
        factor = to.constant(1 / number, "f32", axes)
    else:
        value, own = to.lowered[divisor]
        factor = to.spread(_instruction(to, "reciprocal", value), own, axes)
    return [to.build.arith("mulf", to.at(dividend, axes), factor)]


@_rule("arith.extf")
def _widen(to: Lowering, op: ir.Op) -> Sequence[ir.Value]:
    """One instruction rounds an f32 to bf16 and leaves it as an f32.

    Triton would take two, and the first of them is as slow as an exponential.
    """
    exact = ir.made_by(op.operands[0], "arith.sitofp")
    if exact and (_element(exact.operands[0]), _element(op.result)) == ("i8", "f32"):
        return [_byte_as_float(to, exact)]
    if to.target.has_bfloat16 and (rounding := ir.made_by(op.operands[0], "arith.truncf")):
        values = rounding.operands[0], rounding.result, op.result
        if [ir.type_of(value) for value in values] == ["f32", "bf16", "f32"]:
            return [_instruction(to, "round_to_bf16", to.at(values[0], to.varies[op.result]))]
    return _same_op(to, op)


@_rule("arith.sitofp", "arith.uitofp")
def _to_float(to: Lowering, op: ir.Op) -> Sequence[ir.Value]:
    """Triton has a quick way of its own from int8 to bf16."""
    element = _element(op.result)
    is_slow = element != "f64" and (op.name, element) != ("arith.sitofp", "bf16")
    if _element(op.operands[0]) != "i8" or not is_slow:
        return _same_op(to, op)
    single, type = _byte_as_float(to, op), to.shaped(element, to.varies[op.result])
    return [single if element == "f32" else to.build.value("arith.truncf", [single], type)]


def _byte_as_float(to: Lowering, op: ir.Op) -> ir.Value:
    """Adds it to the last bits of a large f32. The GPU's conversion is eight times as slow."""
    axes, extend = to.varies[op.result], "extsi" if op.name == "arith.sitofp" else "extui"
    wide = to.build.value(f"arith.{extend}", [to.at(op.operands[0], axes)], to.shaped("i32", axes))
    bits = to.build.arith("addi", wide, to.constant(0x4B400000, "i32", axes))
    large = to.build.value("tt.bitcast", [bits], to.shaped("f32", axes))
    return to.build.arith("subf", large, to.constant(1.5 * 2**23, "f32", axes))


@_rule("arith.remf")
def _remainder(to: Lowering, op: ir.Op) -> Sequence[ir.Value]:
    return _libdevice(to, op, "fmod")


@_rule("arith.divf")
def _divide(to: Lowering, op: ir.Op) -> Sequence[ir.Value]:
    if ir.type_of(op.result) != "f32":
        return to.elementwise(op.name, op)
    divisor = ir.constant_of(op.operands[1])
    if divisor and divisor >= 1 and math.frexp(divisor)[0] == 0.5:  # its reciprocal is exact
        return _times_reciprocal(to, op)
    return to.elementwise("tt.precise_divf", op)


@_rule("arith.negf")
def _negate(to: Lowering, op: ir.Op) -> Sequence[ir.Value]:
    return to.elementwise("arith.mulf", op, -1.0)


@_rule("arith.bitcast")
def _bitcast(to: Lowering, op: ir.Op) -> Sequence[ir.Value]:
    return to.elementwise("tt.bitcast", op)


@_rule("kern.program_id")
def _program_id(to: Lowering, op: ir.Op) -> Sequence[ir.Value]:
    return [to.build.value("tt.get_program_id", [], "i32", axis=_i32(ir.get(op, "dim")))]


@_rule("kern.lane")
def _lane(to: Lowering, op: ir.Op) -> Sequence[ir.Value]:
    width = to.tile[ir.get(op, "axis")]
    if width == 1:
        return [to.build.constant(0, "i32")]
    type = _tensor([width], "i32")
    return [to.build.value("tt.make_range", [], type, start=_i32(0), end=_i32(width))]


@_rule("kern.pick")
def _pick(to: Lowering, op: ir.Op) -> Sequence[ir.Value]:
    axes = to.varies[op.result]
    index, chosen, *others = (to.at(operand, axes) for operand in op.operands)
    for number, option in enumerate(others, 1):
        operands = [index, to.constant(number, _element(op.operands[0]), axes)]
        is_it = to.build.value("arith.cmpi", operands, to.shaped("i1", axes), predicate=0)
        chosen = to.build.arith("select", is_it, option, chosen)
    return [chosen]


@_rule("kern.advance")
def _advance(to: Lowering, op: ir.Op) -> Sequence[ir.Value]:
    return to.elementwise("tt.addptr", op)


@_rule("kern.load")
def _load(to: Lowering, op: ir.Op) -> Sequence[ir.Value]:
    axes, element = to.varies[op.result], _element(op.result)
    pointers, mask = to.address(op, axes)
    operands = [pointers, *mask, *(to.constant(0, element, axes) for _ in mask)]
    segments = ir.mlir.DenseI32ArrayAttr.get([1, len(mask), len(mask)])
    attributes = {"operandSegmentSizes": segments}
    attributes |= {"evict": _i32(_EVICT_FIRST)} if ir.get(op, "last_use") else {}
    return [to.build.value("tt.load", operands, to.shaped(element, axes), **attributes)]


@_rule("kern.store")
def _store(to: Lowering, op: ir.Op) -> Sequence[ir.Value]:
    axes, kind, element = to.lanes(op), ir.get(op, "kind"), _element(op.operands[3])
    if extra := to.varies.joined(list(op.operands)) - axes:
        message = f"has an operand that varies along {sorted(extra)}, which it does not name"
        raise ir.error(op, message)
    (pointers, mask), value = to.address(op, axes), to.at(op.operands[3], axes)
    if kind in ("unique", "set"):
        marks = {"kern.unordered": ir.mlir.UnitAttr.get()} if kind == "set" else {}
        to.build.op("tt.store", [pointers, value, *mask], [], marks)
    elif kind == "sum" or (kind != "prod" and not is_float(element)):
        name = {"sum": "fadd" if is_float(element) else "add"}.get(kind, kind)
        attributes = {"atomic_rmw_op": _i32(tt.ATOMIC_KINDS[name]), **_relaxed()}
        to.build.op("tt.atomic_rmw", [pointers, value, *mask], [value.type], attributes)
    else:
        _swap_until_done(to, op, axes)
    return []


def _relaxed() -> dict[str, Any]:
    """The ordering and the scope of every atomic."""
    return {"sem": _i32(_RELAXED), "scope": _i32(_DEVICE_SCOPE)}


def _swap_until_done(to: Lowering, op: ir.Op, axes: Axes) -> None:
    """An atomic update that the hardware lacks. Lanes that are done swap a value for itself."""
    element, outer = _element(op.operands[3]), to.build
    pointer, offset, pending, value = (to.at(operand, axes) for operand in op.operands)
    bits, flags = to.shaped("i" + element[1:], axes), to.shaped("i1", axes)
    # A swap has no mask, so dead lanes go to the first element.
    first = to.constant(0, ir.type_of(op.operands[1]), axes)
    offset = outer.arith("select", pending, offset, first)
    pointers = outer.value("tt.addptr", [pointer, offset], pointer.type)
    types = [flags, to.shaped(element, axes)]
    loop = outer.op("scf.while", [pending, to.constant(0, element, axes)], types, regions=2)
    test, retry = (outer.block(loop, types, region) for region in (0, 1))
    to.build = build = ir.Builder(test, op.location)
    count = [build.value("arith.extui", [test.arguments[0]], to.shaped("i32", axes))]
    for axis in sorted(axes):
        count = _across(to, "reduce", "max", count, frozenset(a for a in axes if a >= axis), axis)
    is_pending = compare(build, "ne", count[0], build.constant(0, "i32"))
    build.op("scf.condition", [is_pending, *test.arguments])
    to.build = build = ir.Builder(retry, op.location)
    pending, expected = retry.arguments
    name = {"prod": "mul", "max": "maximum", "min": "minimum"}[ir.get(op, "kind")]
    updated = build.arith(name + ("f" if is_float(element) else "i"), expected, value)
    wanted = build.arith("select", pending, updated, expected)
    found = build.value("tt.atomic_cas", [pointers, expected, wanted], value.type, **_relaxed())
    compared = [found, expected]
    if is_float(element):
        compared = [build.value("tt.bitcast", [number], bits) for number in compared]
    differs = build.value("arith.cmpi", compared, flags, predicate=1)
    build.op("scf.yield", [build.arith("andi", pending, differs), found])
    to.build = outer


@_rule("kern.assert")
def _assert(to: Lowering, op: ir.Op) -> Sequence[ir.Value]:
    axes = to.varies.joined(list(op.operands))
    condition, mask = (to.at(operand, axes) for operand in op.operands)
    holds = to.build.arith("select", mask, condition, to.constant(1, "i1", axes))
    to.build.op("tt.assert", [holds], [], {"message": ir.get(op, "message")})
    return []


@_rule("kern.barrier")
def _barrier(to: Lowering, op: ir.Op) -> Sequence[ir.Value]:
    to.build.op("gpu.barrier")
    return []


def _across(
    to: Lowering, name: str, kind: str, values: list[ir.Value], axes: Axes, axis: int
) -> list[ir.Value]:
    """One `tt.reduce` or `tt.scan` of `values`, which have `axes`."""
    elements, is_scan = [tt.element_of(value) for value in values], name == "scan"
    types = [to.shaped(element, axes if is_scan else axes - {axis}) for element in elements]
    attributes = {"axis": _i32(sorted(axes).index(axis))} | ({"reverse": False} if is_scan else {})
    op = to.build.op(f"tt.{name}", values, types, attributes, regions=1)
    block = to.build.block(op, elements * 2)
    build, arguments = ir.Builder(block, to.build.location), list(block.arguments)
    left, right = arguments[: len(values)], arguments[len(values) :]
    states = [([a], [b]) for a, b in zip(left, right)] if kind == "sum" else [(left, right)]
    combined = [value for a, b in states for value in combine(build, kind, a, b, is_scan)]
    build.op(f"tt.{name}.return", combined)
    outer = to.build
    for inner in ir.ops(block):
        if inner.name in ("kern.math", "arith.divf", "arith.remf", "arith.negf", "arith.bitcast"):
            to.build = ir.Builder(inner, inner.location)
            to.define(inner.operands, inner.operands)
            replacement = RULES[inner.name](to, inner)
            for operand in set(inner.operands):
                del to.lowered[operand]
            ir.replace(inner, replacement)
    to.build = outer
    return list(op.results)


@_rule("kern.reduce", "kern.scan")
def _combine(to: Lowering, op: ir.Op) -> Sequence[ir.Value]:
    name, kind = op.name.removeprefix("kern."), ir.get(op, "kind")
    if kind in ("softmax", "fast_softmax", "moments"):
        raise ir.error(op, f"of kind '{kind}' must be rewritten by tile")
    axes = to.varies.joined(list(op.operands)) | to.lanes(op)
    if op.results[0] in to.ahead:
        return [to.ahead.pop(op.results[0])]
    others = _sums_beside(to, op)
    values = [to.at(operand, axes) for each in (op, *others) for operand in each.operands]
    for axis in sorted(to.lanes(op)):
        values = _across(to, name, kind, values, axes, axis)
        axes -= {axis} if name == "reduce" else set()
    to.ahead.update((other.result, value) for other, value in zip(others, values[1:]))
    return values[: len(op.results)]


def _sums_beside(to: Lowering, op: ir.Op) -> list[ir.Op]:
    """The later sums like `op` whose terms are known. As one op, they share their barriers."""

    def form(one: ir.Op) -> object:
        is_sum = one.name == "kern.reduce" and ir.get(one, "kind") == "sum"
        is_known = is_sum and one.operands[0] in to.lowered and one.result not in to.lowered
        return is_known and (to.lanes(one), to.varies[one.operands[0]])

    if not form(op) or math.prod(to.tile[axis] for axis in to.varies[op.result]) > to.target.warp:
        return []
    alike = (other for other in ir.ops(op.block) if form(other) == form(op))
    return [other for other in alike if other != op and other.result not in to.ahead]


@_rule("kern.contract")
def _contract(to: Lowering, op: ir.Op) -> Sequence[ir.Value]:
    """The operand with the tile's first dimension is on the left."""
    (left, right, *start), own, axes = op.operands, to.lanes(op), to.varies[op.result]
    rows, columns = to.varies[left] - own, to.varies[right] - own
    if columns and rows and min(columns) < min(rows):
        left, right, rows, columns = right, left, columns, rows
    element, depth = _element(op.result), math.prod(to.tile[axis] for axis in own)
    first = to.at(start[0], axes) if start else to.constant(0, element, axes)
    is_matrices = rows and columns and rows.isdisjoint(columns) and axes == rows | columns
    if not is_matrices or depth < tt.least_depth(_element(left)):
        return [_multiplied_and_summed(to, op, first)]
    operands = [
        _as_matrix(to, to.at(left, rows | own), rows, own),
        _as_matrix(to, to.at(right, own | columns), own, columns),
        _as_matrix(to, first, rows, columns),
    ]
    precision = _i32(tt.PRECISIONS[ir.get(op, "precision")])
    product = to.build.value("tt.dot", operands, operands[2].type, inputPrecision=precision)
    order = [*sorted(rows), *sorted(columns)]
    product = _reshaped(to, product, [to.tile[axis] for axis in order])
    return [_transposed(to, product, list(map(order.index, sorted(axes))))]


def _multiplied_and_summed(to: Lowering, op: ir.Op, first: ir.Value) -> ir.Value:
    """For operands that are no matrices, as a constant is not."""
    element, factors = _element(op.result), list(op.operands)[:2]
    axes, kind = to.varies.joined(factors) | to.lanes(op), "f" if is_float(element) else "i"
    values = [to.at(factor, axes) for factor in factors]
    if _element(factors[0]) != element:
        widen = "arith.extf" if is_float(element) else "arith.extsi"
        values = [to.build.value(widen, [value], to.shaped(element, axes)) for value in values]
    values = [to.build.arith(f"mul{kind}", *values)]
    for axis in sorted(to.lanes(op)):
        values, axes = _across(to, "reduce", "sum", values, axes, axis), axes - {axis}
    return to.build.arith(f"add{kind}", first, to.spread(values[0], axes, to.varies[op.result]))


def _as_matrix(to: Lowering, value: ir.Value, rows: Axes, columns: Axes) -> ir.Value:
    order = list(map(sorted(rows | columns).index, [*sorted(rows), *sorted(columns)]))
    shape = [math.prod(to.tile[axis] for axis in axes) for axes in (rows, columns)]
    return _reshaped(to, _transposed(to, value, order), shape)


def _transposed(to: Lowering, value: ir.Value, order: list[int]) -> ir.Value:
    if order == sorted(order):
        return value
    type = _tensor([tt.shape_of(value)[dim] for dim in order], tt.element_of(value))
    return to.build.value("tt.trans", [value], type, order=ir.mlir.DenseI32ArrayAttr.get(order))


def _reshaped(to: Lowering, value: ir.Value, shape: list[int]) -> ir.Value:
    if list(tt.shape_of(value)) == shape:
        return value
    return to.build.value("tt.reshape", [value], _tensor(shape, tt.element_of(value)))


@_rule("scf.for")
def _loop(to: Lowering, op: ir.Op) -> Sequence[ir.Value]:
    operands, carried = list(op.operands), [to.varies[result] for result in op.results]
    values = [to.at(v, axes) for v, axes in zip(operands, [UNIFORM] * 3 + carried)]
    types = [value.type for value in values[2:]]
    # Told nothing, Triton gives three stages to a loop with a product.
    is_told = to.launch.stages > 1 or any(inner.name == "kern.contract" for inner in ir.walk(op))
    stages = {"tt.num_stages": _i32(to.launch.stages)} if is_told else {}
    loop = to.build.op("scf.for", values, types[1:], stages, regions=1)
    block = to.build.block(loop, types)
    to.define(ir.body(op).arguments, block.arguments)
    to.block(ir.body(op), block, carried)
    return list(loop.results)


@_rule("scf.if")
def _branch(to: Lowering, op: ir.Op) -> Sequence[ir.Value]:
    results = [to.varies[result] for result in op.results]
    types = [to.shaped(_element(result), axes) for result, axes in zip(op.results, results)]
    branch = to.build.op("scf.if", [to.at(op.operands[0], UNIFORM)], types, regions=2)
    for number, block in enumerate(ir.blocks(op)):
        to.block(block, to.build.block(branch, region=number), results)
    return list(branch.results)
