"""Python source in the making: its lines, the objects that it names, and the symbols it knows."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from pipeline.dialects.host import Buffer
from pipeline.errors import UnsupportedError
from pipeline.runtime.plan import Contents
from pipeline.symbolic import Expr


def tuple_of(items: Iterable[object]) -> str:
    texts = list(map(str, items))
    return f"({texts[0]},)" if len(texts) == 1 else f"({', '.join(texts)})"


class Source:
    """The body of `main(_arguments)`. Symbols are its variables; its other names begin with `_`."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.globals: dict[str, Any] = {"math": math, "torch": torch}
        self.bound: set[str] = set()
        self._names: dict[int, str] = {}
        self._unsolved: dict[Expr, str] = {}  # expressions whose values are known, as a whole

    def line(self, text: str) -> None:
        self.lines.append(text)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(header)
        start = len(self.lines)
        yield
        self.lines[start:] = [f"    {line}" for line in self.lines[start:]]

    def refer(self, thing: Any, label: str | None = None) -> str:
        """A global name for an object."""
        if id(thing) not in self._names:
            label = label or getattr(thing, "__name__", None) or type(thing).__name__
            name = "_" + "".join(c if c.isascii() and c.isalnum() else "_" for c in label)
            name += f"_{len(self.globals)}"
            self._names[id(thing)], self.globals[name] = name, thing
        return self._names[id(thing)]

    def knows(self, value: Expr) -> bool:
        return value.symbols <= self.bound or value in self._unsolved

    def expr(self, value: Expr) -> str:
        if value.symbols <= self.bound:
            return str(value)
        if value in self._unsolved:
            return self._unsolved[value]
        missing = ", ".join(sorted(value.symbols - self.bound))
        raise UnsupportedError(f"the size {value} needs {missing}, which no input or result shows")

    def exprs(self, values: Iterable[Expr]) -> str:
        return tuple_of(map(self.expr, values))

    def bind(self, values: Iterable[tuple[str, Contents]]) -> None:
        """Gives new symbols their values, from variables and what their types say of them."""
        scalars, sizes, strides = [], [], []
        for variable, contents in values:
            if isinstance(contents, Expr):
                scalars.append((contents, variable))
            elif isinstance(contents, Buffer):
                sizes += [(e, f"{variable}.size({d})") for d, e in enumerate(contents.shape)]
                strides += [(e, f"{variable}.stride({d})") for d, e in enumerate(contents.strides)]
        # Strides come last, because an input's may differ from its type's.
        shown: list[tuple[Expr, str]] = []
        for group in (scalars + sizes, strides):
            shown += [(value, code) for value, code in group if not self.knows(value)]
            for value, code in shown:
                if value.atom:
                    self._solve(value, code)
            while any([self._solve(value, code) for value, code in shown]):
                pass
        for value, code in shown:
            if not self.knows(value):
                self._unsolved[value] = f"_size{len(self._unsolved)}"
                self.line(f"{self._unsolved[value]} = {code}")

    def _solve(self, value: Expr, code: str) -> bool:
        """Binds the one unknown of `value == code`, if `value` is linear in it."""
        if (solvable := value.linear_in_unknown(self.bound)) is None:
            return False
        name, slope, rest = solvable
        if rest != 0:
            code = f"({code} - ({rest}))"
        if slope != 1:
            code += f" // {slope}" if slope.constant else f" // ({slope} or 1)"
        self.line(f"{name} = {code}")
        self.bound.add(name)
        return True

    def text(self) -> str:
        return "def main(_arguments):\n" + "".join(f"    {line}\n" for line in self.lines)
