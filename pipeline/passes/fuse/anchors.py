"""Picks the anchors: values computed in one place. Any other is recomputed by each of its users.

An anchor costs memory traffic only if some user ends up in another kernel. The cost model
compares the users' time with it and without it.
"""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from math import ceil

from pipeline import cost, symbolic
from pipeline.dialects import graph
from pipeline.dialects.base import ELEMENT_BYTES
from pipeline.passes.fuse.program import PRODUCTS, Anchored, Def, HostOp, Program
from pipeline.symbolic import INF, Bounds
from pipeline.targets.target import Target

_STORED_SHARE = 0.5  # of anchors; the others share a kernel with all their users
_USER_BYTES = 4  # that a user of a broadcast value moves at each of its points
_LOAD_INSTRUCTIONS = 3
_SHARING_LANES = 1.5  # of a thread, on average, that take the same element of a broadcast value
_OWN_INSTRUCTIONS = {
    **dict.fromkeys(("view", "constant", "scalar"), 0),
    **dict.fromkeys(("pad", "cat", "gather"), cost.INDEXED_INSTRUCTIONS),
}
_PRODUCT_TILE = 128
_LONGEST_PROLOGUE = 20  # instructions
_BIAS_ROOM = 4  # times L2
_MAX_DEPTH = 64  # bounds the recursion in `evaluator`
_MAX_COPIES = 16  # of a value in one nest, where the ops that repeat it are themselves repeated
_LEAVES = ("read", "constant", "scalar", "iota")


@dataclass(frozen=True)
class _Recipe:
    """What recomputing a value takes."""

    inputs: dict[Def, float]  # bytes read from each buffer or anchor
    ops: dict[Def, int] = field(default_factory=dict)  # the instructions of each
    depth: int = 0
    expires: float = INF  # the position of the first op that overwrites an input

    @cached_property
    def instructions(self) -> int:
        return sum(self.ops.values())

    @property
    def bytes(self) -> float:
        return sum(self.inputs.values())


def choose_anchors(program: Program, target: Target) -> None:
    defs = [item for item in program.items if isinstance(item, Def)]
    _find_homes(defs)
    chooser = _Chooser(program, defs, target)
    for value in defs:
        chooser.visit(value)
    _bound_copies(defs)


def _bound_copies(defs: list[Def]) -> None:
    """Anchors the values whose copies would multiply, as those of an iterated stencil do.

    A nest computes a value once for each path of views, pads, joins and gathers that leads to it.
    """
    paths: dict[Def, set[tuple[Def, int]]] = defaultdict(set)  # each is a nest and a number
    numbers: dict[tuple[int, Def, int], int] = {}
    of_users: dict[Def, int] = defaultdict(int)  # the most copies of any user, through views
    for value in reversed(defs):
        own = paths.pop(value, set())
        copies = max(Counter(nest for nest, _ in own).values(), default=1)
        if value.kind not in ("view", *_LEAVES) and 1 < of_users[value] < copies > _MAX_COPIES:
            value.anchor = value.anchor or Anchored.REPEATED
        if value.anchor or not value.dtype:
            own, copies = {(value, 0)}, 1
        elif value.kind == "view":
            copies = of_users[value]
        for at, operand in enumerate(value.operands):
            moves = value.kind == "cat" or (value.kind in ("view", "pad", "gather") and at == 0)
            paths[operand] |= {
                (nest, numbers.setdefault((n, value, at), len(numbers) + 1) if moves else n)
                for nest, n in own
            }
            of_users[operand] = max(of_users[operand], copies)


