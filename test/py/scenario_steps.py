"""The steps that scenarios have besides those of `random_programs`.

A step need not know whether it is valid. It is taken back if eager cannot run the scenario with it.
A result that is rounded is only returned, so no comparison or index ever depends on a last bit.
"""

import re

import random_programs as basic
import torch
from random_programs import as_number, subscript

VIEWS = (basic.cut, basic.select, basic.permute, basic.diagonal)


def _real(a, x):
    return a if x.is_floating_point() else f"{a}.float()"


def same(d, a, x):
    """Ops that give their operand, all of its memory or a copy, some of them by its strides."""
    forms = ["{}.detach()", "{}.detach()", "{}.contiguous()", "{}[...]", "{0}.view_as({0})"]
    forms += ["{}.clone().transpose_(0, -1)"]
    forms += ["{}.clone()", "{}.reshape(-1)", "{}.float()", "{0}.expand_as({0})", "{} * 1"]
    forms += ["{}.split(2, -1)[0]", "{}.unbind(0)[-1]", "{} + 0", "F.pad({}, [0, 0])"]
    return d.pick(*forms, "F.dropout({}, 0.5, training=False)", "torch.cat([{}])").format(a)


def twins(d, a, x):
    """Two outputs in one place, of which only one has a gradient."""
    if view := d.pick(*VIEWS)(d, a, x):
        d.evaluate(view)
        d.return_only(view)
        d.return_only(d.pick(f"{view}.detach()", view.replace(a, f"{a}.detach()", 1)))


def reinterpreted(d, a, x):
    """A view in another dtype. Integers are only returned, since they show the sign of a zero."""
    if x.dtype != torch.float32 or x.shape[-1] == 1:  # whose stride tracing may misstate
        return None
    pairs = f"torch.view_as_complex({a}.unflatten(-1, (-1, 2)))"
    if d.chance(50):
        text = d.pick(f"{a}.view(torch.int32)", f"{a}.view(torch.uint8)", pairs)
        d.evaluate(text)
        return d.return_only(text)
    forms = f"torch.view_as_real({pairs})", f"torch.view_as_real({pairs} * {pairs})"
    return d.pick(f"{a}.view(torch.int16).view(torch.float32)", *forms, f"{pairs}.imag")


def again(d, a, x):
    """An earlier expression, whose two results a compiler might merge."""
    texts = [m[1] for line in d.lines if (m := re.fullmatch(r"(?:v\d+) = (.*)", line))]
    if texts := [text for text in texts if not re.search(r"drawn|checkpoint|_\(", text)]:
        d.unused.append(d.assign(d.pick(*texts)))


def constant(d, a, x):
    forms = "torch.zeros_like({})", "torch.ones_like({})", "{0}.new_zeros({0}.shape)"
    d.unused.append(d.assign(d.pick(*forms).format(a)))


def product(d, a, x):
    """Its gradient needs the values of its operands."""
    b = d.partner(x, broadcasts=True)
    a, b = as_number(a, x), as_number(b, d.values[b])
    return d.pick("{} * {}", "{} * ({} + 1)", "({} + {}).relu()", "({} - {}).square()").format(a, b)


def linear(d, a, x):
    if x.is_floating_point():
        width = d.pick(4, 3, 8)
        bias = f", {d.new_input([width], x.dtype)}" if d.chance(50) else ""
        return f"F.linear({a}, {d.new_input([width, x.shape[-1]], x.dtype)}{bias})"


def by_size(d, a, x):
    """Results that depend on a size in ways other than their shape."""
    dim, a = d.dim(x), as_number(a, x)
    size = f"{a}.shape[{dim}]"
    return d.pick(
        f"{a} + {size}",
        f"{a}.squeeze({dim})",
        a + subscript(dim, d.pick(":2", "-2:", "1", "-1", ":1")),
        f"{a} + 1 if {size} {d.pick('> 1', '== 1', '> 0', '% 2')} else {a} - 1",
        f"{a}.chunk(2, {dim})[{d.pick(0, -1)}]",
        f"{a}.sum({dim})",
    )


