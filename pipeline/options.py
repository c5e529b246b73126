"""The options of `compile` and `export`."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from pipeline.torch_private import inductor_option_names

MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
PRODUCTS = ("auto", "generate", "library")

# The mode that Inductor's options "triton.cudagraphs" and "max_autotune" amount to.
_MODE_OF_FLAGS = {
    (False, False): "default",
    (True, False): "reduce-overhead",
    (False, True): "max-autotune-no-cudagraphs",
    (True, True): "max-autotune",
}
_reported: set[str] = set()


@dataclass(frozen=True)
class Options:
    fallback: str = "allow"  # "error" refuses ops, library calls aside, that PyTorch would run
    freezing: bool = False  # for inference, what depends on weights alone is computed once
    interpret: bool = False  # CPU tensors go to the TTIR interpreter even where there is a GPU
    mode: str = "default"
    schedule: int = 0  # each kernel takes the schedule of this number
    products: str = "auto"  # "generate" and "library" overrule the cost model

    def __post_init__(self) -> None:
        rules = {
            "fallback": (self.fallback in ("allow", "error"), "'allow' or 'error'"),
            "freezing": (isinstance(self.freezing, bool), "True or False"),
            "interpret": (isinstance(self.interpret, bool), "True or False"),
            "mode": (self.mode in MODES, f"one of {', '.join(MODES)}"),
            "products": (self.products in PRODUCTS, f"one of {', '.join(PRODUCTS)}"),
            "schedule": (type(self.schedule) is int and self.schedule >= 0, "an integer from 0"),
        }
        for name, (holds, expected) in rules.items():
            if not holds:
                raise ValueError(f"option {name!r} must be {expected}, not {getattr(self, name)!r}")

    @property
    def replays(self) -> bool:
        """Whether graphs run as CUDA graphs."""
        return self.mode in ("reduce-overhead", "max-autotune")

    @property
    def autotunes(self) -> bool:
        return self.mode.startswith("max-autotune") and not self.schedule

    @staticmethod
    def parse(options: Mapping[str, Any] | None = None, mode: str | None = None) -> "Options":
        """Reads `torch.compile`'s `options` and `mode`."""
        if not isinstance(options, Mapping | None):
            raise TypeError(f"options must be a dict, not {type(options).__name__}")
        given = {str(name).replace("-", "_"): value for name, value in (options or {}).items()}
        flags = bool(given.pop("triton.cudagraphs", False)), bool(given.pop("max_autotune", False))
        if mode and given.get("mode", mode) != mode:
            raise ValueError(f"mode is given twice, as {mode!r} and as {given['mode']!r}")
        given.setdefault("mode", mode or _MODE_OF_FLAGS[flags])
        names = [field.name for field in fields(Options)]
        if foreign := given.keys() - names:
            _ignore(foreign, names)
        return Options(**{name: given[name] for name in names if name in given})


def _ignore(foreign: set[str], valid: list[str]) -> None:
    """Warns once of each of Inductor's options, and refuses any other name."""
    if unknown := sorted(foreign.difference(inductor_option_names())):
        raise ValueError(f"unknown option {unknown[0]!r}; the options are {', '.join(valid)}")
    if new := sorted(foreign - _reported):
        _reported.update(new)
        warnings.warn(f"pipeline ignores Inductor's options: {', '.join(new)}", stacklevel=4)
