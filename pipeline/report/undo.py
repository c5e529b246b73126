"""Undoes what a user's function does to tensors, modules, optimizers and random generators."""

import gc
import random
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter, is_lazy

from pipeline import torch_private
from pipeline.torch_private import explaining, has_own_dispatch


class Journal:
    """Keeps a copy of each older storage from just before the first write to it."""

    def __init__(self) -> None:
        self._copies: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._new: weakref.WeakSet[Any] = weakref.WeakSet()
        self._kept: dict[int, Any] = {}  # by id; holding them keeps the ids apart
        self._undo = ExitStack()

    @contextmanager
    def undoing(self, ran: Callable[..., None]) -> Iterator[None]:
        """`ran` is told of each op meanwhile."""
        try:
            with explaining.watching_ops(self._before, self._after, ran):
                yield
        finally:
            with explaining.outside_dispatch_modes(), torch.no_grad(), self._undo:
                for storage, copy in list(self._copies.items()):
                    if storage.nbytes() < copy.nbytes():
                        storage.resize_(copy.nbytes())
                    storage[: copy.nbytes()].copy_(copy)

    def will_write(self, tensors: Iterable[Any]) -> None:
        for storage in storages(tensors):
            if storage not in self._new and storage not in self._copies:
                with explaining.outside_dispatch_modes():
                    self._copies[storage] = storage.clone()

    def _before(self, given: list[Any], written: list[Any]) -> None:
        for value in given:
            is_trained = getattr(value, "requires_grad", False) and value.is_leaf
            if is_trained or isinstance(value, torch.Generator):
                self._keep_if_older(value)
        for value in written:
            self._keep_if_older(value)
        self.will_write(written)

    def _after(self, given: list[Any], results: list[Any]) -> None:
        self._new.update(set(storages(results)).difference(storages(given)))

    def _keep_if_older(self, value: Any) -> None:
        if isinstance(value, torch.Generator) or any(s not in self._new for s in storages([value])):
            self.keep(value)

    def keep(self, *roots: Any) -> None:
        """Notes the state of all that `roots` lead to, the contents of tensors aside."""
        pending = list(roots)
        while pending:
            value = pending.pop()
            if not isinstance(value, _CONSTANTS) and id(value) not in self._kept:
                self._kept[id(value)] = value
                pending += self._note(value)

    def _note(self, value: Any) -> list[Any]:
        """Arranges for one object to be put back, and returns the objects that it refers to."""
        later = self._undo.callback
        match value:
            case LazyModuleMixin() | UninitializedParameter() | UninitializedBuffer():
                pass  # the first call makes the weights, for good
            case torch.Tensor():
                later(_tensor_restorer(value))
                return [value.grad] if value.is_leaf else []
            case torch.Generator():
                later(value.set_state, value.get_state())
            case dict() if "__builtins__" in value:
                pass  # a module's globals, which lead everywhere
            case dict() | list() | set() | deque():
                later(_restore_contents, value, _contents(value))
                return _contents(value)
            case tuple() | frozenset() | partial() | MethodType() | CellType():
                return gc.get_referents(value)
            case FunctionType():
                return [value.__defaults__, value.__closure__, *_globals_used(value)]
            case torch.nn.Module():
                return [vars(value), type(value).forward]
            case _ if isinstance(value, SimpleNamespace) or not _is_standard(type(value)):
                return [getattr(value, "__dict__", None)]
        return []


_CONSTANTS = (type(None), int, float, str, bytes, type, ModuleType)


def storages(values: Iterable[Any]) -> list[Any]:
    tensors = (x for x in values if isinstance(x, torch.Tensor) and not is_lazy(x))
    own = (x for x in tensors if not has_own_dispatch(type(x)))
    return [x.untyped_storage() for x in own if x.layout == torch.strided and not x.is_meta]


def _is_standard(thing: Any) -> bool:
    """Loggers, queues and the like are shared with other threads, so they are left alone."""
    return str(thing.__module__).partition(".")[0] in {*sys.stdlib_module_names, "pipeline"}


def _globals_used(function: FunctionType) -> list[Any]:
    """A library's globals are its own affair."""
    if _is_standard(function) or "site-packages" in function.__code__.co_filename:
        return []
    return [function.__globals__.get(name) for name in _names(function.__code__)]


def _names(code: CodeType) -> set[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(_names, inner))


def _contents(collection: Any) -> list[Any]:
    """A dictionary's are each key and then its value."""
    return list(chain(*collection.items()) if isinstance(collection, dict) else collection)


def _restore_contents(collection: Any, before: list[Any]) -> None:
    if list(map(id, _contents(collection))) == list(map(id, before)):
        return
    collection.clear()
    if isinstance(collection, dict):
        for key, value in zip(before[::2], before[1::2]):
            collection[key] = value
    else:
        (collection.update if isinstance(collection, set) else collection.extend)(before)


def _tensor_restorer(tensor: torch.Tensor) -> Callable[[], None]:
    def place(x: torch.Tensor) -> Any:
        return storages([x]) and (x.untyped_storage(), x.storage_offset(), x.shape, x.stride())

    is_leaf, trained, version = tensor.is_leaf, tensor.requires_grad, explaining.version_of(tensor)
    gradient, was_at = tensor.grad if is_leaf else None, place(tensor)
    # A sparse tensor has no one storage to copy before a write.
    contents = tensor.data.clone() if tensor.is_sparse else tensor.data

    def restore() -> None:
        if is_leaf and not tensor.is_leaf and not torch_private.is_view(tensor):
            tensor.detach_()
        is_rewritten = tensor.is_sparse and explaining.version_of(tensor) != version
        if is_rewritten or place(tensor) != was_at:
            tensor.data = contents
        if version is not None:
            explaining.set_version(tensor, version)
        if is_leaf and tensor.is_leaf and tensor.requires_grad != trained:
            tensor.requires_grad_(trained)
        if is_leaf and tensor.is_leaf and tensor.grad is not gradient:
            tensor.grad = gradient

    return restore


def stand_in(value: Any) -> Any:
    """A tensor on the same memory and alike to Dynamo, from which no gradient flows back."""
    if not isinstance(value, torch.Tensor):
        return value
    twin = value.data
    if value.requires_grad and value.is_leaf:
        twin.requires_grad_()
    elif value.requires_grad:
        with torch.enable_grad():
            twin = _Computed.apply(twin, torch.zeros((), requires_grad=True))
    vars(twin).update(vars(value))  # the marks on dynamic sizes
    return twin


class _Computed(torch.autograd.Function):
    """Gives a tensor a history, without which it could not be changed in place."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, root: torch.Tensor) -> torch.Tensor:
        context.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[None, None]:
        return None, None


@contextmanager
def same_random_state() -> Iterator[None]:
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    with torch.random.fork_rng(gpus), ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        yield