class _Chooser:
    def __init__(self, program: Program, defs: list[Def], target: Target) -> None:
        self.bounds, self.target = program.bounds, target
        self.calls = [*(item.order for item in program.items if isinstance(item, HostOp)), INF]
        self.uses, self.reach = _count_uses(defs, self.bounds)
        self.recipes: dict[Def, _Recipe] = {}
        self.scores, self.biases = _around_scores(defs)

    def visit(self, value: Def) -> None:
        for result in value.results:
            self.recipes[result] = _Recipe({result: _bytes(result, self.bounds)})
        if not value.dtype:
            return
        recipe = _recipe(value, self.recipes, self.bounds)
        value.anchor = self._reason(value, recipe)
        stored = _Recipe({value: _bytes(value, self.bounds)})
        self.recipes[value] = stored if value.anchor else recipe

    def _reason(self, value: Def, recipe: _Recipe) -> Anchored | None:
        if any(user.order >= recipe.expires for user in value.users):
            return Anchored.OVERWRITTEN
        if recipe.depth > _MAX_DEPTH:
            return Anchored.DEEP
        if value.kind == "read" or _passes_on(value) or not recipe.instructions:
            return None
        if len(recipe.inputs) > cost.MOST_STREAMS:
            return Anchored.WIDE
        if value in self.scores:
            return None
        if value in self.biases:
            return Anchored.OPERAND if self._is_slow_bias(value, recipe) else None
        is_repeated = self.reach[value] >= 2 * _elements(value, self.bounds)
        is_slow = is_repeated or recipe.instructions > _LONGEST_PROLOGUE
        is_operand = is_slow and _meets(value, lambda user: user.kind in PRODUCTS)
        if is_operand and recipe.bytes >= _bytes(value, self.bounds):
            return Anchored.OPERAND  # unless it saves traffic, as a quantised weight does
        if is_repeated:
            return Anchored.BROADCAST if self._pays_when_broadcast(value, recipe) else None
        is_shared = self.uses[value] > 1
        return Anchored.SHARED if is_shared and self._pays_when_shared(value, recipe) else None

    def _is_slow_bias(self, value: Def, recipe: _Recipe) -> bool:
        """It is stored where it meets the scores, unless its memory would outgrow all else."""
        is_slow = recipe.instructions > _LONGEST_PROLOGUE
        is_slow |= any(op.kind == "gather" for op in recipe.ops)
        room = max(recipe.bytes, _BIAS_ROOM * self.target.l2_bytes)
        return (
            is_slow
            and _meets(value, self.scores.__contains__)
            and _bytes(value, self.bounds) <= room
        )

    def _running_us(self, moved: float, points: int = 0, instructions: float = 0) -> float:
        return cost.running_us(cost.Work(moved, points, instructions), self.target)

    def _pays_when_broadcast(self, value: Def, recipe: _Recipe) -> bool:
        """Its users cannot share its kernel. Waiting for memory hides a little repeated work."""
        points, size, read = self.reach[value], _bytes(value, self.bounds), recipe.bytes
        own = points * _USER_BYTES
        repeated = recipe.instructions + len(recipe.inputs) * _LOAD_INSTRUCTIONS
        recomputing = self._running_us(own + read, points, repeated / _SHARING_LANES)
        recomputing += self.uses[value] * cost.waiting_us(repeated)
        work = cost.Work(read + size, _elements(value, self.bounds), recipe.instructions)
        is_free = value.home or (_is_factor(value) and self._joins_source(value, recipe))
        making = 0 if is_free else cost.kernel_us(work, self.target)
        loading = _LOAD_INSTRUCTIONS * max(1, ELEMENT_BYTES[value.dtype] / 4) / _SHARING_LANES
        return making + self._running_us(own + size, points, loading) < recomputing

    def _joins_source(self, value: Def, recipe: _Recipe) -> bool:
        """Whether the kernel of an anchor that it needs can make it, as a norm's does its rows."""
        sources = [source for source in recipe.inputs if source.anchor]
        sources += [source.operands[0] for source in sources if source.kind == "result"]
        return any(_elements(x, self.bounds) == _elements(value, self.bounds) for x in sources)

    def _pays_when_shared(self, value: Def, recipe: _Recipe) -> bool:
        """The first user computes it in either case. Each writes about as much as the value is."""
        points, size = _elements(value, self.bounds), _bytes(value, self.bounds)
        stored = 0 if value.home else _STORED_SHARE * size
        each = self._running_us(recipe.bytes + size, points, recipe.instructions)
        first = self._running_us(recipe.bytes + size + stored, points, recipe.instructions)
        other = self._running_us(2 * size + self._read_anyway(value, recipe))
        return first - each <= (self.uses[value] - 1) * (each - other)

    def _read_anyway(self, value: Def, recipe: _Recipe) -> float:
        """The bytes of the inputs that other ops need too, before the next call."""
        end = self.calls[bisect_right(self.calls, value.order)]
        needed: set[Def] = set()
        for op in (recipe.ops | recipe.inputs).keys() - {value}:
            later = bisect_left(op.users, -value.order, key=lambda user: -user.order)
            if later and op.users[later - 1].order < end:
                needed.update(self.recipes[op].inputs)
        return sum(size for source, size in recipe.inputs.items() if source in needed)


