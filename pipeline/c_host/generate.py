"""Turns a plan into a C function, in which the variable `v3` is the address of value number 3.

A buffer lives in an input, an output, the weights or the workspace. A result is computed in its
output where it fills that exactly; any other is copied there at the end.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from pipeline import symbolic
from pipeline.c_host.binaries import Binaries, copy_kernel, seed_kernel
from pipeline.c_host.expressions import literal, string
from pipeline.c_host.sizes import Sizes
from pipeline.c_host.support import ACTIVATED, is_contiguous, is_seed, is_size_check
from pipeline.c_host.weights import Weights
from pipeline.c_host.workspace import Block, pack
from pipeline.dialects.host import Buffer, declared_bounds
from pipeline.dialects.kern import Facts
from pipeline.dialects.symbols import ARGUMENT
from pipeline.errors import UnsupportedError
from pipeline.runtime.covering import cover
from pipeline.runtime.exported import Exported
from pipeline.runtime.kernel import Variant
from pipeline.runtime.plan import Step
from pipeline.runtime.tensors import DTYPES
from pipeline.symbolic import Expr

_ZERO, _ONE = symbolic.expr(0), symbolic.expr(1)
_SLOT_FIELDS = {"f32": "f", "f64": "d", **{f"i{bits}": "i" for bits in (1, 8, 16, 32, 64)}}


def dtype_of(buffer: Buffer) -> str:
    return "PIPELINE_" + str(DTYPES[buffer.dtype]).removeprefix("torch.").upper()


def _itemsize(buffer: Buffer) -> int:
    return DTYPES[buffer.dtype].itemsize


def _bytes(buffer: Buffer) -> Expr:
    last = symbolic.dot((size - 1 for size in buffer.shape), buffer.strides)
    return (last + 1) * _itemsize(buffer)


def _tests(facts: Facts, code: str) -> Iterator[str]:
    if facts.multiple > 1:
        yield f"{code} % {facts.multiple} == 0"
    for op, end in ((">=", facts.min), ("<=", facts.max)):
        if end is not None and abs(end) < 2**62:  # no size is that large
            yield f"{code} {op} {end}"


class Generator:
    def __init__(self, program: Exported, weights: Weights, binaries: Binaries) -> None:
        graph, state = program.graph, program.state
        self.plan, self.binaries, self.weights = graph.plan, binaries, weights.add(graph, state)
        self.inputs = range(len(state), self.plan.argument_count)
        self.bounds, self.sizes = declared_bounds(self.plan.symbols), Sizes(graph, self.inputs)
        self.cases = cover(self.plan, graph.kernels.values(), binaries.target)
        self.views = {step.results[0]: step for step in self.plan.named("host.view")}
        self.blocks: dict[str, Block] = {}
        self.body: list[str] = []
        self.position = 0
        self.homes: dict[int, int] = {}  # the output in which a value is computed

    def lines(self) -> list[str]:
        """The lines that check the sizes of the call `c`, and queue its steps."""
        plan = self.plan
        for index, value in enumerate(self.inputs):
            self._define(f"v{value}", f"(Address)c->inputs[{index}].data")
        for value, offset in self.weights.items():
            self._define(f"v{value}", f"c->program->weights + {offset}")
        copied = [pair for pair in enumerate(plan.outputs) if not self._find_home(*pair)]
        for self.position, step in enumerate(plan.steps):
            if step.name not in ("host.eval", "host.constant", "host.free"):
                getattr(self, "_" + step.name.removeprefix("host."))(step)
        self.position = len(plan.steps)
        for index, value in copied:
            self._copy(f"(Address)c->outputs[{index}].data", self._use(value), plan.buffer(value))
        shapes = [plan.buffer(value).shape for value in plan.outputs]
        outputs = [
            f"declare_output(c, {index}, {len(shape)}, {self.sizes.list(shape)});"
            for index, shape in enumerate(shapes)
        ]
        preparation = [*self.sizes.lines, *outputs, *self._workspace()]
        return [*preparation, "if (!start(c)) return;", *self.body]

    # Where buffers live.

    def _root(self, value: int) -> int:
        return self.views[value].operands[0] if value in self.views else value

    def _find_home(self, index: int, value: int) -> bool:
        root, buffer = self._root(value), self.plan.buffer(value)
        if root in self.homes or root in self.inputs or root in self.weights:
            return False
        starts = value == root or self.plan.byte_offset(self.views[value]) == 0
        spare = self.bounds.simplify(_bytes(self.plan.buffer(root)) - _bytes(buffer))
        if starts and spare == 0 and is_contiguous(buffer, self.bounds):
            self.homes[root] = index
        return root in self.homes

    def _define(self, name: str, code: str) -> None:
        self.body.append(f"MAYBE_UNUSED const Address {name} = {code};")

    def _temporary(self, name: str, buffer: Buffer) -> str:
        self.blocks[name] = Block(name, _bytes(buffer), self.position, self.position)
        self._define(name, f"c->workspace + {name}_at")
        return name

    def _use(self, value: int) -> str:
        if block := self.blocks.get(f"v{self._root(value)}"):
            block.last = self.position
        return f"v{value}"

    def _workspace(self) -> Iterator[str]:
        for block, below in pack(self.blocks.values(), self.bounds):
            name, size = block.name, self.sizes.code(block.size)
            yield f"int64_t {name}_at = description.blas_bytes;"
            yield from (f"{name}_at = max({name}_at, {other.name}_end);" for other in below)
            yield f"MAYBE_UNUSED const int64_t {name}_end = reserve(c, {name}_at, {size});"

    def _copy(self, to: str, source: str, layout: Buffer) -> None:
        itemsize, listed = _itemsize(layout), self.sizes.list
        binary = self.binaries.number(copy_kernel(itemsize))
        shape, strides = f"{len(layout.shape)}, {listed(layout.shape)}", listed(layout.strides)
        self.body.append(f"copy(c, {binary}, {itemsize}, {shape}, {to}, {source}, {strides});")

    # One method for each op of the `host` dialect that does something at run time.

    def _alloc(self, step: Step) -> None:
        (value,) = step.results
        if value in self.homes:
            self._define(f"v{value}", f"(Address)c->outputs[{self.homes[value]}].data")
        else:
            self._temporary(f"v{value}", self.plan.buffer(value))

    def _view(self, step: Step) -> None:
        (base,), (value,) = step.operands, step.results
        self._define(f"v{value}", f"v{base} + {self.sizes.code(self.plan.byte_offset(step))}")

    def _launch(self, step: Step) -> None:
        """A chain of `if`s takes the first variant whose facts hold."""
        name, scalars = step.attributes["kernel"], symbolic.parse_list(step.attributes["scalars"])
        arguments = [*map(self._use, step.operands), *map(self.sizes.code, scalars)]
        values = {ARGUMENT(at): scalar for at, scalar in enumerate(scalars, len(step.operands))}
        self.body.append(f"/* {name} */")
        for number, (facts, variant) in enumerate(self.cases[name].items()):
            tests = " && ".join(t for pair in zip(facts, arguments) for t in _tests(*pair))
            grid = [*(size.substitute(values) for size in variant.grid), _ONE, _ONE][:3]
            slots = ", ".join(self._slots(step, variant, arguments))
            binary = self.binaries.number(variant)
            self.body.append(f"{'else ' if number else ''}if ({tests or 'true'})")
            self.body.append(f"  launch(c, {binary}, {self.sizes.list(grid)}, SLOTS({slots}));")
        refusal = f'fail(c, "no variant of %s takes these sizes", {string(name)});'
        self.body.append(f"else\n    {refusal}")

    def _slots(self, step: Step, variant: Variant, arguments: Sequence[str]) -> Iterator[str]:
        for type, given in zip(variant.signature, variant.parameters_for(arguments), strict=True):
            if not (field := "p" if type[0] == "!" else _SLOT_FIELDS.get(type)):
                kernel = f"{step.attributes['kernel']} at {step.place or 'an unknown line'}"
                raise UnsupportedError(f"C cannot pass the {type} argument of {kernel}")
            code = given if isinstance(given, str) else literal(given).code
            yield f"{{.{field} = {code}}}"

    def _call(self, step: Step) -> None:
        args, kwargs = json.loads(step.attributes["arguments"])
        if is_size_check(step):
            holds = self.sizes.number(args[0]["expr"], step.place).code
            self.body.append(f'if (!({holds}))\n    fail(c, "%s", {string(args[1])});')
        elif is_seed(step):
            self._alloc(step)
            binary = self.binaries.number(seed_kernel())
            self.body.append(f"next_seed(c, {binary}, v{step.results[0]});")
        else:
            self._product(step, [step.operands[item["operand"]] for item in args], kwargs)

    def _product(self, step: Step, operands: list[int], kwargs: dict[str, Any]) -> None:
        """cuBLAS adds a row as it stores the result. Any other term is first copied there."""
        *added, a, b = operands
        (value,), beta = step.results, kwargs.get("beta", 1) if added else 0
        result = self.plan.buffer(value)
        call = f"{step.attributes['target']} at {step.place or 'an unknown line'}"
        if not is_contiguous(result, self.bounds):
            raise UnsupportedError(f"C cannot run {call}, whose result is not contiguous")
        self._alloc(step)
        sizes = self.sizes.list([_ONE, *result.shape, self.plan.buffer(a).shape[-1]][-4:])
        left, right = self._matrix(a, f"left{value}"), self._matrix(b, f"right{value}")
        alpha = self._factor(step, kwargs.get("alpha", 1))
        shared = f"c, {dtype_of(result)}, {sizes}, {alpha},\n      {left}, {right}"
        is_biased = beta == 1 and len(self.plan.buffer(added[0]).shape) == 1
        is_biased = is_biased and len(result.shape) == 2 and result.dtype != "f64"
        if step.attributes["target"] == ACTIVATED:
            if not is_biased:
                raise UnsupportedError(f"C cannot run {call} with these operands")
            epilogue = "EPILOGUE_GELU" if kwargs.get("use_gelu") else "EPILOGUE_RELU"
            bias = self._row(added[0], result, f"bias{value}")
            self.body.append(f"if (!biased_product({shared}, {bias}, {epilogue}, v{value}))")
            self.body.append('  fail(c, "cuBLAS has no kernel for a product with an activation");')
            return
        if is_biased:
            bias = self._row(added[0], result, f"bias{value}")
            self.body.append(f"if (!biased_product({shared}, {bias}, EPILOGUE_BIAS, v{value})) {{")
        if beta != 0:
            self._copy(f"v{value}", self._use(added[0]), self._spread(added[0], result.shape))
        self.body.append(f"product({shared}, {self._factor(step, beta)}, v{value});")
        self.body += ["}"] * is_biased

    def _spread(self, value: int, shape: tuple[Expr, ...]) -> Buffer:
        term = self.plan.buffer(value)
        strides = [_ZERO if n == 1 else stride for n, stride in zip(term.shape, term.strides)]
        return replace(
            term, shape=shape, strides=(*[_ZERO] * (len(shape) - len(strides)), *strides)
        )

    def _row(self, value: int, result: Buffer, spare: str) -> str:
        """A bias for cuBLAS, copied first unless it is contiguous and has every column."""
        row = self._spread(value, result.shape[-1:])
        if is_contiguous(row, self.bounds):
            return self._use(value)
        self._copy(self._temporary(spare, replace(row, strides=(_ONE,))), self._use(value), row)
        return spare

    def _factor(self, step: Step, item: Any) -> str:
        match item:
            case {"expr": text}:
                return self.sizes.number(text, step.place).code
            case {"float": text}:
                return literal(float(text)).code
            case {"operand": number}:
                return self.sizes.number(self.plan.values[step.operands[number]], step.place).code
        return literal(item).code

    def _matrix(self, value: int, spare: str) -> str:
        """An operand for cuBLAS, copied first unless its rows or columns are proved contiguous."""
        buffer, address = self.plan.buffer(value), self._use(value)
        down, across = list(zip(buffer.shape, buffer.strides))[-2:]
        if not (self._are_lines(down, across) or self._are_lines(across, down)):
            dense = replace(buffer, strides=symbolic.dense_strides(buffer.shape))
            self._copy(self._temporary(spare, dense), address, buffer)
            buffer, address = dense, spare
        strides = ", ".join(map(self.sizes.code, [_ZERO, *buffer.strides][-3:]))
        return f"(Matrix){{{address}, {strides}}}"

    def _are_lines(self, outer: tuple[Expr, Expr], inner: tuple[Expr, Expr]) -> bool:
        """Whether two (size, stride) pairs make contiguous lines that do not overlap."""
        (count, pitch), (length, step) = outer, inner
        apart = count == 1 or self.bounds.nonnegative(pitch - length)
        return apart and (length == 1 or step == 1)
