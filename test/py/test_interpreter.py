"""The TTIR interpreter, on hand-written kernels."""

import math
from fractions import Fraction

import pytest
import torch

from pipeline.dialects import graph
from pipeline.runtime.interpreter import (
    DeviceAssertionError,
    Interpreter,
    InterpreterError,
    mark_unwritten,
    mark_written,
)

TYPES = {
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}
NAN, INF = math.nan, math.inf


def t(type, lanes=8):
    return f"tensor<{lanes}x{type}>"


def ptr(type):
    return f"!tt.ptr<{type}>"


def kernel(parameters, body, attributes="", lanes=8):
    """A kernel in which %pid is the program, %lane its lanes, and %i their place in the grid."""
    signature = ", ".join(f"%{name}: {type}" for name, type in parameters.items())
    index = t("i32", lanes)
    return Interpreter(f"""
    "tt.func"() ({{ ^entry({signature}):
      %pid = "tt.get_program_id"() {{axis = 0 : i32}} : () -> i32
      %lane = "tt.make_range"() {{start = 0 : i32, end = {lanes} : i32}} : () -> {index}
      %zero = arith.constant 0 : i32
      %one = arith.constant 1 : i32
      %width = arith.constant {lanes} : i32
      %start = arith.muli %pid, %width : i32
      %starts = "tt.splat"(%start) : (i32) -> {index}
      %i = arith.addi %starts, %lane : {index}
      {body}
      "tt.return"() : () -> ()
    }}) {{sym_name = "k", function_type = ({", ".join(parameters.values())}) -> () {attributes}}}
    : () -> ()""")


def address(name, base, type, index, lanes):
    pointers = t(ptr(type), lanes)
    return f"""
      %{name}_base = "tt.splat"(%{base}) : ({ptr(type)}) -> {pointers}
      %{name} = "tt.addptr"(%{name}_base, %{index}) : ({pointers}, {t("i32", lanes)}) -> {pointers}
    """


def load(name, base, type="f32", index="i", mask="", lanes=8):
    operand, operand_type = (f", %{mask}", f", {t('i1', lanes)}") if mask else ("", "")
    return f"""{address(f"{name}_at", base, type, index, lanes)}
      %{name} = "tt.load"(%{name}_at{operand})
        : ({t(ptr(type), lanes)}{operand_type}) -> {t(type, lanes)} loc("read"("model.py":7:0))
    """


def store(value, base, type="f32", index="i", attributes="", lanes=8):
    return f"""{address(f"{base}_{value}", base, type, index, lanes)}
      "tt.store"(%{base}_{value}, %{value}) {{{attributes}}}
        : ({t(ptr(type), lanes)}, {t(type, lanes)}) -> ()
    """


def store_scalar(value, base, type):
    return f"""
      %{base}_at = "tt.addptr"(%{base}, %pid) : ({ptr(type)}, i32) -> {ptr(type)}
      "tt.store"(%{base}_at, %{value}) : ({ptr(type)}, {type}) -> ()
    """


def apply(op, *inputs, dtype=None, attributes=""):
    """Runs one op on each element of the inputs."""
    out = torch.empty(len(inputs[0]), dtype=dtype or inputs[0].dtype)
    types, result = {f"x{n}": TYPES[x.dtype] for n, x in enumerate(inputs)}, TYPES[out.dtype]
    body = "".join(load(f"{name}v", name, type, lanes=1) for name, type in types.items())
    body += f"""%y = "{op}"({", ".join(f"%{name}v" for name in types)}) {{{attributes}}}
        : ({", ".join(t(type, 1) for type in types.values())}) -> {t(result, 1)}"""
    parameters = {name: ptr(type) for name, type in {**types, "out": result}.items()}
    body += store("y", "out", result, lanes=1)
    kernel(parameters, body, lanes=1).launch((len(out),), [*inputs, out])
    return out


