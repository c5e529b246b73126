"""The Python for a `host.call`: its target and its arguments."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import torch

from pipeline import symbolic
from pipeline.runtime import products  # noqa: F401 (defines an op that plans call)
from pipeline.runtime.source import Source

# These bindings parse their arguments faster than `torch.ops` does.
_DIRECT: dict[str, Callable[..., Any]] = {
    f"aten.{name}.default": getattr(torch, name)
    for name in ("mm", "bmm", "addmm", "baddbmm", "_addmm_activation", "convolution")
}


def resolve(target: str, constants: Mapping[str, Any]) -> Any:
    if target in constants:
        return constants[target]
    return _DIRECT.get(target) or reduce(getattr, target.split("."), torch.ops)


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


def returns_one_leaf(target: str) -> bool:
    """Whether the result is known to need no flattening."""
    return target in _DIRECT
