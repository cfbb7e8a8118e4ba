"""Pooling as elementwise operations on slices, which XLA vectorises along the channels.

XLA leaves a loop scalar once a pad or a reshape is fused into it, so barriers keep those out.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.lax import optimization_barrier as barrier

from purenet.core import wide
from purenet.kernels._window import Window
from purenet.kernels.pooling import reference

MOST_CELLS = 27  # Larger windows would unroll into programs that are slow to compile.


def maximum_and_winners(pool: Window, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    if pool.cells > MOST_CELLS:
        return reference.maximum_and_winners(pool, x)
    return best_of_cells(pool, list(cells(pool, x, -np.inf)))


def best_of_cells(pool: Window, values: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """The maximum and the winners, from each cell of all windows."""
    best = functools.reduce(jnp.maximum, values)
    real = np.pad(np.ones(pool.input, bool), pool.padding)
    winners = jnp.zeros(best.shape, jnp.int32)
    for number, part in reversed(list(enumerate(_slices(pool)))):
        holds = (values[number] == best) | (values[number] != values[number])
        if not real[part].all():
            holds &= real[part][None, ..., None]
        winners = jnp.where(holds, number, winners)
    return best, winners.astype(reference.winner_dtype(pool))


def scatter(pool: Window, values: jax.Array, winners: jax.Array) -> jax.Array:
    """Adds each of `values` to the input cell that won its window."""
    if pool.output == pool.input and not any(map(any, pool.padding)):
        # Each window is one cell. The general form's axes of length 1 would cost XLA a transpose.
        return jnp.where(winners == 0, values, 0)
    return reference.scatter(pool, values, winners, barrier)


def average_gradient(pool: Window, gradient: jax.Array) -> jax.Array:
    if set(pool.output) == {1}:  # A global pool's gradient is one broadcast.
        return reference.average_gradient(pool, gradient)
    shares = gradient.astype(wide(gradient.dtype)) / reference.counts(pool).astype(
        wide(gradient.dtype)
    )
    return reference.scatter(pool, shares, None, barrier).astype(gradient.dtype)


def padded(window: Window, x: jax.Array, fill: float) -> jax.Array:
    if not any(map(any, window.padding)):
        return x
    widths = [(0, 0, 0), *((*pair, 0) for pair in window.padding), (0, 0, 0)]
    return barrier(lax.pad(x, np.array(fill, x.dtype), widths))


def cells(window: Window, x: jax.Array, fill: float) -> Iterator[jax.Array]:
    """Each cell in turn, of all windows at once."""
    x = padded(window, x, fill)
    for part in _slices(window):
        starts, stops = [s.start for s in part], [s.stop for s in part]
        yield lax.slice(
            x, (0, *starts, 0), (x.shape[0], *stops, x.shape[-1]), (1, *window.strides, 1)
        )


def _slices(window: Window) -> Iterator[tuple[slice, ...]]:
    for cell in itertools.product(*map(range, window.size)):
        axes = zip(cell, window.dilation, window.output, window.strides, strict=True)
        yield tuple(
            slice(n * gap, n * gap + (count - 1) * step + 1, step) for n, gap, count, step in axes
        )
