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
LATE_LOADS = (
    1.25,
    2.7,
)  # times their bytes' time, after a depth that a tile holds, and a longer one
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
        "loads": 0.716,
        "stores": 0.264,
        "short loads": 0.302,
        "short stores": 0.0861,
        "broken loads": 0.0269,
        "broken stores": 0.141,
    },
    "l2": {
        "loads lines": 0.000543,
        "loads bytes": 3.89e-06,
        "stores lines": 0.00143,
        "stores bytes": 5.81e-06,
    },
    "l1": {
        "wide reads": 3.84e-06,
        "narrow reads": 5.26e-06,
        "loads bytes": 1.41e-06,
        "loads lines": 8.77e-05,
        "stores bytes": 3.75e-06,
        "computed left": 2.53e-05,
        "computed right": 2.82e-06,
        "plain reads": 5.04e-05,
    },
    "tensor cores": {
        "wide products": 0.245,
        "narrow products": 3.15,
        "crowded products": 0.185,
        "plain products": 0.656,
    },
    "issue": {
        "looped arithmetic": 5.22e-07,
        "looped functions": 1.69e-06,
        "looped comparisons": 1.77e-06,
        "last arithmetic": 3.72e-06,
        "last functions": 3.02e-06,
        "staged loads": 6.01e-05,
        "unstaged loads": 2e-05,
        "last loads": 1.1e-05,
        "last stores": 1.54e-05,
        "reduced": 1.25e-05,
        "narrow computed": 3.74e-06,
        "iterations": 0.00663,
        "programs": 0.0351,
    },
    "latency": {
        "programs": 0.222,
        "iterations": 0.0201,
        "operand trips": 0.0213,
        "single buffers": 0.193,
        "unstaged trips": 0.3,
        "computed trips": 0.0165,
        "late trips": 0.589,
        "first stage": 4.5e-06,
        "narrow reads": 1.53e-06,
        "wide waits": 0.0116,
        "wide products": 0.051,
        "narrow products": 1.36,
        "wide steps": 0.00334,
        "narrow steps": 0.000222,
        "looped arithmetic": 0.000751,
        "looped functions": 0.0023,
        "last arithmetic": 0.000672,
        "last functions": 0.000877,
        "staged loads": 0.0052,
        "unstaged loads": 0.01,
        "last loads": 0.00748,
        "last stores": 0.0135,
        "reduced": 0.0013,
        "computed left": 0.000633,
        "computed right": 0.00169,
        "narrow computed": 0.00048,
    },
    "exposed": {
        "idle": 0.0988,
        "first stage": 1.08e-05,
        "first stages": 9.64e-06,
        "few bytes": 0.564,
        "lone arithmetic": 2.73e-06,
        "lone loops": 2.41e-06,
        "wide waits": 0.0053,
        "computed left": 0.000228,
        "computed right": 0.000219,
        "narrow computed": 0.000147,
        "wide products": 0.011,
        "lone program": 0.137,
        "last wave": 0.194,
        "spills": 1.04,
        "programs": 0.119,
        "iterations": 0.0028,
        "operand trips": 0.00463,
        "single buffers": 0.856,
        "last arithmetic": 0.000128,
        "last functions": 0.000154,
        "last stores": 0.00361,
        "last loads": 0.0375,
    },
}
