"""Turns a plan into straight-line Python, in which the variable `_v3` holds value number 3.

The function takes its arguments as a list and empties it, so that each can be freed early. On a
GPU, a view that only kernels use is just an address, `_p3`, and never becomes a tensor.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, TypeAlias

import torch

from pipeline import symbolic, torch_private
from pipeline.dialects.host import Buffer
from pipeline.dialects.kern import ALIGNMENT
from pipeline.runtime import autotune, calls, cuda, profiling, tensors
from pipeline.runtime.kernel import Kernel
from pipeline.runtime.plan import Plan, Step
from pipeline.runtime.source import Source, tuple_of
from pipeline.symbolic import Expr

_device = cache(torch.device)

# Called before each launch, with a tensor on the storage of each pointer. On a GPU it also gets
# the means to launch the kernel, and the arguments.
Probe: TypeAlias = Callable[
    [Kernel, Sequence[torch.Tensor], cuda.Launches | None, Sequence[Any]], None
]


@dataclass(frozen=True)
class Contract:
    """What a host function must check for itself, because no guard of Dynamo's does."""

    names: Mapping[int, str] = field(default_factory=dict)  # of the arguments to check
    mutated: frozenset[int] = frozenset()
    from_user: bool = False  # those may be anything, not only differ in their strides
    conditions: tuple[Any, ...] = ()  # on symbols: the names of some, and Python over them
    reads_storage: bool = False  # as `as_strided` may, beyond the elements of an argument
    pinned: Mapping[int, str] = field(default_factory=dict)  # why these take no other strides
    offsets: Mapping[int, int] = field(default_factory=dict)  # in their storage, where it matters
    returned: frozenset[int] = frozenset()  # the arguments that an output is a view of
    shown: int | None = None  # how many outputs the caller gets; the rest are for autograd


