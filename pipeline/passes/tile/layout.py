"""A schedule, and the grid, the tile and the positions that follow from it."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from pipeline import symbolic
from pipeline.dialects.kern import Launch
from pipeline.dialects.symbols import (
    AXIS,
    LANE,
    PROGRAM,
    in_words,
)
from pipeline.symbolic import Bounds, Expr
from pipeline.targets.target import Target

Cover: TypeAlias = Literal["grid", "held", "loop"]


@dataclass(frozen=True)
class Dim:
    """One axis, or several flattened, outer first, and how it is covered.

    "grid": each program takes one tile. "held": the program holds it all, in `tiles` of them, or
    one of its `parts`. Such a part is a strip, whose tiles share the loads that overlap.
    "loop": the program steps through it, taking every `parts`-th tile.
    With `start`, the address of position 0, tiles begin where that is a multiple of `vector`; the
    ragged ends get a small tile of their own. Only the innermost dimension has several tiles.
    With a `fold`, a loop's tile has an inner dimension of that many lanes, one thread's access,
    which each iteration combines.
    """

    axes: tuple[int, ...]
    sizes: tuple[Expr, ...]
    kind: Cover
    width: int
    tiles: int = 1
    parts: int = 1
    start: Expr | None = None
    vector: int = 1
    fold: int = 1

    @property
    def size(self) -> Expr:
        return symbolic.product(self.sizes)

    @property
    def in_steps(self) -> bool:
        """Whether the body must be repeated to cover it."""
        return self.kind == "loop" or self.tiles > 1 or self.start is not None

    @property
    def is_split(self) -> bool:
        """Whether its programs each take one part of a reduction."""
        return self.kind == "loop" and self.parts > 1

    def __str__(self) -> str:
        size = in_words(self.size)
        tiles = f"{self.tiles} tiles of {self.width}" if self.tiles > 1 else f"{self.width} lanes"
        text = {
            "grid": f"{size} spread over programs, {self.width} to each",
            "held": f"{size} held in {tiles}",
            "loop": f"{size} in a loop, {self.width} at a time",
        }[self.kind]
        text += f", split into {self.parts} parts" if self.parts > 1 else ""
        return text + (", with a tile for the ragged ends" if self.start is not None else "")


@dataclass(frozen=True)
class Schedule:
    dims: tuple[Dim, ...]  # outer first
    warps: int
    prefetch: bool = False  # issue the loads of all held tiles before the first reduction
    stages: int = 1  # iterations of a loop whose loads are in flight at once
    streams: bool = False  # mark each last use of data that is read whole
    registers: int | None = None  # a limit for each thread
    fastest: tuple[int, ...] = ()  # the axes along which neighbouring threads should lie, in turn

    def thread_order(self, target: Target) -> list[tuple[int, ...]]:
        """The dimensions' axes, in the order in which threads take those of a strided access."""
        axes = [dim.axes for dim in self.dims]
        if self.fastest:
            return sorted(axes, key=lambda own: self.fastest.index(own[-1]))
        return axes if target.threads_fill_first_dimension else axes[::-1]

    def __str__(self) -> str:
        warps = f"{self.warps} warp" + "s" * (self.warps > 1)
        limit = f" of at most {self.registers} registers a thread" if self.registers else ""
        return "; ".join([*(list(map(str, self.dims)) or ["one point"]), warps + limit])


@dataclass(frozen=True)
class Piece:
    """One of a dimension's tiles. `lanes` gives the step of each tile dimension that it has."""

    dim: Dim
    width: int
    lanes: tuple[tuple[int, int], ...]
    folded: int | None = None
    offset: int = 0
    ragged: bool = False

    @property
    def loops(self) -> bool:
        return self.dim.kind == "loop" and not self.ragged


@dataclass(eq=False)
class Binding:
    """Where a lane is along a piece: each axis's position, and margins that make it live."""

    piece: Piece
    positions: dict[str, Expr] = field(default_factory=dict)
    margins: list[Expr] = field(default_factory=list)
    counter: str | None = None  # of the loop, if the piece loops
    flat: Expr = field(default_factory=lambda: symbolic.expr(0))  # along the whole dimension

    def positions_in(self, index: Expr) -> dict[str, Expr]:
        """Positions that give `index` its value with no division between axes that it joins."""
        sizes = dict(zip(self.piece.dim.axes, self.piece.dim.sizes))
        groups = joined_axes(index, sizes)
        at = symbolic.unflatten(
            self.flat, [symbolic.product(map(sizes.__getitem__, g)) for g in groups]
        )
        zeros = dict.fromkeys(self.positions, symbolic.expr(0))
        return zeros | {AXIS(group[-1]): position for group, position in zip(groups, at)}


def joined_axes(index: Expr, sizes: dict[int, Expr]) -> list[list[int]]:
    """Groups the axes of `sizes`, outer first, so that `index` moves evenly through each group."""
    groups: list[list[int]] = []
    for axis, size in sizes.items():
        stride = index.stride(AXIS(axis)) if groups else None
        if stride is not None and index.stride(AXIS(groups[-1][-1])) == stride * size:
            groups[-1].append(axis)
        else:
            groups.append([axis])
    return groups


