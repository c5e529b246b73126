"""Writes a program file."""

import math
import operator
from collections.abc import Sequence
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
from pipeline.runtime.weights import Weights
from pipeline.saving import archive, structures

# Where the functions that a plan calls may come from, besides `torch.ops`.
MODULES = {"control": control, "operator": operator, "math": math, "torch": torch}


def save(programs: Sequence[Exported], weights: Weights, path: Path) -> None:
    """`programs` has one for each target."""
    writer = _Writer(weights)
    first, *others = ({"target": each.target, **writer.program(each)} for each in programs)
    manifest = {**first, "cuda_graphs": programs[0].replays, "other_targets": others}
    manifest["weights"] = writer.weights(weights)
    stored = {
        name: data for key, (name, data) in writer.storages.items() if key not in writer.empty
    }
    archive.write(path, manifest, {**writer.members, archive.WEIGHTS: stored})


class _Writer:
    def __init__(self, weights: Weights) -> None:
        self.members: dict[str, bytes] = {}
        self.storages: dict[Any, tuple[str, torch.Tensor]] = {}
        self._code: dict[tuple[str, bytes], str] = {}
        named = {name: x for name, x in (weights.named or {}).items() if tensors.is_plain(x)}
        self.empty = {named[name].untyped_storage() for name in weights.absent}
        self.empty -= {
            x.untyped_storage() for name, x in named.items() if name not in weights.absent
        }

    def weights(self, weights: Weights) -> dict[str, Any] | None:
        if weights.named is None or not all(map(_can_be_stored, weights.named.values())):
            weights.require_values()
            return None
        return {
            "named": {name: self.value(weight, name) for name, weight in weights.named.items()},
            "transient": sorted(weights.transient),
            "absent": sorted(weights.absent),
        }

    def program(self, program: Exported) -> dict[str, Any]:
        interface, self.target = program.interface, program.target
        return {
            "inputs": structures.encode(interface.inputs, is_input=True),
            "outputs": structures.encode(interface.outputs, is_input=False),
            "keywords": interface.keywords,
            "names": interface.names,
            "fixed": [[n, self.value(v, interface.names[n])] for n, v in interface.fixed.items()],
            "renewed": interface.renewed,
            "size_names": interface.size_names,
            "state": [self.value(x, "an attribute of the model") for x in program.traced_state],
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
            "folding": graph.folding,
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
        if _can_be_stored(value):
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
            **({"empty": storage.nbytes()} if storage in self.empty else {}),
        }


def _can_be_stored(x: Any) -> bool:
    is_dense = tensors.is_plain(x) and not (x.is_quantized or x.is_nested)
    return is_dense and x.device.type in ("cpu", "cuda")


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
