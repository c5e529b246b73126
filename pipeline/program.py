"""`Program`, which `pipeline.export` makes and `pipeline.load` reads from a file."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from pipeline import c_host, torch_private
from pipeline.errors import UnsupportedError
from pipeline.runtime import cuda, ports, tensors
from pipeline.runtime.exported import Exported
from pipeline.runtime.folding import Folder
from pipeline.runtime.graph import Entry
from pipeline.runtime.kernel import Kernel
from pipeline.runtime.ports import Port
from pipeline.runtime.weights import Mismatch, Weights
from pipeline.saving import reader, writer
from pipeline.torch_private import pytree
from pipeline.torch_private.watching import is_marked


class _Loaded(NamedTuple):
    """A program on one device."""

    entry: Entry
    state: list[Any]
    folder: Folder | None
    written: dict[Any, torch.device | None]  # as `Weights.latest` has them after a call


class Program:
    """What `pipeline.export` makes. Call it like the model; it tracks no gradients.

    It shares its parameters and buffers with the model. One that was traced on the CPU also runs on
    CUDA tensors, with a copy of them.
    """

    def __init__(
        self, exported: Exported, weights: Weights, others: Sequence[Exported] = ()
    ) -> None:
        """The `others` are the same program for further targets."""
        graph, interface = exported.graph, exported.interface
        self._exported, self._graph, self._interface = exported, graph, interface
        self._small, self._names, self._weights = exported.small, exported.input_names, weights
        self._others = {other.target: Program(other, weights) for other in others}
        self._smaller: dict[Exported, Program] = {}
        self._loaded: dict[torch.device | None, _Loaded] = {}
        count = len(interface.names)
        is_flat = interface.inputs == pytree.tree_structure(((0,) * count, {}))
        self._flat_count = count if is_flat and not interface.fixed else None
        self._returns_leaf = interface.outputs.is_leaf()
        self._is_movable = graph.device is not None and graph.device.type == "cpu"

    @property
    def inputs(self) -> tuple[Port, ...]:
        """The name, dtype and shape of each input, but for those that were traced as constants."""
        return ports.describe(self._exported)[0]

    @property
    def outputs(self) -> tuple[Port, ...]:
        """The name, dtype and shape of each output. A dynamic size has a name, a min and a max."""
        return ports.describe(self._exported)[1]

    @property
    def targets(self) -> list[str]:
        """The GPUs that it was compiled for. `kernels`, `fallbacks` and `ir` are the first's."""
        return [self._exported.target, *self._others]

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

    def state_dict(self) -> dict[str, torch.Tensor]:
        """The parameters and buffers, by the model's names. They are no copies."""
        return self._weights.state_dict()

    def load_state_dict(self, state: Mapping[str, torch.Tensor], strict: bool = True) -> Mismatch:
        """Copies new values into the weights, with no compile. If it raises, nothing has changed.

        Unless it is `strict`, it takes the names that it knows, and returns the rest.
        """
        return self._weights.load(state, strict)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, which `pipeline.load` runs with no tracing and no compile."""
        others = [other._exported for other in self._others.values()]
        writer.save([self._exported, *others], self._weights, Path(path))

    def save_c(
        self, folder: str | os.PathLike[str], name: str = "model", *, target: str | None = None
    ) -> None:
        """Writes the sources and weights of a C library, whose functions begin with `name`.

        A library is for one `target`, which a program for several must be told.
        """
        if target not in self.targets and (target or self._others):
            raise ValueError(
                f"a C library is for one GPU: target must be one of {', '.join(self.targets)}, "
                f"not {target!r}"
            )
        self._weights.require_values()
        c_host.save(self._others.get(target or "", self)._exported, folder, name)

    def __repr__(self) -> str:
        return f"Program(kernels={[k.name for k in self.kernels]}, fallbacks={self.fallbacks})"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_flat = len(args) == self._flat_count and not kwargs
        inputs = args if is_flat else self._flatten(args, kwargs)
        device = None
        if self._is_movable:
            device = next((x.device for x in inputs if getattr(x, "is_cuda", False)), None)
        if self._others and (other := self._others.get(_target_of(device or self._graph.device))):
            return other(*args, **kwargs)
        if self._small.dimensions and (found := self._small.find(inputs, self._names)):
            if found not in self._smaller:
                self._smaller.setdefault(found, Program(found, self._weights))
            return self._smaller[found](*args, **kwargs)
        entry, state, folder, written = self._loaded.get(device) or self._load(device)
        arguments = [*state, *inputs]
        if folder:
            arguments = self._folded(folder, arguments)
        if written:
            self._weights.latest.update(written)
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

    def _load(self, device: torch.device | None) -> _Loaded:
        self._weights.require_values()
        graph, traced = self._graph, self._exported.traced_state
        state = [self._weights.on(device, value) if device else value for value in traced]
        place = device or graph.device
        assert place is not None
        folder = graph.folding and Folder(graph.folding, graph.device, place)
        numbers = [graph.folding.source(n) if graph.folding else n for n in graph.contract.mutated]
        buffers = filter(tensors.is_plain, (traced[n] for n in numbers if n < len(traced)))
        written = {buffer.untyped_storage(): device for buffer in buffers}
        loaded = _Loaded(self._exported.entry_on(place), state, folder, written)
        return self._loaded.setdefault(device, loaded)

    def _folded(self, folder: Folder, given: list[Any]) -> list[Any]:
        """The check of shared memory sees only what is left of the weights once they are folded."""
        arguments, contract = folder(given), self._graph.contract
        for number in contract.mutated & contract.names.keys():
            is_watched = tensors.is_plain(x := arguments[number]) and is_marked(x)
            if is_watched and any(
                x.untyped_storage() is w.untyped_storage() for w in folder.weights(given)
            ):
                raise _sharing(contract.names[number])
        return arguments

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
                    raise _sharing(contract.names[given], contract.names.get(other))
        torch.autograd.graph.increment_version([dense[number] for number in mutated])


def _sharing(name: str, other: str | None = None) -> ValueError:
    return ValueError(
        f"{name} shares memory with {other or 'a parameter or buffer'}, and the program writes to "
        "one of them: pass a clone"
    )


def _target_of(device: torch.device | None) -> str:
    return cuda.target_of(device.index) if device and device.type == "cuda" else ""


def load(path: str | os.PathLike[str]) -> Program:
    """The program that `Program.save` wrote. A file is executable code: load only what you trust.

    Where there is no GPU, a program that was traced on one runs on CPU tensors, in the interpreter.
    """
    (first, *others), weights = reader.read(Path(path))
    return Program(first, weights, others)
