"""Gives notice of the writes that PyTorch makes possible with no change of a tensor's version.

Those are writes through `.data`, by collectives, and by fused optimizers.
"""

from collections.abc import Callable, Sized
from functools import partial
from typing import Any

import torch
from torch._dynamo.eval_frame import skip_code
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

Notice = Callable[[torch.UntypedStorage], None]

_original = vars(torch._C.TensorBase)["data"]
_PLAIN = torch.Tensor, torch.nn.Parameter


def watch(exposing: Notice, writing: Notice, at_risk: Sized) -> None:
    """From now on, in the whole process, `exposing` is told of the memory that `.data` gives out.

    `writing` is told of the memory that a collective or an optimizer is about to use. An
    optimizer's many tensors are gone through only while anything is `at_risk`.
    """
    for function in (_Data.__get__, _Data.__set__, _tell, _checking, _stepping, exposing, writing):
        skip_code(function.__code__)
    torch.Tensor.data = _Data(exposing)  # type: ignore[assignment]
    register_optimizer_step_pre_hook(partial(_stepping, writing, at_risk))
    if torch.distributed.is_available():
        collectives = torch.distributed.distributed_c10d
        for name in ("_check_single_tensor", "_check_tensor_list"):  # which each of them calls
            setattr(collectives, name, partial(_checking, writing, getattr(collectives, name)))


def _tell(notice: Notice, x: Any) -> None:
    with torch._C.DisableTorchFunction():
        if type(x) not in _PLAIN and is_traceable_wrapper_subclass(x):
            for name in x.__tensor_flatten__()[0]:
                _tell(notice, getattr(x, name))
        elif isinstance(x, torch.Tensor) and torch._C._has_storage(x):
            notice(x.untyped_storage())


def _checking(notice: Notice, check: Callable[..., None], given: Any, name: str) -> None:
    check(given, name)
    if not torch.compiler.is_dynamo_compiling():
        for x in given if isinstance(given, list) else [given]:
            _tell(notice, x)


def _stepping(notice: Notice, at_risk: Sized, optimizer: Any, *_: Any) -> None:
    if not torch.compiler.is_dynamo_compiling() and len(at_risk):
        for group in optimizer.param_groups:
            for x in group["params"]:
                _tell(notice, x)


class _Data:
    """Stands in for `Tensor.data`. The class still shows the original, which overrides look for."""

    def __init__(self, notice: Notice) -> None:
        self._notice = notice

    def __get__(self, x: Any, _: Any = None) -> Any:
        if x is None:
            return _original
        _tell(self._notice, x)
        return _original.__get__(x)

    def __set__(self, x: Any, source: Any) -> None:
        _tell(self._notice, source)
        _original.__set__(x, source)

    def __eq__(self, other: object) -> bool:
        """Or Dynamo would take `data` for overridden in every subclass."""
        return other is self or other is _original

    __hash__ = _original.__hash__


def move(x: torch.Tensor, copy: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Gives `x` the memory of `copy(x)`, whatever mode is on, and leaves its version as it is."""
    with (
        torch._C._DisableTorchDispatch(),
        torch._C._DisableFuncTorch(),
        torch.inference_mode(False),
    ):
        _original.__set__(x, copy(x))


def stream_now(x: torch.Tensor) -> tuple[int, int, int] | None:
    """The current stream on the GPU of `x`, in a form that is quick to get."""
    return torch._C._cuda_getCurrentStream(x.get_device()) if x.is_cuda else None


def hooks_keep_saved_tensors() -> bool:
    """Then autograd checks no version. A checkpoint's hooks keep nothing, and compute it again."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return bool(hooks) and getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint"
