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
REGISTERS = {
    "least": 23.27,
    "results": 1.14,
    "passing results": 1.65,
    "carried": 0.05,
    "computed left": 0.49,
    "computed right": 0.19,
    "waiting": 0.95,
    "addresses": 0.29,
    "unstaged loads": 0.0,
    "last loads": 0.35,
    "last stores": 0.53,
    "fragments": 0.14,
    "multiplications": 0.03,
}
PRICES = {
    "memory": {
        "loads": 0.686,
        "stores": 0.435,
        "short loads": 0.251,
        "short stores": 0.0811,
        "broken loads": 0.0336,
        "broken stores": 0.201,
    },
    "l2": {
        "loads lines": 0.000687,
        "loads bytes": 2.58e-06,
        "stores lines": 0.00129,
        "stores bytes": 6.07e-06,
    },
    "l1": {
        "wide reads": 3.84e-06,
        "narrow reads": 5.94e-06,
        "loads bytes": 2e-06,
        "loads lines": 0.000106,
        "stores bytes": 3.8e-06,
        "computed left": 2.46e-05,
        "computed right": 4.24e-06,
        "plain reads": 4.97e-05,
    },
    "tensor cores": {
        "wide products": 0.289,
        "narrow products": 2.01,
        "crowded products": 0.192,
        "plain products": 0.838,
    },
    "issue": {
        "looped arithmetic": 6.48e-07,
        "looped functions": 1.75e-06,
        "looped comparisons": 2e-06,
        "last arithmetic": 2.76e-06,
        "last functions": 3.49e-06,
        "staged loads": 5.84e-05,
        "unstaged loads": 2e-05,
        "last loads": 1.28e-05,
        "last stores": 1.64e-05,
        "reduced": 3.65e-05,
        "narrow computed": 4.86e-06,
        "iterations": 0.00574,
        "programs": 0.0509,
    },
    "latency": {
        "programs": 0.261,
        "iterations": 0.0175,
        "operand trips": 0.0443,
        "single buffers": 0.176,
        "unstaged trips": 0.3,
        "computed trips": 0.0173,
        "late trips": 0.813,
        "first stage": 4.89e-06,
        "narrow reads": 9.68e-07,
        "wide waits": 0.0112,
        "wide products": 0.0798,
        "narrow products": 0.939,
        "wide steps": 0.00269,
        "narrow steps": 0.00019,
        "looped arithmetic": 0.000682,
        "looped functions": 0.003,
        "last arithmetic": 0.000932,
        "last functions": 0.00117,
        "staged loads": 0.00848,
        "unstaged loads": 0.01,
        "last loads": 0.0081,
        "last stores": 0.0141,
        "reduced": 0.00165,
        "computed left": 0.000794,
        "computed right": 0.00224,
        "narrow computed": 0.000519,
    },
    "exposed": {
        "idle": 0.14,
        "first stage": 1.15e-05,
        "first stages": 8.16e-06,
        "few bytes": 0.53,
        "lone arithmetic": 1.42e-06,
        "wide waits": 0.00671,
        "computed left": 0.000259,
        "computed right": 0.000257,
        "narrow computed": 0.000166,
        "wide products": 0.0137,
        "lone program": 0.161,
        "last wave": 0.274,
        "spills": 0.982,
        "programs": 0.0761,
        "iterations": 0.00322,
        "operand trips": 0.00714,
        "single buffers": 0.759,
        "last arithmetic": 0.000166,
        "last functions": 0.000189,
        "last stores": 0.00468,
        "last loads": 0.02,
    },
}
