"""The kinds of symbols in a kernel's indices. Each is named by its kind's letter and a number."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from pipeline import symbolic


@dataclass(frozen=True)
class Kind:
    """`LANE(2)` is the name "l2", and `name in LANE` asks for a name's kind."""

    letter: str
    word: str

    def __call__(self, number: int) -> str:
        return f"{self.letter}{number}"

    def __contains__(self, name: str) -> bool:
        return name[0] == self.letter and name[1:].isdecimal()

    def symbol(self, number: int) -> symbolic.Expr:
        return symbolic.symbol(self(number))

    def numbers(self, names: Iterable[str]) -> list[int]:
        """The numbers of those `names` that are of this kind, in rising order."""
        return sorted(int(name[1:]) for name in names if name in self)


ARGUMENT = Kind("a", "arg")
AXIS = Kind("x", "axis")  # a point of an untiled kernel
PROGRAM = Kind("p", "program")  # along a dimension of the grid
LANE = Kind("l", "lane")  # along a dimension of the tile
COUNTER = Kind("k", "counter")  # of a loop
OPAQUE = Kind("u", "index")  # one that only its limits describe, such as an index from memory
LIMIT = Kind("e", "limit")  # of a loop, which data gives
PART = "part"  # the value of `kern.part`

_WORDS = {
    kind.letter: kind.word for kind in (ARGUMENT, AXIS, PROGRAM, LANE, COUNTER, OPAQUE, LIMIT)
}


def only(names: Iterable[str], *kinds: Kind) -> bool:
    """Whether each name is of one of the `kinds`."""
    return all(any(name in kind for kind in kinds) for name in names)


def in_words(value: object) -> str:
    """The text of an expression for a reader: "lane0 < arg2" in place of "l0 < a2"."""
    return re.sub(r"\b[a-z](?=\d)", lambda found: _WORDS.get(found[0], found[0]), str(value))
