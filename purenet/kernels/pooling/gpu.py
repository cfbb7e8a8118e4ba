"""Pooling and its gradients on plain loads.

A block computes one position of the result for a tile of (images, channels), so strides, overlap
and padding are scalar arithmetic. A gradient gathers from the windows over its position, and needs
no atomics. Everything stays in registers, and nothing is padded. The window is unrolled, so it
must be small.
"""

from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp

from purenet.kernels import mosaic
from purenet.kernels._op import Arrays
from purenet.kernels._window import Window
from purenet.kernels.mosaic import NO_CELL, At, Index, Position, Ref, Refs, Runs, Tile

Kernel = Callable[[Window, Tile, Refs, At], Sequence[jax.Array]]


def launch(kernel: Kernel, elements: int, pool: Window, operands: Arrays, results: Refs) -> Arrays:
    """Runs one of the kernels below, in tiles of about `elements`."""
    batch, *positions, channels = results[0].shape
    width = mosaic.width_for(channels)
    runs = Runs(batch, mosaic.rows_for(width, elements))

    def body(block: Position, inputs: Refs, outputs: Refs, _: Refs) -> None:
        def visit(images: Index, count: int) -> None:
            at = images, block[1:-1], mosaic.span(block[-1], width)
            values = kernel(pool, Tile(count, width), inputs, at)
            for output, value in zip(outputs, values, strict=False):
                mosaic.store(output.at[(at[0], *at[1], at[2])], value)

        runs.visit(block[0], visit)

    grid = runs.count, *positions, channels // width
    return mosaic.launch(kernel.__name__, body, grid, operands, results)


def max_pool(pool: Window, tile: Tile, refs: Refs, at: At) -> Sequence[jax.Array]:
    return mosaic.first_maximum(tile, _cells(pool, tile, refs[0], at))


def max_pool_gradient(pool: Window, tile: Tile, refs: Refs, at: At) -> Sequence[jax.Array]:
    return [mosaic.routed(pool, tile, refs, at)]


def pool_select(pool: Window, tile: Tile, refs: Refs, at: At) -> Sequence[jax.Array]:
    winner = tile.load(refs[1].at[(at[0], *at[1], at[2])]).astype(jnp.int32)
    chosen = tile.full(0)
    for cell, (value, inside) in enumerate(_cells(pool, tile, refs[0], at)):
        chosen = jnp.where(winner == cell, tile.keep(inside, value), chosen)
    return [chosen]


def avg_pool(pool: Window, tile: Tile, refs: Refs, at: At) -> Sequence[jax.Array]:
    total = tile.full(0)
    for value, inside in _cells(pool, tile, refs[0], at):
        total += tile.keep(inside, value)
    return [total * tile.full(_share(pool, at[1]))]


def avg_pool_gradient(pool: Window, tile: Tile, refs: Refs, at: At) -> Sequence[jax.Array]:
    total = tile.full(0)
    for output, cell in mosaic.windows_over(pool, at[1]):
        value = tile.load(refs[0].at[(at[0], *output, at[2])]).astype(jnp.float32)
        total += tile.keep(cell != NO_CELL, value * tile.full(_share(pool, output)))
    return [total]


def _cells(pool: Window, tile: Tile, x: Ref, at: At) -> Iterator[tuple[jax.Array, Index]]:
    """The cells of a window, each with whether it is inside the image."""
    for cell in range(pool.cells):
        nearest, inside = mosaic.clamp(mosaic.cell_of(pool, at[1], cell), pool.input)
        yield tile.load(x.at[(at[0], *nearest, at[2])]).astype(jnp.float32), inside


def _share(pool: Window, output: Position) -> jax.Array:
    """One over the number of the window's cells that are not padding."""
    count: Index = 1
    corner = mosaic.cell_of(pool, output, 0)
    for start, size, length in zip(corner, pool.size, pool.input, strict=True):
        count *= jnp.minimum(start + size, length) - jnp.maximum(start, 0)
    return 1 / count.astype(jnp.float32)
