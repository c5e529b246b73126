"""Hypothesis strategies for programs of views, pads, products, reductions, gathers and updates.

A program is run eagerly while it is drawn, so each step fits the values before it. The data stay
small integers with no negative zero, so every order of summation gives the same bits. In each
choice the first alternative is the simplest, and is what a failure shrinks to.
"""

import math
from contextlib import suppress
from dataclasses import dataclass
from random import Random

import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, Phase, find, settings
from hypothesis import strategies as st
from hypothesis.errors import NoSuchExample

SIZES = (2, 1, 3, 4, 5, 6, 7, 8, 9, 12, 16, 17, 24, 33, 64, 65, 130)
LONG_SIZES = (257, 520, 768, 1024, 1025, 2049, 4100, 9001, 16385, 32769, 40000)
DTYPES = ("float32", "float32", "bfloat16", "float16", "float64", "int64", "int32", "int8", "bool")
MOST_ELEMENTS, MOST_IN_LONG_ROWS = 20_000, 130_000  # of the first input
MOST_DIMS, MOST_STEPS = 5, 9
LARGEST = 60  # the sum of two such values is exact in every dtype


def tensor(shape, strides, offset, dtype, dynamic=(), seed=0, device="cpu"):
    extent = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides))
    data = torch.randint(-3, 4, (offset + extent,), generator=torch.Generator().manual_seed(seed))
    data = data > 0 if dtype == torch.bool else data
    result = data.to(device, dtype).as_strided(shape, strides, offset)
    for dim in dynamic:
        torch._dynamo.maybe_mark_dynamic(result, dim)
    return result


@dataclass(frozen=True, repr=False)
class Program:
    """Its text, run with this folder on the path, repeats the check."""

    inputs: tuple  # a name and the arguments of `tensor`, for each
    lines: tuple
    schedule: int
    kind = "inference"

    def __repr__(self):
        names = ", ".join(name for name, _ in self.inputs)
        options = {"schedule": self.schedule, "products": "generate"}
        return "\n".join(
            [
                "import torch, torch.nn.functional as F",
                "from helpers import check",
                "from random_programs import tensor",
                f"def program({names}):",
                *(f"    {line}" for line in self.lines),
                'device = globals().get("device", "cuda" if torch.cuda.is_available() else "cpu")',
                *(f"{name} = tensor({layout}, device=device)" for name, layout in self.inputs),
                f'check(program, {names}, exact=True, fallback="error", options={options})',
            ]
        )

    def check(self, device):
        torch.compiler.reset()
        exec(compile(repr(self), "program.py", "exec"), {"device": device})