def call(symbol, *inputs, dtype=None):
    return apply("tt.extern_elementwise", *inputs, dtype=dtype, attributes=f'symbol = "{symbol}"')


def same(actual, expected):
    expected = torch.as_tensor(expected, dtype=actual.dtype)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def i32(*values):
    return torch.tensor(values, dtype=torch.int32)


def f64(*values):
    return torch.tensor(values, dtype=torch.float64)


XY = {"x": ptr("f32"), "y": ptr("f32")}
COPY = load("v", "x") + store("v", "y")


def test_integers_wrap_truncate_and_give_garbage_when_undefined():
    a, b = i32(7, -7, 7, -7, 2**31 - 1), i32(2, 2, -2, -2, 2)
    same(apply("arith.divsi", a, b), [3, -3, -3, 3, 2**30 - 1])
    same(apply("arith.remsi", a, b), [1, -1, 1, -1, 1])
    same(apply("arith.divui", a, b), [3, 2**31 - 4, 0, 0, 2**30 - 1])
    same(apply("arith.muli", a, b), [14, -14, -14, 14, -2])
    same(apply("arith.shrui", i32(-1, 8), i32(31, 32)), [1, 0x5A5A5A5A])
    same(apply("arith.divsi", i32(1), i32(0)), [0x5A5A5A5A])
    same(apply("tt.mulhiui", i32(-1), i32(-1)), [-2])
    same(apply("tt.mulhiui", torch.tensor([-1, 2**40]), torch.tensor([-1, 2**40])), [-2, 2**16])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_floats_round_as_pytorch_does(dtype):
    a, b = torch.randn(2, 5000).to(dtype)
    a[:3] = torch.tensor([NAN, INF, 1e-40])
    same(apply("arith.addf", a, b), a + b)
    same(apply("arith.mulf", a, b), a * b)
    same(apply("arith.maximumf", a, b), torch.maximum(a, b))
    same(apply("arith.minnumf", a, b), torch.fmin(a, b))
    zeros = torch.tensor([0.0, -0.0], dtype=dtype)
    assert not apply("arith.maximumf", zeros, -zeros).signbit().any()


def test_casts_round_once_and_saturate():
    bf16 = torch.bfloat16
    ties = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 3.4e38])
    same(apply("arith.truncf", ties, dtype=bf16), [1, 1 + 2**-6, INF])
    same(apply("arith.truncf", f64(1 + 2**-8 + 2**-40), dtype=bf16), [1 + 2**-7])
    same(apply("arith.sitofp", i32(2**30 + 2**22 + 1), dtype=bf16), [2**30 + 2**23])
    floats = torch.tensor([-1.9, 3e9, -INF, NAN])
    same(apply("arith.fptosi", floats, dtype=torch.int32), [-1, 2**31 - 1, -(2**31), 0])
    same(apply("arith.extui", i32(-1), dtype=torch.int64), [2**32 - 1])
    same(apply("tt.bitcast", torch.ones(1, dtype=bf16), dtype=torch.int16), [0x3F80])


def test_fma_rounds_once():
    # The exact result lies just under a tie, onto which a first rounding to f64 would move it.
    a, b, c = torch.tensor([[1 + 2**-23], [2**-24 - 2**-47], [1 + 2**-23]])
    same(apply("math.fma", a, b, c), [1 + 2**-23])
    a, b, c = torch.randn(3, 600, dtype=torch.float64)
    c[:200] = -(a * b)[:200]
    for x, scale in ((a, 1e-160), (b, 1e-160), (c, 1e-320)):
        x[-50:] *= scale
    operands = (map(Fraction, x.tolist()) for x in (a, b, c))
    same(apply("math.fma", a, b, c), [float(x * y + z) for x, y, z in zip(*operands)])
    same(apply("math.fma", f64(1e308, 1e308), f64(2, 9), f64(-1e308, -INF)), [1e308, -INF])


