"""z3 proves the masks, indices and claims of the benchmarks, and catches planted mistakes."""

import math
import mmap
import sys
from collections import Counter, defaultdict
from contextlib import contextmanager
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from test_positions import banded

import pipeline
from benchmarks import sweep
from benchmarks.products import PRODUCTS
from benchmarks.workloads import WORKLOADS
from pipeline import ir, symbolic
from pipeline.analysis.ranges import Ranges
from pipeline.dialects import kern
from pipeline.lower_to_ttir import Lowering
from pipeline.opt import driver
from pipeline.passes import eliminate_masks, lower_indices, peel
from pipeline.passes.tile import Tile
from pipeline.passes.tile.layout import Layout
from pipeline.passes.verify_masks import VerifyMasks
from pipeline.proofs import terms
from pipeline.proofs.reading import permitted
from pipeline.proofs.solver import Solver
from pipeline.runtime.interpreter.errors import InterpreterError
from pipeline.runtime.kernel import Kernel
from pipeline.symbolic import Bounds, Expr

RAGGED = [
    sweep.workload(program, width, sizes, 256)
    for program, width, sizes in [
        ("softmax", 7, "dynamic"),
        ("softmax", 50257, "dynamic"),
        ("rms_norm", 8191, "dynamic"),
        ("layer_norm", 3001, "static"),
        ("layer_norm", 50257, "static"),
        ("layer_norm_training", 1025, "dynamic"),
        ("row_sum", 7, "dynamic"),
        ("row_sum", 200000, "dynamic"),
        ("column_sum", 33, "dynamic"),
        ("bias_gelu", 127, "dynamic"),
        ("bias_gelu", 3001, "dynamic"),
    ]
]


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    """A cached graph would skip the passes, and a planted mistake must not outlive its test."""
    monkeypatch.setenv("PIPELINE_CACHE_DIR", str(tmp_path / "cache"))


def compiled(fn, dynamic=False):
    torch._dynamo.reset()
    options = {"fallback": "error", "interpret": True}
    return pipeline.compile(fn, fullgraph=True, dynamic=dynamic, options=options)


def untouched(*shape, dtype=torch.bfloat16, high=None):
    """A tensor that takes no memory until it is used, even where `malloc` fills what it gives."""
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize)
    return torch.empty(0, dtype=dtype).set_(
        torch.frombuffer(pages, dtype=dtype).untyped_storage(), 0, shape
    )


def holds_of(facts, value):
    low, high = (value if limit is None else limit for limit in (facts.min, facts.max))
    return low <= value <= high and value % facts.multiple == 0


@contextmanager
def kernels_unrun():
    """Gathers the text of each variant that a launch asks for, before it is tiled."""
    texts, tile = [], Tile.run_on_kernel

    def note(self, kernel):
        texts.append(ir.text(kernel, locations=True))
        tile(self, kernel)

    def ask_for_variant(self, buffers, scalars):
        arguments = [*(buffer.data_ptr() for buffer in buffers), *scalars]
        facts = self.facts_for(arguments)
        assert all(holds_of(*pair) for pair in zip(facts, arguments) if isinstance(pair[1], int))
        self.lower(facts)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Tile, "run_on_kernel", note)
        patch.setattr(Kernel, "interpret", ask_for_variant)
        yield texts


def prove(texts, **options):
    """How many obligations of each kind were proved, and the findings."""
    proved, findings = Counter(), []
    with ir.session():
        for text in dict.fromkeys(texts):
            module = ir.parse(text)
            ledger = VerifyMasks(**options).prove(ir.ops(module.body)[0])
            proved, findings = proved + ledger.proved, findings + ledger.findings
    return proved, findings


def term(value, divisors=None):
    return terms.parse(str(value), divisors=divisors)[0]


