"""The Python for a `host.call`: its target and its arguments."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import torch

from pipeline import symbolic, torch_private
from pipeline.runtime import products, tensors
from pipeline.runtime.source import Source, tuple_of

# These bindings parse their arguments faster than `torch.ops` does.
_DIRECT: dict[str, Callable[..., Any]] = {
    f"aten.{name}.default": getattr(torch, name)
    for name in ("mm", "bmm", "addmm", "baddbmm", "_addmm_activation", "convolution")
} | {"pipeline.wide_mm.default": products.multiply_wide}


def resolve(target: str, constants: Mapping[str, Any]) -> Any:
    if target in constants:
        return constants[target]
    return reduce(getattr, target.split("."), torch.ops)


def statement(
    source: Source, target: str, given: str, results: Sequence[str], constants: Mapping[str, Any]
) -> str:
    """The line that calls `target` with the arguments `given`, and names each result."""
    op = resolve(target, constants)
    call = f"{source.refer(_DIRECT.get(target) or torch_private.binding_of(op), target)}({given})"
    if not results:
        return call
    if torch_private.is_overload(op) and torch_private.returns_no_list(op):
        return f"{', '.join(results)} = {call}"
    return f"{tuple_of(results)} = {source.refer(tensors.leaves)}({call})"


def arguments(
    source: Source,
    encoded: str,
    operands: Sequence[str],
    constants: Mapping[str, Any],
    place: Callable[[str], torch.device],
) -> str:
    """The text between a call's parentheses. `place` gives the device that a name stands for."""

    def decode(item: Any) -> str:
        match item:
            case list():
                return f"[{', '.join(map(decode, item))}]"
            case {"operand": number}:
                return operands[number]
            case {"expr": text}:
                return source.expr(symbolic.parse(text))
            case {"float": text}:
                return source.refer(float(text))
            case {"device": name}:
                return source.refer(place(name))
            case {"torch": name}:
                return source.refer(getattr(torch, name), name)
            case {"constant": key}:
                return source.refer(constants[key])
            case dict():
                raise ValueError(f"a call has the unknown argument {item}")
        return repr(item)

    args, kwargs = json.loads(encoded, parse_constant=lambda text: {"float": text})
    texts = list(map(decode, args))
    if kwargs:  # as a dict, since a name such as "from" is a keyword
        texts.append("**{" + ", ".join(f"{k!r}: {decode(v)}" for k, v in kwargs.items()) + "}")
    return ", ".join(texts)
