"""The constants of the model for kernels with products, fitted as those of `prices.py` are.

`passes/tile/product_demands.py` says what each name counts.
"""

from typing import NamedTuple


class Shares(NamedTuple):
    """What a whole product reaches of the nominal speeds, before it has a schedule."""

    cores: float
    memory: float
    fixed_us: float
    idle: float = 0  # the share of one tile's time that is lost at the end
    misaligned: float = 1  # of its speed, where rows begin on 8 bytes and not on 16


# By the kind of product. These follow the times of whole programs from `benchmarks/drawn_products`.
LIBRARY = {
    "cores": Shares(0.65, 0.85, 4.3, 0.03, 0.2),
    "exact": Shares(0.75, 0.85, 4.3),
    "window": Shares(0.15, 0.7, 4.3),
}
GENERATED = {
    "cores": Shares(0.48, 0.85, 4.3, 0.2, 0.42),
    "few rows": Shares(0.45, 0.9, 3, 0.2, 0.42),
    "vector": Shares(1, 0.9, 2.2),
    "exact": Shares(0.1, 0.7, 4.3),
    "window": Shares(0.15, 0.65, 6),
}
# Times their bytes' time: after a depth that a tile holds, and after a longer one.
LATE_LOADS = (1.25, 2.7)
REGISTERS = {
    "least": 24.05,
    "results": 1.1,
    "passing results": 1.62,
    "carried": 0.03,
    "computed left": 0.4,
    "computed right": 0.12,
    "waiting": 0.84,
    "addresses": 0.26,
    "unstaged loads": 0.0,
    "last loads": 0.22,
    "last stores": 1.08,
    "fragments": 0.17,
    "multiplications": 0.04,
}
PRICES = {
    "memory": {
        "loads": 0.74,
        "stores": 0.192,
        "short loads": 0.296,
        "short stores": 0.0834,
        "broken loads": 0.0231,
        "broken stores": 0.111,
    },
    "l2": {
        "loads lines": 0.000541,
        "loads bytes": 4.41e-06,
        "stores lines": 0.00156,
        "stores bytes": 5.35e-06,
    },
    "l1": {
        "wide reads": 4.21e-06,
        "narrow reads": 5.55e-06,
        "loads bytes": 8.33e-07,
        "loads lines": 6.2e-05,
        "stores bytes": 3.3e-06,
        "computed left": 2.81e-05,
        "computed right": 1.96e-06,
        "plain reads": 5.09e-05,
    },
    "tensor cores": {
        "wide products": 0.217,
        "narrow products": 4.03,
        "crowded products": 0.178,
        "plain products": 0.557,
    },
    "issue": {
        "looped arithmetic": 4.1e-07,
        "looped functions": 1.25e-06,
        "looped comparisons": 1.74e-06,
        "last arithmetic": 4.94e-06,
        "last functions": 2.7e-06,
        "staged loads": 4.34e-05,
        "unstaged loads": 2.07e-05,
        "last loads": 9.03e-06,
        "last stores": 1.43e-05,
        "reduced": 5.36e-06,
        "narrow computed": 3.26e-06,
        "iterations": 0.00789,
        "programs": 0.0205,
    },
    "latency": {
        "programs": 0.217,
        "iterations": 0.0166,
        "operand trips": 0.0142,
        "single buffers": 0.198,
        "unstaged trips": 0.397,
        "computed trips": 0.0126,
        "late trips": 0.456,
        "first stage": 4.85e-06,
        "narrow reads": 2.66e-06,
        "wide waits": 0.00991,
        "wide products": 0.0413,
        "narrow products": 1.62,
        "wide steps": 0.00389,
        "narrow steps": 0.000253,
        "looped arithmetic": 0.000435,
        "looped functions": 0.00184,
        "last arithmetic": 0.000526,
        "last functions": 0.000733,
        "staged loads": 0.00338,
        "unstaged loads": 0.0108,
        "last loads": 0.00647,
        "last stores": 0.014,
        "reduced": 0.00161,
        "computed left": 0.000533,
        "computed right": 0.00134,
        "narrow computed": 0.000457,
    },
    "exposed": {
        "idle": 0.0829,
        "first stage": 9.56e-06,
        "first stages": 7.69e-06,
        "few bytes": 0.586,
        "lone arithmetic": 3.62e-06,
        "lone loops": 2.11e-06,
        "wide waits": 0.00407,
        "computed left": 0.000202,
        "computed right": 0.000185,
        "narrow computed": 0.000136,
        "wide products": 0.00936,
        "lone program": 0.164,
        "last wave": 0.133,
        "spills": 0.845,
        "programs": 0.282,
        "iterations": 0.00234,
        "operand trips": 0.0036,
        "single buffers": 0.85,
        "last arithmetic": 0.000102,
        "last functions": 0.000132,
        "last stores": 0.00306,
        "last loads": 0.041,
    },
}
