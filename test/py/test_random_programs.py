"""Random programs equal eager. tools/fuzz.py checks many more, and shrinks those that fail."""

import pytest
from random_attention import attentions
from random_programs import drawn, search


@pytest.mark.parametrize("seed", range(32))
def test_random_program(device, seed):
    program = drawn(seed)
    print(program)
    program.check(device)


@pytest.mark.parametrize("seed", range(8))
def test_random_attention(device, seed):
    program = drawn(seed, attentions)
    print(program)
    program.check(device)


def test_programs_are_varied():
    programs = [drawn(seed) for seed in range(60)]
    assert len({program.lines for program in programs}) >= 55
    assert sum(len(program.lines) > 3 for program in programs) >= 50


def test_failures_shrink():
    def sums(program):
        return ".sum(" in repr(program)

    seed = next(seed for seed in range(60) if sums(found := drawn(seed)) and len(found.lines) > 4)
    smallest = search(seed, sums, shrink=True)
    assert len(smallest.lines) == 2, smallest
