"""Compares entries of PyTorch's `op_db` with eager. This is the process that `op_coverage` feeds.

It prints the names of all entries, and then answers each line `NAME CASE` with a line of JSON.
"""

import copy
import itertools
import json
import os
import random
import sys
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import pipeline
from pipeline import compiler
from pipeline.targets import cubin
from pipeline.torch_private import operator_database, pytree

SAMPLES = 3
CANDIDATES = 40  # the samples are drawn from the first so many
# Relative and absolute. Those for float32 are what PyTorch asks of its own compiler here.
TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-5, 1.5e-5),
    torch.complex64: (1.3e-5, 1.5e-5),
    torch.float64: (1e-7, 1e-7),
    torch.complex128: (1e-7, 1e-7),
}
# These give the index of any of equal elements, as PyTorch documents. Each has the place of `dim`.
ANY_OF_TIES = {"median": 0, "nanmedian": 0, "kthvalue": 1}
Call = tuple[tuple[Any, ...], dict[str, Any]]


class MismatchError(Exception):
    pass


def restrided(choices: random.Random, x: torch.Tensor) -> torch.Tensor:
    """`x`'s values, with its dimensions in another order in memory, and perhaps with gaps."""
    if x.layout != torch.strided or not x.ndim:
        return x
    order = choices.sample(range(x.ndim), x.ndim)
    if x.ndim > 3 and choices.random() < 0.5:
        order = [0, *range(2, x.ndim), 1]  # channels-last
    strides, extent = [0] * x.ndim, choices.choice((1, 1, 2))
    for dim in reversed(order):
        strides[dim], extent = extent, extent * max(x.shape[dim], 1)
    result = x.new_empty_strided(x.shape, strides).copy_(x.detach())
    return result.requires_grad_(x.requires_grad)


def steps(x: Any) -> list[int]:
    """The strides that address something."""
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided or not x.numel():
        return []
    return [stride for size, stride in zip(x.shape, x.stride()) if size > 1]


