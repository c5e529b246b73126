"""Reads a program file, with no tracing and no compile."""

import math
import re
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch

from pipeline import symbolic
from pipeline.dialects.host import Buffer
from pipeline.dialects.kern import Facts
from pipeline.errors import PipelineError
from pipeline.runtime import calls, cuda
from pipeline.runtime.codegen import Contract
from pipeline.runtime.covering import Covered
from pipeline.runtime.exported import Dimension, Exported, Interface, SmallSizes
from pipeline.runtime.folding import Call, Folding, Recipe
from pipeline.runtime.graph import CompiledGraph, Entry, Subgraph
from pipeline.runtime.kernel import Variant
from pipeline.runtime.plan import Contents, Plan, Step
from pipeline.runtime.weights import Weights, reserved
from pipeline.saving import archive, structures
from pipeline.saving.writer import MODULES
from pipeline.targets.binary import Binary
from pipeline.targets.target import DEFAULT

_DEVICE = re.compile(r'(?<=\{"device": ")[^"]+')  # its name, among the arguments of a call


def read(path: Path) -> tuple[list[Exported], Weights]:
    """The program for each target, and the weights that they share."""
    manifest, members = archive.read(path, _place)
    reader = _Reader(path, manifest, members)
    programs = [reader.program(item, item["target"]) for item in reader.items]
    if (device := programs[0].graph.device) and device.type == "cuda":
        found = [each for each in programs if each.target == cuda.target_of(device.index)]
        (found or programs)[0].entry_on(device)  # a refusal should come now
    return programs, reader.named(manifest.get("weights"))


def _place(name: str) -> str:
    device, gpus = torch.device(name), torch.cuda.device_count() if torch.cuda.is_available() else 0
    if device.type == "cuda" and 0 < gpus <= (device.index or 0):
        raise PipelineError(f"the program was traced on {name}, which this machine lacks")
    return "cpu" if device.type == "cuda" and not gpus else name


def _entry_on(
    path: Path, graph: CompiledGraph, targets: list[str], replays: bool, device: Any
) -> Entry:
    if device.type == "cuda" and (found := cuda.target_of(device.index)) not in targets:
        raise PipelineError(
            f"{path} holds binaries for the architecture {' and '.join(targets)}, but {device} is "
            f'{found}: export it again with target="{found}"'
        )
    return graph.replaying_entry(device) if replays else graph.entry(device)


def _placed(arguments: str) -> str:
    return _DEVICE.sub(lambda name: _place(name[0]), arguments)


def _folding(item: Any) -> Folding:
    def call(target: str, arguments: str, operands: Any, results: Any) -> Call:
        layouts = ((tuple(shape), tuple(strides), dtype) for shape, strides, dtype in results)
        return Call(target, _placed(arguments), tuple(operands), tuple(layouts))

    listed, shared, passed = item
    recipes = (
        (Recipe(count, tuple(call(*each) for each in steps), tuple(outputs)), tuple(sources))
        for (count, steps, outputs), sources in listed
    )
    return Folding(tuple(recipes), tuple(shared), tuple(passed))


def _refuse(kernel: str, facts: tuple[Facts, ...]) -> NoReturn:
    raise ValueError(f"a size is outside the range that {kernel} was saved for: {facts}")


