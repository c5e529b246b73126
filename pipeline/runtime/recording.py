"""One CUDA graph, with a memory pool of its own, and the outputs that it lends.

An output is a new tensor on a storage that cannot be resized, and that the recording keeps. Its
references tell whether anything still uses that memory, which outlives the recording if so.
PyTorch's allocator ignores `record_stream` on such a storage, so the recording takes note of it,
and its next replay waits for that stream.
"""

import sys
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, ClassVar, NamedTuple

import torch

from pipeline import collector, torch_private
from pipeline.errors import UnsupportedError
from pipeline.runtime import tensors
from pipeline.runtime.tensors import Sizes, Tensor

# Results such as a loss are often kept for long. As copies, they do not hold up the recording.
_SMALL_OUTPUT_BYTES, _MOST_COPIED_OUTPUTS = 1 << 20, 4
_COPIED_TOGETHER = {tensors.DTYPES[name] for name in ("f32", "bf16", "f16", "i64", "i32", "i1")}

# For each lent storage, the other streams that may still be using what its recording has lent.
_streams_of: "weakref.WeakKeyDictionary[Any, set[torch.Stream]]" = weakref.WeakKeyDictionary()


@cache
def _watch_streams() -> Any:
    return torch_private.watching_record_stream(
        lambda s, stream: _streams_of.get(s, set()).add(stream)
    )


@cache
def _capture_stream(device: int) -> Any:
    return torch.cuda.Stream(device)


class CudaGraph:
    """Captures what `function` does on the current device. It runs only when replayed."""

    # Captures and replays all set one seed and offset in the GPU's memory, for each device.
    _last_to_draw: ClassVar[dict[int, Any]] = {}

    def __init__(self, function: Callable[[], None], draws: bool) -> None:
        self._stream, self._draws = torch.cuda.current_stream(), draws
        device = self._stream.device_index
        torch.cuda.synchronize()
        # The workspace of cuBLAS must be in this pool, and be used by this graph alone.
        torch_private.clear_cublas_workspaces()
        # During a capture the allocator cannot make room. Doing so for no need would move the
        # caller's next tensors, such as a new cache, and they would need another recording.
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        if torch.cuda.mem_get_info()[0] < 2 * cached:
            torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        try:
            with (
                collector.paused(),  # destroying another graph would spoil the capture
                torch.cuda.stream(_capture_stream(device)),
                warnings.catch_warnings(),
            ):
                warnings.filterwarnings("ignore", "The CUDA Graph is empty")
                self._graph = _capture(function, device)
        finally:
            torch_private.clear_cublas_workspaces()
            _capture_stream(device).synchronize()
        self.bytes = max(0, torch.cuda.memory_reserved() - before)

    def wait_for(self, other: torch.Stream) -> None:
        place = {"device_index": other.device_index, "device_type": other.device_type}
        self._stream.wait_stream(torch.cuda.Stream(stream_id=other.stream_id, **place))

    def replay(self) -> None:
        if self._draws:
            stream = self._stream
            last = self._last_to_draw.get(stream.device_index, stream)
            if last is not stream and last != stream:
                stream.wait_stream(last)
            self._last_to_draw[stream.device_index] = stream
        self._graph.replay()

    @staticmethod
    def budget(device: int) -> int:
        """The bytes that all recordings on a device may hold before no more are made."""
        return torch.cuda.get_device_properties(device).total_memory // 4


def _capture(function: Callable[[], None], device: int) -> Any:
    graph, pool = torch_private.cuda_graph(), torch.cuda.graph_pool_handle()
    with torch.inference_mode(False):  # it may make the generator's tensors, which all graphs use
        graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        function()
    finally:
        try:
            graph.capture_end()
        except RuntimeError:
            # PyTorch leaves its allocator and its generator capturing. A sound capture ends that.
            with suppress(RuntimeError):
                torch_private.end_allocation_to_pool(device, pool)
            empty = torch_private.cuda_graph()
            empty.capture_begin(None, capture_error_mode="thread_local")
            empty.capture_end()
            raise
    return graph


