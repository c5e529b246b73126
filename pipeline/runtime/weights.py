"""A program's parameters and buffers: their names, their copies on GPUs, and how they are replaced.

New values go into the old memory. So the programs for all sizes and targets see them, CUDA graphs
stay valid, and a frozen program folds them again as it would after any other write.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from pipeline.errors import PipelineError, UnsupportedError
from pipeline.runtime import tensors
from pipeline.runtime.tensors import Tensor

_MOST_LISTED = 5


class Mismatch(NamedTuple):
    """What `load_state_dict` returns, as a module's does."""

    missing_keys: list[str]
    unexpected_keys: list[str]


@dataclass(eq=False)
class Weights:
    named: dict[str, Tensor] | None  # None for a file that has no names
    transient: frozenset[str] = frozenset()  # the buffers that a state dict leaves out
    absent: set[str] = field(default_factory=set)  # those that were on the meta device
    _copies: dict[Any, dict[torch.device, Any]] = field(default_factory=dict)  # of each storage
    # For a storage that the program writes to, the device whose copy is the latest.
    latest: dict[Any, torch.device | None] = field(default_factory=dict)

    def on(self, device: torch.device, value: Any) -> Any:
        """Each storage is copied once, so that what shares memory goes on doing so."""
        if not tensors.is_plain(value):
            return value.to(device) if isinstance(value, Tensor) else value
        value = value.resolve_conj().resolve_neg()
        storage = value.untyped_storage()
        if device not in (copies := self._copies.setdefault(storage, {})):
            copies.setdefault(device, tensors.bytes_of(storage).to(device).untyped_storage())
        place = copies[device], value.storage_offset(), value.shape, value.stride()
        return torch.empty(0, dtype=value.dtype, device=device).set_(*place)

    def require_values(self) -> None:
        if self.absent:
            raise PipelineError(
                f"the program has no values for {self._listed(sorted(self.absent))}: it was "
                "exported from the meta device, so call load_state_dict first"
            )

    def state_dict(self) -> dict[str, Tensor]:
        named = self._names().items()
        return {name: self._current(name, x) for name, x in named if name not in self.transient}

    def _current(self, name: str, weight: Tensor) -> Tensor:
        if name in self.absent:
            return torch.empty_like(weight, device="meta")
        device = self.latest.get(_storage(weight))
        return self.on(device, weight) if device else weight.detach()

    def load(self, state: Mapping[str, Tensor], strict: bool) -> Mismatch:
        """Checks everything before it writes anything."""
        if not isinstance(state, Mapping):
            raise TypeError(f"the state must be a dict of tensors, not {type(state).__name__}")
        named = self._names()
        given: dict[Any, str] = {}  # one name of each tensor, which may have several
        for name in filter(named.__contains__, state):
            _check(name, state[name], named[name])
            other = given.setdefault(_place(named[name]), name)
            if not _are_equal(state[name], state[other]):
                raise ValueError(f"{other!r} and {name!r} are tied, but are given different values")
        left = [name for name, weight in named.items() if _place(weight) not in given]
        mismatch = Mismatch(
            [name for name in left if name not in self.transient or name in self.absent],
            [name for name in state if name not in named],
        )
        if strict and any(mismatch):
            faults = zip(("lacks", "has the unexpected"), mismatch)
            listed = (f"{fault} {self._listed(names)}" for fault, names in faults if names)
            raise ValueError(f"the state {', and '.join(listed)}")
        self._write([(named[name], state[name]) for name in given.values()])
        self.absent.intersection_update(left)
        return mismatch

    def _write(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        writes = [(place, value.detach()) for weight, value in pairs for place in self._all(weight)]
        writes = [(weight, value) for weight, value in writes if _place(weight) != _place(value)]
        # A value may be another of the weights, as in a swap.
        written = {_storage(weight) for weight, _ in writes} - {None}
        clones = {_place(x): x for _, x in writes if _storage(x) in written}
        clones = {place: value.clone() for place, value in clones.items()}
        for weight, value in writes:
            value = clones.get(_place(value), value)
            with torch.inference_mode(weight.is_inference()), torch.no_grad():
                (tensors.copy_distinct if tensors.is_plain(weight) else Tensor.copy_)(weight, value)

    def _all(self, weight: Tensor) -> list[Tensor]:
        devices = self._copies.get(_storage(weight), ())
        return [weight, *(self.on(device, weight) for device in devices)]

    def _names(self) -> dict[str, Tensor]:
        if self.named is None:
            raise UnsupportedError(
                "this program's file does not name its weights, since it has format 1 or the model "
                "has a tensor subclass among them: export the model again"
            )
        return self.named

    def _listed(self, names: Iterable[str]) -> str:
        names = list(names)
        text = ", ".join(map(repr, names[:_MOST_LISTED]))
        text += f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
        is_transient = not self.transient.isdisjoint(names)
        return text + " (a buffer that is not persistent is in named_buffers())" * is_transient


def reserved(size: int, used: int, device: torch.device | str) -> Tensor:
    """Bytes for a weight that has no values yet. On the CPU they take no memory until then."""
    # No value is loaded into a gap, and a file must not get what happened to be there.
    return (torch.empty if used == size else torch.zeros)(size, dtype=torch.uint8, device=device)


def _storage(x: Tensor) -> Any:
    return x.untyped_storage() if tensors.is_plain(x) else None


def _place(x: Tensor) -> Any:
    storage = _storage(x)
    return id(x) if storage is None else (storage, x.dtype, x.storage_offset(), x.shape, x.stride())


def _check(name: str, value: Any, weight: Tensor) -> None:
    is_alike = tensors.is_plain(value) if tensors.is_plain(weight) else type(value) is type(weight)
    if not is_alike:
        raise TypeError(
            f"{name!r} must be {tensors.describe(weight)}, not {tensors.describe(value)}"
        )
    if value.is_meta:
        raise ValueError(f"{name!r} is on the meta device, and so has no values")
    if (value.shape, value.dtype) != (weight.shape, weight.dtype):
        wanted, found = (f"{x.dtype} of shape {tuple(x.shape)}" for x in (weight, value))
        raise ValueError(f"{name!r} must be {wanted}, not {found}")


def _are_equal(a: Tensor, b: Tensor) -> bool:
    if _place(a) == _place(b):
        return True
    first, second = (x.detach().contiguous().view(-1).view(torch.uint8) for x in (a, b))
    return torch.equal(first, second.to(first.device))
