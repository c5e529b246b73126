"""Guards that Dynamo leaves out, without which a graph would run on what it was not made for."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo import source as sources
from torch._dynamo.guards import GuardBuilder, _get_closure_vars, install_guard
from torch._dynamo.guards import convert_to_concrete_values as _fixed
from torch._guards import Source, TracingContext
from torch.fx import GraphModule
from torch.nn.modules import module as _nn

from pipeline.torch_private import is_dense, layout_check

_NEVER_SKIPPED = sources.LocalSource, sources.NumpyTensorSource, sources.FloatTensorSource
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_REASON = "a module's hooks, or the sizes, strides, dtype, device or requires_grad of a held tensor"


def guard_held(gm: GraphModule) -> None:
    """Checks in every call the hooks of modules, and the tensors that modules and others hold.

    Dynamo trusts a tensor while its dictionary is unchanged, though `to` may give it other strides
    or another dtype. Of an optimizer's tensors it checks only that they are the same objects.
    """
    if TracingContext.try_get():
        inputs = (node.meta.get("grapharg") for node in gm.graph.find_nodes(op="placeholder"))
        gradients = [x.source for x in inputs if x and isinstance(x.source, sources.GradSource)]
        own = list(filter(is_dense, [*gm.parameters(), *gm.buffers()]))
        install_guard(sources.GlobalStateSource().make_guard(partial(_build, gradients, own)))


def guard_held_by_dynamo() -> None:
    """For guards that are saved, which can only be Dynamo's own. These take longer."""
    torch._dynamo.config.skip_tensor_guards_with_matching_dict_tags = False
    torch._dynamo.config.skip_nnmodule_hook_guards = False


def unsaved_state() -> dict[str, int]:
    """What a graph depends on, though a saved function has no guard for it."""
    return {
        "the dual level of forward_ad": torch.autograd.forward_ad._current_level,
        "the number of global module hooks": sum(len(getattr(_nn, f"_global{x}")) for x in _HOOKS),
    }


def _build(gradients: Sequence[Source], own: list[torch.Tensor], builder: Any, _: Any) -> None:
    traced, walk = builder.check_fn_manager.output_graph, _Walk(builder.get)
    held, hooks = list(gradients), []
    for guard in traced.guards:
        kind, source = guard.create_fn_name(), guard.originating_source
        if kind == "TENSOR_MATCH" and not isinstance(source, _NEVER_SKIPPED):
            held.append(source)
        elif kind == "EMPTY_NN_MODULE_HOOKS_DICT" and source.member in _HOOKS:
            hooks.append(walk.to(source))
    if hooks:
        hooks += [f"nn._global{name}" for name in _HOOKS if not getattr(_nn, f"_global{name}")]
    # The check takes each tensor once. Dynamo guards which of them are the same.
    found = {id(x): (x, f"own[{at}]", None) for at, x in enumerate(own)}
    for source in held:
        if is_dense(x := builder.get(source)):
            found[id(x)] = x, walk.to(source), traced.input_source_to_sizes_strides.get(source)
    if not found and not hooks:
        return
    check = layout_check(
        [x for x, _, _ in found.values()],
        [_fixed(known["size"] if known else [*x.size()]) for x, _, known in found.values()],
        [_fixed(known["stride"] if known else [*x.stride()]) for x, _, known in found.values()],
    )
    tensors = ", ".join(code for _, code, _ in found.values())
    lines = [
        "def holds(L):",
        *walk.lines,
        f"return not ({' or '.join(hooks)}) and check({tensors})",
    ]
    scope = {**_get_closure_vars(), "G": builder.scope["G"], "nn": _nn, "own": own, "check": check}
    exec("\n    ".join(lines), scope)
    builder.guard_manager.root.add_epilogue_lambda_guard(scope["holds"], [_REASON], None)


class _Walk:
    """Straight-line Python that fetches sources, and takes each step that they share only once."""

    def __init__(self, value_of: Callable[[Source], Any]) -> None:
        self.lines: list[str] = []
        self._value_of = value_of
        self._codes: dict[Source, str] = {}
        self._variables: dict[str, str] = {}

    def to(self, source: Any) -> str:
        if source not in self._codes:
            self._codes[source] = self._step(source) if hasattr(source, "base") else source.name
        return self._codes[source]

    def _step(self, source: Any) -> str:
        base = self._variable(self.to(source.base))
        if isinstance(source, sources.AttrSource):
            owner, name = self._value_of(source.base), source.member
            is_module = isinstance(owner, torch.nn.Module)  # whose `__getattr__` slows any look-up
            if is_module and name in vars(owner) and not hasattr(type(owner), name):
                return f"{self._variable(f'{base}.__dict__')}[{name!r}]"
        return source._name_template.format(base)

    def _variable(self, code: str) -> str:
        if not code.isidentifier() and code not in self._variables:
            self._variables[code] = f"v{len(self.lines)}"
            self.lines.append(f"{self._variables[code]} = {code}")
        return self._variables.get(code, code)


def guard_forward_mode() -> bool:
    """Whether inputs may be dual tensors. Dynamo compiles again when the answer changes."""
    if TracingContext.try_get():
        install_guard(sources.GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))
    return torch.autograd.forward_ad._current_level >= 0


def keep_graphs_in_order() -> None:
    """Has Dynamo try a function's graphs from the oldest on, and not from the last one used."""
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]
