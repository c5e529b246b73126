"""A Hypothesis strategy for attention in plain ops, with its masks, biases and gradients."""

from dataclasses import dataclass

import torch
from helpers import recording
from hypothesis import strategies as st

import pipeline

LENGTHS = (16, 2, 7, 33, 64, 65, 128, 150, 257, 300)
WIDTHS = (16, 2, 8, 24, 32, 40, 64, 80, 128)
# Each keeps the first key or the query's own, so that no row is empty. `d` is their distance.
MASKS = (
    *("d >= 0", "d > -{n}", "(d >= 0) & (d < {n}) | (j == 0)", "(d >= 0) | (j < {n})"),
    *("(i // {n} >= j // {n})", "(d % 3 == 0) | (j < 1)", "(j < lengths)"),
    *("(document[: len(i)].unsqueeze(1) == document[: len(j)]) | (j == 0)",),
    *("(document[: len(i)].unsqueeze(1) >= document[: len(j)]) & (d > -{n})",),
)
HIDING = (
    "s.masked_fill(~({kept}), -torch.inf)",
    "torch.where({kept}, s, -torch.inf)",
    "s + torch.where({kept}, 0, -torch.inf).to(s.dtype)",
    "s + torch.where({kept}, 0, -6e4 if s.dtype == torch.float16 else -3e38).to(s.dtype)",
)
CHANGES = ("s / 3", "(s / 4).tanh() * 4", "s - d.abs() / 32", "s + bias", "s * bias", "s.float()")
CHANGES += ("s - s.mean(-1, True)",)
WEIGHTS = ("p", "p", "p * bias.detach()", "p.masked_fill(d == 1, 0)", "p / 2")
# Each makes the weights of the scores.
NORMS = (
    *["s.softmax(-1)"] * 4,
    "(e := (s - s.amax(-1, True)).exp()) / e.sum(-1, True)",
    "(s - s.logsumexp(-1, True)).exp()",
    "s.transpose(1, 2).softmax(-1).transpose(1, 2)",
    "torch.cat([s, q[..., :1].to(s.dtype)], -1).softmax(-1)[..., :-1]",
    "(e := (s - s.amax(-1, True).detach()).exp()) / (1 + e.sum(-1, True))",
    "s.softmax(-1) * s.sigmoid().mean(-1, True)",
    "s.softmax(-1) - (s * 2).softmax(-1) / 4",
)
TOLERANCES = {torch.float32: 2e-4, torch.float16: 6e-3, torch.bfloat16: 5e-2}


def compare(fn, shapes, dtype, layout, backward, dynamic, schedule, device):
    """With float64, allowing twice eager's error and a share of each result's largest element."""
    generator = torch.Generator().manual_seed(0)
    args = [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]
    if layout == "by_token":
        args[:3] = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in args[:3])
    lengths = torch.randint(1, 300, (len(args[0]), 1, 1, 1), generator=generator).to(device)
    document = (torch.rand(300, generator=generator) < 0.02).cumsum(0).to(device)

    def results(fn, dtype):
        own = [x.detach().to(dtype).requires_grad_(backward) for x in args]
        out = fn(*own, lengths, document)
        if not backward:
            return [out]
        slopes = torch.randn(out.shape, generator=generator.manual_seed(1)).to(
            device, args[0].dtype
        )
        return [out, *torch.autograd.grad(out, own, slopes.to(dtype), materialize_grads=True)]

    options = {"fallback": "error", "products": "generate", "schedule": schedule}
    with recording() as record:
        actual = results(
            pipeline.compile(fn, fullgraph=True, dynamic=dynamic, options=options), dtype
        )
    for got, eager, want in zip(actual, results(fn, dtype), results(fn, torch.float64)):
        limit = TOLERANCES[dtype] * max(1, want.abs().max().item())
        limit += 2 * (eager - want).abs().max().item()
        torch.testing.assert_close(got.double(), want, atol=limit, rtol=0)
    assert any("scores = true" in kernel.lower.untiled for kernel in record.kernels), "not fused"


@dataclass(frozen=True, repr=False)
class Attention:
    lines: tuple
    settings: tuple
    kind = "inference"  # it is judged as one call is

    def __repr__(self):
        return "\n".join(
            [
                "import torch",
                "from random_attention import compare",
                "def program(q, k, v, bias, lengths, document):",
                "    i, j = (torch.arange(x.size(2), device=x.device) for x in (q, k))",
                "    i = i.unsqueeze(1)",
                "    d = i - j",
                *(f"    {line}" for line in self.lines),
                'device = globals().get("device", "cuda" if torch.cuda.is_available() else "cpu")',
                f"compare(program, *{self.settings}, device)",
            ]
        )

    def check(self, device):
        torch.compiler.reset()
        exec(compile(repr(self), "program.py", "exec"), {"device": device})


@st.composite
def attentions(draw):
    def pick(*choices):
        return draw(st.sampled_from(choices))

    batch, groups, each, width = pick(1, 2), pick(1, 2, 3), pick(1, 1, 2), pick(*WIDTHS)
    queries = pick(*LENGTHS)
    keys, value_width = pick(queries, pick(*LENGTHS)), pick(width, width, pick(*WIDTHS))
    lines = [f"k, v = (x.repeat_interleave({each}, 1) for x in (k, v))"] * (each > 1)
    lines.append(f"s = q @ k.mT * {width**-0.5:.3}")
    lines += (f"s = {pick(*CHANGES)}" for _ in range(pick(0, 1, 2)))
    for _ in range(pick(1, 0, 1, 2)):
        kept = pick(*MASKS).format(n=pick(16, 5, 64, 100))
        lines.append(f"s = {pick(*HIDING).format(kept=kept)}")
    ending = pick("", ".transpose(1, 2).flatten(2)", " + q[..., :1]")
    lines += [f"p = ({pick(*NORMS)}).to(v.dtype)", f"return (({pick(*WEIGHTS)}) @ v){ending}"]
    scores = batch, groups * each, queries, keys
    shapes = [
        (*scores[:3], width),
        *((batch, groups, keys, own) for own in (width, value_width)),
        tuple(pick(size, 1) for size in scores),
    ]
    settings = pick(*TOLERANCES), pick("by_head", "by_token"), pick(False, True)
    return Attention(
        tuple(lines), (tuple(shapes), *settings, pick(False, False, True), pick(0, 0, 1, 5, 30))
    )
