"""For a graph's key: the code that tracing would run beneath the names in the graph.

A name such as `F.softmax` says little, since a program may replace that function, or one that it
calls, or register its own for an op. PyTorch's code is described as it stands. Anyone else's may
depend on anything, so while tracing could reach it there is no key.
"""

import hashlib
import re
import sys
import types
from collections.abc import Mapping
from functools import cache, partial, partialmethod
from itertools import filterfalse
from typing import Any

import torch

from pipeline.targets.cache import stamp
from pipeline.torch_private import caching

# Those whose `repr` tells any two values apart.
LITERALS = {
    *(types.NoneType, types.EllipsisType, bool, int, float, complex, str, bytes),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
}
_KNOWN_PACKAGES = {"torch", "pipeline", "sympy", "typing_extensions", *sys.stdlib_module_names}
# Libraries like to wrap these, and no trace depends on them.
_HARMLESS = {"load", "save", "compile", "manual_seed", "backward", "__repr__", "__str__"}
_PLAIN_CALLABLES = ("torch.", "typing", "types", "weakref")  # the modules of their classes
_DESCRIPTORS = (property, partialmethod, classmethod)
_DOMAIN_LIBRARY = re.compile(r"/torch(vision|audio)/")  # they add ops, and change none

# By identity: a function, the parts of it that can be replaced, and its description.
_descriptions: dict[int, tuple[Any, Any, Any, str]] = {}


class NoKeyError(Exception):
    """Something that no key can hold has a say in the compile."""


def traced_code(decompositions: Mapping[Any, Any]) -> Any:
    """What any trace may run, apart from the functions that its graph names."""
    traced_kernels, kernels = caching.registered_kernels()
    if traced_kernels:
        raise NoKeyError(f"a kernel is registered for {traced_kernels[0]}")
    # Which of these exist depends on what has been imported, so they are only checked.
    for function in (*caching.registered_functions(), *decompositions.values()):
        if type(function) is types.BuiltinFunctionType:  # PyTorch registers only what is in Python
            raise NoKeyError(f"{function.__name__} is registered for an op")
        _remembered(function)
    libraries = filterfalse(_DOMAIN_LIBRARY.search, sorted(torch.ops.loaded_libraries))
    return [*map(names_in, caching.traced_namespaces()), kernels, *map(stamp, libraries)]


def names_in(namespace: Mapping[str, Any]) -> str:
    """A digest of the functions and properties of a module or a class."""
    lines = [
        name + _remembered(value)
        for name, value in list(namespace.items())
        if (callable(value) or isinstance(value, _DESCRIPTORS)) and name not in _HARMLESS
    ]
    return hashlib.sha256("\n".join(sorted(lines)).encode()).hexdigest()


def _remembered(value: Any) -> str:
    """Each graph's key asks about thousands of functions."""
    code = defaults = None
    if type(value) is types.FunctionType:
        code, defaults = value.__code__, value.__defaults__
    known = _descriptions.get(id(value))
    if not known or known[1] is not code or known[2] is not defaults:
        known = _descriptions[id(value)] = value, code, defaults, repr(described(value))
    return known[3]


def described(value: Any, within: tuple[int, ...] = ()) -> Any:
    """Plain data that is equal in two processes if `value` does the same in both."""
    kind = type(value)
    if kind in LITERALS:
        return value
    if kind is types.BuiltinFunctionType and not isinstance(value.__self__, torch.Tensor):
        return _known(value.__module__ or "torch", value), value.__name__
    if id(value) in within:
        return within.index(id(value))
    inner = partial(described, within=(*within, id(value)))
    if kind is types.FunctionType:
        # `functools.wraps` copies a function's name and module, but not its globals or its code.
        module = _known(value.__globals__.get("__name__", ""), value)
        held = value.__defaults__, value.__kwdefaults__, *map(_contents, value.__closure__ or ())
        return module, _digest(value.__code__), [inner(x) for x in held if x is not None]
    if isinstance(value, type):
        return _known(value.__module__, value), value.__qualname__
    if isinstance(value, tuple | list):
        return list(map(inner, value))
    if isinstance(value, set | frozenset):
        return sorted(repr(inner(x)) for x in value)
    if kind is dict:
        return {name: inner(x) for name, x in value.items() if isinstance(name, str)}
    if isinstance(value, partial | partialmethod):
        return inner((value.func, value.args, value.keywords))
    if kind is types.MethodType:
        return inner((value.__func__, value.__self__))
    if isinstance(value, property):
        return inner((value.fget, value.fset))
    if caching.is_op(value):
        return str(value)
    if hasattr(kind, "__get__") and hasattr(value, "__objclass__"):  # a method that is written in C
        return inner(value.__objclass__), value.__name__
    if isinstance(value, staticmethod | classmethod) or hasattr(kind, "cache_info"):
        return inner(value.__wrapped__)
    is_opaque = callable(value) and not kind.__module__.startswith(_PLAIN_CALLABLES)
    if is_opaque or isinstance(value, torch.Tensor | torch.nn.Module):
        raise NoKeyError(f"tracing may use a {kind.__name__}")
    fields = getattr(value, "__dict__", {}).items()
    plain = {name: x for name, x in fields if type(x) in LITERALS or type(x) is types.FunctionType}
    return inner(kind), inner(plain)


def _known(module: str, value: Any) -> str:
    if module.partition(".")[0] not in _KNOWN_PACKAGES:
        raise NoKeyError(f"tracing may run {value.__name__}, from the module {module!r}")
    return module


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # its variable was never set
        return None


@cache
def _digest(code: types.CodeType) -> str:
    constants = [_digest(x) if type(x) is types.CodeType else described(x) for x in code.co_consts]
    return hashlib.sha256(repr((code.co_code, code.co_names, constants)).encode()).hexdigest()[:16]