def test_libdevice():
    x = f64(0.25, 0.5, 1.5)
    for name, arity in graph.MATH.items():
        double = call(f"__nv_{name}", *[x] * arity)
        same(call(f"__nv_{name}f", *[x.float()] * arity), double)
        if hasattr(torch, name):
            torch.testing.assert_close(double, getattr(torch, name)(*[x] * arity), equal_nan=True)
    torch.testing.assert_close(call("__nv_erfcinv", x).erfc(), x)
    same(call("__nv_uint2float_rn", i32(-1), dtype=torch.float32), [2.0**32])
    with pytest.raises(InterpreterError, match=r"__nv_expf has type \(f32\) -> f32"):
        call("__nv_expf", x)


@pytest.mark.parametrize(
    "body",
    [
        "%c = arith.sitofp %pid : i32 to f32\n %n = arith.negf %c : f32",
        "%c = arith.bitcast %pid : i32 to f32",
        "%c = arith.constant 1 : index",
        "%c = arith.constant dense<1> : tensor<3xi32>",
        "%c = arith.divsi %pid, %one exact : i32",
    ],
)
def test_what_triton_rejects_is_rejected(body):
    with pytest.raises(InterpreterError, match=r"kernel k: 'arith.*Triton"):
        kernel(XY, body)


def test_masked_lanes_are_not_read_and_hold_garbage():
    body = f"""
      %ns = "tt.splat"(%n) : (i32) -> {t("i32")}
      %live = arith.cmpi slt, %i, %ns : {t("i32")}
      {load("v", "x", mask="live")} {store("v", "y")}"""
    copy = kernel({**XY, "n": "i32"}, body)
    x, y = torch.randn(99_997), torch.zeros(100_000)
    copy.launch((12_500,), [x, y, len(x)])
    same(y, torch.cat([x, torch.full((3,), NAN)]))
    message = r"kernel k: 'tt.load' op from read at model.py:7: accesses element 99997 outside"
    with pytest.raises(InterpreterError, match=message):
        copy.launch((12_500,), [x, y, len(x) + 1])
    with pytest.raises(InterpreterError, match="does not fit i32"):
        copy.launch((1,), [x, y, 2**31])


def test_programs_take_their_own_branches_and_trip_counts():
    body = f"""
      %odd = arith.trunci %pid : i32 to i1
      %from = scf.if %odd -> {ptr("i32")} {{ scf.yield %a : {ptr("i32")} }}
              else {{ scf.yield %b : {ptr("i32")} }}
      %step = "tt.load"(%from) : ({ptr("i32")}) -> i32
      %sum = scf.for %k = %zero to %pid step %one iter_args(%s = %zero) -> i32 : i32 {{
        %next = arith.addi %s, %step : i32
        scf.yield %next : i32
      }}
      %r:2 = scf.while (%n = %sum, %c = %zero) : (i32, i32) -> (i32, i32) {{
        %more = arith.cmpi sgt, %n, %zero : i32
        scf.condition(%more) %n, %c : i32, i32
      }} do {{ ^body(%n: i32, %c: i32):
        %half = arith.shrsi %n, %one : i32
        %count = arith.addi %c, %pid : i32
        scf.yield %half, %count : i32, i32
      }}
      {store_scalar("r#1", "out", "i32")}"""
    out = torch.zeros(20, dtype=torch.int32)
    kernel(dict.fromkeys(("a", "b", "out"), ptr("i32")), body).launch((20,), [i32(3), i32(9), out])
    same(out, [p * (p * (3 if p % 2 else 9)).bit_length() for p in range(20)])


