"""Keeps eager's strides and values where PyTorch's functionalization would lose them.

It turns `x.op_()` into `op(x)`, whose strides `x` then takes, and rebuilds the base of a view by an
inverse of the view, which for `unfold` and `expand` is not exact. A graph in which none of this
makes a difference is traced as it would be anyway.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true
from torch.utils.weak import WeakTensorKeyDictionary

from pipeline import torch_private
from pipeline.errors import UnsupportedError
from pipeline.frontend.capture import user_rules
from pipeline.frontend.capture.overlapping_writes import refuse_overlaps
from pipeline.frontend.fx import strides
from pipeline.frontend.fx.nodes import is_aten
from pipeline.frontend.fx.registry import aten
from pipeline.torch_private import pytree, tracing
from pipeline.torch_private.tracing import Proceed, functional_value

# The ops that address a storage, and the position of their sizes.
_STRIDING = {
    **dict.fromkeys([aten.as_strided.default, aten.as_strided_.default], 1),
    **{aten.as_strided_copy.default: 1, aten.as_strided_scatter.default: 2},
}


@contextmanager
def as_in_eager() -> Iterator[None]:
    with tracing.functionalizing(_Tracer().dispatch), tracing.finding_slices(_slice_of):
        yield


def _slice_of(whole: torch.Tensor, part: torch.Tensor) -> tuple[int, Any, Any] | None:
    """PyTorch would count a slice from the start of the storage, and not from that of the base."""
    values: list[Any] = [functional_value(x, refresh=True) for x in (whole, part)]
    base, view = (x if value is None else value for x, value in zip((whole, part), values))
    offset = view.storage_offset() - base.storage_offset()
    if view.ndim == base.ndim and strides.are_equal(view.stride(), base.stride()):
        cut = [dim for dim in range(view.ndim) if view.size(dim) != base.size(dim)]
        step = base.stride(cut[0]) if len(cut) == 1 else 0
        if step and not offset % step:
            start, end = offset // step, offset // step + view.size(cut[0])
            if 0 <= start <= end <= base.size(cut[0]):
                return cut[0], start, end
    if _has_strides(view, part.stride()) and view.storage_offset() == part.storage_offset():
        return None
    raise StorageError("cannot trace a custom op's write to this view of a written input")


class _Tracer:
    def __init__(self) -> None:
        # For each view that an `unfold` leads to: the operands of all such, the nearest last.
        self.unfolded = WeakTensorKeyDictionary()
        self.strided = _StridedViews()

    def dispatch(self, proceed: Proceed, op: Any, args: Any, kwargs: Any) -> Any:
        if not is_aten(op):
            return user_rules.in_place_of(proceed, op, args, kwargs)
        if not op.is_view:
            self.strided.check((args, kwargs))
        if torch_private.is_mutating(op) and torch.Tag.inplace_view not in op.tags:
            written = pytree.tree_leaves(torch_private.written_arguments(op, args, kwargs))
            targets = [x for x in written if functional_value(x) is not None]
            if len(targets) == 1 and args and targets[0] is args[0]:
                refuse_overlaps(op, args[0], list(args))
            self.strided.note_writes(targets)
            self.strided.check(targets)
            bases = [base for x in targets for base in self.unfolded.get(x, ())[::-1]]
            if bases and len(targets) > 1 and op.__name__.startswith("_foreach_"):
                # Each write needs its base as the writes before it have left it.
                for at in range(len(targets)):
                    one = [x[at : at + 1] if isinstance(x, list | tuple) else x for x in args]
                    self.dispatch(proceed, op, one, kwargs)
                return None
            if op.__name__.startswith("_foreach_") and torch.is_grad_enabled():
                # Eager's kernels count these writes, by which autograd knows to renew a view.
                torch.autograd.graph.increment_version(targets)
            with torch_private.intercepted(_Write(op, targets, bases).run):
                return proceed(op, *args, **kwargs)
        result = self.strided.run(proceed, op, args, kwargs)
        if op.is_view and (op is aten.unfold.default or self.unfolded):
            nearest = args[:1] if op is aten.unfold.default else ()
            if bases := [*self.unfolded.get(args[0], ()), *nearest]:
                for view in pytree.tree_leaves(result):
                    self.unfolded[view] = bases
        return result


class StorageError(UnsupportedError):
    """No functional graph does to a tensor's storage what the program does."""


