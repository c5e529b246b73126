"""Runs a scenario, a function that makes tensors and calls a model, compiled and then eagerly.

Each run notes what a user could see. The eager run is second, because it takes two things from the
compiled one: the random numbers, and which calls an exported program refused.
"""

import itertools
from contextlib import contextmanager
from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

import pipeline
from pipeline.runtime.interpreter import DeviceAssertionError

ROOM = 2048  # the elements in a storage that other tensors may lie in


@torch.library.custom_op("scenario::add_into", mutates_args=["target"])
def add_into(target: torch.Tensor, source: torch.Tensor) -> None:
    target.add_(source)


class MakesUp(torch.autograd.Function):
    """Its gradient shows whether it ran, even if it was given zeros."""

    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        return gradient + 1


class Custom(torch.autograd.Function):
    """Its gradients are not those of its forward pass, whose last op may return its input."""

    @staticmethod
    def forward(ctx, a, b, ending):
        ctx.save_for_backward(b)
        total = a + b
        if ending == "add_":
            total = total.add_(1)
        elif ending == "to":
            total = total.to(a.dtype)
        return total, a * 2

    @staticmethod
    def backward(ctx, first, second):
        (b,) = ctx.saved_tensors
        return first * b + 1, first + second * 3, None


_HISTORIES = {"computed": torch.clone, "made up": MakesUp.apply}


class Mismatch(AssertionError):
    """The first line of the message names what differs."""


class Refusal(Exception):
    """Export refused the model, and said why."""


class Run:
    """What a scenario is given. This one runs the model eagerly."""

    def __init__(self, device, leader=None):
        self.device, self.leader = device, leader
        self.notes, self.tensors, self.leaves, self.outputs = {}, {}, {}, []
        self.draws, self.refused, self.count, self.is_exported = {}, set(), 0, False
        self.saved = []  # by compiled graphs, for their backward passes

    def tensor(self, shape, seed, dtype=torch.float32, order=None, gap=0, offset=0, **settings):
        """Small integers. They lie `within` another tensor's storage, or leave `room` for others.

        With `grad="leaf"` it needs a gradient; with one of `_HISTORIES` it also can be written to.
        """
        strides, extent = [0] * len(shape), 1
        for dim in reversed(order or range(len(shape))):
            strides[dim], extent = extent, extent * (max(shape[dim], 1) + gap)
        if (memory := settings.get("within")) is None:
            used = 1 + sum((n - 1) * step for n, step in zip(shape, strides)) if all(shape) else 0
            size = max(offset + used, ROOM * settings.get("room", False))
            data = torch.randint(-3, 4, (size,), generator=torch.Generator().manual_seed(seed))
            memory = (data > 0 if dtype == torch.bool else data).to(self.device, dtype)
        if grad := settings.get("grad"):
            leaf = memory if grad in _HISTORIES else memory.as_strided(shape, strides, offset)
            leaf = self.leaves[f"tensor {seed}"] = leaf.detach().requires_grad_()
            return (
                leaf
                if grad == "leaf"
                else _HISTORIES[grad](leaf.as_strided(shape, strides, offset))
            )
        if "within" in settings:
            return memory.as_strided(shape, strides, offset)
        return memory.as_strided(shape, strides, offset).detach()

    def compile(self, model, dynamic=None, fallback=None):
        self.model = self.function = model
        self.tensors |= dict(model.named_parameters()) | dict(model.named_buffers())
        self.leaves |= dict(model.named_parameters())

    def export(self, model, examples, dynamic_shapes):
        Run.compile(self, model)
        self.is_exported = True

    def call(self, *inputs, grad=False, seed=None, reentrant=None):
        """Calls the model, under a checkpoint unless `reentrant` is None. Gives its outputs.

        A model with a `seed` returns its `model.draws` random tensors first, and takes them as
        `drawn`. A seed stands for one set of them, so the eager run gets the first that were made.
        """
        self.count += 1
        name, function = f"call {self.count}", self.function
        self.tensors |= {f"{name}, input {n}": x for n, x in enumerate(inputs)}
        if seed is not None:
            torch.manual_seed(seed)
            if self.leader:
                function = partial(function, drawn=self.leader.draws.get(seed))
        if reentrant is not None:
            function = partial(checkpoint, function, use_reentrant=reentrant)
        with torch.set_grad_enabled(grad), self.versions() as written:
            outputs = self.invoke(function, inputs)
        self.notes[f"the writes that autograd sees in {name}"] = written
        if reentrant is None:
            nodes = {y.grad_fn for y in outputs if "CompiledFunction" in str(y.grad_fn)}
            self.saved += [x for node in nodes for x in node.saved_tensors]
        if seed is not None and outputs:
            self.draws.setdefault(seed, [y.detach().clone() for y in outputs[: self.model.draws]])
        self.outputs += outputs
        self.tensors |= {f"{name}, output {n}": y for n, y in enumerate(outputs)}
        self.note(f"after {name}")
        if grad:
            self.notes[f"requires_grad after {name}"] = [y.requires_grad for y in outputs]
        return outputs

    def invoke(self, function, inputs):
        return () if self.leader and self.count in self.leader.refused else function(*inputs)

    def call_in_error(self, *inputs):
        """A last call, for which eager raises. On a GPU an assertion would end the process."""
        if self.device == "cpu":
            self.note("before the bad call")
            self.tensors, self.outputs = {}, []  # an error leaves them in no defined state
            try:
                with torch.no_grad():
                    self.function(*inputs)
                self.notes["the error of a bad call"] = "none"
            except (RuntimeError, IndexError, ValueError, DeviceAssertionError):
                self.notes["the error of a bad call"] = "raised"

    def backward(self, *tensors):
        if roots := [y for y in tensors if y.requires_grad]:
            generator = torch.Generator().manual_seed(0)
            tangents = [torch.randint(1, 4, y.shape, generator=generator).to(y) for y in roots]
            torch.autograd.backward(roots, tangents)
        for name, x in self.leaves.items():
            gradient = "none" if x.grad is None else x.grad.detach().clone()
            self.notes[f"the gradient of {name} after call {self.count}"] = gradient
        self.note(f"after the backward pass of call {self.count}")

    def note(self, when):
        for name, x in self.tensors.items():
            self.notes[f"the value of {name} {when}"] = x.detach().clone()
        pairs = list(itertools.combinations(self.tensors.items(), 2))
        self.notes[f"the sharing of memory {when}"] = {
            (a, b) for (a, x), (b, y) in pairs if _shares(x, y)
        }
        self.notes[f"the identity of tensors {when}"] = {
            (a, b) for (a, x), (b, y) in pairs if x is y
        }

    @contextmanager
    def versions(self):
        """Gives a set, which gets the names of the tensors that autograd takes for written."""
        before, written = {name: x._version for name, x in self.tensors.items()}, set()
        yield written
        written |= {name for name in before if self.tensors[name]._version != before[name]}

    def finish(self):
        """A write to each output shows which elements of the other tensors it stands for."""
        for number, y in enumerate(self.outputs):
            saved = [(x, x._version) for x in self.saved if _shares(x, y)]
            with self.versions() as written:
                y.detach().fill_(number % 2 if y.dtype == torch.bool else 100 + number)
            seen = {name for name in written if _shares(self.tensors[name], y)}
            if all(x._version != version for x, version in saved):
                seen.add("all that is saved")
            self.notes[f"the writes that autograd sees through output {number}"] = seen
        self.note("after writes to the outputs")