@dataclass
class Generator:
    """Writes the host function that runs on `device` what was traced for the device `traced`."""

    plan: Plan
    kernels: Mapping[str, Kernel]
    constants: Mapping[str, Any]
    contract: Contract
    traced: torch.device | None
    device: torch.device | None
    probe: Probe | None

    def __post_init__(self) -> None:
        plan, device = self.plan, self.device
        self.gpu = device.index if device is not None and device.type == "cuda" else None
        self.interpreted = self.gpu is None and bool(self.kernels)
        self.source = Source()
        self.line, self.refer = self.source.line, self.source.refer
        self.launches: dict[str, cuda.Launches] = {}
        self.tuners: dict[str, autotune.Tuner] = {}
        self.aligned: set[int] = set()
        self.addressed: set[int] = set()  # the values whose `_p` variable is set
        self.live = set(range(plan.argument_count))  # the values whose `_v` variable is set
        self.freed: set[int] = set()

        def operands(*names: str) -> set[int]:
            return {value for step in plan.steps if step.name in names for value in step.operands}

        self.read_raw = operands("host.launch", "host.view")
        passed_on = operands("host.call") | set(plan.outputs)
        self.used = self.read_raw | passed_on
        self.virtual = {
            step.results[0]: step
            for step in plan.named("host.view")
            if self.gpu is not None and step.results[0] not in passed_on
        }
        # The outputs that share their memory with another tensor, where the caller can write to it.
        owners = plan.owners()
        held = Counter(owners[value] for value in {*plan.outputs, *self.live})
        writable = {owners[value] for value in (*plan.outputs[: self.contract.shown], *self.live)}
        self.tracked = {v for v in plan.outputs if owners[v] in writable and held[owners[v]] > 1}
        # A virtual view holds no reference, so its source must outlive its uses.
        self.last_use = {
            self.virtual[value].operands[0] if value in self.virtual else value: position
            for position, step in enumerate(plan.steps)
            if step.name != "host.free"
            for value in step.operands
        }

    def run(self) -> Source:
        profiled = profiling.Profiled(self.source)
        self._enter()
        self._take_arguments()
        written_back = sorted(self.contract.mutated & self.contract.names.keys() & self.used)
        kept = {*self.plan.outputs, *written_back, *self.contract.returned}
        for position, step in enumerate(self.plan.steps):
            with profiled.labelling(step):
                getattr(self, "_" + step.name.removeprefix("host."))(step)
            dead = {v for v in self.freed if self.last_use.get(v, -1) <= position}
            self.freed -= dead
            if dead := (dead & self.live) - kept:
                self.live -= dead
                self.line("del " + ", ".join(f"_v{value}" for value in sorted(dead)))
        for value in written_back:
            if isinstance(self.plan.values[value], Buffer):
                write_back = f"{self.refer(tensors.write_back)}(_given{value}, _v{value})"
                self.line(f"if _v{value} is not _given{value}: {write_back}")
        outputs = f"[{', '.join(f'_v{value}' for value in self.plan.outputs)}]"
        if self.contract.returned:
            self.line(f"_outputs = {outputs}")
            outputs, redirect = "_outputs", self.refer(tensors.redirect_views)
            for value in sorted(self.contract.returned):
                pair = f"_given{value}, _v{value}"
                self.line(f"if _v{value} is not _given{value}: {redirect}({pair}, _outputs)")
        self.line(f"return {outputs}")
        return self.source

    def _place(self, name: str) -> torch.device:
        device = _device(name)
        if device.type == "cpu":
            device = _device("cpu")
        return self.device if self.device is not None and device == self.traced else device

    def _layout(self, buffer: Buffer) -> str:
        return f"{self.source.exprs(buffer.shape)}, {self.source.exprs(buffer.strides)}"

    def _dtype(self, buffer: Buffer) -> str:
        return self.refer(tensors.DTYPES[buffer.dtype], buffer.dtype)

    def _enter(self) -> None:
        if self.gpu is None:
            return
        current, local = self.refer(torch_private.current_cuda_device), self.refer(cuda.per_thread)
        self.line(f"_local = {local}.__dict__")  # each look-up in a thread's storage is slow
        self.line(f"if {current}() != {self.gpu} or {self.gpu} not in _local['devices']:")
        self.line(f"    return {self.refer(cuda.enter)}({self.gpu}, main, _arguments)")
        if self.kernels:
            self.line(f"_stream = {self.refer(torch_private.current_raw_stream)}({self.gpu})")
            self.line("_scratch, _config, _slots = _local['state']")

    def _take_arguments(self) -> None:
        arguments = list(enumerate(self.plan.values[: self.plan.argument_count]))
        names, from_user = self.contract.names, self.contract.from_user
        self.line(f"{tuple_of(f'_v{value}' for value, _ in arguments)} = _arguments")
        self.line("_arguments.clear()")
        for value, contents in arguments:
            if from_user and value in names:
                self._check_kind(value, contents, names[value])
        self.source.bind((f"_v{value}", contents) for value, contents in arguments)
        if from_user:
            self._check_symbols()
        alike = []
        for value, contents in arguments:
            if value not in names or not (from_user or value in self.used):
                continue
            if isinstance(contents, Buffer):
                if value in self.contract.mutated | self.contract.returned:
                    self.line(f"_given{value} = _v{value}")
                if value in self.read_raw and not from_user and not contents.symbols:
                    alike.append(value)
                else:
                    self._conform_argument(value)
            elif from_user and isinstance(contents, Expr):
                wanted = self.source.expr(contents)
                message = f"{names[value]!r} + f' must be {{{wanted}}}, not {{_v{value}}}'"
                self.line(f"if _v{value} != {wanted}: raise ValueError({message})")
        if alike:
            first, given = self.refer(tensors.FirstSeen()), ", ".join(f"_v{v}" for v in alike)
            with self.source.block(f"if not {first}.is_like({given}):"):
                for value in alike:
                    self._conform_argument(value)
                self.line(f"{first}.note({given})")

    def _conform_argument(self, value: int) -> None:
        conform = partial(tensors.conform_input, pinned=self.contract.pinned.get(value))
        strict = self.contract.from_user or value in self.read_raw
        self._conform(value, conform if strict else None, self.contract.names[value])

    def _check_kind(self, value: int, contents: Buffer | Expr | None, name: str) -> None:
        if isinstance(contents, Buffer):
            rank, plain = len(contents.shape), self.refer(torch_private.PLAIN_TYPES, "plain")
            self.line(f"if type(_v{value}) not in {plain} or _v{value}.ndim != {rank}:")
            self.line(f"    {self.refer(tensors.require_tensor)}(_v{value}, {rank}, {name!r})")
        elif isinstance(contents, Expr):
            message = f"{name} must be an integer"
            self.line(f"if type(_v{value}) is not int: raise TypeError({message!r})")

    def _check_symbols(self) -> None:
        for symbols, code in (*self.contract.conditions, *self.plan.range_conditions()):
            if symbols <= self.source.bound:
                found = ", ".join(f"{s} ({self._origin(s)}) is {{{s}}}" for s in symbols)
                start = f"the program requires {code}, but "
                self.line(f"if not ({code}): raise ValueError({start!r} + f{found!r})")

    def _origin(self, symbol: str) -> str:
        """Where the user finds a symbol's value."""
        for value, name in self.contract.names.items():
            name = name.replace("{", "{{").replace("}", "}}")
            contents = self.plan.values[value]
            if isinstance(contents, Expr) and symbol in contents.symbols:
                return name
            for dim, size in enumerate(contents.shape if isinstance(contents, Buffer) else ()):
                if symbol in size.symbols:
                    return f"from dimension {dim} of {name}"
        return "a stride"

    def _conform(self, value: int, strictly: Any, name: str) -> None:
        """Enforces a buffer's strides and, given a function to do it `strictly`, its whole type."""
        buffer, tensor = self.plan.buffer(value), f"_v{value}"
        shape, strides = self.source.exprs(buffer.shape), self.source.exprs(buffer.strides)
        if strictly is None:
            self.line(f"if {tensor} is not None and {tensor}.stride() != {strides}:")
            with_strides = self.refer(tensors.with_strides)
            self.line(f"    {tensor} = {with_strides}({tensor}, {shape}, {strides})")
            return
        dtype, device = self._dtype(buffer), self.refer(self._place(buffer.device))
        faults = [" is None", f".stride() != {strides}", f".shape != {shape}", ".is_neg()"]
        faults += [f".dtype is not {dtype}", f".device != {device}"]
        faults += [".is_conj()"] if tensors.DTYPES[buffer.dtype].is_complex else []
        self.line(f"if {' or '.join(tensor + fault for fault in faults)}:")
        expected = f"{shape}, {strides}, {dtype}, {device}"
        self.line(f"    {tensor} = {self.refer(strictly)}({tensor}, {expected}, {name!r})")

    def _assign(self, value: int, code: str) -> None:
        self.live.add(value)
        self.line(f"_v{value} = {code}")

    def _mark(self, function: str, value: int) -> None:
        """Tells the interpreter's checks what has become of a buffer's memory."""
        contents = self.plan.values[value]
        if self.interpreted and isinstance(contents, Buffer) and contents.device == "cpu":
            from pipeline.runtime import interpreter

            self.line(f"{self.refer(getattr(interpreter, function))}(_v{value})")

    # One method for each op of the `host` dialect.

    def _alloc(self, step: Step) -> None:
        (value,) = step.results
        buffer = self.plan.buffer(value)
        device = self._place(buffer.device)
        layout, dtype = self._layout(buffer), self._dtype(buffer)
        if device.type == "cpu":
            code = f"{self.refer(torch_private.empty_strided_cpu)}({layout}, {dtype})"
        elif device == self.device:
            code = f"{self.refer(torch_private.empty_strided_cuda)}({layout}, {dtype})"
        else:
            code = f"torch.empty_strided({layout}, dtype={dtype}, device={self.refer(device)})"
        self._assign(value, code)
        self.aligned.add(value)
        self._mark("mark_unwritten", value)

    def _view(self, step: Step) -> None:
        (base,), (value,) = step.operands, step.results
        view, offset = self.plan.buffer(value), symbolic.parse(step.attributes["offset"])
        if base in self.aligned and self.plan.byte_offset(step) % ALIGNMENT == 0:
            self.aligned.add(value)
        if value in self.virtual:
            return
        arguments = f"_v{base}, {self._layout(view)}, {self.source.expr(offset)}"
        if view.dtype == self.plan.buffer(base).dtype:
            is_tracked = value in self.tracked
            make = tensors.tracked_view if is_tracked else torch_private.reinterpret_tensor
            code = f"{self.refer(make)}({arguments})"
        else:
            code = f"{self.refer(tensors.view_as_dtype)}({arguments}, {self._dtype(view)})"
        self._assign(value, code)

    def _call(self, step: Step) -> None:
        target, operands = step.attributes["target"], [f"_v{value}" for value in step.operands]
        encoded = step.attributes["arguments"]
        arguments = calls.arguments(self.source, encoded, operands, self.constants, self._place)
        results = [f"_v{value}" for value in step.results]
        self.line(calls.statement(self.source, target, arguments, results, self.constants))
        self.live.update(step.results)
        self.source.bind((f"_v{value}", self.plan.values[value]) for value in step.results)
        # A library's sizes and types are as traced; only its choice of strides may not be.
        trusted = step.attributes["kind"] == "library" and target.startswith("aten.")
        for value in step.results:
            if value in self.used and isinstance(self.plan.values[value], Buffer):
                strict = value in self.read_raw and not trusted
                self._conform(value, tensors.conform_result if strict else None, target)
        if step.attributes["writes"]:
            self.addressed.clear()  # a call that resizes a tensor moves its memory
        for written in step.attributes["writes"]:
            self._mark("mark_written", step.operands[written])

    def _eval(self, step: Step) -> None:
        (value,) = step.results
        self._assign(value, step.attributes["code"])
        self.source.bind([(f"_v{value}", self.plan.values[value])])

    def _constant(self, step: Step) -> None:
        (value,), key = step.results, step.attributes["key"]
        constant: Any = self.constants[key] if key else None
        contents = self.plan.values[value]
        if isinstance(contents, Buffer):
            with torch_private.unset_fake_temporarily():
                constant = constant.detach().to(self._place(contents.device))
                if not contents.symbols:
                    strides = tuple(map(int, contents.strides))
                    constant = tensors.with_strides(constant, tuple(constant.shape), strides)
        self._assign(value, self.refer(constant))

    def _free(self, step: Step) -> None:
        self.freed.update(step.operands)

    def _launch(self, step: Step) -> None:
        kernel = self.kernels[step.attributes["kernel"]]
        scalars = [self.source.expr(e) for e in symbolic.parse_list(step.attributes["scalars"])]
        if self.gpu is None:
            buffers = self._owners(step)
            if self.probe:
                self.line(f"{self.refer(self.probe)}({self.refer(kernel)}, {buffers}, None, ())")
            interpret = f"{self.refer(kernel, kernel.name)}.interpret"
            self.line(f"{interpret}({buffers}, {tuple_of(scalars)})")
            return
        if kernel.name not in self.launches:
            self.launches[kernel.name] = cuda.Launches(kernel, self.gpu)
        launches = self.refer(self.launches[kernel.name], kernel.name)
        addresses = [self._address(value) for value in step.operands]
        key = "0"
        if unsure := [f"_p{value}" for value in step.operands if value not in self.aligned]:
            each = f"{self.refer(cuda.misalignments)}({', '.join(addresses)})"
            key = f"({' | '.join(unsure)}) & {ALIGNMENT - 1} and {each}"
        types = kernel.types[len(addresses) :]
        if sizes := [code for code, type in zip(scalars, types, strict=True) if type == "index"]:
            key = ", ".join([key, *sizes])
        if kernel.alternatives:
            self._tune(step, key, addresses + scalars)
        if self.probe:
            given = f"{self._owners(step)}, {launches}, {tuple_of(addresses + scalars)}"
            self.line(f"{self.refer(self.probe)}({self.refer(kernel)}, {given})")
        self.line(f"_pack, _geometry, _extra, _function, _start = {launches}[{key}]")
        arguments = ", ".join(addresses + scalars)
        self.line(f"_pack(_scratch, 0, _geometry, _stream, _extra, {arguments})")
        start = "_start(_config, _function, _slots, None)"
        self.line(f"if _status := {start}: {launches}.failed(_status, _function)")

    def _tune(self, launch: Step, key: str, arguments: list[str]) -> None:
        name = launch.attributes["kernel"]
        tuner = self.refer(self.tuners.setdefault(name, autotune.Tuner(self.launches[name])))
        self.line(f"if ({key}) not in {tuner}:")
        self.line(f"    {tuner}.tune(({key}), {self._owners(launch)}, {tuple_of(arguments)})")

    def _owners(self, launch: Step) -> str:
        owners = [self.virtual[v].operands[0] if v in self.virtual else v for v in launch.operands]
        return tuple_of(f"_v{value}" for value in owners)

    def _address(self, value: int) -> str:
        if value not in self.addressed:
            code = f"_v{value}.data_ptr()"
            if view := self.virtual.get(value):
                code = self._address(view.operands[0])
                if (offset := self.plan.byte_offset(view)) != 0:
                    code += f" + {self.source.expr(offset)}"
            self.line(f"_p{value} = {code}")
            self.addressed.add(value)
        return f"_p{value}"