class _View(NamedTuple):
    shape: Sizes
    strides: Sizes
    offset: int  # from the start of its base, in its own elements
    dtype: torch.dtype

    def of(self, base: Tensor, make: Any = torch_private.reinterpret_tensor) -> Tensor:
        if self.dtype == base.dtype:
            return make(base, self.shape, self.strides, self.offset)
        return tensors.view_as_dtype(base, *self)


class _Lent(NamedTuple):
    """An output in the recording's storage number `storage`, or in a copy of that."""

    storage: int
    tensor: Tensor  # one that is never handed out itself
    view: _View  # of the whole storage


class _Passed(NamedTuple):
    """An output that is an argument, or a view of one."""

    argument: int
    view: _View | None


class _Repeated(NamedTuple):
    """An output that is the same tensor as an earlier one, or a view of its memory."""

    output: int
    view: _View | None = None  # of the whole storage


class Recording:
    """A call of `entry`, for the arguments at these addresses, but for the `copied` ones."""

    def __init__(
        self,
        entry: Callable[[list[Any]], list[Any]],
        arguments: Sequence[Any],
        copied: Sequence[int],
        draws: bool,
    ) -> None:
        # With a storage each, an output shows which argument it is a view of.
        stand_ins = [_apart(x) if isinstance(x, Tensor) else x for x in arguments]
        self._inputs: list[tuple[int, Tensor]] = []
        outputs: list[Any] = []

        def run() -> None:
            for number in copied:  # in the graph's pool, so that the caller's addresses stay
                x = arguments[number]
                with torch.inference_mode(False):
                    stand_ins[number] = x.new_empty_strided(x.shape, x.stride())
                    self._inputs.append((number, _writable(stand_ins[number])))
            outputs.extend(entry(list(stand_ins)))

        self._graph = CudaGraph(run, draws)
        self._inputs_by_dtype = [  # each takes one launch
            tuple(zip(*(pair for pair in self._inputs if pair[1].dtype == dtype)))
            for dtype in {buffer.dtype for _, buffer in self._inputs}
        ]
        self.bytes = self._graph.bytes
        self.last_use = 0
        self._last_pass = -1  # the backward pass in which it last lent gradients
        self._storages: list[Any] = []  # slices of the outputs' own, which cannot be resized
        originals: dict[Any, int] = {}
        self._outputs = self._describe(outputs, stand_ins, originals)
        small = [n for n, s in enumerate(self._storages) if s.nbytes() <= _SMALL_OUTPUT_BYTES]
        on_cpu = [n for n, s in enumerate(self._storages) if self._graph_skips(s)]
        cloned = small[:_MOST_COPIED_OUTPUTS] + on_cpu
        self._to_clone = {n: self._whole(n, outputs, originals) for n in cloned}
        outputs.clear()
        # Each should now have two users: `originals`, and its slice.
        if any(torch_private.storage_users(torch_private.storage_handle(s)) > 2 for s in originals):
            raise UnsupportedError("one of its outputs is a constant, or is kept by an op")
        self._lent = [s for n, s in enumerate(self._storages) if n not in self._to_clone]
        self._handles = list(map(torch_private.storage_handle, self._lent))
        self._other_streams: set[torch.Stream] = set()
        _streams_of.update(dict.fromkeys(self._lent, self._other_streams))
        _watch_streams()
        self._own_references = self._references()

    def _whole(self, storage: int, outputs: list[Any], originals: dict[Any, int]) -> Tensor:
        """All of a storage, in the narrowest dtype of its outputs: a wider may miss its end."""
        found = (x for x in outputs if isinstance(x, Tensor))
        inside = (x for x in found if originals.get(x.untyped_storage()) == storage)
        return min(inside, key=Tensor.element_size).new_empty(0).set_(self._storages[storage])

    @staticmethod
    def _graph_skips(storage: Any) -> bool:
        """Whether a replay leaves this memory as it is, so that a caller must not change it."""
        return storage.device.type == "cpu"

    def _describe(
        self, outputs: list[Any], arguments: list[Any], originals: dict[Any, int]
    ) -> list[Any]:
        """How a replay makes each output. Numbers the new storages in `originals`."""
        owners = {x.untyped_storage(): n for n, x in enumerate(arguments) if isinstance(x, Tensor)}
        firsts: dict[int, int] = {}
        sharers: dict[Any, int] = {}
        described: list[Any] = []
        for number, x in enumerate(outputs):
            if x is None or type(x) in (int, float, bool):
                described.append(x)
            elif not tensors.is_plain(x) or x.is_neg() or x.is_conj():
                raise UnsupportedError(f"it returns {tensors.describe(x)}")
            elif firsts.setdefault(id(x), number) != number:
                described.append(_Repeated(firsts[id(x)]))
            elif (owner := owners.get(x.untyped_storage())) is not None:
                base = arguments[owner]
                offset = x.storage_offset() - base.storage_offset() * base.itemsize // x.itemsize
                view = _View(x.shape, x.stride(), offset, x.dtype)
                described.append(_Passed(owner, None if x is base else view))
            elif (first := sharers.setdefault(x.untyped_storage(), number)) != number:
                offset = x.storage_offset()
                described.append(_Repeated(first, _View(x.shape, x.stride(), offset, x.dtype)))
            else:
                storage = originals.setdefault(x.untyped_storage(), len(originals))
                if storage == len(self._storages):
                    self._storages.append(x.untyped_storage()[:])
                layout, offset = (tuple(x.shape), x.stride()), int(x.storage_offset())
                kept = x.new_empty(0).set_(self._storages[storage], offset, *layout)
                described.append(_Lent(storage, kept, _View(*layout, offset, x.dtype)))
        return described

    def is_free(self) -> bool:
        """Whether all that earlier replays lent has been dropped."""
        return self._references() == self._own_references

    def claim_for_backward(self) -> bool:
        """Whether it may lend gradients, which it does only once in each backward pass.

        Autograd may hand one to a node on another stream, and tells the allocator alone of that.
        The streams have joined again when the pass ends.
        """
        last, self._last_pass = self._last_pass, torch_private.backward_pass_number()
        return not self._lent or last != self._last_pass or last < 0

    def _references(self) -> int:
        """Counts the tensors on the lent storages, and the holders of their Python objects."""
        by_tensors = sum(map(torch_private.storage_users, self._handles))
        return by_tensors + sum(map(sys.getrefcount, self._lent))

    def replay(self, arguments: Sequence[Any]) -> list[Any]:
        while self._other_streams:
            self._graph.wait_for(self._other_streams.pop())
        for numbers, buffers in self._inputs_by_dtype:
            sources = [_writable(arguments[number]) for number in numbers]
            if len(sources) > 1 and sources[0].dtype in _COPIED_TOGETHER:
                torch_private.copy_each(buffers, sources)
            else:
                for buffer, source in zip(buffers, sources):
                    buffer.copy_(source)
        self._graph.replay()
        copies = {n: memory.clone() for n, memory in self._to_clone.items()}
        outputs: list[Any] = []
        for output in self._outputs:
            kind = type(output)
            if kind is _Lent:
                storage, x, view = output
                if storage in copies:
                    output = view.of(copies[storage])
                else:
                    output = torch_private.reinterpret_tensor(x, view.shape, view.strides, 0)
            elif kind is _Passed:
                x = arguments[output.argument]
                output = x if output.view is None else output.view.of(x, tensors.tracked_view)
            elif kind is _Repeated:
                x = outputs[output.output]
                output = x if output.view is None else tensors.storage_view(x, *output.view)
            outputs.append(output)
        return outputs


def is_lent(x: Tensor) -> bool:
    """Whether `x` may be the output of a recording, and so keeps its address from call to call."""
    return not x.untyped_storage().resizable()


def is_foreign(storage: torch.UntypedStorage) -> bool:
    """Whether the memory is neither PyTorch's alone nor a recording's, as that of a CuPy array."""
    return not storage.resizable() and storage not in _streams_of


def _apart(x: Tensor) -> Tensor:
    """The same memory, on a storage object of its own."""
    return x.new_empty(0).set_(x.untyped_storage()[:], x.storage_offset(), x.shape, x.stride())


def _writable(x: Tensor) -> Tensor:
    """All the memory of `x`, in a form that `copy_` takes even if elements overlap."""
    if x.is_contiguous():
        return x
    return torch_private.reinterpret_tensor(x, (len(tensors.byte_range(x)) // x.itemsize,), (1,), 0)
