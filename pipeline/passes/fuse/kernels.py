"""Settles a nest's axes and arguments, in a form that is equal for kernels that are the same."""

from dataclasses import dataclass, field, replace
from functools import cmp_to_key, partial
from math import prod
from typing import NamedTuple

from pipeline import ir, symbolic
from pipeline.dialects.symbols import AXIS, PART, Kind
from pipeline.passes.fuse import steps
from pipeline.passes.fuse.nest import Nest
from pipeline.passes.fuse.steps import Axes, Step
from pipeline.symbolic import Atom, Expr

SIZE, INDIRECT = Kind("n", "size"), Kind("y", "index")


class Instruction(NamedTuple):
    """A step whose inputs are positions in the body, with symbols of the kinds above or `AXIS`."""

    op: steps.Op
    dtype: str
    args: tuple[int, ...]
    mask: int | None
    argument: int  # the number of the pointer that it accesses, or of the `Scalar` that it is


@dataclass(frozen=True)
class Kernel:
    pointers: tuple[str, ...]  # their dtypes
    scalars: tuple[str, ...]  # their types: "index" for each size, then those of numbers
    sizes: tuple[Expr, ...]  # of the axes
    split: Axes
    parts: int  # of those
    body: tuple[Instruction, ...]
    backwards: bool
    locations: list[ir.Location] = field(compare=False)


@dataclass(frozen=True)
class Call:
    kernel: Kernel
    buffers: list[ir.Value]
    scalars: list[Expr]


def count_flops(kernel: Kernel, sizes: list[int]) -> int:
    """Each operation but a cast counts once for each point of the axes that its operands have."""
    varies: list[set[str]] = []
    indices: dict[str, set[str]] = {}
    total = 0
    for op, _, args, mask, _ in kernel.body:
        names = set().union(*(varies[at] for at in (*args, mask) if at is not None))
        for name in (name for e in op.exprs for name in e.symbols):
            names |= indices.get(name, {name})
        names |= op.axes if isinstance(op, steps.Combine) else set()
        if isinstance(op, steps.Pointwise | steps.Combine) and op != steps.Pointwise("cast"):
            total += prod(sizes[axis] for axis in AXIS.numbers(names)) * (
                1 + isinstance(op, steps.Contract)
            )
        if isinstance(op, steps.Indirect):
            indices[op.name] = names
        varies.append(names - op.axes if isinstance(op, steps.Reduce) else names)
    return total


def order_axes(nest: Nest, accesses: list[tuple[Expr, float]]) -> None:
    """Sorts the axes as most bytes have them in memory. `accesses` are addresses and weights."""
    bounds = nest.symbols.bounds

    def stride(address: Expr, axis: str) -> float:
        reach = max(1, min(nest.points([axis]) - 1, 8))
        moved = address.substitute({axis: symbolic.expr(reach)})
        return abs(bounds.hint(moved) - bounds.hint(address)) / reach

    strides = [({a: stride(e, a) for a in nest.axes if a in e.symbols}, w) for e, w in accesses]

    def outer_first(a: str, b: str) -> float:
        return sum(w * ((s[a] < s[b]) - (s[a] > s[b])) for s, w in strides if s.get(a) and s.get(b))

    nest.axes.sort(key=cmp_to_key(outer_first))  # type: ignore[arg-type]