@pytest.mark.parametrize(
    ("combiner", "running"),
    [
        ("%c = arith.addf %a, %b : f32", lambda x: x.cumsum(1)),
        ("%c = arith.maximumf %a, %b : f32", lambda x: x.cummax(1).values),
        # The last element that is not zero, which depends on the operands' order.
        (
            """%z = arith.constant 0.0 : f32
               %skip = arith.cmpf oeq, %b, %z : f32
               %c = arith.select %skip, %a, %b : f32""",
            lambda x: x.gather(1, ((x != 0) * torch.arange(8)).cummax(1).values),
        ),
    ],
)
def test_reduce_and_scan(combiner, running):
    def combine(op, result):
        return f"""%{op} = "tt.{op}"(%v) ({{ ^combine(%a: f32, %b: f32): {combiner}
          "tt.{op}.return"(%c) : (f32) -> () }}) {{axis = 0 : i32}} : ({t("f32")}) -> {result}\n"""

    body = load("v", "x") + combine("scan", t("f32")) + combine("reduce", "f32")
    body += store("scan", "y") + store_scalar("reduce", "total", "f32")
    x, y, total = torch.randint(-2, 3, (50, 8)).float(), torch.empty(50, 8), torch.empty(50)
    kernel({**XY, "total": ptr("f32")}, body).launch((50,), [x, y, total])
    same(y, running(x))
    same(total, running(x)[:, -1])


def test_a_reduction_counts_every_lane_of_a_broadcast():
    body = f"""
      %row = "tt.expand_dims"(%i) {{axis = 0 : i32}} : ({t("i32")}) -> tensor<1x8xi32>
      %tile = "tt.broadcast"(%row) : (tensor<1x8xi32>) -> tensor<4x8xi32>
      %v = "tt.reduce"(%tile) ({{ ^combine(%a: i32, %b: i32):
        %c = arith.addi %a, %b : i32
        "tt.reduce.return"(%c) : (i32) -> ()
      }}) {{axis = 0 : i32}} : (tensor<4x8xi32>) -> {t("i32")}
      {store("v", "y", "i32")}"""
    y = torch.empty(16, dtype=torch.int32)
    kernel({"y": ptr("i32")}, body).launch((2,), [y])
    same(y, 4 * torch.arange(16))


def test_atomics_serialise():
    body = f"""{address("at", "sum", "i32", "lane", 8)}
      %ones = arith.constant dense<1> : {t("i32")}
      %old = "tt.atomic_rmw"(%at, %ones) {{atomic_rmw_op = 4 : i32}}
        : ({t(ptr("i32"))}, {t("i32")}) -> {t("i32")}
      {store("old", "tickets", "i32")}
      %first = "tt.load"(%count) : ({ptr("i32")}) -> i32
      %last = scf.while (%seen = %first) : (i32) -> i32 {{
        %new = arith.addi %seen, %pid : i32
        %found = "tt.atomic_cas"(%count, %seen, %new) : ({ptr("i32")}, i32, i32) -> i32
        %again = arith.cmpi ne, %found, %seen : i32
        scf.condition(%again) %found : i32
      }} do {{ ^body(%found: i32): scf.yield %found : i32 }}"""
    sum, tickets, count = i32(*[0] * 8), torch.empty(5, 8, dtype=torch.int32), i32(0)
    parameters = dict.fromkeys(("sum", "tickets", "count"), ptr("i32"))
    kernel(parameters, body).launch((5,), [sum, tickets, count])
    same(sum, [5] * 8)
    same(tickets.sort(0).values, torch.arange(5)[:, None].expand(5, 8))
    same(count, [10])


def test_reads_of_unwritten_memory_raise():
    copy, fresh, out = kernel(XY, COPY), torch.empty(24), torch.empty(24)
    mark_unwritten(fresh)
    copy.launch((1,), [torch.ones(8), fresh])
    mark_written(fresh[8:16].fill_(2))
    copy.launch((2,), [fresh, out])
    same(out[:16], [1] * 8 + [2] * 8)
    with pytest.raises(InterpreterError, match=r"element 16 .* where nothing wrote"):
        copy.launch((3,), [fresh, out])