def write(d, a, x):
    """To a value or an input, whole or through a view, in one of the ways that there are."""
    if d.chance(60):
        a = d.pick(*d.favoured or [name for name in d.values if name[0] == "x"])
        x = d.values[a]
    if d.is_read_only(x) or x.dtype == torch.bool or not x.ndim:
        return
    target = (d.pick(*VIEWS)(d, a, x) if d.chance(35) else None) or a
    if d.chance(30):
        ways = "{}.data", "{}.detach()", "F.dropout({}, 0.5, training=False)", "{}.contiguous()"
        target = d.pick(*ways).format(target)
    view = d.evaluate(target)
    forms = ["{}.add_(1)", "{}.mul_(2)", "{}.relu_()", "{}.clamp_(-1, 2)", "{}.abs_()"]
    forms += ["torch._foreach_add_([{}], 1)", "torch._foreach_neg_([{}])"]
    source = ""
    if view.ndim and d.chance(55):
        source = d.partner(view, True, x.dtype)
        forms = ["{}.add_({})", "{}.mul_({})", "{}.copy_({})", "{}[...] = {}", "{}.sub_({} * 2)"]
        forms += ["torch._foreach_add_([{}], [{}])", "torch.add({1}, {0}, out={0})"]
        forms += ["{}.masked_fill_({} > 0, 2)", "torch.ops.scenario.add_into({}, {})"]
        if d.chance(15):
            source = d.partner(view, dtype=x.dtype)
            forms = ["{0}.scatter_add_(-1, {1}.long() % {0}.shape[-1], {1})", "{0}[{1} > 0] = 2"]
            forms += ["{0}.data = {1} + 1"] * (target == a and not d.trains and d.kind != "export")
    text = d.pick(*forms).format(target, source)
    if d.chance(15):
        d.state(f"with torch.no_grad(): {text}")
    elif text.startswith(target + ".") and " = " not in text and d.chance(40):
        d.unused.append(d.assign(text))
    else:
        d.state(text)
    if a not in d.unused and a[0] != "x":
        d.unused.append(a)


def rounded(d, a, x):
    a = _real(a, x)
    forms = "{}.sin()", "{}.tanh()", "F.silu({})", "{}.softmax(-1)", "{}.mean(-1)"
    d.return_only(d.pick(*forms, "F.layer_norm({0}, {0}.shape[-1:], eps=1.0)").format(a))


def batch_norm(d, a, x):
    """Eager's gradient on the CPU is wrong where a size of 1 obscures a channels-last layout."""
    is_obscure = x.ndim > 3 and 1 in x.shape and not x.is_contiguous()
    if x.ndim > 1 and x.dtype == torch.float32 and not is_obscure:
        mean, variance = (d.new_input([x.shape[1]], x.dtype, is_private=True) for _ in range(2))
        d.return_only(f"F.batch_norm({a}, {mean}, {variance}, training=True, eps=1.0)")


def attention(d, a, x):
    """Makes the operands now and attends later, so that other steps can come between."""
    groups, length = d.pick(2, 2, 1), d.pick(4, 8)
    shapes = [[1, heads, length, 8] for heads in (2 * groups, 2, 2)]
    operands = [d.new_input(shape, torch.float32, is_plain=True) for shape in shapes]
    if d.chance(30):
        operands[1] = d.assign(f"{operands[1]} + 1")
    d.favoured = operands[1:]
    texts = [f"{name}.repeat_interleave(2, 1)" for name in operands[1:] if groups > 1]
    if groups == 1 or d.chance(30):
        texts.append(f"torch.zeros({length}, {length}, device={a}.device)")
    del operands[1 : 1 + 2 * (groups > 1)]
    operands += map(d.assign, texts)
    d.favoured += operands[-1:] * 2
    d.postponed = f"F.scaled_dot_product_attention({', '.join(operands)}, scale=1 / 64)"


