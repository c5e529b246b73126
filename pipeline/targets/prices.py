"""The constants of the schedule model, which `tools/fit_model.py` fitted to timings of an H100.

`passes/tile/demands.py` says what each name counts. Other GPUs have the same prices: what memory
costs follows from the target's bandwidth, and the rest from its number of multiprocessors.
"""

from typing import NamedTuple


class Shares(NamedTuple):
    """What a product reaches of the nominal speeds."""

    cores: float
    memory: float
    misaligned: float  # of its speed on the tensor cores, where rows do not begin on 16 bytes


# These are not fitted. They follow timings of cuBLAS, and of kernels that were written by hand.
SHARES = {
    "library": Shares(0.72, 0.75, 0.4),
    "generated": Shares(0.42, 0.75, 0.3),
    "vector": Shares(0.42, 0.92, 1),
}
KERNEL_US = 3.5  # of a kernel that does nothing, as the timings had it
OVERLAP = 3.0  # the power of the norm that joins the resources' times
# The registers that ptxas gives a thread, for each unit of each count.
REGISTERS = {
    "least": 5.56,
    "queued": 3.91,
    "kept": 0.5,
    "addresses": 0.21,
    "temporaries": 0.35,
    "staged": 0.49,
    "carried": 5.92,
    "masks": 0.09,
    "ends": 4.76,
    "regrouped": 0.21,
    "transposed": 0.72,
    "scanned": 0.08,
    "functions": 0.04,
}
# The microseconds of each unit of each count, by resource. The last one is `exposed`.
PRICES = {
    "memory": {
        "loads": 0.874,
        "stores": 0.731,
        "scattered loads": 0.151,
        "scattered stores": 11.9,
        "short loads": 0.0129,
        "short stores": 0.204,
        "reread": 1.32,
    },
    "l2": {
        "missed sectors": 2.08e-05,
        "missed lines": 0.00108,
        "store sectors": 0.00028,
        "store lines": 0.00155,
        "partial sectors": 0.000483,
        "atomic sectors": 0.00126,
    },
    "l1": {
        "load lines": 0.000223,
        "load sectors": 6.73e-06,
        "store lines": 0.00022,
        "loads": 0.00017,
        "stores": 0.000349,
        "staged loads": 0.000801,
        "shuffles": 0.000561,
        "scan shuffles": 0.00024,
        "exchanges": 0.000674,
        "scan exchanges": 0.000451,
        "shared accesses": 0.000189,
        "regrouped": 8.53e-05,
        "transposed": 0.000276,
        "spills": 0.000658,
    },
    "issue": {
        "arithmetic": 7.22e-05,
        "functions": 0.000122,
        "comparisons": 0.0003,
        "loads": 0.000163,
        "stores": 0.00013,
        "divisions": 0.000285,
        "addresses": 0.000404,
        "guarded accesses": 0.00056,
        "masks": 9.03e-05,
        "setups": 5.24e-05,
        "ends": 0.000215,
        "staged loads": 0.00019,
        "iterations": 0.000331,
        "shuffles": 7.86e-05,
        "scan shuffles": 0.000428,
        "exchanges": 0.00658,
        "shared accesses": 0.000477,
        "regrouped": 8.83e-05,
        "transposed": 0.000354,
        "spills": 0.000335,
        "programs": 0.000477,
        "combinations": 0.000517,
        "updates": 0.000368,
        "online updates": 0.00158,
        "conversions": 0.000453,
    },
    "latency": {
        "arithmetic": 0.00117,
        "functions": 0.0028,
        "chain": 0.00257,
        "loads": 0.00207,
        "stores": 0.00221,
        "barriers": 0.0115,
        "shuffle steps": 0.0069,
        "divisions": 0.0229,
        "ends": 0.00397,
        "spills": 0.0151,
        "exchanges": 0.00249,
        "scan exchanges": 0.0155,
        "programs": 0.468,
        "round trips": 0.178,
        "unrolled trips": 0.21,
        "staged trips": 0.0348,
        "dependent trips": 0.178,
        "load lines": 0.000227,
        "missed sectors": 0.000133,
        "online updates": 0.0124,
        "conversions": 0.0195,
    },
    "dispatch": {
        "programs": 0.0649,
        "warps": 0.000855,
    },
    "exposed": {
        "thin wave": 0.0569,
        "few bytes": 0.059,
        "spills": 2.03,
        "ragged rows": 0.0664,
        "barred warps": 0.0657,
        "last wave": 0.0672,
        "idle": 0.127,
        "few warps": 2.53,
        "barriers": 0.00171,
        "exchanges": 0.00111,
        "conversions": 0.00276,
        "round trips": 0.00478,
    },
}
