"""`mode="reduce-overhead"`: runs a graph by replaying CUDA graphs.

A call's *signature* is its thread, stream, mode, sizes, strides and CPU scalars. Its *key* is the
addresses of its tensors. A key is recorded when it comes for the second time. An input that moves
from call to call leaves the key and is copied instead, unless it is a weight, a cache or large.

A recording is replayed only when none of its earlier outputs is alive. Whenever no recording can
be used or made, the graph simply runs uncaptured. The logger of this module says why.
"""

import itertools
import logging
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from pipeline import torch_private
from pipeline.errors import PipelineError
from pipeline.runtime import cuda, recording, tensors
from pipeline.runtime.capturable import Inputs
from pipeline.runtime.recording import Recording
from pipeline.runtime.tensors import Tensor, picker

log = logging.getLogger(__name__)

_SMALL_INPUT_BYTES = 256 << 10
_MOST_COPIED_BYTES = 32 << 20  # in one call

# For each graph. Repeated blocks need a recording each.
_MOST_RECORDINGS, _MOST_SIGNATURES, _MOST_FOR_A_KEY = 96, 16, 3
_MOST_REMEMBERED = 256  # signatures, and keys of each, that have no recording
_IDLE_CALLS = 1000  # after which a recording gives way to a new one

_lock = threading.RLock()  # PyTorch allows one capture at a time, and no random op beside it
_clock = itertools.count()
_replayers: "weakref.WeakSet[Replayer]" = weakref.WeakSet()

Key = tuple[int, ...]


@dataclass
class _Calls:
    """What is known of the calls with one signature."""

    fixed: list[int]  # the arguments whose addresses make the key
    copied: list[int] = field(default_factory=list)
    recordings: dict[Key, list[Recording]] = field(default_factory=dict)
    seen: set[Key] = field(default_factory=set)
    last_miss: dict[int, tuple[int, Any]] = field(default_factory=dict)  # address and storage
    failed: bool = False

    def __post_init__(self) -> None:
        self.pick = picker(self.fixed)


