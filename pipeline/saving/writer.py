"""Writes a program file."""

import math
import operator
from pathlib import Path, PurePath
from typing import Any

import torch

from pipeline.dialects.host import Buffer
from pipeline.errors import UnsupportedError
from pipeline.runtime import control, covering, tensors
from pipeline.runtime.exported import Exported
from pipeline.runtime.graph import CompiledGraph, Subgraph
from pipeline.runtime.kernel import Kernel, Variant
from pipeline.runtime.plan import Contents, Step
from pipeline.saving import archive, structures

# Where the functions that a plan calls may come from, besides `torch.ops`.
MODULES = {"control": control, "operator": operator, "math": math, "torch": torch}


def save(program: Exported, path: Path) -> None:
    writer = _Writer(program.target)
    manifest = {"target": program.target, "cuda_graphs": program.replays}
    manifest |= writer.program(program)
    weights = dict(writer.storages.values())
    archive.write(path, manifest, {**writer.members, archive.WEIGHTS: weights})


class _Writer:
    def __init__(self, target: str) -> None:
        self.target = target
        self.members: dict[str, bytes] = {}
        self.storages: dict[Any, tuple[str, torch.Tensor]] = {}
        self._code: dict[tuple[str, bytes], str] = {}

    def program(self, program: Exported) -> dict[str, Any]:
        interface = program.interface
        return {
            "inputs": structures.encode(interface.inputs, is_input=True),
            "outputs": structures.encode(interface.outputs, is_input=False),
            "keywords": interface.keywords,
            "names": interface.names,
            "fixed": [[n, self.value(v, interface.names[n])] for n, v in interface.fixed.items()],
            "renewed": interface.renewed,
            "state": [self.value(value, "an attribute of the model") for value in program.state],
            "graph": self.graph(program.graph),
            "dimensions": program.small.dimensions,
            "small_sizes": [
                [key, case if isinstance(case, str) else self.program(case)]
                for key, case in program.small.compile_all()
            ],
        }

    def graph(self, graph: CompiledGraph) -> dict[str, Any]:
        plan, contract = graph.plan, graph.contract
        # These come first, since a refusal should not wait for the kernels.
        constants = {k: self.value(v, _user_of(k, graph)) for k, v in graph.constants.items()}
        cases = covering.cover(plan, graph.kernels.values(), self.target)
        return {
            "device": graph.device and str(graph.device),
            "symbols": plan.symbols,
            "conditions": [[sorted(symbols), code] for symbols, code in contract.conditions],
            "values": list(map(_contents, plan.values)),
            "arguments": plan.argument_count,
            "checked": sorted(contract.names.items()),
            "mutated": sorted(contract.mutated),
            "reads_storage": contract.reads_storage,
            "pinned": sorted(contract.pinned.items()),
            "offsets": sorted(contract.offsets.items()),
            "returned": sorted(contract.returned),
            "steps": list(map(_step, plan.steps)),
            "outputs": plan.outputs,
            "constants": constants,
            "kernels": [self.kernel(k, cases[name]) for name, k in graph.kernels.items()],
        }

    def kernel(self, kernel: Kernel, cases: covering.Cases) -> dict[str, Any]:
        return {
            "name": kernel.name,
            "flops": kernel.flops,
            "bytes_moved": kernel.bytes_moved,
            "types": kernel.types,
            "written": kernel.written,
            "variants": [
                {"facts": [[f.multiple, f.min, f.max] for f in facts], **self.variant(variant)}
                for facts, variant in cases.items()
            ],
        }

    def variant(self, variant: Variant) -> dict[str, Any]:
        binary = variant.binary(self.target)
        stem = self._code.setdefault((variant.ttir, binary.cubin), f"kernels/{len(self._code)}")
        self.members[f"{stem}.ttir"] = variant.ttir.encode()
        self.members[f"{stem}.ptx"] = binary.ptx.encode()
        self.members[f"{stem}.cubin"] = binary.cubin
        return {
            "code": stem,
            "entry": binary.name,
            "signature": variant.signature,
            "sources": [self.value(source, binary.name) for source in variant.sources],
            "grid": list(map(str, variant.grid)),
            "threads": binary.threads,
            "shared_bytes": binary.shared_bytes,
            "waits": binary.waits,
        }

    def value(self, value: Any, user: str) -> Any:
        """JSON, in which an object with one key stands for what JSON lacks."""
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) in (float, complex):
            return {type(value).__name__: repr(value)}
        if type(value) in (list, tuple):
            return {type(value).__name__: [self.value(item, user) for item in value]}
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return {"torch": str(value).removeprefix("torch.")}
        if isinstance(value, torch.device):
            return {"device": str(value)}
        if isinstance(value, Subgraph):
            return {"graph": self.graph(value.graph)}
        if tensors.is_plain(value) and _can_be_stored(value):
            return {"tensor": self.tensor(value)}
        name = getattr(value, "__name__", None)
        for label, module in MODULES.items():
            if isinstance(name, str) and vars(module).get(name) is value:
                return {"function": f"{label}.{name}"}
        raise UnsupportedError(
            f"cannot save {user}: it needs {tensors.describe(value)}, which a file cannot hold"
        )

    def tensor(self, tensor: torch.Tensor) -> dict[str, Any]:
        """Storages are saved whole, so that tied weights stay tied and views keep their strides."""
        tensor = tensor.resolve_conj().resolve_neg()
        storage = tensor.untyped_storage()
        if storage not in self.storages:
            self.storages[storage] = str(len(self.storages)), tensors.bytes_of(storage)
        return {
            "storage": self.storages[storage][0],
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "device": str(tensor.device),
            "offset": tensor.storage_offset(),
            "shape": list(tensor.shape),
            "strides": tensor.stride(),
        }


def _can_be_stored(tensor: torch.Tensor) -> bool:
    return tensor.device.type in ("cpu", "cuda") and not (tensor.is_quantized or tensor.is_nested)


def _user_of(key: str, graph: CompiledGraph) -> str:
    """The call that needs a constant, for an error message."""
    for step in graph.plan.named("host.call"):
        target = step.attributes["target"]
        if key == target or f'"{key}"' in step.attributes["arguments"]:
            return f"the call of {target}" + (f" at {step.place}" if step.place else "")
    return "a constant of the model"


def _contents(contents: Contents) -> Any:
    if not isinstance(contents, Buffer):
        return None if contents is None else str(contents)
    shape, strides = (list(map(str, sizes)) for sizes in (contents.shape, contents.strides))
    return {"dtype": contents.dtype, "device": contents.device, "shape": shape, "strides": strides}


def _step(step: Step) -> dict[str, Any]:
    return {
        "op": step.name.removeprefix("host."),
        "operands": step.operands,
        "results": step.results,
        "attributes": step.attributes,
        "place": PurePath(step.place).name,
    }
