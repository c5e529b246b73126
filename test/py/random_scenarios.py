"""Hypothesis strategies for scenarios: a random model, and a sequence of things done with it.

A scenario is a script. While it is drawn, it is run eagerly after each addition, and the addition
is taken back if eager raises or its result is not defined.
"""

import math
import re
import warnings
from copy import copy
from dataclasses import dataclass, field, replace

import random_programs as basic
import scenario_steps as steps
import torch
import torch.nn.functional as F
from hypothesis import reject
from hypothesis import strategies as st
from scenario_runs import Compiled, Custom, Run, compare
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

FIRST_SIZES = {"n": 7, "m": 5}  # of the dimensions that vary; no fixed one starts with these
LARGEST, MOST_ELEMENTS = 2**17, 4096

# The steps that each kind draws as often as all the general ones together.
KINDS = {
    "gradients": (*[steps.product] * 2, steps.recomputed, steps.rounded, steps.write, steps.custom),
    "checkpoints": (steps.noise, steps.noise, steps.product, steps.recomputed),
    "buffers": (*[steps.write] * 4, *[steps.product] * 3, steps.batch_norm),
    "sizes": (steps.by_size, steps.product, *steps.GENERAL),
    "overlaps": (steps.write, steps.write, steps.product, basic.binary),
    "aliases": (
        *(steps.same, steps.same, steps.reinterpreted, steps.again, steps.constant, steps.write),
        *steps.VIEWS[:2],
    ),
    "attention": (steps.write,),
    "indices": (basic.expand, basic.cut, basic.reduce, steps.constant),
    "export": (steps.by_size, steps.by_size, steps.same, steps.write),
}


@dataclass(frozen=True, repr=False)
class Scenario:
    """Its text, run with this folder on the path, repeats the check."""

    kind: str
    text: str

    def __repr__(self):
        return f"{self.text}\ncompare(scenario)"

    def check(self, device, runner=Compiled):
        compare(_load(self.text), device, runner)


def _load(text):
    exec(compile(text, "scenario.py", "exec"), names := {"__name__": "scenario"})
    return names["scenario"]


class Undefined(Exception):
    """Eager's result depends on the order in which it reads, writes or rounds."""