class Compiled(Run):
    def compile(self, model, dynamic=None, fallback="error"):
        super().compile(model)
        options = {"fallback": fallback}
        self.function = pipeline.compile(model, fullgraph=True, dynamic=dynamic, options=options)

    def export(self, model, examples, dynamic_shapes):
        super().export(model, examples, dynamic_shapes)
        major, minor = torch.cuda.get_device_capability() if self.device == "cuda" else (9, 0)
        settings = {"target": f"sm_{major}{minor}", "options": {"fallback": "error"}}
        try:
            self.function = pipeline.export(model, examples, None, dynamic_shapes, **settings)
        except Exception as ours:
            try:
                with torch.no_grad():
                    traced = torch.export.export(model, examples, dynamic_shapes=dynamic_shapes)
                    traced.run_decompositions()
            except Exception:
                raise Refusal(f"torch.export: {type(ours).__name__}: {ours}") from ours
            raise

    def invoke(self, function, inputs):
        """After its first call, which is like the examples, an exported program may refuse."""
        try:
            return function(*inputs)
        except ValueError:
            if not self.is_exported or self.count == 1:
                raise
            self.refused.add(self.count)
            return ()


class Lenient(Compiled):
    """With the default settings, under which PyTorch runs a graph that cannot be traced."""

    def compile(self, model, dynamic=None, fallback=None):
        super().compile(model, dynamic, "allow")


class Traced(Run):
    """PyTorch's tracing with no compiler. It traces each call anew, so no guard is at fault."""

    def compile(self, model, dynamic=None, fallback=None):
        super().compile(model)
        self.function = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=dynamic)

    def export(self, model, examples, dynamic_shapes):
        self.compile(model)

    def invoke(self, function, inputs):
        torch.compiler.reset()
        return function(*inputs)


def compare(scenario, device=None, runner=Compiled):
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    torch.compiler.reset()
    ours = runner(device)
    scenario(ours)
    ours.finish()
    eagers = Run(device, ours)
    scenario(eagers)
    eagers.finish()
    for name, want in eagers.notes.items():
        if detail := _difference(name, ours.notes.get(name), want):
            raise Mismatch(f"{name}\n{detail}")
    for a, b in itertools.combinations(itertools.chain(*ours.draws.values()), 2):
        if a.shape == b.shape and a.numel() >= 48 and torch.equal(a != 0, b != 0):
            raise Mismatch("the independence of random numbers\ntwo draws are the same")


def _shares(x, y):
    return x.numel() and y.numel() and x.untyped_storage() is y.untyped_storage()


def _difference(name, got, want):
    if "autograd sees" in name:  # It may see more, as a write through `.data`.
        return "; ".join(f"{missed} only in eager" for missed in sorted(want - got))
    if isinstance(want, set):  # Two objects may stand for one, but not one for two.
        pairs = got - want if "identity" in name else got ^ want
        return "; ".join(f"{p} only {'here' if p in got else 'in eager'}" for p in sorted(pairs))
    if not isinstance(want, torch.Tensor) or not isinstance(got, torch.Tensor):
        return (type(got) is not type(want) or got != want) and f"{got}, but eager has {want}"
    if got.shape == want.shape and got.dtype == want.dtype and _is_close(got, want):
        return None
    ours, eagers = (f"{x.dtype}{[*x.shape]} {x.flatten()[:12].tolist()}" for x in (got, want))
    return f"here:  {ours}\neager: {eagers}"


def _is_close(got, want):
    """A fault moves one of these small integers by far more than any order of rounding does."""
    if torch.equal(got, want):
        return True
    return want.is_floating_point() and (got - want).abs().max() <= 1e-3 + 1e-4 * want.abs().max()