class Replayer:
    """Stands in for a host function, `entry`, which `draws` random numbers or not."""

    def __init__(
        self, entry: Callable[[list[Any]], list[Any]], inputs: Inputs, draws: bool, device: int
    ) -> None:
        self._entry, self._inputs, self._draws, self._device = entry, inputs, draws, device
        self._dynamic, self._scalars = picker(inputs.dynamic), picker(inputs.scalars)
        self._unguarded = picker([n for n in inputs.tensors if n in inputs.contract.names])
        self._is_backward = bool(inputs.contract.names) and not inputs.contract.from_user
        self._calls: dict[Any, _Calls] = {}
        self._reported: set[str] = set()
        with _lock:
            _replayers.add(self)

    @property
    def recordings(self) -> list[Recording]:
        groups = (group for calls in self._calls.values() for group in calls.recordings.values())
        return [made for group in groups for made in group]

    def __call__(self, arguments: list[Any]) -> list[Any]:
        if torch_private.current_cuda_device() != self._device:
            return cuda.enter(self._device, self, arguments)
        if cuda.is_capturing():
            return self._entry(arguments)
        with _lock:
            now = next(_clock)
            found = self._find(arguments, now)
            if found is None:
                return self._entry(arguments)
            found.last_use = now
            outputs = found.replay(arguments)
        arguments.clear()
        return outputs

    def _signature(self, arguments: list[Any]) -> Any:
        dynamic, unguarded = self._dynamic(arguments), self._unguarded(arguments)
        if any(map(Tensor.is_neg, unguarded)) or any(map(Tensor.is_conj, unguarded)):
            raise TypeError("a lazily negated or conjugated tensor")
        checked = unguarded if self._inputs.contract.from_user else ()
        return (
            threading.get_ident(),
            torch.is_inference_mode_enabled(),
            torch_private.current_raw_stream(self._device),
            *map(_exact, self._scalars(arguments)),
            *map(Tensor.size, dynamic),
            *map(Tensor.stride, dynamic),
            *map(Tensor.stride, unguarded),
            *[(type(x), x.shape, x.dtype, x.device) for x in checked],
        )

    def _find(self, arguments: list[Any], now: int) -> Recording | None:
        try:
            signature = self._signature(arguments)
            calls = self._calls.get(signature) or self._new_calls(signature)
            key = tuple(map(Tensor.data_ptr, calls.pick(arguments)))
        except (TypeError, RuntimeError) as reason:
            self._report(f"of an argument: {reason}")
            return None
        for made in calls.recordings.get(key, ()):
            if self._is_usable(made):
                return made
        if calls.failed:
            return None
        if key not in calls.seen and key not in calls.recordings:
            key, is_known = self._note_miss(calls, key, arguments)
            if not is_known:
                return None
        if len(calls.recordings.get(key, ())) >= _MOST_FOR_A_KEY:
            self._report("the outputs of its earlier calls are still in use")
        elif not self._has_room(calls) and not self._make_room(calls, now):
            self._report("there are too many recordings")
        else:
            return self._record(calls, key, arguments)
        return None

    def _is_usable(self, made: Recording) -> bool:
        return made.is_free() and (not self._is_backward or made.claim_for_backward())

    def _new_calls(self, signature: Any) -> _Calls:
        if len(self._calls) >= _MOST_REMEMBERED:
            self._calls = {s: calls for s, calls in self._calls.items() if calls.recordings}
        return self._calls.setdefault(signature, _Calls(list(self._inputs.tensors)))

    def _note_miss(self, calls: _Calls, key: Key, arguments: list[Any]) -> tuple[Key, bool]:
        """Learns which inputs move. Returns the key after that, and whether it has come before."""
        addresses, last = dict(zip(calls.fixed, key)), calls.last_miss
        if moved := self._to_copy(calls, addresses, arguments):
            calls.copied += moved
            calls.fixed = sorted(addresses.keys() - moved)
            calls.pick, calls.recordings = picker(calls.fixed), {}
            calls.seen = {tuple(last[number][0] for number in calls.fixed)}
            key = tuple(addresses[number] for number in calls.fixed)
        calls.last_miss = {
            n: (addresses[n], weakref.ref(arguments[n].untyped_storage())) for n in calls.fixed
        }
        is_known = key in calls.seen
        if len(calls.seen) >= _MOST_REMEMBERED:
            calls.seen.clear()
        calls.seen.add(key)
        return key, is_known

    def _to_copy(self, calls: _Calls, addresses: dict[int, int], arguments: list[Any]) -> list[int]:
        sizes = {}
        for number, (address, storage) in calls.last_miss.items():
            x = arguments[number]
            if address == addresses[number] or number in self._inputs.written:
                continue
            if isinstance(x, torch.nn.Parameter) or recording.is_lent(x):
                continue
            size = len(tensors.byte_range(x))
            if self._inputs.contract.reads_storage and size != x.untyped_storage().nbytes():
                continue
            # A tensor that outlives its call is likely to come again, as another block's weight.
            if size <= _SMALL_INPUT_BYTES or storage() is None:
                sizes[number] = size
        room = _MOST_COPIED_BYTES - sum(len(tensors.byte_range(arguments[n])) for n in calls.copied)
        numbers = sorted(sizes, key=sizes.__getitem__)
        totals = itertools.accumulate(sizes[number] for number in numbers)
        return [number for number, total in zip(numbers, totals) if total <= room]

    def _has_room(self, calls: _Calls) -> bool:
        others = sum(bool(c.recordings) for c in self._calls.values() if c is not calls)
        if others >= _MOST_SIGNATURES or len(self.recordings) >= _MOST_RECORDINGS:
            return False
        held = sum(made.bytes for peer in self._peers() for made in peer.recordings)
        return held < recording.CudaGraph.budget(self._device)

    def _peers(self) -> list["Replayer"]:
        return [peer for peer in _replayers if peer._device == self._device]

    def _make_room(self, calls: _Calls, now: int) -> bool:
        """Drops only long idle recordings, so that many shapes in turn cause no churn."""
        for other in (other for peer in self._peers() for other in peer._calls.values()):
            for key, group in list(other.recordings.items()):
                group[:] = [made for made in group if now - made.last_use < _IDLE_CALLS]
                if not group:
                    del other.recordings[key]
        return self._has_room(calls)

    def _record(self, calls: _Calls, key: Key, arguments: list[Any]) -> Recording | None:
        try:
            made = Recording(self._entry, arguments, calls.copied, self._draws)
        except (RuntimeError, PipelineError) as reason:
            calls.failed = True
            self._report(f"the capture failed: {reason.__context__ or reason}")
            return None
        if self._is_backward:
            made.claim_for_backward()
        calls.recordings.setdefault(key, []).append(made)
        log.debug("recorded %d bytes, with copies of the arguments %s", made.bytes, calls.copied)
        return made

    def _report(self, reason: str) -> None:
        if reason not in self._reported:
            self._reported.add(reason)
            report(reason)


def report(reason: str) -> None:
    log.info("a graph runs without CUDA graphs, because %s", reason)


def _exact(value: Any) -> Any:
    """A scalar, in a form that tells 0.0 from -0.0, and in which NaN equals NaN."""
    if type(value) is int or value is None:
        return value
    if type(value) in (float, bool):
        return repr(value)
    if type(value) in torch_private.PLAIN_TYPES and value.is_cpu and not value.ndim:
        return value.dtype, repr(value.item())
    raise TypeError(tensors.describe(value))
