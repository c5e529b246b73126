"""Lets Dynamo compile a user's code as if for the first time, and then forget that it has.

Dynamo keeps its compiles on code objects, and counts them against its limit on recompiles. It can
drop all of a code object's, but not just some. So code that has any is swapped for a copy.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType

from pipeline.torch_private import explaining


@contextmanager
def fresh_dynamo() -> Iterator[None]:
    known = explaining.traced_code()
    used = [code for code in known if _has_compiles(code)]
    copies = {id(code): _copy(code) for code in used}
    holders = gc.get_referrers(*used) if used else []
    originals = {f: f.__code__ for f in holders if type(f) is FunctionType}
    try:
        for function, code in originals.items():
            function.__code__ = copies.get(id(code), code)
        with explaining.no_sizes_seen():
            yield
    finally:
        for function, code in originals.items():
            function.__code__ = code
        older = set(map(id, known))
        for code in explaining.traced_code():
            is_ours = id(code) not in copies and explaining.compiled_versions(code)
            if is_ours or id(code) not in older:
                explaining.forget_compiles(code)


def _has_compiles(code: CodeType) -> bool:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return bool(explaining.compiled_versions(code)) or any(map(_has_compiles, inner))


def _copy(code: CodeType) -> CodeType:
    constants = (_copy(x) if isinstance(x, CodeType) else x for x in code.co_consts)
    return code.replace(co_consts=tuple(constants))
