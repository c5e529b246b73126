"""Settles a nest's axes and arguments, in a form that is equal for kernels that are the same."""

from dataclasses import dataclass, field
from functools import cmp_to_key
from math import prod
from pathlib import PurePath
from typing import Any, NamedTuple

from pipeline import ir, symbolic
from pipeline.passes.fuse.nest import Nest
from pipeline.passes.fuse.steps import PART, Step
from pipeline.symbolic import Atom, Expr


class Instruction(NamedTuple):
    """A step whose `args` are positions in the body, and whose `Place` is an argument's number.

    Its expressions name the axes `x0, x1, ...`, the sizes `n0, n1, ...` and indices `y0, y1, ...`.
    """

    op: str
    dtype: str
    data: Any
    exprs: tuple[Expr, ...]
    args: tuple[int, ...]


@dataclass(frozen=True)
class Kernel:
    pointers: tuple[str, ...]  # their dtypes
    scalars: tuple[str, ...]  # their types: "index" for each size, then those of numbers
    sizes: tuple[Expr, ...]  # of the axes
    split: tuple[Expr, int] | None  # the axes and the number of parts
    body: tuple[Instruction, ...]
    backwards: bool
    locations: list[ir.Location] = field(compare=False)


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    buffers: list[ir.Value]
    scalars: list[Expr]


def count_flops(kernel: Kernel, sizes: list[int]) -> int:
    """Each operation but a cast counts once for each point of the axes that its operands have."""
    varies: list[set[str]] = []
    indices: dict[str, set[str]] = {}
    total = 0
    for step in kernel.body:
        names = set().union(*(varies[at] for at in step.args))
        for name in (name for e in step.exprs for name in e.symbols):
            names |= indices.get(name, {name})
        if step.op in ("pointwise", "reduce", "scan") and step.data != "cast":
            total += prod(size for at, size in enumerate(sizes) if f"x{at}" in names)
        if step.op == "indirect":
            indices[step.data[0]] = names
        varies.append(names - step.exprs[0].symbols if step.op == "reduce" else names)
    return total


def order_axes(nest: Nest, accesses: list[tuple[Expr, float]]) -> None:
    """Sorts the axes as most bytes have them in memory. `accesses` are addresses and weights."""
    bounds = nest.symbols.bounds

    def stride(address: Expr, axis: str) -> float:
        steps = max(1, min(nest.points([axis]) - 1, 8))
        moved = address.substitute({axis: symbolic.expr(steps)})
        return abs(bounds.hint(moved) - bounds.hint(address)) / steps

    strides = [({a: stride(e, a) for a in nest.axes if a in e.symbols}, w) for e, w in accesses]

    def outer_first(a: str, b: str) -> float:
        return sum(w * ((s[a] < s[b]) - (s[a] > s[b])) for s, w in strides if s.get(a) and s.get(b))

    nest.axes.sort(key=cmp_to_key(outer_first))  # type: ignore[arg-type]


def flatten_axes(nest: Nest, steps: list[Step]) -> None:
    """Joins each two neighbouring axes that every step treats as one."""
    sizes, scanned = nest.symbols.sizes, nest.scanned()
    at = len(nest.axes) - 1
    while at > 0:
        outer, inner = nest.axes[at - 1 : at + 1]
        whole = symbolic.symbol(outer) * sizes[inner] + symbolic.symbol(inner)
        joint = {outer: symbolic.expr(0), inner: whole}
        agrees = (
            (outer in e.symbols) == (inner in e.symbols) if names_axes else e.substitute(joint) == e
            for step in steps
            for e, names_axes in _expressions(step)
        )
        if not scanned & {outer, inner} and all(agrees):
            axis = nest.symbols.new(sizes[outer] * sizes[inner])
            values = {outer: symbolic.expr(0), inner: symbolic.symbol(axis)}
            for step in steps:
                step.exprs = tuple(e.substitute(values) for e in step.exprs)
            nest.split = nest.split.substitute(values)
            nest.axes[at - 1 : at + 1] = [axis]
        at -= 1


def _expressions(step: Step) -> list[tuple[Expr, bool]]:
    """Each expression, and whether it only stands for the set of axes that it names."""
    has_axes = step.op in ("reduce", "scan", "store")
    return [(e, has_axes and at == len(step.exprs) - 1) for at, e in enumerate(step.exprs)]


