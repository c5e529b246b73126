"""Has a kernel write a large result over an input that nothing reads afterwards, to save memory.

    %y = host.call "aten.mm.default"(...)         %y = host.call "aten.mm.default"(...)
    %z = host.alloc                         ->    host.launch "gelu_0_1_over_0"(%y)
    host.launch "gelu_0"(%y, %z)

The input must be the function's own, take as much memory as the result, and be loaded only at the
address that the same point stores to. `tile` then puts a barrier between the two. A result of
another shape becomes a view of the input.
"""

from dataclasses import dataclass

from pipeline import ir, symbolic
from pipeline.analysis.ranges import Ranges
from pipeline.dialects import host, kern
from pipeline.dialects.base import ELEMENT_BYTES
from pipeline.pass_manager.base import Pass
from pipeline.passes.bufferize import keeps_nothing
from pipeline.symbolic import Bounds


@dataclass(frozen=True)
class OverwriteInputs(Pass):
    """Writes large results over inputs that are dead."""

    name = "overwrite-inputs"
    least_bytes: int = 1 << 25  # a smaller buffer does not repay the barrier and one more kernel

    def run(self, module: ir.Module) -> None:
        kernels = kern.by_name(module)
        touched: set[str] = set()
        for function in ir.top_level(module, "func.func"):
            bounds = host.bounds_of(function)
            for launch in [op for op in ir.ops(ir.body(function)) if op.name == "host.launch"]:
                kernel = kernels.get(name := ir.get(launch, "kernel"))
                if kernel is None or kern.is_tiled(kernel):
                    continue
                if pair := self._choose(launch, kernel, bounds):
                    _rewrite(launch, kernels, *pair)
                    touched.add(name)
        kern.erase_unlaunched(module, touched)

    def _choose(self, launch: ir.Op, kernel: ir.Op, bounds: Bounds) -> tuple[int, int] | None:
        """The positions of an input and of the result that can take its place."""
        buffers = list(launch.operands)
        for result, new in enumerate(buffers):
            layout = host.buffer_of(new)
            size = bounds.hint(symbolic.product(layout.shape)) * ELEMENT_BYTES.get(layout.dtype, 0)
            if size < self.least_bytes or not _is_first_used(new, launch):
                continue
            for source, old in enumerate(buffers):
                fits = _can_hold(old, new) and buffers.count(old) == buffers.count(new) == 1
                if fits and old != new and _dies(old, launch) and _agree(kernel, source, result):
                    return source, result
        return None


def _users(value: ir.Value) -> list[ir.Op]:
    return [use.owner.operation for use in value.uses]


def _owner(value: ir.Value) -> ir.Value:
    view = ir.made_by(value, "host.view")
    return view.operands[0] if view else value


def _memory(value: ir.Value) -> tuple[object, ...]:
    """What two buffers have in common if each can take the other's place, whatever their shapes."""
    layout = host.buffer_of(value)
    last = sum((size - 1) * stride for size, stride in zip(layout.shape, layout.strides))
    return layout.device, layout.dtype, symbolic.product(layout.shape), last


def _can_hold(old: ir.Value, new: ir.Value) -> bool:
    """A result that is returned must not become a view, which the caller could tell."""
    owner, view = _owner(old), ir.made_by(old, "host.view")
    if view and symbolic.parse(ir.get(view, "offset")) != 0:
        return False
    if owner.type != new.type and any(user.name == "func.return" for user in _users(new)):
        return False
    return _memory(owner) == _memory(old) == _memory(new)


def _is_first_used(value: ir.Value, launch: ir.Op) -> bool:
    is_new = bool(ir.made_by(value, "host.alloc"))
    return is_new and not any(user.is_before_in_block(launch) for user in _users(value))


def _shares_nothing(call: ir.Op) -> bool:
    return call.name == "host.call" and keeps_nothing(call) and set(ir.get(call, "aliases")) <= {-1}


def _dies(value: ir.Value, launch: ir.Op) -> bool:
    """Whether `value` is this function's own memory, which nothing refers to after `launch`."""
    owner = _owner(value)
    call = ir.made_by(owner, "host.call")
    is_new_result = call and len(call.results) == 1 and _shares_nothing(call)
    if not (is_new_result or ir.made_by(owner, "host.alloc")):
        return False
    views = [user.result for user in _users(owner) if user.name == "host.view"]
    others = [
        user
        for alias in (owner, *views)
        for user in _users(alias)
        if user.name != "host.view" and (user != launch or alias != value)
    ]
    return all(
        user.is_before_in_block(launch) and (user.name == "host.launch" or _shares_nothing(user))
        for user in others
    )


def _agree(kernel: ir.Op, source: int, result: int) -> bool:
    """Whether one argument is only loaded, at the address of the other's one, plain store."""
    arguments, ranges = ir.body(kernel).arguments, Ranges(kernel)
    loads, stores = _users(arguments[source]), _users(arguments[result])
    if [(op.name, ir.get(op, "kind")) for op in stores] != [("kern.store", "unique")]:
        return False
    address = ranges[stores[0].operands[1]]
    return arguments[source].type == arguments[result].type and all(
        op.name == "kern.load" and ranges[op.operands[1]] == address for op in loads
    )


def _rewrite(launch: ir.Op, kernels: dict[str, ir.Op], source: int, result: int) -> None:
    original = kernels[ir.get(launch, "kernel")]
    name = f"{ir.get(launch, 'kernel')}_{result}_over_{source}"
    if name not in kernels:
        kernels[name] = kernel = ir.Builder(original).clone(original)
        block, facts = ir.body(kernel), kern.facts_of(kernel)
        block.arguments[result].replace_all_uses_with(block.arguments[source])
        block.erase_argument(result)
        kern.set_facts(kernel, facts[:result] + facts[result + 1 :])
        ir.put(kernel, sym_name=name)
        if fine := ir.get(kernel, "fine"):
            ir.put(kernel, fine=[at - 1 for at in fine])
    buffers = list(launch.operands)
    owner, new = _owner(buffers[source]), buffers.pop(result)
    attributes = {"kernel": name, "scalars": ir.get(launch, "scalars")}
    build = ir.Builder(launch, launch.location)
    build.op("host.launch", buffers, [], attributes)
    for user in _users(new):
        if user.name == "host.view":
            user.operands[0] = owner
    if owner.type != new.type:
        owner = build.value("host.view", [owner], str(new.type), offset="0")
    ir.erase(launch)
    ir.replace(new.owner.operation, [owner])