class Draft:
    """A program so far, with the eager value of each name."""

    def __init__(self, draw):
        self.draw, self.inputs, self.lines = draw, [], []
        self.values, self.unused = {}, []
        self.read_only = set()  # those whose elements may share memory
        self.is_dynamic = self.chance(12)

    def pick(self, *choices):
        return choices[self.between(0, len(choices) - 1)]

    def between(self, low, high):
        return self.draw(st.sampled_from(range(low, high + 1)))

    def chance(self, percent):
        return self.between(0, 99) >= 100 - percent

    def dtype(self):
        return getattr(torch, self.pick(*DTYPES))

    def dim(self, x):
        return x.ndim - 1 - self.between(0, x.ndim - 1)

    def dims(self, x):
        return sorted({self.dim(x) for _ in range(self.pick(1, 1, 2, 3))})

    def evaluate(self, text):
        return eval(text, {"torch": torch, "F": F}, self.values)

    def new_input(self, shape, dtype):
        """Perhaps permuted, with gaps, expanded, or off its alignment."""
        name, dims = f"x{len(self.inputs)}", list(range(len(shape)))
        order = self.draw(st.permutations(dims)) if self.chance(30) else dims
        strides, extent = [0] * len(shape), 2 if self.chance(5) else 1
        for dim in reversed(order):
            if self.chance(5):
                self.read_only.add(name)
                continue
            strides[dim] = extent
            extent *= max(shape[dim], 1) + (self.pick(1, 8) if self.chance(10) else 0)
        layout = f"{list(shape)}, {strides}, offset={self.pick(0, 0, 0, 1, 3, 8)}, dtype={dtype}"
        if self.is_dynamic:
            layout += f", dynamic={[dim for dim in dims if not self.chance(35)]}"
        layout += f", seed={len(self.inputs)}"
        self.inputs.append((name, layout))
        self.values[name] = eval(f"tensor({layout})")
        return name

    def operand(self):
        """Mostly the latest value, which makes chains; else any, which makes shared work."""
        names = [name for name in reversed(self.values) if self.values[name].ndim]
        return self.pick(*names) if self.chance(35) else names[0]

    def partner(self, x, broadcasts=False, dtype=None):
        """An earlier value or a new input, with the shape of `x` or one that broadcasts to it."""

        def fits(y):
            pairs = zip(reversed(x.shape), reversed(y.shape))
            smaller = y.ndim <= x.ndim and all(theirs in (1, ours) for ours, theirs in pairs)
            return y is not x and (smaller if broadcasts else y.shape == x.shape)

        names = [name for name, y in reversed(self.values.items()) if fits(y)]
        if names and not self.chance(25):
            name = self.pick(*names)
        else:
            shape = x.shape
            if broadcasts and self.chance(60):
                shape = [self.pick(size, size, 1) for size in shape[self.between(0, x.ndim - 1) :]]
            name = self.new_input(shape, self.dtype() if self.chance(20) else x.dtype)
        self.use(name)
        return name if dtype in (None, self.values[name].dtype) else f"{name}.to({dtype})"

    def use(self, name):
        self.unused = [other for other in self.unused if other != name]

    def define(self, text, source):
        result = self.evaluate(text)
        if result.ndim > MOST_DIMS or result.numel() > 2 * MOST_IN_LONG_ROWS:
            return None
        if largest(result) > LARGEST:
            text = f"({text}) % 7 - 3"
            result = self.evaluate(text)
        name = f"v{len(self.lines)}"
        is_view = result.untyped_storage() is self.values[source].untyped_storage()
        if is_view and (source in self.read_only or ".expand(" in text or ".unfold(" in text):
            self.read_only.add(name)
        self.lines.append(f"{name} = {text}")
        self.values[name] = result
        self.use(source)
        self.unused.append(name)
        return name


def largest(x):
    return x.double().abs().max().item() if x.numel() else 0


def as_number(a, x):
    return f"{a}.int()" if x.dtype == torch.bool else a


def _summable(a, x, terms):
    """Widened where a partial sum might be rounded."""
    is_narrow = x.dtype in (torch.bfloat16, torch.float16)
    return f"{a}.float()" if is_narrow and largest(x) * terms > 256 else a


def subscript(dim, text):
    return f"[{':, ' * dim}{text}]"


# Each step takes the draft, and an operand's name and value. It gives an expression, or None if it
# does not apply.


def pointwise(d, a, x):
    a = as_number(a, x)
    return d.pick(f"{a} + 1", f"1 - {a}", f"{a}.abs()", f"{a} > 0", f"{a}.to({d.dtype()})")


def binary(d, a, x):
    b = d.partner(x, broadcasts=True)
    a, b = as_number(a, x), as_number(b, d.values[b])
    forms = "{} + {}", "{} - {}", "torch.maximum({}, {})", "{} * {}.clamp(-2, 2) + 1", "{} < {}"
    return d.pick(*forms, "torch.where({1} > 0, {0}, {1})").format(a, b)