def copied(calls: list[Call], widen: bool = False) -> list[Call]:
    def duplicate(value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return torch.float64 if widen and value.is_floating_point else value
        data = value.detach()
        # Unlike a clone, a deep copy keeps gaps and offsets.
        data = copy.deepcopy(data) if data.layout == torch.strided else data.clone()
        data = data.double() if widen and data.is_floating_point() else data
        return data.requires_grad_(value.requires_grad)

    return pytree.tree_map_only((torch.Tensor, torch.dtype), duplicate, calls)


def call_each(op: Callable[..., Any], calls: list[Call]) -> list[Any]:
    return [op(*args, **kwargs) for args, kwargs in calls]


def evaluate(function: Callable[..., Any], op: Any, calls: list[Call]) -> list[Any]:
    """The results, the arguments afterwards, and the gradients of those that want one."""
    results, arguments = pytree.tree_leaves(function(op, calls)), pytree.tree_leaves(calls)
    tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
    sources = [x for x in tensors if x.requires_grad]
    roots = [y for y in results if isinstance(y, torch.Tensor) and y.requires_grad]
    if not (roots and sources):
        return [*results, *tensors]
    generator = torch.Generator().manual_seed(0)
    seeds = [torch.randn(y.shape, generator=generator).to(y.device, y.dtype) for y in roots]
    gradients = torch.autograd.grad(roots, sources, seeds, materialize_grads=True)
    return [*results, *tensors, *gradients]


def viewed(function: Callable[..., Any], op: Any, calls: list[Call]) -> list[int | None]:
    """For each result, the position of the argument whose memory it has, if any."""

    def memory(x: Any) -> Any:
        is_dense = isinstance(x, torch.Tensor) and x.layout == torch.strided and x.numel()
        return x.untyped_storage() if is_dense else object()

    given = list(map(memory, pytree.tree_leaves(calls)))
    found = map(memory, pytree.tree_leaves(function(op, calls)))
    return [given.index(storage) if storage in given else None for storage in found]


@dataclass
class Trial:
    """A few samples of one op, which are compiled as one function."""

    op: Callable[..., Any]
    calls: list[Call]
    is_repeatable: bool  # else it is random or uninitialised, and values are not compared
    plain: list[Call]  # if the calls have been given other strides: as they were

    def run(self, compiled: Callable[..., Any]) -> None:
        torch.compiler.reset()
        expected = evaluate(call_each, self.op, copied(self.calls))
        actual = evaluate(compiled, self.op, copied(self.calls))
        if len(actual) != len(expected):
            raise MismatchError(f"{len(actual)} values, but eager has {len(expected)}")
        for at, (got, want) in enumerate(zip(actual, expected)):
            try:
                self._compare(at, got, want)
            except AssertionError as difference:
                if not (self.plain and self._agrees_when_plain(at, got)):
                    message = f"value {at}: {' '.join(str(difference).split())}"
                    raise MismatchError(message) from None
        self._check_aliases(compiled)

    def other_strides(self, compiled: Callable[..., Any]) -> str:
        """Of the first result that is not laid out as eager's, if there is one."""
        ours, theirs = (
            map(steps, pytree.tree_leaves(function(self.op, copied(self.calls))))
            for function in (compiled, call_each)
        )
        return next((f"{a}, not {b}" for a, b in zip(ours, theirs) if a != b), "")

    def _check_aliases(self, compiled: Callable[..., Any]) -> None:
        ours, theirs = (viewed(f, self.op, copied(self.calls)) for f in (compiled, call_each))
        if ours != theirs:
            raise MismatchError(f"the results share memory with the arguments {ours}, not {theirs}")

    def _agrees_when_plain(self, at: int, got: Any) -> bool:
        """Eager itself is wrong in some strides, as in the gradient of a padded `avg_pool2d`."""
        try:
            self._compare(at, got, evaluate(call_each, self.op, copied(self.plain))[at])
        except (AssertionError, RuntimeError):
            return False
        return True

    def _compare(self, at: int, got: Any, want: Any) -> None:
        if not isinstance(want, torch.Tensor):
            assert got == want or (got != got and want != want), f"{got} is not {want}"
            return
        ours, theirs = ((x.shape, x.dtype, x.device) for x in (got, want))
        assert ours == theirs, f"{ours} is not {theirs}"
        rtol, atol = TOLERANCES.get(want.dtype, (0, 0))
        try:
            if self.is_repeatable:
                torch.testing.assert_close(got, want, rtol=rtol, atol=atol, equal_nan=True)
        except AssertionError:
            if not (want.is_floating_point() and self._is_as_accurate(at, got, want)):
                raise

    def _is_as_accurate(self, at: int, got: torch.Tensor, want: torch.Tensor) -> bool:
        """Whether the error against float64 is at most twice eager's, or one in the last place."""
        try:
            precise = evaluate(call_each, self.op, copied(self.calls, widen=True))[at].detach()
        except RuntimeError:
            return False
        unit, got, want = torch.finfo(want.dtype).eps, got.detach().double(), want.detach().double()
        finite = want.isfinite() & precise.isfinite()
        agrees = (got == want) | (got.isnan() & want.isnan()) | (got == precise)
        limit = 2 * (want - precise).where(finite, 0).abs().max()
        close = (got - precise).abs() <= limit.maximum(unit * precise.abs())
        return bool((agrees | (finite & close)).all())


def _generator_states(device: str) -> list[bytes]:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device == "cuda" else [])]
    return [state.numpy().tobytes() for state in states]


def _refuse_division_by_zero(op: Any, call: Call) -> None:
    """It raises on the CPU, and gives an unspecified value on a GPU."""
    try:
        call_each(op, pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, copied([call])))
    except Exception as failure:
        if "ZeroDivisionError" in str(failure):
            raise


def _with_indexed(op: Any, dim_position: int, x: Any, *args: Any, **kwargs: Any) -> Any:
    """The op's values, and in place of its indices the elements that those point at."""
    result = op(x, *args, **kwargs)
    if isinstance(result, torch.Tensor) or not x.ndim:
        return result
    values, indices = result
    dim = args[dim_position] if len(args) > dim_position else kwargs.get("dim", -1)
    return values, x.detach().gather(
        dim, indices if indices.ndim == x.ndim else indices.unsqueeze(dim)
    )


