"""Finds the sums of an untiled kernel that need not wait for the maximum that their terms subtract.

    %top = kern.reduce "max" %x
    %weight = exp(%x - max(%top, floor))
    %total = kern.reduce "sum" %weight          %out = kern.contract %weight, %value

Each term is proportional to `exp(-max(top, floor))`. So a loop may use the maximum so far, and
rescale its sums whenever that rises.
"""

from enum import Enum, auto
from math import e, isclose, isfinite, log2

from pipeline import ir
from pipeline.passes.tile.plan import Rescale


class _Form(Enum):
    """How a value depends on the maximum."""

    NOT = auto()
    SHIFT = auto()
    EXPONENT = auto()
    BINARY_EXPONENT = auto()
    PROPORTIONAL = auto()
    OTHERWISE = auto()


def online_softmaxes(ops: list[ir.Op]) -> list[Rescale]:
    found = []
    for shift in (op for op in ops if op.name == "arith.maximumf"):
        top, floor = ir.made_by(shift.operands[0], "kern.reduce"), ir.constant_of(shift.operands[1])
        if top is None or ir.get(top, "kind") != "max" or floor is None or not isfinite(floor):
            continue
        forms, sums = dict.fromkeys(_not_yet_known(top, ops), _Form.OTHERWISE), []
        forms[shift.result] = _Form.SHIFT
        for op in ops:
            own = [forms.get(operand, _Form.NOT) for operand in op.operands]
            if op != shift and set(own) - {_Form.NOT}:
                forms |= dict.fromkeys(op.results, _form(op, own, top.operands[0]))
                is_sum = op.name == "kern.contract" or ir.get(op, "kind") == "sum"
                is_along = op.name != "kern.store" and ir.get(op, "axes") == ir.get(top, "axes")
                sums += [op] * (is_sum and is_along and _has_one_factor(own))
        found.append(Rescale(top, floor, tuple(sums)))
    return [softmax for softmax in found if softmax.sums]


def _not_yet_known(top: ir.Op, ops: list[ir.Op]) -> list[ir.Value]:
    """While the maximum's loop runs: the results along its axes, but for those that it needs."""
    needed = set(top.operands)
    for op in reversed(ops):
        needed.update(() if needed.isdisjoint(op.results) else op.operands)
    along = (op for op in ops if ir.get(op, "axes") == ir.get(top, "axes"))
    return [result for op in along for result in op.results if result not in needed]


def _has_one_factor(forms: list[_Form]) -> bool:
    return [form for form in forms if form is not _Form.NOT] == [_Form.PROPORTIONAL]


def _form(op: ir.Op, forms: list[_Form], scores: ir.Value) -> _Form:
    numbers = [ir.constant_of(operand) for operand in op.operands]
    match ir.get(op, "fn") or op.name.removeprefix("arith."), *forms:
        case "subf", _Form.NOT, _Form.SHIFT if op.operands[0] == scores:
            return _Form.EXPONENT
        case "mulf", _Form.EXPONENT, _Form.NOT if isclose(numbers[1] or 0, log2(e), rel_tol=1e-7):
            return _Form.BINARY_EXPONENT
        case ("exp", _Form.EXPONENT) | ("fast_exp2", _Form.BINARY_EXPONENT):
            return _Form.PROPORTIONAL
        case "mulf" | "extf" | "truncf", *_ if _has_one_factor(forms):
            return _Form.PROPORTIONAL
        case "divf" | "fast_div", _Form.PROPORTIONAL, _Form.NOT:
            return _Form.PROPORTIONAL
        case "select", _Form.NOT, *_ if _has_one_factor(forms) and 0 in numbers[1:]:
            return _Form.PROPORTIONAL
    return _Form.OTHERWISE