class _StridedViews:
    """A written input's new value is packed, begins at 0, and has nothing after it.

    That spoils an `as_strided` which counts on the storage of the old one.
    """

    def __init__(self) -> None:
        self._first = WeakTensorKeyDictionary()  # the value of each base before any write
        self._own = WeakTensorKeyDictionary()  # made with gaps, in which there is nothing to lose
        self._fragile = WeakTensorKeyDictionary()  # the views that a write would spoil, and why

    def note_writes(self, targets: list[Any]) -> None:
        for base in map(torch_private.base_of, targets):
            if (value := functional_value(base)) is not None:
                self._first.setdefault(base, value)

    def check(self, arguments: Any) -> None:
        for x in pytree.tree_leaves(arguments) if self._fragile else ():
            if isinstance(x, torch.Tensor) and x in self._fragile:
                self._refuse_if_written(x, self._fragile[x])

    def run(self, proceed: Proceed, op: Any, args: Any, kwargs: Any) -> Any:
        reason = None
        if op in _STRIDING and functional_value(args[0], refresh=True) is not None:
            functional_value(torch_private.base_of(args[0]), refresh=True)
            with disable_proxy_modes_tracing():  # sums of sizes would join the graph
                reason = self._hazard(args[0], *args[_STRIDING[op] :], **kwargs)
            self._refuse_if_written(args[0], reason)
        elif op.is_view and self._fragile:
            reason = self._fragile.get(args[0])
        result = proceed(op, *args, **kwargs)
        if reason and (op.is_view or op is aten.as_strided_.default):
            for view in pytree.tree_leaves(result):
                self._fragile[view] = reason
        elif op.overloadpacket in (aten.empty_strided, aten.new_empty_strided):
            self._own[result] = True
        return result

    def _hazard(self, x: Any, size: Any, stride: Any, storage_offset: Any = None) -> str | None:
        base = torch_private.base_of(x)
        now = functional_value(base)
        first = self._first.get(base, now)
        if first is None or (base in self._own and _has_strides(now, first.stride())):
            return None
        if not _has_strides(first, strides.packed(strides.layout(first))):
            return "as_strided after a write to an input with gaps"
        if storage_offset is not None and not guard_or_false(first.storage_offset() == 0):
            return "as_strided with a storage offset, after a write to an input that has one"
        if statically_known_true(first.untyped_storage().nbytes() == first.numel() * x.itemsize):
            return None
        if storage_offset is None:
            start = functional_value(x).storage_offset()
            storage_offset = start - now.storage_offset() * now.itemsize // x.itemsize
        last = storage_offset + sum((n - 1) * step for n, step in zip(size, stride))
        if guard_or_false(last * x.itemsize < first.numel() * first.itemsize):
            return None
        return "as_strided past the end of an input, after a write to it"

    def _refuse_if_written(self, x: Any, reason: str | None) -> None:
        if reason and torch_private.base_of(x) in self._first:
            raise StorageError(f"cannot trace the use of {reason}; slice instead")


class _Write:
    """Sees what one mutation turns into: its functional variant, then its views' inverses."""

    def __init__(self, op: Any, targets: list[Any], unfolded: list[Any]) -> None:
        # The name of the functional variant, until that has run.
        self.variant: str | None = op.overloadpacket.__name__.removesuffix("_")
        self.targets = targets
        self.unfolded = [functional_value(base, refresh=True) for base in unfolded]
        self.expanded: torch.Tensor | None = None  # the new value of an `expand` view

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op.overloadpacket.__name__.removesuffix("_functional") == self.variant:
            self.variant, result = None, op(*args, **kwargs)
            if len(self.targets) == 1 and torch_private.is_plain_fake(result):
                return _laid_out_like(functional_value(self.targets[0]), result)
            return result
        if not args or not torch_private.is_plain_fake(args[0]):
            return op(*args, **kwargs)
        if op is aten.unfold_backward.default:
            old = self.unfolded.pop(0) if self.unfolded else None
            return _folded(old, op(*args, **kwargs), *args[2:])
        # The inverse of `expand` is `base + sum(new - base)`. Only `new` is kept from it.
        if op is aten.sub.Tensor and self.variant != "sub":
            self.expanded = args[0]
            return args[0]
        if op is aten.add.Tensor and self.expanded is not None:
            new, self.expanded = self.expanded, None
            return _laid_out_like(args[0], _contracted(args[0], new))
        return op(*args, **kwargs)


def _has_strides(x: torch.Tensor, wanted: Sequence[Any]) -> bool:
    return strides.agree(strides.layout(x), wanted) or guard_or_false(x.numel() == 0)


def _laid_out_like(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """`new`, with its dimensions in the order that `old` has them in memory."""
    if (
        old.ndim < 2
        or _has_strides(new, old.stride())
        or not strides.same_sizes(old.shape, new.shape)
    ):
        return new
    wanted = strides.packed(strides.layout(old))
    if _has_strides(new, wanted):
        return new
    return aten.copy(new.new_empty_strided(new.shape, wanted), new)


def _folded(old: torch.Tensor | None, new: torch.Tensor, dim: int, size: int, step: int) -> Any:
    """`new` has zeros wherever no window lies. This puts the old elements there."""
    length = new.shape[dim] if new.ndim else 1
    if size == step and guard_or_false(length % step == 0):
        return new if old is None else _laid_out_like(old, new)
    if old is None or not new.ndim or not strides.same_sizes(old.shape, new.shape):
        raise UnsupportedError("cannot trace this write to an unfold view; write to a slice")
    at = torch.arange(length, device=new.device)
    covered = (at % step < size) & (at < (length - size) // step * step + size)
    covered = covered.view(-1, *[1] * (new.ndim - 1 - dim % new.ndim))
    return _laid_out_like(old, torch.where(covered, new, old))


def _contracted(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Of the copies of each old element in `new`, one that has been changed, if any has."""
    sizes = [*[1] * (new.ndim - old.ndim), *old.shape]
    for dim, size in enumerate(sizes):
        if guard_or_false(size == new.shape[dim]):
            continue
        if guard_or_false(new.shape[dim] == 0):
            return old.clone()
        changed = new != old
        if new.is_floating_point():
            changed = (changed | (new.signbit() != old.signbit())) & ~(new.isnan() & old.isnan())
        new = new.gather(dim, changed.int().argmax(dim, keepdim=True))
    return new.view(old.shape)
