"""Index rewrites and proofs, checked against every value in small ranges."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import symbolic
from pipeline.symbolic import Bounds, parse, symbol

POINTS = [
    {"n": n, "i": i, "j": j, "k": k}
    for n in (2, 4, 6)
    for i, j, k in itertools.product(range(n), range(4), range(-2, 3))
]
LEAVES = st.sampled_from(["n", "i", "j", "k", "1", "2", "3", "4", "-1", "i*n", "j*n", "i*4"])
DIVISORS = st.sampled_from(["2", "3", "4", "8", "n", "2*n", "n + 1"])
TEXTS = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.builds("({}) {} ({})".format, inner, st.sampled_from("++-*"), inner),
        st.builds("({}) {} ({})".format, inner, st.sampled_from(["//", "%"]), DIVISORS),
        st.builds("{}({}, {})".format, st.sampled_from(["min", "max"]), inner, inner),
    ),
    max_leaves=7,
)


def small_bounds():
    bounds = Bounds()
    bounds.declare("n", 2, 6, multiple=2)
    bounds.declare("i", 0, symbol("n") - 1)
    bounds.declare("j", 0, 3)
    bounds.declare("k", -2, 2)
    return bounds


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(TEXTS)
def test_all_that_is_claimed_holds_at_every_point(text):
    bounds, value, code = small_bounds(), parse(text), compile(text, "expression", "eval")
    truth = [eval(code, dict(point)) for point in POINTS]
    for form in (value, parse(str(value)), bounds.simplify(value)):
        assert [form.evaluate(point) for point in POINTS] == truth
    low, high = bounds.interval(value)
    assert low <= min(truth) and max(truth) <= high
    multiple = bounds.multiple(value)
    assert all(number % multiple == 0 if multiple else number == 0 for number in truth)
    assert not bounds.nonnegative(value - min(truth) - 1)
    assert not bounds.nonnegative(max(truth) - 1 - value)


@pytest.mark.parametrize(
    "text, simpler",
    [
        ("(j*n + i) // n", "j"),
        ("(j*n + i) % n", "i"),
        ("k // n * n + k % n", "k"),
        ("k // 12 * 12 + k // 4 % 3 * 4 + k % 4", "k"),
        ("min(i, n - 1)", "i"),
    ],
)
def test_flattening_is_undone(text, simpler):
    assert small_bounds().simplify(parse(text)) == parse(simpler)


def test_a_tile_is_inside_only_where_it_divides():
    for size, inside in ((1024, True), (1025, False)):
        bounds = Bounds()
        bounds.declare("p", 0, symbolic.ceildiv(size, 256) - 1)
        bounds.declare("l", 0, 255)
        assert bounds.less(parse("p*256 + l"), size) == inside


@pytest.mark.parametrize("text", ["a / b", "f(a)", "1.5", "a, b", ""])
def test_other_text_is_refused(text):
    with pytest.raises(ValueError, match="not an integer expression"):
        parse(text)
