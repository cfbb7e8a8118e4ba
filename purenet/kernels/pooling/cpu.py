"""Pooling as elementwise operations on slices, which XLA vectorises along the channels."""

import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from purenet.kernels._window import Window
from purenet.kernels.pooling import reference

MOST_CELLS = 27  # Larger windows would unroll into programs that are slow to compile.


def maximum_and_winners(pool: Window, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    if pool.cells > MOST_CELLS:
        return reference.maximum_and_winners(pool, x)
    cells = list(_cells(pool, x, -np.inf))
    best = cells[0][0]
    for value, _ in cells[1:]:
        best = jnp.maximum(best, value)
    winners = jnp.zeros(best.shape, jnp.int32)
    for number, (value, inside) in reversed(list(enumerate(cells))):
        holds = (value == best) | (value != value)
        winners = jnp.where(holds if inside.all() else holds & inside, number, winners)
    return best, winners.astype(reference.winner_dtype(pool))


def _cells(pool: Window, x: jax.Array, fill: float) -> Iterator[tuple[jax.Array, np.ndarray]]:
    """Each cell of all windows in turn, with a mask of where it is not padding."""
    padded = jnp.pad(x, ((0, 0), *pool.padding, (0, 0)), constant_values=fill)
    real = np.pad(np.ones(pool.input, bool), pool.padding)
    for offsets in itertools.product(*map(range, pool.size)):
        axes = zip(offsets, pool.output, pool.strides, strict=True)
        ends = [offset + (count - 1) * stride + 1 for offset, count, stride in axes]
        value = lax.slice(
            padded, (0, *offsets, 0), (x.shape[0], *ends, x.shape[-1]), (1, *pool.strides, 1)
        )
        yield value, real[tuple(map(slice, offsets, ends, pool.strides))][None, ..., None]