def _checkpointed(d, text):
    names = sorted(set(re.findall(r"\b[xv]\d+\b", text)))
    d.read_only.update(names)  # or eager would recompute from other values
    names, pick = ", ".join(names), ""
    if d.chance(30):  # with a second result, which nothing uses
        text, pick = f"({text}, {d.pick(*names.split(', '))} * 2)", "[0]"
    return f"checkpoint(lambda {names}: {text}, {names}, use_reentrant={d.chance(40)}){pick}"


def recomputed(d, a, x):
    step = d.pick(product, product, linear, basic.binary, basic.centre, basic.gather)
    if x.is_floating_point() and (text := step(d, a, x)):
        d.read_only.add(f"v{len(d.lines)}")
        return _checkpointed(d, d.pick("({}).abs()", "({}).square()", "({}).relu()").format(text))


def custom(d, a, x):
    alike = [name for name, y in d.values.items() if (y.shape, y.dtype) == (x.shape, x.dtype)]
    if x.is_floating_point():
        ending = d.pick(None, "add_", "to")
        return f"Custom.apply({a}, {d.pick(*alike)}, {ending!r})[{d.pick(0, 0, 1)}]"


def noise(d, a, x):
    """The eager run takes it from `drawn`. Dropout of odd numbers shows its whole mask."""
    a, given = _real(a, x), f"drawn[{len(d.draws)}]"
    if d.chance(10):
        return d.state(f"F.dropout({a}, 0.5)")  # which nothing uses
    if d.chance(75):
        p, odd = d.pick(0.5, 0.5, 0.5, 0.75), f"({a} * 2 + 1)"
        text = f"F.dropout({odd}, {p}) if drawn is None else {odd} * ({given} != 0) / {1 - p}"
        text = _checkpointed(d, text) if d.chance(25) else text
    else:
        forms = "torch.randint_like({}, 2)", "(torch.rand_like({}) < 0.5).float()"
        text = f"{d.pick(*forms).format(a)} if drawn is None else {given}.clone()"
    d.draws.append(d.assign(text))
    d.read_only.add(d.draws[-1])


def lookup(d, a, x):
    """Returns what an input of indices picks or places, and gives that input and its bound."""
    dim, a = d.dim(x), as_number(a, x)
    full = [*x.shape[:dim], d.pick(2, 1, 5), *x.shape[dim + 1 :]]
    forms = [
        ("{a}.index_select({dim}, {i})", [3]),
        ("{a}" + subscript(dim, "{i}"), d.pick([3], [2, 2], [1])),
        ("{a}.gather({dim}, {i})", full),
        ("{a}.scatter({dim}, {i}, 1)", full),
        ("{a}.scatter_add({dim}, {i}, torch.ones_like({i}, dtype={a}.dtype))", full),
        ("{a}.index_fill({dim}, {i}, 1)", [2]),
        ("{a}.index_add({dim}, {i}, {a}.narrow({dim}, 0, 1))", [1]),
        ("{a}.movedim({dim}, 0).index_put(({i},), {a}.new_ones(()))", [2]),
        ("F.embedding({i}, {a}.movedim({dim}, 0).reshape({a}.shape[{dim}], -1))", [2, 2]),
        ("{a}.movedim({dim}, -1) * F.one_hot({i}, {a}.shape[{dim}])", [1]),
    ]
    text, shape = d.pick(*forms)
    if x.numel():
        index = d.new_input(shape, torch.int64, is_private=True, bound=x.shape[dim])
        d.return_only(text.format(a=a, dim=dim, i=index))


GENERAL = (
    *(basic.pointwise, basic.binary, basic.cut, basic.select, basic.permute, basic.diagonal),
    *(basic.reshape, basic.expand, basic.unfold, basic.rearrange, basic.pad, basic.cat),
    *(basic.reduce, basic.reduce, basic.centre, basic.scan, basic.gather, basic.scatter_add),
    *(product, product, product, linear, same, same, again, constant, rounded, write, write),
    *(reinterpreted, twins),
)
