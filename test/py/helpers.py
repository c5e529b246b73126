"""Compares a compiled function with eager PyTorch."""

from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field

import pytest
import torch
from torch.utils import _pytree as pytree

import pipeline
from pipeline.runtime.graph import observers

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@dataclass
class Record:
    """The graphs that were compiled, and what the compiled function returned."""

    graphs: list = field(default_factory=list)
    output: object = None

    @property
    def kernels(self):
        return [kernel for graph in self.graphs for kernel in graph.kernels.values()]

    @property
    def variants(self):
        return [variant for kernel in self.kernels for variant in kernel.variants.values()]

    @property
    def launches(self):
        return sum(len(graph.plan.named("host.launch")) for graph in self.graphs)

    @property
    def fallbacks(self):
        return [name for graph in self.graphs for name in graph.fallbacks]

    @property
    def calls(self):
        """The target of every call that PyTorch runs, library calls included."""
        steps = [step for graph in self.graphs for step in graph.plan.named("host.call")]
        return [step.attributes["target"] for step in steps]


@contextmanager
def recording():
    record = Record()
    observer = record.graphs.append
    observers.append(observer)
    try:
        yield record
    finally:
        observers.remove(observer)


def check(fn, *args, dynamic=None, exact=False, fallback="error", backward=False, options=None):
    """Runs `fn` eagerly and compiled, each on its own copy of `args`, and returns a `Record`.

    Outputs, the arguments afterwards and, with `backward`, the gradients of the arguments (and of
    a module's parameters) must agree: bit for bit if `exact`, and else within `torch.testing`'s
    tolerances, or as close to a run in float64 as twice eager's error.
    """
    options = {"fallback": fallback, **(options or {})}
    compiled = pipeline.compile(fn, fullgraph=True, dynamic=dynamic, options=options)
    parameters = list(fn.parameters()) if isinstance(fn, torch.nn.Module) else []
    expected = _run(fn, copy_arguments(args), parameters, backward)
    with recording() as record:
        actual = _run(compiled, copy_arguments(args), parameters, backward)
    record.output = actual.output
    assert pytree.tree_structure(actual.output) == pytree.tree_structure(expected.output)
    assert actual.values.keys() == expected.values.keys()

    precise = None
    for name, want in expected.values.items():
        got = actual.values[name]
        if not isinstance(want, torch.Tensor):
            assert got == want or (got != got and want != want), f"{name}: {got} is not {want}"
            continue
        _assert_same_type(name, got, want, strides=not name.startswith("gradient"))
        try:
            assert_equal(got, want, exact, name)
        except AssertionError as mismatch:
            if exact or not want.is_floating_point():
                raise
            precise = precise or _run_in_float64(fn, args, backward, expected.tangents)
            if name not in precise or not _is_as_accurate(got, want, precise[name]):
                raise mismatch from None
    assert actual.sharing == expected.sharing, "(output, argument) pairs that share storage differ"
    return record


def check_steps(steps, fn, dynamic=None, fallback="error"):
    """`steps(fn)` makes its own inputs and calls, and must give the same once `fn` is compiled."""
    torch.manual_seed(0)
    expected = steps(fn)
    torch.manual_seed(0)
    compiled = pipeline.compile(fn, fullgraph=True, dynamic=dynamic, options={"fallback": fallback})
    torch.testing.assert_close(steps(compiled), expected, rtol=1e-4, atol=1e-4)


def assert_equal(got, want, exact=False, name="result"):
    """NaN equals NaN. With `exact` all else is compared by its bits, so -0.0 is not 0.0."""
    got, want = got.detach(), want.detach()
    if want.is_floating_point() and want.element_size() == 1:
        got, want, exact = got.float(), want.float(), True
    limits = {"rtol": 0, "atol": 0} if exact else {}
    torch.testing.assert_close(got, want, equal_nan=True, msg=lambda m: f"{name}: {m}", **limits)
    if exact and want.is_floating_point():
        same = (got.signbit() == want.signbit()) | want.isnan()
        assert same.all(), f"{name}: the sign of a zero differs"


