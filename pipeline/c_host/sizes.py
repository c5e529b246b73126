"""The start of the generated function: it reads the symbols from the inputs, and checks them."""

from collections.abc import Iterable

from pipeline.c_host.expressions import Number, string, translate
from pipeline.errors import UnsupportedError
from pipeline.runtime.graph import CompiledGraph
from pipeline.symbolic import Expr


class Sizes:
    def __init__(self, graph: CompiledGraph, inputs: range) -> None:
        self.lines: list[str] = []
        self._symbols: dict[str, Number] = {}
        self._origins: dict[str, str] = {}
        plan, names = graph.plan, graph.contract.names
        shown = [
            (size, f"c->inputs[{index}].sizes[{dim}]", f"from dimension {dim} of {names[value]}")
            for index, value in enumerate(inputs)
            for dim, size in enumerate(plan.buffer(value).shape)
        ]
        shown.sort(key=lambda entry: not entry[0].atom)
        while any([self._solve(*entry) for entry in shown]):
            pass
        conditions = *graph.contract.conditions, *plan.range_conditions()
        for python, symbols in {python: symbols for symbols, python in conditions}.items():
            if set(symbols) <= self._origins.keys():
                self._require(python, sorted(symbols))
        for index, value in enumerate(inputs):
            self.lines.append(f"expect_input(c, {index}, {self.list(plan.buffer(value).shape)});")
        self.lines.append("if (c->failed) return;")
        for step in plan.named("host.eval"):
            result = plan.values[step.results[0]]
            assert isinstance(result, Expr)
            if result.symbols - self._symbols.keys():
                self._define(str(result), self.number(step.attributes["code"], step.place))

    def number(self, python: object, place: str = "") -> Number:
        try:
            return translate(str(python), self._symbols)
        except UnsupportedError as failure:
            raise UnsupportedError(f"{failure}{place and f' at {place}'}") from None

    def code(self, size: Expr | int) -> str:
        return self.number(size).code

    def list(self, sizes: Iterable[Expr | int]) -> str:
        return f"LIST({', '.join(map(self.code, sizes)) or 0})"

    def _define(self, name: str, number: Number) -> None:
        variable = f"_{name}"  # apart from every name of C's and of ours
        type = "double" if number.is_float else "int64_t"
        self.lines.append(f"MAYBE_UNUSED const {type} {variable} = {number.code};")
        self._symbols[name] = Number(variable, number.is_float)

    def _solve(self, size: Expr, code: str, origin: str) -> bool:
        """Defines the one unknown of `size == code`, if `size` is linear in it."""
        if (solvable := size.linear_in_unknown(self._symbols)) is None:
            return False
        name, slope, rest = solvable
        if rest != 0:
            code = f"{code} - {self.code(rest)}"
        if slope != 1:
            code = f"floordiv(c, {code}, {self.code(slope)})"
        self._define(name, Number(code))
        self._origins[name] = origin
        return True

    def _require(self, python: str, symbols: Iterable[str]) -> None:
        found = ", ".join(f"{name} ({self._origins[name]}) is \0" for name in symbols)
        message = f"the program requires {python}, but {found}"
        format = string(message.replace("%", "%%").replace("\0", "%lld"))
        values = "".join(f", (long long){self._symbols[name].code}" for name in symbols)
        self.lines += [f"if (!{self.number(python).code})", f"  fail(c, {format}{values});"]