def flatten_axes(nest: Nest, body: list[Step]) -> None:
    """Joins each two neighbouring axes that every step treats as one."""
    sizes, scanned = nest.symbols.sizes, nest.scanned()
    at = len(nest.axes) - 1
    while at > 0:
        outer, inner = nest.axes[at - 1 : at + 1]
        whole = symbolic.symbol(outer) * sizes[inner] + symbolic.symbol(inner)
        joint = {outer: symbolic.expr(0), inner: whole}
        sets = (step.op.axes for step in body if isinstance(step.op, steps.Combine | steps.Store))
        if (
            not scanned & {outer, inner}
            and all((outer in axes) == (inner in axes) for axes in sets)
            and all(e.substitute(joint) == e for step in body for e in step.op.exprs)
        ):
            axis = nest.symbols.new(sizes[outer] * sizes[inner])
            values = {outer: symbolic.expr(0), inner: symbolic.symbol(axis)}
            new_axes = partial(nest.symbols.substituted, values=values)
            for step in body:
                step.rewrite(partial(Expr.substitute, values=values), new_axes)
            nest.split = new_axes(nest.split)
            nest.axes[at - 1 : at + 1] = [axis]
        at -= 1


class _Sizes:
    """Replaces the products of the host's symbols in expressions by a kernel's arguments."""

    def __init__(self, local: dict[str, str], exprs: list[Expr]) -> None:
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
                return SIZE.symbol(number) * self._factorise(*rest.terms)
        self.arguments.append(factors)
        return SIZE.symbol(len(self.arguments) - 1)

    def rename(self, value: Expr) -> Expr:
        total = symbolic.expr(0)
        for monomial, coefficient in value.terms.items():
            outside = self._outside(monomial)
            term = self._products[outside] * coefficient
            for atom in (atom for atom in monomial if atom not in outside):
                if atom.args:
                    term *= symbolic.APPLY[atom.kind](*map(self.rename, atom.args))
                else:
                    term *= symbolic.symbol(self._local[atom])
            total += term
        return total


def describe_call(nest: Nest, body: list[Step], parts: int, backwards: bool) -> Call:
    """Consumes `body`, which holds no fetch and no definition."""
    indirect = [step.op.name for step in body if isinstance(step.op, steps.Indirect)]
    local = {axis: AXIS(at) for at, axis in enumerate(nest.axes)} | {PART: PART}
    local |= {name: INDIRECT(at) for at, name in enumerate(indirect)}
    extents = [nest.symbols.sizes[axis] for axis in nest.axes]
    sizes = _Sizes(local, extents + [e for step in body for e in step.op.exprs])

    def renamed(axes: Axes) -> Axes:
        return frozenset(local[axis] for axis in axes)

    pointers: dict[tuple[ir.Value, str], int] = {}
    numbers: dict[tuple[str, str], int] = {}
    indices: dict[object, str] = {}
    instructions: list[Instruction] = []
    known: dict[Instruction, int] = {}
    positions: dict[Step | None, int] = {}
    locations = []
    for step in body:
        step.rewrite(sizes.rename, renamed)
        op, argument, mask = step.op, 0, positions.get(step.mask)
        args = tuple(positions[arg] for arg in step.args)
        if isinstance(op, steps.Load | steps.Store):
            argument = pointers.setdefault((op.place.root, step.dtype), len(pointers))
        elif isinstance(op, steps.Scalar):
            argument = numbers.setdefault((op.name, step.dtype), len(numbers))
        elif isinstance(op, steps.Indirect):  # each merged nest has its own name for an index
            local[op.name] = indices.setdefault((replace(op, name=""), args, mask), local[op.name])
            op = replace(op, name=local[op.name])
        new = Instruction(op, step.dtype, args, mask, argument)
        if new not in known or isinstance(op, steps.Store):
            known[new] = len(instructions)
            instructions.append(new)
            locations.append(step.location)
        positions[step] = known[new]
    kernel = Kernel(
        tuple(dtype for _, dtype in pointers),
        ("index",) * len(sizes.arguments) + tuple(dtype for _, dtype in numbers),
        tuple(map(sizes.rename, extents)),
        renamed(nest.split),
        parts,
        tuple(instructions),
        backwards,
        locations,
    )
    scalars = [Expr({factors: 1}) for factors in sizes.arguments]
    scalars += [symbolic.symbol(name) for name, _ in numbers]
    return Call(kernel, [root for root, _ in pointers], scalars)
