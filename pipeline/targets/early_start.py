"""The PTX with which a kernel begins, on a GPU that can start it while the one before still runs.

It asks L2 for its weights, waits for that kernel, and then lets the next one be launched. Nothing
is read or written before the wait. L2 is coherent, so weights that are yet to change do no harm.
"""

import re

from pipeline.targets.binary import MAX_EARLY_PROGRAMS

_UNIT = 16  # bytes, to which a request is aligned
_PIECES = 8  # of a program's share of the weights. It asks for the start of each.
_MOST_BYTES = 16 << 20  # that the programs which run at once ask for, and L2 must keep
_AT_ONCE = 1024  # programs

_START = """{{
    .reg .u32 programs, count;
    .reg .pred few;
    mov.u32 programs, %nctaid.x;
    mov.u32 count, %nctaid.y;
    mul.lo.u32 programs, programs, count;
    mov.u32 count, %nctaid.z;
    mul.lo.u32 programs, programs, count;
    {ahead}
    griddepcontrol.wait;
    setp.le.u32 few, programs, {most};
    @few griddepcontrol.launch_dependents;
}}
"""
_AHEAD = """.reg .u32 piece, at, most, step, length;
    .reg .u64 address;
    mov.u32 piece, %ctaid.z;
    mov.u32 count, %nctaid.y;
    mov.u32 at, %ctaid.y;
    mad.lo.u32 piece, piece, count, at;
    mov.u32 count, %nctaid.x;
    mov.u32 at, %ctaid.x;
    mad.lo.u32 piece, piece, count, at;
    mov.u32 at, %tid.x;
    setp.lt.u32 few, at, {pieces};
    @!few bra asked;
    mad.lo.u32 piece, piece, {pieces}, at;
    min.u32 most, programs, {at_once};
    div.u32 most, {most}, most;
    {requests}
    asked:"""
_REQUEST = """div.u32 step, {units} / {pieces}, programs;
    mul.lo.u32 at, piece, step;
    min.u32 length, step, most;
    mul.lo.u32 length, length, {unit};
    ld.param.u64 address, [{parameter}];
    and.b64 address, address, -{unit};
    mad.wide.u32 address, at, {unit}, address;
    setp.gt.u32 few, length, 0;
    @few cp.async.bulk.prefetch.L2.global [address], length;
"""

FINGERPRINT = _START, _AHEAD, _REQUEST, _PIECES, _MOST_BYTES, _AT_ONCE, MAX_EARLY_PROGRAMS


def wait_first(ptx: str, ttir: str, name: str) -> str:
    """`kern.weights` has the number of each argument that is one, and its bytes."""
    found = re.search(r"kern\.weights = \[([\d, ]+)\]", ttir)
    numbers = list(map(int, found[1].split(","))) if found else []
    requests = [
        _REQUEST.format(
            parameter=f"{name}_param_{at}", units=size // _UNIT, unit=_UNIT, pieces=_PIECES
        )
        for at, size in zip(numbers[::2], numbers[1::2])
    ]
    most = _MOST_BYTES // _UNIT // _PIECES // max(1, len(requests))
    ahead = _AHEAD.format(pieces=_PIECES, at_once=_AT_ONCE, most=most, requests="".join(requests))
    first = _START.format(ahead=ahead if requests else "", most=MAX_EARLY_PROGRAMS)
    start = ptx.index("\n{\n", ptx.index(".visible .entry")) + 3
    return ptx[:start] + first + ptx[start:]
