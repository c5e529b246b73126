"""Python's arithmetic on sizes, as C. The helpers that it calls are in host.h."""

import ast
import math
from collections.abc import Mapping
from functools import reduce
from typing import NamedTuple

from pipeline.errors import UnsupportedError


class Number(NamedTuple):
    code: str
    is_float: bool = False


_INFIX: dict[type, str] = {
    **{ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.BitAnd: "&", ast.BitOr: "|"},
    **{ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="},
    **{ast.And: "&&", ast.Or: "||"},
}
_CHECKED = {ast.Mult: "mul", ast.FloorDiv: "floordiv", ast.Mod: "mod"}
_ROUNDINGS = {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "int": "trunc", "round": "rint"}
_REAL_FUNCTIONS = ("sqrt", "log2", "log", "exp", "sin", "cos", "tan", "tanh")


def string(text: str) -> str:
    """A C string literal. A question mark could begin a trigraph."""
    plain = set(range(32, 127)) - set(b'"\\?')
    return '"' + "".join(chr(b) if b in plain else f"\\{b:03o}" for b in text.encode()) + '"'


def literal(value: int | float) -> Number:
    if isinstance(value, int):
        wrapped = (value + 2**63) % 2**64 - 2**63  # an unsigned argument keeps its bits
        return Number("INT64_MIN" if wrapped == -(2**63) else str(wrapped))
    return Number(repr(value).upper().replace("INF", "INFINITY"), is_float=True)


def translate(python: str, symbols: Mapping[str, Number]) -> Number:
    def visit(node: ast.expr) -> Number:
        match node:
            case ast.Constant(value=int() | float() as value):
                return literal(value)
            case ast.Attribute(value=ast.Name(id="math"), attr="inf" | "nan" | "pi" | "e" as name):
                return literal(getattr(math, name))
            case ast.Name(id=name) if name in symbols:
                return symbols[name]
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                inner = visit(operand)
                return Number(f"(-{inner.code})", inner.is_float)
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return Number(f"(!{visit(operand).code})")
            case ast.BinOp(left=left, op=op, right=right):
                if found := _binary(type(op), visit(left), visit(right)):
                    return found
            case ast.Compare(left=left, ops=[op], comparators=[right]) if type(op) in _INFIX:
                return Number(f"({visit(left).code} {_INFIX[type(op)]} {visit(right).code})")
            case ast.BoolOp(op=op, values=values):
                tests = (f"{visit(value).code} != 0" for value in values)
                return Number(f"({f' {_INFIX[type(op)]} '.join(tests)})")
            case ast.IfExp(test=test, body=body, orelse=other):
                a, b = visit(body), visit(other)
                code = f"({visit(test).code} != 0 ? {a.code} : {b.code})"
                return Number(code, a.is_float or b.is_float)
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), keywords=[]):
                plain = name.removeprefix("_").removeprefix("sym_")
                if found := _function(plain, [visit(argument) for argument in node.args]):
                    return found
        raise UnsupportedError(f"C cannot compute {ast.unparse(node)}, in the size {python}")

    return visit(ast.parse(python, mode="eval").body)


def _binary(op: type, a: Number, b: Number) -> Number | None:
    is_float = a.is_float or b.is_float
    if op in _CHECKED and not is_float:
        return Number(f"{_CHECKED[op]}(c, {a.code}, {b.code})")
    if op is ast.Div:
        return Number(f"((double){a.code} / {b.code})", True)
    if op is ast.Pow and is_float:
        return Number(f"pow({a.code}, {b.code})", True)
    if op is ast.Pow:
        return Number(f"power(c, {a.code}, {b.code})")
    return Number(f"({a.code} {_INFIX[op]} {b.code})", is_float) if op in _INFIX else None


def _function(name: str, arguments: list[Number]) -> Number | None:
    is_float, codes = any(x.is_float for x in arguments), [x.code for x in arguments]
    if name in ("min", "max") and len(codes) > 1:
        function = f"f{name}" if is_float else name
        return Number(reduce(lambda a, b: f"{function}({a}, {b})", codes), is_float)
    if len(codes) != 1:
        return None
    if name in _ROUNDINGS:
        return Number(f"(int64_t){_ROUNDINGS[name]}({codes[0]})" if is_float else codes[0])
    if name == "abs":
        code = f"fabs({codes[0]})" if is_float else f"max({codes[0]}, -{codes[0]})"
        return Number(code, is_float)
    if name == "float":
        return Number(f"(double){codes[0]}", True)
    return Number(f"{name}({codes[0]})", True) if name in _REAL_FUNCTIONS else None
