"""Windows as a kernel sees them: which cells one holds, which hold a cell, and which cell wins."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp

from purenet.kernels._window import Window
from purenet.kernels.mosaic.blocks import Index, Ref, clamp, divide, every, unravel
from purenet.kernels.mosaic.registers import Tile

Position = Sequence[Index]
NO_CELL = -2  # Equal to no winner, not even to the -1 that marks a window with none.


def cell_of(window: Window, output: Position, cell: Index) -> Position:
    """The input position of cell number `cell` in the window at `output`. It may be padding."""
    offsets = unravel(cell, window.size)
    axes = zip(output, offsets, window.strides, window.dilation, window.padding, strict=True)
    return [at * stride + offset * gap - low for at, offset, stride, gap, (low, _) in axes]


def window_with(window: Window, position: Position, cell: Index) -> tuple[Position, Index]:
    """The window whose cell number `cell` is at `position`, and whether there is one."""
    output, conditions = [], []
    for axis, offset in enumerate(unravel(cell, window.size)):
        start = position[axis] + window.padding[axis][0] - offset * window.dilation[axis]
        at, rest = divide(jnp.maximum(start, 0), window.strides[axis])
        output.append(at)
        conditions += [start >= 0, rest == 0]
    nearest, inside = clamp(output, window.output)
    return nearest, every([inside, *conditions])


def windows_over(pool: Window, position: Position) -> Iterator[tuple[Position, Index]]:
    """Each window of a pool that may hold `position`, with its cell number there or `NO_CELL`."""
    for back in itertools.product(*map(range, pool.overlap)):
        output, conditions, cell = [], [], 0
        for axis, steps in enumerate(back):
            last, offset = divide(position[axis] + pool.padding[axis][0], pool.strides[axis])
            offset += steps * pool.strides[axis]
            output.append(last - steps)
            conditions.append(offset < pool.size[axis])
            cell = cell * pool.size[axis] + offset
        nearest, inside = clamp(output, pool.output)
        yield nearest, jnp.where(every([inside, *conditions]), cell, NO_CELL)


def routed(
    pool: Window, tile: Tile, gradient: Ref, winners: Ref, at: tuple[Index, Position, Index]
) -> jax.Array:
    """The gradient that reaches one position, `at = (images, position, channels)`, of a pool."""
    images, position, channels = at
    total = tile.full(0)
    for output, cell in windows_over(pool, position):
        index = (images, *output, channels)
        won = tile.load(winners.at[index]).astype(jnp.int32) == tile.full(cell, jnp.int32)
        total += jnp.where(won, tile.load(gradient.at[index]).astype(jnp.float32), tile.full(0))
    return total


def first_maximum(
    tile: Tile, cells: Iterable[tuple[jax.Array, Index]]
) -> tuple[jax.Array, jax.Array]:
    """The maximum of `(value, is not padding)` pairs and its first cell. NaN beats any number."""
    best, winner = tile.full(-jnp.inf), tile.full(-1, jnp.int32)
    for cell, (value, inside) in enumerate(cells):
        beats = (value > best) | ((value != value) & (best == best)) | (winner < 0)
        beats &= tile.full(inside, bool)
        best = jnp.where(beats, value, best)
        winner = jnp.where(beats, tile.full(cell, jnp.int32), winner)
    return best, winner