def copy_arguments(args, widen=False):
    """Copies tensors with their offsets, gaps, shared storage and dynamic marks."""
    storages, copies = {}, {}

    def copy(tensor):
        if id(tensor) in copies:
            return copies[id(tensor)]
        if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
            return tensor.detach().clone().requires_grad_(tensor.requires_grad)
        dtype = torch.float64 if widen and tensor.is_floating_point() else tensor.dtype
        storage = tensor.untyped_storage()
        key = storage._cdata, widen and tensor.dtype
        if key not in storages:
            whole = tensor.detach().new_empty(0).set_(storage)
            storages[key] = whole.to(dtype).untyped_storage().clone()
        result = tensor.detach().new_empty(0, dtype=dtype)
        result.set_(storages[key], tensor.storage_offset(), tensor.shape, tensor.stride())
        result.requires_grad_(tensor.requires_grad)
        if isinstance(tensor, torch.nn.Parameter):
            result = torch.nn.Parameter(result, tensor.requires_grad)
        vars(result).update({k: v for k, v in vars(tensor).items() if k.startswith("_")})
        copies[id(tensor)] = result
        return result

    return pytree.tree_map_only(torch.Tensor, copy, args)


@dataclass
class _Outcome:
    output: object
    values: dict  # all that is compared, by name
    sharing: set
    tangents: dict


def _run(fn, args, parameters, backward, tangents=None):
    buffers = list(fn.buffers()) if isinstance(fn, torch.nn.Module) else []
    before = [buffer.clone() for buffer in buffers]
    torch.manual_seed(0)
    output = fn(*args)
    outputs = dict(enumerate(pytree.tree_leaves(output)))
    inputs = {n: x for n, x in enumerate(pytree.tree_leaves(args)) if isinstance(x, torch.Tensor)}
    values = {f"output {n}": x for n, x in outputs.items()}
    values |= {f"argument {n}": x for n, x in inputs.items()}
    if backward:
        roots = {n: x for n, x in outputs.items() if getattr(x, "requires_grad", False)}
        assert roots, "backward=True, but no output requires a gradient"
        tangents = tangents or {n: _tangent(x, n) for n, x in roots.items()}
        leaves = [x for x in (*inputs.values(), *parameters) if x.requires_grad]
        seeds = [tangents[n].to(x.dtype, copy=True) for n, x in roots.items()]
        gradients = torch.autograd.grad(list(roots.values()), leaves, seeds, materialize_grads=True)
        values |= {f"gradient {n}": x for n, x in enumerate(gradients)}
    with torch.no_grad():
        for n, (buffer, old) in enumerate(zip(buffers, before)):
            values[f"buffer {n}"] = buffer.clone()
            buffer.copy_(old)
    sharing = {(n, m) for n, x in outputs.items() for m, y in inputs.items() if _shares(x, y)}
    return _Outcome(output, values, sharing, tangents)


def _tangent(output, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(output.shape, generator=generator).to(output.device, output.dtype)


def _shares(a, b):
    if not all(isinstance(x, torch.Tensor) and x.layout == torch.strided for x in (a, b)):
        return False
    return a.numel() > 0 and a.untyped_storage()._cdata == b.untyped_storage()._cdata


def _assert_same_type(name, got, want, strides):
    assert isinstance(got, torch.Tensor), f"{name}: {got!r} is no tensor"
    for field_name in ("shape", "dtype", "device", "requires_grad"):
        ours, theirs = getattr(got, field_name), getattr(want, field_name)
        assert ours == theirs, f"{name}: {field_name} is {ours}, but eager's is {theirs}"
    if strides and want.layout == torch.strided and want.numel():
        pairs = zip(want.shape, got.stride(), want.stride())
        same = all(size == 1 or ours == theirs for size, ours, theirs in pairs)
        assert same, f"{name}: strides are {got.stride()}, but eager's are {want.stride()}"


def _run_in_float64(fn, args, backward, tangents):
    """The values of a run on widened arguments; none if `fn` cannot take those."""
    parameters = []
    if isinstance(fn, torch.nn.Module):
        fn = deepcopy(fn).double()
        parameters = list(fn.parameters())
    try:
        return _run(fn, copy_arguments(args, widen=True), parameters, backward, tangents).values
    except RuntimeError:
        return {}


def _is_as_accurate(got, want, precise):
    if precise.shape != want.shape:
        return False
    got, want, precise = (x.detach().double() for x in (got, want, precise))
    finite = want.isfinite() & precise.isfinite()
    same = (got == want) | (got.isnan() & want.isnan())
    if not (same | finite).all() or not finite.any():
        return False
    return bool((got - precise)[finite].abs().max() <= 2 * (want - precise)[finite].abs().max())
