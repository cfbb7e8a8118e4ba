"""What the four families of convolution kernels share.

All work on tiles of (images, channels) at one position. Strides, dilation and padding are then
scalar arithmetic, and a pool is an elementwise maximum of tiles. An array is copied for padding
only if the batch is smaller than one tile, or the channels are no multiple of a kernel's least.

A family's `convolve` makes the result from `source = (x,)`, or x's gradient from the result's
gradient. That and the `gradient` of `weight_gradients` are `(gradient,)`, or behind a pool
`(pooled gradient, winners)`, so the full-size gradient is never written.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from purenet.kernels import mosaic
from purenet.kernels._op import Arrays, round_up
from purenet.kernels._window import Window
from purenet.kernels.convolution.plan import GROUPS, Plan
from purenet.kernels.mosaic import NO_CELL, At, Body, Index, Position, Refs, Tile

CHANNELS = 64  # The most channels of the result a block computes.

Cells = Sequence[tuple[Any, Index]]  # Each has a value, and whether it is no padding.


def channel_tile(channels: int, multiple: int, most: int = CHANNELS) -> int:
    """The largest tile that divides `channels`, once they are padded to `multiple`."""
    padded = round_up(channels, multiple)
    return max(size for size in range(multiple, most + 1, multiple) if padded % size == 0)


def shares(work: int, blocks: int) -> tuple[int, int]:
    """Splits a sum of `work` terms among about `blocks`: (how many share it, terms for each).

    Each block writes its part of the sum, and XLA adds the parts, so there are no atomics. Callers
    do not take `blocks` from the card, as that would change the bits.
    """
    steps = pl.cdiv(work, max(1, blocks))
    return pl.cdiv(work, steps), steps


def sum_of_parts(parts: jax.Array) -> jax.Array:
    """Adds the parts in one launch. Without the barrier, each slice of the sum would get one."""
    return jax.lax.optimization_barrier(parts.sum(0))


@dataclasses.dataclass(frozen=True)
class Batch:
    """Cuts a batch into tiles. The last one overlaps its neighbour, so nothing is padded.

    It writes and sums only the images that are its own. A batch of less than one tile is copied.
    """

    count: int
    images: int

    @property
    def tiles(self) -> int:
        return pl.cdiv(self.count, self.images)

    @property
    def length(self) -> int:
        return max(self.count, self.images)

    @property
    def rest(self) -> int:
        """The last tile's own images, if it overlaps."""
        return self.length % self.images

    def padded(self, array: jax.Array, channels: int = 1) -> jax.Array:
        return mosaic.pad_to(array, {-1: channels, 0: self.length})

    def span(self, number: Index) -> Any:
        return pl.ds(jnp.minimum(number * self.images, self.length - self.images), self.images)

    def once(self, number: Index, tile: Tile, axis: int, value: jax.Array) -> jax.Array:
        """A term of a sum over images, with zeros for those that the tile before has too."""
        if not self.rest:
            return value
        shared = (number + 1) * self.images - self.length
        is_new = tile.iota(axis) >= tile.full(shared, jnp.int32)
        return jnp.where(is_new, value, tile.full(0, value.dtype))


