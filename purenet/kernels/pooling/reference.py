"""Pooling in plain XLA. A winner is the row-major number of a cell in its window, or -1 for none."""

import functools
import itertools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from purenet.kernels._op import wide
from purenet.kernels._window import Window


def winner_dtype(pool: Window) -> Any:
    return jnp.int8 if pool.cells <= 128 else jnp.int32


def beats(challenger: jax.Array, holder: jax.Array) -> jax.Array:
    """Whether a later value takes the maximum from an earlier one. NaN beats any number."""
    return (challenger > holder) | ((challenger != challenger) & (holder == holder))


def maximum(pool: Window, x: jax.Array) -> jax.Array:
    return lax.reduce_window(x, np.array(-np.inf, x.dtype), lax.max, *_geometry(pool))


def maximum_and_winners(pool: Window, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    def better(a: Any, b: Any) -> tuple[jax.Array, jax.Array]:
        takes = beats(b[0], a[0]) | (~beats(a[0], b[0]) & (b[1] < a[1]))
        return lax.select(takes, b[0], a[0]), lax.select(takes, b[1], a[1])

    count = math.prod(pool.input)
    numbers = jnp.broadcast_to(lax.iota("int32", count).reshape(*pool.input, 1), x.shape)
    padding = np.array(-np.inf, x.dtype), np.int32(count)  # It loses even a tie with -inf.
    y, number = lax.reduce_window((x, numbers), padding, better, *_geometry(pool))
    winners: Any = 0
    for axis in range(pool.rank):
        position = number // math.prod(pool.input[axis + 1 :]) % pool.input[axis]
        start = lax.broadcasted_iota("int32", y.shape, axis + 1) * pool.strides[axis]
        winners = winners * pool.size[axis] + position - start + pool.padding[axis][0]
    return y, winners.astype(winner_dtype(pool))


def scatter(pool: Window, values: jax.Array, winners: jax.Array) -> jax.Array:
    """Adds each of `values` to the input cell that won its window."""
    dtype = values.dtype if set(pool.overlap) == {1} else wide(values.dtype)
    return _spread(pool, values.astype(dtype), winners).astype(values.dtype)


def select(pool: Window, x: jax.Array, winners: jax.Array) -> jax.Array:
    """The cell of each window that `winners` names; 0 where it names none."""
    pooled = jax.ShapeDtypeStruct(winners.shape, x.dtype)
    return jax.linear_transpose(lambda values: _spread(pool, values, winners), pooled)(x)[0]


def average(pool: Window, x: jax.Array) -> jax.Array:
    sums = lax.reduce_window(x.astype(wide(x.dtype)), 0.0, lax.add, *_geometry(pool))
    return (sums / counts(pool).astype(sums.dtype)).astype(x.dtype)


def average_gradient(pool: Window, gradient: jax.Array) -> jax.Array:
    x = jax.ShapeDtypeStruct((len(gradient), *pool.input, gradient.shape[-1]), gradient.dtype)
    return jax.linear_transpose(functools.partial(average, pool), x)(gradient)[0]


def counts(pool: Window) -> np.ndarray:
    """The cells of each window that are not padding, shaped to broadcast with a result."""
    along = []
    for axis, length in enumerate(pool.input):
        start = np.arange(pool.output[axis]) * pool.strides[axis] - pool.padding[axis][0]
        inside = np.minimum(start + pool.size[axis], length) - np.maximum(start, 0)
        along.append(inside[:1] if len(set(inside)) == 1 else inside)
    return functools.reduce(np.multiply.outer, along)[None, ..., None]


def _geometry(pool: Window) -> tuple[Any, ...]:
    return (1, *pool.size, 1), (1, *pool.strides, 1), ((0, 0), *pool.padding, (0, 0))


def _spread(pool: Window, values: jax.Array, winners: jax.Array) -> jax.Array:
    """Writes each input axis as (stride number, place in the stride), so that no scatter is needed.

    A window reaches into `overlap` strides along an axis, and each of those gives one term.
    """
    batch, channels = values.shape[0], values.shape[-1]
    places = tuple(range(2, 2 * pool.rank + 1, 2))
    terms = []
    for shift in itertools.product(*map(range, pool.overlap)):
        offsets = np.indices(pool.strides) + np.reshape(
            np.multiply(shift, pool.strides), (-1, *[1] * pool.rank)
        )
        inside = np.all([o < n for o, n in zip(offsets, pool.size, strict=True)], axis=0)
        cells = np.where(inside, np.ravel_multi_index(tuple(offsets), pool.size, mode="clip"), -2)
        cells = np.expand_dims(cells, (0, *(p - 1 for p in places), -1)).astype(winners.dtype)
        widths = [
            (0, 0),
            *((s, n - 1 - s) for s, n in zip(shift, pool.overlap, strict=True)),
            (0, 0),
        ]
        won = jnp.expand_dims(jnp.pad(winners, widths, constant_values=-1), places) == cells
        terms.append(jnp.where(won, jnp.expand_dims(jnp.pad(values, widths), places), 0))
    total = functools.reduce(operator.add, terms)
    covered = [total.shape[p - 1] * total.shape[p] for p in places]
    axes = zip(pool.input, covered, pool.padding, strict=True)
    trim = [(-low, length + low - have, 0) for length, have, (low, _) in axes]
    zero = np.zeros((), total.dtype)
    return lax.pad(total.reshape(batch, *covered, channels), zero, [(0, 0, 0), *trim, (0, 0, 0)])
