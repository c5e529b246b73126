"""The scalar code of Philox4x32-10, the counter-based random number generator.

One run gives four words. Neighbouring elements ask for the words of one counter, so where a thread
holds all four, LLVM finds that they share the run.
"""

from pipeline import ir
from pipeline.scalar_code.indexing import compare

_ROUNDS = 10
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def word(
    build: ir.Builder, key: ir.Value, low: ir.Value, high: ir.Value, which: ir.Value
) -> ir.Value:
    """Word number `which` for the 128-bit counter `(low, high)`. All are i64, as is the result."""
    op = build.arith

    def halves(wide: ir.Value) -> list[ir.Value]:
        upper = op("shrui", wide, 32)
        return [build.value("arith.trunci", [half], "i32") for half in (wide, upper)]

    def mix(source: ir.Value, factor: int, other: ir.Value, salt: ir.Value) -> list[ir.Value]:
        upper = build.value("kern.math", [source, build.constant(factor, "i32")], "i32", fn="mulhi")
        return [op("xori", op("xori", upper, other), salt), op("muli", source, factor)]

    keys, state = halves(key), [*halves(low), *halves(high)]
    for _ in range(_ROUNDS):
        a, b, c, d = state
        state = [*mix(c, _MULTIPLIERS[1], b, keys[0]), *mix(a, _MULTIPLIERS[0], d, keys[1])]
        keys = [op("addi", half, step) for half, step in zip(keys, _KEY_STEPS)]
    result, place = state[0], build.value("arith.trunci", [which], "i32")
    for at in (1, 2, 3):
        chosen = compare(build, "eq", place, build.constant(at, "i32"))
        result = op("select", chosen, state[at], result)
    return build.value("arith.extui", [result], "i64")
