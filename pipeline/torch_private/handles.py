"""Tells when `.data` gives out a handle on a tensor's memory. No version counts a write to that."""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.eval_frame import skip_code
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

_original = vars(torch._C.TensorBase)["data"]
_PLAIN = torch.Tensor, torch.nn.Parameter


class _Data:
    """Stands in for `Tensor.data`. The class still shows the original, which overrides look for."""

    def __init__(self, notice: Callable[[torch.UntypedStorage], None]) -> None:
        self._notice = notice

    def __get__(self, x: Any, _: Any = None) -> Any:
        if x is None:
            return _original
        self._tell(x)
        return _original.__get__(x)

    def __set__(self, x: Any, source: Any) -> None:
        self._tell(source)
        _original.__set__(x, source)

    def __eq__(self, other: object) -> bool:
        """Or Dynamo would take `data` for overridden in every subclass."""
        return other is self or other is _original

    __hash__ = _original.__hash__

    def _tell(self, x: Any) -> None:
        with torch._C.DisableTorchFunction():
            if type(x) not in _PLAIN and is_traceable_wrapper_subclass(x):
                for name in x.__tensor_flatten__()[0]:
                    self._tell(getattr(x, name))
            elif isinstance(x, torch.Tensor) and torch._C._has_storage(x):
                self._notice(x.untyped_storage())


def watch(notice: Callable[[torch.UntypedStorage], None]) -> None:
    """From now on, each use of `.data` in the process first calls `notice(storage)`."""
    for function in (_Data.__get__, _Data.__set__, _Data._tell, notice):
        skip_code(function.__code__)
    torch.Tensor.data = _Data(notice)  # type: ignore[assignment]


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