def _elements(value: Def, bounds: Bounds) -> int:
    return bounds.hint(symbolic.product(value.shape))


def _bytes(value: Def, bounds: Bounds) -> int:
    return _elements(value, bounds) * ELEMENT_BYTES[value.dtype]


def _find_homes(defs: list[Def]) -> None:
    for write in defs:
        if write.kind == "write" and write.place:
            memory, value = write.place.memory, write.operands[0]
            if memory.fresh and len(memory.writes) == 1 and value.shape == write.shape:
                value.home = value.home or write


def _passes_on(value: Def) -> bool:
    """Whether its operand makes the better anchor, as that of a view or a widening cast does."""
    if value.attributes.get("fn") == "cast" and not value.home:
        return ELEMENT_BYTES[value.operands[0].dtype] < ELEMENT_BYTES[value.dtype]
    return value.kind == "view"


def _meets(value: Def, is_wanted: Callable[[Def], bool]) -> bool:
    return any(is_wanted(u) or (_passes_on(u) and _meets(u, is_wanted)) for u in value.users)


def _around_scores(defs: list[Def]) -> tuple[set[Def], set[Def]]:
    """The scores with what is made of them, and the matrices that go into those, as masks do."""
    scores, biases = set[Def](), set[Def]()
    for value in defs:
        if value.kind == "scores" or (value.dtype and not scores.isdisjoint(value.operands)):
            scores.add(value)
    for value in reversed(defs if scores else []):
        users = (user for user in value.users if user.kind != "scores")
        is_matrix = sum(size != 1 for size in value.shape[-2:]) == 2
        if is_matrix and value.dtype and any(user in scores or user in biases for user in users):
            biases.add(value)
    return scores, biases


def _is_factor(value: Def) -> bool:
    """Whether a product takes it."""
    return any(
        _is_factor(user) if _passes_on(user) else any(op.is_product for op in (user, *user.users))
        for user in value.users
    )


def _points(value: Def, user: Def, bounds: Bounds) -> int:
    """A product computes its operand once for each tile along the other operand."""
    points, elements = _elements(user, bounds), max(1, _elements(value, bounds))
    if user.kind == "scores":
        points *= bounds.hint(value.shape[user.attributes["dims"][0]])
    return elements * ceil(points / elements / _PRODUCT_TILE) if user.kind in PRODUCTS else points


def _count_uses(defs: list[Def], bounds: Bounds) -> tuple[dict[Def, int], dict[Def, int]]:
    """How many ops use each value, and at how many points at most, both through `_passes_on`."""
    uses: dict[Def, int] = {}
    reach: dict[Def, int] = {}
    for value in reversed(defs):
        uses[value] = sum(uses[user] if _passes_on(user) else 1 for user in value.users)
        repeats = [
            reach[user] if _passes_on(user) else _points(value, user, bounds)
            for user in value.users
            if user.kind not in ("pad", "cat")
        ]
        reach[value] = max([_elements(value, bounds), *repeats])
    return uses, reach


def _recipe(value: Def, recipes: dict[Def, _Recipe], bounds: Bounds) -> _Recipe:
    if value.kind == "read" and value.place:
        writes, buffer = value.place.memory.writes, value.place.buffer
        later = bisect_right(writes, value.order)
        stored = (n for n, stride in zip(buffer.shape, buffer.strides) if stride != 0)
        size = bounds.hint(symbolic.product(stored)) * ELEMENT_BYTES[value.dtype]
        return _Recipe({value: size}, expires=writes[later] if later < len(writes) else INF)
    inputs: dict[Def, float] = {}
    parts = {operand: recipes[operand] for operand in value.operands}
    expires = min((part.expires for part in parts.values()), default=INF)
    if (fn := value.attributes.get("fn", "")) == "implied":  # no lane computes it
        return _Recipe({}, expires=expires)
    elements = _elements(value, bounds)
    for part in parts.values():
        for source, read in part.inputs.items():
            most = elements * ELEMENT_BYTES[source.dtype]
            inputs[source] = max(inputs.get(source, 0), min(read, most))
    own = _OWN_INSTRUCTIONS.get(value.kind, graph.INSTRUCTIONS.get(fn, 1))
    return _Recipe(
        inputs,
        {op: n for part in parts.values() for op, n in part.ops.items()} | {value: own},
        1 + max((part.depth for part in parts.values()), default=0),
        expires,
    )
