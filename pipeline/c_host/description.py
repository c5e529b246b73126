"""Writes program.c: what the library knows of a program, and the choice of a plan by the sizes."""

from collections.abc import Iterable, Iterator

from pipeline.c_host.binaries import Binaries
from pipeline.c_host.expressions import string
from pipeline.c_host.generate import Generator, dtype_of
from pipeline.c_host.support import PRODUCTS, is_seed, refuse_unsupported
from pipeline.c_host.weights import Weights
from pipeline.errors import UnsupportedError
from pipeline.runtime import cuda
from pipeline.runtime.exported import UNTRACED, Exported, Key
from pipeline.targets.target import describe


def program_text(program: Exported, weights: Weights, binaries: Binaries) -> str:
    programs: list[Exported] = []
    functions: list[str] = []

    def walk(each: Exported) -> str:
        refuse_unsupported(each.graph, len(each.state))
        if _output_types(each) != _output_types(program):
            raise UnsupportedError("the number or the dtypes of its outputs differ there")
        name = f"walk{len(programs)}"
        lines = Generator(each, weights, binaries).lines()
        functions.append(_function(f"static void {name}", lines))
        programs.append(each)
        return f"{name}(c);"

    small = program.small
    actions = {tuple(dimension.usual for dimension in small.dimensions): walk(program)}
    for key, case in small.compile_all():
        try:
            if not isinstance(case, str):
                actions[key] = walk(case)
        except UnsupportedError as failure:
            case = str(failure)
        if isinstance(case, str):
            refusal = small.refusal(key, program.input_names, case)
            actions[key] = f'fail(c, "%s", {string(refusal)});'
    choice = _function("void walk", _choice(program, actions))
    return "\n".join([*_description(programs, weights, binaries), *functions, choice])


def _output_types(program: Exported) -> list[str]:
    plan = program.graph.plan
    return [plan.buffer(value).dtype for value in plan.outputs]


def _function(head: str, lines: Iterable[str]) -> str:
    return f"{head}(Call *c) {{\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def _choice(program: Exported, actions: dict[Key, str]) -> Iterator[str]:
    for number, (at, dim, least, usual) in enumerate(program.small.dimensions):
        place = string(f"dimension {dim} of {program.input_names[at]}")
        message = f'"the program requires a size >= {least}, but %s is %d"'
        yield f"const int size{number} = (int)min(c->inputs[{at}].sizes[{dim}], {usual});"
        yield f"if (size{number} < {least}) fail(c, {message}, {place}, size{number});"
    for number, (key, action) in enumerate(actions.items()):
        tests = " && ".join(f"size{at} == {size}" for at, size in enumerate(key))
        yield f"{'else ' if number else ''}if ({tests or 'true'}) {action}"
    yield f'else fail(c, "the program refuses these sizes: %s", {string(UNTRACED)});'


def _description(programs: list[Exported], weights: Weights, binaries: Binaries) -> list[str]:
    """The first of `programs` is the main one."""

    def port(name: str, value: int, written: bool) -> str:
        buffer = plan.buffer(value)
        return f"  {{{string(name)}, {dtype_of(buffer)}, {len(buffer.shape)}, {int(written)}}},"

    main, capability = programs[0], describe(binaries.target).capability
    plan, first = main.graph.plan, len(main.state)
    written = {value - len(p.state) for p in programs for value in p.graph.contract.mutated}
    calls = [step for program in programs for step in program.graph.plan.named("host.call")]
    has_products = any(step.attributes["target"] in PRODUCTS for step in calls)
    least_cuda = max(map(cuda.least_cuda, binaries.numbers), default=cuda.OLDEST_CUDA)
    blas_bytes = (32 if capability >= 90 else 4) << 20  # as cuBLAS recommends
    fields = {
        "capability": capability,
        "input_count": len(main.input_names),
        "output_count": len(plan.outputs),
        "binary_count": len(binaries.numbers),
        "inputs": "inputs",
        "outputs": "outputs",
        "weight_bytes": weights.size,
        "weight_crc": hex(weights.checksum()),
        "blas_bytes": blas_bytes if has_products else 0,
        "least_cuda": least_cuda,
        "least_driver": string(cuda.driver_for(least_cuda)),
        "draws": int(any(map(is_seed, calls))),
        "replays": int(main.replays),
    }
    return [
        '/* Generated: the sizes and steps of one program. */\n#include "host.h"\n',
        "static const Port inputs[] = {",
        *(port(name, first + n, n in written) for n, name in enumerate(main.input_names)),
        "  {0}};\nstatic const Port outputs[] = {",
        *(port(f"output {n}", value, True) for n, value in enumerate(plan.outputs)),
        "  {0}};\nconst Description description = {",
        *(f"  .{name} = {value}," for name, value in fields.items()),
        "};\n",
    ]