class Algebra:
    """Each conclusion that `Expr` and `Bounds` drew, with the limits that were declared."""

    def __init__(self, patch):
        self.claims = {}
        self.declared = defaultdict(dict)
        self._observe(patch, Bounds, "declare", self._declare)
        self._observe(patch, Bounds, "simplify", self._simplify)
        self._observe(patch, Bounds, "nonnegative", self._nonnegative)
        for name, sign in (("__floordiv__", "//"), ("__mod__", "%")):
            rule = lambda result, a, b, sign=sign: self._claim(f"({a}) {sign} ({b})", result)  # noqa: E731
            self._observe(patch, Expr, name, rule)
        extreme = lambda result, kind, a, b: self._claim(f"{kind}({a}, {b})", result)  # noqa: E731
        self._observe(patch, sys.modules[Expr.__module__], "_extreme", extreme)
        symbolic.parse_list.cache_clear()

    def _observe(self, patch, owner, name, note):
        real = getattr(owner, name)

        def observed(*args, **kwargs):
            result = real(*args, **kwargs)
            note(result, *args, **kwargs)
            return result

        patch.setattr(owner, name, observed)

    def _declare(self, _, bounds, name, low, high, multiple=1, hint=None):
        self.declared[bounds][name] = low, high, multiple

    def _simplify(self, result, bounds, value):
        if result != value:
            self._claim(str(value), result, self._limits(bounds, value.symbols))

    def _nonnegative(self, result, bounds, value, depth=None):
        if result and depth is None:
            self._claim(f"min({value}, 0)", 0, self._limits(bounds, value.symbols))

    def _limits(self, bounds, names):
        found, stack = {}, list(names)
        while stack:
            if (name := stack.pop()) not in found and name in self.declared[bounds]:
                found[name] = self.declared[bounds][name]
                stack += [s for end in found[name][:2] for s in getattr(end, "symbols", ())]
        return tuple(sorted(found.items()))

    def _claim(self, before, after, limits=()):
        self.claims[before, str(after), limits] = None

    def unproved(self):
        solver, failed = Solver(), []
        for before, after, limits in self.claims:
            divisors, known = [], []
            goal = terms.equal(term(before, divisors), term(after))
            for name, (low, high, multiple) in limits:
                value = terms.variable(name)
                known.append(permitted(value, kern.Facts(multiple)))
                known += [value >= term(low)] if low is not None else []
                known += [value <= term(high)] if high is not None else []
            verdict = solver.decide(terms.every([*known, *(d > 0 for d in divisors)]), goal)
            if not verdict.is_proved:
                failed.append((before, after, limits, verdict.counterexample))
        return failed


@pytest.mark.parametrize("workload", WORKLOADS + RAGGED, ids=lambda workload: workload.name)
def test_workload(workload):
    fn, args = workload.build(untouched)
    leaves = [x.requires_grad_() for x in args if workload.backward and x.is_floating_point()]
    with pytest.MonkeyPatch.context() as patch, kernels_unrun() as texts:
        algebra = Algebra(patch)
        output = compiled(fn, workload.dynamic)(*args)
        if leaves:
            torch.autograd.grad(output, leaves, untouched(*output.shape, dtype=output.dtype))
    assert algebra.claims and not algebra.unproved()
    proved, findings = prove(texts)
    assert not [finding.message for finding in findings]
    assert all(proved[kind] for kind in ("narrowing", "divisibility", "coverage"))