def _has_negative_zero(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point() and x[x == 0].signbit().any()


class Referee(TorchDispatchMode):
    may_have_tied = False  # both zeros, of which eager picks one by its device and vector width

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if re.search(r"\.(a?max|a?min|relu|clamp)", str(op)):
            self.may_have_tied |= any(map(_has_negative_zero, args))
        if self.may_have_tied and op is torch.ops.aten.view.dtype and not args[1].is_floating_point:
            raise Undefined(op)
        if op._schema.is_mutable:
            operands = pytree.tree_leaves((args, kwargs))
            for target in pytree.tree_leaves(kwargs.get("out", args[0])):
                others = [x for x in operands if isinstance(x, torch.Tensor) and x is not target]
                if any(x.untyped_storage() is target.untyped_storage() for x in others):
                    raise Undefined(op)
        result = op(*args, **kwargs)
        if op._schema.is_mutable and "_foreach_" in str(op):  # under a mode it counts no version
            torch.autograd.graph.increment_version(args[0])
        is_new = isinstance(result, torch.Tensor) and not op.is_view and "empty" not in str(op)
        if is_new and result.is_floating_point() and not basic.largest(result) < LARGEST:
            raise Undefined(op)
        return result


class Rehearsal(Run):
    """An eager run that notes nothing, and has no checkpoint to hide a write from autograd."""

    def call(self, *inputs, reentrant=None, **settings):
        outputs = super().call(*inputs, **settings)
        held = {x.untyped_storage() for x in self.model.state_dict().values()}
        if reentrant and any(y.untyped_storage() in held for y in outputs):
            raise Undefined("a returned parameter makes eager's backward pass call itself forever")
        return outputs

    def note(self, when):
        pass


@dataclass(frozen=True)
class Input:
    shape: tuple  # of numbers and names of sizes
    layout: dict  # arguments of `Run.tensor`
    role: str  # "input", "Parameter" or "Buffer"
    bound: int | None  # of an input of indices


@dataclass(frozen=True)
class Call:
    sizes: dict
    settings: dict  # arguments of `Run.call`
    texts: dict = field(default_factory=dict)  # what to assign, other than the usual inputs
    is_bad: bool = False


class Draft(basic.Draft):
    def __init__(self, draw, kind):
        super().__init__(draw)
        self.kind, self.inputs, self.draws, self.results, self.postponed = kind, {}, [], [], None
        chances = {"gradients": 100, "checkpoints": 100, "buffers": 65, "attention": 40}
        chances |= {"aliases": 50, "indices": 0, "export": 0}
        self.trains = self.chance(chances.get(kind, 15))
        may_vary = kind in ("checkpoints", "aliases")
        varies = kind in ("sizes", "export") or (may_vary and self.chance(20))
        self.symbols = self.pick(["n"], ["n"], ["n"], ["n", "m"]) if varies else []
        self.favoured = []  # by writes
        self.calls, self.setup, self.ending = [], "compile(model)", ""
        self.scribbled = []  # between the passes, through `.data`; "yN" is the call's outputs
        self.waits = kind in ("checkpoints", "buffers", "sizes") and self.chance(50)

    def dtype(self):
        return getattr(torch, self.pick(*["float32"] * 4, "float64", "int64", "int32", "bool"))

    def evaluate(self, text):
        return eval(text, self.scope(), self.values)

    def scope(self):
        return {"torch": torch, "F": F, "checkpoint": checkpoint, "Custom": Custom, "drawn": None}

    def state(self, line):
        self.lines.append(line)
        exec(line, self.scope(), self.values)

    def assign(self, text):
        name = f"v{len(self.lines)}"
        self.state(f"{name} = {text}")
        return name

    def return_only(self, text):
        self.results.append(f"r{len(self.lines)}")
        self.lines.append(f"{self.results[-1]} = {text}")

    def is_read_only(self, x):
        held = (self.values[name] for name in self.read_only if name in self.values)
        return any(x.untyped_storage() is y.untyped_storage() for y in held)

    def new_input(self, shape, dtype, is_plain=False, is_private=False, bound=None):
        """No other step sees one that `is_private`."""
        name, layout = f"x{len(self.inputs)}", {}
        names = {FIRST_SIZES[symbol]: symbol for symbol in self.symbols}
        shape = tuple(names.get(size, size) for size in shape)
        if dtype != torch.float32:
            layout["dtype"] = dtype
        if not (is_plain or is_private) and self.chance(30):
            layout |= self.layout(shape)
        role, is_first = "input", not self.inputs
        learns = self.trains and dtype.is_floating_point and not is_private
        if not (is_first or bound or any(isinstance(size, str) for size in shape)):
            roles = ["input", "input", *["Buffer"] * (4 if self.kind == "buffers" else 1)]
            role = self.pick(*roles, *["Parameter"] * (dtype.is_floating_point and not is_private))
        if role == "input" and learns and (is_first or self.chance(50)):
            layout["grad"] = self.pick("leaf", "leaf", "computed", "made up")
        if self.kind == "overlaps":
            layout["room"] = True
        if self.kind == "checkpoints":  # a recomputation would write again
            self.read_only.add(name)
        self.inputs[name] = Input(shape, layout, role, bound)
        if not is_private:
            self.values[name] = self.value_of(name)
        return name

    def layout(self, shape):
        order = self.draw(st.permutations(range(len(shape))))
        layout = {"order": order * (order != sorted(order)), "gap": self.pick(0, 0, 1)}
        return {k: v for k, v in (layout | {"offset": self.pick(0, 0, 1, 4)}).items() if v}

    def laid_out_anew(self, name):
        layout = dict.fromkeys(("order", "gap", "offset")) | self.layout(self.inputs[name].shape)
        return self.text_of(name, FIRST_SIZES, 9, **layout)

    def value_of(self, name):
        text = self.text_of(name, FIRST_SIZES, 0, grad=None)
        return eval(text, {"torch": torch, "s": Run("cpu")})

    def text_of(self, name, sizes, number, **changes):
        given = self.inputs[name]
        shape = [sizes.get(size, size) for size in given.shape]
        words = [
            f"{key}={value if key == 'within' else repr(value)}"
            for key, value in (given.layout | changes).items()
            if value
        ]
        text = f"s.tensor({', '.join([str(shape), str(100 * number + int(name[1:])), *words])})"
        return f"{text} % {given.bound}" if given.bound else text

    def named(self, *roles):
        return [name for name, given in self.inputs.items() if given.role in roles]

    def text(self):
        arguments, state = self.named("input"), self.named("Parameter", "Buffer")
        outputs = [*self.draws, *self.results, *self.unused]
        head = ", ".join(["self", *arguments, *["drawn=None"] * bool(self.draws)])
        body = [*(f"{name} = self.{name}" for name in state), *self.lines]
        body.append(f"return ({''.join(f'{name}, ' for name in outputs).strip()})")
        script = ["model = Model()"]
        for name in state:
            value = self.text_of(name, {}, 0)
            script.append(f"model.{name} = torch.nn.{self.inputs[name].role}({value})")
        examples = "".join(f"{self.text_of(name, FIRST_SIZES, 0)}, " for name in arguments)
        script.append("s." + self.setup.replace("EXAMPLES", f"({examples.strip()})"))
        waiting = []
        for number, call in enumerate(self.calls, 1):
            made = {name: self.text_of(name, call.sizes, number) for name in arguments}
            made = {k: v for k, v in made.items() if k not in call.texts} | call.texts
            script += [f"{name} = {text}" for name, text in made.items()]
            settings = {k: v for k, v in call.settings.items() if k != "seed" or self.draws}
            words = ", ".join([*arguments, *(f"{k}={v}" for k, v in settings.items())])
            script.append(
                f"s.call_in_error({words})" if call.is_bad else f"y{number} = s.call({words})"
            )
            if settings.get("grad"):
                targets = (x.replace("yN", f"y{number}") for x in self.scribbled)
                script += [f"{x}.data.add_(1)" for x in targets]
                waiting.append(f"*y{number}{self.ending}")
                if not self.waits:
                    script.append(f"s.backward({waiting.pop()})")
        if waiting:
            script.append(f"s.backward({', '.join(waiting)})")
        return "\n".join(
            [
                "import torch, torch.nn.functional as F",
                *["from torch.export import Dim"] * (self.kind == "export"),
                *["from torch.utils.checkpoint import checkpoint"] * ("checkpoint" in str(body)),
                "from scenario_runs import Custom, compare",
                "class Model(torch.nn.Module):",
                *[f"    draws = {len(self.draws)}"] * bool(self.draws),
                f"    def forward({head}):",
                *(f"        {line}" for line in body),
                "def scenario(s):",
                *(f"    {line}" for line in script),
            ]
        )

    def rehearse(self):
        """Unlike `.data`, `.detach()` lets autograd notice a write to a tensor that it saved."""
        if any(x.numel() > MOST_ELEMENTS for x in self.values.values()):
            raise Undefined("too large")
        scenario = _load(re.sub(r"\.data\b(?! =)", ".detach()", self.text()))
        with Referee():
            scenario(Rehearsal("cpu"))

    def attempt(self, change):
        """Makes the change. If eager then fails, takes it back and gives the error."""
        before = {name: copy(value) for name, value in vars(self).items() if name != "draw"}
        try:
            change()
            self.rehearse()
        except (RuntimeError, IndexError, ValueError, Undefined) as error:
            vars(self).update(before)
            self.values = {name: self.value_of(name) for name in self.values if name[0] == "x"}
            for line in self.lines:
                if not line.startswith("r"):
                    exec(line, self.scope(), self.values)
            return error

    def take(self, step):
        def change():
            name = self.operand()
            if text := step(self, name, self.values[name]):
                self.define(text, name)

        return self.attempt(change)

    def add_call(self, sizes=FIRST_SIZES, texts=None, may_fail=False, **settings):
        """With `may_fail`, a call for which eager raises becomes the last, and must raise."""
        call = Call(sizes, {k: v for k, v in settings.items() if v is not None}, texts or {})
        at = sum(not other.is_bad for other in self.calls)
        error = self.attempt(lambda: self.calls.insert(at, call))
        # Integer division by zero is an error on the CPU alone.
        if may_fail and error and not isinstance(error, Undefined) and "ZeroDiv" not in str(error):
            self.calls[at:] = [replace(call, is_bad=True)]

    def other_sizes(self, *choices):
        return FIRST_SIZES | {symbol: self.pick(*choices) for symbol in self.symbols}

    def overlapping(self):
        """The text of an input that lies in the memory of another tensor."""
        name = self.pick(*self.named("input"))
        mine = self.inputs[name]
        hosts = [
            other
            for other, given in self.inputs.items()
            if other != name and given.layout.get("dtype") == mine.layout.get("dtype")
        ]
        if not hosts:
            return {}
        host = self.inputs[other := self.pick(*hosts)]
        other = other if host.role == "input" else f"model.{other}"
        if host.shape == mine.shape and self.chance(50):
            return {name: other + self.pick(".detach()", "[:]", "")}
        offset = self.pick(mine.layout.get("offset"), 1, 2, 600)
        changes = {"offset": offset, "room": None, "grad": None}
        within = other + ".detach()" * (host.role == "Parameter")
        return {name: self.text_of(name, FIRST_SIZES, 0, within=within, **changes)}


def _first_calls(d):
    """Those that every step of the model has to suit."""
    grad = d.trains or None
    if d.kind == "checkpoints":
        d.add_call(grad=True, seed=1, reentrant=(reentrant := d.pick(None, True, False)))
        if d.symbols or d.chance(30):
            d.add_call(d.other_sizes(4, 8, 9), grad=True, seed=2, reentrant=reentrant)
        if reentrant is None and d.chance(70):
            d.add_call(seed=1)
        return
    d.add_call(grad=grad)
    if d.symbols:
        d.add_call(d.other_sizes(4, 3, 8, 9, 12), grad=grad)
    elif d.kind in ("buffers", "aliases"):
        d.add_call(grad=grad)


def _later_calls(d):
    grad = d.trains or None
    if d.kind in ("aliases", "buffers") and not d.trains and d.named("Parameter", "Buffer"):
        name = d.pick(*d.named("Parameter", "Buffer"))
        d.add_call(texts={f"model.{name}.data": d.laid_out_anew(name)})
    elif d.kind == "sizes":
        d.setup = f"compile(model, dynamic={d.pick(True, True, None)})"
        d.add_call(d.other_sizes(6, 2, 16, 33, 130, 1, 0), grad=grad if d.chance(80) else None)
    elif d.trains and d.kind == "buffers" and d.named("Parameter") and d.chance(50):
        weight, was_frozen = f"model.{d.pick(*d.named('Parameter'))}.requires_grad", d.chance(70)
        calls = [replace(c, texts={weight: n == was_frozen}) for n, c in enumerate(d.calls)]
        d.attempt(lambda: setattr(d, "calls", calls))
    elif d.kind == "overlaps":
        for _ in range(d.pick(1, 1, 2)):
            if texts := d.overlapping():
                d.add_call(texts=texts, grad=grad)
        if d.chance(25):
            d.calls.reverse()
    elif d.kind == "indices":
        for name, given in d.inputs.items():
            if given.bound:
                value = d.pick(given.bound, -1, -given.bound - 1, given.bound + 5, 2**32)
                texts = {name: d.text_of(name, {}, 2)}
                texts[f"{name}.view(-1)[{d.between(0, math.prod(given.shape) - 1)}]"] = value
                d.add_call(texts=texts, may_fail=True)
    elif d.kind == "export":
        least, is_named = d.pick(0, 0, 1, 2), d.chance(35)
        dims = {
            symbol: f"Dim({symbol!r}, min={least}, max=16)" if is_named else "Dim.AUTO"
            for symbol in d.symbols
        }
        shapes = [enumerate(d.inputs[name].shape) for name in d.named("input")]
        specs = [", ".join(f"{at}: {dims[n]}" for at, n in shape if n in dims) for shape in shapes]
        d.setup = f"export(model, EXAMPLES, [{', '.join('{' + spec + '}' for spec in specs)}])"
        if d.chance(40):
            name = d.pick(*d.named("input"))
            d.add_call(texts={name: d.laid_out_anew(name)})
        if d.chance(15) and (texts := d.overlapping()):
            d.add_call(texts=texts)
        for size in (16, 2, 0, 1):
            d.add_call(d.other_sizes(size, size, 3), may_fail=True)


@st.composite
def _steps(draw, d):
    """Whether to go on. As a strategy of its own, a step is a unit that shrinking deletes."""
    if draw(st.sampled_from(range(100))) < (45 if len(d.lines) > 2 else 1):
        return False
    d.take(d.pick(*(KINDS[d.kind] if d.chance(50) else steps.GENERAL)))
    if d.postponed and d.chance(40):
        _attend(d)
    return True


def _attend(d):
    text, d.postponed = d.postponed, None
    d.attempt(lambda: d.return_only(text))


@st.composite
def scenarios(draw, kind):
    d = Draft(draw, kind)
    shape = [d.pick(4, 3, 2, 8, 1, 6) for _ in range(d.pick(2, 1, 2, 3) - len(d.symbols))]
    for symbol in d.symbols:
        shape.insert(d.pick(0, 0, len(shape)), FIRST_SIZES[symbol])
    with warnings.catch_warnings(), torch.random.fork_rng([]):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        d.new_input(shape, torch.float32 if d.trains or d.chance(70) else d.dtype())
        if kind in ("overlaps", "buffers"):
            other = d.new_input(shape[d.pick(0, 0, -1) :], d.values["x0"].dtype)
            d.favoured = [other, other, "x0"]
            d.values["x0"] = d.values.pop("x0")  # the first step starts from the latest value
        _first_calls(d)
        if kind == "attention":
            d.take(steps.attention)
        for _ in range(8):
            if len(d.lines) >= 6 or not draw(_steps(d)):
                break
        if d.postponed:
            _attend(d)
        for name in ("x0", "x1") * (kind == "overlaps"):  # a read after all the writes
            if d.chance(60):
                d.attempt(lambda name=name: d.return_only(f"{name}.flip(-1)"))
        if kind == "indices":
            d.take(steps.lookup)
        if kind == "checkpoints" and not d.draws:
            d.take(steps.noise)
        for name in list(d.values):
            if d.chance(30 if kind in ("aliases", "export") else 8):
                d.attempt(lambda name=name: d.unused.append(name))
        if d.trains and d.chance(25):  # a loss of some of the outputs, or of a written input too
            ending = d.pick("[-1:]", "[:1]", *[", x0"] * (not d.waits))
            d.attempt(lambda: setattr(d, "ending", ending))
        _later_calls(d)
        # Only a backward pass from all the outputs shows the rehearsal all that eager saves.
        if d.trains and kind != "checkpoints" and not d.ending and d.chance(50):
            state = [f"model.{name}" for name in d.named("Parameter", "Buffer")]
            for target in (*d.named("input"), *state, "yN[0]", "yN[-1]"):
                d.attempt(lambda target=target: d.scribbled.append(target))
        # PyTorch runs `as_strided_scatter`, `set_`, and the remainder by a size of 0.
        is_empty = any(0 in call.sizes.values() for call in d.calls)
        if kind != "export" and (kind == "overlaps" or ".data =" in str(d.lines) or is_empty):
            d.setup = f'{d.setup[:-1]}, fallback="allow")'
        try:
            _load(d.text())(Run("cpu"))
        except RuntimeError:  # under a checkpoint, which the rehearsals leave out
            reject()
    if not d.lines or not d.calls:
        reject()
    return Scenario(kind, d.text())
