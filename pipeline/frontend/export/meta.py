"""Lets a model whose weights are on the meta device be traced, and be given their values later."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn import Module, Parameter

from pipeline.runtime.tensors import describe, is_plain
from pipeline.runtime.weights import reserved


def named_weights(model: Module) -> Iterator[tuple[str, torch.Tensor]]:
    """The parameters and buffers, under each of their names and in a state dict's order."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        yield from module.named_parameters(prefix, recurse=False, remove_duplicate=False)
        yield from module.named_buffers(prefix, recurse=False, remove_duplicate=False)


@contextmanager
def allocated(model: Module, device: torch.device) -> Iterator[set[str]]:
    """For a while, each such weight has memory on `device`, with no values. Gives their names."""
    absent = {name: weight for name, weight in named_weights(model) if weight.is_meta}
    storages: dict[Any, Any] = {}
    stand_ins = {id(x): _stand_in(name, x, device, storages) for name, x in absent.items()}
    with ExitStack() as undo:
        for name, weight in absent.items():
            path, _, attribute = name.rpartition(".")
            undo.callback(setattr, model.get_submodule(path), attribute, weight)
            setattr(model.get_submodule(path), attribute, stand_ins[id(weight)])
        _refuse_others(model)
        yield set(absent)


def _stand_in(name: str, weight: torch.Tensor, device: torch.device, storages: Any) -> torch.Tensor:
    if not is_plain(weight):
        raise ValueError(f"{name} is {describe(weight)} on the meta device, but needs its values")
    if (storage := weight.untyped_storage()) not in storages:
        storages[storage] = reserved(storage.nbytes(), weight.nbytes, device)
    place = weight.storage_offset(), weight.shape, weight.stride()
    tensor = weight.new_empty(0, device=device).set_(storages[storage].untyped_storage(), *place)
    return Parameter(tensor, weight.requires_grad) if isinstance(weight, Parameter) else tensor


def _refuse_others(model: Module) -> None:
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, torch.Tensor) and value.is_meta:
                raise ValueError(
                    f"{prefix}{'.' * bool(prefix)}{name} is on the meta device, but only parameters"
                    " and buffers can be loaded later: give it its values, or make it a buffer"
                )