class _Reader:
    def __init__(self, path: Path, manifest: dict[str, Any], members: dict[str, Any]) -> None:
        self.path, self.members = path, members
        self.items = [manifest, *manifest.get("other_targets", ())]
        self.targets, self.replays = (
            [item["target"] for item in self.items],
            manifest["cuda_graphs"],
        )
        self.weights = members.pop(archive.WEIGHTS)

    def named(self, item: Any) -> Weights:
        if item is None:
            return Weights(None)
        named = {name: self.value(value) for name, value in item["named"].items()}
        return Weights(named, frozenset(item["transient"]), set(item["absent"]))

    def program(self, item: Any, target: str) -> Exported:
        self.target = target
        graph = self.graph(item["graph"], from_user=True)
        interface = Interface(
            structures.decode(item["inputs"]),
            structures.decode(item["outputs"]),
            tuple(item["keywords"]),
            tuple(item["names"]),
            {number: self.value(value) for number, value in item["fixed"]},
            tuple(item.get("renewed", ())),
            item.get("size_names", {}),
        )
        entry_on = partial(_entry_on, self.path, graph, self.targets, self.replays)
        state = list(map(self.value, item["state"]))
        small = SmallSizes([Dimension(*fields) for fields in item.get("dimensions", ())])
        for key, case in item.get("small_sizes", ()):
            small.cases[tuple(key)] = case if isinstance(case, str) else self.program(case, target)
        return Exported(graph, state, interface, small, self.target, self.replays, entry_on)

    def graph(self, item: Any, from_user: bool = False) -> CompiledGraph:
        values = tuple(map(self.contents, item["values"]))
        steps = tuple(map(self.step, item["steps"]))
        plan = Plan(values, item["arguments"], steps, tuple(item["outputs"]), item["symbols"])
        contract = Contract(
            dict(item["checked"]),
            frozenset(item["mutated"]),
            from_user,
            tuple((set(symbols), code) for symbols, code in item["conditions"]),
            item["reads_storage"],
            dict(item.get("pinned", ())),
            dict(item.get("offsets", ())),
            frozenset(item.get("returned", ())),
        )
        constants = {key: self.value(value) for key, value in item["constants"].items()}
        for target in dict.fromkeys(step.attributes["target"] for step in plan.named("host.call")):
            try:
                calls.resolve(target, constants)
            except AttributeError:
                message = f"the program calls the op {target}: define it before loading"
                raise PipelineError(message) from None
        kernels = {kernel["name"]: self.kernel(kernel) for kernel in item["kernels"]}
        device = item["device"] and torch.device(_place(item["device"]))
        folding = item.get("folding") and _folding(item["folding"])
        return CompiledGraph(plan, dict(kernels), constants, contract, device, folding=folding)

    def contents(self, item: Any) -> Contents:
        if not isinstance(item, dict):
            return None if item is None else symbolic.parse(item)
        shape, strides = (tuple(map(symbolic.parse, item[key])) for key in ("shape", "strides"))
        return Buffer(shape, strides, item["dtype"], _place(item["device"]))

    def step(self, item: Any) -> Step:
        given = item["attributes"]
        attributes = {k: tuple(v) if isinstance(v, list) else v for k, v in given.items()}
        if "arguments" in given:
            attributes["arguments"] = _placed(given["arguments"])
        operands, results = tuple(item["operands"]), tuple(item["results"])
        return Step(f"host.{item['op']}", operands, results, attributes, item["place"])

    def kernel(self, item: Any) -> Covered:
        cases = {
            tuple(Facts(*facts) for facts in variant["facts"]): self.variant(variant)
            for variant in item["variants"]
        }
        figures = item["name"], item["flops"], item["bytes_moved"], self.target
        types, example_facts = tuple(item["types"]), next(iter(cases))
        refuse, written = partial(_refuse, item["name"]), tuple(item["written"])
        return Covered(*figures, types, example_facts, refuse, written=written, variants=cases)

    def variant(self, item: Any) -> Variant:
        ttir, ptx, cubin = (self.members[f"{item['code']}.{x}"] for x in ("ttir", "ptx", "cubin"))
        launch = item["threads"], item["shared_bytes"], item["waits"]
        binaries = {self.target: Binary(item["entry"], ptx.decode(), cubin, *launch)}
        signature, sources = tuple(item["signature"]), tuple(map(self.value, item["sources"]))
        grid, warps = tuple(map(symbolic.parse, item["grid"])), item["threads"] // DEFAULT.warp
        return Variant(ttir.decode(), signature, grid, warps, binaries=binaries, sources=sources)

    def value(self, item: Any) -> Any:
        match item:
            case {"float": text}:
                return float(text)
            case {"complex": text}:
                return complex(text)
            case {"list": items}:
                return list(map(self.value, items))
            case {"tuple": items}:
                return tuple(map(self.value, items))
            case {"torch": name}:
                return getattr(torch, name)
            case {"device": name}:
                return torch.device(_place(name))
            case {"graph": graph}:
                return Subgraph(self.graph(graph))
            case {"tensor": tensor}:
                return self.tensor(tensor)
            case {"function": name}:
                module, _, function = name.partition(".")
                return getattr(MODULES[module], function)
        return item

    def tensor(self, item: Any) -> torch.Tensor:
        name, device = item["storage"], _place(item["device"])
        if name not in self.weights:  # its values are yet to be loaded
            own = math.prod(item["shape"]) * getattr(torch, item["dtype"]).itemsize
            self.weights[name] = reserved(item["empty"], own, device)
        tensor = torch.empty(0, dtype=getattr(torch, item["dtype"]), device=device)
        storage = self.weights[name].untyped_storage()
        return tensor.set_(storage, item["offset"], item["shape"], item["strides"])