@pytest.mark.parametrize(
    "name",
    [
        "linear_odd_widths",
        "linear_swiglu_dynamic",
        "narrow_mlp",
        "nearest_neighbour",
        "decode_int4_4",
        "decode_mlp_16",
    ],
)
def test_product(name):
    (workload,) = (workload for workload in PRODUCTS if workload.name == name)
    fn, args = workload.build(untouched)
    options = {"products": "generate", "interpret": True}
    with kernels_unrun() as texts:
        pipeline.compile(fn, dynamic=workload.dynamic, options=options)(*args)
    proved, findings = prove(texts)
    assert any("kern.contract" in text for text in texts)
    assert not [finding.message for finding in findings]
    assert proved["coverage"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_loops_with_several_cuts(dynamic):
    with kernels_unrun() as texts:
        compiled(banded, dynamic)(untouched(600, 40001))
    proved, findings = prove(texts)
    assert proved["coverage"] and not [finding.message for finding in findings]


def test_facts_hold_of_the_value_that_they_were_taken_from():
    edges = {k * 2**n + step for n in range(61) for k in range(4, 9) for step in range(-9, 10)}
    sizes = [n for n in (*range(33000), *edges) if n < 2**63]
    for size, sign, fine in product(sizes, (1, -1), (False, True)):
        assert holds_of(kern.Facts.of_size(sign * size, fine), sign * size)
    assert all(holds_of(kern.Facts.of_address(address), address) for address in sizes)


# Planted mistakes. Each takes the function that it replaces, then that function's arguments.


def last_lane_forgotten(real, self, name, value, low=None, high=None, multiple=1):
    return real(self, name, value, low, high - 1 if name == "l0" else high, multiple)


def margin_too_kind(real, self, margin, at):
    return real(self, margin + 1, at)


def one_more_fits(real, self, *exprs):
    return real(self, *(e - 1 if self.ranges.bounds.interval(e)[1] == 2**31 else e for e in exprs))


def index_one_more(real, build, index, values):
    return real(build, index + 1, values)


def one_more_bit_claimed(real, self):
    real(self)
    (function,) = [op for op in ir.ops(self.kernel.block) if op.name == "tt.func"]
    claims = [dict(one) for one in ir.get(function, "arg_attrs")]
    claims[-1]["tt.divisibility"] *= 2
    i32 = lambda n: ir.mlir.IntegerAttr.get(ir.type_("i32"), n)  # noqa: E731
    ir.put(function, arg_attrs=[{key: i32(n) for key, n in one.items()} for one in claims])


def clamp_one_short(real, self, block):
    facts = kern.facts_of(self.kernel)
    kern.set_facts(self.kernel, [*facts[:-1], kern.Facts(1, facts[-1].min + 1, facts[-1].max)])
    values = real(self, block)
    kern.set_facts(self.kernel, facts)
    return values


def tail_one_short(real, self, piece, *args):
    binding = real(self, piece, *args)
    binding.margins[0] -= piece.ragged
    return binding


def remainder_dropped(real, self, atom):
    if atom.kind == "%" and self.interval(atom.args[0])[1] == atom.args[1]:
        return atom.args[0]
    return real(self, atom)


def plant(patch, owner, name, mistake):
    real = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **kwargs: mistake(real, *args, **kwargs))


def numbers(*shape):
    return torch.randint(1, 9, shape).float()


def past_two_gigabytes():
    x = untouched(2**31 + 1, dtype=torch.int8)
    x[-1024:] = 1
    return x


def double(x):
    return x * 2


def row_sum(x):
    return x.sum(-1)


OUTSIDE = InterpreterError, "outside"
WRONG = AssertionError, "not equal"
# The mistake, the program with its input, the pass and kind of obligation, and how a run fails.
PLANTED = {
    "range": (
        (Ranges, "_declare", last_lane_forgotten),
        (double, lambda: numbers(1023), False),
        ("eliminate-masks", "mask"),
        OUTSIDE,
    ),
    "mask": (
        (Ranges, "proves", margin_too_kind),
        (lambda x: F.pad(x, (1, 0)), lambda: numbers(1023), False),
        ("eliminate-masks", "mask"),
        OUTSIDE,
    ),
    "select": (
        (eliminate_masks, "_zero_without", lambda real, *args: True),
        (lambda x: x.expand(4, 100).sum(1), lambda: numbers(4, 1), False),
        ("eliminate-masks", "mask"),
        WRONG,
    ),
    "narrowing": (
        (lower_indices._Lowering, "type_for", one_more_fits),
        (lambda x: x[-1024:] * 2, past_two_gigabytes, False),
        ("lower-indices", "narrowing"),
        OUTSIDE,
    ),
    "advance": (
        (lower_indices, "build_index", index_one_more),
        (row_sum, lambda: numbers(64, 197), False),
        ("lower-indices", "index"),
        OUTSIDE,
    ),
    "peel": (
        (peel, "build_index", index_one_more),
        (row_sum, lambda: numbers(300, 40008), False),
        ("peel", "coverage"),
        WRONG,
    ),
    "tail": (
        (Layout, "bind", tail_one_short),
        (row_sum, lambda: numbers(300, 3001), False),
        ("tile", "coverage"),
        WRONG,
    ),
    "divisibility": (
        (Lowering, "run", one_more_bit_claimed),
        (double, lambda: numbers(24), True),
        ("lower-to-ttir", "divisibility"),
        (InterpreterError, "24, is not a multiple of 16"),
    ),
    "clamp": (
        (Lowering, "within_limits", clamp_one_short),
        (row_sum, lambda: numbers(3, 65), True),
        ("lower-to-ttir", "index"),
        OUTSIDE,
    ),
}


