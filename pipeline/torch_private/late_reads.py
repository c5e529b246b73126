"""Keeps a traced `backward` or hook from using values that have changed since the call.

Eager reads them in the backward pass, and Dynamo at the call. The graph breaks at a pass that reads
*state*: a flag, an enclosing variable, a mutable object, what the graph itself assigns, or an input
of the graph that the `Function` has not saved. Any other global or attribute of a class is likely a
constant, so the pass only checks that it was.
"""

import enum
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import filterfalse
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo import polyfills, variables
from torch._dynamo.current_scope_id import current_scope_id
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables.lists import DequeVariable
from torch._dynamo.variables.misc import AutogradFunctionContextVariable
from torch._dynamo.variables.user_defined import FrozenDataClassVariable
from torch.autograd.function import BackwardCFunction
from torch.fx import Graph, GraphModule, Node, Proxy

from pipeline.errors import UnsupportedError
from pipeline.torch_private import engine, graphs_of

_KEY = "late_reads"
_LIBRARIES = {"torch", "triton", "numpy"}
_CONTAINERS = variables.ListVariable, variables.ConstDictVariable, DequeVariable
_NAMESPACES = (
    variables.PythonModuleVariable,
    variables.UserDefinedClassVariable,
    variables.UserFunctionVariable,
)
_SETTABLE = "grad", "_grad", "requires_grad"


@dataclass(frozen=True, eq=False)
class _Variable:
    owner: Any  # a module, a class or a function; or the dictionary of a function's globals
    name: str
    read: Callable[[], Any]

    def __str__(self) -> str:
        owner = self.owner.get("__name__") if isinstance(self.owner, dict) else self.owner.__name__
        return f"{owner}.{self.name}"


class Reads:
    """What one backward pass reads of the user's program."""

    def __init__(self, tx: Any) -> None:
        self._output, self._scope = tx.output, current_scope_id()
        self._values: list[Any] = []
        self._variables: list[_Variable] = []
        self._has_state = False

    @contextmanager
    def noting(self) -> Iterator[None]:
        """The context in which Dynamo traces the pass."""
        push, call = InstructionTranslatorBase.push, variables.BuiltinVariable.call_function

        def pushing(tx: Any, value: Any) -> None:
            push(tx, value)
            if value is not None and _is_users(tx.f_globals.get("__name__")):
                self._note_value(tx, value)

        def calling(builtin: Any, tx: Any, args: Any, kwargs: Any) -> Any:
            result = call(builtin, tx, args, kwargs)
            module = tx.f_globals.get("__name__") or ""
            if _is_users(module) or module.startswith(polyfills.__name__):  # such as `attrgetter`
                self._note_call(builtin.fn, args)
            return result

        with (
            patch.object(InstructionTranslatorBase, "push", pushing),
            patch.object(variables.BuiltinVariable, "call_function", calling),
        ):
            yield

    def have_state(self, operands: Iterable[Proxy], saved: Iterable[Any]) -> bool:
        """Autograd refuses a write to the `saved` tensors, but not to the pass's other operands."""
        unsaved = _memory(x.node for x in operands)
        unsaved -= _memory(x.as_proxy().node for x in saved if x.is_tensor())
        inputs = self._output.root_tracer.graph.find_nodes(op="placeholder")
        return (
            self._has_state
            or bool(unsaved and unsaved & _memory(inputs))
            or any(isinstance(x.read(), bool | torch.Tensor) for x in self._variables)
            or any(map(self._is_assigned, self._variables))
            or any(x.is_realized() and _is_mutable(x) and self._is_older(x) for x in self._values)
        )

    def leave_in(self, backward: Graph) -> None:
        backward.output_node().meta[_KEY] = list(filterfalse(self._is_assigned, self._variables))

    def _note_value(self, tx: Any, value: Any) -> None:
        self._values.append(value)
        op, name = tx.current_instruction.opname, tx.current_instruction.argval
        if op == "LOAD_GLOBAL" and name in tx.f_globals and not _is_library(tx.f_globals[name]):
            self._variables.append(_Variable(tx.f_globals, name, partial(tx.f_globals.get, name)))
        elif op == "LOAD_DEREF" and self._is_older(tx.symbolic_locals[name]):
            if _decorates(tx.funcvar, value) and name in tx.f_code.co_freevars:
                wrapper = tx.funcvar.fn
                cell = wrapper.__closure__[wrapper.__code__.co_freevars.index(name)]
                self._variables.append(_Variable(wrapper, name, lambda: cell.cell_contents))
            else:
                self._has_state = True

    def _note_call(self, builtin: Any, args: Sequence[Any]) -> None:
        if builtin in (getattr, hasattr):
            self._note_attribute(args[0], args[1].as_python_constant())
        elif builtin is setattr and isinstance(args[0], AutogradFunctionContextVariable):
            self._has_state |= not args[2].is_constant_none()  # for the next pass; None only frees

    def _note_attribute(self, owner: Any, name: str) -> None:
        if isinstance(owner, variables.TensorVariable):
            is_settable = name in _SETTABLE or not hasattr(owner.python_type(), name)
            self._has_state |= is_settable and bool(owner.source)
        elif isinstance(owner, _NAMESPACES):
            real = owner.fn if isinstance(owner, variables.UserFunctionVariable) else owner.value
            if _is_users(getattr(real, "__module__", real.__name__)):
                holders: Any = map(vars, real.__mro__ if isinstance(real, type) else [real])
                self._variables.append(_Variable(real, name, partial(ChainMap(*holders).get, name)))

    def _is_assigned(self, x: _Variable) -> bool:
        """Whether the graph may have assigned it. Dynamo does that only after the graph's call."""
        return any(
            x.name in names and not isinstance(owner, AutogradFunctionContextVariable)
            for owner, names in self._output.side_effects.store_attr_mutations.items()
        )

    def _is_older(self, x: Any) -> bool:
        """Whether it was there before the `Function`'s call, so that other code may change it."""
        return bool(x.source or (x.mutation_type and x.mutation_type.scope <= self._scope))


