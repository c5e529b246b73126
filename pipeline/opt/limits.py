"""The limits on input, within which MLIR's recursive parser and printer are safe and quick."""

import re

MAX_BYTES = 16 << 20
MAX_NESTING = 200
MAX_DIGITS = 1000
MAX_ALIAS_PARTS = 1 << 20
STACK_BYTES = 1 << 30  # for the attributes and types of bytecode, whose depth is not measured

_TOKEN = re.compile(
    r'"(?:[^"\\\n]|\\.)*+"?|//.*|->|>=|<='
    r"|(?P<open>(?P<affine>affine_\w+\s*)?[(\[{<])|(?P<close>[)\]}>])"
    r"|(?P<alias>[#!][\w$.]+)(?P<defined>\s*=)?"
    r"|(?P<operator>[-+*]|floordiv|ceildiv|mod\b)"
    rf"|(?P<number>(?<![\w.])\d[\da-fA-Fx]{{{MAX_DIGITS}}})"
)


def excess(text: str) -> tuple[str, int] | None:
    """The first limit that `text` passes, and the offset where.

    An alias counts as what it stands for, and each operator of an affine map as a level.
    """
    depth, defining = 0, ""
    depths, parts = dict[str, int](), dict[str, int]()
    affine_from, operators = None, 0
    for token in _TOKEN.finditer(text):
        if token["defined"] and not depth:
            defining = token["alias"]
            continue
        if token["affine"] and affine_from is None:
            affine_from = depth
        depth = max(0, depth + bool(token["open"]) - bool(token["close"]))
        if affine_from is not None and depth > affine_from:
            operators += bool(token["operator"])
        else:
            affine_from, operators = None, 0
        reached = depth + operators + depths.get(token["alias"], 0)
        if defining:
            depths[defining] = max(depths.get(defining, 0), reached)
            parts[defining] = parts.get(defining, 0) + parts.get(token["alias"], 1)
        if reached > MAX_NESTING:
            return f"nested more than {MAX_NESTING} levels deep", token.start()
        if token["number"]:
            return f"a number has more than {MAX_DIGITS} digits", token.start()
        if parts.get(defining, 0) > MAX_ALIAS_PARTS:
            return f"an alias stands for more than {MAX_ALIAS_PARTS} parts", token.start()
        if token["close"] and not depth:
            defining = ""
    return None
