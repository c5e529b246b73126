"""Builds index arithmetic and masks in kernels."""

from collections.abc import Iterable, Mapping

from pipeline import ir, symbolic
from pipeline.symbolic import Expr, ExprLike

# Values of `arith.cmpi`'s predicate.
INTEGER_PREDICATES = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")


def build_index(build: ir.Builder, index: ExprLike, values: Mapping[str, ir.Value]) -> ir.Value:
    """`index` as a value of type `index`, given the values of its symbols."""
    index = symbolic.expr(index)
    if index.constant is not None:
        return build.constant(index.constant, "index")
    if (atom := index.atom) and not atom.args:
        return values[atom]
    names = sorted(index.symbols)
    local = index.substitute({name: symbolic.symbol(f"v{at}") for at, name in enumerate(names)})
    return build.value("kern.index", [values[name] for name in names], "index", expr=str(local))


def compare(build: ir.Builder, predicate: str, a: ir.Value, b: ir.Value) -> ir.Value:
    return build.value("arith.cmpi", [a, b], "i1", predicate=INTEGER_PREDICATES.index(predicate))


def build_guard(build: ir.Builder, margin: Expr, values: Mapping[str, ir.Value]) -> ir.Value:
    """`margin >= 0`, written as `a < b` or `a >= b` with the varying terms on the left.

    Triton keeps an access wide only under these two forms, when it sees both sides' divisibility.
    """
    terms = {m: c for m, c in margin.terms.items() if not all(_is_fixed(a, values) for a in m)}
    # A quotient beside plain positions is a limit: where a row's aligned part ends, for one.
    varying = Expr({m: c for m, c in terms.items() if not any(a.args for a in m)} or terms)
    falling = Expr({m: c for m, c in varying.terms.items() if c < 0})
    lanes = {name for name in varying.symbols if ir.made_by(values[name], "kern.lane")}
    if lanes and lanes.isdisjoint((varying - falling).symbols):  # as where programs run backwards
        varying = falling
    fixed = margin - varying
    if all(coefficient < 0 for coefficient in varying.terms.values()):
        predicate, left, right = "slt", -varying, fixed + 1
    else:
        predicate, left, right = "sge", varying, -fixed
    return compare(build, predicate, *(build_index(build, e, values) for e in (left, right)))


def _is_fixed(atom: symbolic.Atom, values: Mapping[str, ir.Value]) -> bool:
    return all(ir.definition(values[name]) is None for name in atom.symbols)


def conjunction(build: ir.Builder, conditions: Iterable[ir.Value]) -> ir.Value:
    result = None
    for condition in conditions:
        result = condition if result is None else build.arith("andi", result, condition)
    return build.constant(1, "i1") if result is None else result
