"""The limits on input. MLIR's parser and printer recurse into each bracket."""

import re

MAX_BYTES = 16 << 20
MAX_NESTING = 200

# Strings, comments, arrows and comparisons are matched so that their brackets do not count.
_TOKEN = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|//.*|->|>=|<=|(?P<open>[(\[{<])|(?P<close>[)\]}>])')


def too_deep_at(text: str) -> int | None:
    """The offset of the first bracket that is nested past the limit."""
    depth = 0
    for token in _TOKEN.finditer(text):
        depth = max(0, depth + bool(token["open"]) - bool(token["close"]))
        if depth > MAX_NESTING:
            return token.start()
    return None
