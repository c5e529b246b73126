"""`Program`, which `pipeline.export` makes and `pipeline.load` reads from a file."""

import os
from pathlib import Path
from typing import Any

import torch

from pipeline import c_host, torch_private
from pipeline.errors import UnsupportedError
from pipeline.runtime import tensors
from pipeline.runtime.exported import Exported
from pipeline.runtime.graph import Entry
from pipeline.runtime.kernel import Kernel
from pipeline.saving import reader, writer
from pipeline.torch_private import pytree


class Program:
    """What `pipeline.export` makes. Call it like the model; it tracks no gradients.

    It shares its parameters and buffers with the model. One that was traced on the CPU also runs on
    CUDA tensors, with a copy of them.
    """

    def __init__(self, exported: Exported) -> None:
        graph, interface = exported.graph, exported.interface
        self._exported, self._graph, self._interface = exported, graph, interface
        self._small, self._names = exported.small, exported.input_names
        self._smaller: dict[Exported, Program] = {}
        self._loaded: dict[torch.device | None, tuple[Entry, list[Any]]] = {}
        self._copies: dict[Any, Any] = {}  # of storages, which the programs for small sizes share
        count = len(interface.names)
        is_flat = interface.inputs == pytree.tree_structure(((0,) * count, {}))
        self._flat_count = count if is_flat and not interface.fixed else None
        self._returns_leaf = interface.outputs.is_leaf()
        self._is_movable = graph.device is not None and graph.device.type == "cpu"

    @property
    def kernels(self) -> list[Kernel]:
        """The distinct kernels, each with its name, ttir, ptx, binary, flops and bytes_moved."""
        return [k for graph in self._graph.with_subgraphs() for k in graph.kernels.values()]

    @property
    def fallbacks(self) -> list[str]:
        """The names of the ops that are left to PyTorch, library calls aside."""
        return self._graph.fallbacks

    def ir(self, after: str = "import", *, readable: bool = False) -> str:
        """The MLIR text after "import", or after the pass of that name.

        With `readable` it is a shorter view for reading only, which does not parse.
        """
        if self._exported.text_after is None:
            raise UnsupportedError("a loaded program keeps no MLIR but its kernels' `ttir`")
        return self._exported.text_after(after, readable)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, which `pipeline.load` runs with no tracing and no compile."""
        writer.save(self._exported, Path(path))

    def save_c(self, folder: str | os.PathLike[str], name: str = "model") -> None:
        """Writes the sources and weights of a C library, whose functions begin with `name`."""
        c_host.save(self._exported, folder, name)

    def __repr__(self) -> str:
        return f"Program(kernels={[k.name for k in self.kernels]}, fallbacks={self.fallbacks})"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_flat = len(args) == self._flat_count and not kwargs
        inputs = args if is_flat else self._flatten(args, kwargs)
        if self._small.dimensions and (found := self._small.find(inputs, self._names)):
            other = self._smaller.get(found) or self._smaller.setdefault(found, Program(found))
            other._copies = self._copies
            return other(*args, **kwargs)
        device = None
        if self._is_movable:
            device = next((x.device for x in inputs if getattr(x, "is_cuda", False)), None)
        entry, state = self._loaded.get(device) or self._load(device)
        arguments = [*state, *inputs]
        if self._graph.contract.offsets:
            self._check_offsets(arguments)
        if self._graph.contract.mutated:
            self._prepare_mutation(arguments)
        tracked = torch.is_grad_enabled()
        torch_private.set_grad_enabled(False)
        try:
            if torch_private.is_any_autocast_enabled():
                with torch_private.disable_autocast():
                    outputs = entry(arguments)
            else:
                outputs = entry(arguments)
        finally:
            torch_private.set_grad_enabled(tracked)
        for at in self._interface.renewed:
            outputs[at] = outputs[at].detach()
        if self._returns_leaf:
            return outputs[0]
        return pytree.tree_unflatten(outputs, self._interface.outputs)

    def _load(self, device: torch.device | None) -> tuple[Entry, list[Any]]:
        state = [self._moved(value, device) if device else value for value in self._exported.state]
        place = device or self._graph.device
        assert place is not None
        return self._loaded.setdefault(device, (self._exported.entry_on(place), state))

    def _moved(self, value: Any, device: torch.device) -> Any:
        """Each storage is copied once, so that what shares memory goes on doing so."""
        if not tensors.is_plain(value):
            return value.to(device) if isinstance(value, torch.Tensor) else value
        value = value.resolve_conj().resolve_neg()
        key = value.untyped_storage(), device
        if key not in self._copies:
            self._copies.setdefault(key, tensors.bytes_of(key[0]).to(device).untyped_storage())
        place = self._copies[key], value.storage_offset(), value.shape, value.stride()
        return torch.empty(0, dtype=value.dtype, device=device).set_(*place)

    def _flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        interface = self._interface
        if kwargs.keys() == set(interface.keywords):
            kwargs = {name: kwargs[name] for name in interface.keywords}
        leaves, structure = pytree.tree_flatten((args, kwargs))
        if structure != interface.inputs:
            wanted, given = map(pytree.treespec_pprint, (interface.inputs, structure))
            raise TypeError(f"the program takes (args, kwargs) of the form {wanted}, not {given}")
        for number, constant in interface.fixed.items():
            value = leaves[number]
            if type(value) is not type(constant) or repr(value) != repr(constant):
                name = interface.names[number]
                raise ValueError(f"{name} was exported as the constant {constant!r}, not {value!r}")
        return [leaf for number, leaf in enumerate(leaves) if number not in interface.fixed]

    def _check_offsets(self, arguments: list[Any]) -> None:
        contract = self._graph.contract
        for number, offset in contract.offsets.items():
            given = arguments[number]
            if isinstance(given, torch.Tensor) and given.storage_offset() != offset:
                raise ValueError(
                    f"{contract.names[number]} must have the storage offset {offset}, not "
                    f"{given.storage_offset()}, since the model counts from the storage's start"
                )

    def _prepare_mutation(self, arguments: list[Any]) -> None:
        """Refuses inputs that share memory with a mutated one, which tracing took to be apart."""
        contract = self._graph.contract
        dense = {
            number: value
            for number, value in enumerate(arguments)
            if isinstance(value, torch.Tensor) and value.layout == torch.strided
        }
        mutated = contract.mutated & dense.keys()
        for given in contract.names.keys() & dense.keys():
            span = tensors.byte_range(dense[given])
            for other in (dense.keys() if given in mutated else mutated) - {given}:
                theirs = tensors.byte_range(dense[other])
                if max(span.start, theirs.start) < min(span.stop, theirs.stop):
                    name = contract.names.get(other, "a parameter or buffer")
                    raise ValueError(
                        f"{contract.names[given]} shares memory with {name}, and the program "
                        "writes to one of them: pass a clone"
                    )
        torch.autograd.graph.increment_version([dense[number] for number in mutated])


def load(path: str | os.PathLike[str]) -> Program:
    """The program that `Program.save` wrote. A file is executable code: load only what you trust.

    Where there is no GPU, a program that was traced on one runs on CPU tensors, in the interpreter.
    """
    return Program(reader.read(Path(path)))