def cut(d, a, x):
    dim = d.dim(x)
    size = x.shape[dim]
    start, stop = d.pick("", 1, 2, size // 2, -3), d.pick("", "", -1, size // 2 + 1, size + 2)
    if not range(size)[start or None : stop or None] and not d.chance(10):
        start = stop = ""
    return a + subscript(dim, f"{start}:{stop}:{d.pick(1, 1, 2, 3)}")


def select(d, a, x):
    dim = d.dim(x)
    if size := x.shape[dim]:
        return f"{a}.select({dim}, {d.pick(0, -1, size // 2)})"


def permute(d, a, x):
    if x.ndim > 1:
        order = d.draw(st.permutations(range(x.ndim)))
        return f"{a}.permute({order[::-1] if order == sorted(order) else order})"


def diagonal(d, a, x):
    if x.ndim > 1:
        first, second, *_ = d.draw(st.permutations(range(x.ndim)))
        return f"{a}.diagonal({d.pick(0, 0, 1, -1, 2)}, {first}, {second})"


def reshape(d, a, x):
    dim = d.dim(x)
    last = min(dim + d.pick(1, 0, 2), x.ndim - 1)
    size = math.prod(x.shape[dim : last + 1])
    text = f"{a}.flatten({dim}, {last})" if last > dim else a
    factors = [n for n in range(2, min(size, 257)) if size % n == 0]
    if factors and (last == dim or d.chance(70)):
        return f"{text}.unflatten({dim}, (-1, {d.pick(*factors)}))"
    return text if last > dim else f"{a}.unsqueeze({dim})"


def expand(d, a, x):
    dim, sizes = d.between(0, x.ndim), [-1] * x.ndim
    sizes.insert(dim, d.pick(2, 3, 5, 8, 17))
    return f"{a}.unsqueeze({dim}).expand({sizes})"


def unfold(d, a, x):
    dim = d.dim(x)
    if size := x.shape[dim]:
        return f"{a}.unfold({dim}, {min(size, d.pick(2, 1, 3, 4, 9))}, {d.pick(1, 2, 3, 4)})"


def rearrange(d, a, x):
    kind = d.pick("flip", "flip", "roll", "contiguous")
    if kind == "roll":
        return f"{a}.roll({d.pick(1, -1, 2, 5)}, {d.dim(x)})"
    return f"{a}.flip({d.dims(x)})" if kind == "flip" else f"{a}.contiguous()"


def pad(d, a, x):
    mode = d.pick("constant", "constant", "reflect", "replicate")
    # CUDA's kernels for the other modes give leading dimensions to a grid that has limits.
    if mode == "constant" or x.ndim == 1 or not x.numel() or max(x.shape[:-1]) > 65535:
        mode, count = "constant", d.between(1, min(x.ndim, 3))
    else:
        count = d.between(max(1, x.ndim - 2), min(x.ndim - 1, 3))
    amounts = []
    for size in reversed(x.shape[-count:]):
        least, most = -(max(size - 1, 0) // 2), size - 1 if mode == "reflect" else 8
        amounts += [min(max(d.pick(1, 0, 2, 3, 8, -1, -2), least), most) for _ in range(2)]
    if mode == "constant":
        return f"F.pad({a}, {amounts}, value={d.pick(0, 1)})"
    return f"F.pad({as_number(a, x)}, {amounts}, {mode!r})"


def cat(d, a, x):
    dim, pieces = d.dim(x), [a]
    for _ in range(d.pick(1, 1, 2, 3)):
        piece = d.partner(x) if d.chance(60) else a
        pieces.append(piece + (subscript(dim, d.pick("1:", "::2", ":1")) if d.chance(40) else ""))
    return f"torch.cat([{', '.join(pieces)}], {dim})"


def reduce(d, a, x, keepdim=False):
    kind, dims = d.pick("sum", "sum", "sum", "amax", "amin", "argmax", "any"), d.dims(x)
    keepdim, terms = keepdim or d.chance(40), math.prod(x.shape[dim] for dim in dims)
    if kind == "any":
        return f"({a} > {d.pick(0, 2)}).any({dims}, {keepdim})"
    if kind == "sum" or not terms:
        return f"{_summable(a, x, terms)}.sum({dims}, {keepdim})"
    if kind == "argmax":
        return f"{as_number(a, x)}.argmax({dims[-1]}, {keepdim})"
    return f"{a}.{kind}({dims}, {keepdim})"


def centre(d, a, x):
    """Reads a row again after reducing it, as softmax does."""
    if x.dtype in (torch.bfloat16, torch.float16, torch.bool):
        a, x = f"{a}.float()", x.float()
    return f"{a} + {reduce(d, a, x, True)}"


def matmul(d, a, x):
    """On either side, with an earlier value or a new input, so that prologues are drawn too."""
    if x.ndim < 2:
        return None
    is_narrow = x.dtype in (torch.bfloat16, torch.float16) and largest(x) * 3 * x.shape[-1] <= 256
    dtype, width = x.dtype if is_narrow else torch.float32, d.pick(*SIZES)
    if d.chance(25) and x.numel() * x.shape[-2] <= MOST_IN_LONG_ROWS * x.shape[-1]:
        return f"{a}.float() @ {d.partner(x)}.float().clamp(-3, 3).mT + 0"
    if (
        x.numel() * width > MOST_IN_LONG_ROWS * x.shape[-1]
        or x.shape[-1] * width > MOST_IN_LONG_ROWS
    ):
        return None
    batch = x.shape[:-2] if d.chance(30) and x.numel() * width < MOST_IN_LONG_ROWS else ()
    weight = d.new_input([*batch, x.shape[-1], width], d.dtype() if d.chance(30) else dtype)
    sides = f"{a}.to({dtype})", f"{weight}.to({dtype})"
    return "{1}.mT @ {0}.mT + 0".format(*sides) if d.chance(30) else "{} @ {} + 0".format(*sides)


def _weights(d, x, width):
    """Plain, or two to a byte."""
    depth = x.shape[-1]
    if depth % 2 or not d.chance(30):
        return d.new_input([width, depth], x.dtype)
    packed = d.new_input([width, depth // 2], torch.int8)
    return f"torch.stack(({packed} & 3, {packed} >> 1), -1).flatten(1)"


def layer(d, a, x):
    """Products as a decoder has them: after a norm, with siblings, or with columns in pairs."""
    unit = d.pick(2, 4, 16, 32, 48)
    if x.ndim != 2 or not x.numel() or max(x.shape) * unit * 4 > MOST_IN_LONG_ROWS:
        return None
    is_narrow = x.dtype in (torch.bfloat16, torch.float16) and x.shape[-1] <= 16
    dtype, rows = x.dtype if is_narrow else torch.float32, d.pick("", "[:1]", "[:5]")
    left = f"{a}{rows}.to({dtype}).clamp(-2, 2)"
    if d.chance(40):
        left = f"({left} - {left}.amax(1, True))"

    def times(width):
        return f"({left} @ {_weights(d, x, width)}.to({dtype}).T).float()"

    first = d.define(f"{times(unit * 2)} + 0", a)
    if not first:
        return None
    d.use(first)
    halves = f"{first}[:, :{unit}]", f"{first}[:, {unit}:]"
    one, other = d.pick(halves, (f"{first}[:, ::2]", f"{first}[:, 1::2]"))
    if d.chance(50):
        d.define(f"{times(unit * d.pick(2, 1, 4))} + 1", a)
    return d.pick(
        f"{one} * {other} + 1",
        f"{first} + torch.cat((1 - {other}, {one}), 1)",
        f"torch.stack(({one} - {other}, {one} + {other}), -1)",
    )


def scan(d, a, x):
    dim = d.dim(x)
    if d.chance(20):
        return f"{as_number(a, x)}.cummax({dim})[{d.pick(0, 1)}]"
    return f"{_summable(a, x, x.shape[dim])}.cumsum({dim})"


def _positions(d, like, a, dim):
    return f"{d.partner(like, dtype=torch.int64)} * 37 % {a}.shape[{dim}]"


def gather(d, a, x):
    dim = d.dim(x)
    if not x.shape[dim]:
        return None
    kind = d.pick("gather", "index_select", "negative")
    if kind == "gather":
        return f"{a}.gather({dim}, {_positions(d, x, a, dim)})"
    index = _positions(d, torch.empty(d.pick(*SIZES), dtype=torch.int64), a, dim)
    if kind == "index_select":
        return f"{a}.index_select({dim}, {index})"
    return a + subscript(dim, f"{index} - {d.pick(min(2, x.shape[dim]), f'{a}.shape[{dim}]')}")


def scatter_add(d, a, x):
    dim = d.dim(x)
    if not x.shape[dim]:
        return None
    source = d.partner(x, dtype=x.dtype)
    is_narrow = x.dtype in (torch.bfloat16, torch.float16)
    if is_narrow and largest(x) + largest(d.evaluate(source)) * x.shape[dim] > 256:
        a, source = f"{a}.float()", f"{source}.float()"
    return f"{a}.scatter_add({dim}, {_positions(d, x, a, dim)}, {source})"


def update(d, a, x):
    """Adds a statement, and so defines nothing."""
    if a in d.read_only:
        return
    target = d.pick(lambda *_: a, cut, cut, select, diagonal, permute)(d, a, x) or a
    view = d.evaluate(target)
    kind = d.pick("fill_", "copy_", "add_", "add_", "masked_fill_") if view.ndim else "fill_"
    if kind == "fill_":
        arguments = "1"
    elif kind == "masked_fill_":
        arguments = f"{d.partner(view, True)} > 0, 1"
    else:
        if d.chance(30):
            arguments = f"{target}.flip({d.dims(view)})"
        else:
            arguments = d.partner(view, True, x.dtype)
            if d.evaluate(arguments).untyped_storage() is x.untyped_storage():
                arguments += ".clone()"
        if largest(view) + largest(d.evaluate(arguments)) > LARGEST:
            kind = "copy_"
    d.lines.append(f"{target}.{kind}({arguments})")
    d.evaluate(d.lines[-1])
    if a not in d.unused and not a.startswith("x"):
        d.unused.append(a)


STEPS = (
    *(pointwise, binary, binary, binary, cut, cut, select, permute, permute, diagonal),
    *(reshape, reshape, expand, unfold, rearrange, rearrange, pad, pad, cat, cat),
    *(reduce, reduce, reduce, reduce, centre, centre, scan, gather, gather, scatter_add),
    *(update, update, update, matmul, matmul, matmul, layer, layer),
)


@st.composite
def shapes(draw):
    shape = [draw(st.sampled_from(SIZES)) for _ in range(draw(st.sampled_from((1, 2, 2, 3, 3, 4))))]
    kind = draw(st.sampled_from(["short"] * 26 + ["long"] * 6 + ["empty"] + ["image"] * 4))
    if kind == "image":  # whose dimensions of size 1 make its memory format ambiguous
        return [
            draw(st.sampled_from((2, 1, 1, 3))) for _ in range(draw(st.sampled_from((4, 4, 5))))
        ]
    special = [] if kind == "short" else [draw(st.sampled_from(LONG_SIZES)) * (kind == "long")]
    shape = shape[len(special) :]
    while math.prod(shape + special) > (MOST_IN_LONG_ROWS if special else MOST_ELEMENTS):
        shape[shape.index(max(shape))] //= 2
    at = draw(st.sampled_from([len(shape), *range(len(shape) + 1)]))
    return shape[:at] + special + shape[at:]


@st.composite
def _steps(draw, draft):
    """Whether a step was added. As a strategy of its own, it is a unit that shrinking deletes."""
    if draw(st.sampled_from(range(100))) < (20 if len(draft.lines) > 2 else 1):
        return False
    name = draft.operand()
    if text := draft.pick(*STEPS)(draft, name, draft.values[name]):
        draft.define(text, name)
    return True


@st.composite
def programs(draw):
    draft = Draft(draw)
    draft.new_input(draw(shapes()), draft.dtype())
    while len(draft.lines) < MOST_STEPS and draw(_steps(draft)):
        pass
    shared = [name for name in draft.values if name[0] == "v" and name not in draft.unused]
    outputs = draft.unused + [name for name in shared if draft.chance(15)]
    lines = *draft.lines, f"return [{', '.join(outputs)}]"
    return Program(tuple(draft.inputs), lines, draft.between(1, 7) if draft.chance(30) else 0)


def search(seed, fails, shrink=False, strategy=programs):
    """Calls `fails` with one program for this seed, and returns it if it fails, perhaps shrunk.

    A long run of Hypothesis spends most of its examples on mutations of earlier ones. So each
    program has a run of its own, of which the first example, always the simplest, is passed over.
    """
    verdicts = {}

    def condition(program):
        if program not in verdicts:
            verdicts[program] = bool(verdicts) and fails(program)
        return verdicts[program]

    limits = settings(
        max_examples=2,
        database=None,
        deadline=None,
        derandomize=False,  # `seed` decides
        phases=[Phase.generate, Phase.shrink] if shrink else [Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    with suppress(NoSuchExample):
        return find(strategy(), condition, settings=limits, random=Random(seed))


def drawn(seed, strategy=programs):
    """The program for a seed."""
    seen = []
    search(seed, seen.append, strategy=strategy)
    return seen[0]