@pytest.mark.parametrize("name", PLANTED)
def test_checker_and_interpreter_catch_a_planted_mistake(name, tmp_path):
    mistake, (fn, make_input, dynamic), caught_by, (error, words) = PLANTED[name]
    x = make_input()
    with kernels_unrun() as texts:
        compiled(fn, dynamic)(x)
    assert not prove(texts)[1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PIPELINE_CACHE_DIR", str(tmp_path / "planted"))
        plant(patch, *mistake)
        refuted = [finding for finding in prove(texts)[1] if finding.counterexample is not None]
        assert caught_by in {(finding.stage, finding.kind) for finding in refuted}
        with pytest.raises(error, match=words):
            torch.testing.assert_close(compiled(fn, dynamic)(x), fn(x), rtol=0, atol=0)


def test_checker_and_interpreter_catch_a_planted_simplification(monkeypatch):
    plant(monkeypatch, Bounds, "_simplify_atom", remainder_dropped)
    algebra = Algebra(monkeypatch)
    with pytest.raises(InterpreterError, match="outside"):
        compiled(lambda x: x.roll(-1) * 2)(numbers(1024))
    assert any(1023 in example.values() for *_, example in algebra.unproved())


# The flag

RECIPROCAL = """\
"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %n: index):
  %true = arith.constant true
  %program = "kern.program_id"() {dim = 0} : () -> index
  %lane = "kern.lane"() {axis = 0} : () -> index
  %i = "kern.index"(%program, %lane, %n) {expr = "(v0*256 + v1) // v2"}
    : (index, index, index) -> index
  %x = "kern.load"(%p, %i, %true) : (!kern.ptr<f32>, index, i1) -> f32
  "kern.store"(%p, %i, %true, %x) {axes = [0], kind = "sum"}
    : (!kern.ptr<f32>, index, i1, f32) -> ()
}) {sym_name = "k", facts = [{}, {min = 65, max = 128}], grid = "9", tile = [256], warps = 1}
  : () -> ()
"""


@pytest.fixture
def opt(tmp_path, capfd):
    def run(text, *flags):
        (tmp_path / "in.mlir").write_text(text)
        return driver.run([*flags, str(tmp_path / "in.mlir")]), *capfd.readouterr()

    return run


def test_flag_leaves_the_ir_unchanged(opt):
    assert "mulhi" in opt(RECIPROCAL, "--lower-indices")[1]
    for passes in ([], ["--lower-indices"], ["--lower-indices", "--lower-to-ttir"]):
        assert opt(RECIPROCAL, *passes, "--verify-masks") == opt(RECIPROCAL, *passes)


def test_flag_reports_a_counterexample_at_its_op(opt, monkeypatch):
    def reciprocal_one_less(real, self, name, a, b, type):
        is_last_step = name == "addi" and ir.constant_of(b) == 1
        return a if is_last_step else real(self, name, a, b, type)

    plant(monkeypatch, lower_indices._Expansion, "binary", reciprocal_one_less)
    status, out, err = opt(RECIPROCAL, "--verify-masks")
    assert (status, out) == (1, "")
    assert "in.mlir:8:8: error: 'kern.load' op in lower-indices: cannot prove that its addr" in err
    assert "it fails for a1 = " in err


def test_reaching_the_limit_is_no_proof(opt):
    status, _, err = opt(RECIPROCAL, "--verify-masks=limit=1")
    assert status == 1 and "z3 reached its limit" in err


def test_what_has_no_meaning_is_no_proof(opt):
    text = RECIPROCAL.replace("  %true =", '  "other.op"() : () -> ()\n  %true =')
    status, _, err = opt(text, "--verify-masks", "--allow-unregistered-dialect")
    assert status == 1 and "in.mlir:3:3: error: 'other.op' op in the input: cannot prove" in err


def test_an_unknown_pass_is_refused_with_advice(opt, monkeypatch):
    monkeypatch.setattr("pipeline.passes.verify_masks._COMPARED", ("peel", "lower-indices"))
    status, _, err = opt(RECIPROCAL, "--verify-masks")
    assert status == 1 and "op in eliminate-masks: cannot prove" in err
    assert "add its name to `_COMPARED`" in err


def test_missing_z3_names_the_install(opt, monkeypatch):
    monkeypatch.setitem(sys.modules, "z3", None)
    status, _, err = opt(RECIPROCAL, "--verify-masks")
    assert status == 1 and "pip install z3-solver" in err
