"""Translates PyTorch's symbolic numbers to ours, and records what is known of each symbol."""

from functools import reduce
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import is_nested_int

from pipeline import ir, symbolic
from pipeline.dialects import host
from pipeline.symbolic import Bounds, Expr
from pipeline.torch_private import python_text

UNKNOWN_SIZE_HINT = 8192  # for a size that depends on data


class Symbols:
    def __init__(self, build: ir.Builder) -> None:
        self.bounds = Bounds()
        self.known: dict[str, dict[str, int]] = {}  # the function's `symbols` attribute
        self._build = build
        self._translated: dict[Any, Expr] = {}
        self._count = 0

    def fresh(self) -> str:
        self._count += 1
        return f"t{self._count}"

    def on_host(self, code: str) -> str:
        """The name of a new symbol, whose value the host computes by this Python."""
        name = self.fresh()
        self._build.value("host.eval", [], host.scalar_type(symbolic.symbol(name)), code=code)
        return name

    def expr(self, number: Any) -> Expr:
        """An int or a symbolic number. What is no polynomial becomes a symbol the host computes."""
        if isinstance(number, int):
            return symbolic.expr(number)
        return self._translate(number.node.expr, number.node.shape_env)

    def _translate(self, term: Any, shape_env: Any) -> Expr:
        if term not in self._translated:
            self._translated[term] = self.bounds.simplify(self._structure(term, shape_env))
        return self._translated[term]

    def _structure(self, term: Any, shape_env: Any) -> Expr:
        if term.is_Integer:
            return symbolic.expr(int(term))
        if term.is_Symbol:
            return self._declare(term.name, term, shape_env)
        kind = type(term).__name__
        if kind in _RULES and all(getattr(arg, "is_integer", False) for arg in term.args):
            return reduce(_RULES[kind], (self._translate(arg, shape_env) for arg in term.args))
        if kind in ("Pow", "PowByNatural") and term.is_integer and term.args[1].is_Integer:
            return symbolic.product([self._translate(term.args[0], shape_env)] * int(term.args[1]))
        return self._declare(self.on_host(python_text(term)), term, shape_env)

    def _declare(self, name: str, term: Any, shape_env: Any) -> Expr:
        if getattr(term, "is_integer", False):
            limits = shape_env.bound_sympy(term)
            example = term.xreplace(shape_env.backed_var_to_val)
            known = {"min": limits.lower, "max": limits.upper, "hint": example}
            known = {k: int(v) for k, v in known.items() if isinstance(v, sympy.Integer)}
            known = {k: v for k, v in known.items() if abs(v) < 2**62}
            known.setdefault("hint", min(UNKNOWN_SIZE_HINT, known.get("max", UNKNOWN_SIZE_HINT)))
            if known.get("min") == 2:  # PyTorch's way to say "not 0 or 1"; export lets 1 through
                known["min"] = 1
            self.known[name] = known
            self.bounds.declare(name, known.get("min"), known.get("max"), hint=known["hint"])
        return symbolic.symbol(name)


def is_symbolic(value: Any) -> bool:
    """The ragged size of a jagged tensor is no number, but an object that calls pass on."""
    if isinstance(value, torch.SymInt):
        return not is_nested_int(value)
    return isinstance(value, torch.SymFloat | torch.SymBool)


_RULES: dict[str, Any] = {
    "Add": Expr.__add__,
    "Mul": Expr.__mul__,
    "FloorDiv": Expr.__floordiv__,
    "CleanDiv": Expr.__floordiv__,
    "Mod": Expr.__mod__,
    "PythonMod": Expr.__mod__,
    "Max": symbolic.maximum,
    "Min": symbolic.minimum,
}
