"""Whether a compiled model gives eager's outputs, gradients and buffers."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

Values = dict[str, Tensor]
_FLOAT32_TOLERANCE = 1.3e-6  # relative, as in `torch.testing`


def prepared(
    build: Callable, training: bool, device: str, dtype: torch.dtype, dropout: bool = False
) -> tuple[Module, Values]:
    """A model of `models.py` and its inputs, the same in every process."""
    torch.manual_seed(0)
    with torch.device(device):
        model, inputs = build()
    if not dropout:
        _turn_off_dropout(model)
    return model.to(dtype).train(training), _cast(inputs, dtype)


def _turn_off_dropout(model: Module) -> None:
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0


def _cast(inputs: Values, dtype: torch.dtype) -> Values:
    return {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}


def first_output(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def step(model: Callable, inputs: Values, training: bool) -> Any:
    """Training is a forward pass, the mean square of the first output, and backward."""
    with torch.set_grad_enabled(training):
        output = model(**inputs)
        if training:
            first_output(output).square().mean().backward()
    return output


def observe(model: Any, inputs: Values, training: bool) -> Values:
    """What one step leaves behind, under names that do not depend on how `model` is wrapped."""
    output = step(model, _cast(inputs, next(model.parameters()).dtype), training)
    outputs = list(output.values()) if isinstance(output, Mapping) else [output]
    values = {f"output {number}": x.detach() for number, x in enumerate(outputs)}
    if training:
        values |= {f"gradient {number}": x.grad for number, x in enumerate(model.parameters())}
        values |= {f"buffer {number}": x.clone() for number, x in enumerate(model.buffers())}
    return values


def _norm(x: Tensor) -> float:
    return torch.linalg.vector_norm(x).item()


def disagreement(actual: Values, eager: Values, precise: Values) -> str | None:
    """Describes the first value whose error against `precise` is over twice eager's, if any.

    The error is a Euclidean norm: after many layers the largest one is a matter of chance. One
    unit in the last place is always allowed, and in float32 the usual relative tolerance.
    """
    if actual.keys() != eager.keys():
        return f"it gives {list(actual)}, and eager {list(eager)}"
    for name, expected in eager.items():
        ours, exact = actual[name], precise[name]
        found, wanted = (_described(x, name.startswith("output")) for x in (ours, expected))
        if found != wanted:
            return f"{name} is {found}, and eager's {wanted}"
        if torch.equal(ours, expected):
            continue
        if not expected.is_floating_point():
            return f"{name} differs"
        error, eagers = _norm(ours - exact), _norm(expected - exact)
        unit = max(torch.finfo(expected.dtype).eps, _FLOAT32_TOLERANCE)
        if not error <= max(2 * eagers, unit * _norm(exact)):
            return f"{name} has the error {error:.3g}, and eager's {eagers:.3g}"
    return None


def _described(x: Tensor, with_strides: bool) -> str:
    strides = [step for size, step in zip(x.shape, x.stride()) if size > 1]
    return f"{x.dtype} {list(x.shape)}" + (f" with strides {strides}" if with_strides else "")
