"""The PTX with which a kernel begins, on a GPU that can start it while the one before still runs.

It asks L2 for its weights, waits for that kernel, and then lets the next one be launched. Nothing
is read or written before the wait. L2 is coherent, so weights that are yet to change do no harm.
"""

import re

from pipeline.targets.binary import MAX_EARLY_PROGRAMS

_START = f"""{{{{
    .reg .u32 programs, count;
    .reg .pred few;
    {{requests}}
    griddepcontrol.wait;
    mov.u32 programs, %nctaid.x;
    mov.u32 count, %nctaid.y;
    mul.lo.u32 programs, programs, count;
    mov.u32 count, %nctaid.z;
    mul.lo.u32 programs, programs, count;
    setp.le.u32 few, programs, {MAX_EARLY_PROGRAMS};
    @few griddepcontrol.launch_dependents;
}}}}
"""
_REQUEST = """{{
    .reg .u32 number, at;
    .reg .u64 address;
    mov.u32 number, %ctaid.z;
    mov.u32 count, %nctaid.y;
    mov.u32 at, %ctaid.y;
    mad.lo.u32 number, number, count, at;
    mov.u32 count, %nctaid.x;
    mov.u32 at, %ctaid.x;
    mad.lo.u32 number, number, count, at;
    mov.u32 at, %tid.x;
    setp.eq.u32 few, at, 0;
    setp.lt.and.u32 few, number, {programs}, few;
    ld.param.u64 address, [{parameter}];
    mad.wide.u32 address, number, {share}, address;
    @few cp.async.bulk.prefetch.L2.global [address], {length};
}}"""

FINGERPRINT = _START, _REQUEST


def wait_first(ptx: str, ttir: str, name: str) -> str:
    """The function's `kern.weights` says what to ask for, as `tile/weights.py` describes."""
    found = re.search(r"kern\.weights = \[([\d, ]+)\]", ttir)
    numbers = map(int, found[1].split(",") if found else ())
    requests = (
        _REQUEST.format(parameter=f"{name}_param_{at}", programs=count, share=share, length=length)
        for at, count, share, length in zip(*[numbers] * 4)
    )
    start = ptx.index("\n{\n", ptx.index(".visible .entry")) + 3
    return ptx[:start] + _START.format(requests="".join(requests)) + ptx[start:]