class Result:
    """The last stage of a kernel that makes images.

    With `operands`, the bias and perhaps dropout's draws, it pools, rectifies and drops before it
    writes to memory, and may write the winners too. Of dropout, x's gradient gets only the scale.
    """

    def __init__(self, plan: Plan, operands: Arrays) -> None:
        geometry = plan.geometry
        self._plan = plan
        self.operands = operands
        self.dtypes = [plan.dtype, jnp.int8] if plan.with_winners else [plan.dtype]
        self.pool = geometry.pool if operands else None
        self.drop = geometry.drop if operands or plan.makes_x else None
        self.unpooled = geometry.window.input if plan.makes_x else geometry.window.output
        sizes = self.pool.output if self.pool else self.unpooled
        self.shape = plan.batch, *sizes, plan.ins if plan.makes_x else plan.outs

    def launch(
        self, name: str, body: Body, grid: Position, inputs: Refs, multiple: int, scratch: Refs
    ) -> Arrays:
        """Runs a kernel whose channels are padded to `multiple`. `operands` follow its inputs."""
        batch = Batch(self._plan.batch, self._plan.tile)
        name = f"{name}_input_gradient" if self._plan.makes_x else name
        groups = GROUPS if self._plan.family == "gpu_resident" else 1
        bias = [mosaic.pad_to(array, {0: multiple}) for array in self.operands[:1]]
        inputs = [*inputs, *bias, *map(batch.padded, self.operands[1:])]
        shape = (batch.length, *self.shape[1:-1], round_up(self.shape[-1], multiple))
        outputs = [jax.ShapeDtypeStruct(shape, dtype) for dtype in self.dtypes]
        results = mosaic.launch(name, body, grid, inputs, outputs, scratch, groups)
        return tuple(mosaic.crop(array, self.shape) for array in results)

    def writer(
        self, batch: Batch, number: Index, channels: Index, inputs: Refs, outputs: Refs
    ) -> Callable[[Position, Cells], None]:
        """Starts the loads for a tile of the batch, and gives `put(position, cells)`.

        A cell's value is a tile in shared memory or, where no tiles overlap, in registers.
        """

        def for_images(first: int, count: int) -> Callable[[Position, Cells], None]:
            tile, rows = Tile(count, channels.size), pl.ds(first, count)
            images = pl.ds(batch.span(number).start + first, count)
            bias = [tile.load_along(1, ref.at[channels]) for ref in inputs[:1]]
            draws = [tile.load_along(0, ref.at[images, n]) for ref in inputs[1:] for n in range(3)]

            def write(position: Position, cells: Cells) -> None:
                values = [
                    (cell if isinstance(cell, jax.Array) else tile.load(cell.at[rows]), inside)
                    for cell, inside in cells
                ]
                results = self._finished(tile, (*position, channels.start), values, bias, draws)
                for output, result in zip(outputs, results, strict=False):
                    mosaic.store(output.at[(images, *position, channels)], result)

            return write

        whole, pieces = for_images(0, batch.images), [(0, batch.rest)]
        if batch.rest and Tile(batch.rest, channels.size).registers > 16:
            pieces = mosaic.powers_of_two(batch.rest)

        def only_own(position: Position, cells: Cells) -> None:
            for first, count in pieces:
                for_images(batch.images - batch.rest + first, count)(position, cells)

        def put(position: Position, cells: Cells) -> None:
            _, exists = mosaic.clamp(position, self.shape[1:-1])
            if batch.rest:
                overlaps = number == batch.tiles - 1
                pl.when(exists & overlaps)(lambda: only_own(position, cells))
                exists &= ~overlaps
            pl.when(exists)(lambda: whole(position, cells))

        return put

    def _finished(
        self, tile: Tile, at: Position, cells: Cells, bias: list[jax.Array], draws: list[jax.Array]
    ) -> list[jax.Array]:
        """What is stored at (row, column, first channel)."""
        if not bias:
            return [self.drop.scaled(cells[0][0]) if self.drop else cells[0][0]]
        value, winner = mosaic.first_maximum(tile, cells)
        value += bias[0]
        passes, value = value > 0, jnp.where(value < 0, tile.full(0), value)
        if self.drop:
            first = (at[0] * self.shape[2] + at[1]) * self.shape[3] + at[2]
            within = (tile.iota(1) + tile.full(first, jnp.int32)).astype(jnp.uint32)
            stays = self.drop.keeps(draws[0] + within, draws[1:])
            scaled = self.drop.scaled(value.astype(self.dtypes[0]))
            passes, value = passes & stays, jnp.where(stays, scaled, tile.full(0, scaled.dtype))
        return [value, jnp.where(passes, winner, tile.full(-1, jnp.int32))]


class Patches:
    """Deals the positions of a convolution's output to blocks, a patch to each.

    A patch is a pool's window, or else four neighbours. `offsets` lead to its positions.
    """

    def __init__(self, shape: Sequence[int], pool: Window | None) -> None:
        ones = (1, 1)
        self._pool = pool or Window(tuple(shape), ones, ones, ((0, 0), (0, 0)), ones)
        self._windows = ones if self._pool.cells > 1 else (2, 2) if shape[0] > 1 else (1, 4)
        self._grid = tuple(map(pl.cdiv, self._pool.output, self._windows))
        self.count = math.prod(self._grid)
        cells = [self._cells(window) for window in itertools.product(*map(range, self._windows))]
        first = cells[0][0]
        self.offsets = [(r - first[0], c - first[1]) for window in cells for r, c in window]

    def origin(self, patch: Index) -> Position:
        return self._cells(self.stored(patch)[0])[0]

    def positions(self, patch: Index) -> list[tuple[Position, Index]]:
        """The nearest position to each of the patch's, and whether that is the very one."""
        row, column = self.origin(patch)
        return [mosaic.clamp((row + r, column + c), self._pool.input) for r, c in self.offsets]

    def stored(self, patch: Index) -> list[Position]:
        """The patch's windows, as positions of the pooled image. Some may lie past its end."""
        (row, column), (rows, columns) = mosaic.unravel(patch, self._grid), self._windows
        return [(row * rows + r, column * columns + c) for r in range(rows) for c in range(columns)]

    def by_window(self, patch: Index, items: Sequence[Any]) -> list[tuple[Position, list[Any]]]:
        """Each window's position, with `(item, is no padding)` for each of its cells."""
        cells, size = list(zip(items, self.positions(patch), strict=True)), self._pool.cells
        return [
            (window, [(item, inside) for item, (_, inside) in cells[n * size : (n + 1) * size]])
            for n, window in enumerate(self.stored(patch))
        ]

    def _cells(self, window: Position) -> list[Position]:
        return [mosaic.cell_of(self._pool, window, cell) for cell in range(self._pool.cells)]


def load_cells(tile: Tile, refs: Refs, at: At) -> Callable[[Index], jax.Array]:
    """Starts to load `(image,)` or `(pooled gradient, winners)` at (images, position, channels).

    The function that it gives waits for them, and has what reaches one cell of that window. All
    is zero outside the image.
    """
    images, position, channels = at
    nearest, inside = mosaic.clamp(position, refs[0].shape[1:-1])
    value, *winners = (tile.load(ref.at[(images, *nearest, channels)]) for ref in refs)

    def reaching(cell: Index) -> jax.Array:
        if not winners:
            return tile.keep(inside, value)
        wanted = tile.full(jnp.where(inside, cell, NO_CELL), jnp.int32)
        return jnp.where(winners[0].astype(jnp.int32) == wanted, value, tile.full(0, value.dtype))

    return reaching