class Layout:
    """The grid and the tile of a schedule. It declares their programs and lanes in `bounds`."""

    def __init__(self, schedule: Schedule, bounds: Bounds, backwards: bool, target: Target) -> None:
        self.tile: list[int] = []
        self.schedule, self.backwards, self._bounds = schedule, backwards, bounds
        order = schedule.thread_order(target)[:: 1 if target.threads_fill_first_dimension else -1]
        in_tile = sorted(schedule.dims, key=lambda dim: order.index(dim.axes))
        self.pieces = {dim: self._pieces(dim) for dim in in_tile}
        counts = {dim: program_count(dim) for dim in schedule.dims}
        self.program: dict[Dim, Expr] = dict.fromkeys(counts, symbolic.expr(0))
        spread = [dim for dim, count in counts.items() if count != 1]

        def fits(dim: Dim) -> bool:
            return bounds.less(counts[dim], target.max_grid_yz + 1)

        # The outermost dimensions take z and y if they fit there. The rest share x.
        groups: list[list[Dim]] = []
        while len(spread) > 1 and len(groups) < 2 and fits(spread[0]):
            groups.insert(0, [spread.pop(0)])
        groups.insert(0, spread)
        self.grid = [symbolic.product(counts[dim] for dim in group) for group in groups]
        for number, group in enumerate(groups):
            bounds.declare(PROGRAM(number), 0, self.grid[number] - 1)
            program = PROGRAM.symbol(number)
            program = self.grid[number] - 1 - program if backwards else program
            ids = symbolic.unflatten(program, [counts[dim] for dim in group])
            self.program.update(zip(group, ids))
        for number, width in enumerate(self.tile):
            bounds.declare(LANE(number), 0, width - 1)
        self.swept = [dim for dim in schedule.dims if dim.in_steps]
        gridded = [dim for dim in schedule.dims if dim.kind == "grid"]
        self.grid_axes = frozenset(axis for dim in gridded for axis in dim.axes)
        # Those of them, and those of strips, that more than one program shares.
        shared = (dim for dim in schedule.dims if dim.kind != "loop" and self.program[dim] != 0)
        self.spread_axes = {axis for dim in shared for axis in dim.axes}
        self.launch = Launch(
            tuple(self.tile), tuple(self.grid), schedule.warps, schedule.stages, schedule.registers
        )

    def _pieces(self, dim: Dim) -> list[Piece]:
        outer, inner = self._lanes(dim.width // dim.fold, dim.fold), self._lanes(dim.fold, 1)
        folded = inner[0][0] if inner else None
        pieces = [
            Piece(dim, dim.width, outer + inner, folded, at * dim.width) for at in range(dim.tiles)
        ]
        if dim.start is not None:
            pieces.append(Piece(dim, 2 * dim.vector, self._lanes(2 * dim.vector, 1), ragged=True))
        return pieces

    def _lanes(self, width: int, step: int) -> tuple[tuple[int, int], ...]:
        if width == 1:
            return ()
        self.tile.append(width)
        return ((len(self.tile) - 1, step),)

    def head(self, dim: Dim, positions: dict[str, Expr]) -> tuple[Expr, Expr]:
        """The elements before the aligned body, and the body's length."""
        if dim.start is None:
            return symbolic.expr(0), dim.size
        start, vector = dim.start.substitute(positions), dim.vector
        head = symbolic.ceildiv(start, vector) * vector - start
        return head, (start + dim.size) // vector * vector - start - head

    def bind(self, piece: Piece, positions: dict[str, Expr], counter: str | None = None) -> Binding:
        """`positions` are those of the outer axes. `counter` is the loop's, if the piece loops."""
        dim, binding = piece.dim, Binding(piece, counter=counter)
        steps = (LANE.symbol(number) * step for number, step in piece.lanes)
        lane = sum(steps, symbolic.expr(0))
        head, length = self.head(dim, positions)
        if piece.ragged:  # the lanes take the head, then jump the body and take the tail
            flat = lane + length * symbolic.minimum(symbolic.maximum(lane - head + 1, 0), 1)
            binding.margins = [dim.size - length - 1 - lane, -self.program[dim]]
        else:
            first = self.program[dim] * piece.width * dim.tiles
            base = first if counter is None else symbolic.symbol(counter)
            flat = head + base + piece.offset + lane
            binding.margins = [head + length - 1 - flat]
            # This follows from the first, but lets LLVM drop the registers that are never live.
            most = self._bounds.interval(dim.size)[1]
            if (
                dim.kind == "held"
                and dim.size.constant is None
                and most < piece.offset + piece.width
            ):
                binding.margins.append(most - 1 - piece.offset - lane)
        binding.flat = flat
        binding.positions = dict(zip(map(AXIS, dim.axes), symbolic.unflatten(flat, dim.sizes)))
        return binding


def program_count(dim: Dim) -> Expr:
    return symbolic.ceildiv(dim.size, dim.width) if dim.kind == "grid" else symbolic.expr(dim.parts)