def _memory(nodes: Iterable[Node]) -> set[torch.UntypedStorage]:
    fakes = (node.meta.get("example_value") for node in nodes)
    tensors = (x for x in fakes if isinstance(x, torch.Tensor))
    return {x.untyped_storage() for x in tensors if torch._C._has_storage(x)}


def _decorates(wrapper: Any, value: Any) -> bool:
    """Whether `functools.wraps` made the one from the other, which is then likely a constant."""
    both = all(isinstance(x, variables.UserFunctionVariable) for x in (wrapper, value))
    return both and getattr(wrapper.fn, "__wrapped__", None) is value.fn


def _is_users(module: str | None) -> bool:
    return (module or "").partition(".")[0] not in _LIBRARIES


def _is_library(x: Any) -> bool:
    return isinstance(x, ModuleType) and not _is_users(x.__name__)


def _is_mutable(x: Any) -> bool:
    if not isinstance(x, variables.UserDefinedObjectVariable):
        return isinstance(x, _CONTAINERS)
    if isinstance(x, FrozenDataClassVariable) or isinstance(x.value, tuple | enum.Enum):
        return False
    return _is_users(type(x.value).__module__) or isinstance(x.value, torch.nn.Module)


def checked(gm: GraphModule, run: Callable[..., Any]) -> Callable[..., Any]:
    """Has each call's backward pass compare the variables that it reads with their old values."""
    found = (x for graph in graphs_of(gm) for x in graph.output_node().meta.get(_KEY, ()))
    distinct = list({(id(x.owner), x.name): x for x in found}.values())
    return partial(_call, run, distinct) if distinct else run


def _call(run: Callable[..., Any], read: Sequence[_Variable], *inputs: Any) -> Any:
    check = partial(_before_node, read, [x.read() for x in read])
    first = torch.autograd._get_sequence_nr()
    outputs = run(*inputs)
    pending = [node for node, _ in map(engine.edge_of, (*outputs, *inputs))]
    made = set()
    while pending:
        if (node := pending.pop()) and node not in made and node._sequence_nr() >= first:
            made.add(node)
            pending += [before for before, _ in node.next_functions]
            if isinstance(node, BackwardCFunction):
                node.register_prehook(check)
    return outputs


def _before_node(read: Sequence[_Variable], values: Sequence[Any], _: Any) -> None:
    if not torch.compiler.is_dynamo_compiling():  # compiled autograd traces every hook
        _check(read, values)


skip_code(_before_node.__code__)


@torch.compiler.disable
def _check(read: Sequence[_Variable], values: Sequence[Any]) -> None:
    is_literal = variables.ConstantVariable.is_literal
    for x, old in zip(read, values):
        if (new := x.read()) is not old and not (is_literal([old, new]) and old == new):
            raise UnsupportedError(
                f"{x} has changed since the forward pass, but the compiled backward pass of a "
                "Function or hook has its old value. Keep that value on ctx, or call the Function "
                "or register the hook under torch.compiler.disable"
            )
