"""Merges independent launches of one kernel into one, as an optimizer's step over many tensors has.

    host.launch "k"(%a, %b)
    host.launch "k"(%c, %d)     ->    host.launch "k_x2"(%a, %b, %c, %d)

The new kernel has one more axis, the outermost, along which `kern.pick` chooses its pointers.
Launches move only past other launches, and never past one that they depend on.
"""

from collections import defaultdict
from dataclasses import dataclass

from pipeline import ir
from pipeline.dialects import host, kern
from pipeline.pass_manager.base import Pass

_MAX_POINTERS = 448  # CUDA passes 4 KB of arguments
# Every program chooses among all the pointers, so large kernels get fewer.
_LARGE_BYTES, _LARGE_POINTERS = 1 << 20, 64
_COUNTER_BYTES = 64
_WORTHLESS_BYTES = 1 << 26  # beside this much traffic, a launch costs nothing


@dataclass(frozen=True)
class BatchLaunches(Pass):
    """Merges independent launches of one kernel."""

    name = "batch-launches"

    def run(self, module: ir.Module) -> None:
        kernels = _Kernels(module)
        for function in ir.top_level(module, "func.func"):
            run: list[ir.Op] = []
            for op in ir.ops(ir.body(function)):
                if op.name == "host.launch":
                    run.append(op)
                elif op.name not in host.MOVABLE:
                    _merge(run, op, kernels)
                    run = []
        kern.erase_unlaunched(module, kernels.repeated)


class _Kernels:
    def __init__(self, module: ir.Module) -> None:
        self.by_name = kern.by_name(module)
        self._stored: dict[str, set[int]] = {}
        self.repeated: set[str] = set()

    def stored(self, launch: ir.Op) -> set[int]:
        """The positions of the buffers that a launch changes."""
        name = ir.get(launch, "kernel")
        if name not in self.by_name:
            raise ir.error(launch, f"names the unknown kernel '{name}'")
        if name not in self._stored:
            self._stored[name] = set(kern.written_arguments(self.by_name[name]))
        return self._stored[name]

    def traffic(self, launch: ir.Op) -> int:
        return ir.get(self.by_name[ir.get(launch, "kernel")], "bytes_moved", 0)

    def most_instances(self, launch: ir.Op) -> int:
        kernel = self.by_name[ir.get(launch, "kernel")]
        traffic = self.traffic(launch)
        if kern.is_tiled(kernel) or traffic > _WORTHLESS_BYTES:
            return 1
        pointers = _LARGE_POINTERS if traffic > _LARGE_BYTES else _MAX_POINTERS
        return max(1, pointers // len(launch.operands))

    def batched(self, name: str, count: int) -> str:
        new = f"{name}_x{count}"
        if new not in self.by_name:
            self.by_name[new] = _repeat(self.by_name[name], new, count)
            self.repeated.add(name)
        return new


def _memory(value: ir.Value) -> ir.Value:
    """The value that stands for all that may share memory with `value`."""
    if op := ir.made_by(value, "host.view"):
        return _memory(op.operands[0])
    if op := ir.made_by(value, "host.call"):
        source = ir.get(op, "aliases")[list(op.results).index(value)]
        return value if source < 0 else _memory(op.operands[source])
    return value


def _merge(run: list[ir.Op], end: ir.Op, kernels: _Kernels) -> None:
    """Gives each launch the first level after all that it depends on, and batches within levels."""
    read_at: dict[ir.Value, int] = defaultdict(int)
    written_at: dict[ir.Value, int] = defaultdict(int)
    alike: dict[tuple[int, str, str], list[ir.Op]] = defaultdict(list)
    levels: dict[ir.Op, int] = {}
    for launch in run:
        touched = [_memory(operand) for operand in launch.operands]
        written = [memory for at, memory in enumerate(touched) if at in kernels.stored(launch)]
        level = 1 + max([written_at[m] for m in touched] + [read_at[m] for m in written])
        read_at.update({memory: max(read_at[memory], level) for memory in touched})
        written_at.update(dict.fromkeys(written, level))
        levels[launch] = level
    last = max(levels.values(), default=0)
    for launch, level in levels.items():
        touched = [_memory(operand) for operand in launch.operands]
        # A counter that nothing else waits for can wait for those of later layers.
        is_final = all(read_at[memory] == level for memory in touched)
        level = last if is_final and kernels.traffic(launch) <= _COUNTER_BYTES else level
        alike[level, ir.get(launch, "kernel"), ir.get(launch, "scalars")].append(launch)
    if all(len(same) == 1 or kernels.most_instances(same[0]) == 1 for same in alike.values()):
        return
    for (_, name, scalars), same in sorted(alike.items(), key=lambda item: item[0][0]):
        batches = -(-len(same) // kernels.most_instances(same[0]))
        for batch in (same[at::batches] for at in range(batches)):
            kernel = kernels.batched(name, len(batch)) if len(batch) > 1 else name
            buffers = [buffer for launch in batch for buffer in launch.operands]
            attributes = {"kernel": kernel, "scalars": scalars}
            ir.Builder(end, batch[0].location).op("host.launch", buffers, [], attributes)
    for launch in run:
        ir.erase(launch)


def _repeat(kernel: ir.Op, name: str, count: int) -> ir.Op:
    top, facts = ir.Builder(kernel, kernel.location), kern.facts_of(kernel)
    copy = top.clone(kernel)
    old = list(ir.body(copy).arguments)
    pointers = sum(kern.pointee(argument) is not None for argument in old)
    totals = {key: ir.get(kernel, key, 0) * count for key in ("flops", "bytes_moved")}
    new = top.op("kern.func", attributes={"sym_name": name, **totals}, regions=1)
    kern.set_facts(new, facts[:pointers] * count + facts[pointers:])
    if fine := ir.get(kernel, "fine"):
        ir.put(new, fine=[at + pointers * (count - 1) for at in fine])
    if apart := ir.get(kernel, "apart"):
        ir.put(new, apart=apart)
    types = [argument.type for argument in old]
    block = top.block(new, types[:pointers] * count + types[pointers:])
    build, arguments = ir.Builder(block, kernel.location), list(block.arguments)
    instance = build.value("kern.axis", [build.constant(count, "index")], "index", number=0)
    for at, argument in enumerate(old):
        if at < pointers:
            options = arguments[at : pointers * count : pointers]
            value = build.value("kern.pick", [instance, *options], types[at])
        else:
            value = arguments[at + pointers * (count - 1)]
        argument.replace_all_uses_with(value)
    for op in ir.ops(ir.body(copy)):
        if op.name == "kern.axis":
            ir.put(op, number=ir.get(op, "number") + 1)
        elif (axes := ir.get(op, "axes")) is not None:
            ir.put(op, axes=[0] * (op.name == "kern.store") + [axis + 1 for axis in axes])
        block.append(op)
    ir.erase(copy)
    return new