class _Sizes:
    """Replaces the products of the host's symbols in expressions by a kernel's arguments."""

    def __init__(self, local: dict[str, Expr], exprs: list[Expr]) -> None:
        self._local = local
        self.arguments: list[tuple[Atom, ...]] = []
        self._products: dict[tuple[Atom, ...], Expr] = {(): symbolic.expr(1)}
        found: dict[tuple[Atom, ...], None] = {}
        for e in exprs:
            self._collect(e, found)
        # Short products come first, so that a stride stays the product of the sizes within it.
        for factors in sorted(found, key=len):
            self._products[factors] = self._factorise(factors)

    def _outside(self, monomial: tuple[Atom, ...]) -> tuple[Atom, ...]:
        return tuple(atom for atom in monomial if atom.symbols.isdisjoint(self._local))

    def _collect(self, value: Expr, found: dict[tuple[Atom, ...], None]) -> None:
        for monomial in sorted(value.terms):
            found[outside := self._outside(monomial)] = None
            for arg in (arg for atom in monomial if atom not in outside for arg in atom.args):
                self._collect(arg, found)

    def _factorise(self, factors: tuple[Atom, ...]) -> Expr:
        if not factors:
            return symbolic.expr(1)
        for number, known in enumerate(self.arguments):
            if (rest := Expr({factors: 1}).exact_quotient(Expr({known: 1}))) is not None:
                return symbolic.symbol(f"n{number}") * self._factorise(*rest.terms)
        self.arguments.append(factors)
        return symbolic.symbol(f"n{len(self.arguments) - 1}")

    def rename(self, value: Expr) -> Expr:
        total = symbolic.expr(0)
        for monomial, coefficient in value.terms.items():
            outside = self._outside(monomial)
            term = self._products[outside] * coefficient
            for atom in (atom for atom in monomial if atom not in outside):
                args = map(self.rename, atom.args)
                term *= symbolic.APPLY[atom.kind](*args) if atom.args else self._local[atom]
            total += term
        return total


def _message(failure: str, step: Step) -> str:
    """It names no folder, since it becomes part of a binary that may be given away."""
    label, file, line = ir.source_of(step.location)
    place = f" at {PurePath(file).name}:{line}" if file else ""
    return failure + (f" in {label}" if label else "") + place


def describe_launch(nest: Nest, steps: list[Step], parts: int, backwards: bool) -> Launch:
    """`steps` hold no fetch and no definition."""
    local = {axis: symbolic.symbol(f"x{at}") for at, axis in enumerate(nest.axes)}
    indirect = [step.data[0] for step in steps if step.op == "indirect"]
    local |= {name: symbolic.symbol(f"y{at}") for at, name in enumerate(indirect)}
    local[PART] = symbolic.symbol(PART)
    extents = [nest.symbols.sizes[axis] for axis in nest.axes]
    sizes = _Sizes(local, extents + [e for step in steps for e in step.exprs])
    pointers: dict[tuple[ir.Value, str], int] = {}
    numbers: dict[tuple[str, str], int] = {}
    body: dict[Instruction, int] = {}
    positions: dict[Step, int] = {}
    locations = []
    for step in steps:
        data = step.data
        if step.op == "load":
            data = pointers.setdefault((data.root, step.dtype), len(pointers))
        elif step.op == "store":
            data = (
                pointers.setdefault((data[0].root, step.dtype), len(pointers)),
                data[1],
                len(body),
            )
        elif step.op == "scalar":
            data = numbers.setdefault((data, step.dtype), len(numbers))
        elif step.op == "indirect":
            data = (str(local[data[0]]), data[1], _message("index out of range", step))
        elif step.op == "assert":
            data = _message(data, step)
        elif step.op == "constant":
            data = repr(data)  # tells -0.0 from 0.0, and equals itself for NaN
        args = tuple(positions[arg] for arg in step.args)
        new = Instruction(step.op, step.dtype, data, tuple(map(sizes.rename, step.exprs)), args)
        if new not in body:
            body[new] = len(body)
            locations.append(step.location)
        positions[step] = body[new]
    kernel = Kernel(
        tuple(dtype for _, dtype in pointers),
        ("index",) * len(sizes.arguments) + tuple(dtype for _, dtype in numbers),
        tuple(map(sizes.rename, extents)),
        (nest.split.substitute(local), parts) if parts else None,
        tuple(body),
        backwards,
        locations,
    )
    scalars = [Expr({factors: 1}) for factors in sizes.arguments]
    scalars += [symbolic.symbol(name) for name, _ in numbers]
    return Launch(kernel, [root for root, _ in pointers], scalars)