def test_races_between_programs_raise():
    x = torch.zeros(200_000)
    shift = kernel(XY, load("v", "x") + "gpu.barrier" + store("v", "y"))
    shift.launch((12_500,), [x, x])
    for source, target in [(x, x[8:]), (x[8:], x), (x, x[99_992:]), (x[99_992:], x)]:
        with pytest.raises(InterpreterError, match="in a race with"):
            shift.launch((12_500,), [source, target])
    with pytest.raises(InterpreterError, match="race with the load of several programs"):
        kernel(XY, load("v", "x", index="lane") + store("v", "y")).launch((2,), [x, x])


@pytest.mark.parametrize(
    ("index", "message"), [("lane", "in a race with the store"), ("starts", "several lanes")]
)
def test_stores_may_collide_only_if_unordered(index, message):
    x, y = torch.ones(16), torch.zeros(16)
    with pytest.raises(InterpreterError, match=message):
        kernel(XY, load("v", "x") + store("v", "y", index=index)).launch((2,), [x, y])
    unordered = store("v", "y", index=index, attributes="kern.unordered")
    kernel(XY, load("v", "x") + unordered).launch((2,), [x, y])
    assert y[0] == 1


def test_a_store_after_a_load_needs_a_barrier():
    x = torch.zeros(8)
    with pytest.raises(InterpreterError, match="no barrier between"):
        kernel(XY, COPY).launch((1,), [x, x])


def test_claims_and_limits_are_checked():
    claims = ", arg_attrs = [{tt.divisibility = 16 : i32}, {}, {tt.divisibility = 8 : i32}]"
    inner = "%m = arith.addi %n, %zero {tt.divisibility = 16 : i32} : i32"
    copy = kernel({**XY, "n": "i32"}, COPY + inner, claims)
    x, y = torch.ones(16), torch.zeros(16)
    copy.launch((1,), [x[4:], y[1:], 16])
    for grid, arguments, message in [
        ((1,), [x[1:], y, 16], "argument 0 is not a multiple of 16"),
        ((1,), [x, y, 4], "argument 2, 4, is not a multiple of 8"),
        ((1,), [x, y, 8], "claims that its result is a multiple of 16"),
        ((1, 65536), [x, y, 16], "outside CUDA's limits"),
    ]:
        with pytest.raises(InterpreterError, match=message):
            copy.launch(grid, arguments)


def test_a_failed_assertion_raises_its_message():
    body = """%ok = arith.cmpi slt, %pid, %width : i32
              "tt.assert"(%ok) {message = "index out of range"} : (i1) -> ()"""
    checked = kernel({}, body)
    checked.launch((8,), [])
    with pytest.raises(DeviceAssertionError, match="index out of range"):
        checked.launch((9,), [])


def test_every_comparison_of_floats():
    values = torch.tensor([NAN, -INF, -0.0, 0.0, 1.0])
    a, b = values.repeat_interleave(len(values)), values.repeat(len(values))
    nan = a.isnan() | b.isnan()
    relations = [a == b, a > b, a >= b, a < b, a <= b, a != b]
    ordered, unordered = [r & ~nan for r in relations], [r | nan for r in relations]
    for number, expected in enumerate([nan & False, *ordered, ~nan, *unordered, nan, nan | True]):
        compare = f"""
          %holds = "arith.cmpf"(%x, %y) {{predicate = {number} : i64}}
            : ({t("f32", 1)}, {t("f32", 1)}) -> {t("i1", 1)}
          %byte = arith.extui %holds : {t("i1", 1)} to {t("i8", 1)}"""
        body = load("x", "a", lanes=1) + load("y", "b", lanes=1) + compare
        body += store("byte", "out", "i8", lanes=1)
        parameters = {"a": ptr("f32"), "b": ptr("f32"), "out": ptr("i8")}
        out = torch.empty(len(a), dtype=torch.int8)
        kernel(parameters, body, lanes=1).launch((len(a),), [a, b, out])
        same(out, expected)