def make_trial(entry: Any, case: str, device: str) -> Trial | None:
    """None where eager itself has nothing to offer."""
    is_strided = case == "strided"
    gradient = case == "gradient" or (is_strided and entry.supports_autograd)
    dtype = torch.float32 if gradient or is_strided else getattr(torch, case)
    supported = entry.supported_backward_dtypes if gradient else entry.supported_dtypes
    if dtype not in supported(device) or (gradient and not entry.supports_autograd):
        return None
    torch.manual_seed(0)
    random.seed(0)
    source = entry.sample_inputs_func(entry, device, dtype, gradient)
    samples = list(itertools.islice(source, CANDIDATES))
    choices = random.Random(f"{entry.full_name} {case}")
    choices.shuffle(samples)
    # One sample of any kind, and then those that have something to compute.
    samples[1:] = sorted(
        samples[1:], key=lambda s: torch.is_tensor(s.input) and s.input.numel() < 2
    )
    calls, plain, before = [], [], _generator_states(device)
    for sample in samples:
        call = original = ((sample.input, *sample.args), sample.kwargs)
        try:
            if is_strided:
                call = pytree.tree_map_only(torch.Tensor, partial(restrided, choices), call)
            evaluate(call_each, entry.op, copied([call]))
            if case == "int64" and device != "cpu":
                _refuse_division_by_zero(entry.op, call)
        except Exception:
            continue
        calls.append(call)
        plain += [original] if is_strided and "as_strided" not in entry.name else []
        if len(calls) == SAMPLES:
            break
    is_defined = "empty" not in entry.name and not entry.name.startswith("resize")
    is_repeatable = is_defined and _generator_states(device) == before
    op = (
        partial(_with_indexed, entry.op, ANY_OF_TIES[entry.name])
        if entry.name in ANY_OF_TIES
        else entry.op
    )
    return Trial(op, calls, is_repeatable, plain) if calls else None


def _failure(trial: Trial, **settings: Any) -> Exception | None:
    try:
        trial.run(torch.compile(call_each, dynamic=False, **settings))
    except Exception as failure:
        return failure
    return None


def check(entry: Any, case: str, device: str) -> tuple[str, str]:
    """One of `op_coverage.STATUSES`, and what there is to say about it."""
    if (trial := make_trial(entry, case, device)) is None:
        return "none", ""
    settings = {"backend": "pipeline", "options": {"interpret": device == "cpu"}}
    graphs: list[Any] = []
    compiler.observers[:] = [graphs.append]
    if (failure := _failure(trial, fullgraph=True, **settings)) is None:
        compiled = torch.compile(call_each, dynamic=False, fullgraph=True, **settings)
        if case == "strided" and (detail := trial.other_strides(compiled)):
            return "strides", detail
        fallbacks = sorted({name for graph in graphs for name in graph.fallbacks})
        return ("fallback", " ".join(fallbacks)) if fallbacks else ("compiled", "")
    # What also fails with no compiler behind PyTorch's tracing is not this compiler's doing.
    if _failure(trial, fullgraph=True, backend="aot_eager") is not None:
        if (failure := _failure(trial, **settings)) is None:
            return "break", ""
        if (untraced := _failure(trial, backend="aot_eager")) is not None:
            return "untraceable", _summary(untraced)
    return "wrong" if isinstance(failure, MismatchError) else "crash", _summary(failure)


def _summary(failure: BaseException) -> str:
    failure = getattr(failure, "inner_exception", failure)
    frames = traceback.extract_tb(failure.__traceback__)
    own = [frame for frame in frames if frame.filename.startswith(pipeline.__path__[0])]
    place = f" ({os.path.basename(own[-1].filename)}:{own[-1].lineno})" if own else ""
    return f"{type(failure).__name__}{place}: {' '.join(str(failure).split())[:300]}"


def serve(device: str) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False  # whose errors depend on the algorithm that cuDNN picks
    # The other cores have their own entries to compile.
    cubin.pool.start = lambda count: None  # type: ignore[method-assign]
    entries = {entry.full_name: entry for entry in operator_database()}
    print(json.dumps(list(entries)), file=replies)
    for line in sys.stdin:
        name, case = line.split()
        try:
            result = check(entries[name], case, device)
        except Exception as failure:
            result = "crash", _summary(failure)
        if device == "cuda":
            torch.cuda.synchronize()  # after a fault on the device, this ends the process
        print(json.dumps(result), file=replies)


if __name__ == "__main__":
    serve(sys.argv[1])
