"""Gives notice of the writes that PyTorch makes possible with no change of a tensor's version.

Those are writes by collectives, fused optimizers, Triton kernels and CUDA graphs, and writes
through a *handle* on a tensor's memory: `.data`, or an array of another library.
"""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any
from weakref import ref

import torch
from torch._dynamo.eval_frame import skip_code
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from pipeline.torch_private import PLAIN_TYPES

Notice = Callable[[torch.UntypedStorage], None]

_data = vars(torch._C.TensorBase)["data"]


def watch(
    exposing: Notice, writing: Notice, at_risk: set[ref[torch.Tensor]], kernels: Iterable[Any]
) -> None:
    """From now on, in the whole process, `exposing` is told of the memory that a handle gives out.

    `writing` is told of the memory that a collective, an optimizer or a launch by one of Triton's
    classes of `kernels` is about to use, while anything is `at_risk`. A CUDA graph may write
    anywhere, and no Python runs between its steps. So `writing` is told of all that is `at_risk`
    before a replay, and before a capture begins or ends.
    """

    def using(given: Any) -> None:
        if not torch.compiler.is_dynamo_compiling() and len(at_risk):
            _tell(writing, given)

    def stepping(optimizer: Any, *_: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            for group in optimizer.param_groups:
                using(group["params"])

    def using_all(_: Any) -> None:
        using([reference() for reference in at_risk.copy()])

    def capture_end(graph: Any, end: Any = torch.cuda.CUDAGraph.capture_end) -> None:
        try:
            using_all(graph)
        finally:  # or a capture that has failed would never end
            end(graph)

    own = using, stepping, using_all, capture_end
    for function in (_Handle.__get__, _Data.__set__, _tell, *own, exposing, writing):
        skip_code(function.__code__)
    torch.Tensor.data = _Data(_data, exposing)  # type: ignore[assignment]
    for name in ("numpy", "__dlpack__", "__cuda_array_interface__"):
        setattr(torch.Tensor, name, _Handle(getattr(torch.Tensor, name), exposing))
    register_optimizer_step_pre_hook(stepping)
    for kind in kernels:
        kind.run = _after(using, kind.run)
    graphs: Any = torch.cuda.CUDAGraph
    graphs.capture_begin = _after(using_all, graphs.capture_begin)
    graphs.capture_end, graphs.replay = capture_end, _after(using_all, graphs.replay)
    if torch.distributed.is_available():
        collectives = torch.distributed.distributed_c10d
        for name in ("_check_single_tensor", "_check_tensor_list"):  # which each of them calls
            setattr(collectives, name, _after(using, getattr(collectives, name)))


def _after(using: Callable[[Any], None], function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        using((*args, *kwargs.values()))
        return function(*args, **kwargs)

    skip_code(call.__code__)
    return wraps(function)(call)


def _tell(notice: Notice, x: Any) -> None:
    if isinstance(x, torch.Tensor):
        with torch._C.DisableTorchFunction():
            if type(x) not in PLAIN_TYPES and is_traceable_wrapper_subclass(x):
                for name in x.__tensor_flatten__()[0]:
                    _tell(notice, getattr(x, name))
            elif torch._C._has_storage(x):
                notice(x.untyped_storage())
    elif isinstance(x, (list, tuple)):
        for item in x:
            _tell(notice, item)
    elif isinstance(base := getattr(x, "base", None), torch.Tensor):  # of a tensor descriptor
        _tell(notice, base)


class _Handle:
    """Stands in for a tensor's attribute. The class still shows the original, for overrides."""

    def __init__(self, original: Any, notice: Notice) -> None:
        self._original, self._notice = original, notice

    def __get__(self, x: Any, _: Any = None) -> Any:
        if x is None:
            return self._original
        _tell(self._notice, x)
        return self._original.__get__(x)

    def __eq__(self, other: object) -> bool:
        """Or Dynamo would take the attribute for overridden in every subclass."""
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)


class _Data(_Handle):
    def __set__(self, x: Any, source: Any) -> None:
        _tell(self._notice, source)
        self._original.__set__(x, source)


def move(x: torch.Tensor, copy: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Gives `x` the memory of `copy(x)`, whatever mode is on, and leaves its version as it is."""
    with (
        torch._C._DisableTorchDispatch(),
        torch._C._DisableFuncTorch(),
        torch.inference_mode(False),
    ):
        _data.__set__(x, copy(x))


def stream_now(x: torch.Tensor) -> tuple[int, int, int] | None:
    """The current stream on the GPU of `x`, in a form that is quick to get."""
    return torch._C._cuda_getCurrentStream(x.get_device()) if x.is_cuda else None


def hooks_keep_saved_tensors() -> bool:
    """Then autograd checks no version. A checkpoint's hooks keep nothing, and compute it again."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return bool(hooks) and getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint"
