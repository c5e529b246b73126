"""Users' `@triton.jit` kernels, as `Kernel`s that a plan launches like any other.

The passes see a `host.call` that writes some of its operands. Here it becomes a launch, whose
variants come from Triton's front end. Each further autotuning config is an alternative to time.
"""

import ctypes
import json
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch

from pipeline.dialects.kern import ALIGNMENT, Facts
from pipeline.dialects.symbols import ARGUMENT
from pipeline.errors import PipelineError, UnsupportedError
from pipeline.runtime.kernel import Kernel, Variant
from pipeline.runtime.plan import Plan
from pipeline.runtime.tensors import DTYPES
from pipeline.symbolic import Expr
from pipeline.targets import triton_private
from pipeline.targets.target import describe

_SCALARS = ("i1", "i8", "i16", "i32", "i64", "f32", "f64")


class Config(NamedTuple):
    constants: dict[str, Any]  # the keywords whose values are known, Triton's options among them
    grid: tuple[Expr, ...]  # over the launch's arguments


@dataclass(frozen=True)
class UserKernel:
    """A call of a kernel. The launch's arguments are its tensors, then its symbolic numbers."""

    function: Any
    types: tuple[str, ...]  # as in `Kernel.types`
    numbers: dict[str, int]  # which of the launch's arguments each parameter gets
    configs: tuple[Config, ...]
    written: tuple[int, ...]
    example_facts: tuple[Facts, ...]
    keyed: tuple[int, ...]  # as in `Kernel.keyed`


def as_launches(
    plan: Plan, constants: dict[str, Any], target: str
) -> tuple[Plan, dict[str, Any], list[Kernel]]:
    """The plan with launches in place of the calls, the other constants, and the kernels."""
    users = {name: value for name, value in constants.items() if isinstance(value, UserKernel)}
    steps = list(plan.steps)
    for at, step in enumerate(steps):
        if (name := step.attributes.get("target")) in users:
            scalars = json.loads(step.attributes["arguments"])[1]["scalars"]
            attributes = {"kernel": name, "scalars": scalars}
            steps[at] = step._replace(name="host.launch", attributes=attributes)
    others = {name: value for name, value in constants.items() if name not in users}
    kernels = [_kernel(name, user, target) for name, user in users.items()]
    return replace(plan, steps=tuple(steps)), others, kernels


def _kernel(name: str, user: UserKernel, target: str) -> Kernel:
    compiled = cache(partial(_lower, user, target))

    def lower(config: int, facts: tuple[Facts, ...]) -> Variant:
        return compiled(config, tuple(map(_stand_in, user.types, facts)))

    def first_valid(facts: tuple[Facts, ...]) -> Variant:
        """Like Triton's autotuner, it passes over a config that cannot be compiled or launched."""
        reasons = []
        for config in range(len(user.configs)):
            try:
                variant = lower(config, facts)
                if variant.binary(target).shared_bytes <= describe(target).shared_bytes:
                    return variant
                raise UnsupportedError(f"{name} needs more shared memory than {target} has")
            except PipelineError as reason:
                reasons.append(reason)
        raise reasons[0]

    first, *others = (partial(lower, config) for config in range(len(user.configs)))
    default = first_valid if others else first
    kernel = Kernel(name, 0, 0, target, user.types, user.example_facts, default)  # of unknown cost
    kernel.written, kernel.keyed = user.written, user.keyed
    kernel.alternatives, kernel.configs = tuple(others), repr(user.configs)
    return kernel


class Pointer(NamedTuple):
    """Stands for a tensor in `surveys`; with a `block`, for a tensor descriptor."""

    dtype: torch.dtype
    block: tuple[int, ...] = ()


class _Tensor:
    """What Triton takes for a tensor."""

    def __init__(self, dtype: torch.dtype, address: int) -> None:
        self.dtype, self.data_ptr = dtype, lambda: address


def surveys(
    function: Any, configs: list[dict[str, Any]], target: str
) -> list[triton_private.Survey]:
    """What a kernel does under each of the `configs` that Triton's front end takes."""
    found = []
    for values in configs:
        with suppress(Exception):  # lowering names the reason, if no config is left
            found.append(_survey(function, target, repr(values), tuple(values.items())))
    return found


@lru_cache(1024)
def _survey(function: Any, target: str, text: str, items: Any) -> triton_private.Survey:
    """The `text` tells 1 from 1.0 and from True."""
    values = dict(items)
    for name, value in items:
        if isinstance(value, Pointer):
            tensor = _Tensor(value.dtype, 0)
            values[name] = triton_private.descriptor(tensor, value.block) if value.block else tensor
    return triton_private.survey(function, values, target)


def can_launch(survey: triton_private.Survey) -> bool:
    takes_plain = all(type.startswith("!tt.ptr") or type in _SCALARS for type in survey.types)
    return takes_plain and not survey.needs_scratch


def _stand_in(type: str, facts: Facts) -> tuple[Any, int]:
    """A value from which Triton infers nothing that `facts` do not say, and a known divisor."""
    if type[0] == "!":
        return facts.multiple % ALIGNMENT, 1
    if type != "index":
        return (True if type == "i1" else 0.5), 1
    is_short = facts.min is not None and facts.max is not None
    is_short = is_short and max(-(facts.min or 0) - 1, facts.max or 0) < 2**31
    return (3 if is_short else 2**32 + 3), facts.multiple


def _lower(
    user: UserKernel, target: str, config: int, stand_ins: tuple[tuple[Any, int], ...]
) -> Variant:
    constants, grid = user.configs[config]
    values, multiples = dict(constants), {}
    for name, number in user.numbers.items():
        values[name], multiples[name] = stand_ins[number]
        if user.types[number][0] == "!":
            dtype = DTYPES[user.types[number].removeprefix("!kern.ptr<")[:-1]]
            values[name] = _Tensor(dtype, values[name])
    label = f"the kernel {user.function.__name__}"
    try:
        request, parameters = triton_private.user_ttir(user.function, values, multiples, target)
    except Exception as failure:
        is_long = any(value >= 2**31 for value, _ in stand_ins)
        hint = " with 64-bit sizes, which a declared maximum would rule out" if is_long else ""
        raise UnsupportedError(f"Triton cannot compile {label}{hint}: {failure}") from failure
    if "tt.make_tensor_descriptor" in request.ttir:
        raise UnsupportedError(f"{label} makes a tensor descriptor, which only Triton can launch")
    defaults, sources = user.function.signature.parameters, []
    for name, type in parameters.items():
        if type[0] != "!" and type not in _SCALARS:
            raise UnsupportedError(f"{label} takes '{name}' as {type}, which no launch can pass")
        if name in user.numbers:
            sources.append(ARGUMENT(user.numbers[name]))
        else:
            sources.append(_literal(constants.get(name, defaults[name].default), type))
    variant = Variant(request.ttir, tuple(parameters.values()), grid, request.warps)
    return replace(variant, sources=tuple(sources), options=request.options, config=config)


def _literal(value: Any, type: str) -> Any:
    """A number as its parameter holds it. Integer types have no sign of their own."""
    if type[0] == "f":
        return ctypes.c_float(value).value if type == "f32" else float(value)
    half = 1 << int(type[1:]) - 1
    return int(bool(value)) if type == "i1" else (int(value) + half) % (2 * half) - half
